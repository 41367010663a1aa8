"""Runs a trial in a process of its own, and remembers its verdict on this machine.

A kernel that faults leaves a GPU unusable for the rest of the process, and a compiler may abort. No
`except` helps against either, so the process that trains never runs a candidate that has not
passed.

Only a trial that ran to its end is remembered. Any other failure may be the machine's, as when a
card is busy.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import cloudpickle
import jax

from sr_jax import __version__, kernels
from sr_jax.errors import UserError
from sr_jax.planning.candidate_trials import Verdict
from sr_jax.runtime import console, locks, phrases, process, storage
from sr_jax.runtime.devices import Device

Trial = functools.partial[Verdict]
"""A function of `candidate_trials`, with its arguments."""

_TIME_LIMIT_SECONDS = 900
_JAX_SETTINGS = ("jax_default_matmul_precision", "jax_enable_x64")
_NOT_TRIED = Verdict(
    "it could not be tried in a second process. Run `sr-jax plan --measure` once with this "
    "config, to try it there",
    is_final=False,
)


def can_remember() -> bool:
    """Whether verdicts can be stored."""
    return storage.writable_cache_folder("trials") is not None


def verdict_of(name: str, trial: Trial, device: Device, may_try_here: bool = False) -> Verdict:
    """Runs `trial` on `device`, unless a verdict is stored for such a device and this software.

    Args:
      name: of the candidate, for the message.
      trial: cloudpickle must be able to pickle it.
      device: where it runs.
      may_try_here: if no second process can open the device, as on a TPU, run the trial in this
          one.
    """
    folder = storage.locate(storage.cache_folder("trials") / _key(trial, device))
    file = folder / "verdict.json"

    def look_up_or_try() -> Verdict:
        with contextlib.suppress(UserError, TypeError):  # It is missing or damaged.
            return Verdict(**storage.read_json(file))
        console.say(f"Trying {name}. This is done once for each model on a machine.")
        verdict = _NOT_TRIED if device.platform == "tpu" else _in_a_new_process(trial, device)
        if verdict is _NOT_TRIED and may_try_here:
            with jax.default_device(device):
                verdict = _attempt(trial)
        if verdict.is_final:
            with contextlib.suppress(UserError):
                storage.write_json(file, verdict._asdict())
        return verdict

    def under_lock() -> Verdict:
        """Runs that start together wait for one trial, and so they all choose alike."""
        with locks.exclusive(folder):
            return look_up_or_try()

    return locks.in_turn(folder, under_lock) if can_remember() else look_up_or_try()


def _key(trial: Trial, device: Device) -> str:
    sources = b"".join(
        file.read_bytes() for file in sorted(Path(kernels.__file__).parent.rglob("*.py"))
    )
    versions = (__version__, jax.__version__, jax.lib.__version__, device.client.platform_version)
    settings = [getattr(jax.config, name) for name in _JAX_SETTINGS]
    # The command line adds a flag for the CPU, which a program that calls `train` does not have.
    flags = [
        flag for flag in os.environ.get("XLA_FLAGS", "").split() if not flag.startswith("--xla_cpu")
    ]
    facts = (trial.func.__name__, trial.args, device.device_kind, versions, settings, flags)
    return hashlib.sha256(repr(facts).encode() + sources).hexdigest()[:32]


def _attempt(trial: Trial) -> Verdict:
    try:
        return trial()
    except Exception as error:  # Each compiler and runtime has errors of its own.
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return Verdict("it ran out of memory", is_final=False)
        return Verdict(
            f"it failed with {type(error).__name__}: {phrases.first_line(error)[:200]}",
            is_final=False,
        )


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
        # Leaving this block closes the child's standard input, which ends the child.
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            bufsize=0,
        ) as child:
            try:
                assert child.stdin
                child.stdin.write(request)
                child.wait(_TIME_LIMIT_SECONDS)
            except BrokenPipeError:
                return _NOT_TRIED
            except subprocess.TimeoutExpired:
                child.kill()
                return Verdict(
                    f"it did not finish in {_TIME_LIMIT_SECONDS // 60} minutes", is_final=False
                )
        if not answer.exists():
            return _NOT_TRIED
        if not answer.read_text():
            return Verdict(
                f"it ended its process with exit code {child.returncode}", is_final=False
            )
        return Verdict(**json.loads(answer.read_text()))


def _serve(answer: Path) -> None:
    """The new process.

    `answer` is missing until the device works, and then empty until the trial has ended.
    """
    process.configure()
    # It comes from the parent process, never from a file.
    trial, settings, device_kind = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for name, value in settings.items():
        jax.config.update(name, value)
    if jax.device_put(0).device.device_kind == device_kind:
        answer.touch()
        answer.write_text(json.dumps(_attempt(trial)._asdict()))


def _end_with_parent() -> None:
    """However the parent ends, the system then closes its end of our standard input."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
