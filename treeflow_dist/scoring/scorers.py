"""Scores as scikit-learn's `scoring=` takes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from torch import Tensor
from torch.distributions import Distribution

from ..data.matching import check_aligned
from ..data.observations import read_weights
from .scores import by_row, crps, log_score

REQUESTS = dict.fromkeys(["sample_weight", "y_upper", "context", "offset", "exposure"], True)


@dataclass(frozen=True, eq=False, repr=False)
class Scorer:
    """Minus the mean of a score, for an estimator, pipeline or search that ends in `predict_dist`.

    With scikit-learn's metadata routing, it receives `sample_weight` and `y_upper` for the score,
    and `context`, `offset` and `exposure` for the prediction. It does not ask for `groups`, since
    a splitter holds those out whole.

    Args:
        score: A function of a forecast and y, with one value per row.

    Examples:
        >>> from functools import partial
        >>> from treeflow_dist.scoring import pinball_score
        >>> scorer = Scorer(partial(pinball_score, level=0.9))
        >>> sorted(scorer.get_metadata_routing().consumes("score", ["y_upper", "groups"]))
        ['y_upper']
    """

    score: Callable[..., Tensor]
    requests: Mapping[str, bool | str | None] = field(default_factory=REQUESTS.copy)

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        y_upper: Any = None,
        **per_row: Any,
    ) -> float:
        check_aligned(X, y=y, sample_weight=sample_weight, y_upper=y_upper)
        per_row = {name: values for name, values in per_row.items() if values is not None}
        censoring = {} if y_upper is None else {"y_upper": y_upper}
        scores = by_row(self.score(_predict_dist(estimator, X, per_row), y, **censoring))
        weight = read_weights(sample_weight, len(scores))
        return -float(np.average(scores[weight > 0], weights=weight[weight > 0]))

    def __repr__(self) -> str:
        return f"Scorer({getattr(self.score, '__name__', self.score)})"

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """A copy with other requests for metadata, each True, False, None or an alias."""
        return replace(self, requests={**self.requests, **requests})

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        for name, alias in self.requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    def _accept_sample_weight(self) -> bool:
        return True  # scikit-learn asks each of several scorers when routing is off


crps_scorer = Scorer(crps)
"""Minus the mean CRPS, for scikit-learn's `scoring=`."""

log_scorer = Scorer(log_score)
"""The mean log-likelihood, for scikit-learn's `scoring=`. It takes censored rows."""


def _predict_dist(estimator: Any, X: Any, per_row: dict[str, Any]) -> Distribution:
    if isinstance(estimator, Pipeline):
        transformed = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _predict_dist(estimator[-1], transformed, per_row)
    if hasattr(estimator, "best_estimator_"):
        return _predict_dist(estimator.best_estimator_, X, per_row)
    return estimator.predict_dist(X, **per_row)
