"""The flags that spread one run over several processes."""

import os
import sys
import traceback
from argparse import ArgumentParser, Namespace
from types import TracebackType

from sr_jax.cli.command import count, index, typed
from sr_jax.errors import UserError
from sr_jax.runtime import console

_places = typed(
    "different whole numbers from 0 up, such as 0,1",
    lambda text: [int(word) for word in text.split(",")],
    lambda places: min(places) >= 0 and len(set(places)) == len(places),
)


def add_flags(parser: ArgumentParser) -> None:
    """Adds the flags that `join` reads."""
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--distributed", action="store_true", help="use all hosts of a TPU slice or a Slurm job"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address of process 0, to join by hand"
    )
    group.add_argument(
        "--processes", type=count, help="with --coordinator: the number of processes"
    )
    group.add_argument(
        "--process-id", type=index, help="with --coordinator: this process's number, from 0"
    )
    group.add_argument(
        "--bind-address",
        metavar="HOST:PORT",
        help="where process 0 listens (default: --coordinator)",
    )
    group.add_argument(
        "--local-devices",
        type=_places,
        metavar="I,J",
        help="this process's GPUs (default: a share of its host's)",
    )


def join(arguments: Namespace) -> None:
    """Joins the other processes, if the flags say that there are any.

    Call it before JAX first computes.
    """
    by_hand = (arguments.coordinator, arguments.processes, arguments.process_id)
    if by_hand != (None, None, None):
        if None in by_hand or arguments.process_id >= arguments.processes:
            raise UserError(
                "--coordinator, --processes and --process-id go together, and the id must be "
                "below the count."
            )
    elif not arguments.distributed:
        if arguments.bind_address or arguments.local_devices:
            raise UserError(
                "--bind-address and --local-devices go with --coordinator or --distributed. "
                "To choose the GPUs of a single process, set CUDA_VISIBLE_DEVICES."
            )
        return
    from sr_jax.runtime import hosts

    hosts.join(*by_hand, bind_address=arguments.bind_address, local_devices=arguments.local_devices)
    sys.excepthook = _leave_at_once


def _leave_at_once(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """Reports a crash and exits.

    An ordinary exit would wait for the other processes, which may never answer.
    """
    if "Gloo" in str(error):
        console.say(
            "error: another process of this run has stopped. Run the same commands again to "
            "resume it."
        )
    else:
        console.say("".join(traceback.format_exception(kind, error, frames)).rstrip())
    os._exit(1)
