"""Every config field: its default, the values that it takes, and whether it affects results.

The names of the built-in parts are repeated here from their tables, so that reading a config does
not load JAX. A test holds the two equal.
"""

import dataclasses
from typing import Any

from sr_jax import parts
from sr_jax.config import layer_field
from sr_jax.config.field_types import (
    CLASS_WEIGHTS,
    COLUMN,
    FLAG,
    IMAGE_SIZE,
    KEYWORDS,
    NOT_NEGATIVE,
    OWN_PART,
    PATH,
    POSITIVE,
    SHARE,
    FieldType,
    number,
    one_of,
    part,
    per_channel,
    several,
    whole,
    words,
)
from sr_jax.config.model_names import CNN_HEADS, ROUTINGS
from sr_jax.config.unasked import Unasked, UnaskedNumber, UnaskedText

DATA_SETS = ("digits", "cifar10", "svhn", "smallnorb", "mnist", "custom")
RESNETS = ("resnet20", "resnet32", "resnet44", "resnet56", "resnet110")
BACKBONES = (*RESNETS, "convnet", "one_conv", "efficient")
HEADS = (*ROUTINGS, *CNN_HEADS)
LOSSES = ("cross_entropy", "margin", "spread")
OPTIMIZERS = ("sgd", "adamw", "sgd_muon")
SCHEDULES = ("steps", "linear", "cosine", "constant")
PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")

_UNSET = ("", "none", "auto")


@dataclasses.dataclass(frozen=True)
class Field:
    """One field. A default of None means "off" or "chosen from other fields".

    A `neutral` field changes no result.
    """

    default: Any
    kind: FieldType
    neutral: bool = False

    def read(self, name: str, value: Any) -> Any:
        """`value` in its proper type, or a `UserError` that says what the field takes."""
        if isinstance(value, Unasked):
            return value
        is_unset = value is None or (isinstance(value, str) and value.lower() in _UNSET)
        if is_unset and self.default is None:
            return None
        return self.kind.read(name, value)


_UP_TO_ONE = number("a number above 0 and up to 1", lambda x: 0 < x <= 1)
_GROUPS = FieldType("a column of the label table, or a regular expression", str.strip)
_BACKBONE = part(
    *BACKBONES,
    pattern=f"{parts.TIMM}.+|{OWN_PART}",
    also="timm:NAME, timm:FOLDER, or package.module:Class",
)
_OPTIMIZER = part(
    *OPTIMIZERS,
    pattern=rf"(contrib\.)?[a-z]\w*|{OWN_PART}",
    also="a name in Optax, or package.module:function",
)
_DROPS = several("fractions of the run above 0 and up to 1, such as 0.5,0.75", _UP_TO_ONE)
# A run stores a depth of 0 for the user's own head, so that a report can tell it from a routing
# without its code. A user never needs to give it.
_DEPTH = FieldType(whole(1, 64).wanted, whole(0, 64).convert)

