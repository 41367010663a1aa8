import ast
import graphlib
import importlib
import itertools
import re

import pytest

from sr_jax import routing
from sr_jax.config import fields, model_names
from sr_jax.data import builtin
from sr_jax.learning import schedules, transformations
from sr_jax.losses import classification
from sr_jax.models import backbones
from tests.support import ROOT, finish, start

BASE = ["errors", "types", "numerics", "intervals", "parts", "runtime", "config"]
NETWORK = ["kernels", "initializers", "routing", "layers", "losses", "models"]
LIBRARIES = [*NETWORK, "data", "attacks", "learning"]
STORED_WORK = ["runs", "building", "loading"]
JOBS = ["planning", "evaluation", "training", "interop"]
ORDER = [*BASE, *LIBRARIES, *STORED_WORK, *JOBS, "sweep", "report", "cli", "main"]
"""A package imports only those before it."""
PACKAGE = ROOT / "sr_jax"
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"
}


def imports(module):
    """The package's modules that `module` imports, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("sr_jax."))
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if name.startswith("sr_jax.") and name != "sr_jax.__version__":
                    yield name if name in MODULES or node.module == "sr_jax" else node.module


# These two only pass on names that the manual shows, and nothing in the package uses them.
PASSED_ON = {
    "sr_jax.runs.loading": "sr_jax.loading",
    "sr_jax.data": "sr_jax.building",
}
GRAPH = {
    module: {name for name in imports(module) if not name.startswith(PASSED_ON.get(module, "-"))}
    for module in MODULES
}


def test_imports_go_one_way():
    def place(module):
        return ORDER.index(module.split(".")[1])

    assert not [
        (module, other)
        for module in GRAPH
        for other in GRAPH[module]
        if place(other) > place(module)
    ]


def test_no_modules_import_each_other():
    # A cycle raises, and is named.
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


def test_the_libraries_know_nothing_of_configs():
    for module, imported in GRAPH.items():
        if module.split(".")[1] in LIBRARIES:
            assert not [name for name in imported if name.startswith("sr_jax.config")], module


def test_a_layer_and_an_attack_work_without_configs_data_or_runs():
    script = """
import sys
import sr_jax.layers, sr_jax.routing, sr_jax.attacks
print(*{name.split(".")[1] for name in sys.modules if name.startswith("sr_jax.")})
print(*{"ml_collections", "orbax", "tensorflow_datasets"} & set(sys.modules))
"""
    ours, theirs = finish(start(python=("-c", script))).out.splitlines()
    assert set(ours.split()) <= {*BASE, *NETWORK, "attacks"} - {"config"}
    assert theirs == ""


def test_only_the_upgrade_knows_of_earlier_releases():
    for module, file in MODULES.items():
        names_a_release = re.search(r"85ec4b2|c24e6d2|1c7989a|\b0\.[123]\.0\b", file.read_text())
        assert bool(names_a_release) == (module == "sr_jax.runs.upgrade"), module


@pytest.mark.parametrize("name", sorted(file.parent.name for file in PACKAGE.glob("*/__init__.py")))
def test_a_package_says_what_is_public(name):
    namespace = {}
    exec(f"from sr_jax.{name} import *", namespace)
    assert set(vars(importlib.import_module(f"sr_jax.{name}"))["__all__"]) <= set(namespace)


def test_the_networks_files_do_not_know_their_platform():
    readable = [
        module for module in GRAPH if module.split(".")[1] in ("routing", "layers", "models")
    ]
    used = set(itertools.chain.from_iterable(GRAPH[module] for module in readable))
    assert not [
        module
        for module in used
        if module.startswith(("sr_jax.kernels.", "sr_jax.runtime.devices"))
    ]


def test_file_names_are_plain():
    assert not [module for module in MODULES if "._" in module]


def test_help_needs_no_jax():
    script = (
        "import sys, sr_jax.main; sr_jax.cli.arguments.parse(['eval', "
        "'x']); print('jax' in sys.modules)"
    )
    assert finish(start(python=("-c", script))).out == "False\n"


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


def test_the_config_accepts_exactly_the_names_that_the_libraries_have():
    assert set(model_names.ROUTINGS) == set(routing.BUILT_IN)
    assert set(fields.BACKBONES) == set(backbones.BUILT_IN)
    assert set(fields.LOSSES) == set(classification.BUILT_IN)
    assert set(fields.OPTIMIZERS) == set(transformations.BUILT_IN)
    assert set(fields.SCHEDULES) == set(schedules.BUILT_IN)
    assert set(fields.DATA_SETS) == {*builtin.SETS, "custom"}
