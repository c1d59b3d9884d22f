"""Hyperbolic functions in their cheapest forms."""

import numpy as np
import torch
from torch import Tensor

from .tensors import can_read

# Below these sizes, the number of operations costs more than their kind.
TINY = 128
SMALL = 2048

# Python numbers are wrapped anew by every operation, which costs as much as a small operation does.
_ONE = torch.ones((), device="cpu")


def cosh_from_sinh(sinh: Tensor) -> Tensor:
    # A trace cannot share one constant between its graph and a custom function's.
    shared = sinh.is_cpu and not torch.jit.is_tracing()
    return torch.hypot(sinh, _ONE if shared else sinh.new_ones(()))


def asinh(x: Tensor, cosh: Tensor | None = None) -> Tensor:
    """By way of NumPy or of `log`, since torch's own is not vectorised on the CPU."""
    if x.requires_grad or x.numel() < TINY or not can_read(x):
        return x.asinh()
    if x.numel() < SMALL:
        return torch.from_numpy(np.arcsinh(x.numpy()))
    return x.abs().add_(cosh_from_sinh(x) if cosh is None else cosh).log_().copysign_(x)
