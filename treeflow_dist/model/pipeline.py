"""The path from rows to a distribution: schema, featurizer, context net, flow."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from ..data.editing import take
from ..data.frames import Frame
from ..data.schema import Schema, Table
from ..distributions import widening
from ..distributions.base import RowDistribution
from ..distributions.joint import JointTreeFlowDistribution
from ..distributions.terms import Terms
from ..distributions.univariate import TreeFlowDistribution
from ..features import Features, Featurizer
from ..flows.contract import Flow, Law
from ..numerics.progress import progress_bar
from ..numerics.tensors import constant
from .fitted import Fitted
from .memory import NEW

TABLE_CELLS = 2**21  # cells of a table that are encoded at a time
NETWORK_ROWS = 2048  # rows whose activations fit in the cache


@dataclass(frozen=True)
class Pipeline:
    """A model's parts, whether it is fitted or still being fitted.

    Attributes:
        like: A tensor with the networks' dtype and device.
    """

    featurizer: Featurizer
    context_net: nn.Module
    flow: Flow
    fitted: Fitted
    like: Tensor

    def has_priors(self) -> bool:
        parts = (self.featurizer, self.context_net, self.flow)
        return any(getattr(each, "_pyro_samples", ()) for part in parts for each in part.modules())

    def feature_chunks(self, frame: Frame, cross_fitted: bool | None) -> Iterator[Features]:
        fitted = self.fitted
        whole = self._folds_of_table(frame, cross_fitted)
        # A row that is being inferred must not jump where it happens to meet a fitted one.
        recognise = cross_fitted is None and frame.tensor is None
        for rows, table in encode_in_chunks(self.fitted.schema, frame):
            shown = fitted.structure.hide(table)
            if whole is not None:
                fold = whole[rows]
            else:
                fold = fitted.memory.of_rows(shown) if recognise else np.full(len(table), NEW)
            imputed = fitted.novelty.stand_ins.imputed(shown) if fitted.novelty else shown
            features = self._features(imputed, fold)
            if fitted.novelty:
                features = fitted.novelty.apply(features, shown, self._centre_and_spread)
            yield fitted.structure.with_monotone(features, table).cast(self.like)

    def featurize(self, frame: Frame, cross_fitted: bool | None) -> Features:
        features = Features.concatenate(list(self.feature_chunks(frame, cross_fitted)))
        return features.map(lambda each: each.unflatten(0, frame.shape))

    def predict(self, features: Features) -> RowDistribution:
        """The members' average, or for a row that one of them was blind to, that member."""
        average = constant(self.fitted.shares, self.like)

        def piece(rows: Features) -> RowDistribution:
            if rows.held_out is None:
                return self.distribution(rows, average.view(-1, *[1] * len(rows.shape)))
            shares = torch.where(rows.held_out.any(-1, keepdim=True), rows.held_out, average)
            return self.distribution(rows, shares.movedim(-1, 0))

        if not features.shape:
            return piece(features[None])[0]
        pieces = self._pieces(features)
        if features.variance is None or len(pieces) == 1 or len(features.shape) > 1:
            return join([piece(rows) for rows in pieces])
        # Widening has a fixed cost for each piece, so the rows that need it go together.
        order = (features.variance > 0).any(-1).byte().argsort(stable=True)
        return join([piece(rows) for rows in self._pieces(features[order])])[order.argsort()]

    def members(self, features: Features) -> RowDistribution:
        """Each member alone, along a first batch dimension."""
        if not features.shape:
            return self.members(features[None])[:, 0]
        fitted = self.fitted
        calibration = fitted.member_calibration or fitted.target.calibration
        target = replace(fitted.target, calibration=calibration)
        alone = replace(self, fitted=replace(fitted, target=target))
        shares = self.like.new_ones(fitted.sizes.members).diag()
        shares = shares.view(*shares.shape, *[1] * len(features.shape))
        return join([alone.distribution(rows[None], shares) for rows in self._pieces(features)])

    def distribution(self, features: Features, shares: Tensor | None) -> RowDistribution:
        """With no `shares`, the members stay apart as the first batch dimension."""
        target = self.fitted.target
        law, anchor = self._law(features, shares)
        width = None if features.log_width is None else features.log_width.double().exp()
        if features.recentre is not None:
            anchor = anchor + features.recentre
        if features.variance is not None:
            law, anchor, width = widening.widen(law, target, anchor, width, features.variance)

        def as_rows(values: Tensor | None) -> Tensor | None:
            return None if values is None else values.double().expand_as(anchor).movedim(-1, 0)

        moves = {"delta": as_rows(features.shift), "tilt": as_rows(features.tilt)}
        terms = Terms(anchor.movedim(-1, 0), as_rows(width), **moves)
        kind = TreeFlowDistribution if target.size == 1 else JointTreeFlowDistribution
        return kind.build(law, target, terms)

    def _law(self, features: Features, shares: Tensor | None) -> tuple[Law, Tensor]:
        """The flow's law, and the `(*batch, targets)` latent values that it is centred on."""
        sizes = self.fitted.sizes
        anchors = features.anchors.movedim(-2, 0)
        if len(anchors) != sizes.members:
            anchors = anchors.mean(0, keepdim=True).expand(sizes.members, *anchors.shape[1:])
        learned = self.featurizer.refine(features)
        shown = anchors[..., : sizes.anchors].clamp(-self.fitted.max_anchor, self.fitted.max_anchor)
        law = self.flow(self.context_net(features, shown, learned), shares)
        points = point_predictions(anchors, sizes.targets)
        point = points if shares is None else (points * shares.unsqueeze(-1)).sum(0)
        return law, self.fitted.target.locate(point.double())

    def _pieces(self, features: Features) -> list[Features]:
        step = NETWORK_ROWS * (1 if self.like.is_cpu else 32)
        if features.shape[-1] <= step:
            return [features]
        return [features[..., i : i + step] for i in range(0, features.shape[-1], step)]

    def _folds_of_table(self, frame: Frame, cross_fitted: bool | None) -> np.ndarray | None:
        memory = self.fitted.memory
        if not cross_fitted and (cross_fitted is not None or memory.keys is not None):
            return None
        tables = (
            self.fitted.structure.hide(table)
            for _, table in encode_in_chunks(self.fitted.schema, frame)
        )
        folds = memory.of_table(len(frame), tables)
        if folds is None and cross_fitted:
            raise ValueError(
                "cross_fitted=True is for the table that the model was fitted on, with the same "
                "rows in the same order. Leave it out to have fitted rows recognised one by one."
            )
        return folds

    def _features(self, table: Table, fold: np.ndarray) -> Features:
        """Features from all folds for new rows, and from its own fold for each fitted row."""
        is_new = fold == NEW
        if is_new.all():
            return self.featurizer(table, None)
        if is_new.any():
            new = np.flatnonzero(is_new)
            old = np.flatnonzero(~is_new)
            parts = [self.featurizer(take(table, new), None)]
            parts.append(self.featurizer(take(table, old), fold[old]))
            features = Features.concatenate(parts)[np.argsort(np.concatenate([new, old]))]
        else:
            features = self.featurizer(table, fold)
        if self.fitted.memory.keys is None:
            return features
        held_out = fold[:, None] == np.arange(self.fitted.sizes.members)
        return replace(features, held_out=torch.from_numpy(held_out))

    def _centre_and_spread(self, table: Table) -> tuple[Tensor, Tensor]:
        """Latent moments of new rows at typical covariates, on the CPU."""
        structure = self.fitted.structure
        shares = constant(self.fitted.shares, self.like)[:, None]
        # A prior on the weights must not leave a sample site here. All threads share Pyro's
        # handlers, so a model without priors leaves them alone.
        unrecorded = pyro.poutine.block() if self.has_priors() else nullcontext()
        with torch.set_grad_enabled(table.numbers.requires_grad), unrecorded:
            features = self.featurizer(table, None).cast(self.like)
            typical = self.like.new_zeros(len(structure.covariates))
            features = features.with_columns(typical)
            features = structure.groups.for_all(features, 0) if structure.groups else features
            moments = []
            for rows in self._pieces(features):
                law, anchor = self._law(rows, shares)
                centre, spread = widening.moments(law, self.fitted.target)
                moments.append(torch.stack([anchor + centre, spread]))
        centres, spreads = torch.cat(moments, 1).cpu()
        return centres, spreads


def encode_in_chunks(schema: Schema, frame: Frame) -> Iterator[tuple[slice, Table]]:
    step = TABLE_CELLS // max(len(schema.fields), 32)
    if len(frame) <= step:
        yield slice(None), schema.encode(frame)
        return
    for start in progress_bar(iterable=range(0, len(frame), step), delay=2, desc="Rows"):
        rows = slice(start, start + step)
        yield rows, schema.encode(frame[rows])


def point_predictions(anchors: Tensor, targets: int) -> Tensor:
    """The first `targets` entries of each anchor, or zeros if the featurizer gives none."""
    if anchors.shape[-1] < targets:
        return anchors.new_zeros(*anchors.shape[:-1], targets)
    return anchors[..., :targets]


def join(parts: list[RowDistribution]) -> RowDistribution:
    return type(parts[0]).concatenate(parts)
