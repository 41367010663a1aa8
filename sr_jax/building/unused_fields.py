"""Finds the config fields that would have no effect, so that no setting is silently ignored."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from sr_jax import config as configs
from sr_jax import parts
from sr_jax.config import Config
from sr_jax.config.fields import BACKBONES, FIELDS, WHEN_EVALUATING
from sr_jax.config.model_names import CNN_HEADS, POOLING_HEADS
from sr_jax.data import DataInfo, builtin
from sr_jax.errors import UserError
from sr_jax.learning import transformations
from sr_jax.runtime import console

_OWN = "it is for your own data (data.name=custom)"
_PAPERS_DROPS = (150 / 350, 250 / 350)
"""The paper's configs set these, and they are often run with another recipe."""


class Unused(NamedTuple):
    """A row of the table: `field` has no effect if `holds`, for this `reason`.

    If a new run sets the field all the same, it is refused. A field that a study may share between
    its networks only gets a warning, and one that describes a machine is allowed.
    """

    field: str
    holds: object
    reason: str
    action: Literal["refuse", "warn", "allow"] = "refuse"


def _of_data(config: Config, info: DataInfo | None) -> Iterator[Unused]:
    data, name = config.data, config.data.name
    is_built_in, is_stock = name in builtin.SETS, name.startswith("tfds:")
    given_splits = info.examples if info else {}
    yield Unused(
        "data.path",
        name == "digits",
        "the digits come with scikit-learn. For other images, use data.name=custom or eval --data",
    )
    yield Unused("data.path", is_stock, f"{name} is looked for in data.cache")
    yield Unused("data.cache", name == "digits", "the digits come with scikit-learn", "allow")
    yield Unused("data.mirror", name == "digits", "the digits come with scikit-learn", "allow")
    yield Unused("data.mirror", name == "custom", "your own data is read where it is", "allow")
    for field in (
        "labels",
        "file_column",
        "label_column",
        "groups",
        "exclude",
        "layout",
        "pixel_max",
    ):
        yield Unused(f"data.{field}", name != "custom", _OWN)
    yield Unused(
        "data.image_size", is_built_in and name != "smallnorb", f"{_OWN}; {name} has a fixed format"
    )
    yield Unused("data.resize", is_built_in, f"{_OWN}; {name} has a fixed format")
    yield Unused("data.stereo", name != "smallnorb", "it needs data.name=smallnorb")
    yield Unused("data.fold", not data.folds, "it needs data.folds, the number of folds")
    yield Unused("data.test_fraction", data.folds, "with data.folds, one fold is the test set")
    yield Unused("data.test_fraction", "test" in given_splits, "the data has a test set of its own")
    has_own_validation = "validation" in given_splits and not data.folds
    yield Unused(
        "data.validation_fraction",
        has_own_validation and data.validation_fraction,
        "the data has a validation set of its own",
    )
    yield Unused("data.reflect", data.reflect and data.pad == 0, "it needs data.pad above 0")
    yield Unused(
        "data.alternate_flips",
        data.alternate_flips and data.flip is False,
        "it needs data.flip=true",
    )


def _of_model(model: Config) -> Iterator[Unused]:
    routes = _routes(model)
    has_own_backbone = parts.is_own(model.backbone)
    takes_no_arguments = model.backbone in BACKBONES and model.backbone != "one_conv"
    routings = [layer.get("routing", model.head) for layer in model.layers[1:]]
    yield Unused(
        "model.backbone_args",
        takes_no_arguments,
        "it needs model.backbone=one_conv, or your own backbone, model.backbone=module:Class",
    )
    yield Unused(
        "model.channels",
        parts.is_timm(model.backbone),
        "it needs a backbone that is not pretrained",
    )
    yield Unused(
        "model.channels", has_own_backbone, "your backbone takes only model.backbone_args", "warn"
    )
    yield Unused(
        "model.head_args",
        not parts.is_own(model.head),
        "it needs your own routing or head, model.head=module:Class",
    )
    yield Unused("model.layers", not routes, "it needs a routing as model.head")
    yield Unused(
        "model.head",
        routings and model.head not in routings,
        "it needs a layer in model.layers that has no other routing",
    )
    has_no_other_products = model.head in POOLING_HEADS or not model.depth
    yield Unused(
        "model.dtype", has_own_backbone and has_no_other_products, "it does not reach your backbone"
    )

    for field, key, takers in (
        ("capsules", "capsules", model.layers[:-1]),
        ("pose_size", "pose_size", model.layers),
        ("iterations", "iterations", model.layers[1:]),
        ("first_stride", "stride", model.layers[1:-1][:1]),
    ):
        all_have_their_own = model.layers and all(key in layer for layer in takers)
        yield Unused(
            f"model.{field}",
            all_have_their_own,
            f"no layer takes it. Set `{key}` in model.layers instead",
            "warn",
        )


