"""Read and check the rows that `fit` is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .frames import Frame, as_array, read_frame
from .matching import check_aligned, column_names, group_labels, read_by_name

MIN_ROWS = 10
MAX_TARGETS = 64
NEGLIGIBLE = 1e-6  # a weight below this share of the mean counts as zero


@dataclass(frozen=True)
class Observations:
    """Checked rows with their targets.

    Attributes:
        low, high: `(rows, targets)` bounds on y, equal where a row is not censored.
        weight: With a mean of one.
        context: `(rows, covariates)`.
        offset: `(rows, targets)`, with the log of any exposure added.
        group: Each row's position in `group_names`; zero if there are no groups.
        offset_names: Which of `offset` and `exposure` were given.
        single: Whether y came as float32.
    """

    frame: Frame
    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray
    context: np.ndarray
    offset: np.ndarray
    group: np.ndarray
    group_names: list[str]
    target_names: list[str] | None
    context_names: list[str] | None
    offset_names: list[str]
    single: bool

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        context: Any = None,
        y_upper: Any = None,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        *,
        like: "Observations | None" = None,
    ) -> "Observations":
        """Named columns of `y` and `context` are matched to those of `like`, if it is given."""
        offsets = {"offset": offset, "exposure": exposure}
        check_aligned(
            X,
            y=y,
            sample_weight=sample_weight,
            context=context,
            y_upper=y_upper,
            groups=groups,
            **offsets,
        )
        frame = read_frame(X)
        if len(frame.shape) != 1:
            raise ValueError(
                f"X must be rows by columns to fit; its rows have shape {frame.shape}."
            )
        rows = len(frame)
        target_names = like.target_names if like else column_names(y)
        context_names = like.context_names if like else column_names(context)
        low, high = _read_bounds(y, y_upper, rows, target_names)
        covariates = np.zeros((rows, 0))
        if context is not None:
            covariates = _matrix("context", context, rows, context_names)
        group = np.zeros(rows, np.int8)
        group_names = list[str]()
        if groups is not None:
            group, group_names = group_labels(groups, rows)
        return cls(
            replace(frame, tensor=None),
            low,
            high,
            read_weights(sample_weight, rows),
            covariates,
            _read_offset(offset, exposure, low.shape, target_names),
            group,
            group_names,
            target_names,
            context_names,
            [name for name, values in offsets.items() if values is not None],
            single=not isinstance(y, dict) and as_array(y).dtype == np.float32,
        )

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: np.ndarray) -> "Observations":
        arrays = {name: values[rows] for name, values in self._arrays.items()}
        return replace(self, frame=self.frame[rows], **arrays)

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    @staticmethod
    def concatenate(parts: Sequence["Observations"]) -> "Observations":
        """Join shards that share no group."""
        if len(parts) == 1:
            return parts[0]
        frame = read_frame(pd.concat([pd.DataFrame(part.frame.columns) for part in parts]))
        firsts = np.cumsum([0, *(len(part.group_names) for part in parts)])
        parts = [replace(part, group=part.group + firsts[i]) for i, part in enumerate(parts)]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0]._arrays
        }
        group_names = [name for part in parts for name in part.group_names]
        return replace(parts[0], frame=frame, group_names=group_names, **arrays)


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weight = _matrix("sample_weight", sample_weight, rows, width=1)
    _refuse("sample_weight", weight, weight < 0, "weights must not be negative")
    if not weight.any():
        raise ValueError("sample_weight is zero in every row; some weights must be positive.")
    weight = weight[:, 0] / weight.max()
    weight /= weight.mean()
    return np.where(weight < NEGLIGIBLE, 0, weight)


def effective_rows(weight: np.ndarray) -> float:
    """Kish's effective sample size: the number of equal weights that would tell as much."""
    return float(weight.sum() ** 2 / max(weight @ weight, 1e-300))


def check_enough(weight: np.ndarray) -> None:
    if (rows := np.count_nonzero(weight)) < MIN_ROWS:
        raise ValueError(f"Fitting needs at least {MIN_ROWS} rows; got {rows} sample(s).")
    if (effective := effective_rows(weight)) < min(MIN_ROWS, rows / 4):
        raise ValueError(
            f"sample_weight leaves too few effective rows: {effective:.1f}, since row "
            f"{weight.argmax()} alone has {weight.max() / weight.sum():.0%} of the weight. Fitting "
            f"needs {MIN_ROWS}. Cap the largest weights."
        )


def check_exposure(exposure: np.ndarray) -> None:
    column = exposure.reshape(-1, 1)
    _refuse("exposure", column, column <= 0, "it must be positive")


def _read_bounds(
    y: Any, y_upper: Any, rows: int, names: list[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    low = _matrix("y", y, rows, names, allow_infinite=y_upper is not None)
    if not 0 < low.shape[1] <= MAX_TARGETS:
        raise ValueError(f"y has {low.shape[1]} columns; it needs between 1 and {MAX_TARGETS}.")
    if y_upper is None:
        return low, low
    if low.shape[1] > 1:
        raise ValueError(f"y_upper needs one target, but y has {low.shape[1]} columns.")
    high = _matrix("y_upper", y_upper, rows, allow_infinite=True, width=1)
    _refuse("y_upper", high, high < low, "it must not be below y")
    _refuse("y_upper", high, np.isinf(low) & np.isinf(high), "y or y_upper must be finite")
    return low, high


def _read_offset(
    offset: Any, exposure: Any, shape: tuple[int, ...], names: list[str] | None
) -> np.ndarray:
    rows, targets = shape
    total = np.zeros((1, 1))
    if offset is not None:
        is_one_column = len(column_names(offset) or ()) <= 1
        total = _matrix("offset", offset, rows, None if is_one_column else names)
        if total.shape[1] not in (1, targets):
            raise ValueError(f"offset has {total.shape[1]} columns, but y has {targets}.")
    if exposure is not None:
        exposure = _matrix("exposure", exposure, rows, width=1)
        check_exposure(exposure)
        total = total + np.log(exposure)
    return np.broadcast_to(total, shape)


def _matrix(
    label: str,
    values: Any,
    rows: int,
    names: list[str] | None = None,
    allow_infinite: bool = False,
    width: int | None = None,
) -> np.ndarray:
    matrix = read_by_name(label, values, names)
    if matrix.ndim not in (1, 2) or len(matrix) != rows or (width and matrix.size != rows * width):
        raise ValueError(f"{label} has shape {matrix.shape}, but X has {rows} rows.")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    _refuse(label, matrix, np.isnan(matrix), "drop or fill the rows where it is missing (NaN)")
    _refuse(label, matrix, np.isinf(matrix) & (not allow_infinite), "it must be finite")
    return matrix


def _refuse(label: str, values: np.ndarray, bad: np.ndarray, reason: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"{label} is {values[row, column]} in row {row}: {reason}.")
