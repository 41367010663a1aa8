"""The census, and the GPU kernels in the real compiler, which refuses some code that the
interpreter accepts.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.support import ROOT

PLUGIN = Path(os.environ.get("SR_JAX_CUDA_PLUGIN") or ROOT / ".cuda-plugin")
needs_plugin = pytest.mark.skipif(
    not list(PLUGIN.glob(f"jax_cuda13_plugin-{jax.__version__}.*"))
    or jax.__version_info__ < (0, 12),
    reason="needs the CUDA plug-in for this JAX, which `make census` installs",
)


def run_json(*arguments):
    environment = {**os.environ, "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    command = [sys.executable, *arguments]
    finished = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout)


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize(
    # A shape is: layer, rows, children, parents, pose size, dtype and precision.
    ("card", "name", "other_shapes"),
    [
        ("h100", "em", [("self", 3, 5, 3, 4, "bfloat16", "highest")]),
        ("a100", "dynamic", [("self classes", 67, 37, 10, 9, None, "highest")]),
        # No layer needs more shared memory.
        ("a6000", "self", [("self", 130, 72, 24, 64, None, "highest")]),
        ("rtx6000pro", "self", []),
    ],
)
def test_the_kernels_compile_and_at_the_papers_sizes_fill_the_card_without_spilling(
    card, name, other_shapes
):
    cases = [(card, *shape) for shape in [(name, 1024, 288, 32, 16), *other_shapes]]
    papers, *others = run_json("-m", "tests.kernels.compile_for_card", json.dumps(cases))
    assert sum(kernel["calls"] for kernel in papers) == {"self": 2, "dynamic": 10, "em": 11}[name]
    for kernel in papers:
        assert (kernel["spilled_bytes"], kernel["programs_per_sm"] >= 2, kernel["waves"] > 0.5) == (
            0,
            True,
            True,
        )
        # Each pass reads all poses and weights.
        assert kernel["read_mb"] > 4 * 288 * 16 * (1024 + 32 * 16) / 1e6
    assert all(
        len(kernels) == 2 and min(x["programs_per_sm"] for x in kernels) >= 1 for kernels in others
    )


@pytest.fixture
def census(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmark")
    import census

    return census


def test_the_census_counts_loops_slices_and_waits(census):
    text = """
%cut (p: f32[100]) -> f32[10] {
  %p = f32[100]{0} parameter(0)
  ROOT %s = f32[10]{0} slice(%p), slice={[0:10]}
}
%body (q: f32[100]) -> f32[100] {
  %q = f32[100]{0} parameter(0)
  %part = f32[10]{0} fusion(%q), kind=kLoop, calls=%cut
  ROOT %half = bf16[100]{0} convert(%q)
}
ENTRY %main (x: f32[100]) -> f32[100] {
  %x = f32[100]{0} parameter(0)
  %known = f32[100]{0} while(%x), condition=%c, body=%body, \
backend_config={"known_trip_count":{"n":"3"}}
  ROOT %unknown = f32[100]{0} while(%known), condition=%c, body=%body
}
"""
    launches, moved, waits = census.census_cards.count(text)
    assert (launches.total(), moved.total(), waits) == (4 * 2, 4 * (40 + 40 + 400 + 200), 1)


@needs_plugin
@pytest.mark.slow
def test_the_census_counts_a_real_train_step():
    flags = ["--card=a6000", "--only=SR-1", "--implementation=pallas", "--dtype=float32", "--json"]
    (row,) = run_json("experiments/benchmark/census.py", *flags)["steps"]
    assert (row["card"], row["host_waits"], len(row["kernels"])) == ("a6000", 0, 2)


def test_the_census_in_the_docs_is_the_stored_one(census):
    assert census.render(json.loads(census.RESULTS.read_text())) in census.PAGE.read_text()
