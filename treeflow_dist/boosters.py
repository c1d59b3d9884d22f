"""Training, reading and storing CatBoost models."""

import json
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from catboost import CatBoost, Pool

from .parsing import distinct, level_name, to_numbers
from .schema import Table

# Two CatBoost fits at once in one process now and then end in a segmentation fault.
_TRAINING = threading.Lock()


def boost(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    train: np.ndarray,
    stop: np.ndarray | None = None,
    **settings: Any,
) -> CatBoost | None:
    """Fit on the `train` rows and stop early on the `stop` rows. None if nothing can be learned."""
    varies = np.fmin.reduce(x[train], initial=np.inf) < np.fmax.reduce(x[train], initial=-np.inf)
    missing = np.isnan(x[train])
    if (
        not (varies | (missing.any(0) & ~missing.all(0))).any()
        or not np.ptp(y[train], axis=0).all()
    ):
        return None
    threads = settings.setdefault("thread_count", torch.get_num_threads())
    settings.setdefault("loss_function", "RMSE" if y.shape[1] == 1 else "MultiRMSE")

    def rows(mask: np.ndarray) -> Pool:
        return Pool(x[mask], y[mask], weight=weight[mask], thread_count=threads)

    model = CatBoost(settings | {"allow_writing_files": False, "logging_level": "Silent"})
    held_out = rows(stop) if stop is not None and stop.any() else None
    with _TRAINING:
        model.fit(rows(train), eval_set=held_out)
    # CatBoost parses its training notes on every call, at 20 times the cost of predicting a row.
    notes = model.get_metadata()
    for key in list(notes):
        del notes[key]
    return model


def pool(data: Any, **options: Any) -> Pool:
    return Pool(data, thread_count=threads_for(len(data)), **options)


def threads_for(rows: int) -> int:
    return torch.get_num_threads() if rows > 256 else 1


def predict(model: CatBoost | None, rows: Pool, targets: int) -> np.ndarray:
    count = rows.num_row()
    if model is None:
        return np.zeros((count, targets))
    return model.predict(rows, thread_count=threads_for(count)).reshape(count, targets)


def leaves(model: CatBoost, rows: Pool) -> np.ndarray:
    return model.calc_leaf_indexes(rows, thread_count=threads_for(rows.num_row()))


def importances(model: CatBoost) -> np.ndarray:
    """Each column's share in the model's predictions."""
    with _TRAINING:
        percent = model.get_feature_importance(type="PredictionValuesChange", thread_count=1)
    return np.nan_to_num(percent) / 100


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


def export(model: CatBoost, file_format: str = "cbm") -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trees"
        model.save_model(str(path), format=file_format)
        return path.read_bytes()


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


def to_tensor(model: CatBoost | None) -> torch.Tensor | None:
    return None if model is None else torch.frombuffer(bytearray(export(model)), dtype=torch.uint8)


def from_tensor(blob: torch.Tensor | None) -> CatBoost | None:
    return None if blob is None else CatBoost().load_model(blob=blob.numpy(force=True).tobytes())
