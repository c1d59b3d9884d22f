"""An MkDocs hook that runs each tutorial and adds it to the site, with its output and figures."""

import hashlib
from pathlib import Path

import jupytext
import nbformat
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter
from nbconvert.preprocessors import ExecutePreprocessor

ROOT = Path(__file__).parents[1]


def executed(script):
    """The notebook with its outputs, which are kept until the script or the package changes."""
    sources = [script, *sorted((ROOT / "treeflow_dist").glob("*.py"))]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    kept = ROOT / "build" / "tutorials" / f"{script.stem}-{key}.ipynb"
    if not kept.exists():
        notebook = jupytext.read(script)
        quiet = ["--log-level=ERROR"]
        ExecutePreprocessor(timeout=600, kernel_name="python3", extra_arguments=quiet).preprocess(
            notebook
        )
        for cell in notebook.cells:
            if "outputs" in cell:  # progress bars
                cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
        kept.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, kept)
    return nbformat.read(kept, as_version=4)


def on_files(files, config):
    for script in sorted((ROOT / "tutorials").glob("[0-9]_*.py")):
        page, resources = MarkdownExporter().from_notebook_node(
            executed(script), {"unique_key": script.stem}
        )
        for name, content in {f"{script.stem}.md": page, **resources["outputs"]}.items():
            files.append(File.generated(config, f"tutorials/{name}", content=content))
