"""Thin scikit-learn shells."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor
from torch.distributions import Normal, constraints

from .data.folds import make_folds
from .data.frames import read_frame
from .data.observations import Observations
from .data.schema import Schema
from .data.target import Support
from .distributions.univariate import TreeFlowDistribution
from .features.contract import Examples, Featurizer
from .featurizers.soft_trees import NeuroTreeFeaturizer
from .model.fitting import Loss, check_enough
from .model.network import NETWORK_ROWS
from .model.parts import Factory
from .model.treeflow import TreeFlow
from .nn.training import Schedule, train_on_folds
from .numerics.levels import checked_levels
from .numerics.progress import progress_bar
from .numerics.robust import robust_scale
from .numerics.seeding import seeded

CPU = torch.device("cpu")
SCHEDULE = Schedule(rate=0.01, decay=0.01, length=2)


class _TableEstimator(BaseEstimator):
    random_state: Any

    def _checked(self, X: Any, reset: bool = False) -> Any:
        """Arrays get scikit-learn's checks. Tables keep their types, and are matched by name."""
        if not reset:
            check_is_fitted(self)
        if not hasattr(X, "columns"):
            return validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
        if reset:
            self.n_features_in_ = X.shape[1]
            self.feature_names_in_ = np.array(list(read_frame(X).columns), dtype=object)
        return X

    def _seed(self, y: Any) -> int:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if isinstance(self.random_state, int):
            return self.random_state
        return int(check_random_state(self.random_state).randint(2**30))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class TreeFlowRegressor(RegressorMixin, _TableEstimator):
    """`TreeFlow` for scikit-learn. Methods return NumPy arrays, apart from `predict_dist`.

    The arguments are those of `TreeFlow` and its `fit`, with `random_state` for `seed`.

    Args:
        point: What `predict` returns by default: `"mean"`, `"median"` or `"mode"`.

    Attributes:
        model_: The fitted `TreeFlow`.
    """

    def __init__(
        self,
        featurizer: Featurizer | None = None,
        context_net: Factory | None = None,
        flow: Factory | None = None,
        support: constraints.Constraint | None = None,
        *,
        point: str = "mean",
        loss: Loss = "log_prob",
        categorical: Sequence[str | int] | None = None,
        cv: Any = None,
        max_steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.featurizer, self.context_net, self.flow = featurizer, context_net, flow
        self.support = support
        self.point, self.loss, self.categorical, self.cv = point, loss, categorical, cv
        self.max_steps, self.random_state = max_steps, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        """Fit. Further options, such as `groups`, go to `TreeFlow.fit`."""
        support = self.support or constraints.real
        model = TreeFlow(
            self.featurizer, self.context_net, self.flow, support, self._seed(y), self.max_steps
        )
        own = {"categorical": self.categorical, "cv": self.cv, "loss": self.loss, "progress": False}
        model.fit(self._checked(X, reset=True), y, sample_weight=sample_weight, **own | options)
        # scikit-learn expects a row's result to ignore its batch beyond float32's digits.
        self.model_ = model.double()
        return self

    def predict_dist(self, X: Any) -> TreeFlowDistribution:
        """Each row's whole distribution."""
        X = self._checked(X)
        return self.model_(X)

    def predict(self, X: Any, point: str | None = None) -> np.ndarray:
        """Each row's `"mean"`, `"median"` or `"mode"`."""
        point = point or self.point
        if point not in ("mean", "median", "mode"):
            raise ValueError(f"point must be 'mean', 'median' or 'mode'; got {point!r}.")
        if point == "median":
            return self.predict_quantiles(X, [0.5])[..., 0]
        return getattr(self.predict_dist(X), point).numpy(force=True)

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float] = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Quantiles along the last dimension."""
        levels = checked_levels(quantiles).tolist()
        return self.predict_dist(X).quantiles(levels).movedim(0, -1).numpy(force=True)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """The central interval's low and high end along the last dimension."""
        return torch.stack(self.predict_dist(X).interval(level), -1).numpy(force=True)

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws along the first dimension, as `treeflow_dist.scoring` takes them."""
        d = self.predict_dist(X)
        with seeded(check_random_state(random_state).randint(2**30), self.model_._like.device):
            return d.sample((n_samples,)).numpy(force=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _NeuroTreeEstimator(_TableEstimator):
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
        self.trees, self.depth, self.categorical, self.cv = trees, depth, categorical, cv
        self.max_steps, self.random_state = max_steps, random_state

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """From `(members, rows, outputs)` and `(rows,)` to `(members, rows)`."""
        raise NotImplementedError

    def _train(
        self,
        X: Any,
        data: Observations,
        y: np.ndarray,
        start: Sequence[float],
        groups: Any,
        seed: int,
    ) -> None:
        """`start` holds the outputs that are best without any feature."""
        check_enough(data.weight)
        folds = make_folds(X, data.frame, y[:, None], groups, self.cv, seed)
        schema = Schema.infer(data.frame, self.categorical)
        table, column, bar = schema.encode(data.frame), y[:, None], progress_bar(False)
        model = NeuroTreeFeaturizer(trees=self.trees, depth=self.depth, width=len(start))
        with seeded(seed, CPU):
            model.fit(
                Examples(
                    table, column, column, column, data.weight, folds, folds.splits, seed, CPU, bar
                )
            )
            offset, target = torch.tensor(start, dtype=torch.float32), torch.from_numpy(y)
            features = model.float()(table).cast(offset)

            def loss(rows: Tensor, shares: Tensor) -> Tensor:
                return (
                    self._losses(_outputs(model, features[rows], offset), target[rows]) * shares
                ).sum()

            weights = (each.T[: folds.splits] * data.weight for each in (folds.trains, folds.tests))
            trains, tests = weights
            self.history_ = train_on_folds(model, loss, trains, tests, SCHEDULE, self.max_steps)
        self.schema_, self.start_, self.model_ = schema, offset.double(), model.double()

    def _member_outputs(self, X: Any) -> Tensor:
        frame = read_frame(self._checked(X))
        features = self.model_(self.schema_.encode(frame))
        starts = range(0, max(len(features), 1), NETWORK_ROWS)
        return torch.cat(
            [_outputs(self.model_, features[i : i + NETWORK_ROWS], self.start_) for i in starts], 1
        )


def _outputs(model: NeuroTreeFeaturizer, features: Any, start: Tensor) -> Tensor:
    return start + model.refine(features) * model.trees**0.5  # a mean of trees moves too slowly


class NeuroTreeRegressor(RegressorMixin, _NeuroTreeEstimator):
    """Differentiable trees for point predictions, with early stopping.

    Args:
        loss: `"squared"`, `"absolute"`, `"gaussian"` (which also gives `predict_dist`), or
            `"tweedie"` for targets that are not negative.
        power: The Tweedie variance power, between 1 and 2.
        trees: The number of trees in each fold's `NeuroTree`.
        depth: Their depth.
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
        self.loss, self.power = loss, power

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit. No fold divides one of the `groups`."""
        if self.loss not in (known := ("squared", "absolute", "gaussian", "tweedie")):
            raise ValueError(f"loss must be one of {known}; got {self.loss!r}.")
        if not 1 < self.power < 2:
            raise ValueError(f"power must lie between 1 and 2; got {self.power}.")
        seed, tweedie = self._seed(y), self.loss == "tweedie"
        support = Support.of(constraints.nonnegative if tweedie else constraints.real)
        data = Observations.read(
            support, self._checked(X, reset=True), column_or_1d(y, warn=True), sample_weight
        )
        y = data.low[:, 0]
        loc, scale = (0.0, y.mean() or 1.0) if tweedie else (np.median(y), robust_scale(y))
        self._train(
            X, data, (y - loc) / scale, [0.0] * (1 + (self.loss == "gaussian")), groups, seed
        )
        self.loc_, self.scale_ = float(loc), float(scale)
        return self

    def _losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        first, last = outputs[..., 0], outputs[..., -1]
        if self.loss == "tweedie":
            one, two = 1 - self.power, 2 - self.power
            return (two * first).exp() / two - y * (one * first).exp() / one
        if self.loss == "gaussian":
            return last + ((y - first) / last.exp()).square() / 2
        return (y - first).abs() ** (2 if self.loss == "squared" else 1)

    def predict(self, X: Any) -> np.ndarray:
        """The mean, or under the absolute loss the median."""
        first = self._member_outputs(X)[..., 0]
        return (first.exp() if self.loss == "tweedie" else first).mean(
            0
        ).numpy() * self.scale_ + self.loc_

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
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit. No fold divides one of the `groups`."""
        seed, X, y = self._seed(y), self._checked(X, reset=True), column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        data = Observations.read(Support(), X, codes, sample_weight)
        if not np.ptp(codes[data.weight > 0]):
            raise ValueError("y has one class; classification needs at least two.")
        self._train(
            X,
            data,
            codes,
            np.log(np.bincount(codes, data.weight / data.weight.mean()) + 1e-3).tolist(),
            groups,
            seed,
        )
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
