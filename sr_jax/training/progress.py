"""The messages and the progress bar of a training run."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from sr_jax import data
from sr_jax.config import Config
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, parallel
from sr_jax.runtime.wording import SELECTED_ON_TEST
from sr_jax.types import Json


def announce(
    run: Run, config: Config, dataset: data.Dataset, group: parallel.DeviceGroup, done: int
) -> None:
    """Prints the data and the devices before the first epoch, and anything unusual about them."""
    console.say(data.summary(dataset))
    console.say(
        f"Training on {config.data.name}, on {len(group.devices)} × {group.devices[0].device_kind}"
    )
    if dataset.info.official is False:
        console.say(f"These are not the official {config.data.name} files; the run records that.")
    if dataset.info.examples["train"] < config.train.batch_size:
        console.say(
            "The training set is smaller than train.batch_size, so its images repeat within a "
            "batch."
        )
    if config.train.select_on != "validation":
        console.warn(SELECTED_ON_TEST)
    if done:
        console.say(f"Resuming {run.path} after epoch {done}.")


@contextlib.contextmanager
def watching(
    run: Run, config: Config, epoch: int, steps: int, is_leader: bool
) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar.

    `log.profile` traces the second epoch, since the first compiles.
    """
    epochs, show = config.train.epochs, config.log.progress and is_leader
    is_profiled = config.log.profile and is_leader and epoch == min(2, epochs)
    with (
        jax.profiler.trace(str(run.profile)) if is_profiled else contextlib.nullcontext(),
        console.progress(
            epochs * steps, f"epoch {epoch}/{epochs}", "step", show, initial=(epoch - 1) * steps
        ) as bar,
    ):
        yield bar.update


def report(record: Json, config: Config, collapse: str | None) -> None:
    """Prints an epoch's figures, and a warning if the network has collapsed."""
    parts = [f"epoch {record['epoch']}/{config.train.epochs}", f"loss {record['train_loss']:.4f}"]
    parts += [f"{name} {loss:.4f}" for name, loss in record.get("losses", {}).items()]
    if record["validation_accuracy"] is not None:
        parts.append(f"{config.train.select_on} {record['validation_accuracy']:.2%}")
    if "selected_by" in record:
        parts.append(f"balanced {record['validation_balanced_accuracy']:.2%}")
    if "validation_robust_accuracy" in record:
        parts.append(f"robust {record['validation_robust_accuracy']:.2%}")
    if record.get("routing_entropy") is not None:
        parts.append(
            f"routing entropy {record['routing_entropy']:.2f}  dead capsules "
            f"{record['dead_capsules']:.0%}"
        )
    console.say("  ".join([*parts, f"{record['seconds']:.1f} s"]))
    if collapse:
        recipe = "" if config.train.recipe != "paper" else "train.recipe=quick or "
        console.warn(
            f"the network has collapsed: {collapse}. If that lasts, try {recipe}another learning "
            "rate."
        )
