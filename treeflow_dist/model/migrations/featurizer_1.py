"""A featurizer of format 1, in format 2."""

from typing import Any

import torch

Record = dict[str, Any]


def upgrade(part: Record | None, state: Record) -> tuple[Record | None, Record]:
    """The featurizer's name and options (None for a custom one), and its `state_dict`."""
    state = dict(state)
    # A custom featurizer may be a CatBoostFeaturizer, or hold one under any name.
    for key in [key for key in state if key.endswith("anchors._extra_state")]:
        prefix = key.removesuffix("anchors._extra_state")
        own = state.get(f"{prefix}_extra_state")
        if not (isinstance(own, dict) and "wraps" in own):
            continue
        names = [name for name in state if name.startswith(f"{prefix}anchors.")]
        anchors = {name.removeprefix(f"{prefix}anchors."): state.pop(name) for name in names}
        encoding = ("scaler", "effects", "serving", "shown", "gates")
        state[f"{prefix}_extra_state"] = {
            "encoding": {name: own[name] for name in encoding},
            "forest": own["forest"],
            "wraps": own["wraps"],
            "blend": _blend(anchors),
        }
    return part, state


def _blend(anchors: Record) -> Record:
    old = anchors.pop("_extra_state")
    shares = old["shares"]  # of each further expert; the boosted trees had the rest
    targets = shares.shape[1]
    experts = []
    width = targets * (1 + len(shares))
    if old["boosters"]:
        experts.append({"kind": "boosted_trees", "targets": targets, "boosters": old["boosters"]})
    if old["smoother"]:
        weights = {name.removeprefix("smoother."): each for name, each in anchors.items()}
        sizes = old["smoother"]
        experts.append({"kind": "smoother", "sizes": sizes, "hidden": [64] * 3, "weights": weights})
    if old["neighbours"]:
        experts.append({"kind": "neighbours", "forest": old["neighbours"]})
        width += 2 * targets + 1
    every = torch.cat([1 - shares.sum(0, keepdim=True), shares])[: len(experts)]
    return {
        "link": {
            "jumps": [None] * targets,
            "scale": shares.new_ones(targets),
            "limits": shares.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, targets),
        },
        "experts": experts,
        "weights": every.repeat(len(old["boosters"]), 1, 1),
        "gap_scales": old["scales"][:-1],
        "error_scale": old["scales"][-1],
        "width": width,
        "max_hint": 1e30,
    }
