"""Shapley values of any summary of a row's distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from ..data.frames import as_array
from ..distributions.univariate import TreeFlowDistribution
from ..marginals.forecasts import target_names
from ..numerics.levels import checked_level
from ..numerics.progress import progress_bar
from .rows import BATCH_CELLS, Rows, read_table

if TYPE_CHECKING:
    import shap

Summary: TypeAlias = Callable[[TreeFlowDistribution], Any]


def contributions(
    model: Any,
    X: Any,
    *,
    background: Any = None,
    of: str | float | Summary = "mean",
    context: Any = None,
    offset: Any = None,
    exposure: Any = None,
    groups: Any = None,
    evaluations: int = 1000,
    seed: int = 0,
    progress: bool | None = None,
) -> "shap.Explanation":
    """How far each column moves each row's prediction from that of the background rows.

    These are interventional Shapley values from shap's permutation explainer. A row's `values` and
    its entry of `base_values` add up to its prediction. This needs the `explain` extra.

    Args:
        model: A fitted `TreeFlow` or `TreeFlowRegressor`.
        X: The rows to explain.
        background: The rows to compare them with, by default `X`. A large one is sampled.
        of: `"mean"`, `"stddev"`, a quantile level, or a function of the distribution that returns
            `(rows,)` or `(rows, outputs)`, such as `lambda d: d.sf(100.0)`.
        context: As in `model(X, ...)`, and so are `offset`, `exposure` and `groups`. They are held
            at each row's own values, so their part of the prediction is in its base value.
        evaluations: About how many predictions to spend on each row. The sampling error falls
            with its square root.
        seed: Fixes the sample of the background and the orders of the columns.
        progress: Whether to show a bar. By default, on a terminal or in a notebook.

    Returns:
        Values of shape `(rows, columns)`, with a last dimension for several targets or outputs.

    References:
        Lundberg and Lee (2017), A unified approach to interpreting model predictions.

    Examples:
        >>> from treeflow_dist import TreeFlow
        >>> X = pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["dose", "noise"])
        >>> model = TreeFlow(max_steps=20).fit(X, 10 * X["dose"] + np.sin(np.arange(300)))
        >>> why = contributions(model, {"dose": 0.9, "noise": 0.9}, background=X, of=0.5)
        >>> why.feature_names, (why.values[0] > 2).tolist()
        (['dose', 'noise'], [True, False])
    """
    import shap

    summary = _summary(of)
    rows = Rows.read(model, X, context=context, offset=offset, exposure=exposure, groups=groups)
    if background is None and len(rows.table) == 1:
        raise ValueError("One row needs background= to be compared with, such as the fitted table.")
    others = rows.table if background is None else read_table(rows.model, background, "background")
    others = others.reindex(columns=rows.table.columns)
    count, width = rows.table.shape
    steps = 2 * width + 1  # the columns are switched on in one order, and off in the same
    random = np.random.default_rng(seed)
    parts = _sample_background(rows, others, summary, max(evaluations // steps, 10), random)
    batch_rows = max(BATCH_CELLS // (steps * len(parts[0]) * width), 1)
    batches = np.split(np.arange(count), range(batch_rows, count, batch_rows))

    first = rows.predict(rows.table[:1], np.zeros(1, int))
    outputs = _evaluate(summary, first).shape[1:]
    values = np.zeros((count, width, *outputs))
    base_values = np.zeros((count, *outputs))
    work = list(product(parts, batches))
    for part, batch in progress_bar(progress, iterable=work, desc="Explaining"):
        game = _Game(rows, batch, part, summary)
        found = _shapley_values(game, width, steps, int(random.integers(2**31)))
        weight = len(part) / sum(map(len, parts))
        values[batch] += weight * found.values.reshape(width, len(batch), *outputs).swapaxes(0, 1)
        base_values[batch] += weight * found.base_values.reshape(len(batch), *outputs)
    return shap.Explanation(
        values,
        base_values,
        data=_plottable(rows.table),
        feature_names=list(rows.table),
        output_names=None if callable(of) else target_names(first),
    )


@dataclass(frozen=True)
class _Game:
    """Some rows' mean summaries, when the columns that a mask hides come from the background."""

    rows: Rows
    batch: np.ndarray
    background: pd.DataFrame
    summary: Summary

    def __call__(self, masks: np.ndarray) -> np.ndarray:
        both = pd.concat([self.rows.table.iloc[self.batch], self.background], ignore_index=True)
        shape = len(masks), len(self.batch), len(self.background)
        mask, own, other = np.indices(shape).reshape(3, -1)
        other = other + len(self.batch)
        cells = {
            name: column.array.take(np.where(is_shown[mask], own, other))
            for (name, column), is_shown in zip(both.items(), masks.T, strict=True)
        }
        values = _evaluate(self.summary, self.rows.predict(pd.DataFrame(cells), self.batch[own]))
        return values.reshape(*shape, -1).mean(2).reshape(len(masks), -1)


