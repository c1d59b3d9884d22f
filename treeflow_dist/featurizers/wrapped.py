"""Read a CatBoost model that the user fitted."""

import json
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoost, Pool

from ..data.parsing import distinct, level_name, to_numbers
from ..data.schema import Table
from ..experts.boosters import export, pool


def check_fitted(model: Any) -> None:
    if not (isinstance(model, CatBoost) and model.is_fitted()):
        raise TypeError(f"model must be a fitted CatBoost model; got {model!r}.")


def column_names(model: CatBoost, table: Table) -> list[str]:
    """The table's name for each column of a user's own model."""
    names, known = model.feature_names_, table.schema.names
    if names == [str(i) for i in range(len(known))] and set(names) != set(known):
        return known  # it was fitted on an array
    if missing := [name for name in names if name not in known]:
        raise ValueError(f"The CatBoost model needs the columns {missing}, which X lacks.")
    return names


def raw_pool(model: CatBoost, table: Table) -> Pool:
    """The rows as a user's own model expects them: its columns, in their original units."""
    fields = {each.name: each for each in table.schema.fields}
    categorical, columns = model.get_cat_feature_indices(), {}
    for position, name in enumerate(column_names(model, table)):
        values = table.frame.columns[name]
        if position in categorical:
            known = {level_name(level): level for level in fields[name].levels}
            rows, uniques = distinct(name, values)
            spelled = [
                known.get(level_name(v), v) if isinstance(v, str) else _spell(v) for v in uniques
            ]
            columns[position] = np.array(spelled, dtype=object)[rows]
        elif values.dtype.kind in "mM":
            columns[position] = pd.Series(values).dt.as_unit("ns").array.asi8
        else:
            columns[position] = to_numbers(f"Column {name!r}", values)
    return pool(
        pd.DataFrame(columns).set_axis(model.feature_names_, axis=1), cat_features=categorical
    )


def _spell(value: Any) -> str:
    return str(value) if isinstance(value, bool | np.bool_) else level_name(value)


def symmetric_splits(model: CatBoost) -> list[list[tuple[int, float] | None]]:
    """Each tree's splits from the root down: a column and a border, or None for a category."""
    described = json.loads(export(model, "json"))
    if "oblivious_trees" not in described:
        raise ValueError("Only symmetric trees can be softened: use grow_policy='SymmetricTree'.")
    columns = [
        each["flat_feature_index"] for each in described["features_info"].get("float_features", [])
    ]
    return [
        [
            (columns[split["float_feature_index"]], split["border"])
            if split["split_type"] == "FloatFeature"
            else None
            for split in tree["splits"] or []
        ]
        for tree in described["oblivious_trees"]
    ]
