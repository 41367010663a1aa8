import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

NOTEBOOKS = [
    ROOT / f"experiments/notebooks/{name}.ipynb" for name in ("attacks", "routing", "decoder")
]


PERCENTAGE = r"([\d.]+)%"


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def percentages(text):
    return [float(number) for number in re.findall(PERCENTAGE, text)]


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
def test_it_prints_what_it_is_stored_with(file, execute):
    notebook = nbformat.read(file, 4)
    stored = printed(notebook)
    now = printed(execute(notebook))
    assert re.sub(r"[\d.]+", "", now) == re.sub(r"[\d.]+", "", stored)
    # Another processor rounds otherwise, and so trains another model. A share of 128 images then
    # differs by up to two standard errors, which is 9 points.
    assert percentages(stored)
    assert percentages(now) == pytest.approx(percentages(stored), abs=9)


@pytest.mark.slow
def test_the_colab_notebook_trains_a_model_and_fools_it(execute):
    notebook = nbformat.read(ROOT / "experiments/notebooks/colab.ipynb", 4)
    notebook.cells = [
        cell for cell in notebook.cells if "install" not in cell.metadata.get("tags", ())
    ]
    clean, attacked = percentages(printed(execute(notebook)))
    assert clean > 90
    assert attacked < clean - 20
