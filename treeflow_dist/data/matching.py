"""Line inputs up with the fitted ones and with each other: columns by name, rows by index."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from .frames import read_column, read_frame
from .levels import distinct, level_value
from .parsing import read_numbers, to_numbers


def column_names(values: Any) -> list[str] | None:
    """The names that the user gave to a table's columns, or None if they have only positions."""
    if isinstance(values, pd.DataFrame):
        names = list(values.columns)
    elif isinstance(values, pd.Series):
        names = [] if values.name is None else [values.name]
    elif isinstance(values, Mapping) and not sparse.issparse(values):
        names = list(values)
    elif isinstance(values, list) and values and isinstance(values[0], Mapping):
        names = list(dict.fromkeys(name for record in values for name in record))
    elif isinstance(values, np.ndarray):
        names = list(values.dtype.names or [])
    else:
        native = nw.from_native(values, eager_only=True, allow_series=True, pass_through=True)
        if isinstance(native, nw.Series):
            names = [native.name] if native.name else []
        else:
            names = native.columns if isinstance(native, nw.DataFrame) else []
    return None if names == list(range(len(names))) else [str(name) for name in names]


def match_names(fitted: Iterable[str], given: Iterable[str]) -> dict[str, str]:
    """The given name for each fitted one that has a match.

    Names match if they are equal, or else if they differ only by case and spaces and no other
    name on either side could be meant.

    Examples:
        >>> match_names(["Age", "zip code", "town"], ["ZipCode", "age "])
        {'Age': 'age ', 'zip code': 'ZipCode'}
    """
    fitted = list(fitted)
    given = set(given)
    matches = {name: name for name in fitted if name in given}
    if len(matches) == len(fitted):
        return matches
    lacking = [name for name in fitted if name not in given]
    spare = given.difference(matches)
    rivals = Counter(map(_plain, [*lacking, *spare]))
    spare_by_plain = {_plain(name): name for name in spare}
    for name in lacking:
        if rivals[_plain(name)] == 2 and _plain(name) in spare_by_plain:
            matches[name] = spare_by_plain[_plain(name)]
    return matches


def _plain(name: str) -> str:
    return "".join(name.split()).casefold()


def read_by_name(label: str, values: Any, names: list[str] | None) -> np.ndarray:
    """A float64 copy of targets or covariates, with the columns in the order of `names`.

    Columns are taken by position if either side has no names, and so is a lone column. A dict of
    single values, or a Series that is indexed by the names, is one row of shape `(columns,)`.
    """
    if isinstance(values, pd.Series) and names and _is_row(values, names):
        values = values.to_dict()
    given = column_names(values)
    is_table = isinstance(values, Mapping) or (given and np.ndim(values) != 1)
    has_records = given and isinstance(values, list | np.ndarray)
    if not (is_table or has_records):
        return read_numbers(label, values)
    columns = read_frame(values, label=label).columns
    wanted = list(columns)
    if names and given and not len(names) == len(given) == 1:
        matches = match_names(names, columns)
        if lacking := [name for name in names if name not in matches]:
            raise ValueError(
                f"{label} lacks the fitted columns {lacking[:10]}; it has {given[:10]}. "
                "A table's columns are matched by name, and an array's by position."
            )
        wanted = [matches[name] for name in names]
    matrix = np.stack([to_numbers(f"{label} {name!r}", columns[name]) for name in wanted], -1)
    is_row = isinstance(values, Mapping) and not any(map(np.ndim, values.values()))
    return matrix[0] if is_row else matrix


def _is_row(series: pd.Series, names: list[str]) -> bool:
    if series.index.inferred_type != "string":
        return False
    return len(match_names(names, series.index)) >= min(len(names), 2)


def check_aligned(X: Any, **others: Any) -> None:
    """Refuse pandas inputs that label the same rows in different orders.

    Rows are paired by position. Indexes with different labels, as after `reset_index` on one side,
    say nothing about the order and pass.
    """
    indexes = {
        name: values.index
        for name, values in ({"X": X} | others).items()
        if isinstance(values, pd.DataFrame | pd.Series)
    }
    for (first, one), (second, other) in combinations(indexes.items(), 2):
        if _is_reordering(one, other):
            raise ValueError(
                f"The index of {second} has the labels of {first}'s in another order, and rows are "
                f"paired by position. Align them with {second}.loc[{first}.index], or pass "
                f"{second}.to_numpy() if the positions are right."
            )


def _is_reordering(one: pd.Index, other: pd.Index) -> bool:
    if len(one) != len(other) or one.equals(other):
        return False
    codes = pd.factorize(one.append(other), use_na_sentinel=False)[0].reshape(2, -1)
    return not np.array_equal(*codes) and np.array_equal(*np.sort(codes))


def group_labels(groups: Any, rows: int) -> tuple[np.ndarray, list[str]]:
    """Each row's position in a list of the groups' names, which do not depend on the dtype.

    Examples:
        >>> group_labels([7.0, "b", "7", "B"], 4)
        (array([0, 1, 0, 1]), ['7', 'b'])
    """
    values = read_column(groups)
    if len(values) != rows:
        raise ValueError(f"groups has {len(values)} values, but X has {rows} rows.")
    positions, uniques = distinct("groups", values)
    merged, names = pd.factorize(np.array([level_value(value) for value in uniques], dtype=object))
    codes, used = pd.factorize(merged[positions])
    return codes, names[used].tolist()
