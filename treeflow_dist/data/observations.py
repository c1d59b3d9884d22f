"""Read and check the rows that `fit` is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .frames import Frame, as_array, read_frame
from .parsing import read_numbers
from .target import MAX_TARGETS, Support


@dataclass(frozen=True)
class Observations:
    """Checked rows with their targets.

    Attributes:
        low, high: `(rows, targets)` bounds on y, equal where a row is not censored.
        context: `(rows, covariates)`.
        single: Whether y came as float32.
    """

    frame: Frame
    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray
    context: np.ndarray
    single: bool

    @classmethod
    def read(
        cls,
        support: Support,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        context: Any = None,
        y_upper: Any = None,
    ) -> "Observations":
        frame = read_frame(X)
        if len(frame.shape) != 1:
            raise ValueError(
                f"X must be rows by columns to fit; its rows have shape {frame.shape}."
            )
        frame, rows = Frame(frame.columns, frame.shape, frame.named), len(frame)
        low = _matrix("y", y, rows, allow_infinite=y_upper is not None)
        if not 0 < low.shape[1] <= MAX_TARGETS:
            raise ValueError(f"y has {low.shape[1]} columns; it needs between 1 and {MAX_TARGETS}.")
        if low.shape[1] > 1 and (support.bounded or y_upper is not None):
            raise ValueError(
                f"support and y_upper need one target, but y has {low.shape[1]} columns."
            )
        high = low
        if y_upper is not None:
            high = _matrix("y_upper", y_upper, rows, allow_infinite=True, width=1)
            _refuse("y_upper", high, high < low, "it must not be below y")
            _refuse("y_upper", high, np.isinf(low) & np.isinf(high), "y or y_upper must be finite")
        single = as_array(y).dtype == np.float32
        if support.bounded:
            support.rounded(single).check(low, high)
        covariates = np.zeros((rows, 0)) if context is None else _matrix("context", context, rows)
        return cls(
            frame,
            low,
            high,
            read_weights(sample_weight, rows),
            covariates,
            single,
        )

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: np.ndarray) -> "Observations":
        low, high, weight, context = (each[rows] for each in self._arrays)
        return Observations(self.frame[rows], low, high, weight, context, self.single)

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.low, self.high, self.weight, self.context

    @staticmethod
    def concatenate(parts: Sequence["Observations"]) -> "Observations":
        if len(parts) == 1:
            return parts[0]
        frame = read_frame(pd.concat([pd.DataFrame(part.frame.columns) for part in parts]))
        arrays = zip(*(part._arrays for part in parts), strict=True)
        low, high, weight, context = map(np.concatenate, arrays)
        return Observations(frame, low, high, weight, context, parts[0].single)


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weight = _matrix("sample_weight", sample_weight, rows, width=1)
    _refuse("sample_weight", weight, weight < 0, "weights must not be negative")
    if not weight.any():
        raise ValueError("sample_weight is zero in every row; some weights must be positive.")
    return weight[:, 0]


def _matrix(
    name: str, values: Any, rows: int, allow_infinite: bool = False, width: int | None = None
) -> np.ndarray:
    matrix = read_numbers(name, values)
    if matrix.ndim not in (1, 2) or len(matrix) != rows or (width and matrix.size != rows * width):
        raise ValueError(f"{name} has shape {matrix.shape}, but X has {rows} rows.")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    _refuse(name, matrix, np.isnan(matrix), "drop or fill the rows where it is missing (NaN)")
    _refuse(name, matrix, np.isinf(matrix) & (not allow_infinite), "it must be finite")
    return matrix


def _refuse(name: str, values: np.ndarray, bad: np.ndarray, reason: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"{name} is {values[row, column]} in row {row}: {reason}.")
