"""Estimate a model's structure, with each monotone term on the scale that suits it."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ...data.observations import Observations
from ...distributions.supports import Bounded, Real, Support
from ...distributions.target import Target
from ..structure import Structure
from ..structure.covariates import Covariates
from ..structure.monotone import Gain, MonotoneTerm, Moves
from .effects import Design, Effects, estimate_effects
from .gains import fit_gain
from .pilot import Pilot
from .ramps import Ramps
from .responses import Intervals, Response, Sides


@dataclass(frozen=True)
class Structuring:
    """The rows, their monotone columns, and a pilot on the other columns."""

    data: Observations
    ramps: list[Ramps]
    pilot: Pilot

    def is_latent(self, support: Support) -> bool:
        """Whether the monotone terms act on the latent scale, and not on the link's.

        A real target's link adds, but its latent scale is a logarithm where effects multiply.
        """
        return bool(self.ramps) and isinstance(support, Real) and self.data.low.shape[1] == 1

    def on_link_scale(self, target: Target) -> tuple[Structure, np.ndarray]:
        """The structure without group effects, and each row's shift with a first guess of them."""
        data = self.data
        covariates = Covariates.describe(data.context, data.context_names, target.size)
        is_latent = self.is_latent(target.support)
        if not (len(covariates) or data.group_names or (self.ramps and not is_latent)):
            return Structure(covariates, data.offset_names), data.offset
        context = data.context - covariates.loc
        responses = [Response.of(data, column, target) for column in range(target.size)]
        found, terms = self._fit(responses, context, data.offset, data.group, "shift")
        covariates = replace(
            covariates,
            estimate=np.stack([each.weights[: len(covariates)] for each in found], 1),
            std_error=np.stack([each.std_errors for each in found], 1),
        )
        shift = np.stack([each.shift for each in found], 1)
        if is_latent:
            terms = []
            shift -= found[0].monotone[:, None]
        elif terms and isinstance(target.support, Bounded) and target.support.atoms:
            sides = Sides.among(data, target.support)
            terms += self._fit([sides], context, 0 * data.offset, data.group, "tilt")[1]
        return Structure(covariates, data.offset_names, terms), shift

    def on_latent_scale(
        self, low: np.ndarray, high: np.ndarray
    ) -> tuple[list[MonotoneTerm], np.ndarray]:
        """The monotone terms for `(rows, 1)` latent bounds, and their sum in each row."""
        data = self.data
        response = Intervals(data.weight + 1e-12, low[:, 0], high[:, 0])
        none = np.zeros(low.shape)
        found, terms = self._fit([response], none[:, :0], none, 0 * data.group, "recentre")
        return terms, found[0].monotone[:, None]

    def _fit(
        self,
        responses: list[Response],
        context: np.ndarray,
        offset: np.ndarray,
        group: np.ndarray,
        moves: Moves,
    ) -> tuple[list[Effects], list[MonotoneTerm]]:
        """Fit additive terms first, and fit again if they turn out to interact."""

        def estimate(gains: list[Gain | None]) -> list[Effects]:
            factors = [
                gain(self.pilot.table).numpy() if gain else np.ones(offset.shape) for gain in gains
            ]
            designs = (
                Design(context, self.ramps, [each[:, target] for each in factors])
                for target in range(len(responses))
            )
            return [
                estimate_effects(*each, group, self.pilot)
                for each in zip(responses, designs, offset.T, strict=True)
            ]

        found = estimate([None] * len(self.ramps))
        ends = np.cumsum([context.shape[1], *(len(each.means) for each in self.ramps)])
        spans = [slice(*each) for each in pairwise(ends)]
        gains = [fit_gain(self.pilot.table, found, span) for span in spans]
        found = estimate(gains) if any(gains) else found
        weights = np.stack([each.weights for each in found], 1)
        return found, [
            replace(each.term(weights[span]), moves=moves, gain=gain)
            for each, span, gain in zip(self.ramps, spans, gains, strict=True)
        ]
