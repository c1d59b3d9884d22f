"""A Gaussian process's posterior mean, for several sets of training rows at once."""

import numpy as np
import torch
from torch import Tensor

from .covariance import MIN_NOISE, Covariance, Points


def solve(covariance: Covariance, points: Points, y: Tensor, weights: np.ndarray) -> Tensor:
    """`(sets, rows, targets)` coefficients of the exact posterior mean."""
    matrix = covariance(points, points)
    coefficients = y.new_zeros(len(weights), *y.shape)
    for solution, weight in zip(coefficients, torch.from_numpy(weights), strict=True):
        rows = weight.nonzero()[:, 0]
        own = matrix[rows[:, None], rows]
        own.diagonal().mul_(1 + 1e-12).add_(_noise(covariance, weight[rows]))
        solution[rows] = torch.cholesky_solve(y[rows], torch.linalg.cholesky(own))
    return coefficients


def solve_sparse(
    covariance: Covariance,
    points: Points,
    y: Tensor,
    weights: np.ndarray,
    centres: Points,
    used: Tensor,
) -> Tensor:
    """`(sets, centres, targets)` coefficients of the posterior mean, when what the centres leave
    open of each row counts as noise. This is FITC (Snelson and Ghahramani, 2006).
    """
    among = _among(covariance, centres)
    between = covariance(centres, points)
    variances = covariance.diagonal(points)
    coefficients = y.new_zeros(*used.shape, y.shape[1])
    for solution, weight, chosen in zip(coefficients, torch.from_numpy(weights), used, strict=True):
        rows = weight > 0
        factor = torch.linalg.cholesky(among[chosen][:, chosen])
        whitened = torch.linalg.solve_triangular(factor, between[chosen][:, rows], upper=False)
        left_open = (variances[rows] - whitened.square().sum(0)).clamp(min=0)
        weighed = whitened / (_noise(covariance, weight[rows]) + left_open)
        precision = weighed @ whitened.T
        precision.diagonal().mul_(1 + 1e-12).add_(1)
        mean = torch.cholesky_solve(weighed @ y[rows], torch.linalg.cholesky(precision))
        solution[chosen] = torch.linalg.solve_triangular(factor.T, mean, upper=True)
    return coefficients


def interpolate(covariance: Covariance, centres: Points, values: Tensor, used: Tensor) -> Tensor:
    """`(sets, centres, targets)` coefficients that give `values` at the centres that a set uses."""
    matrix = _among(covariance, centres)
    coefficients = values.new_zeros(values.shape)
    for solution, wanted, chosen in zip(coefficients, values, used, strict=True):
        factor = torch.linalg.cholesky(matrix[chosen][:, chosen])
        solution[chosen] = torch.cholesky_solve(wanted[chosen], factor)
    return coefficients


def _noise(covariance: Covariance, weight: Tensor) -> Tensor:
    return covariance.noise / weight.clamp(1e-30, 100)


def _among(covariance: Covariance, centres: Points) -> Tensor:
    """The centres' matrix, with enough on its diagonal for a Cholesky factor."""
    matrix = covariance(centres, centres)
    matrix.diagonal().mul_(1 + 1e-9).add_(MIN_NOISE)
    return matrix
