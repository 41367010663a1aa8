"""`train` and `plan`."""

import datetime
from argparse import ArgumentParser, Namespace
from typing import Any

from sr_jax import config as configs
from sr_jax.cli import host_flags
from sr_jax.cli.command import Command, Json, Output, workdir_of
from sr_jax.cli.evaluate import describe_accuracies
from sr_jax.errors import UserError
from sr_jax.runtime import console


def _add_devices_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="use the first N devices (default: as many as help)",
    )


def _devices(arguments: Namespace) -> Any:
    import jax

    if arguments.devices is None:
        return None
    if not 1 <= arguments.devices <= jax.device_count():
        raise UserError(
            f"--devices must be from 1 to {jax.device_count()}, the number of devices here."
        )
    if jax.process_count() > 1 and arguments.devices != jax.device_count():
        raise UserError("A run on several hosts uses all their devices. Leave out --devices.")
    return jax.devices()[: arguments.devices]


def _train_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", help="the run's folder (default: runs/CONFIG_NAME)")
    parser.add_argument(
        "--profile", action="store_true", help="write a profiler trace of the second epoch"
    )
    _add_devices_flag(parser)
    host_flags.add_flags(parser)


def train(arguments: Namespace) -> Output:
    from sr_jax.runtime import process
    from sr_jax.training import loop

    config = configs.load(
        arguments.config,
        {**arguments.changes, **({"log.profile": True} if arguments.profile else {})},
    )
    if config.train.deterministic:  # Joining starts JAX's back end.
        process.make_deterministic()
    host_flags.join(arguments)
    result = loop.train(config, workdir_of(arguments, arguments.config), _devices(arguments))
    return (
        result,
        f"{describe_accuracies(result)}\nThe best epoch was {result['best_epoch']}. The run is in "
        f"{result['workdir']}.",
    )


def _plan_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--measure", action="store_true", help="also time a few train steps on this machine"
    )
    _add_devices_flag(parser)


def plan(arguments: Namespace) -> Output:
    from sr_jax.runtime import process
    from sr_jax.training.plan import plan as make_plan

    config = configs.load(arguments.config, arguments.changes)
    # Counting the devices starts JAX's back end.
    if config.train.deterministic and arguments.measure:
        process.make_deterministic()
    result = make_plan(config, arguments.measure, _devices(arguments))
    return result, describe_plan(result)


def describe_plan(result: Json) -> str:
    lines = [
        f"images          {'×'.join(map(str, result['image_shape']))}, {result['classes']} classes",
        f"parameters      {result['parameters']:,}",
        f"an image        {result['multiply_adds_per_image'] / 1e6:,.1f} million multiply-adds",
        f"training        {result['train_steps']:,} steps, {result['train_flops']:.2g} FLOP",
        f"a train step    {console.size(result['train_memory_bytes'])} on each of "
        f"{result['device_count']} device(s), of {console.size(result['device_memory_bytes'])} "
        "free" + ("" if result["fits"] else ": it does not fit"),
        f"training set    {console.size(result['data_bytes'])}",
    ]
    if "step_seconds" in result:
        lines.append(
            f"measured here   {1000 * result['step_seconds']:,.1f} ms a step with "
            f"model.implementation={result['implementation']}, so "
            f"{datetime.timedelta(seconds=round(result['train_seconds']))} for all steps"
        )
    return "\n".join(lines)


COMMANDS = (
    Command("train", "train a model, or resume it", "config", _train_flags, train),
    Command(
        "plan",
        "show parameters, cost and memory, before anything is trained",
        "config",
        _plan_flags,
        plan,
    ),
)
