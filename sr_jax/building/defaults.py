"""Works out the config fields whose defaults depend on other fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sr_jax import config as configs
from sr_jax import parts, routing
from sr_jax.building import dataset, timm_files
from sr_jax.config import Config, unasked
from sr_jax.config.fields import FIELDS
from sr_jax.config.own_parts import own_parts
from sr_jax.data import builtin
from sr_jax.errors import UserError
from sr_jax.learning import schedules, transformations
from sr_jax.losses import classification
from sr_jax.models import backbones
from sr_jax.models.classifier import routing_of
from sr_jax.routing import Quick
from sr_jax.runs import pretrained
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.runs.damage import if_readable

_USUAL_RATE = 0.001
_OPTIMIZERS_BY_RATE = {
    # These choose their own step size, or nearly.
    1.0: (
        "adadelta",
        "lars",
        "lbfgs",
        "polyak_sgd",
        "contrib.cocob",
        "contrib.dadapt_adamw",
        "contrib.dog",
        "contrib.dowg",
        "contrib.momo",
        "contrib.prodigy",
        "contrib.schedule_free_sgd",
    ),
    0.1: ("sgd", "sgd_muon", "noisy_sgd", "optimistic_gradient_descent", "adagrad", "sm3"),
    0.01: (
        "adafactor",
        "fromage",
        "lamb",
        "novograd",
        "contrib.madgrad",
        "contrib.momo_adam",
        "contrib.muon",
    ),
    0.003: ("adamw",),
    0.0025: ("contrib.schedule_free_adamw",),
}
_RATES = {name: rate for rate, names in _OPTIMIZERS_BY_RATE.items() for name in names}
_IMAGENET_SIDE = 224
_HEAD_SIZES = ("depth", "capsules", "pose_size", "iterations", "first_stride")
_BUILT_IN_PARTS: dict[str, Mapping[str, Any]] = {
    "model.backbone": backbones.BUILT_IN,
    "model.head": routing.BUILT_IN,
    "train.loss": classification.BUILT_IN,
    "train.optimizer": transformations.BUILT_IN,
    "train.schedule": schedules.BUILT_IN,
}


def resolve(
    config: Config, conventions: Conventions = CURRENT, stored: Config | None = None
) -> Config:
    """`config` as a run stores it: checked, and with every default decided.

    Args:
      config: as the user gave it. Resolving the result again changes nothing.
      conventions: the run's.
      stored: the config of the run, if it exists. It stands in for initial weights that are gone.
    """
    config = configs.with_values(config, {})
    dataset.refuse_contradictions(config)
    _require_pixel_units(config.adversary)
    config = configs.with_values(config, _built_in_names(config))

    source = _source_config(config) or stored
    if source and config.train.init_from and conventions.follows_source_network:
        config = configs.with_values(config, _network_of_source(config, source))
    if parts.is_timm(config.model.backbone):
        config = configs.with_values(config, _for_pretrained_backbone(config, stored or source))

    values = {name: unasked.plain(value) for name, value in configs.flatten(config).items()}
    values["model.depth"] = _depth(config.model)
    return configs.with_values({}, values | _from_recipe(config, conventions))


def _require_pixel_units(adversary: Config) -> None:
    for name in ("eps", "step_size"):
        size = adversary[name] or 0
        if adversary.norm == "linf" and size > 1:
            raise UserError(
                f"adversary.{name} is in pixel units, where 1 is black to white. For {size:g} "
                f"levels, write {size:g}/255."
            )


def _built_in_names(config: Config) -> dict[str, Any]:
    """The names of built-in parts that were given as a class or a function.

    Both ways of giving a part then make the same run.
    """
    if not own_parts(config):
        return {}

    def name_of(field: str, given: Any) -> Any:
        for name, part in _BUILT_IN_PARTS[field].items():
            if hasattr(part, "__qualname__") and parts.name_of(part) == given:
                return name
        return given

    changes = {field: name_of(field, config[field]) for field in _BUILT_IN_PARTS}
    changes["model.layers"] = [
        {key: name_of("model.head", value) for key, value in layer.items()}
        for layer in config.model.layers
    ]
    return changes


def _source_config(config: Config) -> Config | None:
    """The config of the run in `train.init_from`, if there is one."""
    source = config.train.init_from
    return if_readable(pretrained.named(source).config) if source else None


def _network_of_source(config: Config, source: Config) -> dict[str, Any]:
    """The source's values for the fields of the network that the user has not asked for.

    The head is always the config's. Its sizes are the source's only if that has the same head.
    """
    ours, theirs = config.model, source.model
    if parts.is_own(theirs.backbone) and isinstance(ours.backbone, unasked.Unasked):
        # A run may come from someone else, so training never imports what only that run names.
        raise UserError(
            f"train.init_from={config.train.init_from} has a backbone of its author's own. To use "
            f"it, add --config.model.backbone={theirs.backbone}."
        )
    taken = []
    if isinstance(ours.backbone, unasked.Unasked):
        taken.append("backbone")
    has_same_backbone = bool(taken) or ours.backbone == theirs.backbone
    if has_same_backbone and not ours.backbone_args and not parts.is_timm(theirs.backbone):
        taken.append("backbone_args")
    if isinstance(ours.channels, unasked.Unasked) and has_same_backbone:
        taken.append("channels")

    if ours.head == theirs.head and not ours.layers:
        sizes = [name for name in _HEAD_SIZES if isinstance(ours[name], unasked.Unasked)]
        if not theirs.layers:
            taken += sizes
        elif len(sizes) == len(_HEAD_SIZES) and not own_parts(source, ["model.layers"]):
            taken += [*sizes, "layers"]
    values = configs.flatten(source)
    return {f"model.{name}": values[f"model.{name}"] for name in taken}


def _for_pretrained_backbone(config: Config, earlier: Config | None) -> dict[str, Any]:
    """The backbone's architecture, and the image size that its weights were trained at.

    If a `timm:PATH` is gone, the architecture is that in the `earlier` config, of the run itself or
    of its source.
    """
    name, given = config.model.backbone, config.model.backbone_args.to_dict()
    recorded = given
    if earlier and parts.without_folders(earlier.model.backbone) == parts.without_folders(name):
        recorded = earlier.model.backbone_args.to_dict()
    described = timm_files.describe(name, recorded)
    if given and parts.hashable(given) != parts.hashable(described):
        raise UserError(
            f"model.backbone_args cannot be set for {name}, because its files decide the "
            "architecture."
        )

    changes: dict[str, Any] = {"model.backbone_args": described}
    data = config.data
    if data.name not in builtin.SETS and not (data.image_size or data.canvas):
        changes["data.image_size"] = _IMAGENET_SIDE
    return changes


def _depth(model: Config) -> int:
    """The number of routing layers: as `model.layers` has it, and 0 for the user's own head."""
    if parts.is_own(model.head) and not routing_of(model.head):
        return 0
    if not model.depth:
        raise UserError(f"model.depth must be {FIELDS['model.depth'].kind.wanted}, not 0.")
    if not model.layers:
        return int(model.depth)
    depth = len(model.layers) - 1
    if model.depth not in (1, depth):
        raise UserError(
            f"model.depth={model.depth} contradicts model.layers, which has {depth} routing "
            "layer(s). Leave model.depth at 1."
        )
    return depth


