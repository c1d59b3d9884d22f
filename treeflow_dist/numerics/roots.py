"""Solve a batch of equations in one unknown each."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from .tensors import can_read, is_eager

MAX_ITERATIONS = 60
MAX_STEP = 2.0
TOLERANCE = 1e-10
PROBE = 1e-7


def increasing_root(gap: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Where an elementwise float64 function is zero. It must rise, with a typical slope of 1.

    The result is twice differentiable in whatever the function depends on.
    """
    with torch.no_grad():
        root, left = (each.detach() for each in _search(gap, start.detach()))
    if is_eager() and not torch.is_grad_enabled():
        return root
    first = gap(root)
    if is_eager() and not first.requires_grad:
        return root
    with torch.no_grad():
        slope = ((gap(root + PROBE).detach() - left) / PROBE).clamp(min=1e-9)
    # These steps have no length, and each makes one more order of the derivatives right.
    root = root - (first - first.detach()) / slope
    second = gap(root)
    return root - (second - second.detach()) / slope


def _search(gap: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The root and the gap there, by secants, and by bisection where those make no headway."""
    value = gap(x)
    slope = torch.ones_like(value)
    low = slope * -inf
    high = slope * inf
    stalled = slope < 0
    for _ in range(MAX_ITERATIONS):
        unsolved = value.abs() > TOLERANCE
        if can_read(x) and not unsolved.any():
            break
        low = torch.where(value < 0, x, low)
        high = torch.where(value > 0, x, high)
        secant = x - (value / slope).clamp(-MAX_STEP, MAX_STEP)
        middle = (low + high) / 2
        bisect = middle.isfinite() & (stalled | (secant <= low) | (secant >= high))
        new_x = torch.where(unsolved, torch.where(bisect, middle, secant), x)
        new_value = gap(new_x)
        slope = ((new_value - value) / (new_x - x)).nan_to_num(1).clamp(min=1e-300)
        stalled = (new_value.abs() > value.abs() / 2) & ~bisect
        x = new_x
        value = new_value
    return x + 0 * value, value
