"""Either tail's probability for any torch distribution, on the whole line."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torch import distributions as td

from ..numerics import normal
from .forecasts import accepts_any_value, draw

SCIPY_TWINS: dict[type, Callable[[Any], tuple[Any, ...]]] = {  # torch gives these no cdf
    td.StudentT: lambda d: (stats.t, d.df, d.loc, d.scale),
    td.Beta: lambda d: (stats.beta, d.concentration1, d.concentration0),
    td.Poisson: lambda d: (stats.poisson, d.rate),
    td.Bernoulli: lambda d: (stats.bernoulli, d.probs),
    td.Binomial: lambda d: (stats.binom, d.total_count, d.probs),
    td.NegativeBinomial: lambda d: (stats.nbinom, d.total_count, 1 - d.probs),
}
SURVIVAL_FUNCTIONS: dict[type, Callable[[Any, Tensor], Tensor]] = {  # 1 - cdf rounds to zero
    td.Normal: lambda d, x: normal.cdf((d.loc - x) / d.scale),
    td.Exponential: lambda d, x: (-d.rate * x).exp(),
    td.Gamma: lambda d, x: torch.special.gammaincc(d.concentration.double(), d.rate * x),
}


def tail(d: Any, x: Tensor, upper: bool) -> Tensor:
    """`P(Y <= x)`, or with `upper` `P(Y > x)`. Raises NotImplementedError if there is no cdf."""
    if accepts_any_value(d):
        if upper and hasattr(d, "sf"):
            return d.sf(x).double()
        return 1 - d.cdf(x).double() if upper else d.cdf(x).double()
    if isinstance(d, td.MixtureSameFamily):
        weights = d.mixture_distribution.probs.double()
        tails = tail(d.component_distribution, x[..., None], upper)
        return (tails * weights).sum(-1) / weights.sum(-1)
    for kind, twin in SCIPY_TWINS.items():
        if isinstance(d, kind):
            family, *parameters = twin(d)
            arrays = [each.double().numpy(force=True) for each in (x, *parameters)]
            return x.new_tensor(family.sf(*arrays) if upper else family.cdf(*arrays))
    low, high = _bounds(d.support)
    inside = (x > low) & (x < high)
    within = _tail_within_support(d, torch.where(inside, x, draw(d, 1)[0]), upper)
    outside = x <= low if upper else x >= high
    return torch.where(inside, within, outside.double()).where(~x.isnan(), torch.nan)


def _tail_within_support(d: Any, x: Tensor, upper: bool) -> Tensor:
    if isinstance(d, td.TransformedDistribution):
        return _transformed_tail(d.base_dist, d.transforms, x, upper)
    if isinstance(d, td.Normal) and not upper:
        return normal.cdf((x - d.loc) / d.scale)  # torch's loses the lower tail too
    if not upper:
        return d.cdf(x)
    for kind, survival_function in SURVIVAL_FUNCTIONS.items():
        if isinstance(d, kind):
            return survival_function(d, x)
    return 1 - d.cdf(x)


def _transformed_tail(base: Any, transforms: list[Any], x: Tensor, upper: bool) -> Tensor:
    """Undo the last transform, and ask the law before it."""
    if not transforms:
        return tail(base, x, upper)
    *earlier, last = transforms

    def before(value: Tensor, upper: bool) -> Tensor:
        return _transformed_tail(base, earlier, value, upper)

    low, high = _bounds(last.codomain)
    x = x.clamp(min=low).clamp(max=high)
    if isinstance(last, td.AbsTransform):
        return before(x, upper) + (1 if upper else -1) * before(-x, False)
    rises = torch.as_tensor(last.sign > 0, device=x.device)
    x = last.inv(x)
    if rises.all():
        return before(x, upper)
    return torch.where(rises, before(x, upper), before(x, not upper))


def _bounds(constraint: Any) -> tuple[Any, Any]:
    return getattr(constraint, "lower_bound", -inf), getattr(constraint, "upper_bound", inf)
