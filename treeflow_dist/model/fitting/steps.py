"""The steps of a fit: describe the rows, fit the featurizer, train the flow, and calibrate it."""

import copy
from dataclasses import replace

import numpy as np
import torch

from ... import ranks
from ...data.folds import Folds
from ...data.observations import Observations
from ...data.schema import Table
from ...distributions.supports import Counts, Support
from ...distributions.target import Target
from ...features import Features, Featurizer
from ...nn.training import History
from ..fitted import Fitted
from ..memory import Memory, fingerprint, keys_of
from ..parts import Parts
from ..pipeline import Pipeline, encode_in_chunks, point_predictions
from .calibrating import misfit
from .featurizing import fit_featurizer
from .finishing import Rows, Trained, adjusted_poisson, calibrated, train_flow
from .grouping import Views, fit_groups
from .members import Batch
from .outliers import winsorised
from .recipe import Options
from .residuals import Sample, as_poisson, link_units, with_residuals


def fit(
    parts: Parts,
    support: Support,
    data: Observations,
    folds: Folds,
    validation: Observations | None,
    options: Options,
) -> tuple[Pipeline, History]:
    """Fit copies of the parts. Under `torchrun`, every rank ends with the same ones."""
    data = winsorised(data, support)
    featurizer, fitted = _fit_on_sample(parts, support, data, folds, options)
    features, fitted = _out_of_fold(featurizer, fitted, data, folds, options)
    anchors = (
        point_predictions(features.anchors[:, 0], fitted.target.size).double().numpy(force=True)
    )
    if features.recentre is not None:
        anchors = anchors + features.recentre.numpy(force=True)
    shift = data.offset if features.shift is None else features.shift.numpy(force=True)
    views = None
    if data.group_names:
        groups, views = fit_groups(fitted.target, data, folds, anchors, shift)
        fitted = replace(fitted, structure=replace(fitted.structure, groups=groups))
        shift = shift + views.within
    own = Sample(data.low, data.high, shift, anchors, data.weight).typical()
    sample = ranks.on_all_shards(own, Sample.concatenate)

    def attempt(target: Target) -> tuple[Trained, Rows]:
        described = _with_target(fitted, target, sample)
        own = copy.deepcopy(featurizer) if featurizer.differentiable else featurizer
        modules = [each.to(options.like) for each in (own, *parts.build(fitted.sizes))]
        pipeline = Pipeline(*modules, described, options.like)  # type: ignore[arg-type,call-arg]
        rows = _rows(pipeline, features, data, folds, views, validation, options)
        return train_flow(pipeline, rows, options), rows

    def plain(target: Target) -> Trained:
        return calibrated(*attempt(with_residuals(target, sample)), options)

    if isinstance(support, Counts):
        trained = adjusted_poisson(attempt(as_poisson(fitted.target, sample))[0])
        # A Poisson shifts far more cheaply, so cells must be clearly better.
        margin = 4 + 0.003 * len(trained.held_out.low) * ranks.count()
        margin = ranks.on_all_shards(margin, max)
        if misfit(trained.evidence()) > margin:
            usual = replace(support, usual_shift=float(np.median(sample.shift)))
            cells = plain(replace(fitted.target, support=usual))
            trained = (
                cells if cells.log_likelihood() > trained.log_likelihood() + margin else trained
            )
    else:
        trained = plain(fitted.target)
    # Scores were exact during training, whatever y's own dtype.
    return trained.with_target(single=data.single).pipeline, trained.history


