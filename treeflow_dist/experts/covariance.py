"""A Gaussian process's covariance, and how it is learned from the marginal likelihood.

Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, chapters 4 and 5.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, inf, log
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..nn.soap import Soap

MIN_NOISE = 1e-7  # a variance that keeps every Cholesky factor finite
CHUNK_ENTRIES = 2**17  # of a matrix, that fit in the cache
BLUR = 1e-4  # the least distance, since a root magnifies the rounding errors of equal points
HUBER = 2.0  # standard deviations, past which a residual counts linearly


class Points(NamedTuple):
    """`(..., rows, dimensions)` coordinates, in which each part of the covariance has length 1."""

    smooth: Tensor
    rough: Tensor
    linear: Tensor

    def take(self, rows: Tensor | np.ndarray | slice | int) -> "Points":
        return Points(*(each[rows] for each in self))


@dataclass(frozen=True)
class Covariance:
    r"""Matérn 5/2, exponential and linear covariances added, each with a length per column.

    $k = a (1 + r + r^2 / 3) e^{-r} + b e^{-s} + u \cdot u' + 1$, where $r$ and $s$ are distances
    between smooth and between rough coordinates, and $u$ are the linear ones. The fields may have a
    leading dimension, for several covariances at once.

    Attributes:
        mix: `(columns,)`: how far each coordinate goes from the column's value towards its rank.
        rates: `(3, columns)`: the inverse lengths of the three parts.
        projection: `(columns, directions)`: further smooth coordinates, which combine columns.
        variances: `(3,)`: $a$, $b$ and the noise.
    """

    mix: Tensor
    rates: Tensor
    projection: Tensor
    variances: Tensor

    def __getitem__(self, index: int) -> Self:
        return type(self)(*(each[index].clone() for each in vars(self).values()))

    @property
    def noise(self) -> Tensor:
        return self.variances[..., 2]

    def points(self, x: Tensor) -> Points:
        """From `(..., rows, 2, columns)` values and ranks."""
        mixed = torch.lerp(x[..., 0, :], x[..., 1, :], self.mix.unsqueeze(-2))
        smooth, rough, linear = (mixed * rate for rate in self.rates.split(1, -2))
        return Points(torch.cat([smooth, mixed @ self.projection], -1), rough, linear)

    def __call__(self, left: Points, right: Points) -> Tensor:
        """The matrix between two sets of points, of one covariance."""
        matrix = (left.linear @ right.linear.T).add_(1)
        a, b, _ = self.variances.tolist()
        for rows, matern, exponential in _nonlinear_parts(left, right):
            matrix[rows].add_(matern, alpha=a).add_(exponential, alpha=b)
        return matrix

    def diagonal(self, points: Points) -> Tensor:
        """Each point's variance, without the noise."""
        a, b, _ = self.variances.tolist()
        return points.linear.square().sum(-1) + (1 + a + b * exp(-BLUR))

    def times(self, left: Points, right: Points, coefficients: Tensor) -> Tensor:
        """That matrix times `(right, targets)` coefficients, without ever holding all of it."""
        result = left.linear @ (right.linear.T @ coefficients) + coefficients.sum(0)
        a, b, _ = self.variances.tolist()
        for rows, matern, exponential in _nonlinear_parts(left, right):
            result[rows].addmm_(matern, coefficients, alpha=a)
            result[rows].addmm_(exponential, coefficients, alpha=b)
        return result


