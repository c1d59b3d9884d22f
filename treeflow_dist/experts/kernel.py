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
from .covariance import MIN_NOISE, Covariance, Points, learn_covariances
from .inputs import Inputs

MIN_ROWS = 6
BLENDED_ROWS = 3  # in each centre
MAX_UNSEEN_SHARE = 0.35  # of a centre, in rows that a fold may not see, if the fold is to use it
CHUNK_ROWS = 16_384


@dataclass(frozen=True)
class KernelSettings:
    """How the kernel expert is fitted.

    Attributes:
        keep_rows: Put the centres on the fitted rows, and not on blends of several.
        steps, batch: Adam's steps on the covariance, and the rows in each. Where each fold has
            its own covariance, a batch has 70% as many.
        directions: The most learned projections of the columns.
        exact_rows: With at most this many rows, the process is solved for all at once, and with
            more, for each cell alone.
        cell_rows: The rows in each of the overlapping cells. Twice as many if they are kept.
        centres: The most blended centres in a cell.
        max_rows, max_numbers: Limits on the rows to learn from, and on rows times their width.
        rows_per_parameter: With fewer, each fold learns a covariance of its own. A shared one
            would have seen the held-out rows, and would flatter their errors.
    """

    keep_rows: bool = False
    steps: int = 100
    batch: int = 208
    directions: int = 8
    exact_rows: int = 2500
    cell_rows: int = 600
    centres: int = 750
    max_rows: int = 60_000
    max_numbers: int = 2_500_000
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
        coefficients = self.coefficients[cell, position]
        return self.covariance.times(points, self._points.take(cell), coefficients)

    def to_record(self) -> Record:
        arrays = {name: getattr(self, name) for name in ("means", "centres", "coefficients")}
        return arrays | {"covariance": dict(vars(self.covariance))}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        covariance = Covariance(**record["covariance"])
        return cls(covariance, record["means"], record["centres"], record["coefficients"])


class Kernel(Expert):
    """The mean of a Gaussian process with a learned covariance.

    The mean is a sum over the fitted rows. So that the model need not keep those, it is replaced,
    cell by cell, by the sum over blended centres that agrees with it at the centres.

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
        width = len(source) + folds.count * examples.y.shape[1]
        limit = min(settings.max_rows, settings.max_numbers // width)
        rows = weighted.sample(examples.weight, limit, random)
        sets = np.column_stack([folds.trains, folds.trains[:, folds.serving].any(1)])
        weights = (sets * examples.weight[:, None])[rows].T
        if not len(source) or np.count_nonzero(weights, 1).min() < MIN_ROWS:
            return False
        x = self.coordinates(inputs, rows)
        y = torch.from_numpy(examples.y[rows])

        directions = min(settings.directions, len(source), len(rows) // 250)
        parameters = 4 * len(importance) + directions * len(source)
        shared = len(rows) > min(settings.rows_per_parameter * parameters, settings.exact_rows)
        groups = [weights] if shared else np.split(weights, len(weights))
        covariances = learn_covariances(
            x,
            y,
            [weighted.thinned(group[-1], random)[:10_000] for group in groups],
            source,
            importance,
            directions=directions,
            steps=settings.steps,
            batch=settings.batch if shared else int(0.7 * settings.batch),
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
        settings = self.settings
        points = covariance.points(x)
        place = _place(points)
        whole = len(x) <= settings.exact_rows
        if settings.keep_rows:
            means, cells = _cells(place, len(x) if whole else 2 * settings.cell_rows)
            solutions = [_solve(covariance, points.take(i), y[i], weights[:, i]) for i in cells]
            return _Regression(covariance, means, x[np.stack(cells)], torch.stack(solutions))

        means, cells = _cells(place, settings.cell_rows)
        solved = points
        solution = _solve(covariance, points, y, weights) if whole else torch.empty(0)
        centres = []
        coefficients = []
        for rows in cells:
            if not whole:
                solved = points.take(rows)
                solution = _solve(covariance, solved, y[rows], weights[:, rows])
            nearest, shares = _blends(place[rows], settings.centres, random)
            centres.append(torch.einsum("cn,cn...->c...", shares, x[rows[nearest]]).float())
            # A centre that sits by a held-out row would serve it better than new rows are served.
            unseen = (torch.from_numpy(weights[:, rows[nearest]] == 0) * shares).sum(2)
            basis = covariance.points(centres[-1].double())
            flat = covariance.times(basis, solved, solution.transpose(0, 1).flatten(1))
            values = flat.unflatten(1, (len(weights), -1)).transpose(0, 1)
            coefficients.append(_interpolate(covariance, basis, values, unseen < MAX_UNSEEN_SHARE))
        return _Regression(covariance, means, torch.stack(centres), torch.stack(coefficients))

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        def predict(k: int, rows: np.ndarray | slice) -> np.ndarray:
            shared = len(self.regressions) == 1
            regression = self.regressions[0 if shared else k]
            asked = np.arange(len(inputs))[rows]
            chunks = np.array_split(asked, len(asked) // CHUNK_ROWS + 1)
            parts = [regression(self.coordinates(inputs, i), k if shared else 0) for i in chunks]
            return torch.cat(parts).numpy()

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


def _cells(place: Tensor, size: int) -> tuple[Tensor, list[np.ndarray]]:
    """The means of cells, and `size` rows for each: its own, and then those just outside it."""
    if len(place) <= size:
        return place.mean(0, keepdim=True), [np.arange(len(place))]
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


def _blends(place: Tensor, limit: int, random: np.random.Generator) -> tuple[np.ndarray, Tensor]:
    """For each centre, a row with its nearest others, and their random shares in it."""
    seeds = np.resize(np.arange(len(place)), min(2 * len(place), limit))
    nearest = torch.cdist(place[seeds], place).topk(BLENDED_ROWS, largest=False).indices
    shares = torch.from_numpy(random.uniform(0.25, 1, nearest.shape))
    return nearest.numpy(), shares / shares.sum(1, keepdim=True)


def _solve(covariance: Covariance, points: Points, y: Tensor, weights: np.ndarray) -> Tensor:
    """`(sets, rows, targets)` coefficients of the exact posterior mean."""
    matrix = covariance(points, points)
    coefficients = y.new_zeros(len(weights), *y.shape)
    for solution, weight in zip(coefficients, torch.from_numpy(weights), strict=True):
        rows = weight.nonzero()[:, 0]
        own = matrix[rows[:, None], rows]
        own.diagonal().mul_(1 + 1e-12).add_(covariance.noise / weight[rows].clamp(1e-30, 100))
        solution[rows] = torch.cholesky_solve(y[rows], torch.linalg.cholesky(own))
    return coefficients


def _interpolate(covariance: Covariance, centres: Points, values: Tensor, used: Tensor) -> Tensor:
    """`(sets, centres, targets)` coefficients that give `values` at the centres that a set uses."""
    matrix = covariance(centres, centres)
    matrix.diagonal().mul_(1 + 1e-9).add_(MIN_NOISE)
    coefficients = values.new_zeros(values.shape)
    for solution, wanted, chosen in zip(coefficients, values, used, strict=True):
        factor = torch.linalg.cholesky(matrix[chosen][:, chosen])
        solution[chosen] = torch.cholesky_solve(wanted[chosen], factor)
    return coefficients
