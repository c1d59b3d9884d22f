"""The TreeFlow model."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self, get_args

import pandas as pd
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from .. import ranks
from ..data.folds import make_folds
from ..data.frames import Frame, read_frame
from ..data.matching import check_aligned
from ..data.observations import Observations, check_enough
from ..data.options import flag, whole_number
from ..distributions.supports import Support
from ..distributions.univariate import TreeFlowDistribution
from ..features import Features, Featurizer
from ..features.context import ContextNet, ShallowContextNet
from ..featurizers.frozen_trees import CatBoostFeaturizer
from ..flows.contract import Flow
from ..flows.exact import ExactFlow
from ..flows.zuko_adapter import PaperFlow
from ..nn.training import History
from ..numerics.seeding import seeded
from . import arguments, migrations, storage
from .fitted import Fitted
from .fitting import steps
from .fitting.recipe import Loss, Options, Recipe
from .parts import Factory, Parts
from .pipeline import Pipeline, join
from .structure.groups import GroupEffects

MODULES = ("featurizer", "context_net", "flow")


class TreeFlow(nn.Module):
    """Probabilistic regression on tables. Fit it, then call it on rows to get a distribution.

    The idea is from Wielopolski and Zięba (2023), https://arxiv.org/abs/2206.04140.

    Args:
        featurizer: Turns rows into features; by default a `CatBoostFeaturizer`. A copy is fitted.
        context_net: A factory, called as `context_net(sizes)`.
        flow: A factory, called as `flow(targets, context_size)`, such as `zuko.flows.CNF`. Flows
            that take no `members` argument get a single member.
        support: Where the target can lie: `real`, `positive`, `nonnegative`, `interval(a, b)`,
            `nonnegative_integer` or `integer_interval(a, b)` of `torch.distributions.constraints`.
        seed: Fixes the folds, the trees and the networks.
        max_steps: The most training steps. By default this grows with the number of rows.
        recipe: Settings of the fit's steps, for experiments.

    Attributes:
        history: After `fit`, the lists `step`, `train` and `validation`, with the losses.

    Examples:
        >>> x = torch.linspace(0, 1, 300)[:, None]
        >>> model = TreeFlow().fit(x, 10 * x[:, 0] + torch.randn(300))
        >>> model(x[:3]).rsample((1000,)).shape
        torch.Size([1000, 3])
    """

    featurizer: Featurizer
    context_net: nn.Module
    flow: Flow
    _like: Tensor

    def __init__(
        self,
        featurizer: Featurizer | None = None,
        context_net: Factory | None = None,
        flow: Factory | None = None,
        support: constraints.Constraint = constraints.real,
        seed: int = 0,
        max_steps: int | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self._parts = Parts(
            featurizer or CatBoostFeaturizer(), context_net or ContextNet, flow or ExactFlow
        )
        self._support = Support.of(support)
        self.seed = whole_number("seed", seed, minimum=0)
        self.max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
        self.recipe = recipe or Recipe()
        self.history: History = {}
        self._fitted: Fitted | None = None
        self.register_buffer("_like", torch.zeros(0))  # remembers the dtype and device

    @classmethod
    def paper(
        cls,
        *,
        trees: int = 200,
        depth: int = 4,
        context: int = 128,
        hidden: Sequence[int] = (16, 16),
        blocks: int = 2,
        **options: Any,
    ) -> Self:
        """The architecture of Wielopolski and Zięba's paper, sized as for its mixed-type tables.

        It has leaves only, one tanh layer of width `context`, and `blocks` neural CNFs with
        `hidden` layers on zuko's solver. Other options go to the constructor.
        """
        return cls(
            CatBoostFeaturizer(trees=trees, depth=depth, anchors=False),
            partial(ShallowContextNet, out_features=context),
            partial(PaperFlow, hidden=hidden, blocks=blocks),
            **options,
        )

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        cv: Any = None,
        validation: tuple[Any, Any] | Mapping[str, Any] | None = None,
        categorical: Sequence[str | int] | None = None,
        context: Any = None,
        offset: Any = None,
        exposure: Any = None,
        monotone: Mapping[str | int, int] | None = None,
        y_upper: Any = None,
        loss: Loss = "log_prob",
        device: torch.device | str | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit afresh, and return the model in eval mode with its weights frozen.

        If fitting fails, the model stays as it was.

        Args:
            X: A pandas, polars or Arrow table, an array or a tensor.
            y: One target per row, or one column for each of several targets.
            sample_weight: Non-negative weights of the rows.
            groups: A label per row. No fold divides a group, and each group's effect is estimated.
            cv: A number of folds, or a scikit-learn splitter such as `TimeSeriesSplit`.
            validation: Rows on which to stop the flow's training, in place of the folds: `(X, y)`,
                or a mapping of `X`, `y` and any of `sample_weight`, `context`, `offset`,
                `exposure` and `y_upper`.
            categorical: Names or positions of columns whose numbers are category codes.
            context: Covariates that bypass the trees. Each gets a linear effect, which `effects`
                reports, and can be latent later.
            offset: A known shift of each row on the link scale. Predictions then need one too.
            exposure: For a log link, the same as `offset=log(exposure)`.
            monotone: For columns by name or position, 1 if every quantile must rise along the
                column and -1 if it must fall.
            y_upper: For censored rows: the truth lies in `[y, y_upper]`. Either may be infinite.
            loss: `"log_prob"` for maximum likelihood, or `"crps"`.
            device: Where to train and keep the networks. The trees stay on the CPU.
            progress: Whether to show a bar. By default, on a terminal or in a notebook.
        """
        if loss not in get_args(Loss):
            raise ValueError(f"loss must be one of {get_args(Loss)}; got {loss!r}.")
        if not isinstance(monotone, Mapping | None):
            raise TypeError(f"monotone must map columns to 1 or -1; got {monotone!r}.")
        data = Observations.read(X, y, sample_weight, context, y_upper, offset, exposure, groups)
        held_out = arguments.read_validation(validation, data)
        support = self._support.in_precision(data.single)
        for rows in filter(None, (data, held_out)):
            arguments.check_rows(rows, support, loss)
        check_enough(data.weight)
        folds = make_folds(X, data.frame, data.low, groups, cv, self.seed)
        like = self._like.to(ranks.join(device or self._like.device))
        options = Options(
            self.recipe,
            self.seed,
            like,
            self.max_steps,
            loss,
            categorical,
            monotone or {},
            progress,
        )
        with seeded(self.seed, like.device):
            pipeline, self.history = steps.fit(self._parts, support, data, folds, held_out, options)
        self._fitted = pipeline.fitted
        self._like = like
        for name in MODULES:
            setattr(self, name, getattr(pipeline, name))
        return self.eval()

    def forward(
        self,
        X: Any,
        context: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        cross_fitted: bool | None = None,
    ) -> TreeFlowDistribution:
        """The distribution of the target, with one batch entry per row.

        Args:
            X: Rows in any container that `fit` takes, a single row, or the result of `featurize`.
            context: `(..., covariates)` values for the covariates declared by `fit(context=...)`.
                They broadcast against the rows, and gradients reach them.
            offset: A known shift of each row on the link scale.
            exposure: For a log link, the same as `offset=log(exposure)`.
            groups: After `fit(groups=...)`, each row's label. A fitted group gets its estimated
                effect. Any other label is a new group, as every row is if there are no labels.
            cross_fitted: As in `featurize`.
        """
        known = {"offset": offset, "exposure": exposure}
        return self._predict(Pipeline.predict, X, context, known, groups, cross_fitted)

    def within_groups(
        self,
        X: Any,
        context: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        cross_fitted: bool | None = None,
    ) -> TreeFlowDistribution:
        """The distribution in a group whose effect is zero, after `fit(groups=...)`.

        A Pyro program adds its own effects to it with `shift`. Arguments are as in `forward`.
        """
        self._groups("within_groups")
        known = {"offset": offset, "exposure": exposure}
        return self._predict(Pipeline.predict, X, context, known, None, cross_fitted, unknown=0)

    def members(
        self,
        X: Any,
        context: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        cross_fitted: bool | None = None,
    ) -> TreeFlowDistribution:
        """The ensemble's members, each on its own fold's anchor, as a leading batch dimension."""
        known = {"offset": offset, "exposure": exposure}
        return self._predict(Pipeline.members, X, context, known, groups, cross_fitted)

    def featurize(self, X: Any, *, cross_fitted: bool | None = None) -> Features:
        """Run the trees once. The result can be indexed by rows and used in place of `X`.

        Args:
            cross_fitted: By default, a row that matches a fitted one is served by the fold that
                never saw it. `False` declares all rows new. `True` insists that `X` is the fitted
                table, in its own order.
        """
        return self._pipeline.featurize(self._read(X), _choice(cross_fitted))

    @property
    def columns(self) -> pd.DataFrame:
        """How each column was read, and why any is unused."""
        return self._state.schema.describe()

    @property
    def effects(self) -> pd.DataFrame:
        """The `estimate` and `std_error` of each `context=` column's linear effect.

        They are for one unit of the column, on the link scale, with X held as it is.
        """
        target = self._state.target
        return self._state.structure.covariates.table(target.names or list(range(target.size)))

    @property
    def group_sd(self) -> float | Tensor:
        """The standard deviation of the groups' effects on the link scale, for each target."""
        sd = self._groups("group_sd").sd
        return sd.item() if len(sd) == 1 else torch.tensor(sd)

    @property
    def _state(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError("This TreeFlow is not fitted yet. Call fit(X, y) first.")
        return self._fitted

    @property
    def _pipeline(self) -> Pipeline:
        fitted = self._state
        return Pipeline(self.featurizer, self.context_net, self.flow, fitted, self._like)

    def _groups(self, use: str) -> GroupEffects:
        if (groups := self._state.structure.groups) is None:
            raise ValueError(f"{use} needs group effects. Fit with fit(X, y, groups=labels).")
        return groups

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

    def _predict(
        self,
        predict: Callable[[Pipeline, Features], Any],
        X: Any,
        context: Any,
        known: dict[str, Any],
        labels: Any,
        cross_fitted: bool | None,
        unknown: float = 1,
    ) -> TreeFlowDistribution:
        pipeline = self._pipeline
        structure = pipeline.fitted.structure
        check_aligned(X, context=context, groups=labels, **known)
        offset = arguments.read_offset(known, structure.offsets, pipeline.fitted.target)
        if isinstance(X, Features):
            chunks = iter([X.cast(self._like)])
        elif len((frame := self._read(X)).shape) == 1 and context is None and labels is None:
            chunks = pipeline.feature_chunks(frame, _choice(cross_fitted))
        else:
            chunks = iter([pipeline.featurize(frame, _choice(cross_fitted))])

        def distribution(features: Features) -> Any:
            rows = features.shape
            features = structure.covariates.apply(features, context)
            if labels is not None:
                groups = self._groups("groups=")
                members = pipeline.fitted.sizes.members
                features = groups.for_groups(features, groups.find(labels, rows), members)
            elif structure.groups:
                features = structure.groups.for_all(features, unknown)
            return predict(pipeline, features)

        d: Any = join(list(map(distribution, chunks)))
        return d if offset is None else d.shift(arguments.per_row(offset, d))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically and without pickle."""
        if self._pipeline.has_priors():
            raise ValueError(
                "A PyroSample prior has no weights to save. Assign a parameter in its place, such "
                "as the posterior's median."
            )
        content = {
            "fitted": self.get_extra_state(),
            "parts": self._parts.describe(),
            "settings": {"seed": self.seed, "max_steps": self.max_steps},
            "recipe": asdict(self.recipe),
            "precision": self._like,
        }
        storage.write(path, content | {name: getattr(self, name).state_dict() for name in MODULES})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        featurizer: Featurizer | None = None,
        context_net: Factory | None = None,
        flow: Factory | None = None,
    ) -> Self:
        """Read a saved model onto the CPU. Custom parts must be passed again."""
        saved = migrations.upgrade(*storage.read(path))
        given = {"featurizer": featurizer, "context_net": context_net, "flow": flow}
        parts = Parts.restore(saved["parts"], given)
        model = cls(**vars(parts), **saved["settings"], recipe=Recipe(**saved["recipe"]))
        state = {f"{name}.{key}": each for name in MODULES for key, each in saved[name].items()}
        model.load_state_dict(
            {"_like": saved["precision"], "_extra_state": saved["fitted"]} | state
        )
        if featurizer is None:
            model._parts = replace(model._parts, featurizer=model.featurizer.unfitted())
        return model

    def get_extra_state(self) -> dict[str, Any]:
        return self._state.to_record() | {"history": self.history}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # This runs before the children are loaded, so an unfitted model can build them here.
        self._fitted = Fitted.from_record(state)
        self._support = Support.of(self._fitted.target.support.declared())
        self.history = state["history"]
        self.featurizer = copy.deepcopy(self._parts.featurizer)
        self.context_net, self.flow = self._parts.build(self._fitted.sizes)
        self.to(self._like)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Become the fitted model that gave `state_dict`, in its dtype, on this model's device."""
        device = self._like.device
        with seeded(self.seed, torch.device("cpu")):
            result = super().load_state_dict(copy.deepcopy(state_dict), strict, assign=True)
        self.to(device).eval().requires_grad_(False)
        return result

    def __getstate__(self) -> dict[str, Any]:
        # Pyro leaves a weak reference, which cannot be pickled, on each parameter that it has seen.
        # A deep copy drops it, and leaves the live parameters as Pyro needs them.
        if any(hasattr(weight, "unconstrained") for weight in self.parameters()):
            return vars(self) | {"_modules": copy.deepcopy(self._modules)}
        return super().__getstate__()


def _choice(cross_fitted: Any) -> bool | None:
    return None if cross_fitted is None else flag("cross_fitted", cross_fitted)
