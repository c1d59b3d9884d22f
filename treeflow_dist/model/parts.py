"""A TreeFlow's three swappable parts: building them, and naming the built-in ones in a file."""

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import zuko
from torch import nn

from ..features.context import ContextNet, ShallowContextNet
from ..features.contract import Featurizer, Sizes
from ..featurizers.frozen_trees import CatBoostFeaturizer
from ..featurizers.soft_trees import NeuroTreeFeaturizer
from ..flows.exact import ExactFlow, Flow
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

    @property
    def has_members(self) -> bool:
        return "members" in inspect.signature(self.flow).parameters

    def build(self, sizes: Sizes) -> tuple[nn.Module, Flow]:
        context_net = self.context_net(sizes)
        options = {"members": sizes.members} if self.has_members else {}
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
        return {"name": name, "options": json.loads(json.dumps(factory.keywords))}
    except TypeError:
        return None
