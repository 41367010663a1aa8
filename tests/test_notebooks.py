import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

NOTEBOOKS = [
    ROOT / f"experiments/notebooks/{name}.ipynb" for name in ("attacks", "routing", "decoder")
]


def pictures(notebook):
    return sum(
        "image/png" in output.get("data", {})
        for cell in notebook.cells
        for output in cell.get("outputs", ())
    )


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv(
        "JAX_COMPILATION_CACHE_DIR", str(Path(os.environ["XDG_CACHE_HOME"], "sr_jax/compiled"))
    )
    return lambda notebook: NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    ).execute()


@pytest.mark.slow
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_it_runs_and_is_stored_with_its_outputs(file, execute):
    notebook = nbformat.read(file, 4)
    stored = pictures(notebook)
    assert pictures(execute(notebook)) == stored == 2
