"""Fills in the config fields that depend on others, and makes the network that a config describes."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from sr_jax import config as configs
from sr_jax.config import Config, parts
from sr_jax.config.fields import FIELDS
from sr_jax.data import builtin, seen
from sr_jax.data.field_checks import check_fields
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.models import Classifier, backbones
from sr_jax.models.classifier import routing_of
from sr_jax.routing import Quick, Routing
from sr_jax.runs import timm_files, unused_fields
from sr_jax.runs.folder import Run

_LEARNING_RATES = {
    **dict.fromkeys(
        ("adadelta", "lars", "lbfgs", "polyak_sgd", "contrib.cocob", "contrib.dadapt_adamw"), 1.0
    ),
    **dict.fromkeys(("contrib.dog", "contrib.dowg", "contrib.momo", "contrib.prodigy"), 1.0),
    **dict.fromkeys(
        ("sgd", "sgd_muon", "noisy_sgd", "optimistic_gradient_descent", "adagrad", "sm3"), 0.1
    ),
    **dict.fromkeys(
        ("adafactor", "fromage", "lamb", "novograd", "contrib.madgrad", "contrib.momo_adam"), 0.01
    ),
    "adamw": 0.003,
    "contrib.muon": 0.01,
    "contrib.schedule_free_adamw": 0.0025,
    "contrib.schedule_free_sgd": 1.0,
}
"""Default learning rates.

Other optimisers get 0.001. Those that choose their own step size get a factor of 1.
"""
_IMAGENET_SIDE = 224


def resolve(config: Config, stored: Config | None = None) -> Config:
    """`config` as a run stores it: checked, and with the loss, optimiser, learning rate and
    augmentation decided.

    Args:
      config: as the user gave it.
      stored: the config of the run, if it exists. The run keeps the defaults that an earlier
        release gave it.
    """
    config = configs.with_values(config, {})
    check_fields(config)
    unused_fields.refuse_given(config)
    _require_pixel_units(config.adversary)
    if parts.is_timm(config.model.backbone):
        config = configs.with_values(config, _for_pretrained_backbone(config, stored))
    config = configs.with_values(config, {"model.depth": _depth(config.model)})
    routing = routing_of((config.model.layers or [{}])[-1].get("routing", config.model.head))
    is_quick, is_modern = config.train.recipe != "paper", config.train.recipe == "modern"
    recipe = routing.quick if routing and is_quick else Quick()
    if is_modern and recipe.optimizer == "sgd":
        recipe = dataclasses.replace(recipe, optimizer="sgd_muon")
    optimizer = config.train.optimizer or recipe.optimizer
    rate = (
        recipe.learning_rate
        if optimizer == recipe.optimizer
        else _LEARNING_RATES.get(optimizer, 0.001)
    )
    schedule = "constant" if optimizer.startswith("contrib.schedule_free") else None
    # Their defaults were 0.001 and no schedule.
    if stored and optimizer not in parts.BUILT_IN["train.optimizer"]:
        rate, schedule = (
            0.001 if stored.train.learning_rate == 0.001 else rate,
            stored.train.schedule and schedule,
        )
    worked_out = {
        "model.init_scheme": "quick"
        if is_quick
        else "convnet"
        if config.model.backbone == "convnet"
        else "he",
        "train.loss": routing.viewpoint_loss
        if routing and config.data.name == "smallnorb"
        else "cross_entropy",
        "train.optimizer": optimizer,
        "train.learning_rate": rate,
        "train.schedule": schedule,
        "train.select_by": "balanced_accuracy" if config.train.class_weights else None,
        **configs.flatten({"data": builtin.augmentation(config.data.name)}),
    }
    given = configs.flatten(config)
    decided = {name: value for name, value in worked_out.items() if given[name] is None}
    if is_modern:
        additions = _modern({**given, **decided}, recipe)
        decided |= {name: value for name, value in additions.items() if given[name] is None}
    config = configs.with_values(config, decided)
    unused_fields.refuse_resolved(config)
    return config


def _require_pixel_units(adversary: Config) -> None:
    for name in ("eps", "step_size") if adversary.norm == "linf" else ():
        if (size := adversary[name] or 0) > 1:
            raise UserError(
                f"adversary.{name} is in pixel units, where 1 is black to white. "
                f"For {size:g} levels, write {size:g}/255."
            )


def _depth(model: Config) -> int:
    """The number of routing layers: as `model.layers` has it, and 0 for the user's own head."""
    if parts.is_own(model.head) and not routing_of(model.head):
        return 0
    if not model.depth:
        raise UserError(f"model.depth must be {FIELDS['model.depth'].kind.wanted}, not 0.")
    if model.layers and model.depth not in (1, len(model.layers) - 1):
        raise UserError(
            f"model.depth={model.depth} contradicts model.layers, which has "
            f"{len(model.layers) - 1} routing layer(s). Leave model.depth at 1."
        )
    return len(model.layers) - 1 if model.layers else int(model.depth)


