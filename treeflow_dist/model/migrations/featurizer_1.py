"""A featurizer of format 1, in format 2."""

from typing import Any


def upgrade(part: dict[str, Any] | None, state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The featurizer's name and options (None for a custom one), and its `state_dict`."""
    return part, state
