"""The optimiser. It reaches a given likelihood in far fewer steps than Adam."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]


class Uncompiled(torch.optim.Optimizer):
    """Replaces two methods that import torch's compiler, which takes as long as a small fit."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        listed = [params] if isinstance(params, Tensor) else list(params)
        self.param_groups.append(self.defaults | param_group | {"params": listed, "step": 0})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = torch.zeros_like(parameter)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


class Soap(Uncompiled):
    """AdamW, run in the eigenbases of the covariances of each matrix's gradient.

    This is SOAP (Vyas et al., 2024, https://arxiv.org/abs/2409.11321), with three changes. The
    bases start as the identity, so the first step counts. Renewing them rotates Adam's second
    moment and does not only reorder it. And a parameter's leading dimensions index independent
    matrices, such as those of an ensemble's members.

    Args:
        params: Parameters, or groups of them with settings of their own.
        lr, betas, weight_decay: As in AdamW.
        covariance_beta: The decay of the covariances' moving averages.
        max_rotated: The longest side of a matrix that is rotated. With 0, this is AdamW.
        renew_every: The number of steps between renewals of the bases.
        renew_at: Further steps to renew them at, while they still move fast.
        max_norm: The largest norm of all gradients together. A longer gradient is shortened, and
            one that is not finite counts as zero.

    Examples:
        >>> weight = torch.ones(2, 3, requires_grad=True)
        >>> optimizer = Soap([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()[0]
        tensor([0.9000, 0.9000, 0.9000])
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        covariance_beta: float = 0.95,
        max_rotated: int = 256,
        renew_every: int = 40,
        renew_at: tuple[int, ...] = (2, 5, 10, 20, 60),
        max_norm: float = 5.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "covariance_beta": covariance_beta,
            "max_rotated": max_rotated,
            "renew_every": renew_every,
            "renew_at": renew_at,
            "max_norm": max_norm,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. One without a gradient is taken to have a gradient of zero."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._clip()
        for group in self.param_groups:
            if group["params"]:
                self._update(group)
        return loss

    def _clip(self) -> None:
        grads = [each.grad for each in self._parameters() if each.grad is not None]
        if not grads:
            return
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        torch._foreach_mul_(grads, (self.defaults["max_norm"] / norm).clamp(max=1))
        for grad in grads:
            grad.nan_to_num_(0, 0, 0)  # testing for such values would stall a GPU

    def _update(self, group: dict[str, Any]) -> None:
        group["step"] += 1
        step = group["step"]
        parameters = group["params"]
        states = [self.state[parameter] for parameter in parameters]
        grads = []
        for parameter, state in zip(parameters, states, strict=True):
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if not state:
                state.update(_initial_state(parameter, group["max_rotated"]))
            if step < 50 or step % 3 == 0:  # the covariances soon settle
                _observe(state, grad, group["covariance_beta"])
            if step in group["renew_at"] or step % group["renew_every"] == 0:
                _renew(state)
            grads.append(_rotate(grad, state["bases"]))

        beta1, beta2 = group["betas"]
        means = [state["mean"] for state in states]
        squares = [state["square"] for state in states]
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), 1 - beta2)
        roots = torch._foreach_add(squares, 1e-16)
        torch._foreach_sqrt_(roots)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        size = group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        for parameter, state, root in zip(parameters, states, roots, strict=True):
            update = torch.div(state["mean"], root, out=root)
            parameter.sub_(_rotate(update, state["bases"], back=True), alpha=size)


def parameter_groups(module: nn.Module) -> list[dict[str, Any]]:
    """Groups for `Soap`, in which only the matrices named `weight` are rotated and decay."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in module.named_parameters():
        is_matrix = name.endswith("weight") and parameter.dim() >= 2
        (matrices if is_matrix else others).append(parameter)
    return [{"params": matrices}, {"params": others, "max_rotated": 0, "weight_decay": 0.0}]


def _initial_state(parameter: Tensor, max_rotated: int) -> State:
    """Bases and covariances are keyed by the side: 0 for a matrix's rows, 1 for its columns."""
    bases = {}
    if parameter.dim() >= 2 and parameter.numel():
        for side, size in enumerate(parameter.shape[-2:]):
            if size <= max_rotated:
                identity = torch.eye(size, dtype=parameter.dtype, device=parameter.device)
                bases[side] = identity.repeat(*parameter.shape[:-2], 1, 1)
    return {
        "mean": torch.zeros_like(parameter),
        "square": torch.zeros_like(parameter),
        "bases": bases,
        "covariances": {side: torch.zeros_like(basis) for side, basis in bases.items()},
    }


def _observe(state: State, grad: Tensor, beta: float) -> None:
    for side, covariance in state["covariances"].items():
        covariance.lerp_(grad.mT @ grad if side else grad @ grad.mT, 1 - beta)


def _rotate(matrix: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
    if 0 in bases:
        matrix = (bases[0] if back else bases[0].mT) @ matrix
    if 1 in bases:
        matrix = matrix @ (bases[1].mT if back else bases[1])
    return matrix


def _renew(state: State) -> None:
    """Renew the bases, and carry Adam's moments over to them."""
    for side, covariance in state["covariances"].items():
        # One step of subspace iteration tracks the eigenvectors at a fraction of eigh's cost.
        old = state["bases"][side]
        scale = covariance.abs().amax((-2, -1), keepdim=True) + 1e-30
        image = covariance / scale @ old + 1e-6 * old
        order = (old * image).sum(-2, keepdim=True).argsort(dim=-1, descending=True)
        new = torch.linalg.qr(image.take_along_dim(order, -1)).Q
        change = old.mT @ new
        state["bases"][side] = new
        state["mean"] = _rotate(state["mean"], {side: change})
        state["square"] = _rotate(state["square"], {side: change.square()})
