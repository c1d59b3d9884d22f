"""Read any supported container as named columns."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

Column: TypeAlias = Any  # a 1-D NumPy or pandas array
Rows: TypeAlias = slice | np.ndarray

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_SPARSE_CELLS = 2**30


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
    is_array = isinstance(X, np.ndarray | Tensor) and not getattr(X.dtype, "names", None)
    if is_array or sparse.issparse(X):
        return _read_array(X, fitted_names, label)
    if isinstance(X, pd.Series):
        is_row = fitted_names and (len(fitted_names) > 1 or fitted_names[0] in X.index)
        X = X.to_dict() if is_row else X.to_frame()
    if isinstance(X, list) and len(X) == 1 and isinstance(X[0], Mapping):
        X = X if any(map(_is_sequence, X[0].values())) else X[0]
    if isinstance(X, Mapping) and not any(map(_is_sequence, X.values())):
        return _named(list(X), map(_from_scalar, X.values()), 1, label)
    is_records = isinstance(X, list) and X and isinstance(X[0], Mapping)
    if is_records or isinstance(X, Mapping | np.ndarray):
        X = pd.DataFrame(X)
    if isinstance(X, pd.DataFrame):
        return _named(X.columns, (_from_pandas(series) for _, series in X.items()), len(X), label)
    table = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(table, nw.DataFrame):
        return _named(table.columns, map(_from_narwhals, table.iter_columns()), len(table), label)
    return _read_array(X, fitted_names, label)


def read_column(values: Any) -> Column:
    """Read one label per row, with none of the rounding that a cast to NumPy can bring."""
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return _from_pandas(pd.Series(values))
    series = nw.from_native(values, series_only=True, pass_through=True)
    return _from_narwhals(series) if isinstance(series, nw.Series) else as_array(values).reshape(-1)


def _named(names: Collection[Any], columns: Iterable[Column], rows: int, label: str) -> Frame:
    _check_size(rows, len(names), label)
    by_name = dict(zip(map(str, names), columns, strict=True))
    if len(by_name) < len(names):
        repeated = Counter(map(str, names)).most_common(1)[0][0]
        raise ValueError(f"{label} has more than one column named {repeated!r}.")
    return Frame(by_name, (rows,), named=True)


def _read_array(X: Any, fitted_names: list[str] | None, label: str) -> Frame:
    if sparse.issparse(X) and prod(X.shape) > MAX_SPARSE_CELLS:
        raise ValueError(
            f"{label} is a sparse matrix of {prod(X.shape):,} cells, and is read as a dense one; "
            f"the limit for one call is {MAX_SPARSE_CELLS:,}."
        )
    array = as_array(X)
    if array.ndim == 0:
        raise TypeError(
            f"{label} must be a pandas, polars or Arrow table in memory, an array or a tensor; "
            f"got {type(X).__name__}."
        )
    if array.ndim == 1:
        is_row = fitted_names is not None and len(fitted_names) > 1
        array = array[None] if is_row else array[:, None]
    *shape, width = array.shape
    _check_size(prod(shape), width, label)
    columns = {str(i): values for i, values in enumerate(array.reshape(-1, width).T)}
    tensor = X.reshape(-1, width) if isinstance(X, Tensor) and X.requires_grad else None
    return Frame(columns, tuple(shape), named=False, tensor=tensor)


def as_array(values: Any) -> np.ndarray:
    """View values as NumPy. Masked entries become missing, and mixed lists keep their types."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().to_dense()
        return (values.double() if values.itemsize < 4 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        if not np.ma.is_masked(values):
            return as_array(values.data)
        if values.dtype.kind in "fmM":
            return values.filled(np.nan if values.dtype.kind == "f" else values.dtype.type("NaT"))
        return np.where(values.mask, np.array(None), values.data)
    if sparse.issparse(values):
        return values.toarray()
    array = np.asarray(values)
    return np.asarray(values, dtype=object) if array.dtype.kind in "UST" else array


def as_index(index: Any) -> tuple[Any, ...]:
    """An index that torch accepts, also where it holds a data frame's column."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        torch.tensor(part.to_numpy()) if hasattr(part, "to_numpy") else part for part in parts
    )


def _check_size(rows: int, columns: int, label: str) -> None:
    if not 0 < columns <= MAX_COLUMNS:
        raise ValueError(
            f"{label} has {columns:,} columns; it needs between 1 and {MAX_COLUMNS:,}."
        )
    if rows > MAX_ROWS:
        raise ValueError(f"{label} has {rows:,} rows; the limit for one call is {MAX_ROWS:,}.")


def _is_sequence(value: Any) -> bool:
    return not isinstance(value, float | int | str) and np.ndim(value) > 0


def _from_scalar(value: Any) -> Column:
    if isinstance(value, float | int | np.number | np.datetime64):
        return np.array([value])
    if isinstance(value, Tensor | np.ndarray):
        return as_array(value)[None]
    return np.array([value], dtype=object)


def _from_pandas(series: pd.Series) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return series.to_numpy()
    if isinstance(dtype, pd.SparseDtype):
        return _from_pandas(series.sparse.to_dense())
    if dtype.kind == "f":
        return series.to_numpy(dtype.numpy_dtype, na_value=np.nan)
    if dtype.kind == "m":
        return series.astype(dtype.numpy_dtype).to_numpy()  # pandas 2.2 ignores an `na_value`
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is pd.CategoricalDtype.type:
        return pd.Categorical(series.tolist())
    return series.array


def _from_narwhals(series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"Column {series.name!r} holds {dtype}, not single values.")
    if isinstance(dtype, nw.Categorical | nw.Enum):
        # Arrow's dictionaries hold values of any type, and fill in their nulls in `to_numpy`.
        is_text = not series.implementation.is_pyarrow()
        return pd.Categorical(series.cast(nw.String).to_numpy() if is_text else series.to_list())
    if isinstance(dtype, nw.Int128 | nw.UInt128):
        return np.array(series.to_list(), dtype=object)
    if dtype.is_integer() and series.null_count():
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone).array
    return series.to_numpy()
