"""Read any supported container as named columns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

Column: TypeAlias = Any  # a 1-D NumPy or pandas array
Rows: TypeAlias = slice | np.ndarray

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Frame:
    """Columns as the user gave them.

    Attributes:
        columns: The values by name. An array's columns are named by position.
        shape: The shape of the rows, which the columns hold flattened.
        named: Whether the names are the user's.
        tensor: The same values as one matrix, if gradients have to reach them.
    """

    columns: dict[str, Column]
    shape: tuple[int, ...]
    named: bool
    tensor: Tensor | None = None

    def __len__(self) -> int:
        return prod(self.shape)

    def __getitem__(self, rows: Rows) -> "Frame":
        columns = {name: values[rows] for name, values in self.columns.items()}
        tensor = None if self.tensor is None else self.tensor[rows]
        return Frame(columns, (len(next(iter(columns.values()))),), self.named, tensor)


def read_frame(X: Any, fitted_names: list[str] | None = None, label: str = "X") -> Frame:
    """Read a table. The fitted names tell a single row from a single column."""
    if isinstance(X, pd.Series):
        is_row = fitted_names and (len(fitted_names) > 1 or fitted_names[0] in X.index)
        X = X.to_dict() if is_row else X.to_frame()
    if isinstance(X, Mapping) and not any(np.ndim(values) for values in X.values()):
        X = [X]
    if isinstance(X, Mapping) or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
        X = pd.DataFrame(X)
    if isinstance(X, np.ndarray) and X.dtype.names:
        X = pd.DataFrame(X)
    if not isinstance(X, pd.DataFrame):
        X = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(X, pd.DataFrame | nw.DataFrame):
        return _read_array(X, fitted_names)
    _check_size(*X.shape)
    names = [str(name) for name in X.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{label} has more than one column named {repeated[0]!r}.")
    if isinstance(X, pd.DataFrame):
        columns = [_from_pandas(series) for _, series in X.items()]
    else:
        columns = [_from_narwhals(series) for series in X.iter_columns()]
    return Frame(dict(zip(names, columns, strict=True)), (len(X),), named=True)


def _read_array(X: Any, fitted_names: list[str] | None) -> Frame:
    array = as_array(X)
    if array.ndim == 0:
        raise TypeError(
            "X must be a pandas, polars or Arrow table in memory, a dense array or a tensor; "
            f"got {type(X).__name__}."
        )
    if array.ndim == 1:
        is_row = fitted_names is not None and len(fitted_names) > 1
        array = array[None] if is_row else array[:, None]
    shape, width = array.shape[:-1], array.shape[-1]
    _check_size(prod(shape), width)
    columns = {str(i): values for i, values in enumerate(array.reshape(-1, width).T)}
    tensor = X.reshape(-1, width) if isinstance(X, Tensor) and X.requires_grad else None
    return Frame(columns, shape, named=False, tensor=tensor)


def as_array(values: Any) -> np.ndarray:
    """View values as NumPy. Masked entries become missing, and mixed lists keep their types."""
    if isinstance(values, Tensor):
        return (
            values.detach().cpu().double().numpy()
            if values.itemsize < 4
            else values.numpy(force=True)
        )
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]
    array = np.asarray(values)
    return np.asarray(values, dtype=object) if array.dtype.kind == "U" else array


def as_index(index: Any) -> tuple[Any, ...]:
    """An index that torch accepts, also where it holds a data frame's column."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        torch.tensor(part.to_numpy()) if hasattr(part, "to_numpy") else part for part in parts
    )


def _check_size(rows: int, columns: int) -> None:
    if not 0 < columns <= MAX_COLUMNS:
        raise ValueError(f"X has {columns:,} columns; it needs between 1 and {MAX_COLUMNS:,}.")
    if rows > MAX_ROWS:
        raise ValueError(f"X has {rows:,} rows; the limit for one call is {MAX_ROWS:,}.")


def _from_pandas(series: pd.Series) -> Column:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def _from_narwhals(series: nw.Series) -> Column:
    if series.dtype.is_nested():
        raise TypeError(f"Column {series.name!r} holds {series.dtype}, not single values.")
    if isinstance(series.dtype, nw.Categorical | nw.Enum):
        return pd.Categorical(series.cast(nw.String).to_numpy())
    if isinstance(series.dtype, nw.Datetime) and series.dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return series.to_numpy()
