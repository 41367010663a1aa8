"""The GPU kernels in JAX's interpreter, and their lowering.

`test_pallas_compiler` uses the real compiler.
"""

import types

import jax
import jax.numpy as jnp
import pytest

from sr_jax.kernels import platforms, why_no_kernels
from tests.kernels.compile_for_card import shapes_of
from tests.kernels.forms import LAYERS, make, random_case, results, with_gradients
from tests.support import assert_close

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the GPU kernels need JAX 0.11.2", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from sr_jax.kernels.pallas.cards import current
from sr_jax.kernels.pallas.gpu_tiles import Stream

AMPERE, HOPPER, BLACKWELL = "8.6", "9.0", "12.0"


def pretend(monkeypatch, capability, sms=1):
    """Makes the default device look like a card.

    With one SM, small layers loop as much as large ones do.
    """
    card = types.SimpleNamespace(
        compute_capability=capability, core_count=sms, device_kind="a card"
    )
    card.shared_memory_per_block_optin = (227 if capability == HOPPER else 99) << 10
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: card)


def interpreted(monkeypatch, capability, layer, case):
    """A race, a read out of bounds or an endless wait raises an error, and memory starts as NaN."""
    pretend(monkeypatch, capability)
    # The interpreter has neither `mma` nor `cp.async`, so plain operations replace them.
    monkeypatch.setattr(
        plgpu, "mma", lambda total, a, b: total + jnp.dot(a, b, preferred_element_type=total.dtype)
    )
    if capability == AMPERE:
        monkeypatch.setattr(
            plgpu, "copy_gmem_to_smem", lambda source, to, **_: plgpu.store(to, source[...])
        )
        monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda _: None)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        return results(layer, case, "pallas", "gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name", "rows", "children", "parents", "pose_size"),
    [
        (HOPPER, "self", 65, 4, 17, 4),
        (HOPPER, "dynamic", 65, 4, 3, 4),
        (AMPERE, "self", 2, 3, 3, 17),
        (AMPERE, "self", 2, 3, 35, 2),
        (AMPERE, "em", 65, 4, 3, 4),
        (BLACKWELL, "self classes", 2, 19, 3, 4),  # Its gather merges three shares of the children.
    ],
)
def test_awkward_shapes_equal_the_plain_form(
    monkeypatch, capability, name, rows, children, parents, pose_size
):
    layer = make(name, parents, min(pose_size, 5), iterations=2)
    case = random_case(layer, rows, children, pose_size)
    with jax.default_matmul_precision("highest"):
        found = interpreted(monkeypatch, capability, layer, case)
    assert_close(found, results(layer, case, "plain"), 1e-4 if name == "em" else 3e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name", "pose_size"), [(AMPERE, "em", 4), (HOPPER, "dynamic", 3)]
)
def test_a_shared_class_layer_equals_the_plain_form(monkeypatch, capability, name, pose_size):
    layer = make(f"{name} classes", 3, 4, iterations=2, shared_over=(1, 2))
    case = random_case(layer, 3, 8, pose_size)
    with jax.default_matmul_precision("highest"):
        found = interpreted(monkeypatch, capability, layer, case)
    assert_close(found, results(layer, case, "plain"), 1e-4 if name == "em" else 3e-6)


@pytest.mark.slow
def test_bfloat16(monkeypatch):
    layer = make("self", 3, 4, dtype=jnp.bfloat16)
    case = random_case(layer, 3, 4, 4)
    found, plain = interpreted(monkeypatch, AMPERE, layer, case), results(layer, case, "plain")
    assert_close(found[1], plain[1], 1e-4)  # Both forms round the same operands.
    assert_close(found[0], plain[0], 2**-6)


@pytest.mark.parametrize(("steps", "stages"), [(1, 3), (3, 3), (7, 3), (4, 2), (4, 1)])
def test_a_stream_without_tma_waits_for_the_right_copies(monkeypatch, steps, stages):
    """In this model of `cp.async`, a copy arrives as late as the waits allow."""
    pretend(monkeypatch, AMPERE)
    in_flight, memory = [], {}

    def wait(most):
        while len(in_flight) > most:
            memory.update([in_flight.pop(0)])

    monkeypatch.setattr(
        plgpu, "copy_gmem_to_smem", lambda step, place, **_: in_flight.append((place, int(step)))
    )
    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", wait)
    buffers = [
        types.SimpleNamespace(shape=(stages,), at=[(name, k) for k in range(stages)])
        for name in "ab"
    ]
    stream = Stream(current(), steps, lambda step: (step, step), buffers, None)
    with jax.disable_jit():
        stream.start()
        for step in range(steps):
            assert [memory[place] for place in stream.wait(step)] == [step, step]
            assert len(in_flight) == (2 * (stages - 1) if step + stages <= steps else 0)
            stream.release(step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name"), [*((AMPERE, x) for x in LAYERS), (HOPPER, "self"), (BLACKWELL, "self")]
)
def test_the_kernels_lower_for_a_gpu(monkeypatch, capability, name):
    """This needs no CUDA plug-in.

    CI also runs it on JAX 0.11.2, the oldest version that gets the kernels.
    """
    pretend(monkeypatch, capability, sms=84)
    layer = make(name, 10, implementation="pallas", iterations=2)
    with platforms.tracing_for("gpu"):
        traced = with_gradients(layer).trace(*shapes_of(layer, 128, 72, 16))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == {"dynamic": 6, "em": 7}.get(name, 2)


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_other_cards_get_the_whole_batch_form(monkeypatch, capability):
    pretend(monkeypatch, capability)
    layer = make("self", 3, 4)
    case = random_case(layer, 5, 20, 4)
    with platforms.tracing_for("gpu"):
        assert "Ampere" in why_no_kernels()
        texts = [
            with_gradients(layer.clone(implementation=i)).lower(*case).as_text()
            for i in ("pallas", "fast")
        ]
    assert texts[0] == texts[1]
