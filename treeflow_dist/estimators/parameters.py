"""Read and change the options of a TreeFlow's parts, for names such as `featurizer__depth`."""

import copy
import inspect
from functools import partial
from numbers import Number
from typing import Any

from ..features.contract import Featurizer

ATTRIBUTES = {"anchors": "anchored"}  # options that a featurizer keeps under another name


def options_of(part: Any) -> dict[str, Any]:
    """The keywords of a featurizer or of a factory, with their present values."""
    if isinstance(part, Featurizer):
        names = inspect.signature(type(part)).parameters
        attributes = {name: ATTRIBUTES.get(name, name) for name in names}
        return {name: getattr(part, at) for name, at in attributes.items() if hasattr(part, at)}
    return dict(part.keywords) if isinstance(part, partial) else {}


def with_options(part: Any, changes: dict[str, Any]) -> Any:
    """A new part that differs in these options."""
    if not isinstance(part, Featurizer):
        return partial(part, **changes)
    kind = type(part).__name__
    options = options_of(part)
    if unknown := [name for name in changes if name not in options]:
        raise ValueError(f"{kind} has no parameter {unknown[0]!r}; it has {list(options)}.")
    draft = copy.deepcopy(part)
    for name, value in changes.items():
        setattr(draft, ATTRIBUTES.get(name, name), value)
    changed = draft.unfitted()  # this keeps a wrapped model, and runs the constructor's checks
    result = options_of(changed)
    for name, value in (options | changes).items():
        if isinstance(value, Number | str) and result[name] != value:
            raise ValueError(f"This {kind} cannot take {name}={value!r}. Pass a new one instead.")
    return changed
