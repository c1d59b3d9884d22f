"""The code in the README, the manual and the tutorials runs, with shortened fits."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)  # sketches are marked `py`
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.fixture(autouse=True)
def shortened(monkeypatch, tmp_path):
    monkeypatch.setenv("QUICK", "1")
    monkeypatch.setattr("treeflow_dist.nn.training.MAX_STEPS", 10)
    monkeypatch.setattr("treeflow_dist.experts.anchors.MAX_TREES", 20)
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    names = {}
    exec("\n".join(BLOCK.findall(page.read_text())), names)
    assert any(
        getattr(value, "__module__", "").startswith("treeflow_dist") for value in names.values()
    )


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("tutorials/*.py")), ids=lambda script: script.name
)
def test_tutorial(script):
    runpy.run_path(script)
    assert plt.get_fignums()
