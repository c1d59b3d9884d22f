"""A table's schema of format 1, in format 2."""

from typing import Any


def upgrade(schema: dict[str, Any]) -> dict[str, Any]:
    return schema