def _for_pretrained_backbone(config: Config, stored: Config | None) -> dict[str, Any]:
    """The backbone's architecture, and the image size that its weights were trained at.

    If a `timm:PATH` is gone, the architecture is that of the `stored` run, or of the run in
    `train.init_from`.
    """
    name, given = config.model.backbone, config.model.backbone_args.to_dict()
    if (
        not stored
        and config.train.init_from
        and (source := Run(seen.folder_of(config.train.init_from))).exists()
    ):
        stored = source.config()
    is_same = stored and parts.without_folders(stored.model.backbone) == parts.without_folders(name)
    described = timm_files.describe(
        name, stored.model.backbone_args.to_dict() if stored and is_same else given
    )
    if given and parts.hashable(given) != parts.hashable(described):
        raise UserError(
            f"model.backbone_args cannot be set for {name}, because its files decide the "
            "architecture."
        )
    data, changes = config.data, dict[str, Any]({"model.backbone_args": described})
    if data.name not in builtin.SETS and not (data.image_size or data.canvas):
        changes["data.image_size"] = _IMAGENET_SIDE
    return changes


def with_given_statistics(config: Config, info: DataInfo) -> DataInfo:
    """`info` with `data.mean` and `data.std`, where those are given."""
    channels, given = info.shape[2], dict[str, Any]()
    for name in ("mean", "std"):
        if values := config.data[name]:
            if len(values) not in (1, channels):
                raise UserError(
                    f"data.{name} has {len(values)} numbers, and the images have {channels} "
                    "channel(s). Give one number, or one for each channel."
                )
            given[name] = values * (channels // len(values))
    return dataclasses.replace(info, **given)


def _modern(values: Mapping[str, Any], recipe: Quick) -> dict[str, Any]:
    """The fields that the `modern` recipe changes, given the `values` of the `quick` recipe."""
    additions: dict[str, Any] = {}
    # Photographs. Digits keep a black border.
    if usual_pad := builtin.augmentation(values["data.name"])["pad"]:
        additions |= {
            "data.pad": usual_pad // 2,
            "data.reflect": True if values["data.pad"] else None,
        }
    if values["data.flip"]:
        additions["data.alternate_flips"] = True
    if values["train.loss"] == "cross_entropy":
        additions["model.logit_scale"] = recipe.logit_scale
        # Smoothing can mask the gradients that the adversary needs.
        if not values["adversary.eps"]:
            additions["train.label_smoothing"] = 0.1
    return additions


def network_of(config: Config, info: DataInfo) -> Classifier:
    """The network of a resolved config.

    If the data has not been read yet, the network does not standardise it.
    """
    fields = {**config.model.to_dict(), "backbone": parts.without_folders(config.model.backbone)}
    if fields["implementation"] == "auto":  # Only training measures the candidates.
        fields["implementation"] = "fast"
    decoded_shape = info.shape if config.train.reconstruction else None
    network = Classifier(
        len(info.classes),
        info.mean or (0.0,),
        info.std or (1.0,),
        **fields,
        decoded_shape=decoded_shape,
    )
    if parts.is_own(config.model.backbone):
        _check_arguments(
            "model.backbone", network.backbone, network.backbone_args, ("parent", "name")
        )
    if config.model.backbone == "one_conv":
        reserved = ("channels", "conv", "parent", "name")
        _check_arguments("model.backbone", backbones.OneConv, network.backbone_args, reserved)
    if parts.is_own(config.model.head):
        set_by_us = (
            [f.name for f in dataclasses.fields(Routing)]
            if network.plan
            else ("classes", "parent", "name")
        )
        _check_arguments("model.head", network.head, network.head_args, set_by_us)
    if network.layers and network.layers[-1].get("capsules", network.classes) != network.classes:
        raise UserError(
            f"model.layers ends with the class layer, and the data has {network.classes} classes, "
            f"not {network.layers[-1]['capsules']}. Leave its `capsules` out."
        )
    return network


def _check_arguments(
    field: str, module: Any, arguments: Mapping[str, Any], reserved: Collection[str]
) -> None:
    """The user's module gets only attributes that it declares, and none that the model sets."""
    own = [attribute for attribute in dataclasses.fields(module) if attribute.name not in reserved]
    names = [attribute.name for attribute in own]
    if unknown := [name for name in arguments if name not in names]:
        raise UserError(
            f"{field}_args cannot set {unknown[0]}. {module.__name__} takes: "
            f"{', '.join(names) or 'nothing'}."
        )
    for attribute in own:
        if (
            attribute.name not in arguments
            and attribute.default is attribute.default_factory is dataclasses.MISSING
        ):
            raise UserError(
                f"{module.__name__} needs --config.{field}_args.{attribute.name}=VALUE."
            )
