"""Decides which rows of a table a run trains on, and which it holds out. docs/splits.md gives the
rule.
"""

import dataclasses

import numpy as np

from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.data import builtin, sampling, seen
from sr_jax.data.types import DataInfo, Table
from sr_jax.errors import UserError
from sr_jax.runtime import console

RULE = 2
"""The version of the rule.

Runs that were made under rule 1, which knew no copies or groups, keep their splits.
"""
FAMILIAR = {"elevation": (0, 1, 2), "azimuth": (30, 32, 34, 0, 2, 4)}
"""smallNORB's familiar views, in the units of its files: azimuths are in tens of degrees."""

Rows = dict[str, np.ndarray]
"""The rows of the table that are in each split, in order."""


@dataclasses.dataclass(frozen=True)
class Splitter:
    """The config's settings for splitting.

    Each attribute is the `data.` field of its name, except these three.

    Attributes:
      seed: the run's.
      is_built_in: whether the data is a built-in set. Those keep the order and the test set that
        they are known by.
      rule: see `RULE`.
    """

    seed: int
    is_built_in: bool
    rule: int
    test_fraction: float
    validation_fraction: float
    limit: int | None
    sample: int | None
    viewpoints: str
    folds: int | None
    fold: int | None

    @classmethod
    def of(cls, config: Config, rule: int = RULE) -> "Splitter":
        """The splitter of a run with this config."""
        data = config.data
        settings = (
            data.test_fraction,
            data.validation_fraction,
            data.limit,
            data.sample,
            data.viewpoints,
        )
        return cls(config.seed, data.name in builtin.SETS, rule, *settings, data.folds, data.fold)

    def split(
        self, table: Table, keys: np.ndarray, inherited: np.ndarray
    ) -> tuple[Rows, np.ndarray, dict[str, int]]:
        """Splits a table.

        Args:
          table: the whole data set.
          keys: [N, 2], from `seen.keys_of`.
          inherited: the keys of the images that the run's initial weights were trained on.

        Returns:
          The rows of each split; the training rows before validation was held out of them; and for
          each of the table's own held-out splits, the number of images that were left out because
          they are `inherited`.
        """
        is_fair = bool(self.folds) or (self.rule > 1 and not self.is_built_in)
        if is_fair:
            clusters = sampling.clusters_of(keys, table.groups)
        else:
            clusters = (
                np.arange(len(keys)) if self.rule == 1 or table.groups is None else table.groups
            )
        is_seen = seen.is_among(keys, inherited) & (self.rule > 1)
        is_free = ~np.isin(clusters, clusters[is_seen])

        splits = self._by_fold(table, clusters, keys, self.folds) if self.folds else table.splits
        given = {name: np.flatnonzero(splits == name) for name in ("train", "validation", "test")}
        rows = {
            name: some if name == "train" else some[is_free[some]]
            for name, some in given.items()
            if len(some)
        }
        left_out = {
            name: len(given[name]) - len(rows[name])
            for name in rows
            if len(rows[name]) < len(given[name])
        }
        if is_fair:
            rows = _without_overlap(rows, clusters)
        wants_validation = "validation" not in rows and self.validation_fraction > 0

        def hold_out(name: str, is_held: np.ndarray) -> None:
            rows["train"], rows[name] = rows["train"][~is_held], rows["train"][is_held]

        def columns() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return table.labels[rows["train"]], clusters[rows["train"]], is_free[rows["train"]]

        def put_in_fair_order(name: str) -> None:
            rows[name] = rows[name][
                sampling.fair_order(table.labels[rows[name]], keys[rows[name], 1])
            ]

        if "test" not in rows:
            later = (
                self.validation_fraction * (1 - self.test_fraction)
                if wants_validation and self.rule > 1
                else 0
            )
            hold_out("test", self._stratified(*columns(), sampling.TEST, self.test_fraction, later))
        for name in rows:
            if is_fair and (name != "train" or self.limit):
                put_in_fair_order(name)
            rows[name] = rows[name][self._limited(name, table.labels[rows[name]])]
        if self.viewpoints != "all" and table.views is not None:
            rows = _by_viewpoint(rows, table.views, self.viewpoints)
        before_validation = rows["train"]
        if wants_validation and (is_fair or (self.rule > 1 and table.groups is not None)):
            hold_out(
                "validation",
                self._stratified(*columns(), sampling.VALIDATION, self.validation_fraction),
            )
            put_in_fair_order("validation")
        elif wants_validation:
            hold_out("validation", self._at_random(is_free[rows["train"]]))
        if empty := next((name for name in rows if not len(rows[name])), None):
            if is_seen.any() and empty != "train":
                cause = (
                    "The weights of train.init_from were trained on "
                    "all the images that it could have."
                )
            else:
                cause = (
                    "Too few different "
                    f"images{'' if table.groups is None else ' or groups'} are left."
                )
            is_default = self.validation_fraction == FIELDS["data.validation_fraction"].default
            if not (
                empty == "validation" and wants_validation and is_default and len(rows["test"])
            ):
                raise UserError(
                    f"The {empty} split has no examples. {cause} {self._advice(wants_validation)}"
                )
            console.warn(f"there is no validation split, so the last epoch is reported. {cause}")
            del rows["validation"]
        return rows, before_validation, left_out

    def _by_fold(
        self, table: Table, clusters: np.ndarray, keys: np.ndarray, folds: int
    ) -> np.ndarray:
        """Each row's split, [N]: `test` for this run's fold, and `train` for the other folds."""
        if (count := len(np.unique(clusters))) < folds:
            what = "different images" if table.groups is None else "groups"
            raise UserError(
                f"data.folds={folds} needs at least {folds} {what}, and the data has {count}."
            )
        if len(own := np.unique(table.splits)) > 1:
            console.say(
                f"data.folds pools the data's own splits ({', '.join(own)}), and divides all "
                "their images."
            )
        return np.where(
            sampling.folds_of(table.labels, clusters, keys[:, 1], folds) == self.fold,
            "test",
            "train",
        )

    def _stratified(
        self,
        labels: np.ndarray,
        clusters: np.ndarray,
        is_free: np.ndarray,
        stream: int,
        share: float,
        later: float = 0,
    ) -> np.ndarray:
        """bool [N]: `share` of each class, from the free images, leaving some for training and a
        `later` share.
        """
        classes = int(labels.max(initial=0)) + 1
        sizes, free_sizes = (
            np.bincount(labels[some], minlength=classes) for some in (slice(None), is_free)
        )
        wanted = np.minimum(
            np.rint(share * sizes), np.rint(free_sizes * share / (share + later))
        ).clip(1)
        count, free_count = (
            np.bincount(
                np.unique(np.stack([labels[some], clusters[some]]), axis=1)[0], minlength=classes
            )
            for some in (slice(None), is_free)
        )
        spare = np.minimum(free_count, count - 1)  # Training keeps a cluster of each class,
        spare -= (spare > 1) & (later > 0)  # and so does the later split, if the class has enough.
        order = sampling.permutation(len(labels), self.seed, stream)
        order, is_held = order[is_free[order]], np.zeros(len(labels), bool)
        is_held[order] = sampling.hold_out(labels[order], clusters[order], wanted, spare)
        return is_held

    def _at_random(self, is_free: np.ndarray) -> np.ndarray:
        """bool [N]: the validation share of the images, whatever their classes, from the free ones."""
        order = sampling.permutation(len(is_free), self.seed, sampling.VALIDATION)
        count = max(1, round(self.validation_fraction * len(is_free)))
        return np.isin(np.arange(len(is_free)), order[is_free[order]][:count])

    def _limited(self, name: str, labels: np.ndarray) -> np.ndarray:
        """The rows that `limit` or `sample` leaves of a split.

        Every seed is tested on the same sample.
        """
        seed = self.seed if name == "train" else 0
        return sampling.choose_rows(
            labels, self.limit, self.sample, seed, prefix="data.", what=f"the {name} split"
        )

    def _advice(self, draws_validation: bool) -> str:
        fields = {
            "limit": self.limit,
            "sample": self.sample,
            "viewpoints": self.viewpoints != "all",
        }
        changes = [f"change data.{field}" for field, is_set in fields.items() if is_set]
        return (
            ", or ".join(
                ["Give more data", *changes, *["set data.validation_fraction=0"] * draws_validation]
            )
            + "."
        )


