"""Any scikit-learn regressor as an expert."""

from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from ..features.contract import Examples
from . import weighted
from .base import Expert, Prediction, Record
from .inputs import Inputs


def check_regressors(experts: Any) -> list[Any]:
    """The `experts` option as a list."""
    if not isinstance(experts, list | tuple):
        raise TypeError(f"experts must be a list of scikit-learn regressors; got {experts!r}.")
    for position, each in enumerate(experts):
        is_estimator = all(hasattr(each, name) for name in ("fit", "predict", "get_params"))
        if isinstance(each, type) or not is_estimator or hasattr(each, "predict_proba"):
            raise TypeError(
                f"experts[{position}] must be an instance of a scikit-learn regressor, such as "
                f"Ridge(); got {each!r}."
            )
    return list(experts)


class Regressor(Expert):
    """Clones of a scikit-learn regressor, one for each fold and target, on `Inputs.finite`."""

    kind = "regressor"
    concurrent = False

    def __init__(self, estimator: Any, label: str) -> None:
        self.label = label
        self.estimator = estimator
        self.clones: list[list[Any]] = []

    @property
    def name(self) -> str:
        return self.label

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        random = np.random.default_rng(examples.seed)
        self.clones = []
        for k, trains in enumerate(examples.folds.trains.T):
            weight = examples.weight * trains
            if has_fit_parameter(self.estimator, "sample_weight"):
                rows = np.flatnonzero(weight)
                options = {"sample_weight": weight[rows]} if np.ptp(weight[rows]) else {}
            else:
                rows = weighted.thinned(weight, random)
                options = {}
            x = inputs.finite(k, rows)
            self.clones.append([self._clone(examples.seed) for _ in examples.y.T])
            for each, y in zip(self.clones[k], examples.y[rows].T, strict=True):
                each.fit(x, y, **options)
        return True

    def _clone(self, seed: int) -> Any:
        """A clone whose unset seeds follow the model's."""
        fresh = clone(self.estimator)
        unset = [name for name, value in fresh.get_params().items() if value is None]
        seeds = {name: seed % 2**31 for name in unset if name.endswith("random_state")}
        return fresh.set_params(**seeds) if seeds else fresh

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        def predict(k: int, rows: np.ndarray | slice) -> np.ndarray:
            x = inputs.finite(k, rows)
            return np.stack([np.reshape(each.predict(x), len(x)) for each in self.clones[k]], 1)

        location = inputs.by_fold(fold, predict).astype(float)
        if np.isnan(location).any():
            raise ValueError(f"{self.label}, {self.estimator!r}, predicted NaN.")
        return Prediction(location)

    def to_record(self) -> Record:
        """A record that `state_dict` and pickle can hold, but no model file."""
        return {"estimator": self.estimator, "label": self.label, "clones": self.clones}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls(record["estimator"], record["label"])
        expert.clones = record["clones"]
        return expert
