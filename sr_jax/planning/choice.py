"""Decides how a run computes on this machine: its routing's form, compiler options and devices.

The candidates differ in speed and in the last bits of their results. Each is tried before it is
used, and the verdict is remembered, so that two runs with the same seed on one machine still give
the same bits.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sr_jax.errors import UserError
from sr_jax.kernels import platforms, xla_routing
from sr_jax.learning import Task
from sr_jax.models.classifier import Classifier
from sr_jax.planning import candidate_trials, trial_process
from sr_jax.planning.candidate_trials import Verdict
from sr_jax.runtime import console
from sr_jax.runtime.devices import Device, DeviceGroup
from sr_jax.types import Json

SHORT_RUN_FLOPS = 1e13
"""In a run with fewer FLOPs, a trial takes longer than it would save.

This is about one epoch of CIFAR-10.
"""
FLOPS_PER_DEVICE = 5e10
"""Another accelerator helps only if it gets this many FLOPs of each step.

The reason is that exchanging gradients takes time.
"""
LEAST_GAIN = 0.03
"""A candidate must save this share of the time, so that noise does not decide."""

# The list replaces XLA's own, so it repeats the kinds of operation that XLA puts into CUDA graphs
# by default.
_IN_CUDA_GRAPHS = (
    "CONVOLUTION,CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
)
COMPILER_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpu": ("CUDA graphs for the convolutions", {"xla_gpu_enable_command_buffer": _IN_CUDA_GRAPHS}),
}
"""For each platform, a name and the compiler's options that are worth a trial.

