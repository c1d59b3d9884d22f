"""Hyperbolic functions from `exp` and `log`: on the CPU, torch's own are not vectorised."""

import torch
from torch import Tensor

SMALL = 256  # below this many elements, the number of operations costs more than their kind

# Python numbers are wrapped anew by every operation, which costs as much as a small operation does.
_ONE, _HALF = torch.tensor([1, 0.5], device="cpu").unbind()


def _is_plain(x: Tensor) -> bool:
    """Whether torch's own function is best."""
    return x.requires_grad or x.numel() < SMALL or not x.is_cpu


def asinh(x: Tensor, cosh: Tensor | None = None) -> Tensor:
    if _is_plain(x):
        return x.asinh()
    return x.abs().add_(cosh_from_sinh(x) if cosh is None else cosh).log_().copysign_(x)


def sinh(x: Tensor) -> Tensor:
    if _is_plain(x):
        return x.sinh()
    grown = x.exp()
    return grown.sub_(grown.reciprocal()).mul_(_HALF)


def cosh_from_sinh(sinh: Tensor) -> Tensor:
    return (sinh * sinh).add_(_ONE).sqrt_()
