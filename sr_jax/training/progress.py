"""The messages and the progress bar of a training run."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from sr_jax.config import Config
from sr_jax.data import Dataset, summary
from sr_jax.data.split_data import SplitData
from sr_jax.learning import Task
from sr_jax.runs import Run
from sr_jax.runtime import console, phrases
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.types import Json


def announce(
    run: Run, config: Config, data: SplitData, task: Task, group: DeviceGroup, done: int
) -> None:
    """Prints the data and the devices before the first epoch, and anything unusual about them."""
    console.say(summary(Dataset(data.info, data.splits)))
    if task.class_weights:
        by_name = dict(zip(data.info.classes, task.class_weights, strict=True))
        heaviest_first = sorted(by_name, key=lambda name: -by_name[name])
        weights = phrases.listed(
            (f"{name}: {by_name[name]:.3g}" for name in heaviest_first), most=20
        )
        console.say(
            f"Each class's weight, scaled so that the training images' mean is 1: {weights}"
        )
    console.say(
        f"Training on {config.data.name}, on {len(group.devices)} × {group.devices[0].device_kind}"
    )
    if data.info.official is False:
        console.say(f"These are not the official {config.data.name} files; the run records that.")
    if data.info.examples["train"] < config.train.batch_size:
        console.say(
            "The training set is smaller than train.batch_size, so its images repeat within a "
            "batch."
        )
    if config.train.select_on != "validation":
        console.warn(phrases.SELECTED_ON_TEST)
    if done:
        console.say(f"Resuming {run.path} after epoch {done}.")


@contextlib.contextmanager
def watching(
    run: Run, config: Config, epoch: int, steps: int, is_leader: bool
) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar.

    `log.profile` traces the second epoch, since the first compiles.
    """
    epochs = config.train.epochs
    is_profiled = config.log.profile and is_leader and epoch == min(2, epochs)
    profiler = jax.profiler.trace(str(run.profile)) if is_profiled else contextlib.nullcontext()
    shows_bar = config.log.progress and is_leader
    bar = console.progress(
        epochs * steps, f"epoch {epoch}/{epochs}", "step", shows_bar, initial=(epoch - 1) * steps
    )
    with profiler, bar:
        yield bar.update


def report(record: Json, config: Config, collapse: str | None) -> None:
    """Prints an epoch's figures, and a warning if the network has collapsed."""
    figures = [f"epoch {record['epoch']}/{config.train.epochs}", f"loss {record['train_loss']:.4f}"]
    figures += [f"{name} {loss:.4f}" for name, loss in record.get("losses", {}).items()]
    if record["validation_accuracy"] is not None:
        figures.append(f"{config.train.select_on} {record['validation_accuracy']:.2%}")
    if "selected_by" in record:
        figures.append(f"balanced {record['validation_balanced_accuracy']:.2%}")
    if "validation_robust_accuracy" in record:
        figures.append(f"robust {record['validation_robust_accuracy']:.2%}")
    if record.get("routing_entropy") is not None:
        figures.append(f"routing entropy {record['routing_entropy']:.2f}")
        figures.append(f"dead capsules {record['dead_capsules']:.0%}")
    figures.append(f"{record['seconds']:.1f} s")
    console.say("  ".join(figures))
    if collapse:
        recipe = "train.recipe=quick or " if config.train.recipe == "paper" else ""
        console.warn(
            f"the network has collapsed: {collapse}. If that lasts, try {recipe}another learning "
            "rate."
        )
