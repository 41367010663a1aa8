"""Refuses a `data.*` field that would have no effect on the data at hand."""

from collections.abc import Iterator

from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.data import builtin
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError

_OWN = "it is for your own data (data.name=custom)"


def check_fields(config: Config, info: DataInfo | None = None) -> None:
    """Raises for fields that contradict each other, or that would change nothing.

    `data.cache` and `data.mirror` describe a machine, and may be set for any data.

    Args:
      config: any config, resolved or not.
      info: of `open_source(config)`, for the whole check of a new run. Without it, every stored run
        passes.
    """
    data = config.data
    if data.viewpoints != "all" and data.name != "smallnorb":
        raise UserError(
            f"data.viewpoints={data.viewpoints} needs data.name=smallnorb, not {data.name}."
        )
    if config.train.select_on == "test_novel" and data.viewpoints == "all":
        raise UserError("train.select_on=test_novel needs data.viewpoints=azimuth or elevation.")
    if data.limit and data.sample:
        raise UserError(
            "Give data.limit, for the first images of each split, or data.sample, but not both."
        )
    if data.folds and data.fold is not None and data.fold >= data.folds:
        raise UserError(
            f"With data.folds={data.folds}, data.fold must be from 0 to {data.folds - 1}, not "
            f"{data.fold}."
        )
    idle = [*_idle_by_name(config), *(_idle_for_new_runs(config, info) if info else ())]
    for field, why in idle:
        if data[field] != FIELDS[f"data.{field}"].default:
            shown = (
                ",".join(map(str, data[field])) if isinstance(data[field], tuple) else data[field]
            )
            raise UserError(f"data.{field}={shown} would have no effect: {why}.")


def _idle_by_name(config: Config) -> Iterator[tuple[str, str]]:
    name = config.data.name
    if config.data.folds:
        yield "test_fraction", "with data.folds, one fold is the test set"
    else:
        yield "fold", "it needs data.folds, the number of folds"
    if name != "custom":
        yield from (
            (field, _OWN)
            for field in ("labels", "file_column", "label_column", "groups", "exclude")
        )
    if name != "smallnorb":
        yield "stereo", "it needs data.name=smallnorb"
    if name in builtin.SETS:
        fixed = (
            ("layout", "pixel_max")
            if name == "smallnorb"
            else ("image_size", "layout", "pixel_max")
        )
        yield from ((field, f"{_OWN}; {name} has a fixed format") for field in fixed)


def _idle_for_new_runs(config: Config, info: DataInfo) -> Iterator[tuple[str, str]]:
    name = config.data.name
    if name.startswith("tfds:"):
        yield from (
            ("layout", _OWN),
            ("pixel_max", _OWN),
            ("path", f"{name} is looked for in data.cache"),
        )
    if name in builtin.SETS and not builtin.SETS[name].downloads:
        yield (
            "path",
            f"the data is {name}, which needs no files. For other images, use data.name=custom or "
            "eval --data",
        )
    if "test" in info.examples:
        yield "test_fraction", "the data has a test set of its own"
    if "validation" in info.examples and config.data.validation_fraction and not config.data.folds:
        yield "validation_fraction", "the data has a validation set of its own"
