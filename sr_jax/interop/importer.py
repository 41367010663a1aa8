"""Makes a run of a checkpoint of the authors' code."""

from pathlib import Path

import numpy as np

from sr_jax import config as configs
from sr_jax import parts
from sr_jax.building import dataset, unused_fields
from sr_jax.building.defaults import resolve
from sr_jax.building.network import network_of
from sr_jax.config import Config
from sr_jax.config.model_names import POOLING_HEADS
from sr_jax.data import DataInfo
from sr_jax.data.builtin import SETS
from sr_jax.errors import UserError
from sr_jax.interop import torch_file, weights
from sr_jax.planning import cost
from sr_jax.runs import Run, best_weights, checkpoints
from sr_jax.runs.environment import environment_of
from sr_jax.runs.same_config import require_same_config
from sr_jax.runtime import console, storage
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.types import Json


def import_checkpoint(file: storage.PathLike, config: Config, workdir: storage.PathLike) -> Json:
    """Writes a run that can be scored, attacked and fine-tuned from.

    For the paper's data sets, it needs no data.
    """
    config = resolve(config)
    run = Run(workdir)
    unused_fields.check(config)
    _require_authors_network(config)
    state = _finite_state(file)

    info = dataset.with_given_statistics(config, _data_info(config))
    stride = weights.first_stride(state, network_of(config, info), info.shape)
    if stride != config.model.first_stride:
        console.say(
            f"The checkpoint's first ConvCaps has stride {stride}; the run sets "
            "model.first_stride to that."
        )
        config = configs.with_values(config, {"model.first_stride": stride})
    variables = weights.to_variables(state, network_of(config, info), info.shape)
    if config.model.head in POOLING_HEADS:
        console.say(
            f"AvgPool and MaxPool checkpoints look alike; this one is taken as {config.model.head}."
        )

    fingerprint = best_weights.fingerprint(variables)
    parameters, multiply_adds = cost.size(network_of(config, info), info.shape)
    size = {"parameters": parameters, "flops_per_image": 2 * multiply_adds}
    with run.lock():
        if _holds_a_run(run):
            require_same_config(run, config)
            if run.status().get("weights") != fingerprint:
                raise UserError(f"{run.path} already holds another run. Choose another --workdir.")
        else:
            run.set_status("imported", source=Path(file).name, weights=fingerprint)
            run.create(config, info, {**environment_of(DeviceGroup.of()), "size": size})
            checkpoints.save(run.checkpoints, 0, variables)
    return {"workdir": str(run.path), "parameters": parameters}


def _require_authors_network(config: Config) -> None:
    if parts.is_timm(config.model.backbone):
        raise UserError(
            "`import` reads checkpoints of the authors' code, and that has none of timm's "
            "backbones."
        )
    if config.model.layers:
        raise UserError(
            "`import` reads the authors' ResNets and their 7-layer CNN, which need no model.layers."
        )


def _finite_state(file: storage.PathLike) -> weights.State:
    """A checkpoint's arrays as float32. It refuses any that are not finite."""
    stored = torch_file.read_state(Path(file))
    state = {name: value.astype(np.float32) for name, value in stored.items()}
    for name, value in state.items():
        if not np.isfinite(value).all():
            raise UserError(
                f"{file} has values that are not finite in {name}: that training had diverged."
            )
    return state


def _holds_a_run(run: Run) -> bool:
    """Whether the folder has a run, other than an import that stopped before saving its weights."""
    if not run.exists():
        return False
    return run.status()["state"] != "imported" or bool(checkpoints.epochs(run.checkpoints))


def _data_info(config: Config) -> DataInfo:
    """What the run records of its data.

    The paper's data sets come with their statistics, so they need not be read.
    """
    if config.data.name in SETS and SETS[config.data.name].info.mean:
        return dataset.open_source(config).info
    return dataset.load(config).info
