"""The CPU kernels under JAX's transformations, on other processors, and where they cannot run."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sr_jax.kernels import cpu_interface
from sr_jax.kernels.cpu import bridge, compiler
from sr_jax.models import Classifier
from tests.support import ROOT, assert_close, finish, start

HEADS = [
    "self",
    pytest.param("dynamic", marks=pytest.mark.slow),
    pytest.param("inverted_attention", marks=pytest.mark.slow),
]


def two_forms(head="self", train=False):
    """A small network's loss as a function of its images, by kernels and by the plain form; and
    four images.
    """
    network = Classifier(
        3,
        backbone="one_conv",
        channels=4,
        capsules=2,
        head=head,
        depth=2,
        iterations=2,
        pose_size=4,
    )
    images = np.random.default_rng(0).random((4, 11, 11, 1), np.float32)
    shapes = jax.eval_shape(network.init, jax.random.key(0), images)
    random = np.random.default_rng(1)
    variables = jax.tree.map(lambda x: 0.3 * random.standard_normal(x.shape, np.float32), shapes)
    variables["batch_stats"] = jax.tree.map(lambda x: 1 + np.abs(x), variables["batch_stats"])

    def loss_of(implementation):
        form = network.clone(implementation=implementation)
        return lambda x: form.apply(variables, x, train, mutable=["batch_stats"])[0][:, 0].sum()

    return loss_of("fast"), loss_of("plain"), images


def calls_kernels(function, *inputs):
    return "custom_call @sr_jax_" in jax.jit(function).lower(*inputs).as_text()


def test_the_kernels_are_the_default_in_float32_only():
    fast, plain, images = two_forms()
    assert calls_kernels(fast, images)
    assert not calls_kernels(plain, images)
    with jax.enable_x64(True):
        assert not calls_kernels(fast, images.astype(np.float64))


def test_an_attack_computes_no_gradient_for_the_weights():
    fast, _, images = two_forms()
    text = jax.jit(jax.grad(fast)).lower(images).as_text()
    assert "input_gradient" in text
    assert "weights_gradient" not in text


@pytest.mark.parametrize("head", HEADS)
def test_a_gradient_can_be_mapped_and_differentiated_again(head):
    def curvature(loss):
        return jax.jit(jax.vmap(jax.grad(lambda x: jnp.square(jax.grad(loss)(x)).sum())))

    fast, plain, images = two_forms(head, train=True)
    stacked = np.stack([images, 1 - images])
    assert_close(curvature(fast)(stacked), curvature(plain)(stacked), 1e-4)


@pytest.mark.slow
def test_a_product_with_the_hessian_and_a_jacobian():
    def both(loss, x):
        return jax.jvp(jax.grad(loss), (x,), (x,))[1], jax.jacrev(
            lambda x: jnp.stack([loss(x), loss(x / 2)])
        )(x)

    fast, plain, images = two_forms()
    assert_close(*(jax.jit(both, static_argnums=0)(loss, images) for loss in (fast, plain)), 1e-4)


def test_an_exported_program_and_its_gradient_hold_no_kernel():
    fast, plain, images = two_forms()
    function = jax.jit(jax.value_and_grad(fast))
    function(images)  # The export then starts from a trace that has kernels.
    exported = jax.export.export(function)(images)
    assert "sr_jax_" not in exported.mlir_module().replace("sr_jax/", "")
    assert_close(exported.call(images), jax.jit(jax.value_and_grad(plain))(images), 1e-5)


@pytest.mark.slow
def test_without_jit_and_in_a_loop():
    fast, plain, images = two_forms()
    expected = jax.jit(jax.grad(plain))(images)
    with jax.disable_jit():
        assert_close(jax.grad(fast)(images), expected, 1e-5)
    assert_close(jax.lax.map(jax.grad(jax.checkpoint(fast)), images[None])[0], expected, 1e-5)


def test_threads_share_the_kernels_and_get_the_same_bits():
    fast, _, images = two_forms()
    gradient, images = jax.jit(jax.grad(fast)), np.tile(images, (200, 1, 1, 1))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: np.asarray(gradient(images)).tobytes(), range(40)))
    assert len(set(results)) == 1


@pytest.mark.slow
def test_on_several_cpu_devices():
    script = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from tests.kernels.test_cpu_in_jax import assert_close, two_forms
fast, plain, images = two_forms()
expected = jax.jit(jax.grad(plain))(images)
halves = images.reshape(2, 2, *images.shape[1:])
assert_close(np.concatenate(jax.pmap(jax.grad(fast))(halves)), expected, 1e-5)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    rows = jax.P("batch")
    sharded = jax.device_put(images, jax.NamedSharding(mesh, rows))
    mapped = jax.shard_map(jax.grad(fast), mesh=mesh, in_specs=rows, out_specs=rows)
    assert_close(np.asarray(jax.jit(mapped)(sharded)), expected, 1e-5)
    if kind == jax.sharding.AxisType.Auto:
        assert_close(np.asarray(jax.jit(jax.grad(fast))(sharded)), expected, 1e-5)
"""
    finished = finish(start(python=("-c", script)))
    assert finished.code == 0, finished.err


