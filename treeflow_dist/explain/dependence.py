"""The predicted quantiles along one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.frames import as_array
from ..numerics.levels import checked_levels
from .rows import Rows


def quantiles_along(
    model: Any,
    X: Any,
    column: str | int,
    values: Any = None,
    levels: Sequence[float] = (0.05, 0.5, 0.95),
    *,
    context: Any = None,
    offset: Any = None,
    exposure: Any = None,
    groups: Any = None,
    max_values: int = 50,
    max_rows: int = 200,
) -> pd.DataFrame:
    """Quantiles as one column takes each of its `values`, and the others stay as they are.

    For one row they are that row's. For several they are averaged over the rows, which is each
    quantile's partial dependence.

    Args:
        model: A fitted `TreeFlow` or `TreeFlowRegressor` of one target.
        column: A name or a position.
        values: What to put in the column. By default, what it holds in `X`.
        context: As in `model(X, ...)`, and so are `offset`, `exposure` and `groups`.
        max_values: More distinct values are thinned to this many, evenly by rank.
        max_rows: More rows are sampled down to this many, with a fixed seed.

    Returns:
        A row for each value, in order, and a column for each level.

    References:
        Friedman (2001), Greedy function approximation: a gradient boosting machine.

    Examples:
        >>> from treeflow_dist import TreeFlow
        >>> X = pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["dose", "noise"])
        >>> model = TreeFlow(max_steps=20).fit(X, 10 * X["dose"] + np.sin(np.arange(300)) / 4)
        >>> quantiles_along(model, X, "dose", [0.2, 0.8])[0.5].round().to_dict()
        {0.2: 2.0, 0.8: 8.0}
    """
    rows = Rows.read(model, X, context=context, offset=offset, exposure=exposure, groups=groups)
    levels = checked_levels(levels).tolist()
    name = _column_name(list(rows.table), column)
    if values is None and len(rows.table) == 1:
        raise ValueError(f"One row needs values= for {name!r}, such as the fitted table's column.")
    along = _distinct_values(name, rows.table[name] if values is None else values, max_values)
    count = min(len(rows.table), max_rows)
    chosen = np.random.default_rng(0).choice(len(rows.table), count, replace=False)
    origins = np.tile(chosen, len(along))
    altered = rows.table.iloc[origins].copy()
    altered[name] = along.repeat(count).array
    with torch.no_grad():
        d = rows.predict(altered, origins)
        if d.event_shape:
            raise ValueError(f"This needs one target, but the model has {d.event_shape[0]}.")
        quantiles = d.quantiles(levels).double().unflatten(1, (len(along), count)).mean(2)
    if rows.model.columns["kind"][name] == "category":
        along = along.astype("category")
    return pd.DataFrame(quantiles.T.numpy(force=True), along, levels)


def _column_name(names: list[str], column: str | int) -> str:
    if str(column) in names:
        return str(column)
    if isinstance(column, int | np.integer) and 0 <= column < len(names):
        return names[column]
    raise ValueError(f"The model has no column {column!r}; it has {names[:10]}.")


def _distinct_values(name: str, values: Any, limit: int) -> pd.Index:
    values = values if isinstance(values, pd.Series | pd.Index) else as_array(values)
    given = pd.Index(values, name=name).infer_objects().dropna()
    distinct = given.take(pd.factorize(given, sort=True)[0].argsort()).unique()
    if not len(distinct):
        raise ValueError(f"Column {name!r} has no values to go along. Pass values=.")
    return distinct[
        np.linspace(0, len(distinct) - 1, min(len(distinct), limit)).round().astype(int)
    ]