They are faster on some machines, and slower or broken on others.
"""

_Attempt = Callable[[str, trial_process.Trial], Verdict]


class Choice(NamedTuple):
    """How the train step is built: a `model.implementation`, and options for `jax.jit`."""

    implementation: str
    compiler_options: dict[str, Any]


def devices_that_help(group: DeviceGroup, batch_size: int, step_flops: float) -> DeviceGroup:
    """The first devices of `group`, as many as can share a batch equally with enough work for each.

    Several hosts, or several simulated CPU devices, exist only because the user asked for them, so
    all are kept.
    """
    if group.devices[0].platform == "cpu" or group.spans_hosts:
        return group
    available = len(group.devices)
    most = min(max(int(step_flops / FLOPS_PER_DEVICE), 1), available)
    count = max(count for count in range(1, most + 1) if batch_size % count == 0)
    if count < available:
        console.say(
            f"Using {count} of the {available} devices, because a batch of {batch_size} would not "
            "keep more of them busy with equal shares. Raise train.batch_size, or name a number "
            "with --devices."
        )
    return DeviceGroup(group.devices[:count])


def recorded_in(environment: Json, group: DeviceGroup) -> Choice | None:
    """What an unfinished run has used so far, unless its devices or JAX have changed since."""
    then = (
        environment.get("device_kind"),
        environment.get("device_count"),
        environment.get("versions", {}).get("jax"),
    )
    if then != (group.devices[0].device_kind, len(group.devices), jax.__version__):
        return None
    choice = Choice(environment["implementation"], environment.get("compiler_options", {}))
    # A run's folder is data. It may name one of our candidates, but it cannot pass options of its
    # own to the compiler.
    known_options = [{}, *(options for _, options in COMPILER_OPTIONS.values())]
    is_known_form = choice.implementation in ("fast", "plain", "pallas")
    return choice if is_known_form and choice.compiler_options in known_options else None


def choose(
    task: Task,
    group: DeviceGroup,
    *,
    asked: str,
    train_flops: float,
    deterministic: bool = False,
    recorded: Choice | None = None,
    may_try_here: bool = False,
) -> Choice:
    """How to train `task`. Every host gets the same answer.

    Args:
      task: in any implementation.
      group: the devices that will train.
      asked: `model.implementation`. Only `auto` leaves anything to choose.
      train_flops: the arithmetic of the whole run.
      deterministic: choose nothing by timing, so that other machines choose the same.
      recorded: what the run has used so far. It is kept, so that resuming is exact.
      may_try_here: a trial that no second process can run may run in this one, which it could end.

    Raises:
      UserError: if `pallas` was asked for, and its kernels fail on this device.
    """
    network, device = task.network, group.local[0]
    batch_shape = (task.batch_size // len(group.devices), *task.image_shape)
    if asked == "pallas":
        group.from_leader(_require_right_kernels, network, batch_shape, device)
    if asked != "auto":
        return Choice(asked, {})
    if recorded:
        return recorded
    if deterministic or train_flops < SHORT_RUN_FLOPS:
        return Choice("fast", {})

    def measure() -> Choice:
        # The next run with this seed might then choose otherwise.
        if not trial_process.can_remember():
            return Choice("fast", {})
        attempt = functools.partial(
            trial_process.verdict_of, device=device, may_try_here=may_try_here
        )
        form = _fastest_form(network, batch_shape, attempt)
        # A trial on one device says nothing of an option's effect on collectives.
        if len(group.devices) > 1:
            return Choice(form, {})
        alone = network.clone(implementation=form, axis_name=None)
        return Choice(form, _faster_options(alone, batch_shape, attempt))

    return group.from_leader(measure)


def _fastest_form(network: Classifier, batch_shape: tuple[int, ...], attempt: _Attempt) -> str:
    if platforms.tuning() != platforms.ACCELERATOR:  # A CPU can only interpret the Pallas kernels.
        return "fast"
    layers = _layers_with_kernels(network, batch_shape)
    if not layers:
        return "fast"

    def verdict(form: str) -> Verdict:
        trial = functools.partial(candidate_trials.try_form, layers, form, network.precision)
        return attempt(f"model.implementation={form}", trial)

    fast = verdict("fast")
    if fast.failure and fast.is_final:
        console.say(
            f"Using model.implementation=plain. The fast form cannot be used here: {fast.failure}."
        )
        return "plain"
    return "pallas" if _is_better("model.implementation=pallas", verdict("pallas")) else "fast"


def _layers_with_kernels(
    network: Classifier, batch_shape: tuple[int, ...]
) -> list[candidate_trials.RoutingCall]:
    """Tells the user why, if there are none in a network that routes."""
    layers = candidate_trials.layers_with_kernels(network, batch_shape)
    if network.plan and not layers:
        reason = (
            xla_routing.why_no_kernels(network.pose_size) or "none applies to its routing layers"
        )
        console.say(f"This model runs the fast form, without Pallas kernels, because {reason}.")
    return layers


def _faster_options(
    network: Classifier, batch_shape: tuple[int, ...], attempt: _Attempt
) -> dict[str, Any]:
    name, options = COMPILER_OPTIONS.get(jax.default_backend(), ("", {}))
    user_has_set_one = any(option in os.environ.get("XLA_FLAGS", "") for option in options)
    if not options or user_has_set_one:
        return {}
    verdict = attempt(
        name, functools.partial(candidate_trials.try_options, network, batch_shape, options)
    )
    return options if _is_better(name, verdict) else {}


def _is_better(name: str, verdict: Verdict) -> bool:
    """Whether the candidate is correct and faster. It prints the decision and the reason."""
    if verdict.failure:
        console.say(f"Not using {name}: {verdict.failure}.")
        return False
    is_faster = verdict.seconds < (1 - LEAST_GAIN) * verdict.usual_seconds
    times = (
        f"{1000 * verdict.seconds:.3g} ms with it, and {1000 * verdict.usual_seconds:.3g} ms "
        "without"
    )
    console.say(f"{'Using' if is_faster else 'Not using'} {name}: its trial took {times}.")
    return is_faster


def _require_right_kernels(
    network: Classifier, batch_shape: tuple[int, ...], device: Device
) -> None:
    layers = _layers_with_kernels(network, batch_shape)
    if not layers:
        return
    trial = functools.partial(candidate_trials.try_form, layers, "pallas", network.precision)
    verdict = trial_process.verdict_of(
        "model.implementation=pallas", trial, device, may_try_here=True
    )
    if verdict.failure:
        raise UserError(
            f"model.implementation=pallas cannot be used on this device: {verdict.failure}. Use "
            "model.implementation=auto, which has the same weights."
        )
    console.say("The Pallas kernels agree with the plain form on this device.")
