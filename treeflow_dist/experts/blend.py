"""The blend of the experts' out-of-fold predictions, which is the anchor."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import nnls

from ..features.contract import Examples
from . import weighted
from .base import Expert, Hint, Prediction, Record
from .boosted_trees import BoostedTrees
from .inputs import Inputs
from .kernel import Kernel
from .linear import Linear
from .neighbours import Neighbours
from .regressor import Regressor
from .smoother import Smoother
from .targets import Link

KINDS: dict[str, type[Expert]] = {
    expert.kind: expert
    for expert in (BoostedTrees, Smoother, Kernel, Linear, Neighbours, Regressor)
}

MIN_GAIN = 0.001  # an expert that lowers the error by less is not worth its time at prediction
MIN_WEIGHT = 0.02
PRIOR_ROWS = 4.0  # the pull of the weights towards equality, in rows


@dataclass(frozen=True)
class Blend:
    """Fitted experts with their weights: stacking (Wolpert, 1992), under a robust loss.

    Attributes:
        weights: `(folds, experts, targets)`, non-negative and summing to 1 over the experts. A
            fold's weights are chosen without the rows that it holds out.
        gap_scales: `(experts - 1, targets)`: each further expert's usual distance from the first.
        error_scale: `(targets,)`: the blend's usual distance from the target.
        width: The size of the last dimension of `anchors`.
        max_hint: Bounds the scaled gaps and hints, which a strange row can make enormous.
    """

    link: Link
    experts: list[Expert]
    weights: np.ndarray
    gap_scales: np.ndarray
    error_scale: np.ndarray
    width: int
    max_hint: float = 20.0

    @classmethod
    def empty(cls, link: Link) -> Self:
        """A blend of no experts, which predicts zero on the working scale."""
        targets = len(link.scale)
        weights = np.zeros((0, 0, targets))
        return cls(link, [], weights, np.zeros((0, targets)), np.ones(targets), targets)

    @classmethod
    def fit(cls, experts: Sequence[Expert], link: Link, examples: Examples, inputs: Inputs) -> Self:
        """Fit the experts to examples on the working scale, and keep those that earn a weight."""
        experts = _fit_experts(experts, examples, inputs)
        if not experts:
            return cls.empty(link)
        predictions = [expert.predict(inputs, examples.folds.tested) for expert in experts]
        locations = np.stack([each.location[:, 0].clip(*link.limits) for each in predictions])
        errors = locations - examples.y
        weight = examples.weight

        useful = _useful(errors, weight)
        kept = [i for i, expert in enumerate(experts) if i in useful or expert.essential]
        errors = errors[kept]
        weights = np.stack([_best_weights(errors, weight * ~own) for own in examples.folds.tests.T])

        def usual(distances: np.ndarray) -> np.ndarray:
            return 1.5 * weight @ np.abs(distances) / weight.sum() + 1e-9

        left = np.einsum("ert,ret->rt", errors, weights[examples.folds.tested])
        hints = [hint for i in kept for hint in predictions[i].hints.values()]
        width = len(kept) * errors.shape[2] + sum(hint.values.shape[2] for hint in hints)
        gap_scales = usual(errors[1:] - errors[0])
        return cls(link, [experts[i] for i in kept], weights, gap_scales, usual(left), width)

    def anchors(self, inputs: Inputs, fold: np.ndarray | None = None) -> np.ndarray:
        """`(rows, serving folds or 1, width)` values for `Features.anchors`.

        The blend comes first, in latent units. Then comes each further expert's gap to the first,
        since all are less sure where they differ, and then the experts' hints.
        """
        if not (self.experts and len(inputs)):
            return np.zeros((len(inputs), 1, self.width))
        predictions: list[Prediction] = [expert.predict(inputs, fold) for expert in self.experts]
        locations = [each.location.clip(*self.link.limits) for each in predictions]
        weights = self.weights[inputs.encoding.serving if fold is None else fold[:, None]]
        blend = (weights * np.stack(np.broadcast_arrays(*locations), 2)).sum(2)
        pairs = zip(locations[1:], self.gap_scales, strict=True)
        gaps = [(location - locations[0]) / scale for location, scale in pairs]
        hints = [self._scaled(hint, blend) for each in predictions for hint in each.hints.values()]
        parts = [self.link.to_latent(blend, inputs, fold)]
        parts += [each.clip(-self.max_hint, self.max_hint) for each in gaps + hints]
        shape = parts[0].shape[:2]
        return np.concatenate([np.broadcast_to(p, (*shape, p.shape[2])) for p in parts], 2)

    def _scaled(self, hint: Hint, blend: np.ndarray) -> np.ndarray:
        """A hint near zero and of about unit scale."""
        match hint.kind:
            case "location":
                return (hint.values - blend) / self.error_scale
            case "spread":
                return np.log(hint.values / self.error_scale + 0.1)
            case "share":
                return 4 * hint.values - 2

    def to_record(self) -> Record:
        return {
            "link": self.link.to_record(),
            "experts": [expert.to_record() | {"kind": expert.kind} for expert in self.experts],
            "weights": torch.tensor(self.weights),
            "gap_scales": torch.tensor(self.gap_scales),
            "error_scale": torch.tensor(self.error_scale),
            "width": self.width,
            "max_hint": self.max_hint,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        names = ("weights", "gap_scales", "error_scale")
        return cls(
            link=Link.from_record(record["link"]),
            experts=[KINDS[each["kind"]].from_record(each) for each in record["experts"]],
            width=record["width"],
            max_hint=record["max_hint"],
            **{name: record[name].numpy(force=True) for name in names},
        )


def _fit_experts(experts: Sequence[Expert], examples: Examples, inputs: Inputs) -> list[Expert]:
    """Fit the concurrent experts side by side, and return those that learned."""
    examples.progress.reset(len(experts))

    def fit(expert: Expert) -> list[Expert]:
        learned = expert.fit(examples, inputs)
        examples.progress.update()
        return [expert] if learned else []

    concurrent = [expert for expert in experts if expert.concurrent]
    fitted = []
    cores = torch.get_num_threads()
    # Torch's random numbers are global, so an expert that draws any stays on this thread.
    aside = [expert for expert in concurrent if not expert.draws_from_torch]
    worker = ThreadPoolExecutor(max(len(aside), 1))
    try:
        torch.set_num_threads(1)
        pending = worker.map(fit, aside)
        for expert in concurrent:
            fitted += [] if expert in aside else fit(expert)
        fitted += sum(pending, [])
    finally:
        torch.set_num_threads(cores)
        worker.shutdown(wait=False, cancel_futures=True)
    for expert in experts:
        fitted += [] if expert.concurrent else fit(expert)
    return [expert for expert in experts if expert in fitted]


def _useful(errors: np.ndarray, weight: np.ndarray) -> list[int]:
    """The experts that remain when the least weighted go, for as long as they are not missed."""

    def blended(experts: list[int]) -> tuple[np.ndarray, np.ndarray]:
        weights = _best_weights(errors[experts], weight)
        left = (weights[:, None] * errors[experts]).sum(0)
        return weights.mean(1), weight @ np.abs(left) + 1e-300

    # Few rows cannot tell a small gain from none, and choosing by them would flatter the rest.
    tolerance = MIN_GAIN - min(0.5 / weighted.effective_rows(weight), MIN_GAIN)
    useful = list(range(len(errors)))
    weights, error = blended(useful)
    while len(useful) > 1:
        others = np.delete(useful, weights.argmin()).tolist()
        other_weights, other_error = blended(others)
        unmissed = tolerance and (other_error / error).mean() < 1 + tolerance
        if not unmissed and weights.min() > MIN_WEIGHT:
            break
        useful = others
        weights = other_weights
        error = other_error
    return useful


def _best_weights(errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The `(experts, targets)` convex weights that minimise a Huber loss of the blended errors.

    Args:
        errors: `(experts, rows, targets)`.
        weight: `(rows,)`.
    """
    count = len(errors)
    equal = np.full(count, 1 / count)
    if not weight.any():
        return np.tile(equal[:, None], errors.shape[2])
    weight = weight / weight.sum()
    prior = PRIOR_ROWS / weighted.effective_rows(weight)
    best = []
    for each in errors.transpose(2, 0, 1):
        weights = equal
        for _ in range(4):
            left = np.abs(weights @ each) + 1e-12
            influence = weight / np.maximum(left, weight @ left)
            moments = (each * influence) @ each.T / (influence @ left**2)
            # With weights that sum to 1, this ridge pulls them towards equality.
            values, vectors = np.linalg.eigh(moments + prior * np.eye(count))
            root = np.sqrt(values.clip(0))[:, None] * vectors.T
            # The least |root w| on the simplex has the direction of this non-negative solution.
            weights = nnls(np.vstack([root, np.ones(count)]), np.eye(count + 1)[-1])[0]
            weights /= weights.sum()
        best.append(weights)
    return np.stack(best, 1)
