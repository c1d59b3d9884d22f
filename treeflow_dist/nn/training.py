"""The training loop: averaged weights, early stopping, interrupts and several processes."""

import warnings
from collections.abc import Callable, Iterator
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import ranks
from ..numerics.progress import progress_bar
from .soap import Soap, parameter_groups

History = dict[str, list[float]]

CHECK_ROWS = 4096  # the most rows that a validation scores


class Schedule(NamedTuple):
    """How `train` proceeds.

    Steps and batches both grow with the root of the rows, so the work grows linearly.

    Attributes:
        rate: The peak learning rate.
        decay: The weight decay.
        length: A factor on the number of steps.
        batch: The rows that a batch gains per unit of that root.
        longest: The most steps, however many rows there are.
        checks: The number of validations in a full run.
        patience: How many of them in a row may fail to improve.
        averaging: The newest step's share in the moving average of the weights.
        max_rotated: The longest side of a matrix that SOAP rotates. With 0, it is AdamW.

    Examples:
        >>> Schedule(rate=0.01, decay=0.1).steps(2500)
        400
    """

    rate: float
    decay: float
    length: float = 1
    batch: float = 2
    longest: int = 6000
    checks: int = 16
    patience: int = 3
    averaging: float = 0.03
    max_rotated: int = 256

    def steps(self, rows: int) -> int:
        return min(int(self.length * (200 + 4 * rows**0.5)), self.longest)

    def batch_rows(self, rows: int) -> int:
        return int(min(100 + self.batch * rows**0.5, 2048))

    def rate_at(self, step: int, steps: int) -> float:
        """A short warm-up, the peak rate until half-way, and a linear fall."""
        return self.rate * min(step / 10, 1, 2 * (1 - step / steps) + 0.02)


def some_rows(weights: Tensor, limit: int | None = CHECK_ROWS) -> Tensor:
    """At most `limit` random rows among those that `(members, rows)` weights give a say."""
    rows = weights.any(0).nonzero()[:, 0]
    return rows[torch.randperm(len(rows), device=rows.device)[:limit]]


class _Objective(nn.Module):
    def __init__(self, module: nn.Module, loss: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.module = module
        self.forward = loss


def _batches(rows: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        shuffled = rows[torch.randperm(len(rows), device=rows.device)]
        yield from shuffled.tensor_split(max(round(len(rows) / size), 1))


def train(
    module: nn.Module,
    loss: Callable[[Tensor], Tensor],
    validation_loss: Callable[[], Tensor],
    rows: Tensor,
    schedule: Schedule,
    *,
    max_steps: int | None = None,
    progress: bool | None = False,
    interruptible: bool = False,
) -> History:
    """Minimise `loss(batch of rows)`, and leave `module` frozen at its best validated weights.

    If it is `interruptible`, Ctrl-C ends the training and not the program.
    """
    all_rows = ranks.on_all_shards(len(rows), sum)
    steps = max_steps or schedule.steps(all_rows)
    batches = _batches(rows, schedule.batch_rows(all_rows) // ranks.count() + 1)
    objective = ranks.synchronised(_Objective(module.requires_grad_().train(), loss))
    optimizer = Soap(
        parameter_groups(module), weight_decay=schedule.decay, max_rotated=schedule.max_rotated
    )
    weights = [parameter.data for parameter in module.parameters()]
    average = [weight.clone() for weight in weights]
    history: History = {"step": [], "train": [], "validation": []}
    losses: list[Tensor] = []
    best = average
    best_loss = inf
    stale = 0

    def validate() -> float:
        live = [weight.clone() for weight in weights]
        torch._foreach_copy_(weights, average)
        module.eval()
        with torch.no_grad():
            held_out = float(ranks.mean(validation_loss()))
        module.train()
        torch._foreach_copy_(weights, live)
        return held_out

    try:
        with progress_bar(progress, total=steps, desc="Networks") as bar:
            for step in range(1, steps + 1):
                value = objective(next(batches))
                value.backward()
                for group in optimizer.param_groups:
                    group["lr"] = schedule.rate_at(step, steps)
                optimizer.step()
                optimizer.zero_grad()
                torch._foreach_lerp_(average, weights, max(schedule.averaging, 4 / (step + 3)))
                losses.append(value.detach())
                bar.update()
                if step % max(steps // schedule.checks, 15) and step not in (1, steps):
                    continue
                # The optimizer drops gradients that are not finite; the median tolerates a few.
                recent = float(ranks.mean(torch.stack(losses).nan_to_num(inf, inf, inf).median()))
                held_out = validate()
                losses.clear()
                if not isfinite(recent + held_out):
                    raise FloatingPointError(f"The loss stopped being finite by step {step}.")
                stale = 0 if held_out < best_loss - 1e-4 else stale + 1
                if held_out < best_loss:
                    best = [weight.clone() for weight in average]
                    best_loss = held_out
                for name, entry in zip(history, (step, recent, held_out), strict=True):
                    history[name].append(entry)
                bar.set_postfix(validation=best_loss)
                if stale == schedule.patience:
                    break
    except KeyboardInterrupt:
        if best_loss == inf or not interruptible:
            raise
        warnings.warn("Training was interrupted; keeping the best weights so far.", stacklevel=2)
    torch._foreach_copy_(weights, best)
    module.eval().requires_grad_(False).zero_grad()
    return history


def train_on_folds(
    module: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    trains: np.ndarray,
    tests: np.ndarray,
    schedule: Schedule,
    max_steps: int | None = None,
) -> History:
    """Train an ensemble of point predictors in this process alone.

    Args:
        loss: Takes rows, and each member's `(members, rows)` share in them, which sum to 1.
        trains, tests: `(members, rows)` weights.
    """
    like = next(module.parameters())
    training = torch.from_numpy(trains).to(like)
    testing = torch.from_numpy(tests).to(like)
    checked = some_rows(testing)

    def weighted(rows: Tensor, weights: Tensor) -> Tensor:
        chosen = weights[:, rows]
        return loss(rows, chosen / chosen.sum().clamp(min=1e-30))

    with ranks.alone():
        return train(
            module,
            lambda rows: weighted(rows, training),
            lambda: weighted(checked, testing),
            some_rows(training, None),
            schedule,
            max_steps=max_steps,
        )
