"""Differentiable trees as scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor
from torch.distributions import Normal, constraints

from ..data.folds import make_folds
from ..data.frames import read_frame
from ..data.matching import check_aligned
from ..data.observations import Observations, check_enough
from ..data.options import real_number, whole_number
from ..data.schema import Schema
from ..distributions.supports import Support
from ..features.contract import Examples, Features
from ..featurizers.soft_trees import NeuroTreeFeaturizer
from ..model.pipeline import NETWORK_ROWS
from ..nn.training import Schedule, train_on_folds
from ..numerics.progress import progress_bar
from ..numerics.robust import robust_scale
from ..numerics.seeding import seeded
from .base import TableEstimator, unmasked

CPU = torch.device("cpu")
SCHEDULE = Schedule(rate=0.01, decay=0.01, length=2)
LOSSES = ("squared", "absolute", "gaussian", "tweedie")


class _NeuroTreeEstimator(TableEstimator):
    """One NeuroTree per fold, stopped early on the rows that each has not seen, and averaged."""

    def __init__(
        self,
        *,
        trees: int = 32,
        depth: int = 4,
        categorical: Sequence[str | int] | None = None,
        cv: Any = None,
        max_steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.trees = trees
        self.depth = depth
        self.categorical = categorical
        self.cv = cv
        self.max_steps = max_steps
        self.random_state = random_state

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """From `(members, rows, outputs)` and `(rows,)` to `(members, rows)`."""
        raise NotImplementedError

    def _target(self, X: Any, y: Any, **per_row: Any) -> np.ndarray:
        self._require_target(y)
        check_aligned(X, y=y, **per_row)
        return column_or_1d(unmasked(y), warn=True)

    def _train(
        self, X: Any, groups: Any, data: Observations, y: np.ndarray, start: Sequence[float]
    ) -> None:
        """Fit to y, the target as the loss takes it, from `start`, the best constant outputs."""
        trees = whole_number("trees", self.trees, minimum=1)
        depth = whole_number("depth", self.depth, minimum=1)
        steps = None if self.max_steps is None else whole_number("max_steps", self.max_steps, 1)
        seed = self._seed()
        check_enough(data.weight)
        folds = make_folds(X, data.frame, data.low, groups, self.cv, seed)
        schema = Schema.infer(data.frame, self.categorical)
        # Under time-ordered folds the earlier members would be stale, so there is only the last.
        is_forward = not folds.trains[folds.tested == folds.splits - 1, 0].any()
        members = [folds.splits - 1] if is_forward else list(range(folds.splits))
        examples = Examples(
            table=schema.encode(data.frame),
            y=y[:, None],
            low=y[:, None],
            high=y[:, None],
            weight=data.weight,
            folds=folds,
            members=len(members),
            seed=seed,
            device=CPU,
            progress=progress_bar(False),
        )
        model = NeuroTreeFeaturizer(trees=trees, depth=depth, width=len(start))
        offset = torch.tensor(start, dtype=torch.float32)
        target = torch.from_numpy(y)
        trains = folds.trains.T[members] * data.weight
        tests = folds.tests.T[members] * data.weight
        with seeded(seed, CPU):
            model.fit(examples)
            features = model.float()(examples.table).cast(offset)

            def loss(rows: Tensor, shares: Tensor) -> Tensor:
                outputs = _outputs(model, features[rows], offset)
                return (self._losses(outputs, target[rows]) * shares).sum()

            self.history_ = train_on_folds(model, loss, trains, tests, SCHEDULE, steps)
        self.schema_ = schema
        self.start_ = offset.double()
        self.model_ = model.double()

    def _member_outputs(self, X: Any) -> Tensor:
        frame = read_frame(self._checked(X))
        features = self.model_(self.schema_.encode(frame))
        starts = range(0, max(len(features), 1), NETWORK_ROWS)
        parts = [_outputs(self.model_, features[i : i + NETWORK_ROWS], self.start_) for i in starts]
        return torch.cat(parts, 1)


def _outputs(model: NeuroTreeFeaturizer, features: Features, start: Tensor) -> Tensor:
    return start + model.refine(features) * model.trees**0.5  # a mean of trees moves too slowly


class NeuroTreeRegressor(RegressorMixin, _NeuroTreeEstimator):
    """Differentiable trees for point predictions, with early stopping.

    Args:
        loss: `"squared"`, `"absolute"`, `"gaussian"` (which also gives `predict_dist`), or
            `"tweedie"` for targets that are not negative.
        power: The Tweedie variance power, between 1 and 2.
        trees: The number of trees in each fold's `NeuroTree`.
        depth: Their depth.

    Examples:
        >>> x = np.linspace(-1, 1, 100)[:, None]
        >>> regressor = NeuroTreeRegressor(trees=4, cv=2, max_steps=100).fit(x, 3 * x[:, 0])
        >>> regressor.score(x, 3 * x[:, 0]) > 0.9
        True
    """

    def __init__(
        self,
        loss: str = "squared",
        *,
        power: float = 1.5,
        trees: int = 32,
        depth: int = 4,
        categorical: Sequence[str | int] | None = None,
        cv: Any = None,
        max_steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            trees=trees,
            depth=depth,
            categorical=categorical,
            cv=cv,
            max_steps=max_steps,
            random_state=random_state,
        )
        self.loss = loss
        self.power = power

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit. No fold divides one of the `groups`."""
        if self.loss not in LOSSES:
            raise ValueError(f"loss must be one of {LOSSES}; got {self.loss!r}.")
        if not 1 < real_number("power", self.power) < 2:
            raise ValueError(f"power must lie between 1 and 2; got {self.power}.")
        is_tweedie = self.loss == "tweedie"
        support = Support.of(constraints.nonnegative if is_tweedie else constraints.real)
        y = self._target(X, y, sample_weight=sample_weight, groups=groups)
        data = Observations.read(self._checked(X, reset=True), y, sample_weight)
        support.check(data.low, data.high)
        y = data.low[:, 0]
        loc = 0.0 if is_tweedie else float(np.median(y))
        scale = float(y.mean() or 1.0) if is_tweedie else robust_scale(y)
        start = [0.0, 0.0] if self.loss == "gaussian" else [0.0]
        self._train(X, groups, data, (y - loc) / scale, start)
        self.loc_ = loc
        self.scale_ = scale
        return self

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        centre = outputs[..., 0]
        if self.loss == "tweedie":
            one = 1 - self.power
            two = 2 - self.power
            return (two * centre).exp() / two - y * (one * centre).exp() / one
        if self.loss == "gaussian":
            log_sd = outputs[..., 1]
            return log_sd + ((y - centre) / log_sd.exp()).square() / 2
        return (y - centre).abs() ** (2 if self.loss == "squared" else 1)

    def predict(self, X: Any) -> np.ndarray:
        """The mean, or under the absolute loss the median."""
        centres = self._member_outputs(X)[..., 0]
        if self.loss == "tweedie":
            centres = centres.exp()
        return centres.mean(0).numpy() * self.scale_ + self.loc_

    def predict_dist(self, X: Any) -> Normal:
        """Each row's normal distribution, under the Gaussian loss."""
        if self.loss != "gaussian":
            raise ValueError(f"predict_dist needs loss='gaussian'; this one has {self.loss!r}.")
        means, log_sds = self._member_outputs(X).unbind(-1)
        variance = (2 * log_sds).exp().mean(0) + means.var(0, correction=0)
        return Normal(means.mean(0) * self.scale_ + self.loc_, variance.sqrt() * self.scale_)


