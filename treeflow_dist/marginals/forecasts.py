"""Pair a forecast with its observations, and draw from it."""

from collections.abc import Callable, Mapping
from functools import wraps
from math import inf
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent

from ..data.frames import as_array
from ..data.matching import check_aligned, read_by_name
from ..distributions.base import RowDistribution
from ..numerics.seeding import seeded

Forecast: TypeAlias = Any  # a distribution, or samples along the first dimension
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_tensor(label: str, values: Any, names: list[str] | None = None) -> Tensor:
    """Any container as a tensor. A table's columns are put in the order of `names`."""
    if isinstance(values, Tensor):
        return values
    if type(values) is np.ndarray and values.dtype == np.float64 and values.flags.carray:
        return torch.from_numpy(values)  # samples can be too large to copy
    return torch.from_numpy(read_by_name(label, values, names))


def pair(forecast: Forecast, y: Any, label: str = "y") -> tuple[Forecast, Tensor]:
    """Check that a forecast has y's shape. Masked rows get a NaN observation."""
    is_single = not isinstance(y, Mapping | list) and as_array(y).dtype == np.float32
    y = as_tensor(label, y, target_names(forecast)).double()
    if not isinstance(forecast, Distribution):
        samples = as_tensor("forecast", forecast)
        if samples.dim() == 0 or samples.shape[1:] != y.shape or len(samples) < 2:
            raise ValueError(
                f"The samples have shape {tuple(samples.shape)} and {label} has shape "
                f"{tuple(y.shape)}. Samples need y's shape after a first dimension of two or "
                "more draws."
            )
        return samples, y.to(samples.device)
    if not forecast.batch_shape and y.dim() == len(forecast.event_shape) + 1:
        forecast = forecast.expand(y.shape[:1])  # one forecast for every row
    shape = forecast.batch_shape + forecast.event_shape
    if shape != y.shape:
        raise ValueError(
            f"The forecast has shape {tuple(shape)}, but {label} has shape {tuple(y.shape)}."
        )
    forecast, is_scored = _unmask(forecast)
    y = y.to(draw(forecast, 1).device)
    y = to_double(forecast, y.float()) if is_single else y
    is_scored = is_scored.view(is_scored.shape + (1,) * len(forecast.event_shape))
    return forecast, y.where(is_scored.to(y.device), torch.nan)


def pair_censored(forecast: Forecast, y: Any, y_upper: Any) -> tuple[Forecast, Tensor, Tensor]:
    """As `pair`, for observations in `[y, y_upper]`. A row that lacks either end lacks both."""
    if y_upper is None:
        forecast, y = pair(forecast, y)
        return forecast, y, y
    check_aligned(None, y=y, y_upper=y_upper)
    high = pair(forecast, y_upper, "y_upper")[1]
    forecast, low = pair(forecast, y)
    if high.shape != low.shape:
        raise ValueError(
            f"y_upper has shape {tuple(high.shape)}, but y has shape {tuple(low.shape)}."
        )
    if isinstance(forecast, Distribution) and forecast.event_shape:
        raise ValueError(
            f"y_upper needs one target, but the forecast has events of shape "
            f"{tuple(forecast.event_shape)}."
        )
    faults = {
        "y_upper must not be below y": high < low,
        "y or y_upper must be finite": low.isinf() & high.isinf(),
    }
    for rule, is_broken in faults.items():
        if is_broken.any():
            row = int(torch.atleast_1d(is_broken).nonzero()[0, 0])
            raise ValueError(
                f"In row {row}, y is {low[is_broken][0]:g} and y_upper is "
                f"{high[is_broken][0]:g}: {rule}. An exact observation has y_upper equal to y."
            )
    missing = low.isnan() | high.isnan()
    return forecast, low.masked_fill(missing, torch.nan), high.masked_fill(missing, torch.nan)


def uncensored(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function that needs exact observations, so that it says why it refuses `y_upper`."""

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if kwargs.pop("y_upper", None) is not None:
            raise ValueError(
                f"{function.__name__} needs exact observations, so it cannot take y_upper. For "
                "censored rows use log_score, pit, brier_score, integrated_brier_score or "
                "concordance."
            )
        return function(*args, **kwargs)

    return checked


def target_names(forecast: Forecast) -> list[str] | None:
    """The fitted names of several targets, also under masks and transforms."""
    while not hasattr(forecast, "target_names") and hasattr(forecast, "base_dist"):
        forecast = forecast.base_dist
    return getattr(forecast, "target_names", None)


def to_double(d: Distribution, y: Tensor) -> Tensor:
    """Values in float64. One that is a point mass rounded to float32 is put back on that mass."""
    return d._observed(y) if isinstance(d, RowDistribution) else y.double()


def draw(forecast: Forecast, count: int = 2000) -> Tensor:
    """The samples themselves, or repeatable draws that leave the random state alone."""
    if not isinstance(forecast, Distribution):
        return as_tensor("forecast", forecast)
    with seeded(0, torch.device("cuda" if torch.cuda.is_initialized() else "cpu")):
        return forecast.sample(torch.Size([count]))


def accepts_any_value(d: Distribution) -> bool:
    """Whether a distribution answers for NaN and outside its support, as TreeFlow's do."""
    return hasattr(d, "crps")


def log_prob(d: Distribution, x: Tensor) -> Tensor:
    """`d.log_prob`, but `-inf` outside the support and NaN for NaN, where torch would raise."""
    if accepts_any_value(d):
        return d.log_prob(x)
    event = tuple(range(-len(d.event_shape), 0))
    missing = x.isnan().any(event) if event else x.isnan()
    inside = d.support.check(x) & ~missing  # type: ignore[union-attr]
    stand_in = draw(d, 1)[0]
    safe = torch.where(inside.view(inside.shape + (1,) * len(event)), x, stand_in)
    return d.log_prob(safe.to(stand_in.dtype)).where(inside, -inf).where(~missing, torch.nan)


def _unmask(d: Distribution) -> tuple[Distribution, Tensor]:
    """A distribution without its Pyro masks, and the batch entries that they let through."""
    if isinstance(d, MaskedDistribution):
        inner, is_scored = _unmask(d.base_dist)
        return inner.expand(d.batch_shape), is_scored & d._mask
    if isinstance(d, Independent):
        inner, is_scored = _unmask(d.base_dist)
        dims = d.reinterpreted_batch_ndims
        return Independent(inner, dims), is_scored.expand(inner.batch_shape).flatten(-dims).all(-1)
    return d, torch.tensor(True)
