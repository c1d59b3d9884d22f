"""A model's predictions for altered copies of some rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from ..data.frames import read_frame
from ..data.matching import check_aligned, match_names
from ..distributions.univariate import TreeFlowDistribution
from ..estimators import TreeFlowRegressor
from ..model.treeflow import TreeFlow

BATCH_CELLS = 2**21  # cells of altered rows that are predicted at a time


@dataclass(frozen=True)
class Rows:
    """The rows to explain, with the model and its other inputs for each of them.

    Attributes:
        table: The fitted columns, with the user's values.
        held: The model's keyword arguments: one value for all rows, or one for each.
    """

    model: TreeFlow
    table: pd.DataFrame
    held: dict[str, Any]

    @classmethod
    def read(cls, model: Any, X: Any, **held: Any) -> "Rows":
        if isinstance(model, TreeFlowRegressor):
            check_is_fitted(model)
            model = model.model_
        if not isinstance(model, TreeFlow):
            raise TypeError(
                f"model must be a TreeFlow or a TreeFlowRegressor; got {type(model).__name__}."
            )
        check_aligned(X, **held)
        table = read_table(model, X, "X")
        held = {
            name: _per_row(name, values, len(table))
            for name, values in held.items()
            if values is not None
        }
        return cls(model, table, held)

    def predict(self, altered: pd.DataFrame, origins: np.ndarray) -> TreeFlowDistribution:
        """The law of each altered row, given the other inputs of the row at its origin."""
        held = {name: _take(values, origins) for name, values in self.held.items()}
        return self.model(altered.reset_index(drop=True), cross_fitted=False, **held)


def read_table(model: TreeFlow, X: Any, label: str) -> pd.DataFrame:
    """The model's columns from any container. Unused ones may be absent."""
    kinds = model.columns["kind"]
    names = list(kinds.index)
    frame = read_frame(X, names, label)
    if not len(frame):
        raise ValueError(f"{label} has no rows.")
    if frame.named:
        matches = match_names(names, frame.columns)
    elif len(frame.columns) == len(names):
        matches = dict(zip(names, frame.columns, strict=True))
    else:
        raise ValueError(
            f"{label} has {len(frame.columns)} columns, but the model was fitted on {len(names)}."
        )
    used = kinds.index[kinds != "unused"]
    if lacking := [name for name in used if name not in matches]:
        raise ValueError(f"{label} lacks the fitted columns {lacking[:10]}.")
    return pd.DataFrame({name: frame.columns[matches[name]] for name in names if name in matches})


def _per_row(name: str, values: Any, rows: int) -> Any:
    if isinstance(values, Mapping):
        is_row = not any(map(np.ndim, values.values()))
        values = pd.DataFrame([values] * rows if is_row else values)
    shape = tuple(np.shape(values))
    if shape and shape[0] != rows:
        raise ValueError(f"{name} has shape {shape}, but X has {rows} rows.")
    return values


def _take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[rows].reset_index(drop=True)
    return _safe_indexing(values, rows) if np.shape(values) else values
