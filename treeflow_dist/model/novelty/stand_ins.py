"""Ask the model what a new cell could mean, by putting fitted values in its place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ...data.editing import overwrite, take
from ...data.schema import Table
from ...features import Examples
from .surprise import share_inside, share_seen, surprise

Predict = Callable[[Table], tuple[Tensor, Tensor]]  # latent `(rows, targets)` centres and spreads
Edit = Callable[[Table], tuple[Tensor, Tensor]]  # `(versions, rows, columns)` numbers and codes

COUNT = 12
LOST_VARIANCE = 1.12  # so few quantiles have less variance than their column
MIRRORS = (0.0, 0.7, 1.4, 2.0)  # steps back from the edge, in units of the distance beyond it
EDGE_ROWS = 5
MARGIN_RATE = 10.0
MAX_REACH = 3.0  # a value this many ranges away counts as no further
CHUNK_ROWS = 2048


@dataclass(frozen=True)
class StandIns:
    """Made-up rows that have the fitted columns' quantiles, and roughly their correlations.

    Attributes:
        numbers, codes: `(COUNT, columns)` cells.
        edges: `(2, columns)` means of the lowest few and of the highest few numbers.
        bounds: `(2, columns)` values past which a number is new. They lie a little outside the
            fitted range, so that few ordinary rows pass any.
        blank, far, unseen: For each column, the surprise of that kind of cell.
        few_levels: For each category, how much more a new level varies than its levels do.
    """

    numbers: np.ndarray
    codes: np.ndarray
    edges: np.ndarray
    bounds: np.ndarray
    blank: np.ndarray
    far: np.ndarray
    unseen: np.ndarray
    few_levels: np.ndarray

    @classmethod
    def learn(cls, examples: Examples) -> "StandIns":
        table = examples.table
        numbers = table.numbers.numpy()
        codes = table.codes.numpy()
        rows = len(table)
        y = examples.y[:, 0]
        # Real rows lend their ranks, and none of their values.
        donors = np.argsort(y, kind="stable")[_middles(rows)]
        margin = np.clip(100 * numbers.shape[1] / rows, 0.2, 1)
        summaries = [_summarise(column, donors, margin) for column in numbers.T]
        quantiles, edges, bounds = np.split(np.reshape(summaries, (-1, COUNT + 4)).T, [-4, -2])
        varies = edges[1] > edges[0]
        levels = [_spread_levels(column, y, donors) for column in codes.T]
        pooled = (codes == 0).sum(0)
        seen = np.array([share_seen(column, examples.folds) for column in codes.T])
        counts = np.array([len(each.levels) for each in table.schema.categories])
        return cls(
            quantiles,
            np.array(levels, np.int64).reshape(-1, COUNT).T,
            edges,
            bounds,
            blank=surprise(np.isnan(numbers).sum(0), rows) * varies,
            far=share_inside(numbers, examples.folds) * varies,
            unseen=surprise(pooled, rows) * seen * (counts > 1),
            few_levels=_inflation(counts.clip(3)),
        )

    def imputed(self, table: Table) -> Table:
        """The table with a middling number for each blank that the fit knows nothing of.

        The networks' answer to such a blank is arbitrary, so no law should be built on it.
        """
        unknown = torch.from_numpy(self.blank == 1)
        if not (blanks := table.numbers.isnan() & unknown).any():
            return table
        middle = torch.from_numpy(np.sort(self.numbers, 0)[COUNT // 2])
        return overwrite(table, torch.where(blanks, middle, table.numbers))

    def for_unknown_cells(self, table: Table, predict: Predict) -> tuple[Tensor, Tensor] | None:
        """How blanks and unseen levels move each row's centre, and add to its variance."""
        blank = np.isnan(table.numbers.detach().numpy()) * self.blank
        unseen = (table.codes.numpy() == 0) * self.unseen
        weight = np.maximum(blank.max(1, initial=0), unseen.max(1, initial=0))
        if not len(rows := np.flatnonzero(weight)):
            return None

        def fill(part: Table) -> tuple[Tensor, Tensor]:
            numbers = part.numbers
            codes = part.codes
            new_numbers = numbers.isnan() & torch.from_numpy(self.blank > 0)
            new_codes = (codes == 0) & torch.from_numpy(self.unseen > 0)
            filled = torch.where(new_numbers, torch.from_numpy(self.numbers)[:, None], numbers)
            recoded = torch.where(new_codes, torch.from_numpy(self.codes)[:, None], codes)
            own = self.imputed(part).numbers
            return torch.cat([own[None], filled]), torch.cat([codes[None], recoded])

        centres, spreads = _predict_edits(table, rows, fill, predict)
        few_levels = ((unseen[rows] > 0) * self.few_levels).max(1, initial=1)
        between = centres[1:].var(0, correction=0) * LOST_VARIANCE * _column(few_levels)
        move = centres[1:].mean(0) - centres[0]
        gain = between + spreads[1:].square().mean(0) - spreads[0].square()
        share = _column(weight[rows])
        # The moments of a mixture of the row's own law and the stand-ins'.
        variance = (share * gain + share * (1 - share) * move.square()).clamp(min=0)
        return _scatter(share * move, rows, len(table)), _scatter(variance, rows, len(table))

    def for_far_values(self, table: Table, predict: Predict) -> Tensor | None:
        """The variance that values past the fitted range add: the law may change as much out there
        as it does over the same distance inside.
        """
        values = table.numbers.detach().numpy()
        outside = ((values < self.bounds[0]) | (values > self.bounds[1])) & (self.far > 0)
        if not len(rows := np.flatnonzero(outside.any(1))):
            return None
        low, high = torch.from_numpy(self.edges)
        span = (high - low).clamp(min=1e-300)

        def overshoot(numbers: Tensor) -> Tensor:
            """Signed, and in units of the range."""
            below, above = torch.from_numpy(self.bounds)
            beyond = torch.where(numbers > above, numbers - above, 0)
            beyond = torch.where(numbers < below, numbers - below, beyond)
            # The model's knowledge ends at the edge, so the margin soon counts too.
            margins = (below - low).nan_to_num(neginf=0), (above - high).nan_to_num(posinf=0)
            beyond = beyond + (MARGIN_RATE * beyond).clamp(*margins)
            return (beyond / span).clamp(-MAX_REACH, MAX_REACH) * torch.from_numpy(self.far > 0)

        def mirror(part: Table) -> tuple[Tensor, Tensor]:
            numbers = part.numbers
            beyond = overshoot(numbers)
            steps = beyond.clamp(-0.5, 0.5) * span * beyond.new_tensor(MIRRORS)[:, None, None]
            mirrored = torch.where(beyond == 0, numbers, torch.where(beyond > 0, high, low) - steps)
            return mirrored, part.codes.expand(len(MIRRORS), -1, -1)

        centres, _ = _predict_edits(table, rows, mirror, predict)
        reach = (2 * overshoot(table.numbers[rows]).abs().amax(1, keepdim=True)).clamp(min=1)
        share = _column((outside[rows] * self.far).max(1))
        variance = (centres[1:] - centres[0]).square().mean(0) * reach * share
        return _scatter(variance, rows, len(table))


