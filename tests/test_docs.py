"""The code in the README, the manual and the tutorials runs, with shortened fits."""

import inspect
import re
import runpy
from functools import partial, wraps
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

from treeflow_dist import NeuroTreeClassifier, NeuroTreeRegressor, TreeFlow
from treeflow_dist.experts.kernel import KernelSettings

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)  # sketches are marked `py`
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


def with_few_steps(constructor):
    @wraps(constructor)
    def shortened(*arguments, **options):
        call = inspect.signature(constructor).bind(*arguments, **options)
        call.arguments["max_steps"] = 10
        constructor(*call.args, **call.kwargs)

    return shortened


@pytest.fixture(autouse=True)
def predictions(monkeypatch, tmp_path):
    """Shortens the fits, and collects what each call of a `TreeFlow` returns."""
    for kind in (TreeFlow, NeuroTreeClassifier, NeuroTreeRegressor):
        monkeypatch.setattr(kind, "__init__", with_few_steps(kind.__init__))
    short_kernel = partial(KernelSettings, steps=2, centres=32, max_rows=500)
    monkeypatch.setattr("treeflow_dist.featurizers.frozen_trees.KernelSettings", short_kernel)
    monkeypatch.setenv("QUICK", "1")
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    monkeypatch.chdir(tmp_path)
    collected = []

    @wraps(TreeFlow.forward)
    def recorded(*arguments, forward=TreeFlow.forward, **options):
        collected.append(forward(*arguments, **options))
        return collected[-1]

    monkeypatch.setattr(TreeFlow, "forward", recorded)
    yield collected
    plt.close("all")


def check(predictions):
    """The code got as far as predicting, and the first and last predictions can be drawn from."""
    assert predictions, "no TreeFlow made a prediction"
    for d in (predictions[0], predictions[-1]):
        assert torch.isfinite(d.sample()).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, predictions):
    exec("\n".join(BLOCK.findall(page.read_text())), {})
    check(predictions)


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("tutorials/*.py")), ids=lambda script: script.name
)
def test_tutorial(script, predictions):
    runpy.run_path(script)
    check(predictions)
    assert plt.get_fignums()


def test_a_page_that_only_imports_fails(tmp_path, predictions):
    page = tmp_path / "page.md"
    page.write_text("```python\nfrom treeflow_dist import TreeFlow\n```\n")
    with pytest.raises(AssertionError, match="no TreeFlow"):
        test_page(page, predictions)


def test_the_navigation_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())
    pages = [page.name for page in ROOT.glob("docs/*.md")]
    tutorials = [f"tutorials/{script.stem}.md" for script in ROOT.glob("tutorials/[0-9]*.py")]
    assert sorted(listed) == sorted(pages + tutorials)
