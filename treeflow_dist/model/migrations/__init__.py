"""Turn the content of an older file into that of the present format."""

from typing import Any

from . import featurizer_1, schema_1, target_1


def upgrade(version: int, saved: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(saved) if version == 1 else saved


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    state = saved["state"]

    def module(name: str) -> dict[str, Any]:
        prefix = f"{name}."
        return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}

    part, featurizer = featurizer_1.upgrade(saved["parts"]["featurizer"], module("featurizer"))
    fitted = state["_extra_state"]
    return {
        "fitted": target_1.upgrade(fitted, schema_1.upgrade(fitted["schema"])),
        "parts": saved["parts"] | {"featurizer": part},
        "settings": saved["settings"],
        "recipe": {},
        "precision": state["_like"],
        "featurizer": featurizer,
        "context_net": module("context_net"),
        "flow": module("flow"),
    }
