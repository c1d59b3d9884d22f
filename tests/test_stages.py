import pytest
import torch
from torch.testing import assert_close
from zuko.transforms import FreeFormJacobianTransform

from treeflow_dist.flows.stages import StagedTransform


def random_stages(rows, stages=4):
    generator = torch.Generator().manual_seed(0)
    x, *parameters = torch.randn(5, stages, rows, dtype=torch.float64, generator=generator)
    return 2 * x[0], [0.7 * each for each in parameters]


def test_closed_form_agrees_with_zukos_solver():
    x, parameters = random_stages(20)
    exact = StagedTransform(*parameters)
    assert isinstance(exact, FreeFormJacobianTransform)
    solved, log_det = x[:, None], 0
    for stage in range(4):
        solver = FreeFormJacobianTransform(
            lambda t, x: exact.f(t, x[:, 0])[:, None], stage, stage + 1, atol=1e-12, rtol=1e-11
        )
        solved, part = solver.call_and_ladj(solved)
        log_det = log_det + part
    assert_close(exact.call_and_ladj(x), (solved[:, 0], log_det), atol=1e-7, rtol=0)


@pytest.mark.parametrize("rows", [10, 5000])
@pytest.mark.parametrize("reach", [1, 100])
def test_inverse_undoes_the_map(rows, reach):
    x, parameters = random_stages(rows)
    transform = StagedTransform(*parameters)
    assert_close(transform.inv(transform(reach * x)), reach * x, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("reach", [1, 100])
def test_log_determinant_is_the_slope(reach):
    x, parameters = random_stages(2000)
    transform, x = StagedTransform(*parameters), reach * x
    slope = (transform(x + 1e-6) - transform(x - 1e-6)) / 2e-6
    assert_close(transform.call_and_ladj(x)[1], slope.log(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_derivatives(check):
    x, parameters = random_stages(3)
    inputs = [each.requires_grad_() for each in (x, *parameters)]
    assert check(lambda x, *parameters: StagedTransform(*parameters).call_and_ladj(x), inputs)
