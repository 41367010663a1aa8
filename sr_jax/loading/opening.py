"""Opens a run: its config, its best weights as a model, and its data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import config as configs
from sr_jax import parts
from sr_jax.building import code_digest, run_data, unused_fields
from sr_jax.building.network import network_of
from sr_jax.config import Config
from sr_jax.config.fields import ARITHMETIC, FIELDS, OF_A_TEST_SET
from sr_jax.data.split_data import SplitData
from sr_jax.data.trained_images import TrainedImages
from sr_jax.errors import UserError
from sr_jax.loading.foreign_code import refuse_code_in_folder
from sr_jax.loading.loaded_run import LoadedRun
from sr_jax.loading.model import Model
from sr_jax.models.classifier import variable_shapes
from sr_jax.runs import Run, code_record, pretrained
from sr_jax.runs.best_weights import best_variables
from sr_jax.runtime import console, phrases, process, storage
from sr_jax.runtime.batches import in_batches


def load(run: storage.PathLike, implementation: str | None = None, **model_fields: str) -> Model:
    """The best checkpoint of a run, or the best so far of one that is unfinished.

    Args:
      run: its folder, or the name of a pretrained model, such as `cifar10_sr1`. These compute in
          float32.
      implementation: `fast`, or `plain`, which also allows `jax.jvp`. By default, the run's own.
      **model_fields: `dtype` or `precision`, to compute in another way than the run did.
    """
    if implementation:
        model_fields["implementation"] = implementation
    return open_model(run, {f"model.{name}": value for name, value in model_fields.items()})


def open_model(path: storage.PathLike, changes: Mapping[str, Any]) -> Model:
    """`open_run` without the data.

    It writes nothing, and refuses changes to `data.*`, which would have no effect.
    """
    run = pretrained.for_reading(path)
    return _restore(run, _config_of(run, changes, reads_data=False))


def open_run(
    path: storage.PathLike,
    changes: Mapping[str, Any] | None = None,
    test_set: storage.PathLike | None = None,
    split: str | None = None,
) -> LoadedRun:
    """Loads a run's best checkpoint and its data.

    Args:
      path: the run's folder, or the name of a pretrained model.
      changes: fields that say where the data is now, or how to compute, such as {"data.path": ...}.
      test_set, split: labelled images to use in place of the run's data, as `LoadedRun.on_test_set`
          takes them.
    """
    run, changes = Run.open(pretrained.working_folder(path)), dict(changes or {})
    if test_set is None:
        config = _config_of(run, changes, reads_data=True)
        opened = LoadedRun(run, config, _restore(run, config), _own_data(run, config))
        return _with_code_verified(opened)

    reading = {
        field.removeprefix("data."): changes.pop(field)
        for field in OF_A_TEST_SET
        if field in changes
    }
    config = _config_of(run, changes, reads_data=False)
    no_data = SplitData(run.data_info(), {}, {}, TrainedImages())
    without_data = LoadedRun(run, config, _restore(run, config), no_data)
    return without_data.on_test_set(test_set, split, **reading)


def _config_of(run: Run, changes: Mapping[str, Any], reads_data: bool) -> Config:
    """The run's config with `changes`, which may only say where the data is, or how to compute."""
    stored = run.config()
    config = configs.with_values(stored, {**pretrained.arithmetic(run), **changes})
    refused = [
        line for line in configs.differences(stored, config) if not line.startswith(ARITHMETIC)
    ]
    if refused:
        raise UserError(
            "A run keeps the config that it was made with, so these cannot change:\n  "
            + "\n  ".join(refused)
        )

    for field, value in configs.flatten(config).items():
        is_changed = FIELDS[field].neutral and value not in (stored[field], None)
        reason = is_changed and unused_fields.why_ignored_on_opening(field, config, reads_data)
        if reason:
            message = f"{field}={value} would have no effect: {reason}."
            if field == "data.path":
                message += " To score other images, use `eval RUN --data=PATH`."
            raise UserError(message)
    refuse_code_in_folder(run, config, trusted_fields=changes.keys())
    return config


