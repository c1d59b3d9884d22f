"""The expert for straight lines, which the flexible ones can only approach: ridge regression."""

from typing import Self

import numpy as np
import torch

from ..features.contract import Examples
from . import weighted
from .base import Expert, Prediction, Record
from .inputs import Inputs

MAX_ROWS = 50_000
MAX_WIDTH = 300
REACH = 6.0  # in standard deviations; a value past it counts as no further
PENALTY = 2.0  # in rows


class Linear(Expert):
    """One line for each fold, on `Inputs.finite`."""

    kind = "linear"
    draws_from_torch = False
    slopes: np.ndarray  # `(folds, inputs, targets)`

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        # Folds that move on through time reward a line that mistakes a step for a trend.
        is_timeline = len(examples.folds.serving) < examples.folds.count
        if is_timeline or _design(inputs, 0, slice(1)).shape[1] > MAX_WIDTH:
            return False
        rows = weighted.sample(examples.weight, MAX_ROWS, np.random.default_rng(examples.seed))
        slopes = []
        for k, trains in enumerate(examples.folds.trains[rows].T):
            x = _design(inputs, k, rows)
            weighed = x.T * (examples.weight[rows] * trains)
            penalty = np.diag([1e-9] + [PENALTY] * (x.shape[1] - 1))
            slopes.append(np.linalg.solve(weighed @ x + penalty, weighed @ examples.y[rows]))
        self.slopes = np.stack(slopes)
        return True

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        return Prediction(
            inputs.by_fold(fold, lambda k, rows: _design(inputs, k, rows) @ self.slopes[k])
        )

    def to_record(self) -> Record:
        return {"slopes": torch.tensor(self.slopes)}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls()
        expert.slopes = record["slopes"].numpy(force=True)
        return expert


def _design(inputs: Inputs, fold: int, rows: np.ndarray | slice) -> np.ndarray:
    x = inputs.finite(fold, rows).clip(-REACH, REACH)
    return np.hstack([np.ones((len(x), 1)), x])
