"""The expert for smooth, nearly linear and spatial functions: kernel regression."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..features.contract import Examples
from . import weighted
from .base import Expert, Prediction, Record
from .coordinates import Coordinates
from .covariance import Covariance, Points, learn_covariances
from .inputs import Inputs

MIN_ROWS = 6
BLENDED_ROWS = 3  # in each centre
CHUNK_ENTRIES = 2**16  # of a covariance matrix, that fit in the cache


@dataclass(frozen=True)
class KernelSettings:
    """How the kernel expert is fitted.

    Attributes:
        keep_rows: Put the centres on the fitted rows, and not on blends of several.
        steps, batch: Adam's steps on the covariance, and the rows in each.
        directions: The most learned projections of the columns.
        cell_rows: A table with more rows is divided into overlapping cells of at most this many.
        centres: The most blended centres in a cell.
        max_rows: The most rows to learn from.
        rows_per_parameter: With fewer, each fold learns a covariance of its own. A shared one
            would have seen the held-out rows, and would flatter their errors.
    """

    keep_rows: bool = False
    steps: int = 80
    batch: int = 224
    directions: int = 8
    cell_rows: int = 2500
    centres: int = 1024
    max_rows: int = 60_000
    rows_per_parameter: int = 12


@dataclass(frozen=True)
class _Regression:
    """Sums of covariances with centres, for several sets of training rows.

    Attributes:
        means: `(cells, dimensions)`. A row belongs to the cell with the nearest mean.
        centres: `(cells, centres, 2, columns)`.
        coefficients: `(cells, sets, centres, targets)`.
    """

    covariance: Covariance
    means: Tensor
    centres: Tensor
    coefficients: Tensor

    @cached_property
    def _points(self) -> Points:
        return self.covariance.points(self.centres.double())

    def __call__(self, x: Tensor, position: int) -> Tensor:
        """`(rows, targets)` predictions of the set at `position`."""
        points = self.covariance.points(x)
        if len(self.means) == 1:
            return self._in_cell(points, 0, position)
        cells = torch.cdist(_place(points), self.means).argmin(1)
        result = x.new_empty(len(x), self.coefficients.shape[-1])
        for cell in cells.unique().tolist():
            rows = (cells == cell).nonzero()[:, 0]
            result[rows] = self._in_cell(points.take(rows), cell, position)
        return result

    def _in_cell(self, points: Points, cell: int, position: int) -> Tensor:
        centres = self._points.take(cell)
        coefficients = self.coefficients[cell, position]
        result = points.linear @ (centres.linear.T @ coefficients) + coefficients.sum(0)
        step = CHUNK_ENTRIES // len(coefficients) + 1
        for start in range(0, len(result), step):
            rows = slice(start, start + step)
            result[rows].addmm_(self.covariance.nonlinear(points.take(rows), centres), coefficients)
        return result

    def to_record(self) -> Record:
        arrays = {name: getattr(self, name) for name in ("means", "centres", "coefficients")}
        return arrays | {"covariance": dict(vars(self.covariance))}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        covariance = Covariance(**record["covariance"])
        return cls(covariance, record["means"], record["centres"], record["coefficients"])


class Kernel(Expert):
    """The mean of a Gaussian process with a learned covariance, on a limited number of centres.

    This is the sparse approximation of Snelson and Ghahramani (2006), with fixed pseudo-inputs.
    There is a fit for each fold, and a last one for new rows, on all that the serving folds see.
    """

    kind = "kernel"
    coordinates: Coordinates
    regressions: list[_Regression]  # one for each fit, or one for them all

    def __init__(self, settings: KernelSettings | None = None) -> None:
        self.settings = settings or KernelSettings()

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        settings = self.settings
        folds = examples.folds
        random = np.random.default_rng(examples.seed)
        self.coordinates = Coordinates.infer(inputs)
        source, importance = self.coordinates.sources(inputs)
        rows = weighted.sample(examples.weight, settings.max_rows, random)
        sets = np.column_stack([folds.trains, folds.trains[:, folds.serving].any(1)])
        weights = (sets * examples.weight[:, None])[rows].T
        if not len(source) or np.count_nonzero(weights, 1).min() < MIN_ROWS:
            return False
        x = self.coordinates(inputs)[rows]
        y = torch.from_numpy(examples.y[rows])

        directions = min(settings.directions, len(source), len(rows) // 250)
        parameters = 4 * len(importance) + directions * len(source)
        shared = len(rows) > min(settings.rows_per_parameter * parameters, settings.cell_rows)
        groups = [weights] if shared else np.split(weights, len(weights))
        covariances = learn_covariances(
            x,
            y,
            [weighted.thinned(group[-1], random)[:10_000] for group in groups],
            source,
            importance,
            directions=directions,
            steps=settings.steps,
            batch=settings.batch,
        )
        self.regressions = []
        for i, group in enumerate(groups):
            used = np.flatnonzero(group.any(0))
            fitted = self._regress(covariances[i], x[used], y[used], group[:, used], random)
            self.regressions.append(fitted)
        return True

    def _regress(
        self,
        covariance: Covariance,
        x: Tensor,
        y: Tensor,
        weights: np.ndarray,
        random: np.random.Generator,
    ) -> _Regression:
        """Fit each cell to each of the `(sets, rows)` weights."""
        points = covariance.points(x)
        place = _place(points)
        means, cells = _cells(place, self.settings.cell_rows)
        centres = []
        coefficients = []
        for rows in cells:
            inside = points.take(rows)
            weight = weights[:, rows]
            if self.settings.keep_rows:
                centres.append(x[rows])
                coefficients.append(_solve_on_rows(covariance, inside, y[rows], weight))
                continue
            count = self.settings.centres if len(cells) == 1 else self.settings.centres * 2 // 3
            centres.append(_blends(x[rows], place[rows], count, random).float())
            basis = covariance.points(centres[-1].double())
            coefficients.append(_solve_on_centres(covariance, basis, inside, y[rows], weight))
        return _Regression(covariance, means, torch.stack(centres), torch.stack(coefficients))

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        x = self.coordinates(inputs)

        def predict(k: int, rows: np.ndarray | slice) -> np.ndarray:
            if len(self.regressions) == 1:
                return self.regressions[0](x[rows], k).numpy()
            return self.regressions[k](x[rows], 0).numpy()

        if fold is None:
            return Prediction(predict(-1, slice(None))[:, None])
        return Prediction(inputs.by_fold(fold, predict))

    def to_record(self) -> Record:
        return {
            "coordinates": self.coordinates.to_record(),
            "regressions": [each.to_record() for each in self.regressions],
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls()
        expert.coordinates = Coordinates(**record["coordinates"])
        expert.regressions = list(map(_Regression.from_record, record["regressions"]))
        return expert


def _place(points: Points) -> Tensor:
    """The coordinates that decide which rows are close."""
    return torch.cat([points.smooth, points.rough], 1)


def _cells(place: Tensor, limit: int) -> tuple[Tensor, list[np.ndarray]]:
    """The means of cells with like numbers of rows, and the rows in or just outside each."""
    if len(place) <= limit:
        return place.mean(0, keepdim=True), [np.arange(len(place))]
    size = limit * 3 // 4
    means = torch.stack(_split_evenly(place, ceil(1.5 * len(place) / size)))
    squares = torch.cdist(means, place).square_()
    outside = (squares - squares.amin(0)).sqrt_()
    return means, list(outside.topk(size, largest=False).indices.numpy())


def _split_evenly(place: Tensor, count: int) -> list[Tensor]:
    """The means of `count` equal parts, cut again and again across their longest direction."""
    mean = place.mean(0)
    if count == 1:
        return [mean]
    centred = place - mean
    longest = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    ordered = place[(centred @ longest).argsort()]
    half = count // 2
    cut = len(place) * half // count
    return _split_evenly(ordered[:cut], half) + _split_evenly(ordered[cut:], count - half)


def _blends(x: Tensor, place: Tensor, limit: int, random: np.random.Generator) -> Tensor:
    """Centres that are each a random mixture of a row and its nearest others."""
    seeds = np.resize(random.permutation(len(x)), min(2 * len(x), limit))
    nearest = torch.cdist(place[seeds], place).topk(BLENDED_ROWS, largest=False).indices
    shares = torch.from_numpy(random.uniform(0.25, 1, nearest.shape))
    shares /= shares.sum(1, keepdim=True)
    return torch.einsum("cn,cn...->c...", shares, x[nearest])


def _solve_on_rows(
    covariance: Covariance, points: Points, y: Tensor, weights: np.ndarray
) -> Tensor:
    """`(sets, rows, targets)` coefficients of the exact posterior mean."""
    matrix = covariance(points, points)
    coefficients = y.new_zeros(len(weights), *y.shape)
    for solution, weight in zip(coefficients, torch.from_numpy(weights), strict=True):
        rows = weight.nonzero()[:, 0]
        own = matrix[rows][:, rows]
        own.diagonal().add_(covariance.noise / weight[rows].clamp(1e-30, 100))
        solution[rows] = torch.cholesky_solve(y[rows], torch.linalg.cholesky(own))
    return coefficients


def _solve_on_centres(
    covariance: Covariance, centres: Points, points: Points, y: Tensor, weights: np.ndarray
) -> Tensor:
    """`(sets, centres, targets)` coefficients, by ridge regression on whitened covariances."""
    among = covariance(centres, centres)
    among.diagonal().mul_(1 + 1e-9).add_(1e-7)
    factor = torch.linalg.cholesky(among)
    basis = torch.linalg.solve_triangular(factor, covariance(centres, points), upper=False).T
    # What the centres cannot express of a row counts as its noise.
    unexplained = (covariance.diagonal(points) - basis.square().sum(1)).clamp(min=0)
    precisions = torch.from_numpy(weights) / (covariance.noise + unexplained)
    # Rows that belong to the same sets add to their normal equations together.
    patterns, pattern = np.unique(weights > 0, axis=1, return_inverse=True)
    root = precisions.amax(0).sqrt()[:, None]
    grams = basis.new_zeros(len(weights), *among.shape)
    for i, sets in enumerate(patterns.T):
        rows = pattern.ravel() == i
        scaled = (basis[rows] * root[rows]).numpy()
        gram = torch.from_numpy(scaled.T @ scaled)  # NumPy computes only one triangle
        for k in np.flatnonzero(sets):
            grams[k] += gram
    grams.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12).add_(1)
    moments = basis.T @ (precisions[..., None] * y)
    whitened = torch.cholesky_solve(moments, torch.linalg.cholesky(grams))
    return torch.linalg.solve_triangular(factor.T, whitened, upper=True)
