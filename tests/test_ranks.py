"""What each process of `torchrun` does before its first collective, with torch's calls mocked."""

import pytest
import torch
from torch import distributed, nn

from treeflow_dist import ranks


@pytest.fixture
def calls(monkeypatch):
    """This process as the third of four on a machine with four GPUs, and what it does there."""
    calls = []
    for name, value in {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: calls.append(str(device)))
    monkeypatch.setattr(distributed, "init_process_group", calls.append)
    return calls


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("cuda", ["cuda:2", "nccl"]), ("cuda:1", ["cuda:1", "nccl"]), ("cpu", ["gloo"])],
)
def test_a_rank_selects_its_device_before_the_group_starts(calls, wanted, expected):
    assert str(ranks.join(wanted)) == (expected[0] if len(expected) > 1 else "cpu")
    assert calls == expected


def test_a_rank_that_sees_one_gpu_takes_it(calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert str(ranks.join("cuda")) == "cuda:0"


def test_a_programs_own_group_and_device_are_kept(calls, monkeypatch):
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    ranks.join("cuda")
    assert calls == ["cuda:3"]


def test_a_lone_process_does_nothing(calls, monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_RUN_ID")
    assert str(ranks.join("cuda")) == "cuda"
    assert not calls


def older(module, find_unused_parameters, broadcast_buffers=True):
    return broadcast_buffers


def newer(module, find_unused_parameters, broadcast_buffers=None, forward_sync_buffers=True):
    assert broadcast_buffers is None
    return forward_sync_buffers


@pytest.mark.parametrize("wrapper", [older, newer])
def test_buffers_are_not_broadcast_in_any_release_of_torch(wrapper, monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(nn.parallel, "DistributedDataParallel", wrapper)
    assert ranks.synchronised(nn.Linear(1, 1)) is False
