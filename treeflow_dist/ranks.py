"""Cooperation between the processes of `torchrun`. With one process, each helper does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor, distributed, nn

T = TypeVar("T")
_ALONE = ContextVar("alone", default=False)


def join(cuda: bool) -> None:
    """Start the process group if `torchrun` launched this program and it has not done so."""
    launched = distributed.is_available() and distributed.is_torchelastic_launched()
    if launched and int(os.environ["WORLD_SIZE"]) > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if cuda else "gloo")


@contextmanager
def alone() -> Iterator[None]:
    """Work that the other ranks take no part in."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def count() -> int:
    active = not _ALONE.get() and distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if active else 1


def mean(value: Tensor) -> Tensor:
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
    if count() == 1:
        return module
    return nn.parallel.DistributedDataParallel(
        module, broadcast_buffers=False, find_unused_parameters=True
    )
