"""The expert for smooth, nearly linear and spatial functions: kernel regression."""

from dataclasses import dataclass
from functools import cache, cached_property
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
from .posterior import interpolate, solve, solve_sparse

MIN_ROWS = 6
BLENDED_ROWS = 3  # in each centre
MAX_UNSEEN_SHARE = 0.35  # of a centre, in rows that a fold may not see, if the fold is to use it
TRIAL_CELLS = 8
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
        sparse_centres, sparse_tolerance: Predictions are quicker from so few centres, which are
            used if they add no more than this share to the held-out error.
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
    sparse_centres: int = 256
    sparse_tolerance: float = 0.005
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
    draws_from_torch = False
    coordinates: Coordinates
    regressions: list[_Regression]  # one for each fit, or one for them all

    def __init__(self, settings: KernelSettings | None = None) -> None:
        self.settings = settings or KernelSettings()

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        settings = self.settings
        folds = examples.folds
        random = np.random.default_rng(examples.seed)
        self.coordinates = Coordinates.infer(inputs, random)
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
            random,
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
            solutions = [solve(covariance, points.take(i), y[i], weights[:, i]) for i in cells]
            return _Regression(covariance, means, x[np.stack(cells)], torch.stack(solutions))

        means, cells = _cells(place, settings.cell_rows)
        overall = (points, solve(covariance, points, y, weights)) if whole else None

        @cache
        def fit_cell(cell: int, sparse: bool) -> tuple[Tensor, Tensor]:
            """Its centres and their coefficients."""
            rows = cells[cell]
            limit = settings.sparse_centres if sparse else settings.centres
            nearest, shares = _blends(place[rows], limit, random)
            centres = torch.einsum("cn,cn...->c...", shares, x[rows[nearest]]).float()
            basis = covariance.points(centres.double())
            # A centre that sits by a held-out row would serve it better than new rows are served.
            unseen = (torch.from_numpy(weights[:, rows[nearest]] == 0) * shares).sum(2)
            used = unseen < MAX_UNSEEN_SHARE
            own = points.take(rows), y[rows], weights[:, rows]
            if sparse:
                return centres, solve_sparse(covariance, *own, basis, used)
            solved, solution = overall or (own[0], solve(covariance, *own))
            values = covariance.times(basis, solved, solution.transpose(0, 1).flatten(1))
            values = values.unflatten(1, (len(weights), -1)).transpose(0, 1)
            return centres, interpolate(covariance, basis, values, used)

        def held_out_error(cell: int, sparse: bool) -> Tensor:
            """For each target, over the cell's own rows and the sets that leave each out."""
            rows = cells[cell]
            rows = rows[torch.cdist(place[rows], means).argmin(1).numpy() == cell]
            centres, coefficients = fit_cell(cell, sparse)
            predicted = covariance(points.take(rows), covariance.points(centres.double()))
            errors = (predicted @ coefficients - y[rows]).abs()
            counted = (weights[:, rows] == 0) * weights[:, rows].max(0)
            return torch.einsum("sr,srt->t", torch.from_numpy(counted), errors)

        sparse = False
        if len(weights) > 1 and len(cells) > 1:
            trial = np.unique(np.linspace(0, len(cells) - 1, TRIAL_CELLS).astype(int)).tolist()
            full, few = (sum(held_out_error(i, each) for i in trial) for each in (False, True))
            sparse = bool(torch.as_tensor(few / full).mean() < 1 + settings.sparse_tolerance)
        fits = [fit_cell(cell, sparse) for cell in range(len(cells))]
        return _Regression(covariance, means, *map(torch.stack, zip(*fits, strict=True)))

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
