"""A model's size and cost, and whether it fits."""

import errno
import functools
import pickle
import subprocess
import sys
import time

import filelock
import jax
import jax.numpy as jnp
import pytest
from etils import epath

from sr_jax.errors import RunBusy
from sr_jax.kernels import platforms
from sr_jax.models.classifier import Classifier, variable_shapes
from sr_jax.planning import cost, trial_process
from sr_jax.planning.candidate_trials import Verdict
from sr_jax.runtime import buckets, locks, memory
from tests.support import cli_json, finish, flags, refusal, start


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b,
        lambda a, b: jnp.einsum("ij,jk->ik", a, b),
        lambda a, b: (a[:, :, None] * b).sum(axis=1),
        lambda a, b: (a[:, :, None] * b).transpose(0, 2, 1).reshape(-1, 5).sum(axis=1),
    ],
    ids=["matmul", "einsum", "sum", "rearranged"],
)
def test_a_product_costs_the_same_however_it_is_spelt(product):
    program = jax.make_jaxpr(product)(jnp.ones((3, 5)), jnp.ones((5, 7)))
    assert cost.multiply_adds(program.jaxpr) == 3 * 5 * 7


def test_the_size_is_the_classifiers_without_its_decoder():
    def parameters(changes):
        changes = {"model.head": "dynamic", **changes}
        return cli_json("plan", "--config=digits_sr", *flags(changes))["parameters"]

    assert parameters({"train.reconstruction": 0.1}) == parameters({})


@pytest.mark.parametrize(
    "changes",
    [
        {"model.capsules": 4096, "model.depth": 2},
        {"model.layers": '[{"capsules":4096,"pose_size":1024},{"capsules":4096,"kernel":64},{}]'},
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_before_any_trial(changes, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "on_host", lambda: 3 << 30)
    monkeypatch.setattr(trial_process, "verdict_of", lambda *_, **__: pytest.fail("it was tried"))
    words = [f"--config.{name}={value}" for name, value in changes.items()]
    assert "of memory" in refusal("--config=digits_sr", f"--workdir={tmp_path}/run", *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
@pytest.mark.skipif(not memory._OWN_GROUPS.exists(), reason="only Linux has control groups")
def test_the_memory_limit_of_a_slurm_job_is_seen(line, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(line)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.on_host() < 1000


def test_on_a_mount_without_file_locks_a_killed_jobs_lock_expires(tmp_path, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", no_locks)
    monkeypatch.setattr(buckets, "LEASE_SETTLE_SECONDS", 0)
    folder = epath.Path(tmp_path)
    with locks.exclusive(folder):
        left_behind = (tmp_path / ".lock").read_bytes()
    (tmp_path / ".lock").write_bytes(left_behind)
    with pytest.raises(RunBusy), locks.exclusive(folder):
        pass
    monkeypatch.setattr(buckets, "LEASE_SECONDS", 0)
    with locks.exclusive(folder):
        assert (tmp_path / ".lock").read_bytes() != left_behind


@pytest.mark.parametrize("head", ["self", "dynamic", "em"])
def test_every_product_of_the_backward_pass_has_the_precision_that_was_asked_for(head):
    network = Classifier(
        3, backbone="convnet", channels=2, capsules=2, head=head, depth=2, precision="high"
    )
    images = jnp.ones((2, 16, 16, 1))
    with platforms.tracing_for("gpu"):
        variables = variable_shapes(network, images.shape[1:])
        gradient = jax.grad(lambda variables: network.apply(variables, images).sum())
        program = jax.jit(gradient).trace(variables).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert not [line for line in products if "HIGH" not in line]


def test_a_verdict_of_the_command_line_serves_a_python_caller(monkeypatch):
    trial, device = functools.partial(Verdict, None), jax.devices()[0]
    monkeypatch.setenv("XLA_FLAGS", "")
    in_python = trial_process._key(trial, device)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    assert trial_process._key(trial, device) == in_python
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0")
    assert trial_process._key(trial, device) != in_python


@pytest.mark.slow
def test_a_trial_ends_with_its_parent(tmp_path):
    """Whatever ends the parent closes the child's standard input."""
    trial = functools.partial(time.sleep, 600)
    answer = tmp_path / "verdict.json"
    command = [sys.executable, "-m", trial_process.__name__, answer]
    request = pickle.dumps((trial, {}, jax.devices()[0].device_kind))
    assert subprocess.run(command, input=request, timeout=300).returncode == 1
    assert not answer.exists() or not answer.read_text()


@pytest.mark.slow
def test_a_broken_tensorflow_does_not_stop_a_built_in_data_set(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('it does not fit this NumPy')")
    assert "parameters" in finish(start("plan", "--config=mnist_sr", cwd=tmp_path)).out
