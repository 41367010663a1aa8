"""Opens a run: its config, its best weights as a model, and its data."""

import dataclasses
import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.parts import NETWORK_FIELDS, own_parts
from sr_jax.data import Examples, images, sampling, seen
from sr_jax.data.custom.reading import read_test_set
from sr_jax.data.loading import SplitData, fingerprint
from sr_jax.errors import UserError
from sr_jax.models.classifier import variable_shapes
from sr_jax.runs import code_digest, pretrained, result_files, run_data, unused_fields
from sr_jax.runs.best_weights import best_state
from sr_jax.runs.folder import Run
from sr_jax.runs.model import Model
from sr_jax.runs.result_files import ResultFiles
from sr_jax.runtime import console, process, storage
from sr_jax.runtime.parallel import in_batches
from sr_jax.types import Json

_ARITHMETIC = ("model.dtype", "model.precision")
_OF_THE_TEST_SET = (
    "labels",
    "file_column",
    "label_column",
    "exclude",
    "layout",
    "pixel_max",
    "cache",
)
"""With a test set of the user's own, these `data.` fields say how to read that set, and not the
run's data.
"""


class LoadedRun(NamedTuple):
    """A run with its model, and the data to evaluate it on, which need not be the run's own."""

    run: Run
    config: Config
    model: Model
    dataset: SplitData

    def split(self, name: str) -> Examples:
        """A split's examples, as the model takes them.

        Only `train` has images that the weights have trained on.
        """
        if name not in self.dataset.splits:
            raise UserError(
                f"This run has no split {name!r}. It has: {', '.join(self.dataset.splits)}."
            )
        pixels, labels = self.dataset.splits[name]
        if not len(labels):
            raise UserError(
                f"The weights of {self.run.path} were trained on all {self.seen(name):,} of these "
                "images, so none of them can test the model. To score the run's training images, "
                "use --split=train."
            )
        return Examples(images.centre_crop(pixels, self.model.image_shape), labels)

    def names(self, split: str) -> np.ndarray:
        """[N], for the images of a split: each one's file below the data's folder, or else its
        index in the data.
        """
        return self.dataset.names[split]

    def keys(self, split: str) -> np.ndarray:
        """uint64 [N, 2], for the images of a split: the hashes by which a run knows the images that
        it trained on.
        """
        return self.dataset.keys[split]

    def seen(self, name: str) -> int | None:
        """The number of images that were left out of a split because the weights trained on them.

        None if unknown.
        """
        return self.dataset.info.seen.get(name, 0)

    def on_test_set(
        self, path: storage.PathLike, split: str | None = None, **reading: Any
    ) -> "LoadedRun":
        """This run, with the labelled images at `path` as its only split.

        Args:
          path: as `data.path`.
          split: which split of those images to take. By default `test`.
          **reading: the `data.` fields that say how to read them, such as `labels`.
        """
        info, name = (
            dataclasses.replace(self.run.data_info(), pixel_max=self.config.data.pixel_max),
            split or "test",
        )
        cache = self.config.data.cache if self.config.data.name == "custom" else None
        table = read_test_set(path, info, split=split, **{"cache": cache, **reading})
        keys = seen.keys_of(table)
        order = sampling.fair_order(table.labels, keys[:, 1])
        examples = Examples(table.images, table.labels).take(order)
        info = dataclasses.replace(
            info,
            official=None,
            examples={name: len(order)},
            fingerprints={name: fingerprint(*examples)},
            seen={},
        )
        trained = run_data.seen_by(self.run, self.config)
        if not trained.is_complete:
            console.warn(
                f"the images that {self.run.path} was trained on are not recorded, and its data "
                f"is not at hand. If some of them are in {path}, the figures will be too good."
            )
        data = SplitData(
            info, {name: examples}, {name: keys[order]}, trained, {name: table.names()[order]}
        )
        where = {"data.name": "custom", "data.path": storage.locate(path), "data.viewpoints": "all"}
        return self._replace(
            config=configs.with_values(self.config, where),
            dataset=run_data.without_seen(data, trained),
        )

    def provenance(self, split: str) -> Json:
        """The data, weights and code that a result on `split` depends on.

        It is reused only while they are the same.
        """
        return {
            "split": split,
            "fingerprint": self.dataset.info.fingerprints[split],
            "weights": self.model.fingerprint(),
            "dtype": self.config.model.dtype,
            "precision": self.config.model.precision,
            "official_data": self.dataset.info.official,
            "selected_on": self.config.train.select_on,
            **({"seen": count} if (count := self.seen(split)) else {}),
            **({"code": code} if (code := code_digest.network_digest(self.config)) else {}),
        }

    def result_files(self, name: str, split: str, **rests_on: Any) -> ResultFiles:
        """Where an evaluation reads and stores one result.

        Args:
          name: of the run's own result. It must differ for any setting that changes the figures. A
            result on other data, with another dtype or precision, or by edited code, gets a longer
            name and a label.
          split: the split that it is measured on.
          **rests_on: JSON values that must be unchanged too, besides `provenance`, for it to be
            reused.
        """
        provenance = {**self.provenance(split), **rests_on}
        different, accepted = result_files.differences(self.run, provenance), [provenance]
        if (
            self.config.data.name != self.run.config().data.name
            and not self.run.data_info().fingerprints
        ):
            # An imported run on a user's test set.
            different = {"fingerprint": provenance["fingerprint"], **different}
        if "code" in provenance and not self.run.trained_code():
            gives_same_loss = self._gives_stored_loss()
            if gives_same_loss:
                as_recorded = {**provenance, "code": self.run.status()["result"].get("code")}
                accepted.append(
                    {key: value for key, value in as_recorded.items() if value or key != "code"}
                )
            elif gives_same_loss is False:
                different["code"] = provenance["code"]
        is_official = self.dataset.info.official
        data_name = (
            f"official {self.config.data.name}"
            if is_official
            else PurePath(self.config.data.path or "").name
        )
        return ResultFiles(
            self.run,
            name,
            provenance,
            different,
            result_files.label(different, data_name),
            accepted,
        )

    def with_full_precision(self) -> "LoadedRun":
        """For attacks: a float32 model whose precision is `default` multiplies in full float32 on
        an accelerator too.

        That is what `default` means on a CPU, so results keep their names and are shared with those
        made on one.
        """
        network = self.model.network
        if jax.default_backend() == "cpu" or (network.dtype, network.precision) != (
            "float32",
            "default",
        ):
            return self
        return self._replace(
            model=dataclasses.replace(self.model, network=network.clone(precision="highest"))
        )

    def _gives_stored_loss(self) -> bool | None:
        """Whether the model still gives its stored test loss, or None if that cannot be compared.

        For a run that did not record its code, this is the only way to notice an edit.
        """
        result = self.run.status().get("result", {})
        same = (
            self.dataset.info.fingerprints.get(result.get("split", "")),
            self.config.model.dtype,
        )
        if not result or (result["fingerprint"], result["dtype"]) != same:
            return None
        pixels, labels = self.split(result["split"])
        log_probs = in_batches(
            Model.__call__, self.model, [pixels], min(self.model.batch_size, len(labels)), None
        )
        loss = -np.take_along_axis(np.asarray(log_probs), labels[:, None], axis=1).mean(
            dtype=np.float64
        )
        return math.isclose(
            loss, result["loss"], rel_tol=1e-4 if result["dtype"] == "float32" else 1e-2
        )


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
    if test_set is not None:
        reading = {
            name: changes.pop(f"data.{name}")
            for name in _OF_THE_TEST_SET
            if f"data.{name}" in changes
        }
        config, no_data = (
            config_of(run, changes, reads_data=False),
            SplitData(run.data_info(), {}, {}, seen.Seen()),
        )
        return LoadedRun(run, config, restore(run, config), no_data).on_test_set(
            test_set, split, **reading
        )
    config = config_of(run, changes)
    model, data, before = restore(run, config), run_data.load(run, config), run.data_info()
    if (data.info.shape, data.info.classes) != (before.shape, before.classes):
        raise UserError(
            f"The data now has images {data.info.shape} in {len(data.info.classes)} classes, and "
            f"does not match the run's data.json: {before.shape}, with "
            f"{', '.join(before.classes[:10])}. Point data.path at the run's data."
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
    dataset = run_data.for_evaluation(run, config, data)
    if "train" in changed and None in dataset.info.seen.values() and config.data.name == "custom":
        raise UserError(
            f"{run.path} did not record its training images, and its data has changed, so the "
            "images that are held out now may have been trained on. Point data.path at the "
            "original files, or give new images with --data."
        )
    return LoadedRun(run, config, model, dataset)


def open_model(path: storage.PathLike, changes: Mapping[str, Any]) -> Model:
    """`open_run` without the data.

    It writes nothing, and refuses changes to `data.*`, which would have no effect.
    """
    run = pretrained.for_reading(path)
    return restore(run, config_of(run, changes, reads_data=False))


def load(run: storage.PathLike, implementation: str | None = None, **model_fields: str) -> Model:
    """The best checkpoint of a run, or the best so far of one that is unfinished.

    Args:
      run: its folder, or the name of a pretrained model, such as `cifar10_sr1`. These compute in
        float32.
      implementation: `fast`, or `plain`, which also allows `jax.jvp`. By default, the run's own.
      **model_fields: `dtype` or `precision`, to compute in another way than the run did.
    """
    changes = {**model_fields, **({"implementation": implementation} if implementation else {})}
    return open_model(run, {f"model.{name}": value for name, value in changes.items()})


def config_of(run: Run, changes: Mapping[str, Any], reads_data: bool = True) -> Config:
    """The run's config with `changes`, which may only say where the data is, or how to compute.

    A change that would have no effect is refused: any to `data.*`, unless the caller `reads_data`.
    """
    stored = run.config()
    config = configs.with_values(stored, {**pretrained.arithmetic(run), **changes})
    if refused := [
        line for line in configs.differences(stored, config) if not line.startswith(_ARITHMETIC)
    ]:
        raise UserError(
            "A run keeps the config that it was made with, so these cannot change:\n  "
            + "\n  ".join(refused)
        )
    unused_fields.refuse_on_opening(stored, config, reads_data)
    for field in NETWORK_FIELDS:
        if field not in changes:
            _refuse_code_in(run, config, field)
    return config


def restore(run: Run, config: Config) -> Model:
    """The run's best checkpoint as a model.

    The weights of a run that has ended must be those that it recorded.
    """
    # The first release did not store it.
    info = dataclasses.replace(run.data_info(), pixel_max=config.data.pixel_max)
    run.check_description()
    code_digest.forget_stale_programs(config)
    process.make_room_for_programs()
    epoch, state = best_state(run)
    model = Model.of(config, info, state)
    if not run.weights():
        console.warn(
            f"{run.path} has not finished training. This is its best checkpoint so far, of epoch "
            f"{epoch}."
        )
    before, own = run.trained_code(), own_parts(config)
    edited = [
        own[field]
        for field, now in code_digest.network_digest(config).items()
        if before.get(field, now) != now
    ]
    if jax.tree.map(jnp.shape, model.variables) != jax.tree.map(
        jnp.shape, variable_shapes(model.network, info.shape)
    ):
        cause = (
            f"The code of {' and '.join(edited)} has changed." if edited else "Was either changed?"
        )
        raise UserError(
            f"The checkpoint of {run.path} does not fit the model in its config.json and "
            f"data.json. {cause}"
        )
    if edited:
        console.warn(
            f"the code of {' and '.join(edited)} has changed since {run.path} was trained."
        )
    return model


def _refuse_code_in(run: Run, config: Config, field: str) -> None:
    """Refuses a part whose module lies inside the run's folder, because a run may come from someone
    else.
    """
    for place, part in own_parts(config, [field]).items():
        if inside := code_digest.importable_from(Path(run.path), part):
            value = part if place == field else shlex.quote(json.dumps(config[field]))
            raise UserError(
                f"{run.path} names {place}={part}, which could import {inside.name} from inside "
                "that folder. A run's files are never executed. If you trust it, add "
                f"--config.{field}={value}, or move the code elsewhere."
            )