def _shapley_values(game: _Game, width: int, steps: int, seed: int) -> "shap.Explanation":
    """One order of the columns. A batch's rows are the outputs of one game, and share one call."""
    import shap

    state = np.random.get_state()  # shap seeds NumPy's global generator
    try:
        explainer = shap.PermutationExplainer(game, lambda mask, _: mask[None], seed=seed)
        return explainer(np.ones((1, width)), max_evals=steps, batch_size=None, silent=True)
    finally:
        np.random.set_state(state)


def _sample_background(
    rows: Rows,
    background: pd.DataFrame,
    summary: Summary,
    size: int,
    random: np.random.Generator,
    parts: int = 25,
) -> list[pd.DataFrame]:
    """At most `size` rows, in parts that each get their own order of the columns."""
    if len(background) <= size:
        chosen = np.tile(np.arange(len(background)), min(size // len(background), parts))
    else:
        # One row from each band of the predictions keeps the base value near the whole table's.
        pool = random.choice(len(background), min(len(background), max(size, 5000)), replace=False)
        predicted = _evaluate(summary, rows.predict(background.iloc[pool], np.zeros_like(pool)))
        predicted = predicted.reshape(len(pool), -1)[:, 0]
        bands = np.split(predicted.argsort(), np.arange(1, size) * len(pool) // size)
        typical = [
            band[np.abs(predicted[band] - predicted[band].mean()).argmin()] for band in bands
        ]
        chosen = random.permutation(pool[typical])
    return [background.iloc[part] for part in np.array_split(chosen, min(parts, len(chosen)))]


def _summary(of: str | float | Summary) -> Summary:
    if callable(of):
        return of
    if not isinstance(of, str):
        level = checked_level(of)
        return lambda d: d.quantiles([level])[0]
    if of not in ("mean", "stddev"):
        raise ValueError(
            f"of must be 'mean', 'stddev', a quantile level such as 0.5, or a function; got {of!r}."
        )
    return lambda d: getattr(d, of)


def _evaluate(summary: Summary, d: TreeFlowDistribution) -> np.ndarray:
    with torch.no_grad():
        values = as_array(summary(d)).astype(np.float64)
    if values.shape[:1] != d.batch_shape or values.ndim > 2:
        raise ValueError(
            f"of must return (rows,) or (rows, outputs); for {d.batch_shape[0]} rows it returned "
            f"{values.shape}."
        )
    return values


def _plottable(table: pd.DataFrame) -> np.ndarray:
    """The user's values as numbers or text, which is all that shap's plots take."""
    columns = [
        column.to_numpy(np.float64, na_value=np.nan)
        if column.dtype.kind in "biuf"
        else column.astype(str).where(column.notna(), "").to_numpy(object)
        for _, column in table.infer_objects().items()
    ]
    return np.stack(columns, 1)
