"""A run with its model and its data, as evaluations take it."""

import dataclasses
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from sr_jax import config as configs
from sr_jax.building import run_data
from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.data import Examples, resizing
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.own_images import read_test_set
from sr_jax.data.split_data import SplitData, as_test_set, without_trained
from sr_jax.errors import UserError
from sr_jax.loading.model import Model
from sr_jax.models.classifier import variables_of
from sr_jax.runs import ResultFiles, Run, checkpoints, result_files
from sr_jax.runtime import console, storage
from sr_jax.types import Json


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
                "images, or on their copies or groups, so none of them can test the model. To "
                "score the run's training images, use --split=train."
            )
        return Examples(resizing.centre_crop(pixels, self.model.image_shape), labels)

    def model_at(self, epoch: int) -> Model:
        """The model with the weights of an epoch that `train.keep_every` has kept."""
        state = checkpoints.restore(self.run.checkpoints, epoch)
        return dataclasses.replace(self.model, variables=jax.device_put(variables_of(state)))

    def names(self, split: str) -> np.ndarray:
        """For each image of a split, its file below the data's folder, or else its index. [N]."""
        return self.dataset.details[split].names

    def keys(self, split: str) -> np.ndarray:
        """The hashes by which a run knows the images of a split, uint64 [N, 2]."""
        identities = self.dataset.details[split].identities
        return np.stack([identities["stored"], identities["original"]], axis=1)

    def clusters(self, split: str) -> np.ndarray:
        """A number for each image of a split, uint32 [N].

        Copies, variants and the images of one group share their number.

        It is a hash of one of those images, so runs that hold out the same group give it the same
        number.
        """
        identities, _, clusters = self.dataset.details[split]
        keys = identities["original"]
        by_key = np.argsort(keys)
        _, firsts, numbers = np.unique(clusters[by_key], return_index=True, return_inverse=True)
        least_keys = np.empty_like(keys)
        least_keys[by_key] = keys[by_key][firsts][numbers]
        return least_keys.astype(np.uint32)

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
          **reading: the `data.` fields that say how to read them, such as `labels`. `groups` is by
              default the run's.
        """
        options = {
            name: FIELDS[f"data.{name}"].read(f"data.{name}", value)
            for name, value in reading.items()
        }
        if self.config.data.name == "custom":
            options = {
                "groups": self.config.data.groups,
                "cache": self.config.data.cache,
                **options,
            }
        info = self.run.data_info()
        table = read_test_set(path, info, split, Options(**options))

        trained = run_data.trained_images(self.run, self.config)
        if not trained.is_complete:
            console.warn(
                f"the images and groups that {self.run.path} was trained on are not all recorded, "
                f"and its data is not at hand. If some of them are in {path}, the figures will be "
                "too good."
            )
        dataset = without_trained(as_test_set(table, split or "test", info, trained), trained)
        where = {"data.name": "custom", "data.path": storage.locate(path), "data.viewpoints": "all"}
        return self._replace(config=configs.with_values(self.config, where), dataset=dataset)

    def provenance(self, split: str) -> Json:
        """The data, weights and code that a result on `split` depends on.

        It is reused only while they are the same.
        """
        provenance = {
            "split": split,
            "fingerprint": self.dataset.info.fingerprints[split],
            "weights": self.model.fingerprint(),
            "dtype": self.config.model.dtype,
            "precision": self.config.model.precision,
            "official_data": self.dataset.info.official,
            "selected_on": self.config.train.select_on,
        }
        if self.seen(split):
            provenance["seen"] = self.seen(split)
        if self.model.code:
            provenance["code"] = dict(self.model.code)
        return provenance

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
        data = self.config.data
        provenance = self.provenance(split) | rests_on
        different = result_files.differences(self.run, provenance)
        # An imported run has no fingerprints, so only its config can show that these are other
        # images.
        if data.name != self.run.config().data.name and not self.run.data_info().fingerprints:
            different = {"fingerprint": provenance["fingerprint"], **different}
        data_name = (
            f"official {data.name}"
            if self.dataset.info.official
            else PurePath(data.path or "").name
        )
        return ResultFiles(
            self.run, name, provenance, different, result_files.label(different, data_name)
        )

    def with_full_precision(self) -> "LoadedRun":
        """The run, made to multiply in full float32 on an accelerator too, for attacks.

        This changes only a float32 model whose precision is `default`. On a CPU, `default` already
        means full float32, so results keep their names and are shared with those made on one.
        """
        network = self.model.network
        has_defaults = network.dtype == "float32" and network.precision == "default"
        if jax.default_backend() == "cpu" or not has_defaults:
            return self
        return self._replace(
            model=dataclasses.replace(self.model, network=network.clone(precision="highest"))
        )
