"""Every notebook runs, and is saved with outputs that are fit to publish."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support.pages import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def complaints(notebook):
    """A view that fails leaves an error among the outputs, though its cell succeeds."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"]


@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert complaints(notebook) == []


@each_notebook
def test_it_is_saved_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert complaints(notebook) == []
    assert not re.findall(r"(?<![\w+/])/(?:home|root|tmp|usr|work)/\S*", path.read_text())


def test_they_are_small_and_all_in_the_manual():
    assert 0 < sum(path.stat().st_size for path in NOTEBOOKS) < 400 * 1024
    manual = (ROOT / "docs/notebooks.md").read_text()
    assert [path.name for path in NOTEBOOKS if path.name not in manual] == []