def test_an_unknown_jax_gets_xlas_form_and_says_so_once(monkeypatch, capsys, request):
    monkeypatch.setattr(cpu_interface, "version", lambda: (1, 0))
    cpu_interface.is_known.cache_clear()
    request.addfinalizer(cpu_interface.is_known.cache_clear)
    fast, plain, images = two_forms()
    assert not calls_kernels(fast, images)
    assert_close(*(jax.jit(jax.grad(loss))(images) for loss in (fast, plain)), 1e-5)
    assert capsys.readouterr().err.count("the CPU kernels do not know the interface") == 1


def test_a_damaged_cache_costs_only_another_compilation(tmp_path, monkeypatch):
    def twice(number):
        return 2 * number

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.address_of(twice)
    (stored,) = tmp_path.rglob("*twice*.nbc")
    stored.write_bytes(stored.read_bytes()[:100])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiler.address_of(twice))(21) == 42


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read the header")
def test_the_bridge_has_the_offsets_of_this_jaxs_header():
    places = {
        "FRAME_EXTENSION": "CallFrame, extension_start",
        "FRAME_API": "CallFrame, api",
        "FRAME_CONTEXT": "CallFrame, ctx",
        "FRAME_INPUTS": "CallFrame, args.args",
        "FRAME_OUTPUT_COUNT": "CallFrame, rets.size",
        "FRAME_OUTPUTS": "CallFrame, rets.rets",
        "BUFFER_DATA": "Buffer, data",
        "BUFFER_RANK": "Buffer, rank",
        "BUFFER_SHAPE": "Buffer, dims",
        "API_SCHEDULE": "Api, XLA_FFI_ThreadPool_Schedule",
        "EXTENSION_METADATA": "Metadata_Extension, metadata",
        "METADATA_VERSION": "Metadata, api_version.major_version",
        "METADATA_TRAITS": "Metadata, traits",
    }
    lines = ['#include "xla/ffi/api/c_api.h"']
    lines += [
        f"static_assert(offsetof(XLA_FFI_{x}) == {8 * getattr(bridge, name)});"
        for name, x in places.items()
    ]
    lines += [
        f"static_assert(sizeof(XLA_FFI_ThreadPool_Schedule_Args) == {8 * bridge.SCHEDULE_WORDS});"
    ]
    command = ["cc", "-x", "c++", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
    assert cpu_interface.version() in cpu_interface.KNOWN_VERSIONS


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
needs_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="this sets Numba to AVX2")


@pytest.mark.slow
@needs_x86
def test_with_avx2_alone_and_every_index_checked():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-W",
        "error::pytest.PytestUnraisableExceptionWarning",
    ]
    environment = {**os.environ, **AVX2, "NUMBA_BOUNDSCHECK": "1"}
    finished = subprocess.run(
        [*command, "tests/kernels/test_cpu_kernels.py"],
        cwd=ROOT,
        env=environment,
        text=True,
        capture_output=True,
    )
    assert finished.returncode == 0, finished.stdout[-5000:]


@pytest.mark.slow
@needs_x86
def test_the_kernels_compile_for_arm():
    """Numba compiles only for its own machine.

    Arm has AVX2's `LANES`, so LLVM takes that program on to Arm's code.
    """
    script = """
import re, llvmlite.binding as llvm
from sr_jax.kernels.cpu import bridge, compiler, kernel, vectors
from sr_jax.runtime import storage
assert vectors.LANES == 8
storage.writable_cache_folder = lambda name: None  # A cached function has lost its program.
bridge._handler()
for called in kernel.Kernel.by_name.values():
    compiler.address_of(called.entry())
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")
code = []
for function in compiler._compiled:
    module = llvm.parse_assembly(function.inspect_llvm())
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    code.append(arm.emit_assembly(module))
print(len(code) - len(kernel.Kernel.by_name), bool(re.search(r"fmla\\s+v\\d+\\.4s", code[0])))
"""
    environment = {**os.environ, **AVX2}
    finished = subprocess.run(
        [sys.executable, "-c", script], env=environment, text=True, capture_output=True
    )
    # The matrix product, the handler and its helper.
    assert finished.stdout.split() == ["3", "True"], finished.stderr
