"""Find how the other columns strengthen or weaken a monotone term."""

import numpy as np
from scipy import sparse
from sklearn.linear_model import LassoLarsIC

from ...data.schema import Table
from ...features.scaler import ColumnScaler, level_offsets
from ..structure.monotone import Gain
from .effects import Effects
from .pilot import frequent_levels

MAX_CELLS = 4_000_000
MAX_STEPS = 30  # of the lasso's path


def fit_gain(table: Table, found: list[Effects], columns: slice) -> Gain | None:
    """The gain of the term that has these `columns` of the design, or None if it is constant.

    What each target's fit leaves is regressed on the term times the other columns. A lasso with
    the Bayesian information criterion keeps only the interactions that the rows show clearly.
    """
    scaler = ColumnScaler.infer(table.numbers.numpy())
    numbers = Gain.inputs(scaler, table).numpy()
    levels, indicators = frequent_levels(table)
    inputs = sparse.hstack([sparse.csr_array(numbers), indicators], "csr")
    if not inputs.shape[1]:
        return None
    rows = np.random.default_rng(0).permutation(len(table))[: MAX_CELLS // inputs.shape[1]]
    sample = inputs[rows].toarray()
    weights = np.stack([_regress(sample, each, columns, rows) for each in found], 1)
    if not weights[1:].any():
        return None
    base, number_weights, of_levels = np.split(weights, [1, 1 + numbers.shape[1]])
    level_weights = np.zeros((level_offsets(table)[-1], len(found)))
    level_weights[levels] = of_levels
    return Gain(scaler, base[0], number_weights, level_weights)


def _regress(inputs: np.ndarray, effects: Effects, columns: slice, rows: np.ndarray) -> np.ndarray:
    """The intercept and slopes of a factor that averages 1."""
    residual, precision = (each[rows] for each in effects.rows)
    term = effects.unexplained[rows, columns] @ effects.weights[columns] * precision**0.5
    centre = np.average(inputs, 0, term**2 + 1e-100)
    x = (inputs - centre) * term[:, None]
    y = residual * precision**0.5
    # Judged by its own spread, a score that rests on a few rows is no evidence.
    scores = x * y[:, None]
    x = x * (scores.sum(0) ** 2 > np.log(len(y)) * (scores**2).sum(0))
    size = np.linalg.norm(x, axis=0) + 1e-9
    lasso = LassoLarsIC("bic", fit_intercept=False, max_iter=MAX_STEPS, noise_variance=1.0)
    slopes = lasso.fit(x / size, y / (y.std() + 1e-100)).coef_ * y.std() / size
    return np.append(1 - centre @ slopes, slopes)
