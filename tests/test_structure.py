import ast

from tests.support import ROOT, finish, start

LAYERS = [
    "errors types wording console pickles process",
    "numerics initializers platforms storage config pictures",
    "parallel losses winograd convolution routing checkpoints",
    "layers attacks data",
    "models runs batches",
    "resolve export shipped",
    "trained",
    "evaluate robustness",
    "training plan",
    "release sweep",
    "report",
    "cli",
    "main",
]
"""A module imports only from its own line and those above."""


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sr_jax"):
            yield from node.module.split(".")[1:2] or (name.name for name in node.names if name.name != "__version__")


def test_imports_go_one_way():
    level = {part: index for index, line in enumerate(LAYERS) for part in line.split()}
    for file in (ROOT / "sr_jax").rglob("*.py"):
        own = file.relative_to(ROOT / "sr_jax").parts[0].removesuffix(".py")
        if own != "__init__":
            assert not [part for part in imported_parts(file) if level[part] > level[own]], file


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import sr_jax
sr_jax.load, sr_jax.train, sr_jax.attacks, sr_jax.layers, sr_jax.routing
assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)
print({"tensorflow_datasets", "matplotlib", "tensorflow", "torch"} & set(sys.modules))
"""
    assert finish(start(python=("-c", script))).out == "set()\n"
