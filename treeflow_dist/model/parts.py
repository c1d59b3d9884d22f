"""A TreeFlow's three swappable parts: building them, and naming the built-in ones in a file."""

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import zuko
from torch import nn

from ..data.options import plain
from ..features.context import ContextNet, ShallowContextNet
from ..features.contract import Featurizer, Sizes
from ..featurizers.frozen_trees import CatBoostFeaturizer
from ..featurizers.soft_trees import NeuroTreeFeaturizer
from ..flows.contract import Flow
from ..flows.exact import ExactFlow
from ..flows.zuko_adapter import PaperFlow, ZukoFlow

Factory = Callable[..., nn.Module]

BUILT_IN: dict[str, Factory] = {
    part.__name__: part
    for part in (
        CatBoostFeaturizer,
        NeuroTreeFeaturizer,
        ContextNet,
        ShallowContextNet,
        ExactFlow,
        PaperFlow,
        zuko.flows.CNF,
        zuko.flows.NSF,
        zuko.flows.MAF,
    )
}


class Abilities(NamedTuple):
    """Whether a flow can hold an ensemble, and give ties their masses among several targets."""

    members: bool
    ties: bool


@dataclass(frozen=True)
class Parts:
    """The parts as the user gave them. They are copied or called, and never changed."""

    featurizer: Featurizer
    context_net: Factory
    flow: Factory

    def __post_init__(self) -> None:
        if not isinstance(self.featurizer, Featurizer):
            raise TypeError(
                f"featurizer must be an instance of Featurizer; got {self.featurizer!r}."
            )
        for name in ("context_net", "flow"):
            if isinstance(part := getattr(self, name), nn.Module) or not callable(part):
                raise TypeError(
                    f"{name} must be a class or function that fit calls with its sizes, such as "
                    f"functools.partial(zuko.flows.NSF, bins=16); got a {type(part).__name__}."
                )

    def flow_abilities(self, targets: int) -> Abilities:
        """Found by building a small flow, since a factory's signature may be just `**options`."""
        parameters = inspect.signature(self.flow).parameters
        is_named = "members" in parameters
        with torch.random.fork_rng([]):
            sample = self.flow(targets, 4, **({"members": 1} if is_named else {}))
        is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        members = is_named or (is_open and isinstance(sample, Flow))
        return Abilities(members, ties=isinstance(sample, ExactFlow))

    def build(self, sizes: Sizes) -> tuple[nn.Module, Flow]:
        context_net = self.context_net(sizes)
        is_named = "members" in inspect.signature(self.flow).parameters
        options = {"members": sizes.members} if is_named or sizes.members > 1 else {}
        flow = self.flow(sizes.targets, context_net.out_features, **options)
        return context_net, flow if isinstance(flow, Flow) else ZukoFlow(flow, sizes.targets)

    def describe(self) -> dict[str, Any]:
        """Each part's name and options, or None for one that `load` must be given again."""
        kind = type(self.featurizer)
        featurizer = partial(kind, **self.featurizer.options())
        return {
            "featurizer": _describe(featurizer),
            "context_net": _describe(self.context_net),
            "flow": _describe(self.flow),
        }

    @classmethod
    def restore(cls, described: dict[str, Any], given: dict[str, Any]) -> "Parts":
        parts = {}
        for role, description in described.items():
            if given[role] is not None:
                parts[role] = copy.deepcopy(given[role])
            elif description is None:
                raise ValueError(
                    f"This model has a custom {role}. Pass it again: load(path, {role}=...)."
                )
            else:
                factory = partial(BUILT_IN[description["name"]], **description["options"])
                parts[role] = factory() if role == "featurizer" else factory
        return cls(**parts)


def _describe(factory: Any) -> dict[str, Any] | None:
    factory = partial(factory)
    name = getattr(factory.func, "__name__", "")
    if BUILT_IN.get(name) is not factory.func or factory.args:
        return None
    try:
        return {"name": name, "options": json.loads(json.dumps(plain(factory.keywords)))}
    except TypeError:
        return None
