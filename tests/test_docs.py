"""The manual's links, names, commands and snippets.

An `sh` or `python` block runs as it stands. An indented command has placeholders, or needs a
download or hardware. All are parsed, and those on the user's own images also run, in a small form.
"""

import doctest
import functools
import importlib
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import sr_jax
from sr_jax import config
from sr_jax.building import defaults, unused_fields
from sr_jax.cli import arguments
from sr_jax.config.fields import FIELDS
from sr_jax.sweep.sweep_file import SweepFlags, load_sweep
from tests.support import ROOT, cli, finish, flags, start

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
    *sorted(ROOT.glob("sr_jax/runs/pretrained/*/README.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def fenced(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def indented(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return "".join(re.findall(r"^ {4}.*\n", prose, re.MULTILINE))


def commands(script):
    """The arguments of each call of sr-jax in a shell script, also inside another's quotes."""
    script = script.replace("\\\n", " ").replace("python -m sr_jax.main", "sr-jax")
    script = re.sub(r"\$\w+", "0", script)  # The manual's variables are numbers of shards.
    for line in re.split(r"\n|&&", script):
        if "sr-jax " not in line:
            continue
        words = shlex.split(line, comments=True)
        if "sr-jax" in words:
            yield words[words.index("sr-jax") + 1 :]
        for word in words:
            if "sr-jax " in word:
                yield from commands(word[word.index("sr-jax ") :])


def save_files(page):
    """Writes the snippets that the page tells its reader to save."""
    pattern = r"Save\s+this[^`]+`(\w+\.py)`.*?```python\n(.*?)```"
    for name, code in re.findall(pattern, page.read_text(), re.DOTALL):
        Path(name).write_text(code)


def run_snippets(page, monkeypatch):
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(fenced(page, "python"), vars(script))


def test_commands_are_found_in_chains_and_quotes():
    script = """
        sr-jax sweep a && sr-jax report b  # A comment.
        sbatch --wrap='sr-jax sweep c --shard=$ID/8'
        X=1 python -m sr_jax.main --config=d \\
          --devices=2
        make run
    """
    assert list(commands(script)) == [
        ["sweep", "a"],
        ["report", "b"],
        ["sweep", "c", "--shard=0/8"],
        ["--config=d", "--devices=2"],
    ]


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, path


def test_every_field_is_described():
    text = (ROOT / "docs/configs.md").read_text()
    assert not [name for name in FIELDS if f"`{name}`" not in text]


@each_page
def test_the_names_that_a_page_shows_exist(page):
    text = page.read_text()
    fields = re.findall(r"`((?:data|train|adversary|log)\.\w+)[=`]", text)
    assert {name for name in fields if not name.endswith(".json")} <= FIELDS.keys()

    attributes = {*dir(sr_jax.Model), *sr_jax.Model.__dataclass_fields__}
    for name in re.findall(r"`model\.(\w+)[=`(]", text):
        is_file = name in ("onnx", "safetensors")
        assert f"model.{name}" in FIELDS or name in attributes or is_file, name

    for name in re.findall(r"`(sr_jax(?:\.\w+)+)", text):
        pkgutil.resolve_name(name)
    for script in re.findall(r"python (experiments/\S+\.py)", text):
        assert (ROOT / script).is_file()
    targets = re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?m)(?:`|^ *)make ([\w.-]+)(?:`|$| +[#A-Z])", text)) <= set(targets)


@each_page
def test_every_command_is_understood(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("experiments").symlink_to(ROOT / "experiments")
    monkeypatch.syspath_prepend(tmp_path)
    save_files(page)
    for file in tmp_path.glob("*.py"):
        request.addfinalizer(functools.partial(sys.modules.pop, file.stem, None))

    for words in commands(fenced(page, "sh") + fenced(page, "console") + indented(page)):
        parsed = arguments.parse(words)
        takes = arguments.COMMANDS[parsed.verb].takes
        if takes == "config":
            unused_fields.check(defaults.resolve(config.load(parsed.config, parsed.changes)))
        elif takes == "sweep" and not parsed.sweep.isupper():  # Capitals are a placeholder.
            asked = SweepFlags(parsed.changes, parsed.only, parsed.seeds, parsed.limit)
            assert load_sweep(parsed.sweep, asked)
        else:
            config.with_values(config.default(), parsed.changes)


def in_small_form(words):
    """A command with the flags that make it quick, or None if it needs a download or a cluster."""
    parsed = arguments.parse(words)
    takes = arguments.COMMANDS[parsed.verb].takes
    if takes in ("run", "model"):
        is_local = parsed.run == "RUN" or parsed.run.startswith("runs/")
        return words if is_local or parsed.verb == "predict" else None
    if takes == "folder":
        return words if Path(parsed.folder).exists() else None

    source = parsed.config if takes == "config" else parsed.sweep
    if source not in ("custom_sr", "scans.py", "folds.py") or "data.name" in parsed.changes:
        return None
    if "train.init_from" in parsed.changes:  # The network has to be the source's.
        return [*words, "--config.train.epochs=1", "--config.data.image_size=8"]
    # The tiny backbone also takes the place of one that would be downloaded.
    return [*words, *flags({"train.epochs": 1, "train.freeze": "", "data.image_size": 8})]


@pytest.mark.slow
def test_the_commands_on_your_own_images_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = ROOT / "docs/own_images.md"
    run_snippets(guide, monkeypatch)  # This makes the folder `scans`.
    save_files(guide)
    images = sorted(Path("scans").glob("*/*.png"))
    rows = [f"{image.name},{image.parent.name}\n" for image in images]
    Path("labels.csv").write_text("".join(["image,label\n", *rows]))
    placeholders = {"FOLDER": "scans", "IMAGE": images[0], "RUN": "runs/scans"}
    placeholders["night_photos"] = "scans"  # The images that the run held out are scored.

    names = ["README.md", *(f"docs/{name}.md" for name in ("data", "training", "evaluation"))]
    verbs = set()
    for page in [guide, *(ROOT / name for name in names)]:
        for words in filter(None, map(in_small_form, commands(indented(page)))):
            line = shlex.join(words)
            for placeholder, value in placeholders.items():
                line = re.sub(rf"\b{placeholder}\b", str(value), line)
            finished = cli(*shlex.split(line))
            assert finished.code == 0, (line, finished.err)
            verbs.add(arguments.parse(words).verb)
            shutil.rmtree("runs/custom_sr", ignore_errors=True)  # Several commands train into it.
    assert verbs == {"plan", "train", "sweep", "report", "eval", "predict", "explain"}


@pytest.mark.slow
@pytest.mark.optimised
def test_the_first_run_reaches_97_percent_and_every_fenced_block_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_run = finish(start("--config=configs/digits_sr.py", "--json"))
    assert json.loads(first_run.out)["accuracy"] >= 0.97
    for page in PAGES:
        for words in commands(fenced(page, "sh")):
            finished = cli(*words)
            assert finished.code == 0, (words, finished.err)
        run_snippets(page, monkeypatch)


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
from sr_jax import load, main
from sr_jax.config.files import shipped_folder
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.report import paper
assert all("airplane" in load(name).classes for name in PRETRAINED_MODELS)
assert shipped_folder("configs").is_relative_to(sys.path[0]) and paper.rows("errors")
assert main.run(["predict", "cifar10_sr1", {str(ROOT / "docs/fgsm.png")!r}]) == 0
main.main()
"""
    words = ["sweep", "viewpoints", "--dry-run", "--only=azimuth_AvgPool"]
    printed = finish(start(*words, python=("-c", script), cwd=tmp_path / "elsewhere")).out
    assert "fgsm.png\t" in printed
    assert "7 runs" in printed
    assert not list((tmp_path / "elsewhere").iterdir())
