"""The guide from a routing to a paper."""

import shutil
import subprocess
import sys

import pytest

from tests.report.folders import table
from tests.support import ROOT, cli_json

EXAMPLE = ROOT / "experiments/own_routing"
FILES = ("my_routing.py", "study.py", "paper.tex")


@pytest.mark.parametrize("name", FILES)
def test_the_guide_shows_the_examples_files_as_they_are(name):
    assert (EXAMPLE / name).read_text() in (ROOT / "docs/your_paper.md").read_text()


@pytest.mark.slow
def test_the_guide_leads_to_a_page(tmp_path, monkeypatch):
    for name in FILES:
        shutil.copy(EXAMPLE / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shrunk = ["--seeds=1", "--limit=16", "--only=Ours,CNN", "--config.train.learning_rate=0.03"]
    try:
        assert not cli_json("sweep", "study.py", *shrunk, "--config.train.epochs=1")["failed"]
    finally:
        sys.modules.pop("my_routing", None)
    cli_json("report", "runs/study")
    assert [row["model"] for row in table(tmp_path / "runs/study", "summary")] == ["CNN", "Ours"]
    assert (tmp_path / "runs/study/report/plots/robust_accuracy_digits_linf.pdf").exists()
    if shutil.which("pdflatex"):
        command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex"]
        compiled = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "Overfull" not in compiled.stdout
