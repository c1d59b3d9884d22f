"""Read a CatBoost model that the user fitted."""

import json
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoost, Pool

from ..data.fields import Field
from ..data.frames import Column
from ..data.levels import distinct, level_name, level_value
from ..data.matching import match_names
from ..data.parsing import to_numbers
from ..data.schema import Table
from ..data.times import to_seconds
from ..experts.boosters import export, pool


def check_fitted(model: Any) -> None:
    if not (isinstance(model, CatBoost) and model.is_fitted()):
        raise TypeError(f"model must be a fitted CatBoost model; got {model!r}.")


def column_names(model: CatBoost, table: Table) -> list[str]:
    """The table's name for each column of a user's own model."""
    names = model.feature_names_
    known = table.schema.names
    if names == [str(i) for i in range(len(known))] and set(names) != set(known):
        names = known  # it was fitted on an array
    matches = match_names(names, [name for name in known if name in table.frame.columns])
    if lacking := [name for name in names if name not in matches]:
        raise ValueError(f"The CatBoost model needs the columns {lacking}, which X lacks.")
    return [matches[name] for name in names]


def raw_pool(model: CatBoost, table: Table) -> Pool:
    """The rows as a user's own model expects them: its columns, in their original units."""
    fields = {each.name: each for each in table.schema.fields}
    categorical = model.get_cat_feature_indices()
    columns = {}
    for position, name in enumerate(column_names(model, table)):
        field = fields[name]
        values = table.frame.columns[name]
        if position in categorical:
            columns[position] = _as_fitted(field, values)
        elif values.dtype.kind == "m":
            columns[position] = values.astype("m8[ns]").view(np.int64)
        elif values.dtype.kind == "M":
            columns[position] = pd.DatetimeIndex(values).as_unit("ns").asi8
        elif field.kind == "time":
            columns[position] = to_seconds(field.label, values) * 1e9
        else:
            columns[position] = to_numbers(field.label, values, unit=field.unit)
    rows = pd.DataFrame(columns).set_axis(model.feature_names_, axis=1)
    return pool(rows, cat_features=categorical)


def _as_fitted(field: Field, values: Column) -> np.ndarray:
    """Levels as the fitted table spelled them. CatBoost tells "M" from "m", and "01" from 1."""
    spellings = set(field.spellings)
    padded = {level_value(each): each for each in field.spellings if not field.levels}

    def spell(value: Any) -> str:
        if value in spellings:
            return value
        if code := field.code_of(value):
            return field.levels[code - 1]
        own = str(value) if isinstance(value, str | bool | np.bool_) else level_name(value)
        return own if isinstance(value, str) else padded.get(level_value(value), own)

    positions, uniques = distinct(field.name, values)
    return np.array([spell(value) for value in uniques], dtype=object)[positions]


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