def _without_overlap(rows: Rows, clusters: np.ndarray) -> Rows:
    """The user's splits, where a cluster that is in several stays only in the test set, or else in
    validation.
    """
    rows = dict(rows)
    for held, other in (("test", "train"), ("test", "validation"), ("validation", "train")):
        if held in rows and other in rows:
            is_shared = np.isin(clusters[rows[other]], clusters[rows[held]])
            rows[other] = rows[other][~is_shared]
            if is_shared.any():
                console.say(
                    f"Leaving {is_shared.sum():,} image(s) out of the {other} split, because the "
                    f"{held} split has a copy of each, or another image of its group."
                )
    return rows


def _by_viewpoint(rows: Rows, views: np.ndarray, experiment: str) -> Rows:
    is_familiar = np.isin(views[:, list(FAMILIAR).index(experiment)], FAMILIAR[experiment])
    train, test = rows["train"], rows["test"]
    return {
        "train": train[is_familiar[train]],
        "test": test,
        "test_familiar": test[is_familiar[test]],
        "test_novel": test[~is_familiar[test]],
    }


def training_examples(info: DataInfo, config: Config) -> int:
    """About how many examples will be left for training, from a source that has not been read yet."""
    data, given = config.data, info.examples
    if data.folds:
        given = {"train": round(sum(given.values()) * (1 - 1 / data.folds)), "test": 0}
    count: float = given["train"] * (1 if "test" in given else 1 - data.test_fraction)
    count = min(count, data.limit or data.sample or count) / (1 if data.viewpoints == "all" else 3)
    return round(count * (1 if "validation" in given else 1 - data.validation_fraction))


def test_splits(config: Config) -> tuple[str, ...]:
    """The splits that a finished run is tested on."""
    return ("test",) if config.data.viewpoints == "all" else ("test_familiar", "test_novel")


def epoch_order(examples: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """The rows of each step of an epoch, [steps, batch_size].

    A partial last batch is dropped. A set smaller than one batch is repeated to fill it.
    """
    order = sampling.permutation(examples, seed, sampling.ORDER, epoch)
    return np.resize(order, (max(1, examples // batch_size), batch_size)).astype(np.int32)
