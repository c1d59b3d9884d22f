"""Small helpers for shapes and constants."""

import numpy as np
import torch
from torch import Size, Tensor
from torch.autograd import forward_ad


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


def align(rows: Tensor, dims: int) -> Tensor:
    """Pad `(parameters, *batch)` rows to at least `dims` batch dimensions."""
    return rows[(slice(None), *[None] * (dims + 1 - rows.dim()))]


def is_eager() -> bool:
    """Whether operations simply run: untraced, uncompiled, and with no tangents to carry."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def can_read(values: Tensor) -> bool:
    """Whether Python may look at the numbers, without making a device wait."""
    return values.is_cpu and is_eager()


def clip(values: Tensor, low: float, high: float) -> Tensor:
    """`clamp`, with a backward pass of one operation in place of four."""
    return torch.nn.functional.hardtanh(values, low, high)


def sort_first(values: Tensor) -> Tensor:
    """Sort along the first dimension."""
    if values.requires_grad or not can_read(values):
        return values.sort(0).values
    ordered = np.array(values.movedim(0, -1).numpy(), order="C")
    ordered.sort()  # NumPy's sort is vectorised, and torch's is not
    return torch.from_numpy(ordered).movedim(-1, 0)
