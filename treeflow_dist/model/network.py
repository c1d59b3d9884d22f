"""The path from rows to a distribution: schema, featurizer, context net, flow."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.frames import Frame, read_frame
from ..data.parsing import read_numbers
from ..data.schema import Schema, Table
from ..data.target import Target
from ..distributions.joint import JointTreeFlowDistribution
from ..distributions.univariate import TreeFlowDistribution
from ..features.contract import Features, Featurizer, Sizes
from ..flows.exact import Flow
from ..numerics.progress import progress_bar
from ..numerics.tensors import broadcast, constant

TABLE_CELLS = 2**21  # cells of a table that are encoded at a time
NETWORK_ROWS = 2048  # rows whose activations fit in the cache


@dataclass(frozen=True)
class Fitted:
    """What a fit learns besides its modules' weights.

    Attributes:
        context_loc, context_scale: Standardise the covariates.
        folds: The fold that tests each fitted row, under the fingerprint of their table.
        shares: Each member's weight in a prediction.
        member_sharpness: Calibrates a lone member, as `target.sharpness` does their average.
    """

    schema: Schema
    target: Target
    sizes: Sizes
    context_loc: list[float]
    context_scale: list[float]
    folds: dict[str, Tensor] = field(default_factory=dict)
    shares: list[float] = field(default_factory=list)
    member_sharpness: float = 1.0


class Network(nn.Module):
    """The predicting half of a `TreeFlow`."""

    featurizer: Featurizer
    context_net: nn.Module
    flow: Flow
    _like: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._fitted: Fitted | None = None
        self.register_buffer("_like", torch.zeros(0))  # remembers the dtype and device

    @property
    def _state(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError("This TreeFlow is not fitted yet. Call fit(X, y) first.")
        return self._fitted

    def forward(self, X: Any, context: Any = None) -> TreeFlowDistribution:
        """The distribution of the target, with one batch entry per row.

        Args:
            X: Rows in any container that `fit` takes, a single row, or the result of `featurize`.
            context: `(..., covariates)` values for the covariates declared by `fit(context=...)`.
                They broadcast against the rows, and gradients reach them.
        """
        return self._predict(X, context, constant(self._state.shares, self._like))

    def members(self, X: Any, context: Any = None) -> TreeFlowDistribution:
        """The ensemble's members, each on its own fold's anchor, as a leading batch dimension."""
        return self._predict(X, context, self._like.new_ones(self._state.sizes.members).diag())

    def featurize(self, X: Any, *, cross_fitted: bool = False) -> Features:
        """Run the trees once. The result can be indexed by rows and used in place of `X`.

        Args:
            cross_fitted: Give the fitted rows the anchors that never saw them, as any further
                training or inference on those rows needs. `X` must be the fitted table.
        """
        frame, fold = self._read(X), None
        if cross_fitted:
            fold = self._state.folds.get(self._fingerprint(frame))
            if fold is None:
                raise ValueError(
                    "cross_fitted=True is for the table that the model was fitted on, with the "
                    "same rows in the same order. Featurize it whole, then index the result."
                )
        return self._featurize(frame, None if fold is None else fold.numpy(force=True))

    def _read(self, X: Any) -> Frame:
        if isinstance(X, Tensor) and torch.jit.is_tracing():
            raise RuntimeError(
                "Tracing would bake these rows' features in. Call model.featurize(X) outside the "
                "traced function, and index the result inside it."
            )
        frame = read_frame(X, self._state.schema.names)
        if frame.tensor is not None and not self.featurizer.differentiable:
            raise ValueError(
                "X requires a gradient, but none crosses frozen trees. Pass latent covariates "
                "through context=, or fit with featurizer=NeuroTreeFeaturizer()."
            )
        return frame

    def _tables(self, frame: Frame) -> Iterator[tuple[slice, Table]]:
        schema = self._state.schema
        step = TABLE_CELLS // max(len(schema.fields), 32)
        if len(frame) <= step:
            yield slice(None), schema.encode(frame)
            return
        for start in progress_bar(iterable=range(0, len(frame), step), delay=2, desc="Rows"):
            rows = slice(start, start + step)
            yield rows, schema.encode(frame[rows])

    def _fingerprint(self, frame: Frame) -> str:
        digest = hashlib.sha256()
        for _, table in self._tables(frame):
            cells = torch.cat([table.numbers.detach(), table.codes], 1).nan_to_num(np.pi) + 0.0
            digest.update(cells.contiguous().numpy().data)
        return digest.hexdigest()

    def _feature_chunks(self, frame: Frame, fold: np.ndarray | None = None) -> Iterator[Features]:
        for rows, table in self._tables(frame):
            yield self.featurizer(table, None if fold is None else fold[rows]).cast(self._like)

    def _featurize(self, frame: Frame, fold: np.ndarray | None = None) -> Features:
        features = Features.concatenate(list(self._feature_chunks(frame, fold)))
        return features.map(lambda t: t.unflatten(0, frame.shape))

    def _with_context(self, features: Features, context: Any) -> Features:
        """Append the standardised covariates to the columns."""
        state = self._state
        count = len(state.context_loc)
        if context is None and not count:
            return features
        if context is None or not count:
            raise ValueError(
                f"The model was fitted with {count} covariates in context=, and needs as many now."
            )
        if not isinstance(context, Tensor):
            context = torch.from_numpy(read_numbers("context", context))
        if count == 1 and context.shape[-1:] != (1,):
            context = context.unsqueeze(-1)
        if context.shape[-1:] != (count,):
            raise ValueError(f"context has shape {tuple(context.shape)}; it must end in {count}.")
        context = context.to(self._like.device, torch.float64)
        loc, scale = constant([state.context_loc, state.context_scale], context)
        standard = (context - loc) / scale
        shape, kept = broadcast(features.shape, context.shape[:-1]), len(features.shape)
        features = features.map(lambda t: t.expand(*shape, *t.shape[kept:]))
        columns = [features.columns, standard.to(self._like.dtype).expand(*shape, count)]
        return replace(features, columns=torch.cat(columns, -1))

    def _predict(self, X: Any, context: Any, shares: Tensor) -> TreeFlowDistribution:
        """Average the members by `shares`, whose further dimensions lead the batch shape."""
        chunks: Iterator[Features] | list[Features]
        if isinstance(X, Features):
            chunks = [X.cast(self._like)]
        elif len((frame := self._read(X)).shape) == 1 and context is None:
            chunks = self._feature_chunks(frame)
        else:
            chunks = [self._featurize(frame)]
        parts = [self._in_pieces(self._with_context(each, context), shares) for each in chunks]
        whole = type(parts[0]).concatenate(parts)
        return whole if shares.dim() == 1 else whole.sharpened(self._state.member_sharpness)

    def _in_pieces(self, features: Features, shares: Tensor) -> TreeFlowDistribution:
        """Join the pieces at once: kept for long, they would pin the freed memory between them."""
        weights = shares.view(*shares.shape, *[1] * len(features.shape))
        features = features[None] if shares.dim() > 1 else features
        length = features.shape[-1] if features.shape else 0
        step = NETWORK_ROWS * (1 if self._like.is_cpu else 32)
        if length <= step:
            return self._distribution(features, weights)
        pieces = [
            self._distribution(features[..., i : i + step], weights) for i in range(0, length, step)
        ]
        return type(pieces[0]).concatenate(pieces)

    def _distribution(self, features: Features, shares: Tensor | None) -> TreeFlowDistribution:
        """With no `shares`, the members stay apart as the first batch dimension."""
        if not features.shape:
            shares = None if shares is None else shares[:, None]
            return self._distribution(features[None], shares)[0]
        target, members = self._state.target, self._state.sizes.members
        anchors = features.anchors.movedim(-2, 0)
        if len(anchors) != members:
            anchors = anchors.mean(0, keepdim=True).expand(members, *anchors.shape[1:])
        context = self.context_net(features, anchors, self.featurizer.refine(features))
        law = self.flow(context, shares)
        anchors = anchors[..., : target.size] * float(target.centred)
        anchor = anchors if shares is None else (anchors * shares.unsqueeze(-1)).sum(0)
        kind = TreeFlowDistribution if target.size == 1 else JointTreeFlowDistribution
        return kind(law, target, anchor.double().movedim(-1, 0))