def _fit_on_sample(
    parts: Parts, support: Support, data: Observations, folds: Folds, options: Options
) -> tuple[Featurizer, Fitted]:
    """The first rank learns from an equal sample of every rank's rows."""
    rows = np.flatnonzero(data.weight > 0)
    if len(rows) > (limit := options.recipe.tree_rows // ranks.count()):
        rows = np.sort(np.random.default_rng(options.seed).choice(rows, limit, replace=False))

    def learn(shards: list[tuple[Observations, Folds]]) -> tuple[Featurizer, Fitted]:
        samples, splits = map(list, zip(*shards, strict=True))
        with ranks.alone():
            sample = Observations.concatenate(samples)
            return fit_featurizer(parts, support, sample, Folds.concatenate(splits), options)

    return ranks.on_all_shards((data[rows], folds[rows]), learn)


def _out_of_fold(
    featurizer: Featurizer, fitted: Fitted, data: Observations, folds: Folds, options: Options
) -> tuple[Features, Fitted]:
    """Every row's features from its own fold, and `fitted` with a memory of those folds."""
    whole: Features | None = None
    keys = []
    structure = fitted.structure

    def featurize(rows: slice, table: Table) -> Table:
        nonlocal whole
        shown = structure.hide(table)
        with torch.no_grad():
            features = featurizer(shown, folds.tested[rows])
        features = replace(structure.with_monotone(features, table), variance=None)
        features = features.cast(options.like)
        # Filled in place, since joining the chunks would hold every row twice.
        if whole is None:
            whole = features.map(lambda each: each.new_empty(len(data), *each.shape[1:]))
        whole[rows] = features
        keys.append(keys_of(shown))
        return shown

    digest = fingerprint(featurize(*each) for each in encode_in_chunks(fitted.schema, data.frame))
    memory = ranks.on_all_shards((digest, np.concatenate(keys), folds.tested), Memory.of)
    assert whole is not None
    features = _with_known_terms(whole, fitted, data)
    return features, replace(fitted, memory=memory)


def _with_known_terms(features: Features, fitted: Fitted, data: Observations) -> Features:
    features = fitted.structure.covariates.apply(
        features, data.context if data.context.size else None
    )
    if not data.offset_names:
        return features
    return features.adding(shift=torch.tensor(data.offset, device=features.columns.device))


def _with_target(fitted: Fitted, target: Target, sample: Sample) -> Fitted:
    structure = replace(fitted.structure, link_unit=link_units(target, sample))
    if groups := structure.groups:
        relative_sd = groups.sd * structure.link_unit / target.latent_sd
        structure = replace(structure, groups=replace(groups, relative_sd=relative_sd))
    novelty = fitted.novelty
    if novelty:  # drifts were measured in the anchors' units
        anchors = torch.from_numpy(sample.anchors)
        slopes = ((target.locate(anchors + 0.1) - target.locate(anchors - 0.1)) / 0.2).numpy()
        gain = np.median(slopes, 0) ** 2
        drifts = [replace(each, variance=each.variance * gain) for each in novelty.drifts]
        novelty = replace(novelty, drifts=drifts)
    return replace(fitted, target=target, structure=structure, novelty=novelty)


def _rows(
    pipeline: Pipeline,
    features: Features,
    data: Observations,
    folds: Folds,
    views: Views | None,
    validation: Observations | None,
    options: Options,
) -> Rows:
    fitted = pipeline.fitted
    members = fitted.sizes.members
    groups = fitted.structure.groups
    rows: np.ndarray | slice = slice(None)
    if groups and views:
        rows = views.rows
        features = groups.apply(features[rows], views.effects, views.unknown)
    own = np.arange(folds.splits)[-members:]  # a lone member stops on the last fold, the latest
    learns = folds.trains[:, own] | (validation is not None and members == 1)
    weight = torch.from_numpy(data.weight[rows]).to(options.like)
    learning, testing = (
        weight * torch.from_numpy(mask[rows].T).to(weight.device)
        for mask in (learns, folds.tested[:, None] == own)
    )
    training = Batch.of(fitted.target, features, data.low[rows], data.high[rows], learning)
    held_out = None
    if validation is not None:
        bare = replace(pipeline, fitted=replace(fitted, novelty=None))
        with torch.no_grad():
            features = _with_known_terms(bare.featurize(validation.frame, None), fitted, validation)
        features = groups.for_all(features, 1) if groups else features
        weight = torch.from_numpy(validation.weight).to(options.like).expand(members, -1)
        held_out = Batch.of(fitted.target, features, validation.low, validation.high, weight)
    return Rows(training, replace(training, weight=testing), len(data), held_out)
