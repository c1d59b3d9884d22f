"""A rough, robust error model for rows that may be censored."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.optimize import minimize

from ...numerics.robust import robust_scale

FREEDOM = 5.0
LOG_HEIGHT = -np.log(FREEDOM**0.5 * special.beta(FREEDOM / 2, 0.5))
MAX_ROWS = 4096


def representative(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """One finite value for each observed interval."""
    start = np.where(np.isinf(low), high, low)
    end = np.where(np.isinf(high), low, high)
    return start + (end - start) / 2


@dataclass(frozen=True)
class Student:
    """A Student-t, and the mean negative log-likelihood that it reached."""

    loc: float
    scale: float
    loss: float

    @classmethod
    def fit(cls, low: np.ndarray, high: np.ndarray) -> "Student":
        """By maximum likelihood, from bounds that are equal where a row is not censored."""
        some = slice(None, None, len(low) // MAX_ROWS + 1)
        values = representative(low[some], high[some])
        centre = np.median(values)
        unit = robust_scale(values)
        exact = low[some] == high[some]
        start = (low[some] - centre) / unit
        end = (high[some] - centre) / unit
        points, starts, ends = start[exact], start[~exact], end[~exact]

        def loss(parameters: np.ndarray) -> float:
            loc, log_scale = parameters
            scale = np.exp(log_scale)
            squares = np.square(((points - loc) / scale).clip(-1e100, 1e100))
            log_density = LOG_HEIGHT - (FREEDOM + 1) / 2 * np.log1p(squares / FREEDOM) - log_scale
            masses = _cdf((ends - loc) / scale) - _cdf((starts - loc) / scale)
            # The weak prior settles rows that are all censored on one side.
            prior = (loc**2 / 100 + log_scale**2 / 4) / 2
            return (prior - log_density.sum() - np.log(masses + 1e-16).sum()) / len(exact)

        simplex = {"initial_simplex": [[0, 0], [0.5, 0], [0, 0.5]], "xatol": 0.01, "fatol": 1e-3}
        best = minimize(loss, [0, 0], method="Nelder-Mead", options=simplex)
        loc, log_scale = best.x
        return cls(
            centre + unit * loc, unit * np.exp(log_scale), best.fun + exact.mean() * np.log(unit)
        )

    def impute(self, low: np.ndarray, high: np.ndarray, level: np.ndarray | float) -> np.ndarray:
        """Exact rows as they are, and each censored one at a `level` of its conditional law."""
        start, end = (_cdf((each - self.loc) / self.scale) for each in (low, high))
        overall = (start + level * (end - start)).clip(1e-3, 1 - 1e-3)
        return (self.loc + self.scale * special.stdtrit(FREEDOM, overall)).clip(low, high)


def imputed(low: np.ndarray, high: np.ndarray, at_random: bool) -> np.ndarray:
    """Values for rows that may be censored: draws, which have the right spread, or medians."""
    if (low == high).all():
        return low
    level = np.random.default_rng(0).random(len(low)) if at_random else 0.5
    return Student.fit(low, high).impute(low, high, level)


def _cdf(x: np.ndarray) -> np.ndarray:
    return special.stdtr(FREEDOM, x)
