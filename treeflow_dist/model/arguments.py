"""Check the arguments of a fit or a prediction against each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.matching import column_names, read_by_name
from ..data.observations import Observations, check_exposure
from ..distributions.base import RowDistribution
from ..distributions.supports import Support
from ..distributions.target import Target
from .fitting.recipe import Loss

VALIDATION_KEYS = ("X", "y", "sample_weight", "context", "offset", "exposure", "y_upper")


def read_validation(validation: Any, data: Observations) -> Observations | None:
    if validation is None:
        return None
    if not isinstance(validation, Mapping):
        is_pair = isinstance(validation, Sequence) and len(validation) == 2
        if not is_pair or isinstance(validation[0], tuple):
            raise TypeError(
                "validation must be one set of rows: validation=(X, y), or a mapping with those "
                f"keys; got a {type(validation).__name__}. Join several sets into one."
            )
        validation = dict(zip("Xy", validation, strict=True))
    if not {"X", "y"} <= set(validation) <= set(VALIDATION_KEYS):
        raise ValueError(
            f"validation needs the keys X and y, and takes {VALIDATION_KEYS[2:]}; "
            f"got {tuple(validation)}."
        )
    rows = Observations.read(**validation, like=data)
    if not len(rows):
        raise ValueError("validation has no rows.")
    for name, given, fitted in (("y", rows.low, data.low), ("context", rows.context, data.context)):
        if given.shape[1] != fitted.shape[1]:
            raise ValueError(
                f"The validation {name} has {given.shape[1]} columns, not {fitted.shape[1]}."
            )
    _check_offsets_given(rows.offset_names, data.offset_names, "validation needs")
    return rows


def check_rows(rows: Observations, support: Support, loss: Loss) -> None:
    support.check(rows.low, rows.high)
    if "exposure" in rows.offset_names:
        _check_log_link(support)
    if loss == "crps" and (rows.low != rows.high).any():
        raise ValueError("loss='crps' cannot score censored rows.")


def read_offset(known: dict[str, Any], fitted: list[str], target: Target) -> Tensor | None:
    """The sum of an `offset` and the log of an `exposure`, for a prediction."""
    given = {name: values for name, values in known.items() if values is not None}
    _check_offsets_given(list(given), fitted, "Predictions need")
    terms = []
    for name, values in given.items():
        if name == "exposure":
            _check_log_link(target.support)
        if not isinstance(values, Tensor):
            is_one_column = len(column_names(values) or ()) <= 1
            values = read_by_name(name, values, None if is_one_column else target.names)
            if name == "exposure":
                check_exposure(values)
            values = torch.from_numpy(values[:, 0] if values.shape[1:] == (1,) else values)
        terms.append(values.double().log() if name == "exposure" else values.double())
    return sum(terms[1:], terms[0]) if terms else None


def per_row(offset: Tensor, d: RowDistribution) -> Tensor:
    """With several targets, one offset for each row moves them all."""
    is_per_row = bool(d.event_shape) and offset.shape == d.batch_shape[-1:]
    return offset.unsqueeze(-1) if is_per_row else offset


def _check_offsets_given(given: list[str], fitted: list[str], subject: str) -> None:
    if len(given) < len(fitted):
        names = " and ".join(f"{name}=" for name in fitted)
        raise ValueError(f"The model is fitted with {names}. {subject} that too.")


def _check_log_link(support: Support) -> None:
    if support.link != "log":
        raise ValueError(
            "exposure multiplies the mean, so it needs a log link: support=constraints.positive, "
            f"nonnegative or nonnegative_integer. This target has the {support.link} link, and "
            "takes offset=."
        )
