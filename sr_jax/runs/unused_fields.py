"""Refuses a config field that would have no effect, so that nobody believes a setting which was
ignored.
"""

from collections.abc import Mapping

from sr_jax import config as configs
from sr_jax.config import Config, parts
from sr_jax.config.fields import BACKBONES, FIELDS, POOLING_HEADS
from sr_jax.errors import UserError
from sr_jax.models.classifier import routing_of

_WHEN_EVALUATING = (
    "data.path",
    "data.cache",
    "data.mirror",
    "data.labels",
    "model.implementation",
    "log.progress",
)


def refuse_given(config: Config) -> None:
    """Refuses a field that the model or the training would ignore."""
    model, adversary = config.model, config.adversary
    routes, is_own = bool(routing_of(model.head)), parts.is_own(model.head)
    uses_head = not model.layers or any(
        layer.get("routing", model.head) == model.head for layer in model.layers[1:]
    )
    needs = {
        "model.backbone_args": (
            model.backbone not in BACKBONES or model.backbone == "one_conv",
            "model.backbone=one_conv, or your own backbone, model.backbone=module:Class",
        ),
        "model.channels": (not parts.is_timm(model.backbone), "a backbone that is not pretrained"),
        "model.head_args": (is_own, "your own routing or head, model.head=module:Class"),
        "model.layers": (routes, "a routing as model.head"),
        "model.head": (uses_head, "a layer in model.layers that has no other routing"),
        "model.pose_size": (model.head not in POOLING_HEADS, "a head with capsules"),
        "train.reconstruction": (routes, "a head with capsules"),
        "train.class_rate": (
            routes or not is_own,
            "a built-in head or a routing, whose class layer is known",
        ),
        **dict.fromkeys(
            ("adversary.norm", "adversary.steps", "adversary.step_size"),
            (adversary.eps, "adversary.eps"),
        ),
    }
    values = configs.flatten(config)
    _refuse({name: need for name, need in needs.items() if values[name] != FIELDS[name].default})


def refuse_resolved(config: Config) -> None:
    """Refuses a field that modifies another one which is off.

    Only the resolved config shows that.
    """
    needs = {
        "data.reflect": (config.data.pad, "data.pad above 0"),
        "data.alternate_flips": (config.data.flip, "data.flip=true"),
        "train.label_smoothing": (config.train.loss == "cross_entropy", "train.loss=cross_entropy"),
    }
    _refuse({name: need for name, need in needs.items() if config[name]})


def _refuse(needs: Mapping[str, tuple[object, str]]) -> None:
    """For each field that is set, `needs` says whether it has what it needs, and what that is."""
    for name, (is_met, what) in needs.items():
        if not is_met:
            raise UserError(f"{name} would have no effect: it needs {what}.")


def why_unread(field: str, config: Config) -> str | None:
    """Why the data set of `config` has no use for a field that says where data is, or None."""
    name = config.data.name
    if name == "digits" and field in ("data.path", "data.cache", "data.mirror", "data.labels"):
        return "the digits come with scikit-learn"
    if field == "data.labels" and name != "custom":
        return f"{name} has its own labels"
    if field == "data.mirror" and name == "custom":
        return "your own data is read where it is"
    return None


def why_ignored_on_opening(field: str, config: Config, reads_data: bool = True) -> str | None:
    """Why evaluating a trained run has no use for a field that does not change results, or None."""
    if field not in _WHEN_EVALUATING:
        return "only training reads it"
    if field.startswith("data.") and not reads_data:
        return "this command does not read the run's data"
    return why_unread(field, config)


def refuse_on_opening(stored: Config, changed: Config, reads_data: bool) -> None:
    """Refuses the changes to a run's config that evaluating it would not notice."""
    before, essential = configs.flatten(stored), configs.essentials(stored)
    for field, value in configs.flatten(changed).items():
        is_new = field not in essential and value not in (before[field], None)
        if is_new and (why := why_ignored_on_opening(field, changed, reads_data)):
            advice = (
                " To score other images, use `eval RUN --data=PATH`."
                if field == "data.path"
                else ""
            )
            raise UserError(f"{field}={value} would have no effect: {why}.{advice}")
