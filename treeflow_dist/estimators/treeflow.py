"""`TreeFlow` as a scikit-learn regressor."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metadata_routing import UNUSED
from torch.distributions import constraints

from ..data.matching import check_aligned, column_names, read_by_name
from ..distributions.univariate import TreeFlowDistribution
from ..features.context import ContextNet
from ..features.contract import Featurizer
from ..featurizers.frozen_trees import CatBoostFeaturizer
from ..flows.exact import ExactFlow
from ..model.fitting.recipe import Loss
from ..model.parts import Factory
from ..model.treeflow import MODULES, TreeFlow
from ..numerics.levels import checked_levels
from ..numerics.seeding import seeded
from .base import TableEstimator
from .parameters import options_of, with_options

PER_ROW = {"context": True, "offset": True, "exposure": True}


class TreeFlowRegressor(RegressorMixin, TableEstimator):
    """`TreeFlow` for scikit-learn. Methods return NumPy arrays, apart from `predict_dist`.

    The arguments are those of `TreeFlow` and its `fit`, with `random_state` for `seed`. A part's
    options are nested parameters, such as `featurizer__depth`. Under metadata routing, `groups`,
    `context`, `y_upper`, `validation`, `offset` and `exposure` arrive without being requested.

    Args:
        point: What `predict` returns by default: `"mean"`, `"median"` or `"mode"`.

    Attributes:
        model_: The fitted `TreeFlow`.

    Examples:
        >>> x = np.linspace(0, 1, 100)[:, None]
        >>> regressor = TreeFlowRegressor(max_steps=5).set_params(featurizer__depth=3)
        >>> regressor.fit(x, np.sin(9 * x[:, 0])).predict_interval(x[:3]).shape
        (3, 2)
    """

    __metadata_request__fit = PER_ROW | {"y_upper": True, "validation": True}
    __metadata_request__predict = PER_ROW | {"groups": True, "point": UNUSED}
    __metadata_request__score = PER_ROW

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
        monotone: Mapping[str | int, int] | None = None,
        cv: Any = None,
        max_steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.featurizer = featurizer
        self.context_net = context_net
        self.flow = flow
        self.support = support
        self.point = point
        self.loss = loss
        self.categorical = categorical
        self.monotone = monotone
        self.cv = cv
        self.max_steps = max_steps
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters and, if `deep`, the options of the parts."""
        params = super().get_params(deep)
        for role, part in self._parts().items() if deep else ():
            params |= {f"{role}__{name}": value for name, value in options_of(part).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A part whose options change is replaced, and not altered."""
        changes: dict[str, dict[str, Any]] = {}
        for key in list(params):
            role, _, name = key.partition("__")
            if name and role in MODULES:
                changes.setdefault(role, {})[name] = params.pop(key)
        super().set_params(**params)
        for role, options in changes.items():
            setattr(self, role, with_options(self._parts()[role], options))
        return self

    def _parts(self) -> dict[str, Any]:
        return {
            "featurizer": CatBoostFeaturizer() if self.featurizer is None else self.featurizer,
            "context_net": ContextNet if self.context_net is None else self.context_net,
            "flow": ExactFlow if self.flow is None else self.flow,
        }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        context: Any = None,
        y_upper: Any = None,
        validation: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **options: Any,
    ) -> Self:
        """Fit. The keywords, and further options such as `device`, are those of `TreeFlow.fit`."""
        self._require_target(y)
        support = self.support or constraints.real
        model = TreeFlow(
            self.featurizer, self.context_net, self.flow, support, self._seed(), self.max_steps
        )
        keywords = _given(
            sample_weight=sample_weight,
            groups=groups,
            context=context,
            y_upper=y_upper,
            validation=validation,
            offset=offset,
            exposure=exposure,
            categorical=self.categorical,
            monotone=self.monotone,
            cv=self.cv,
            loss=self.loss,
            progress=False,
        )
        model.fit(self._checked(X, reset=True), y, **keywords | options)
        self.target_names_ = column_names(y)
        # scikit-learn expects a row's result to ignore its batch beyond float32's digits.
        self.model_ = model.double()
        return self

    def predict_dist(self, X: Any, **per_row: Any) -> TreeFlowDistribution:
        """Each row's whole distribution.

        Args:
            **per_row: Keywords of calling a `TreeFlow`, such as `context`, `offset`, `exposure`
                and `groups`. The other methods that predict take them too.
        """
        X = self._checked(X)
        return self.model_(X, **_given(**per_row))

    def predict(
        self,
        X: Any,
        point: str | None = None,
        *,
        context: Any = None,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        **options: Any,
    ) -> np.ndarray:
        """Each row's `"mean"`, `"median"` or `"mode"`."""
        point = point or self.point
        if point not in ("mean", "median", "mode"):
            raise ValueError(f"point must be 'mean', 'median' or 'mode'; got {point!r}.")
        d = self.predict_dist(
            X, context=context, offset=offset, exposure=exposure, groups=groups, **options
        )
        values = d.quantiles([0.5])[0] if point == "median" else getattr(d, point)
        return values.numpy(force=True)

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float] = (0.05, 0.5, 0.95), **per_row: Any
    ) -> np.ndarray:
        """Quantiles along the last dimension."""
        levels = checked_levels(quantiles).tolist()
        return self.predict_dist(X, **per_row).quantiles(levels).movedim(0, -1).numpy(force=True)

    def predict_interval(self, X: Any, level: float = 0.9, **per_row: Any) -> np.ndarray:
        """The central interval's low and high end along the last dimension."""
        return torch.stack(self.predict_dist(X, **per_row).interval(level), -1).numpy(force=True)

    def sample(
        self, X: Any, n_samples: int = 1, random_state: Any = None, **per_row: Any
    ) -> np.ndarray:
        """Draws along the first dimension, as `treeflow_dist.scoring` takes them."""
        d = self.predict_dist(X, **per_row)
        with seeded(check_random_state(random_state).randint(2**30), self.model_._like.device):
            return d.sample((n_samples,)).numpy(force=True)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        context: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """The R² of `predict`. To judge the whole distribution, use `scoring.crps_scorer`."""
        check_aligned(X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X, context=context, offset=offset, exposure=exposure)
        observed = read_by_name("y", y, self.target_names_)
        return r2_score(observed, predicted, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
