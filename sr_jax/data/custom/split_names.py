"""Finds the split that a folder, a file, an array or a cell is named after.

A name has a *role*. The roles `holdout` and `eval` become a split only once the other roles in the
data are known.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from sr_jax.data.custom.found_images import Where
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.data.types import SPLITS

T = TypeVar("T")

ROLES = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("test", "tests", "testing", "tst", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating"), "validation"),
    **dict.fromkeys(("dev", "devel", "development"), "validation"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
"""A word in a name -> its role."""
_FILLER = "sets?|data|dataset|images?|imgs?|pics|pictures|photos|files|folder|dir|split|samples"
_ROLE_WORD = re.compile(f"({'|'.join(ROLES)})(?:{_FILLER})?")


class SplitName(NamedTuple):
    """A name's role, or "" if it has none, and its other words.

    `seg_train` has the role `train` and the rest `seg`.
    """

    role: str
    rest: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the name says nothing but its role, as `training_set` does."""
        return bool(self.role) and not self.rest

    @property
    def is_held_out(self) -> bool:
        """Whether it has a role other than `train`."""
        return self.role not in ("", "train")


@functools.lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName:
    """Reads a name. One with two roles has none."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()  # trainImages
    joined = re.sub(r"(hold|held)[\W_]out", r"\1out", spaced)
    roles = set()
    rest = []
    for word in re.findall(r"t10k|[^\W\d_]+", joined):
        role_word = _ROLE_WORD.fullmatch(word)
        if role_word:
            roles.add(ROLES[role_word[1]])
        elif not re.fullmatch(_FILLER, word):
            rest.append(word)
    role = roles.pop() if len(roles) == 1 else ""
    return SplitName(role, tuple(rest))


def first_role(names: Iterable[str]) -> str:
    """The role of the first of `names` that has one, or ""."""
    for name in names:
        role = split_name(name).role
        if role:
            return role
    return ""


def by_split(by_role: Mapping[str, list[T]], survey: Survey) -> dict[str, list[T]]:
    """Regroups folders, files or arrays from their roles to their splits, with `train` first."""
    roles = [role for role in (*SPLITS, "holdout", "eval") if by_role.get(role)]
    splits: dict[str, list[T]] = {}
    for role in roles:
        split = _split_of(role, roles, survey)
        splits.setdefault(split, []).extend(by_role[role])
    return splits


def splits_of_rows(roles: Sequence[str], where: Where, survey: Survey) -> list[str]:
    """Each row's split.

    Rows without a role are for training, unless other rows are marked as that.
    """
    distinct = set(roles)
    if len(distinct) == 1:
        return ["train"] * len(roles)
    if {"", "train"} <= distinct:
        unmarked = (where(row) for row, role in enumerate(roles) if not role)
        survey.problem(
            f"Other images are in splits, but not {listed(unmarked)}. Give every row a split in a "
            "column `split`, or leave those images out with data.exclude."
        )
    splits = {role: _split_of(role or "train", distinct, survey) for role in distinct}
    return [splits[role] for role in roles]


def require_one(what: str, candidates: Sequence[str], survey: Survey) -> None:
    """Refuses several candidates for one split."""
    if len(candidates) > 1:
        survey.problem(
            f"{' and '.join(candidates)} in {survey.root} could each be the {what} set. "
            "Merge them, or leave out all but one with data.exclude."
        )


def _split_of(role: str, roles: Collection[str], survey: Survey) -> str:
    """The split that a role stands for, among these `roles`.

    `holdout` and `eval` are the test set. Beside a test set, `eval` is for validation, and
    `holdout` is unclear.
    """
    if role in SPLITS:
        return role
    if "test" not in roles:
        return "test"
    if role == "holdout":
        survey.problem(
            f"{survey.root} has both a test set and a holdout set. If the holdout set is for "
            "choosing the epoch, rename it to val. If it is the final test, rename it to test, "
            "and the test set to val. Or leave one out with data.exclude."
        )
    return "validation"
