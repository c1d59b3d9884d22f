"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each weight matrix's gradients.

It reaches a given likelihood in far fewer steps than Adam, and on small networks a step is mostly
overhead.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MAX_ROTATED = 256  # a longer side costs more to rotate than it gains
MOMENTUM, MEMORY, MAX_NORM = 0.9, 0.99, 5.0


class _Rotation:
    """Tracks the eigenbases of one (batched) matrix's gradient covariances, side by side."""

    def __init__(self, weight: Tensor) -> None:
        def identity(size: int) -> Tensor | None:
            eye = torch.eye(size, dtype=weight.dtype, device=weight.device)
            return eye.repeat(*weight.shape[:-2], 1, 1) if size <= MAX_ROTATED else None

        self.bases = [identity(size) for size in weight.shape[-2:]]
        self.covariances = [None if basis is None else basis * 0 for basis in self.bases]

    def observe(self, grad: Tensor) -> None:
        for covariance, side in zip(self.covariances, (grad, grad.mT), strict=True):
            if covariance is not None:
                covariance.lerp_(side @ side.mT, 0.05)

    def turn(self, matrix: Tensor, back: bool = False) -> Tensor:
        left, right = self.bases
        if left is not None:
            matrix = (left if back else left.mT) @ matrix
        return matrix if right is None else matrix @ (right.mT if back else right)

    def refresh(self, mean: Tensor, square: Tensor) -> None:
        """Renew the bases, and carry Adam's moments over to them."""
        for side, (old, covariance) in enumerate(zip(self.bases, self.covariances, strict=True)):
            if old is None or covariance is None:
                continue
            # One step of subspace iteration tracks the eigenvectors at a fraction of eigh's cost.
            scale = covariance.abs().amax((-2, -1), keepdim=True) + 1e-30
            image = covariance / scale @ old + 1e-6 * old
            order = (old * image).sum(-2, keepdim=True).argsort(dim=-1, descending=True)
            new = self.bases[side] = torch.linalg.qr(image.take_along_dim(order, -1)).Q
            change = new.mT @ old
            for moment, by in ((mean, change), (square, change.square())):
                moment.copy_(moment @ by.mT if side else by @ moment)


class Soap:
    """Parameters whose name ends in `weight` are rotated; the rest get plain AdamW."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], decay: float) -> None:
        names, parameters = zip(*named, strict=True)
        self.parameters: list[Tensor] = list(parameters)
        self.rotations = {
            i: _Rotation(weight)
            for i, (name, weight) in enumerate(zip(names, parameters, strict=True))
            if name.endswith("weight") and weight.dim() >= 2 and weight.numel()
        }
        self.means = [torch.zeros_like(each) for each in parameters]
        self.squares = [torch.zeros_like(each) for each in parameters]
        self.decays = [decay * (i in self.rotations) for i in range(len(names))]
        self.steps = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.steps += 1
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        # A non-finite gradient is dropped here, where testing for one would stall a GPU.
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        torch._foreach_mul_(grads, (MAX_NORM / norm).clamp(max=1))
        for grad in grads:
            grad.nan_to_num_(0, 0, 0)
        for i, rotation in self.rotations.items():
            if self.steps < 50 or self.steps % 3 == 0:
                rotation.observe(grads[i])
            if self.steps in (2, 5, 10, 20, 60) or self.steps % 40 == 0:
                rotation.refresh(self.means[i], self.squares[i])
            grads[i] = rotation.turn(grads[i])
        torch._foreach_lerp_(self.means, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(self.squares, torch._foreach_mul(grads, grads), 1 - MEMORY)
        roots = torch._foreach_add(self.squares, 1e-16)
        torch._foreach_sqrt_(roots)
        updates = list(torch._foreach_div(self.means, roots))
        for i, rotation in self.rotations.items():
            updates[i] = rotation.turn(updates[i], back=True)
        unbias = (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        torch._foreach_mul_(self.parameters, [1 - rate * decay for decay in self.decays])
        torch._foreach_add_(self.parameters, updates, alpha=-rate * unbias)
        for parameter in self.parameters:
            parameter.grad = None
