"""Shrunken group means of a response's residuals, and the variance of the groups' effects."""

from dataclasses import dataclass

import numpy as np

from .responses import Linearised, Response

ITERATIONS = 30


@dataclass(frozen=True)
class RandomEffects:
    """Normal effects, by penalised quasi-likelihood (Breslow and Clayton, 1993).

    Attributes:
        group: Each row's group.
        variance: That of the effects.
        means, variances: Each group's posterior.
        rows: What is left in each row, after the intercept and its group's effect.
    """

    group: np.ndarray
    intercept: float
    variance: float
    means: np.ndarray
    variances: np.ndarray
    rows: Linearised

    @classmethod
    def fit(cls, response: Response, predicted: np.ndarray, group: np.ndarray) -> "RandomEffects":
        """With one group, or one row in each, there is only an intercept."""
        sizes = np.bincount(group, response.weight > 1e-9)
        means = np.zeros(len(sizes))
        intercept = float(np.average(response.start() - predicted, weights=response.weight))
        dispersion = response.dispersion(predicted + intercept, None, 0)
        rows = response.linearise(predicted + intercept, dispersion)
        is_grouped = (sizes > 0).sum() > 1 and (sizes > 1).any()
        variance = is_grouped * min(float(len(group) / rows.precision.sum()), response.max_step) / 2
        for _ in range(ITERATIONS):
            precision = np.bincount(group, rows.precision) + 1e-300
            observed = means + np.bincount(group, rows.precision * rows.residual) / precision
            trust = variance * precision / (1 + variance * precision)
            step = np.average(observed, weights=precision / (1 + variance * precision))
            change = trust * (observed - step) - means
            intercept += float(np.clip(step, -response.max_step, response.max_step))
            means = means + change.clip(-response.max_step, response.max_step)
            variances = variance * (1 - trust)
            if is_grouped:
                # One effect's worth of freedom went into the intercept.
                variance = float(means @ means / max(trust.sum() - trust.mean(), 1e-100))
            fitted = predicted + intercept + means[group]
            dispersion = response.dispersion(fitted, dispersion, 1 + trust.sum() - trust.mean())
            rows = response.linearise(fitted, dispersion)
        return cls(group, intercept, variance, means, np.minimum(variances, variance), rows)

    def unshrunk(self) -> tuple[np.ndarray, np.ndarray]:
        """Each group's mean residual with its effect left in, and the precision of that."""
        totals = np.bincount(self.group, self.rows.precision) + 1e-300
        rest = np.bincount(self.group, self.rows.precision * self.rows.residual) / totals
        return self.means + rest, totals / (1 + self.variance * totals)

    def without_own_row(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of each row's effect, given the rest of its group."""
        variance = self.variances[self.group]
        kept = np.maximum(1 - variance * self.rows.precision, variance / (self.variance + 1e-300))
        kept = kept.clip(1e-12)
        move = variance * self.rows.precision * self.rows.residual / kept
        return self.means[self.group] - move, variance / kept

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """`(rows, columns)` values on the scale where errors are independent and standard."""
        precision = self.rows.precision
        totals = np.bincount(self.group, precision) + 1e-300
        means = np.stack([np.bincount(self.group, precision * each) for each in values.T], 1)
        share = 1 - (1 + self.variance * totals) ** -0.5
        shared = means * (share / totals)[:, None]
        return (values - shared[self.group]) * np.sqrt(precision)[:, None]
