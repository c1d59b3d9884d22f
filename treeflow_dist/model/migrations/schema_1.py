"""A table's schema of format 1, in format 2."""

from typing import Any


def upgrade(schema: dict[str, Any]) -> dict[str, Any]:
    """Time columns get no calendar features, since the fitted trees know none."""
    fields = [each | {"parts": []} for each in schema["fields"]]
    for each in fields:
        if each["kind"] == "unused":
            each["note"] = "every value is missing, or no value is in 3 rows"
    return {"fields": fields}