class NeuroTreeClassifier(ClassifierMixin, _NeuroTreeEstimator):
    """Differentiable trees for two or more classes, with early stopping.

    Args:
        trees: The number of trees in each fold's `NeuroTree`.
        depth: Their depth.

    Examples:
        >>> x = np.linspace(-1, 1, 100)[:, None]
        >>> sign = np.where(x[:, 0] > 0, "plus", "minus")
        >>> NeuroTreeClassifier(trees=4, cv=2, max_steps=50).fit(x, sign).predict([[0.9]]).item()
        'plus'
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit. No fold divides one of the `groups`."""
        y = self._target(X, y, sample_weight=sample_weight, groups=groups)
        if y.dtype == object and (missing := pd.isna(y)).any():
            raise ValueError(f"y is missing in row {missing.argmax()}: drop or fill such rows.")
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        data = Observations.read(self._checked(X, reset=True), codes, sample_weight)
        if not np.ptp(codes[data.weight > 0]):
            raise ValueError("y has one class; classification needs at least two.")
        counts = np.bincount(codes, data.weight / data.weight.mean())
        self._train(X, groups, data, codes, np.log(counts + 1e-3).tolist())
        self.classes_ = classes
        return self

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -outputs.log_softmax(-1).take_along_dim(y[None, :, None], -1)[..., 0]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(rows, classes)` probabilities, in the order of `classes_`."""
        return self._member_outputs(X).softmax(-1).mean(0).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
