"""The training loop: it starts or resumes a run, and tests its best epoch."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from sr_jax import data
from sr_jax.config import Config, with_values
from sr_jax.data.loading import SplitData
from sr_jax.errors import Diverged, UserError
from sr_jax.evaluation import accuracy
from sr_jax.runs import best_weights, checkpoints, run_data
from sr_jax.runs.folder import Run
from sr_jax.runs.loading import LoadedRun
from sr_jax.runs.model import Model
from sr_jax.runs.resolve import resolve
from sr_jax.runtime import console, parallel, process, storage
from sr_jax.training import auto, contracts, fine_tuning, plan, progress
from sr_jax.training.epochs import Trainer
from sr_jax.training.journal import Journal
from sr_jax.training.step import HEALTHY, EpochMetrics, Task
from sr_jax.training.validation import Validator
from sr_jax.types import Json, PyTree


def train(
    config: Config,
    workdir: storage.PathLike,
    devices: parallel.Devices = None,
    on_epoch: Callable[[Json], object] | None = None,
) -> Json:
    """Trains, resumes, or reports a finished run.

    Args:
      config: from `sr_jax.config`.
      workdir: the run's folder.
      devices: by default, every device of every host, unless fewer accelerators of a single host
        would be as fast.
      on_epoch: is called with each new epoch's record, as `metrics.jsonl` holds it, on the first
        host.

    Returns:
      The test result of the best epoch: `accuracy`, `loss`, `best_epoch`, `validation_accuracy` and
      more.

    Raises:
      UserError: for a bad config, part or data, a folder in use, or a full disk.
      Diverged: when the loss stops being finite.
    """
    run = Run(workdir)
    if with_values(config, {}).train.deterministic:
        process.make_deterministic()
    group = parallel.DeviceGroup.of(devices)
    # Only the leader touches the run's folder, and every host gets what it finds.
    on_leader = group.from_leader
    stored = on_leader(lambda: run.config() if run.exists() else None)
    config = resolve(config, stored)
    if result := on_leader(lambda: _finished_result(run, config)):
        console.say(f"{run.path} is finished.")
        return result

    process.make_room_for_programs()
    with jax.default_device(group.local[0]):
        # Refuse what cannot work, from shapes alone, before any image is decoded or any file is
        # written.
        past = on_leader(lambda: run_data.past_of(run, config))
        source = past.open_source(config)
        task = contracts.checked_task(config, source.info, is_new=stored is None)
        cost = plan.cost(config, source.info)
        group = plan.devices_for(task, group, cost, may_narrow=devices is None)
        choice = auto.choose(
            task.network,
            (task.batch_size // len(group.devices), *task.image_shape),
            group,
            asked=config.model.implementation,
            train_flops=cost["train_flops"],
            deterministic=config.train.deterministic,
            recorded=on_leader(lambda: auto.recorded_choice(run, group)),
        )
        spare_bytes = plan.require_fits(task.with_implementation(choice.implementation), group)

        dataset = past.split(source, config)
        pretrained, info = on_leader(lambda: _start(run, config, dataset.info, past.has_begun))
        dataset, examples = dataset._replace(info=info), dataset.splits["train"]
        # The task is made again, now that the images' statistics and the classes' sizes are known.
        task = Task.of(config, info, examples.labels).with_implementation(choice.implementation)
        used = [
            x for name, x in dataset.splits.items() if name in ("train", config.train.select_on)
        ]
        stream = plan.must_stream(
            sum(x.images.nbytes for x in used), spare_bytes, config.data.placement
        )

        with _journal(run, config, group) as journal:
            history, state = on_leader(lambda: journal.begin(dataset, group, *choice))
            progress.announce(run, config, data.Dataset(info, dataset.splits), group, len(history))
            state = state or on_leader(lambda: _first_state(task, config, info, pretrained))
            trainer = Trainer(
                task, group, state, examples, config.seed, stream, choice.compiler_options
            )
            model = Model.of(
                with_values(config, {"model.implementation": choice.implementation}), info, state
            )
            holders = None if stream else group.local
            validate = Validator(
                dataset.splits,
                task.image_shape,
                config.train.select_on,
                model.batch_size,
                holders,
                task.adversary,
                config.train.select_by,
            )

            for epoch in range(len(history) + 1, task.epochs + 1):
                started = time.perf_counter()
                with progress.watching(
                    run, config, epoch, task.steps_per_epoch, group.is_leader
                ) as on_steps:
                    metrics = trainer.epoch(epoch, on_steps)
                train_seconds = time.perf_counter() - started

                state, copies = trainer.checkpoint()
                measured = validate([dataclasses.replace(model, variables=x) for x in copies])
                _require_finite(
                    state, metrics, measured.is_finite, epoch, task.optimizer.schedule.peak
                )
                seconds = {"train_seconds": train_seconds, "seconds": time.perf_counter() - started}
                history.append(
                    {**_training_figures(task, epoch, metrics), **measured.figures, **seconds}
                )

                if group.is_leader:
                    progress.report(history[-1], config, measured.collapse)
                on_leader(functools.partial(journal.record_in_background, list(history), state))
                if on_epoch and group.is_leader:
                    on_epoch(copy.deepcopy(history[-1]))

            return on_leader(
                lambda: _test(run, config, dataset, model, journal, history, group.local)
            )


def _finished_result(run: Run, config: Config) -> Json | None:
    if not run.exists():
        return None
    run.require_same(config)
    status = run.status()
    if status["state"] == "imported":
        raise UserError(
            f"{run.path} holds an imported checkpoint. To train on from it, give another "
            f"--workdir and --config.train.init_from={run.path}."
        )
    if status["state"] != "finished":
        return None
    if config.data.path and storage.locate(config.data.path).exists():
        run_data.require_same(run, run_data.load(run, config))
    if edited := run.edited_parts(config):
        console.warn(
            f"{run.path} was trained before {', '.join(edited)} was edited. Train again in a new "
            "--workdir."
        )
    return {**status["result"], "workdir": str(run.path)}


def _start(
    run: Run, config: Config, info: data.DataInfo, has_begun: bool
) -> tuple[PyTree, data.DataInfo]:
    """The pretrained variables, and `info` with the statistics to standardise by.

    A run that has begun keeps its statistics and needs no variables, so its source may be gone.
    """
    if not has_begun:
        return fine_tuning.start_from(config, info)
    before = run.data_info()
    return None, dataclasses.replace(info, mean=before.mean, std=before.std)


def _first_state(task: Task, config: Config, info: data.DataInfo, pretrained: PyTree) -> PyTree:
    """The state before the first step.

    `pretrained` is None if the run had checkpoints, but all were damaged.
    """
    pretrained = fine_tuning.start_from(config, info)[0] if pretrained is None else pretrained
    return jax.device_get(
        jax.jit(Task.first_state, static_argnums=0)(task, config.seed, pretrained)
    )


def _training_figures(task: Task, epoch: int, metrics: EpochMetrics) -> Json:
    steps = task.steps_per_epoch
    return {
        "epoch": epoch,
        "step": epoch * steps,
        "train_loss": float(metrics.loss) / steps,
        "train_accuracy": float(metrics.accuracy) / steps,
        "learning_rate": float(task.optimizer.schedule(epoch * steps - 1)),
        **(
            {"losses": {name: float(x) / steps for name, x in metrics.sown.items()}}
            if metrics.sown
            else {}
        ),
    }


@contextlib.contextmanager
def _journal(run: Run, config: Config, group: parallel.DeviceGroup) -> Iterator[Journal]:
    """The run's journal, while the leader holds its lock.

    However training ends, the last write is finished first.
    """
    with contextlib.ExitStack() as held:
        confirms = []
        group.from_leader(lambda: confirms.append(held.enter_context(run.lock())))
        # Another process may have used another config.
        group.from_leader(lambda: _finished_result(run, config))
        journal = Journal(run, config, lambda: confirms[0]())
        try:
            try:
                yield journal
            finally:
                journal.wait()
        except Diverged as error:
            if group.is_leader:
                run.set_status("diverged", message=str(error))
            raise


def _require_finite(
    state: PyTree, metrics: EpochMetrics, has_finite_scores: bool, epoch: int, learning_rate: float
) -> None:
    # Other states may hold infinities.
    moments = [state["optimizer"].get(name) for name in ("momentum", "square")]
    weights = jax.tree.leaves((state["params"], state["batch_stats"], moments, metrics))
    if (
        metrics.bad_step != HEALTHY
        or not has_finite_scores
        or not all(np.isfinite(x).all() for x in weights)
    ):
        kept = (
            f"The checkpoint of epoch {epoch - 1} is kept."
            if epoch > 1
            else "No epoch had finished."
        )
        raise Diverged(
            "Training diverged at step "
            f"{state['step'] if metrics.bad_step == HEALTHY else metrics.bad_step} (epoch "
            f"{epoch}): the loss or a weight is not finite. {kept} Try a train.learning_rate "
            f"below {learning_rate:g}, in a new --workdir."
        )


def _test(
    run: Run,
    config: Config,
    dataset: SplitData,
    model: Model,
    journal: Journal,
    history: list[Json],
    devices: parallel.Devices,
) -> Json:
    """Scores the best epoch, and marks the run as finished."""
    journal.wait()
    epoch = journal.best_epoch(history)
    variables = best_weights.variables_of(checkpoints.restore(run.checkpoints, epoch))
    model = dataclasses.replace(model, variables=jax.device_put(variables))
    cost = plan.cost(config, dataset.info)
    result = {
        **accuracy.evaluate(
            LoadedRun(run, config, model, run_data.for_evaluation(run, config, dataset)),
            devices=devices,
        ),
        "best_epoch": epoch,
        **{
            key: value
            for key, value in history[epoch - 1].items()
            if key.startswith(("validation_", "selected_by"))
        },
        **{key: cost[key] for key in ("parameters", "flops_per_image")},
    }
    run.set_status(
        "finished", result={key: value for key, value in result.items() if key != "workdir"}
    )
    return result
