"""Dataclasses of arrays as a model file holds them."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_record(part: Any) -> dict[str, Any]:
    """A dataclass's fields as a model file holds them, with tensors in place of arrays."""
    values = {each.name: getattr(part, each.name) for each in fields(part)}
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}


def with_arrays(record: dict[str, Any]) -> dict[str, Any]:
    """The fields that `to_record` was given."""
    return {k: v.numpy(force=True) if isinstance(v, Tensor) else v for k, v in record.items()}
