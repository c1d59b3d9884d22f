"""Hyperbolic functions in their cheapest forms."""

import sys
from math import inf

import numpy as np
import torch
from torch import Tensor

from .tensors import can_read

# The sizes at which NumPy's asinh is the quickest. It is vectorised only on some machines.
_VECTORISED = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"
NUMPY_SIZES = (128, inf if _VECTORISED else 2048)

# Python numbers are wrapped anew by every operation, which costs as much as a small operation does.
_ONE = torch.ones((), device="cpu")


def cosh_from_sinh(sinh: Tensor) -> Tensor:
    # A trace cannot share one constant between its graph and a custom function's.
    shared = sinh.is_cpu and not torch.jit.is_tracing()
    return torch.hypot(sinh, _ONE if shared else sinh.new_ones(()))


def asinh(x: Tensor) -> Tensor:
    """By way of NumPy or of `log`, since torch's own is not vectorised on the CPU."""
    if x.requires_grad or x.numel() < NUMPY_SIZES[0] or not can_read(x):
        return x.asinh()
    if x.numel() < NUMPY_SIZES[1]:
        return torch.from_numpy(np.arcsinh(x.numpy()))
    return x.abs().add_(cosh_from_sinh(x)).log_().copysign_(x)
