"""A config as objects. Training and planning both start here."""

import dataclasses

from sr_jax import parts
from sr_jax.building import code_digest, initial_weights, part_checks, run_data, unused_fields
from sr_jax.building.network import network_of
from sr_jax.building.training_task import class_weights_of, task_of
from sr_jax.config import Config
from sr_jax.data.split_data import SplitData
from sr_jax.data.types import DataInfo, Source
from sr_jax.errors import UserError
from sr_jax.learning import Task, freezing
from sr_jax.models.classifier import variable_shapes


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The data and the task of a run, before any image is decoded or any file is written.

    Attributes:
      config: resolved.
      basis: what else decides the splits.
      source: the data, which has only been listed.
      task: for images of the source's shape. It does not know their statistics yet.
    """

    config: Config
    basis: run_data.SplitBasis
    source: Source
    task: Task

    @classmethod
    def of(cls, config: Config, basis: run_data.SplitBasis) -> "Experiment":
        """Builds the objects of a resolved config. A `UserError` names any field at fault.

        What would merely have no effect is refused only for a new run, so that a stored one can
        always go on.
        """
        is_new = not basis.has_begun
        if is_new:
            unused_fields.check(config, warns=False)
        source = basis.open_source(config)
        if is_new:
            unused_fields.check(config, source.info)

        network = network_of(config, source.info)
        part_checks.check_network(config, network, source.info.shape)
        # If the user's code has changed, JAX must forget its programs.
        code_digest.of_network(config, source.info)
        if config.train.freeze:
            freezing.require_parts(
                variable_shapes(network, source.info.shape)["params"], config.train.freeze
            )
        if is_new:
            _require_weights_to_start_from(config)
        task = task_of(config, network, source.info)
        part_checks.check_training_parts(config, task, is_new)
        return cls(config, basis, source, task)

    def read(self) -> SplitData:
        """Reads the images, and makes the splits."""
        return self.basis.split(self.source, self.config)

    def task_for(self, data: SplitData, info: DataInfo) -> Task:
        """The task on the `data` that was read. `info` has the statistics to standardise it by."""
        weights = class_weights_of(self.config, info, data.splits["train"].labels)
        return self.task.with_data(info, weights)


def _require_weights_to_start_from(config: Config) -> None:
    if config.train.init_from:
        initial_weights.require_source(config.train.init_from)
    elif config.train.freeze and not parts.is_timm(config.model.backbone):
        raise UserError(
            "train.freeze would keep random weights. Give train.init_from, a run to take them "
            "from, or a pretrained backbone such as model.backbone=timm:resnet18.a1_in1k."
        )