def _restore(run: Run, config: Config) -> Model:
    """The run's best checkpoint as a model.

    The weights of a run that has ended must be those that it recorded.
    """
    run.check_description()
    process.make_room_for_programs()
    info = run.data_info()
    network = network_of(config, info)
    code = code_digest.of_network(config, info)
    epoch, variables = best_variables(run)
    if not run.weights():
        console.warn(
            f"{run.path} has not finished training. This is its best checkpoint so far, of epoch "
            f"{epoch}."
        )

    edited = code_digest.edited_parts(run, config, code)
    expected_shapes = jax.tree.map(jnp.shape, variable_shapes(network, info.shape))
    if jax.tree.map(jnp.shape, variables) != expected_shapes:
        cause = f"The code of {edited} has changed." if edited else "Was either changed?"
        raise UserError(
            f"The checkpoint of {run.path} does not fit the model in its config.json and "
            f"data.json. {cause}"
        )
    if edited:
        console.warn(f"the code of {edited} has changed since {run.path} was trained.")
    return Model.of(network, info, variables, config.train.batch_size, code)


def _own_data(run: Run, config: Config) -> SplitData:
    """The run's splits of its data as that is now, without held-out images that it trained on."""
    data, before = run_data.load(run, config), run.data_info()
    if (data.info.shape, data.info.classes) != (before.shape, before.classes):
        raise UserError(
            f"The data now has images {data.info.shape} in {len(data.info.classes)} classes, and "
            f"does not match the run's data.json: {before.shape}, with "
            f"{phrases.listed(before.classes)}. Point data.path at the run's data."
        )
    changed = run_data.changed_splits(run, data)
    if changed == ["test"] and data.info.official:
        console.say(
            f"This is the official test set. The run was tested on {before.examples['test']:,} "
            "images before."
        )
    elif changed:
        console.warn(
            "the data is not what the run was trained with. These splits differ: "
            f"{', '.join(changed)}."
        )

    data = run_data.for_evaluation(run, config, data)
    if "train" in changed and None in data.info.seen.values() and config.data.name == "custom":
        raise UserError(
            f"{run.path} did not record its training images, and its data has changed, so the "
            "images that are held out now may have been trained on. Point data.path at the "
            "original files, or give new images with --data."
        )
    return data


def _with_code_verified(opened: LoadedRun) -> LoadedRun:
    """After an upgrade of the libraries, digests cannot show whether the user's code is the same.

    Its test loss can.
    """
    recorded, now = code_record.of_network(opened.run.trained_code()), opened.model.code
    is_same = None if code_record.are_comparable(recorded, now) else _gives_stored_loss(opened)
    if is_same is None:
        return opened
    code = recorded if is_same else code_record.as_edits_of(recorded, now)
    return opened._replace(model=dataclasses.replace(opened.model, code=parts.hashable(code)))


def _gives_stored_loss(opened: LoadedRun) -> bool | None:
    """Whether the model still gives its stored test loss, or None if that cannot be compared."""
    stored, model = opened.run.status().get("result"), opened.model
    if not stored or stored["dtype"] != opened.config.model.dtype:
        return None
    split = stored["split"]
    has_same_images = stored["fingerprint"] == opened.dataset.info.fingerprints.get(split)
    leaves_out_as_many = (stored.get("seen") or 0) == (opened.seen(split) or 0)
    if not (has_same_images and leaves_out_as_many):
        return None
    pixels, labels = opened.split(split)
    log_probs = in_batches(Model.__call__, model, [pixels], min(model.batch_size, len(labels)))
    loss = -log_probs[np.arange(len(labels)), labels].mean(dtype=np.float64)
    is_exact = stored["dtype"] == "float32" and jax.default_backend() == "cpu"
    return math.isclose(loss, stored["loss"], rel_tol=1e-4 if is_exact else 1e-2)
