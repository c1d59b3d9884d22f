"""Learn everything that comes before the networks, from a sample of the rows."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ...data.editing import take
from ...data.folds import Folds
from ...data.observations import Observations
from ...data.scaling import Scaling
from ...data.schema import Schema
from ...data.ties import Ties
from ...distributions.supports import Counts, Support, Tied
from ...distributions.target import Target
from ...features import Examples, Featurizer
from ...numerics.progress import progress_bar
from ..fitted import Fitted
from ..novelty import Novelty
from ..novelty.drift import measure_drifts
from ..novelty.stand_ins import StandIns
from ..parts import Parts
from ..pipeline import point_predictions
from ..structure import hide_columns
from .pilot import Pilot
from .ramps import Ramps, read_monotone
from .recipe import Options
from .scales import choose_warp, find_masses, fit_scaling
from .structuring import Structuring
from .student import imputed


def fit_featurizer(
    parts: Parts, support: Support, data: Observations, folds: Folds, options: Options
) -> tuple[Featurizer, Fitted]:
    """The fitted featurizer, and a `Fitted` that still lacks what the networks add."""
    schema = Schema.infer(data.frame, options.categorical)
    table = schema.encode(data.frame)
    signs = read_monotone(options.monotone, table)
    pilot = Pilot(hide_columns(table, list(signs)), folds, options.seed)
    targets = data.low.shape[1]
    abilities = parts.flow_abilities(targets)

    support, ties = find_masses(support, data)
    if targets > 1 and not abilities.ties:
        ties = [None] * targets
    # A shift of a target with ties acts on the latent scale, which must therefore come first.
    unshifted = np.zeros(data.low.shape)
    scalings = [Scaling(0.0, 1.0)] * targets
    if any(ties):
        scalings = _fit_scalings(support, data, unshifted, ties, pilot, options)
    structuring = Structuring(data, [Ramps.of(table, *each) for each in signs.items()], pilot)
    structure, shift = structuring.on_link_scale(Target(support, scalings))
    is_latent = structuring.is_latent(support)
    if not isinstance(support, Tied):
        judge = Pilot(table, folds, options.seed) if is_latent else pilot
        net = _fit_scalings(support, data, shift, [None] * targets, judge, options)
        scalings = [old if tie else new for tie, old, new in zip(ties, scalings, net, strict=True)]
    target = Target(support, scalings, data.target_names)

    low, high = target.to_latent(data.low, shift), target.to_latent(data.high, shift)
    if is_latent:
        terms, rise = structuring.on_latent_scale(low, high)
        structure = replace(structure, monotone=terms)
        low = low - rise
        high = high - rise
    y = np.stack([imputed(*each, at_random=False) for each in zip(low.T, high.T, strict=True)], 1)
    # A count with more exposure says more about its rate.
    weight = data.weight * (np.exp(shift[:, 0] - shift.max()) if isinstance(support, Counts) else 1)
    members = folds.splits if abilities.members else 1
    featurizer = copy.deepcopy(parts.featurizer)
    with progress_bar(options.progress, desc="Trees", total=0) as bar:
        examples = Examples(
            pilot.table,
            y,
            low,
            high,
            weight / weight.mean(),
            folds,
            members,
            options.seed,
            options.like.device,
            bar,
            target.has_masses,
        )
        sizes = featurizer.fit(examples)
    columns = sizes.columns + len(structure.covariates) + bool(data.group_names)
    sizes = replace(sizes, columns=columns, targets=targets, members=members)
    novelty = None
    if options.recipe.widen:
        drifts = measure_drifts(examples, partial(_anchors, featurizer, examples))
        novelty = Novelty(StandIns.learn(examples), drifts)
    return featurizer, Fitted(schema, target, sizes, structure, novelty)


@torch.no_grad()
def _anchors(featurizer: Featurizer, examples: Examples, rows: np.ndarray) -> np.ndarray | None:
    features = featurizer(take(examples.table, rows), examples.folds.tested[rows])
    points = point_predictions(features.anchors[:, 0], examples.y.shape[1])
    return points.double().numpy() if points.any() else None


def _fit_scalings(
    support: Support,
    data: Observations,
    shift: np.ndarray,
    ties: list[Ties | None],
    pilot: Pilot,
    options: Options,
) -> list[Scaling]:
    remove = support.shift(torch.tensor(shift)).to_base
    low, high = (remove(torch.tensor(each))[0].numpy() for each in (data.low, data.high))
    warp = None
    # A warp of one target among several would bend the straight relations between them.
    if options.recipe.warp and len(ties) == 1 and not (ties[0] and ties[0].is_rating):
        count_unit = float(np.exp(-np.median(shift))) if support.discrete else 0
        warp = choose_warp(support, low[:, 0], high[:, 0], data.weight, pilot, count_unit)
    return [
        fit_scaling(start, end, data.weight, warp, tie)
        for start, end, tie in zip(low.T, high.T, ties, strict=True)
    ]
