"""Estimate the linear, monotone and group effects that the experts are then fitted net of.

Both the target and each covariate are predicted from X out of fold, and one residual is regressed
on the other (Robinson, 1988). So an effect is neither shrunk nor absorbed by a confounded column.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import lsq_linear

from .pilot import Pilot
from .ramps import Ramps
from .random_effects import RandomEffects
from .responses import Linearised, Response

ROUNDS = 3
# A covariate that X predicts perfectly, such as a time that is in both, keeps its plain slope.
PLAIN_SLOPE = 0.003
SMOOTHING = np.geomspace(1e-4, 10, 11)


@dataclass(frozen=True)
class Effects:
    """What was found for one target.

    Attributes:
        weights: Those of the covariates, and then of the ramps.
        std_errors: Those of the covariates.
        shift, monotone: Each row's shift, and the part of it that is the monotone terms'.
        unexplained: What X does not tell about each column of the design.
        rows: What is left in each row.
    """

    weights: np.ndarray
    std_errors: np.ndarray
    shift: np.ndarray
    monotone: np.ndarray
    unexplained: np.ndarray
    rows: Linearised


class Design:
    """Centred covariates, followed by the ramps of each monotone column times its gain."""

    def __init__(self, covariates: np.ndarray, ramps: list[Ramps], gains: list[np.ndarray]) -> None:
        self.count = covariates.shape[1]
        scaled = (each.design * gain[:, None] for each, gain in zip(ramps, gains, strict=True))
        self.matrix = np.hstack([covariates, *scaled])
        self.lowest = np.where(np.arange(self.matrix.shape[1]) < self.count, -np.inf, 0)
        self.roughness = block_diag(
            np.zeros((0, self.count)), *(each.roughness() for each in ramps)
        )

    def unexplained(self, pilot: Pilot, weight: np.ndarray) -> np.ndarray:
        """What X does not tell about each column."""
        explained = pilot.linear(self.matrix, weight)
        for column in range(self.count):
            explained[:, column] = pilot.predict(self.matrix[:, column], weight)
        return self.matrix - explained

    def solve(self, x: np.ndarray, y: np.ndarray, step_sd: float) -> np.ndarray:
        """Least squares on whitened rows, with ramps as smooth as Mallows' Cp finds best.

        `step_sd` is a prior on each ramp, which a few rare events would otherwise send to infinity.
        """
        size = np.linalg.norm(x, axis=0) + 1e-100
        gram = (x / size).T @ (x / size) + 1e-9 * np.eye(len(size))
        gram += np.diag((self.lowest == 0) / (step_sd * size.clip(1e-9)) ** 2)
        moment = (x / size).T @ y
        rough = (self.roughness / size).T @ (self.roughness / size)
        rough *= len(size) / (np.trace(rough) + 1e-300)

        def risk(penalty: float) -> float:
            inverse = np.linalg.inv(gram + penalty * rough)
            weights = inverse @ moment
            return weights @ gram @ weights - 2 * moment @ weights + 3 * np.trace(inverse @ gram)

        factor = np.linalg.cholesky(gram + min(SMOOTHING, key=risk) * rough)
        bounds = self.lowest, np.inf
        solved = lsq_linear(factor.T, np.linalg.solve(factor, moment), bounds, method="bvls").x
        return np.maximum(solved, self.lowest) / size


def estimate_effects(
    response: Response, design: Design, offset: np.ndarray, group: np.ndarray, pilot: Pilot
) -> Effects:
    """Update in turn what the rows' columns explain, what the groups' do, and the weights."""
    x = design.matrix
    centred = x - np.average(x, 0, response.weight)
    plain, fit = _ignoring_columns(response, design, offset, group)
    weights = plain
    unexplained = design.unexplained(pilot, fit.rows.precision) if x.size else x
    within, between = pilot.by_level(group)
    from_rows = np.zeros(len(x))
    from_groups = np.zeros(len(x))

    def refit() -> RandomEffects:
        return RandomEffects.fit(response, offset + x @ weights + from_rows + from_groups, group)

    for done in range(ROUNDS):
        # At first the groups' effects also hold whatever the rows' own columns explain.
        working = from_rows + fit.rows.residual + (0 if done else fit.means[group])
        change = within.predict(working, fit.rows.precision) - from_rows
        from_rows = from_rows + change.clip(-2 * response.max_step, 2 * response.max_step)
        fit = refit()
        if between:
            _, first, label = np.unique(group, return_index=True, return_inverse=True)
            means, precision = (each[group[first]] for each in fit.unshrunk())
            from_groups = between.predict(from_groups[first] + means, precision)[label]
            fit = refit()
        if x.size:
            rows, targets = _rows(fit, unexplained, weights)
            prior = fit.whiten(centred) * PLAIN_SLOPE**0.5
            rows = np.vstack([rows, prior])
            solved = design.solve(rows, np.append(targets, prior @ plain), response.max_step)
            step = _limited(solved - weights, unexplained, response)
            weights = weights + step
            from_rows = from_rows - (x - unexplained) @ step
            fit = refit()
    shift = offset + x @ weights + fit.means[group]
    monotone = x[:, design.count :] @ weights[design.count :]
    errors = _std_errors(fit, unexplained, design)
    return Effects(weights, errors, shift, monotone, unexplained, fit.rows)


def _ignoring_columns(
    response: Response, design: Design, offset: np.ndarray, group: np.ndarray
) -> tuple[np.ndarray, RandomEffects]:
    """The weights and the group effects of a mixed model that has only the design."""
    x = design.matrix
    centred = x - np.average(x, 0, response.weight)
    weights = np.zeros(x.shape[1])
    fit = RandomEffects.fit(response, offset, group)
    for _ in range(ROUNDS if x.size else 0):
        solved = design.solve(*_rows(fit, centred, weights), response.max_step)
        weights = weights + _limited(solved - weights, x, response)
        fit = RandomEffects.fit(response, offset + x @ weights, group)
    return weights, fit


def _rows(fit: RandomEffects, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The whitened regression whose solution improves on `weights`."""
    outcome = fit.rows.residual + fit.means[fit.group] + x @ weights
    return fit.whiten(x), fit.whiten(outcome[:, None])[:, 0]


def _limited(step: np.ndarray, x: np.ndarray, response: Response) -> np.ndarray:
    """A step in the weights, shortened to where the linearisation holds."""
    return step * min(1, 2 * response.max_step / (np.quantile(np.abs(x @ step), 0.99) + 1e-100))


def _std_errors(fit: RandomEffects, unexplained: np.ndarray, design: Design) -> np.ndarray:
    """White's errors for the covariates, which hold when the spread differs from row to row."""
    if not design.count:
        return np.zeros(0)
    x, residual = _rows(fit, unexplained, np.zeros(unexplained.shape[1]))
    size = np.linalg.norm(x, axis=0) + 1e-100
    x = x / size
    influence = x @ np.linalg.inv(x.T @ x + 1e-12 * np.eye(len(size)))
    leverage = (influence * x).sum(1).clip(0, 0.9)
    errors = np.linalg.norm(influence * (residual / (1 - leverage))[:, None], axis=0) / size
    return errors[: design.count]
