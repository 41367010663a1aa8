import doctest
import importlib
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import types

import pytest

import sr_jax
from sr_jax.config.fields import FIELDS
from tests.support import ROOT, cli, finish, start

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
    *sorted(ROOT.glob("sr_jax/runs/pretrained/*/README.md")),
]


def blocks(page, language):
    """Fenced blocks can run anywhere. Indented ones need data or hardware."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )


def test_every_field_is_described():
    assert not [
        name for name in FIELDS if f"`{name}`" not in (ROOT / "docs/configs.md").read_text()
    ]


@pytest.mark.slow
@pytest.mark.optimised
def test_the_first_run_reaches_97_percent_and_every_snippet_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        json.loads(finish(start("--config=configs/digits_sr.py", "--json")).out)["accuracy"] >= 0.97
    )
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "sr-jax":
                finished = cli(*words)
                assert finished.code == 0, (line, finished.err)
        script = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec("".join(blocks(page, "python")), vars(script))


@pytest.mark.slow
def test_the_docstrings_examples_are_true(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [module.name for module in pkgutil.walk_packages(sr_jax.__path__, "sr_jax.")]
    names.remove("sr_jax.interop.torch_module")  # It imports PyTorch.
    results = {
        name: doctest.testmod(importlib.import_module(name), verbose=False) for name in names
    }
    assert not [name for name, result in results.items() if result.failed]
    assert sum(result.attempted for result in results.values()) > 50


@pytest.mark.slow
def test_the_wheel_runs_from_any_directory(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 30e6
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    (tmp_path / "elsewhere").mkdir()
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
from sr_jax import config, load, main
from sr_jax.report import paper
from sr_jax.runtime.wording import PRETRAINED_MODELS
assert all("airplane" in load(name).classes for name in PRETRAINED_MODELS)
assert config.shipped_folder("configs").is_relative_to(sys.path[0]) and paper.rows("errors")
assert main.run(["predict", "cifar10_sr1", {str(ROOT / "docs/fgsm.png")!r}]) == 0
main.main()
"""
    words = ["sweep", "viewpoints", "--dry-run", "--only=azimuth_AvgPool"]
    printed = finish(start(*words, python=("-c", script), cwd=tmp_path / "elsewhere")).out
    assert "fgsm.png\t" in printed
    assert "7 runs" in printed
    assert not list((tmp_path / "elsewhere").iterdir())