def _nonlinear_parts(left: Points, right: Points) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The Matérn and the exponential matrix, for a few of the left rows at a time.

    This is most of a prediction's time, so distances are in units of `log 2`, which suit the fast
    `exp2`, and each pass over a matrix does as much as it can.
    """
    smooth = _factors(left.smooth / log(2), right.smooth / log(2), BLUR / log(2))
    rough = _factors(left.rough / log(2), right.rough / log(2), BLUR / log(2))
    zero = left.linear.new_zeros(())

    def exponents(factors: tuple[Tensor, Tensor], rows: slice) -> tuple[Tensor, Tensor]:
        squares = (factors[0][rows] @ factors[1]).clamp_(BLUR**2, 200**2)
        roots = squares.rsqrt()
        return torch.addcmul(zero, roots, squares, value=-1, out=roots), squares

    step = CHUNK_ENTRIES // len(right.linear) + 1
    for start in range(0, len(left.linear), step):
        rows = slice(start, start + step)
        exponent, squares = exponents(smooth, rows)
        # The polynomial's two terms in r, over -log 2.
        polynomial = torch.add(exponent, squares, alpha=-log(2) / 3, out=squares)
        decay = exponent.exp2_()
        yield (
            rows,
            decay.addcmul_(decay, polynomial, value=-log(2)),
            exponents(rough, rows)[0].exp2_(),
        )


def _factors(left: Tensor, right: Tensor, blur: float) -> tuple[Tensor, Tensor]:
    """Two matrices whose product holds the squared distances, each plus `blur²`."""
    left_norms, right_norms = (each.square().sum(-1, keepdim=True) for each in (left, right))
    first = torch.cat([left, left_norms, torch.ones_like(left_norms)], -1)
    second = torch.cat([-2 * right, torch.ones_like(right_norms), right_norms + blur**2], -1)
    return first, second.mT


def _distances(left: Tensor, right: Tensor) -> Tensor:
    squares = torch.matmul(*_factors(left, right, BLUR)).clamp_(min=BLUR**2 / 2)
    return squares.rsqrt().mul_(squares)  # on the CPU, twice as fast as sqrt


def _decay(distances: Tensor) -> Tensor:
    """`exp(-distances)`, through the faster `exp2`."""
    return (distances * (-1 / log(2))).clamp_(min=-200).exp2_()


def learn_covariances(
    x: Tensor,
    y: Tensor,
    sets: list[np.ndarray],
    source: Tensor,
    importance: Tensor,
    random: np.random.Generator,
    *,
    directions: int,
    steps: int,
    batch: int,
) -> Covariance:
    """One covariance for each set of rows, by Adam on the marginal likelihood of small batches.

    Random batches show the long lengths. Batches of one row's neighbours, in turn, show the short
    ones and the noise.

    Args:
        x, y: `(rows, 2, columns)` and `(rows, targets)`.
        source: `(columns,)`: the table's column that each comes from. Those of one share a length.
        importance: Of each of the table's columns. It sets the lengths that the prior favours.
        directions: The number of projections.
    """
    projection = torch.from_numpy(random.normal(0, 0.1, (len(source), directions)))
    prior = _Prior(len(sets), source, importance, projection)
    optimizer = Soap(prior.parameters(), betas=(0.8, 0.95), max_rotated=0, max_norm=inf)  # Adam
    sizes = torch.tensor(list(map(len, sets)))
    padded = torch.from_numpy(np.stack([np.resize(rows, int(sizes.max())) for rows in sets]))
    is_padding = torch.arange(padded.shape[1]) >= sizes[:, None]
    candidates = x[padded]
    for step in range(steps):
        covariance = prior()
        order = torch.from_numpy(random.random(padded.shape))
        if step % 2 and padded.shape[1] > batch:
            with torch.no_grad():
                smooth = covariance.points(candidates).smooth
            chosen = (order[:, 0] * sizes).long()
            order = _distances(smooth[torch.arange(len(sets)), chosen, None], smooth)[:, 0]
        places = order.masked_fill(is_padding, torch.inf).argsort(1)[:, :batch]
        rows = padded.gather(1, places)
        present = ~is_padding.gather(1, places)
        losses = _surrogate_loss(covariance, covariance.points(x[rows]), y[rows], present)
        optimizer.zero_grad()
        (losses / present.sum(1) + prior.penalty() / sizes).sum().backward()
        optimizer.param_groups[0]["lr"] = 0.15 * min(1, 2.5 * (1 - step / steps) + 0.05)
        optimizer.step()
    with torch.no_grad():
        return prior()


class _Prior(torch.nn.Module):
    """Free parameters of several covariances, with a normal prior around a sensible start."""

    def __init__(self, count: int, source: Tensor, importance: Tensor, projection: Tensor) -> None:
        super().__init__()
        self.source = source
        self.start = ((importance + 0.3 / len(importance)) / (importance.sum() + 0.3)).sqrt()

        def parameter(value: Tensor) -> Tensor:
            return torch.nn.Parameter(value.double().expand(count, *value.shape).clone())

        self.mix = parameter(torch.zeros(len(importance)))
        self.by_column = parameter(torch.zeros(1, len(importance)))
        self.by_part = parameter(torch.tensor([[-0.3], [-1], [-1]]))
        self.by_both = parameter(torch.zeros(3, len(importance)))
        self.projection = parameter(projection)
        self.variances = parameter(torch.tensor([0, -1.5, -1.35]))

    def forward(self) -> Covariance:
        rates = self.start * (self.by_column + self.by_part + self.by_both).exp()
        # The noise moves twice as fast, as it may have many orders of magnitude to go.
        variances = (self.variances * self.variances.new_tensor([1, 1, 2])).exp() + MIN_NOISE
        nugget = 1e-6 * variances[:, 1:2] * variances.new_tensor([0, 0, 1])
        return Covariance(
            self.mix.sigmoid()[:, self.source],
            rates[..., self.source],
            2 * self.start[self.source, None] * self.projection,
            variances + nugget,
        )

    def penalty(self) -> Tensor:
        """Minus the log prior of each covariance."""
        sds = ((self.mix, 2), (self.by_column, 2), (self.by_both, 1), (self.projection, 0.3))
        return torch.cat([each.flatten(1) / sd for each, sd in sds], 1).square().sum(1) / 2


def _surrogate_loss(covariance: Covariance, points: Points, y: Tensor, present: Tensor) -> Tensor:
    """`(sets,)` values with the gradient of minus the log marginal likelihood, per target.

    The derivatives by the rows-by-rows matrices are written out, which halves the cost of a step.
    """
    a, b, noise = covariance.variances.T
    with torch.no_grad():
        r = _distances(points.smooth, points.smooth)
        s = _distances(points.rough, points.rough)
        decay = _decay(r)
        slope = (r + 1).mul_(decay)
        matern = torch.addcmul(slope, r.square_(), decay, value=1 / 3)
        exponential = _decay(s)
        matrix = (points.linear @ points.linear.mT).add_(1)
        matrix.addcmul_(matern, a[:, None, None]).addcmul_(exponential, b[:, None, None])
        matrix.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12)
        # A row with enormous noise is as good as absent.
        matrix.diagonal(dim1=1, dim2=2).add_(noise[:, None] + 1e12 * ~present)
        by_matrix = _gradient_by_matrix(matrix, y)
        by_a = (by_matrix * matern).sum((1, 2))
        by_smooth = slope.mul_(by_matrix).mul_(a[:, None, None] / -6)
        by_rough = exponential.mul_(by_matrix)
        by_b = by_rough.sum((1, 2))
        by_rough.div_(s).mul_(b[:, None, None] / -2)
    return (
        a * by_a
        + b * by_b
        + noise * by_matrix.diagonal(dim1=1, dim2=2).sum(1)
        + _weighted_squares(points.smooth, by_smooth)
        + _weighted_squares(points.rough, by_rough)
        + 2 * (points.linear * (by_matrix @ points.linear.detach())).sum((1, 2))
    )


def _weighted_squares(points: Tensor, weights: Tensor) -> Tensor:
    """Has the gradient of the sum of all squared distances, under symmetric `weights`."""
    fixed = points.detach()
    return 4 * (points * (weights.sum(2, keepdim=True) * fixed - weights @ fixed)).sum((1, 2))


def _gradient_by_matrix(matrix: Tensor, y: Tensor) -> Tensor:
    """Minus the log likelihood's gradient, once rows that the others mispredict have more noise."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    precision = inverse.diagonal(dim1=1, dim2=2)
    left_out = ((inverse @ y).square().mean(2) / precision).sqrt()  # in standard deviations
    matrix.diagonal(dim1=1, dim2=2).add_((left_out / HUBER - 1).clamp(min=0) / precision)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    coefficients = inverse @ y
    return torch.baddbmm(inverse, coefficients, coefficients.mT, beta=0.5, alpha=-0.5 / y.shape[2])