def _of_training(config: Config, info: DataInfo | None) -> Iterator[Unused]:
    model, train = config.model, config.train
    yield Unused("train.reconstruction", not _routes(model), "it needs a head with capsules")
    yield Unused(
        "train.class_rate",
        not model.depth,
        "it needs a built-in head or a routing, whose class layer is known",
    )
    yield Unused(
        "train.label_smoothing",
        train.label_smoothing and train.loss != "cross_entropy",
        "it needs train.loss=cross_entropy",
    )

    has_steps = train.schedule == "steps" or (train.recipe == "paper" and not train.schedule)
    yield Unused(
        "train.lr_drops",
        not has_steps and train.lr_drops != _PAPERS_DROPS,
        "it needs train.schedule=steps",
    )
    by_arguments = (
        f"train.optimizer={train.optimizer} takes such settings from train.optimizer_args"
    )
    takes_momentum = train.optimizer in transformations.BUILT_IN
    yield Unused(
        "train.momentum", not takes_momentum or "momentum" in train.optimizer_args, by_arguments
    )
    loses_decay = train.weight_decay and not transformations.takes_weight_decay(train.optimizer)
    yield Unused(
        "train.weight_decay", loses_decay or "weight_decay" in train.optimizer_args, by_arguments
    )

    if info and train.select_by == "balanced_accuracy" and not train.class_weights:
        holds_out = (
            config.data.validation_fraction
            or "validation" in info.examples
            or train.select_on != "validation"
        )
        yield Unused("train.select_by", not holds_out, "it needs data.validation_fraction above 0")
    for field in ("norm", "steps", "step_size"):
        yield Unused(f"adversary.{field}", not config.adversary.eps, "it needs adversary.eps")


def _routes(model: Config) -> bool:
    """Resolving gives the user's own head a depth of 0, unless it is a routing."""
    return model.head not in CNN_HEADS and bool(model.depth)


def check(config: Config, info: DataInfo | None = None, warns: bool = True) -> None:
    """Applies the whole table to the resolved config of a new run.

    `info` is of its source, if that has been opened.
    """
    rows = [*_of_data(config, info), *_of_model(config.model), *_of_training(config, info)]
    _apply([row for row in rows if warns or row.action != "warn"], config)


def check_data(config: Config, info: DataInfo | None = None) -> None:
    """Applies the rows for the `data.` fields. The config need not be resolved."""
    _apply(list(_of_data(config, info)), config)


def _apply(rows: list[Unused], config: Config) -> None:
    values = configs.flatten(config)
    for field, holds, reason, action in rows:
        if not holds or values[field] == FIELDS[field].default:
            continue
        if action == "refuse":
            raise UserError(f"{field} would have no effect: {reason}.")
        if action == "warn":
            console.warn(f"{field} has no effect, since {reason}.")


def why_unread(field: str, config: Config) -> str | None:
    """Why the data set of `config` has no use for a field about the user's files, or None."""
    of_files = ("path", "cache", "mirror", "labels", "groups", "file_column", "label_column")
    if field.removeprefix("data.") not in of_files:
        return None
    return next(
        (row.reason for row in _of_data(config, None) if row.field == field and row.holds), None
    )


def why_ignored_on_opening(field: str, config: Config, reads_data: bool = True) -> str | None:
    """Why evaluating a trained run has no use for a field that does not change results, or None."""
    if field not in WHEN_EVALUATING:
        return "only training reads it"
    if field.startswith("data.") and not reads_data:
        return "this command does not read the run's data"
    return why_unread(field, config)