def _from_recipe(config: Config, conventions: Conventions) -> dict[str, Any]:
    """The values that `train.recipe` gives to the fields that are not set."""
    model, train = config.model, config.train
    class_layer = model.layers[-1] if model.layers else {}
    class_routing = routing_of(class_layer.get("routing", model.head))
    loss = train.loss or "cross_entropy"
    if class_routing and config.data.name == "smallnorb":
        loss = train.loss or class_routing.viewpoint_loss

    quick = class_routing.quick if class_routing and train.recipe != "paper" else Quick()
    if train.recipe != "paper" and quick.optimizer == "sgd":
        if loss in ("margin", "spread") and conventions.fits_optimizer_to_loss:
            # These losses take the activations, and not their logarithms. With many classes those
            # start near 0, where their gradient is too small for SGD. Adam's steps do not depend on
            # its size.
            quick = dataclasses.replace(quick, optimizer="adamw", learning_rate=_RATES["adamw"])
        elif train.recipe == "modern":
            quick = dataclasses.replace(quick, optimizer="sgd_muon")

    worked_out = {
        "model.init_scheme": _init_scheme(config),
        "train.loss": loss,
        "train.select_by": "balanced_accuracy" if train.class_weights else None,
        **_optimizer_fields(train.optimizer or quick.optimizer, quick, conventions),
        **configs.flatten({"data": builtin.augmentation(config.data.name)}),
    }
    if train.recipe == "modern":
        worked_out |= _modern_fields(config, loss, quick)
    return {name: value for name, value in worked_out.items() if config[name] is None}


def _init_scheme(config: Config) -> str:
    if config.train.recipe != "paper":
        return "quick"
    return "convnet" if config.model.backbone == "convnet" else "he"


def _optimizer_fields(name: str, quick: Quick, conventions: Conventions) -> dict[str, Any]:
    rate, schedule = _USUAL_RATE, None
    if name == quick.optimizer:
        rate = quick.learning_rate
    elif name in transformations.BUILT_IN or conventions.has_defaults_for_optax:
        rate = _RATES.get(name, _USUAL_RATE)
        schedule = "constant" if name.startswith("contrib.schedule_free") else None
    return {"train.optimizer": name, "train.learning_rate": rate, "train.schedule": schedule}


def _modern_fields(config: Config, loss: str, quick: Quick) -> dict[str, Any]:
    """Where the `modern` recipe differs from the `quick` one, apart from its optimiser."""
    data, usual = config.data, builtin.augmentation(config.data.name)
    fields: dict[str, Any] = {}
    if usual["pad"]:  # These are photographs. Digits keep a black border.
        fields["data.pad"] = usual["pad"] // 2
        fields["data.reflect"] = None if data.pad == 0 else True
    flips = usual["flip"] if data.flip is None else data.flip
    if flips:
        fields["data.alternate_flips"] = True
    if loss == "cross_entropy":
        fields["model.logit_scale"] = quick.logit_scale
        if not config.adversary.eps:  # Smoothing can mask the gradients that the adversary needs.
            fields["train.label_smoothing"] = 0.1
    return fields
