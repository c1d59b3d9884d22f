"""SOAP's arithmetic, against pytorch-optimizer's SOAP and torch's AdamW."""

import copy
from math import inf, nan

import pytest
import torch
from pytorch_optimizer import SOAP
from torch.testing import assert_close

from treeflow_dist.nn.soap import Soap

SETTINGS = {"lr": 0.05, "betas": (0.9, 0.99)}


def draws(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def descend(optimizer, weight, grads):
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()


@pytest.mark.parametrize(("shape", "longest"), [((4, 4), 4), ((3, 6), 3), ((6, 3), 3)])
def test_steps_and_a_renewal_match_a_published_implementation(shape, longest):
    first, *grads, last = draws(13, *shape)
    theirs, ours = torch.zeros(2, *shape).double()
    published = SOAP(
        [theirs],
        weight_decay=0,
        shampoo_beta=0.95,
        precondition_frequency=12,
        max_precondition_dim=longest,
        **SETTINGS,
    )
    optimizer = Soap(
        [ours], max_rotated=longest, renew_every=12, renew_at=(), max_norm=inf, **SETTINGS
    )
    # Theirs spends the first gradient on its bases. Ours is given the same start.
    descend(published, theirs, [first])
    descend(optimizer, ours, [0 * first])
    optimizer.param_groups[0]["step"] = 0
    expected, state = published.state[theirs], optimizer.state[ours]
    assert list(state["bases"]) == [side for side in (0, 1) if len(expected["Q"][side])]
    for side in state["bases"]:
        state["bases"][side] = expected["Q"][side].clone()
        state["covariances"][side] = expected["GG"][side].clone()

    descend(published, theirs, grads)
    descend(optimizer, ours, grads)
    assert_close(ours, theirs, atol=1e-6, rtol=0)

    descend(published, theirs, [last])
    descend(optimizer, ours, [last])
    mean = state["mean"]
    for side, basis in state["bases"].items():
        assert_close(state["covariances"][side], expected["GG"][side])
        overlap = (basis.T @ expected["Q"][side]).abs()  # a basis vector's sign is arbitrary
        assert_close(overlap, torch.eye(longest).double(), atol=1e-5, rtol=0)
        mean = mean @ basis.T if side else basis @ mean
    assert_close(mean, expected["exp_avg"])


def test_without_rotation_it_is_adamw():
    ours, theirs = torch.ones(2, 3, 4).double()
    settings = SETTINGS | {"weight_decay": 0.3}
    descend(Soap([ours], max_rotated=0, max_norm=inf, **settings), ours, draws(60, 3, 4))
    descend(torch.optim.AdamW([theirs], eps=0, **settings), theirs, draws(60, 3, 4))
    assert_close(ours, theirs)


def test_members_are_independent_matrices():
    grads = draws(45, 2, 3, 4)
    both, one = torch.zeros(2, 3, 4).double(), torch.zeros(3, 4).double()
    descend(Soap([both], max_norm=inf), both, grads)
    descend(Soap([one], max_norm=inf), one, grads[:, 1])
    assert_close(both[1], one)


@pytest.mark.parametrize(("given", "used"), [(40.0, 2.5), (1.0, 1.0), (inf, 0.0), (nan, 0.0)])
def test_gradients_are_clipped_together(given, used):
    weights = list(torch.zeros(2, 2))
    optimizer = Soap([{"params": weight} for weight in weights], max_norm=5)
    for weight in weights:
        weight.grad = torch.full((2,), given)
    optimizer.step()
    assert_close(optimizer.state[weights[1]]["mean"], torch.full((2,), 0.1 * used))


def test_it_resumes_from_its_state_dict():
    grads = draws(12, 3, 4)
    weight = torch.zeros(3, 4).double()
    optimizer = Soap([weight])
    descend(optimizer, weight, grads[:6])
    twin = weight.clone()
    resumed = Soap([twin])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    descend(optimizer, weight, grads[6:])
    descend(resumed, twin, grads[6:])
    assert_close(twin, weight)
