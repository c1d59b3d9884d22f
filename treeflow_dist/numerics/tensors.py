"""Small helpers for shapes and constants."""

import numpy as np
import torch
from torch import Size, Tensor


def broadcast(*shapes: Size) -> Size:
    distinct = [shape for shape in shapes if len(shape)]
    if all(shape == distinct[0] for shape in distinct):
        return distinct[0] if distinct else Size()
    # torch.broadcast_shapes is slow, and its first call imports SymPy.
    return torch.broadcast_tensors(*(torch.empty(()).expand(shape) for shape in distinct))[0].shape


def grid(values: Tensor, dims: int) -> Tensor:
    """Put `values` along a new first dimension, left of `dims` others."""
    return values.view(-1, *[1] * dims)


def constant(values: object, like: Tensor) -> Tensor:
    """Python numbers as a tensor beside `like`, without making its device wait."""
    return torch.as_tensor(np.array(values), dtype=like.dtype).to(like.device, non_blocking=True)
