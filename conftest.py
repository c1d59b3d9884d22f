"""What the docstrings' examples take as given."""

import pytest
import torch
from torch.distributions import constraints

from treeflow_dist import TreeFlow


@pytest.fixture(autouse=True)
def examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        torch.manual_seed(0)
        doctest_namespace.update(torch=torch, constraints=constraints, TreeFlow=TreeFlow)
