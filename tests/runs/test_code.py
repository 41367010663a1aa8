import importlib
import json
import linecache
import sys
import types

import pytest

from sr_jax import UserError, config, loading
from sr_jax.building import code_digest
from sr_jax.runs import Run
from tests.support import finish, start

FILES = {
    "own_lab/__init__.py": "",
    "own_lab/nets/route.py": (
        "import numpy\nfrom ..maths import scale\ndef Part():\n    import own_late\n"
    ),
    "own_lab/maths.py": "from own_lab import constants\nscale = 1\n",
    "own_lab/constants.py": "import own_lab.maths\nk = 1\n",
    "own_late.py": "x = 1\n",
    "own_lab/unused.py": "y = 1\n",
}


def digest(part="own_lab.nets.route:Part"):
    return code_digest.digests(config.default(model={"head": part}))["model.head"]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("edited", FILES)
def test_a_digest_covers_what_the_part_imports_and_no_more(edited, is_imported, write_module):
    def now():
        if is_imported:
            importlib.import_module("own_lab.nets.route")
        return digest()

    for name, text in FILES.items():
        write_module(name, text)
    before = digest()
    assert not [name for name in sys.modules if name.startswith("own_")]
    write_module(edited, f'"""Words."""\n\n\n{FILES[edited]}  # More words.\n')
    assert now() == before
    write_module(edited, FILES[edited] + "z = 2\n")
    assert (now() == before) == (edited == "own_lab/unused.py")


def test_an_edit_counts_only_once_it_is_loaded(write_module, tmp_path):
    write_module("own_part.py", "Part = 1\n")
    module = importlib.import_module("own_part")
    before = digest("own_part:Part")
    (tmp_path / "code/own_part.py").write_text("Part = 22\n")
    assert digest("own_part:Part") == before
    importlib.reload(module)
    assert digest("own_part:Part") != before


def test_a_part_in_a_notebook(monkeypatch):
    def of(cell):
        monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
        name = f"<cell {hash(cell)}>"  # IPython keeps the source of its cells in the same way.
        monkeypatch.setitem(
            linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name)
        )
        exec(compile(cell, name, "exec"), vars(sys.modules["__main__"]))
        return digest("__main__:Part")

    cell = "K = 2\nother = 3\ndef f(x): return K * x\n"
    cell += "class Part:\n    heat = 4\n    def __call__(self, x): return f(x) + 5"
    assert of(cell) == of("\n\n" + cell.replace("3", "9"))
    assert (
        len({of(cell.replace(old, "9")) for old in "245"} | {of(cell), of(cell.replace("*", "+"))})
        == 5
    )


def rewrite_config(run, **sections):
    values = json.loads((run / "config.json").read_text())
    for section, changes in sections.items():
        values[section].update(changes)
    (run / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("field", ["head", "backbone"])
@pytest.mark.parametrize("part", ["own_inside:Part", "own_outside:Part", "run.own_inside:Part"])
def test_code_in_a_runs_folder_is_never_imported(field, part, run, write_module, monkeypatch):
    (run / "own_inside.py").write_text("raise SystemExit('it ran')")
    write_module("own_outside.py", "import own_inside")
    for folder in (run, run.parent):
        monkeypatch.syspath_prepend(folder)
    rewrite_config(run, model={field: part})
    with pytest.raises(UserError, match=r"own_inside\.py.*never executed"):
        loading.load(run)


def test_opening_a_run_imports_no_loss_optimiser_or_schedule(run, write_module):
    write_module("own_training.py", "raise SystemExit('it ran')")
    rewrite_config(run, train=dict.fromkeys(("loss", "optimizer", "schedule"), "own_training:f"))
    assert loading.open_run(run).provenance("test")["weights"] == Run(run).weights()


@pytest.mark.slow
def test_working_inside_a_run_imports_none_of_its_files(run):
    # One that is installed, and one that libraries look for.
    for name in ("sklearn", "tensorflow", "own_inside"):
        (run / f"{name}.py").write_text("open('it ran', 'w')")
    assert "accuracy" in finish(start("eval", ".", cwd=run)).out
    rewrite_config(run, model={"head": "own_inside:Part"})
    assert "never executed" in finish(start("eval", ".", cwd=run), code=2).err
    assert not (run / "it ran").exists()
