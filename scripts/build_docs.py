"""Run the tutorials and build the site. Any warning fails the build."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
from nbconvert import MarkdownExporter
from nbconvert.preprocessors import ExecutePreprocessor

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs" / "tutorials"


def executed(script):
    """The notebook with its outputs, which are kept until the script or the package changes."""
    sources = [script, *sorted((ROOT / "treeflow_dist").rglob("*.py"))]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    length = "quick" if "QUICK" in os.environ else "full"
    kept = ROOT / "build" / "tutorials" / f"{script.stem}-{length}-{key}.ipynb"
    if not kept.exists():
        notebook = jupytext.read(script)
        quiet = ["--log-level=ERROR"]
        runner = ExecutePreprocessor(timeout=600, kernel_name="python3", extra_arguments=quiet)
        runner.preprocess(notebook)
        for cell in notebook.cells:
            if "outputs" in cell:  # progress bars
                cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
        kept.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, kept)
    return nbformat.read(kept, as_version=4)


def write_tutorials():
    """Each becomes a page in docs/tutorials/, with its output and figures."""
    shutil.rmtree(PAGES, ignore_errors=True)
    PAGES.mkdir()
    for script in sorted((ROOT / "tutorials").glob("[0-9]*_*.py")):
        print(f"Running {script.name}", flush=True)
        page, resources = MarkdownExporter().from_notebook_node(
            executed(script), {"unique_key": script.stem}
        )
        (PAGES / f"{script.stem}.md").write_text(page, encoding="utf-8")
        for name, figure in resources["outputs"].items():
            (PAGES / name).write_bytes(figure)


def build():
    """Zensical's strict mode fails on broken links, but only prints the faults in docstrings."""
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = result.stdout + result.stderr
    print(output, end="")
    if result.returncode or "griffe:" in output or "mkdocstrings" in output:
        sys.exit("The build gave warnings.")


if __name__ == "__main__":
    write_tutorials()
    build()