def _inflation(levels: np.ndarray) -> np.ndarray:
    """The variance that gives a new draw's 90% prediction interval, over that of a few draws."""
    ratio = stats.t.ppf(0.95, levels - 1) / stats.norm.ppf(0.95)
    return ratio**2 * (levels + 1) / (levels - 1)


def _middles(count: int) -> np.ndarray:
    """The middle positions of `COUNT` equal parts."""
    return ((np.arange(COUNT) + 0.5) * count / COUNT).astype(int)


def _summarise(column: np.ndarray, donors: np.ndarray, margin: float) -> np.ndarray:
    """A column's stand-ins, edges and bounds. `margin` is in spans of the last few rows."""
    ordered = np.sort(column[np.isfinite(column)])
    if not len(ordered):
        return np.zeros(COUNT + 4)
    # Means of three rows, which are no row's own value unless rows share it.
    near = np.clip(_middles(len(ordered))[:, None] + [-1, 0, 1], 0, len(ordered) - 1)
    ranks = np.argsort(np.nan_to_num(column[donors], nan=np.median(ordered)), kind="stable")
    few = min(EDGE_ROWS, 1 + len(ordered) // 8)
    edges = [ordered[:few].mean(), ordered[-few:].mean()]
    low = -np.inf if -np.inf in column else ordered[0] - margin * (ordered[few - 1] - ordered[0])
    high = np.inf if np.inf in column else ordered[-1] + margin * (ordered[-1] - ordered[-few])
    return np.concatenate([ordered[near].mean(1)[ranks.argsort()], edges, [low, high]])


def _spread_levels(codes: np.ndarray, y: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Levels from the lowest mean target to the highest. A new level is a rare one, so frequent
    levels get less than their share.
    """
    counts = np.bincount(codes)
    order = np.argsort(np.bincount(codes, y) / counts.clip(1), kind="stable")
    shares = (np.sqrt(counts) * (np.arange(len(counts)) > 0))[order].cumsum()
    chosen = order[shares.searchsorted((np.arange(COUNT) + 0.5) / COUNT * shares[-1])]
    return chosen[np.argsort(order.argsort()[codes[donors]], kind="stable").argsort()]


def _predict_edits(
    table: Table, rows: np.ndarray, edit: Edit, predict: Predict
) -> tuple[Tensor, Tensor]:
    """`(edits, rows, targets)` predictions."""
    parts = []
    for chunk in np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS)):
        numbers, codes = edit(take(table, chunk))
        copies = take(table, np.tile(chunk, len(numbers)))
        predicted = predict(overwrite(copies, numbers.flatten(0, 1), codes.flatten(0, 1)))
        parts.append(torch.stack(predicted).unflatten(1, (len(numbers), len(chunk))))
    centres, spreads = torch.cat(parts, 2)
    return centres, spreads


def _column(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values)[:, None]


def _scatter(values: Tensor, rows: np.ndarray, count: int) -> Tensor:
    return values.new_zeros(count, values.shape[1]).index_copy(0, torch.from_numpy(rows), values)
