"""Everything that comes before a run's first epoch, or before it goes on.

Only the leader among several hosts touches the run's folder. `from_leader` gives every host what it
finds.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax

from sr_jax import config as configs
from sr_jax.building import behaviour_checks, code_digest, initial_weights, run_data
from sr_jax.building.defaults import resolve
from sr_jax.building.experiment import Experiment
from sr_jax.config import Config
from sr_jax.config.own_parts import own_parts
from sr_jax.data import DataInfo
from sr_jax.data.split_data import SplitData
from sr_jax.errors import UserError
from sr_jax.learning import Task, Trainer
from sr_jax.loading import LoadedRun, Model
from sr_jax.planning import footprint
from sr_jax.runs import Run, code_record
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.runs.damage import if_readable
from sr_jax.runs.same_config import require_same_config
from sr_jax.runtime import console, process, storage
from sr_jax.runtime.devices import DeviceGroup, Devices
from sr_jax.training import plan, progress
from sr_jax.training.journal import Journal, open_journal
from sr_jax.training.validation import Validator
from sr_jax.types import Json, PyTree

_first_state = jax.jit(Task.first_state, static_argnums=0)


class Training(NamedTuple):
    """A run that is ready for its next epoch.

    Attributes:
      model: with the weights that the run had before that epoch.
      history: the records of the finished epochs.
      size: the network's `parameters` and `flops_per_image`.
    """

    run: Run
    config: Config
    group: DeviceGroup
    data: SplitData
    task: Task
    model: Model
    trainer: Trainer
    validator: Validator
    journal: Journal
    history: list[Json]
    size: Json

    def with_model(self, model: Model) -> LoadedRun:
        """The run as evaluations take it."""
        return LoadedRun(
            self.run, self.config, model, run_data.for_evaluation(self.run, self.config, self.data)
        )


def look_at(run: Run, config: Config, devices: Devices) -> tuple[Config, DeviceGroup, Json | None]:
    """The resolved config, the devices, and the run's result if it has finished already."""
    if configs.with_values(config, {}).train.deterministic:
        process.make_deterministic()  # This must come before JAX starts.
    group = DeviceGroup.of(devices)
    conventions, stored = group.from_leader(_began_with, run)
    config = resolve(config, conventions, stored)
    finished = group.from_leader(_finished_result, run, config)
    if finished:
        console.say(f"{run.path} is finished.")
    return config, group, finished


def _began_with(run: Run) -> tuple[Conventions, Config | None]:
    return (run.conventions(), run.config()) if run.exists() else (CURRENT, None)


def _finished_result(run: Run, config: Config) -> Json | None:
    """Refuses a run that has another config or other code.

    If the run has finished, it also refuses other data.
    """
    if not run.exists():
        return None
    require_same_config(run, config)
    status = run.status()
    if status["state"] == "imported":
        raise UserError(
            f"{run.path} holds an imported checkpoint. To train on from it, give another "
            f"--workdir and --config.train.init_from={run.path}."
        )
    edited = edited_parts(run, config)
    if edited and run.has_begun():
        raise UserError(
            f"{run.path} was trained before the code of {edited} changed, so it is not a run of "
            "the present code. Undo the change, or move that folder away to train it again."
        )
    if status["state"] != "finished":
        return None
    if config.data.path and storage.locate(config.data.path).exists():
        run_data.require_same(run, run_data.load(run, config))
    return {**status["result"], "workdir": str(run.path)}


def edited_parts(run: Run, config: Config) -> str:
    """The parts of the user's `config` whose code is not what `run` was trained with.

    Empty if there are none.
    """
    if not (own_parts(config) and run.exists()):
        return ""
    return code_digest.edited_parts(run, config, code_digest.of_training(config, run.data_info()))


@contextlib.contextmanager
def training(
    run: Run, config: Config, group: DeviceGroup, may_use_fewer_devices: bool
) -> Iterator[Training]:
    """Makes the run ready, and holds its lock during the block."""
    process.make_room_for_programs()
    with jax.default_device(group.local[0]):
        # Refuse what cannot work before any image is decoded or any file is written.
        experiment = Experiment.of(config, group.from_leader(run_data.basis_of, run, config))
        environment = group.from_leader(if_readable, run.environment)
        layout = plan.lay_out(experiment, group, may_use_fewer_devices, environment)
        group = layout.group
        if not experiment.basis.has_begun:
            behaviour_checks.check(config, experiment.task.network, experiment.task.image_shape)

        data = experiment.read()
        pretrained, info = group.from_leader(_weights_and_statistics, run, experiment, data.info)
        data = data._replace(info=info)
        task = experiment.task_for(data, info).with_implementation(layout.choice.implementation)
        code = code_digest.of_training(config, info)
        size = plan.size_of(task)
        used = [
            data.splits[name] for name in data.splits if name in ("train", config.train.select_on)
        ]
        data_bytes = sum(examples.images.nbytes for examples in used)
        # Hosts that decided differently would compile different programs.
        stream = group.from_leader(
            footprint.must_stream, data_bytes, layout.spare_bytes, config.data.placement
        )

        with open_journal(run, config, group) as journal:
            group.from_leader(_finished_result, run, config)  # Another process may have come first.
            recorded = {**layout.choice._asdict(), "code": code, "size": size}
            history, state = group.from_leader(journal.begin, data, group, recorded)
            progress.announce(run, config, data, task, group, len(history))
            if not history:
                state = group.from_leader(
                    _state_before_training, experiment, task, info, pretrained
                )

            trainer = Trainer(
                task,
                group,
                state,
                data.splits["train"],
                config.seed,
                stream,
                layout.choice.compiler_options,
            )
            model = Model.of(
                task.network, info, state, task.batch_size, code_record.of_network(code)
            )
            holders = None if stream else group.local
            validator = Validator(
                model,
                data.splits,
                config.train.select_on,
                holders,
                task.adversary,
                config.train.select_by,
            )
            if config.train.init_from and not history:
                # Fine-tuning may only make the weights worse, so those that it starts from compete
                # as epoch 0.
                before = validator(trainer.local_variables())
                group.from_leader(
                    journal.record_start, before.figures if before.is_finite else None, state
                )
            yield Training(
                run, config, group, data, task, model, trainer, validator, journal, history, size
            )


def _weights_and_statistics(
    run: Run, experiment: Experiment, info: DataInfo
) -> tuple[PyTree, DataInfo]:
    """The pretrained variables, and `info` with the statistics to standardise by.

    A run that has begun keeps its statistics and needs no variables, so its source may be gone.
    """
    if not experiment.basis.has_begun:
        return initial_weights.start_from(experiment.config, experiment.task.network, info)
    before = run.data_info()
    return None, dataclasses.replace(info, mean=before.mean, std=before.std)


def _state_before_training(
    experiment: Experiment, task: Task, info: DataInfo, pretrained: PyTree
) -> PyTree:
    if pretrained is None:  # The run had begun, but it has no whole checkpoint to go on from.
        pretrained, _ = initial_weights.start_from(experiment.config, task.network, info)
    return jax.device_get(_first_state(task, experiment.config.seed, pretrained))
