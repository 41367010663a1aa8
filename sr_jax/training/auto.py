"""Decides how a run computes on this machine: the form of its routing, the compiler's options, and
its devices.

The candidates differ in speed and in the last bits of their results. Each is tried before it is
used, and the verdict is remembered, so that two runs with the same seed on one machine still give
the same bits.
"""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from sr_jax.errors import UserError
from sr_jax.kernels import platforms
from sr_jax.models.classifier import Classifier
from sr_jax.runs.folder import Run
from sr_jax.runtime import console
from sr_jax.runtime.parallel import Device, DeviceGroup
from sr_jax.training import trial_process, trials

SHORT_RUN_FLOPS = 1e13
"""A trial takes longer than it would save in a run with fewer FLOPs than this, which is about one
CIFAR-10 epoch.
"""
FLOPS_PER_DEVICE = 5e10
"""Another accelerator helps only if it gets this many FLOPs of each step, because exchanging
gradients takes time.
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
"""For each platform, the name and the options that are faster on some machines and slower or broken
on others.
"""

_Try = Callable[[str, trial_process.Trial], trials.Verdict]


class Choice(NamedTuple):
    """How the train step is built: a `model.implementation` other than `auto`, and
    `compiler_options` for `jax.jit`.
    """

    implementation: str
    compiler_options: dict[str, Any]


def devices_that_help(group: DeviceGroup, batch_size: int, step_flops: float) -> DeviceGroup:
    """The first devices of `group`, as many as can share a batch equally with enough work for each.

    Several hosts, or several simulated CPU devices, exist only because the user asked for them, so
    all are kept.
    """
    available = len(group.devices)
    if group.devices[0].platform == "cpu" or len(group.local) < available:
        return group
    most = min(max(int(step_flops / FLOPS_PER_DEVICE), 1), available)
    count = max(count for count in range(1, most + 1) if batch_size % count == 0)
    if count < available:
        console.say(
            f"Using {count} of the {available} devices, because a batch of {batch_size} would not "
            "keep more of them busy with equal shares. Raise train.batch_size, or name a number "
            "with --devices."
        )
    return DeviceGroup(group.devices[:count])


def recorded_choice(run: Run, group: DeviceGroup) -> Choice | None:
    """What an unfinished run has used so far, unless the devices or JAX have changed since it was
    checked.
    """
    try:
        before = run.environment() if run.exists() else {}
    except UserError:  # Resuming warns of the damaged file, and writes it again.
        return None
    then = (
        before.get("device_kind"),
        before.get("device_count"),
        before.get("versions", {}).get("jax"),
    )
    if then != (group.devices[0].device_kind, len(group.devices), jax.__version__):
        return None
    implementation, options = (
        before.get("implementation", "fast"),
        before.get("compiler_options", {}),
    )
    # A run's folder is data. It may name one of our candidates, but it cannot pass options of its
    # own to the compiler.
    is_known = options in ({}, *(known for _, known in COMPILER_OPTIONS.values()))
    return (
        Choice(implementation, options)
        if is_known and implementation in ("fast", "plain", "pallas")
        else None
    )


def choose(
    network: Classifier,
    batch_shape: tuple[int, ...],
    group: DeviceGroup,
    *,
    asked: str,
    train_flops: float,
    deterministic: bool = False,
    recorded: Choice | None = None,
    may_try_here: bool = False,
) -> Choice:
    """How to train `network`. Every host gets the same answer.

    Args:
      network: in any implementation.
      batch_shape: [B, H, W, C] of one device's share of a batch.
      group: the devices that will train.
      asked: `model.implementation`. Only `auto` leaves anything to choose.
      train_flops: the arithmetic of the whole run.
      deterministic: choose nothing by timing, so that other machines choose the same.
      recorded: what the run has used so far. It is kept, so that resuming is exact.
      may_try_here: a trial that no second process can run may run in this one, which it could end.

    Raises:
      UserError: if `pallas` was asked for, and its kernels fail on this device.
    """
    device = group.local[0]
    if asked == "pallas":
        group.from_leader(lambda: _require_right_kernels(network, batch_shape, device))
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
        return Choice(
            form,
            _faster_options(
                network.clone(implementation=form, axis_name=None), batch_shape, attempt
            ),
        )

    return group.from_leader(measure)


def _fastest_form(network: Classifier, batch_shape: tuple[int, ...], attempt: _Try) -> str:
    # A CPU can only interpret the kernels.
    is_accelerator = platforms.tuning() == platforms.ACCELERATOR
    layers = trials.layers_with_kernels(network, batch_shape) if is_accelerator else []
    if not layers:
        return "fast"

    def verdict(form: str) -> trials.Verdict:
        name = f"model.implementation={form}"
        return attempt(name, functools.partial(trials.try_form, layers, form, network.precision))

    fast = verdict("fast")
    if fast.failure and fast.is_final:
        console.say(
            f"Using model.implementation=plain. The fast form cannot be used here: {fast.failure}."
        )
        return "plain"
    return "pallas" if _is_better("model.implementation=pallas", verdict("pallas")) else "fast"


def _faster_options(
    network: Classifier, batch_shape: tuple[int, ...], attempt: _Try
) -> dict[str, Any]:
    name, options = COMPILER_OPTIONS.get(jax.default_backend(), ("", {}))
    if not options or _user_has_set(options):
        return {}
    verdict = attempt(name, functools.partial(trials.try_options, network, batch_shape, options))
    return options if _is_better(name, verdict) else {}


def _user_has_set(options: Mapping[str, Any]) -> bool:
    return any(option in os.environ.get("XLA_FLAGS", "") for option in options)


def _is_better(name: str, verdict: trials.Verdict) -> bool:
    """Whether the candidate is correct and faster. It prints the decision and the reason."""
    if verdict.failure:
        console.say(f"Not using {name}: {verdict.failure}.")
        return False
    is_faster = verdict.seconds < (1 - LEAST_GAIN) * verdict.usual_seconds
    times = (
        f"{1000 * verdict.seconds:.3g} ms with it, "
        f"and {1000 * verdict.usual_seconds:.3g} ms without"
    )
    console.say(f"{'Using' if is_faster else 'Not using'} {name}: its trial took {times}.")
    return is_faster


def _require_right_kernels(
    network: Classifier, batch_shape: tuple[int, ...], device: Device
) -> None:
    layers = trials.layers_with_kernels(network, batch_shape)
    if not layers:
        console.say(
            "No Pallas kernel applies to this model on this device, so it runs the fast form."
        )
        return
    trial = functools.partial(trials.try_form, layers, "pallas", network.precision)
    verdict = trial_process.verdict_of(
        "model.implementation=pallas", trial, device, may_try_here=True
    )
    if verdict.failure:
        raise UserError(
            f"model.implementation=pallas cannot be used on this device: {verdict.failure}. "
            "Use model.implementation=auto, which has the same weights."
        )
    console.say("The Pallas kernels agree with the plain form on this device.")
