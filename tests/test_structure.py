import ast
import graphlib
import importlib
import itertools

import pytest

from tests.support import ROOT, finish, start

ORDER = [
    "errors",
    "types",
    "numerics",
    "runtime",
    "config",
    "kernels",
    "initializers",
    "routing",
    "layers",
    "losses",
    "models",
    "data",
    "attacks",
    "runs",
    "evaluation",
    "training",
    "interop",
    "sweep",
    "report",
    "cli",
    "main",
]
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


GRAPH = {module: set(imports(module)) for module in MODULES}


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


def test_at_most_seven_modules_are_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 7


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
        if module.startswith(("sr_jax.kernels.", "sr_jax.runtime.parallel"))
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
