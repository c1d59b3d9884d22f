"""Cooperation between the processes of `torchrun`. With one process, each helper does nothing."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

T = TypeVar("T")
_ALONE = ContextVar("alone", default=False)


def join(device: torch.device | str) -> torch.device:
    """The device for this process to work on, with the process group started under `torchrun`.

    There, `"cuda"` means this rank's own GPU. It is selected before the first collective, which
    would otherwise run on the first GPU in every rank.
    """
    device = torch.device(device)
    launched = distributed.is_available() and distributed.is_torchelastic_launched()
    if not launched or int(os.environ["WORLD_SIZE"]) == 1:
        return device
    if device.type == "cuda":
        if device.index is None:
            # A program may have selected a GPU itself, or may show each rank only its own.
            own = int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1)
            chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
            device = torch.device("cuda", chosen or own)
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


@contextmanager
def alone() -> Iterator[None]:
    """Work that the other ranks take no part in."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def count() -> int:
    """The number of ranks that work together."""
    active = not _ALONE.get() and distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if active else 1


def mean(value: Tensor) -> Tensor:
    """The mean of a value over the ranks."""
    if count() > 1:
        value = value / count()
        distributed.all_reduce(value)
    return value


def on_all_shards(shard: Any, work: Callable[[list[Any]], T]) -> T:
    """Let the first rank work on every rank's shard, and give all of them its result or error."""
    if count() == 1:
        return work([shard])
    shards: list[Any] = [None] * count()
    outcome: list[Any] = [None]
    first = distributed.get_rank() == 0
    distributed.gather_object(shard, shards if first else None)
    if first:
        try:
            outcome = [work(shards)]
        except Exception as error:
            outcome = [error]
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def synchronised(module: nn.Module) -> nn.Module:
    """The module, with its gradients averaged over the ranks."""
    if count() == 1:
        return module
    wrapper = nn.parallel.DistributedDataParallel
    # Buffers are equal on every rank and never change. Newer releases of torch rename the switch.
    renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters
    switch: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return wrapper(module, find_unused_parameters=True, **switch)
