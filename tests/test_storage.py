import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import quick, shop

from treeflow_dist import ContextNet, TreeFlow

X, Y = shop(100)


@pytest.fixture(scope="module")
def model():
    return TreeFlow(max_steps=10).fit(X, Y)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "shop.treeflow"
    model.save(path)
    return path


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, check=False, **options
    )


def test_a_new_process_gets_identical_results_and_survives_a_kill_during_save(
    model, saved, tmp_path
):
    target = tmp_path / "model"
    target.write_bytes(b"the old file")
    code = """
import os, signal, sys, torch, problems
model = problems.TreeFlow.load(sys.argv[1])
X, y = problems.shop(100)
print(model(X).log_prob(y).tolist(), flush=True)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
model.save(sys.argv[2])
"""
    result = run_python(code, saved, target, cwd=Path(__file__).parent)
    assert result.returncode == -9, result.stderr
    assert result.stdout.strip() == str(model(X).log_prob(Y).tolist())
    assert target.read_bytes() == b"the old file"


def test_importing_and_fitting_leave_no_trace(tmp_path):
    code = """
import numpy as np, torch
def state():
    validates = torch.distributions.Distribution._validate_args
    randomness = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    return validates, randomness, torch.get_num_threads(), torch.get_default_dtype()
torch.set_num_threads(2)
before = state()
from treeflow_dist import TreeFlow
x = np.random.default_rng(0).random((50, 2))
TreeFlow(max_steps=5).fit(x, x.sum(1))(x).mode
assert state() == before
"""
    result = run_python(code, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_a_loaded_model_is_whole(model, saved):
    loaded = TreeFlow.load(saved)
    assert loaded.history == model.history
    assert torch.equal(*(each.featurize(X, cross_fitted=True).anchors for each in (loaded, model)))
    assert torch.equal(loaded.fit(X, Y)(X).mean, model(X).mean)


def test_double_precision_and_state_dicts_are_kept(model, tmp_path):
    double = copy.deepcopy(model).double()
    double.save(tmp_path / "model")
    assert torch.equal(TreeFlow.load(tmp_path / "model")(X).mean, double(X).mean)
    np.testing.assert_allclose(double(X).mean, model(X).mean, atol=1e-4)
    blank = TreeFlow()
    blank.load_state_dict(model.state_dict())
    assert torch.equal(blank(X).mean, model(X).mean)


def test_custom_parts_are_passed_again(tmp_path):
    class Custom(ContextNet):
        pass

    model = quick(context_net=Custom).fit(X, Y)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="custom context_net"):
        TreeFlow.load(tmp_path / "model")
    assert torch.equal(TreeFlow.load(tmp_path / "model", context_net=Custom)(X).mean, model(X).mean)


def test_foreign_truncated_newer_and_huge_files(saved, tmp_path):
    path, content = tmp_path / "model", saved.read_bytes()
    for message, spoiled in {
        "truncated": content[: len(content) // 2],
        "not a TreeFlow": safetensors.torch.save({"x": torch.ones(1)}),
        "format version 9.*Upgrade": content.replace(b'"version":"2"', b'"version":"9"'),
    }.items():
        path.write_bytes(spoiled)
        with pytest.raises(ValueError, match=message):
            TreeFlow.load(path)
    with path.open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="at most"):
        TreeFlow.load(path)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4))
def test_any_damage_gives_the_same_model_or_a_clear_error(model, saved, where, removed, inserted):
    content, path = saved.read_bytes(), saved.with_name("damaged")
    start = int(where**4 * len(content))  # mostly in the header
    path.write_bytes(content[:start] + inserted + content[start + removed :])
    try:
        outcome = torch.equal(TreeFlow.load(path)(X).mean, model(X).mean)
    except ValueError as error:
        outcome = str(error).startswith(str(path))
    assert outcome
