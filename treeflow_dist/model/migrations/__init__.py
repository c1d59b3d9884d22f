"""Turn the content of an older file into that of the present format."""

from typing import Any

from . import featurizer_1, schema_1


def upgrade(version: int, saved: dict[str, Any]) -> dict[str, Any]:
    if version > 1:
        return saved
    state = saved["state"]
    own = {key: state.pop(key) for key in list(state) if key.startswith("featurizer.")}
    own = {key.removeprefix("featurizer."): value for key, value in own.items()}
    saved["parts"]["featurizer"], own = featurizer_1.upgrade(saved["parts"]["featurizer"], own)
    state |= {f"featurizer.{key}": value for key, value in own.items()}
    state["_extra_state"]["schema"] = schema_1.upgrade(state["_extra_state"]["schema"])
    return saved
