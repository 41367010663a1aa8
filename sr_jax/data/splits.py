"""Decides which rows of a table a run trains on, and which it holds out.

docs/data.md gives the rule.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from sr_jax.data import identity, sampling
from sr_jax.data.rules import CURRENT, Rules
from sr_jax.data.trained_images import Known
from sr_jax.data.types import SPLITS, DataInfo, Table
from sr_jax.errors import UserError
from sr_jax.runtime import console

FAMILIAR = {"elevation": (0, 1, 2), "azimuth": (30, 32, 34, 0, 2, 4)}
"""smallNORB's familiar views, in the units of its files: azimuths are in tens of degrees."""
_USUAL_VALIDATION_FRACTION = 0.1

Rows = dict[str, np.ndarray]
"""The rows of the table that are in each split, in order."""


class Division(NamedTuple):
    """How a table was split.

    Attributes:
      rows: of each split.
      before_validation: the training rows, before validation was held out of them.
      left_out: for each of the table's own held-out splits, the number of images that the initial
          weights had trained on.
      clusters: [N]. Images with the same number are copies, variants, or of one group.
    """

    rows: Rows
    before_validation: np.ndarray
    left_out: dict[str, int]
    clusters: np.ndarray


class _Columns(NamedTuple):
    """What splitting needs to know of each row, [N].

    Attributes:
      clusters: a cluster stays in one split.
      keys: of the pixels. They give an order that depends on no seed and no file name.
      is_free: whether the row may be held out, because the initial weights have not trained on its
          cluster.
    """

    labels: np.ndarray
    clusters: np.ndarray
    keys: np.ndarray
    is_free: np.ndarray

    def take(self, rows: np.ndarray) -> "_Columns":
        return _Columns(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Splitter:
    """The settings for splitting.

    Each attribute is the `data.` field of its name, except for the three below.

    Attributes:
      seed: the run's.
      is_published: whether the set keeps the order and the test images that it is known by, as the
          built-in ones do.
      rules: those that the run began with.
    """

    seed: int = 0
    is_published: bool = False
    rules: Rules = CURRENT
    test_fraction: float = 0.2
    validation_fraction: float = _USUAL_VALIDATION_FRACTION
    limit: int | None = None
    sample: int | None = None
    viewpoints: str = "all"
    folds: int | None = None
    fold: int | None = None

    @property
    def test_splits(self) -> tuple[str, ...]:
        """The splits that a finished run is tested on."""
        return ("test",) if self.viewpoints == "all" else ("test_familiar", "test_novel")

    def training_examples(self, info: DataInfo) -> int:
        """About how many examples will be left for training, before the source is read."""
        given = info.examples
        if self.folds:
            count: float = round(sum(given.values()) * (1 - 1 / self.folds))
        elif "test" in given:
            count = given["train"]
        else:
            count = given["train"] * (1 - self.test_fraction)
        limit = self.limit or self.sample
        if limit:
            count = min(count, limit)
        if self.viewpoints != "all":
            count /= 3
        if self.folds or "validation" not in given:
            count *= 1 - self.validation_fraction
        return round(count)

    def split(self, table: Table, identities: np.ndarray, inherited: Known) -> Division:
        """Splits a table, whose rows have these `identities`.

        No image that is `inherited` is held out.
        """
        if not self.rules.keeps_copies_together:
            table = table._replace(groups=None)
            inherited = Known()
        has_groups = table.groups is not None
        is_fair = bool(self.folds) or (self.rules.keeps_copies_together and not self.is_published)
        columns = self._columns(table, identities, inherited, is_fair)

        splits = self._by_fold(table, columns, self.folds) if self.folds else table.splits
        rows, left_out = _given_splits(splits, columns.is_free)
        draws_validation = "validation" not in rows and self.validation_fraction > 0
        if is_fair:
            rows = self._fair_splits(rows, columns, draws_validation)
        else:
            rows = self._splits_in_order(rows, columns)
        if self.viewpoints != "all" and table.views is not None:
            rows = _by_viewpoint(rows, table.views, self.viewpoints)

        before_validation = rows["train"]
        if draws_validation:
            rows |= self._validation(rows["train"], columns, is_stratified=is_fair or has_groups)
        rows = self._without_empty_splits(rows, columns, draws_validation, has_groups)
        return Division(rows, before_validation, left_out, columns.clusters)

    def _columns(
        self, table: Table, identities: np.ndarray, inherited: Known, is_fair: bool
    ) -> _Columns:
        rules = self.rules
        if self.is_published:
            # Published figures count an image that resembles a training image, so ours do too.
            rules = rules._replace(keeps_variants_together=False)

        if is_fair:
            clusters = identity.clusters_of(identities, table, rules)
        elif table.groups is not None:
            clusters = table.groups
        else:
            clusters = np.arange(len(identities))

        if rules.keeps_variants_together:
            is_known = inherited.has_relative_of(identities)
        else:
            is_known = inherited.has_copy_of(identities)
        is_free = ~np.isin(clusters, clusters[is_known])
        return _Columns(table.labels, clusters, identities["original"], is_free)

    def _by_fold(self, table: Table, columns: _Columns, folds: int) -> np.ndarray:
        """Each row's split, [N]: `test` for this run's fold, and `train` for the other folds."""
        count = len(np.unique(columns.clusters))
        if count < folds:
            what = "different images" if table.groups is None else "groups"
            raise UserError(
                f"data.folds={folds} needs at least {folds} {what}, and the data has {count}."
            )
        own_splits = np.unique(table.splits)
        if len(own_splits) > 1:
            console.say(
                f"data.folds pools the data's own splits ({', '.join(own_splits)}), and divides "
                "all their images."
            )
        fold_of_row = sampling.folds_of(columns.labels, columns.clusters, columns.keys, folds)
        return np.where(fold_of_row == self.fold, "test", "train")

    def _fair_splits(self, rows: Rows, columns: _Columns, draws_validation: bool) -> Rows:
        """Splits that share no cluster, in an order whose first rows are a fair sample."""
        rows = _without_overlap(rows, columns.clusters)
        if "test" not in rows:
            later_share = 0.0
            if draws_validation:
                later_share = self.validation_fraction * (1 - self.test_fraction)
            rows |= self._test_split(rows["train"], columns, later_share)
        for name in rows:
            if name != "train" or self.limit:  # Each epoch shuffles the training images anyway.
                rows[name] = _in_fair_order(rows[name], columns)
        return self._limited(rows, columns.labels)

    def _splits_in_order(self, rows: Rows, columns: _Columns) -> Rows:
        """The table's own splits, in the order of its files."""
        if "test" not in rows:
            rows = rows | self._test_split(rows["train"], columns, later_share=0)
        return self._limited(rows, columns.labels)

    def _test_split(self, train: np.ndarray, columns: _Columns, later_share: float) -> Rows:
        """Divides the rows `train` into a training and a test split."""
        candidates = columns.take(train)
        is_held = self._stratified(candidates, sampling.TEST, self.test_fraction, later_share)
        return {"train": train[~is_held], "test": train[is_held]}

    def _validation(self, train: np.ndarray, columns: _Columns, is_stratified: bool) -> Rows:
        """Divides the rows `train` into a training and a validation split."""
        if is_stratified:
            candidates = columns.take(train)
            is_held = self._stratified(candidates, sampling.VALIDATION, self.validation_fraction)
            return {"train": train[~is_held], "validation": _in_fair_order(train[is_held], columns)}
        order = sampling.permutation(len(train), self.seed, sampling.VALIDATION)
        is_free = columns.is_free[train]
        free = order[is_free[order]]
        count = max(1, round(self.validation_fraction * len(train)))
        is_held = np.isin(np.arange(len(train)), free[:count])
        return {"train": train[~is_held], "validation": train[is_held]}

    def _stratified(
        self, columns: _Columns, stream: int, share: float, later_share: float = 0
    ) -> np.ndarray:
        """bool [N]: `share` of each class, from the free images.

        It leaves some for training, and for a later split that is to take `later_share`.
        """
        classes = int(columns.labels.max(initial=0)) + 1
        free = columns.take(columns.is_free)

        # Where few images are free, this split and the later one divide them.
        wanted = np.rint(share * np.bincount(columns.labels, minlength=classes))
        free_images = np.bincount(free.labels, minlength=classes)
        affordable = np.rint(free_images * share / (share + later_share))
        wanted = np.minimum(wanted, affordable).clip(1)

        # Training keeps a cluster of each class, and so does the later split, if the class has
        # enough.
        free_clusters = _clusters_per_class(free, classes)
        all_clusters = _clusters_per_class(columns, classes)
        spare = np.minimum(free_clusters, all_clusters - 1)
        if later_share:
            spare[spare > 1] -= 1

        order = sampling.permutation(len(columns.labels), self.seed, stream)
        order = order[columns.is_free[order]]
        is_held = np.zeros(len(columns.labels), bool)
        shuffled = columns.take(order)
        is_held[order] = sampling.hold_out(shuffled.labels, shuffled.clusters, wanted, spare)
        return is_held

    def _limited(self, rows: Rows, labels: np.ndarray) -> Rows:
        """What `limit` or `sample` leaves of each split."""
        limited = {}
        for name, split in rows.items():
            seed = self.seed if name == "train" else 0  # Every seed is tested on the same sample.
            what = f"the {name} split"
            chosen = sampling.choose_rows(
                labels[split], self.limit, self.sample, seed, prefix="data.", what=what
            )
            limited[name] = split[chosen]
        return limited

    def _without_empty_splits(
        self, rows: Rows, columns: _Columns, draws_validation: bool, has_groups: bool
    ) -> Rows:
        """Refuses an empty split.

        Only a validation split that the user did not ask for may be dropped.
        """
        empty = [name for name in rows if not len(rows[name])]
        if not empty:
            return rows
        if empty[0] != "train" and not columns.is_free.all():
            cause = (
                "The weights of train.init_from were trained on all the images that it could have."
            )
        else:
            cause = f"Too few different {'images or groups' if has_groups else 'images'} are left."
        is_default = draws_validation and self.validation_fraction == _USUAL_VALIDATION_FRACTION
        if empty != ["validation"] or not is_default:
            raise UserError(
                f"The {empty[0]} split has no examples. {cause} {self._advice(draws_validation)}"
            )
        console.warn(f"there is no validation split, so the last epoch is reported. {cause}")
        return {name: split for name, split in rows.items() if name != "validation"}

    def _advice(self, draws_validation: bool) -> str:
        remedies = ["Give more data"]
        if self.limit:
            remedies.append("change data.limit")
        if self.sample:
            remedies.append("change data.sample")
        if self.viewpoints != "all":
            remedies.append("change data.viewpoints")
        if draws_validation:
            remedies.append("set data.validation_fraction=0")
        return ", or ".join(remedies) + "."


def _given_splits(splits: np.ndarray, is_free: np.ndarray) -> tuple[Rows, dict[str, int]]:
    """The rows of the table's own splits, and the number that each one loses.

    A held-out split loses the rows that are not free.
    """
    rows = {}
    left_out = {}
    for name in SPLITS:
        given = np.flatnonzero(splits == name)
        if not len(given):
            continue
        rows[name] = given if name == "train" else given[is_free[given]]
        if len(rows[name]) < len(given):
            left_out[name] = len(given) - len(rows[name])
    return rows, left_out


def _clusters_per_class(columns: _Columns, classes: int) -> np.ndarray:
    pairs = np.stack([columns.labels, columns.clusters])
    labels, _ = np.unique(pairs, axis=1)
    return np.bincount(labels, minlength=classes)


def _in_fair_order(rows: np.ndarray, columns: _Columns) -> np.ndarray:
    return rows[sampling.fair_order(columns.labels[rows], columns.keys[rows])]


def _without_overlap(rows: Rows, clusters: np.ndarray) -> Rows:
    """The user's splits, where each cluster is in only one.

    A cluster that is in several stays in the test split, or else in the validation split.
    """
    rows = dict(rows)
    for keeper, loser in (("test", "train"), ("test", "validation"), ("validation", "train")):
        if keeper not in rows or loser not in rows:
            continue
        is_shared = np.isin(clusters[rows[loser]], clusters[rows[keeper]])
        rows[loser] = rows[loser][~is_shared]
        if is_shared.any():
            console.say(
                f"Leaving {is_shared.sum():,} image(s) out of the {loser} split, because the "
                f"{keeper} split has a copy of each, or another image of its group."
            )
    return rows


def _by_viewpoint(rows: Rows, views: np.ndarray, experiment: str) -> Rows:
    """Keeps only the familiar views for training, and divides the test split by its views."""
    column = list(FAMILIAR).index(experiment)
    is_familiar = np.isin(views[:, column], FAMILIAR[experiment])
    train, test = rows["train"], rows["test"]
    return {
        "train": train[is_familiar[train]],
        "test": test,
        "test_familiar": test[is_familiar[test]],
        "test_novel": test[~is_familiar[test]],
    }
