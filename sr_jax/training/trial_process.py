"""Runs a trial in a process of its own, and remembers its verdict on this machine.

A kernel that faults leaves a GPU unusable for the rest of the process, and a compiler may abort. No
`except` helps against either, so the process that trains never runs a candidate that has not
passed.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import filelock
import jax

from sr_jax import __version__, kernels
from sr_jax.runtime import console, process, storage
from sr_jax.runtime.parallel import Device
from sr_jax.training.trials import Verdict

Trial = functools.partial[Verdict]
"""A function of `sr_jax.training.trials`, with its arguments."""

_TIME_LIMIT_SECONDS = 900
_JAX_SETTINGS = ("jax_default_matmul_precision", "jax_enable_x64")
_NOT_TRIED = Verdict(
    "it could not be tried in a second process. Run `sr-jax plan --measure` once with this "
    "config, to try it there",
    is_final=False,
)


def can_remember() -> bool:
    """Whether verdicts can be stored."""
    with contextlib.suppress(OSError):
        storage.cache_folder("trials").mkdir(parents=True, exist_ok=True)
    return os.access(storage.cache_folder("trials"), os.W_OK)


def verdict_of(name: str, trial: Trial, device: Device, may_try_here: bool = False) -> Verdict:
    """Runs `trial` on `device`, or returns the verdict that is stored for this kind of device and
    software.

    Args:
      name: of the candidate, for the message.
      trial: cloudpickle must be able to pickle it.
      device: where it runs.
      may_try_here: if no second process can open the device, as on a TPU, run the trial in this
        one.
    """
    file = storage.cache_folder("trials") / f"{_key(trial, device)}.json"
    with contextlib.ExitStack() as held:
        # The lock makes runs that start together wait for one trial, and so they all choose alike.
        with contextlib.suppress(OSError, ValueError, TypeError):
            held.enter_context(filelock.FileLock(file.with_suffix(".lock")))
            return Verdict(**json.loads(file.read_bytes()))
        console.say(f"Trying {name}. This is done once for each model on a machine.")
        verdict = _NOT_TRIED if device.platform == "tpu" else _in_a_new_process(trial, device)
        if verdict is _NOT_TRIED and may_try_here:
            with jax.default_device(device):
                verdict = _attempt(trial)
        if verdict.is_final:
            with contextlib.suppress(OSError):
                file.write_text(json.dumps(verdict._asdict()))
        return verdict


def _key(trial: Trial, device: Device) -> str:
    sources = b"".join(
        file.read_bytes() for file in sorted(Path(kernels.__file__).parent.rglob("*.py"))
    )
    versions = (__version__, jax.__version__, jax.lib.__version__, device.client.platform_version)
    settings = [getattr(jax.config, name) for name in _JAX_SETTINGS], os.environ.get("XLA_FLAGS")
    facts = (trial.func.__name__, trial.args, device.device_kind, versions, settings)
    return hashlib.sha256(repr(facts).encode() + sources).hexdigest()[:32]


def _attempt(trial: Trial) -> Verdict:
    try:
        return trial()
    except Exception as error:  # Each compiler and runtime has errors of its own.
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return Verdict("it ran out of memory", is_final=False)
        first_line = str(error).strip().partition("\n")[0][:200]
        return Verdict(f"it failed with {type(error).__name__}: {first_line}")


def _in_a_new_process(trial: Trial, device: Device) -> Verdict:
    settings = {name: getattr(jax.config, name) for name in _JAX_SETTINGS}
    if device.platform == "gpu":
        settings["jax_cuda_visible_devices"] = str(device.local_hardware_id)
    try:
        request = cloudpickle.dumps((trial, settings, device.device_kind))
    except (pickle.PicklingError, TypeError):  # A user's part may hold an open file or a lock.
        return _NOT_TRIED
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # This process may already hold three quarters of a GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "verdict.json")
        command = [sys.executable, "-P", "-m", __name__, str(answer)]
        try:
            ended = subprocess.run(
                command,
                input=request,
                env=environment,
                capture_output=True,
                timeout=_TIME_LIMIT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Verdict(f"it did not finish in {_TIME_LIMIT_SECONDS // 60} minutes")
        if not answer.exists():
            return _NOT_TRIED
        if text := answer.read_text():
            return Verdict(**json.loads(text))
    # SIGKILL comes from outside, usually because the host's memory is full.
    is_final = ended.returncode != -signal.SIGKILL
    return Verdict(f"it ended its process with exit code {ended.returncode}", is_final=is_final)


def _serve(answer: Path) -> None:
    """The new process.

    `answer` is missing until the device works, and then empty until the trial has ended.
    """
    process.configure()
    # It comes from the parent process, never from a file.
    trial, settings, device_kind = pickle.load(sys.stdin.buffer)
    for name, value in settings.items():
        jax.config.update(name, value)
    if jax.device_put(0).device.device_kind == device_kind:
        answer.touch()
        answer.write_text(json.dumps(_attempt(trial)._asdict()))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
