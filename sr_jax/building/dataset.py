"""Opens the data that a config names, and splits it."""

import dataclasses
import functools

from sr_jax.building import unused_fields
from sr_jax.config import Config
from sr_jax.data import builtin
from sr_jax.data.builtin import smallnorb, sources
from sr_jax.data.custom import own_images
from sr_jax.data.custom.options import Options
from sr_jax.data.rules import CURRENT, Rules
from sr_jax.data.split_data import SplitData, split_source
from sr_jax.data.splits import Splitter
from sr_jax.data.trained_images import TrainedImages
from sr_jax.data.types import LARGEST_SIDE, DataInfo, Dataset, Source
from sr_jax.errors import UserError
from sr_jax.runs import pretrained


def load(config: Config, strict: bool = True) -> Dataset:
    """The splits that a run with this config uses.

    Args:
      config: its `data` fields and `seed` are read. With `train.init_from`, no image that those
        weights trained on is held out.
      strict: whether to refuse images that would go unused, and fields that would have no effect.
        Without it they are warned of, which suits a run that exists already: its fingerprints tell
        whether the data is the same.

    Returns:
      `info`, and `splits`: `train`, `test` and usually `validation`, each uint8 images [N, H, W, C]
      and labels [N].

    Example:
      >>> from sr_jax import config, data
      >>> data.load(config.load("digits_sr")).splits["test"].images.shape
      (360, 8, 8, 1)
    """
    source_run = config.train.init_from
    earlier = pretrained.named(source_run).trained_images() if source_run else None
    inherited = (earlier or TrainedImages()).handed_on()
    data = split(open_source(config, strict), config, inherited)
    return Dataset(data.info, data.splits)


def open_source(config: Config, strict: bool = True, *, rules: Rules = CURRENT) -> Source:
    """Lists the data without decoding any image. For the built-in sets, it opens no file.

    `strict` is as in `load`. `rules` are those that the run began with.
    """
    data = config.data
    refuse_contradictions(config)
    if strict:
        unused_fields.check_data(config)
    # This is no contradiction in a sweep, which fills in each fold.
    if data.folds and data.fold is None:
        raise UserError(
            f"data.folds={data.folds} needs data.fold, from 0 to {data.folds - 1}: the fold to "
            "test this run on. To train on every fold, set only data.folds in a sweep."
        )

    source = _source(data, strict, rules)
    height, width, _ = source.info.shape
    if max(height, width) > LARGEST_SIDE:
        raise UserError(
            f"The images are {height}×{width}, and the limit is {LARGEST_SIDE} a side. Set "
            "data.image_size."
        )
    if strict:
        unused_fields.check_data(config, source.info)
    return source._replace(info=_on_canvas(source.info, data.canvas))


def split(
    source: Source, config: Config, earlier: TrainedImages, rules: Rules = CURRENT
) -> SplitData:
    """Reads the images and makes the splits. None that is `earlier.inherited` is held out."""
    return split_source(source, splitter_of(config, rules), earlier)


def splitter_of(config: Config, rules: Rules = CURRENT) -> Splitter:
    """The config's settings for splitting."""
    data = config.data
    return Splitter(
        seed=config.seed,
        is_published=data.name in builtin.SETS,
        rules=rules,
        test_fraction=data.test_fraction,
        validation_fraction=data.validation_fraction,
        limit=data.limit,
        sample=data.sample,
        viewpoints=data.viewpoints,
        folds=data.folds,
        fold=data.fold,
    )


def refuse_contradictions(config: Config) -> None:
    """Refuses `data.` fields that cannot all be followed."""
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


def with_given_statistics(config: Config, info: DataInfo) -> DataInfo:
    """`info` with `data.mean` and `data.std`, where those are given."""
    channels = info.shape[2]
    for name in ("mean", "std"):
        values = config.data[name]
        if not values:
            continue
        if len(values) not in (1, channels):
            raise UserError(
                f"data.{name} has {len(values)} numbers, and the images have {channels} "
                "channel(s). Give one number, or one for each channel."
            )
        info = dataclasses.replace(info, **{name: values * (channels // len(values))})
    return info


def _source(data: Config, strict: bool, rules: Rules) -> Source:
    if data.name in builtin.SETS:
        data_set = builtin.SETS[data.name]
        if data.name == "smallnorb" and (data.stereo or data.image_size):
            data_set = smallnorb.arranged(data.stereo, data.image_size)
        read = functools.partial(
            sources.read_table, data.name, data_set, data.path, data.cache, data.mirror
        )
        return Source(data_set.info, read)

    if data.name == "custom":
        if not data.path:
            raise UserError(
                f"data.name=custom needs --config.data.path: {own_images.WHAT_IS_READ}."
            )
        fields = {name: data[name] for name in Options._fields if name in data}
        return own_images.source(data.path, Options(**fields, rules=rules), strict)

    from sr_jax.data.tfds import stock  # noqa: PLC0415  TFDS takes seconds to import.

    return stock.source(
        data.name.removeprefix("tfds:"), data.cache, data.image_size, data.resize, rules
    )


def _on_canvas(info: DataInfo, side: int | None) -> DataInfo:
    """The model takes the canvas. Training images keep their size until they are on the device."""
    if side is None:
        return info
    height, width, channels = info.stored_shape
    if side < max(height, width):
        raise UserError(
            f"data.canvas={side} is too small for the images, which are {height}×{width}."
        )
    return dataclasses.replace(info, shape=(side, side, channels), stored_size=(height, width))
