"""What a fit of format 1 knew about its target, covariates and rows, in format 2."""

from math import inf, isfinite
from typing import Any

import torch

from ...flows.calibration import Calibration


def upgrade(old: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """The record of a `Fitted`, given the already upgraded record of its columns."""
    target = old["target"]
    size = len(target["loc"])
    covariates = len(old["context_loc"])
    return {
        "columns": columns,
        "target": {
            "support": _support(target["support"]),
            "scalings": [_scaling(target, column) for column in range(size)],
            "names": None,
            "single": target["single"],
            "gain": [float(target["centred"])] * size,
            "offset": [0.0] * size,
            "spread": target["spread"],
            "calibration": Calibration.straight(target["sharpness"], size).to_record(),
        },
        "sizes": old["sizes"],
        "structure": {
            "covariates": {
                "names": None,
                "loc": _double(old["context_loc"]),
                "scale": _double(old["context_scale"]),
                "reach": _double([[-inf] * covariates, [inf] * covariates]),
                # The context net holds the whole effect, and no linear one was estimated.
                "estimate": torch.zeros(covariates, size, dtype=torch.float64),
                "std_error": torch.full((covariates, size), torch.nan, dtype=torch.float64),
            },
            "offsets": [],
            "monotone": [],
            "groups": None,
            "link_unit": [],
        },
        "novelty": None,
        # A fold of -1 stood for the last one, which served the rows that no split tested.
        "memory": {
            "tables": {digest: _folds(folds) for digest, folds in old["folds"].items()},
            "rows": [None, None],
        },
        "shares": old["shares"],
        "member_calibration": Calibration.straight(old["member_sharpness"], size).to_record(),
        "max_anchor": inf,
        "history": old["history"],
    }


def _support(old: dict[str, Any]) -> dict[str, Any]:
    bounds = {name: old[name] for name in ("low", "high", "open_low")}
    if old["integer"]:
        return bounds | {"kind": "Ratings" if isfinite(old["high"]) else "Counts", "atoms": []}
    kind = "Interval" if isfinite(old["high"]) else "Positive" if isfinite(old["low"]) else "Real"
    atoms = [old[end] for end in ("low", "high") if old[f"atom_{end}"]]
    return bounds | {"kind": kind, "atoms": atoms}


def _scaling(target: dict[str, Any], column: int) -> dict[str, Any]:
    """A tie stays the narrow peak that it was: two knots that are close, and not equal."""
    loc = target["loc"][column]
    scale = target["scale"][column]
    latent = target["latent_knots"]
    return {
        "loc": loc,
        "scale": scale,
        "warp": None,
        "knots": [loc + scale * knot for knot in target["knots"]],
        "latent_knots": latent,
        "centres": [(a + b) / 2 for a, b in zip(latent[::2], latent[1::2], strict=True)],
    }


def _folds(folds: torch.Tensor) -> torch.Tensor:
    return folds.where(folds >= 0, folds.max() + 2)


def _double(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)
