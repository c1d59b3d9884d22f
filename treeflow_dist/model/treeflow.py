"""The TreeFlow model."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self, get_args

import torch
from torch.distributions import constraints

from .. import ranks
from ..data.folds import make_folds
from ..data.observations import Observations
from ..data.schema import Schema
from ..data.target import Support, Target
from ..features.context import ContextNet, ShallowContextNet
from ..features.contract import Featurizer, Sizes
from ..featurizers.frozen_trees import CatBoostFeaturizer
from ..flows.exact import ExactFlow
from ..flows.zuko_adapter import PaperFlow
from ..nn.training import History
from ..numerics.seeding import seeded
from . import migrations, storage
from .fitting import Loss, check_enough, fit_featurizer, fit_flow
from .network import Fitted, Network
from .parts import Factory, Parts


class TreeFlow(Network):
    """Probabilistic regression on tables. Fit it, then call it on rows to get a distribution.

    Args:
        featurizer: Turns rows into features; by default a `CatBoostFeaturizer`. A copy is fitted.
        context_net: A factory, called as `context_net(sizes)`.
        flow: A factory, called as `flow(targets, context_size)`, such as `zuko.flows.CNF`. Flows
            that take no `members` argument get a single member.
        support: Where the target can lie: `real`, `positive`, `nonnegative`, `interval(a, b)`,
            `nonnegative_integer` or `integer_interval(a, b)` of `torch.distributions.constraints`.
        seed: Fixes the folds, the trees and the networks.
        max_steps: The most training steps. By default this grows with the number of rows.

    Attributes:
        history: After `fit`, the lists `step`, `train` and `validation`, with the losses.

    Examples:
        >>> x = torch.linspace(0, 1, 300)[:, None]
        >>> model = TreeFlow().fit(x, 10 * x[:, 0] + torch.randn(300))
        >>> model(x[:3]).rsample((1000,)).shape
        torch.Size([1000, 3])
    """

    def __init__(
        self,
        featurizer: Featurizer | None = None,
        context_net: Factory | None = None,
        flow: Factory | None = None,
        support: constraints.Constraint = constraints.real,
        seed: int = 0,
        max_steps: int | None = None,
    ) -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1; got {max_steps}.")
        self._parts = Parts(
            featurizer or CatBoostFeaturizer(), context_net or ContextNet, flow or ExactFlow
        )
        self._support = Support.of(support)
        self.seed, self.max_steps = int(seed), max_steps
        self.history: History = {}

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
            groups: A label per row, if predictions are for new groups. No fold divides a group.
            cv: A number of folds, or a scikit-learn splitter such as `TimeSeriesSplit`.
            validation: Rows on which to stop the flow's training, in place of the folds: `(X, y)`,
                or a mapping of `X`, `y` and any of `sample_weight`, `context` and `y_upper`.
            categorical: Names or positions of columns whose numbers are category codes.
            context: Covariates that bypass the trees, so that they can be latent later.
            y_upper: For censored rows: the truth lies in `[y, y_upper]`. Either may be infinite.
            loss: `"log_prob"` for maximum likelihood, or `"crps"`.
            device: Where to train and keep the networks. The trees stay on the CPU.
            progress: Whether to show a bar. By default, on a terminal or in a notebook.
        """
        if loss not in get_args(Loss):
            raise ValueError(f"loss must be one of {get_args(Loss)}; got {loss!r}.")
        data = Observations.read(self._support, X, y, sample_weight, context, y_upper)
        held_out = None
        if isinstance(validation, Mapping):
            held_out = Observations.read(self._support, **validation)
        elif isinstance(validation, Sequence) and len(validation) == 2:
            held_out = Observations.read(self._support, *validation)
        elif validation is not None:
            raise TypeError(
                f"validation must be (X, y) or a mapping; got {type(validation).__name__}."
            )
        if held_out is not None and not len(held_out):
            raise ValueError("validation has no rows.")
        check_enough(data.weight)
        folds = make_folds(X, data.frame, data.low, groups, cv, self.seed)
        members = folds.splits if self._parts.has_members else 1

        draft = Network().to(ranks.join(device or self._like.device), self._like.dtype)
        with seeded(self.seed, draft._like.device):
            fitted = fit_featurizer(
                self._parts.featurizer,
                self._support,
                data,
                folds,
                categorical,
                members,
                self.seed,
                draft._like.device,
                progress,
            )
            self._assemble(draft, *fitted)
            self.history = fit_flow(draft, data, folds, held_out, loss, self.max_steps, progress)
        self._like, self._fitted = draft._like, draft._fitted
        for name, part in draft.named_children():
            setattr(self, name, part)
        return self.eval()

    def _assemble(self, network: Network, featurizer: Featurizer, fitted: Fitted) -> None:
        network._fitted, network.featurizer = fitted, featurizer
        network.context_net, network.flow = self._parts.build(fitted.sizes)
        network.to(network._like)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically and without pickle."""
        if any(getattr(module, "_pyro_samples", None) for module in self.modules()):
            raise ValueError(
                "A PyroSample prior has no weights to save. Assign a parameter in its place, such "
                "as the posterior's median."
            )
        settings = {"seed": self.seed, "max_steps": self.max_steps}
        storage.write(
            path,
            {"parts": self._parts.describe(), "settings": settings, "state": self.state_dict()},
        )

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
        model = cls(**vars(Parts.restore(saved["parts"], given)), **saved["settings"])
        model.load_state_dict(saved["state"])
        if featurizer is None:
            model._parts = replace(model._parts, featurizer=model.featurizer.unfitted())
        return model

    def get_extra_state(self) -> dict[str, Any]:
        return asdict(self._state) | {
            "history": self.history,
            "schema": self._state.schema.to_record(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # This runs before the children are loaded, so an unfitted model can build them here.
        support = Support(**state["target"]["support"])
        fields: dict[str, Any] = state | {
            "schema": Schema.from_record(state["schema"]),
            "target": Target(**state["target"] | {"support": support}),
            "sizes": Sizes(**state["sizes"]),
        }
        self.history, self._support = fields.pop("history"), support
        self._assemble(self, copy.deepcopy(self._parts.featurizer), Fitted(**fields))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Become the fitted model that gave `state_dict`, in its dtype, on this model's device."""
        device, state_dict = self._like.device, copy.deepcopy(state_dict)
        with seeded(self.seed, torch.device("cpu")):
            result = super().load_state_dict(state_dict, strict, assign=True)
        self.to(device).eval().requires_grad_(False)
        return result

    def __getstate__(self) -> dict[str, Any]:
        # Pyro leaves a weak reference, which cannot be pickled, on each parameter that it has seen.
        # A deep copy drops it, and leaves the live parameters as Pyro needs them.
        if any(hasattr(weight, "unconstrained") for weight in self.parameters()):
            return vars(self) | {"_modules": copy.deepcopy(self._modules)}
        return super().__getstate__()