FIELDS: dict[str, Field] = {
    "seed": Field(0, whole(0)),
    # Where the data is.
    "data.name": Field("digits", one_of(*DATA_SETS, pattern=r"tfds:\S+", also="tfds:NAME")),
    "data.path": Field(None, PATH, neutral=True),
    "data.cache": Field(None, PATH, neutral=True),
    "data.mirror": Field(None, PATH, neutral=True),
    "data.placement": Field(None, one_of("device", "host"), neutral=True),
    # Which images there are, and how they are split.
    "data.limit": Field(None, whole(2)),
    "data.sample": Field(None, whole(2)),
    "data.labels": Field(None, PATH, neutral=True),
    "data.file_column": Field(None, COLUMN),
    "data.label_column": Field(None, COLUMN),
    "data.groups": Field(None, _GROUPS),
    "data.exclude": Field((), words("patterns such as masks or *_old.png")),
    "data.validation_fraction": Field(0.1, SHARE),
    "data.test_fraction": Field(0.2, number("a number between 0 and 1", lambda x: 0 < x < 1)),
    "data.folds": Field(None, whole(2)),
    "data.fold": Field(None, whole(0)),
    "data.viewpoints": Field("all", one_of("all", "azimuth", "elevation")),
    # How an image is read.
    "data.stereo": Field(False, FLAG),
    "data.image_size": Field(None, IMAGE_SIZE),
    "data.resize": Field("stretch", one_of("stretch", "crop", "pad")),
    "data.canvas": Field(None, whole(1, 1024)),
    "data.layout": Field(None, one_of("channels_last", "channels_first")),
    "data.pixel_max": Field(None, POSITIVE),
    "data.mean": Field(None, per_channel(number("a number from 0 to 1", lambda x: 0 <= x <= 1))),
    "data.std": Field(None, per_channel(_UP_TO_ONE)),
    # Augmentation.
    "data.pad": Field(None, whole(0, 256)),
    "data.reflect": Field(None, FLAG),
    "data.flip": Field(None, FLAG),
    "data.alternate_flips": Field(None, FLAG),
    "data.brightness": Field(None, SHARE),
    "data.contrast": Field(None, SHARE),
    "data.rotate": Field(0.0, number("degrees from 0 to 180", lambda x: 0 <= x <= 180)),
    "data.scale": Field(0.0, SHARE),
    "data.shear": Field(0.0, number("degrees from 0 to below 90", lambda x: 0 <= x < 90)),
    # The network.
    "model.backbone": Field(UnaskedText("resnet20"), _BACKBONE),
    "model.backbone_args": Field({}, KEYWORDS),
    "model.channels": Field(UnaskedNumber(16), whole(1, 4096)),
    "model.head": Field("self", part(*HEADS, also="package.module:Class")),
    "model.head_args": Field({}, KEYWORDS),
    "model.layers": Field((), layer_field.LAYERS),
    "model.depth": Field(UnaskedNumber(1), _DEPTH),
    "model.capsules": Field(UnaskedNumber(32), layer_field.KEYS["capsules"]),
    "model.pose_size": Field(UnaskedNumber(16), layer_field.KEYS["pose_size"]),
    "model.iterations": Field(UnaskedNumber(3), layer_field.KEYS["iterations"]),
    "model.first_stride": Field(UnaskedNumber(2), whole(1, 2)),
    "model.init_scheme": Field(None, one_of("he", "convnet", "quick")),
    "model.logit_scale": Field(None, POSITIVE),
    "model.implementation": Field("auto", one_of("auto", "fast", "plain", "pallas"), neutral=True),
    "model.dtype": Field("float32", one_of("float32", "bfloat16")),
    "model.precision": Field("default", one_of(*PRECISIONS)),
    # Training.
    "train.recipe": Field("quick", one_of("paper", "quick", "modern")),
    "train.epochs": Field(30, whole(1, 999_999)),
    "train.batch_size": Field(64, whole(1)),
    "train.optimizer": Field(None, _OPTIMIZER),
    "train.optimizer_args": Field({}, KEYWORDS),
    "train.schedule": Field(None, part(*SCHEDULES, also="package.module:function")),
    "train.learning_rate": Field(None, POSITIVE),
    "train.class_rate": Field(None, POSITIVE),
    "train.lr_drops": Field((0.5, 0.75), _DROPS),
    "train.momentum": Field(0.9, SHARE),
    "train.weight_decay": Field(1e-4, NOT_NEGATIVE),
    "train.loss": Field(None, part(*LOSSES, also="package.module:function")),
    "train.label_smoothing": Field(None, SHARE),
    "train.class_weights": Field(None, CLASS_WEIGHTS),
    "train.reconstruction": Field(0.0, NOT_NEGATIVE),
    "train.init_from": Field(None, PATH),
    "train.freeze": Field((), words("parts such as backbone or head/primary")),
    "train.deterministic": Field(False, FLAG, neutral=True),
    "train.keep_every": Field(None, whole(1), neutral=True),
    "train.select_on": Field("validation", one_of("validation", "test_novel")),
    "train.select_by": Field(None, one_of("accuracy", "balanced_accuracy")),
    # Adversarial training.
    "adversary.eps": Field(None, POSITIVE),
    "adversary.norm": Field("linf", one_of("linf", "l2")),
    "adversary.steps": Field(10, whole(1, 1000)),
    "adversary.step_size": Field(None, POSITIVE),
    # What is shown and logged.
    "log.tensorboard": Field(True, FLAG, neutral=True),
    "log.progress": Field(True, FLAG, neutral=True),
    "log.profile": Field(False, FLAG, neutral=True),
}

KEYWORD_FIELDS = tuple(name for name, field in FIELDS.items() if field.kind is KEYWORDS)
WHEN_EVALUATING = (
    "data.path",
    "data.cache",
    "data.mirror",
    "data.labels",
    "model.implementation",
    "log.progress",
)
"""The neutral fields that still matter once a run is trained."""
ARITHMETIC = ("model.dtype", "model.precision")
"""These affect results, but a trained run may be opened with other values of them."""
OF_A_TEST_SET = (
    "data.labels",
    "data.file_column",
    "data.label_column",
    "data.groups",
    "data.exclude",
    "data.layout",
    "data.pixel_max",
    "data.cache",
)
"""With a test set of the user's own, these say how to read that set, and not the run's data."""
