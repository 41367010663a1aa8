"""Makes the task that a config describes: its loss, optimiser, augmentation and adversary."""

import functools
import math

import numpy as np

from sr_jax import parts
from sr_jax.config import Config
from sr_jax.config.field_types import weights_by_name
from sr_jax.data import Augmentation, DataInfo
from sr_jax.learning import (
    Adversary,
    Optimizer,
    Schedule,
    Task,
    class_weights,
    schedules,
    transformations,
)
from sr_jax.learning.optimizer import outside_class_layer
from sr_jax.losses import classification
from sr_jax.models.classifier import Classifier, class_layer_children
from sr_jax.runtime.devices import AXIS

_POOLED_INPUTS = 64
"""The inputs of AvgPool's dense layer on a ResNet.

That layer learns well at the learning rate of the others.
"""
_DECODER_RATE = 0.003
"""Adam's rate for the decoder.

Under SGD, the tiny weight of the decoder's loss would leave it almost untrained.
"""
_PRETRAINED_RATE = 0.1
"""A pretrained backbone's share of the learning rate.

The rate that suits a new head would undo what it has learned.
"""
_AUGMENTATION_FIELDS = (
    "pad",
    "flip",
    "brightness",
    "contrast",
    "rotate",
    "scale",
    "shear",
    "reflect",
    "alternate_flips",
)


def task_of(config: Config, network: Classifier, info: DataInfo) -> Task:
    """The task of a resolved config, for the data that `info` describes."""
    train = config.train
    task = Task(
        network=network.clone(axis_name=AXIS),
        loss=_loss_of(config),
        optimizer=optimizer_of(train, network, info.shape),
        augmentation=augmentation_of(config, info),
        image_shape=info.shape,
        stored_shape=info.stored_shape,
        batch_size=train.batch_size,
        steps_per_epoch=1,
        epochs=train.epochs,
        reconstruction=train.reconstruction,
        adversary=Adversary(**config.adversary.to_dict()) if config.adversary.eps else None,
        frozen=train.freeze,
    )
    return task.with_data(info, class_weights_of(config, info)).with_implementation(
        network.implementation
    )


def class_weights_of(
    config: Config, info: DataInfo, labels: np.ndarray | None = None
) -> tuple[float, ...] | None:
    """`train.class_weights` for each label.

    `labels` are those of the training images, once they are known.
    """
    asked = config.train.class_weights
    if isinstance(asked, str) and asked != "balanced":
        asked = weights_by_name(asked)
    return class_weights.normalised(asked, info.classes, labels)


def augmentation_of(config: Config, info: DataInfo) -> Augmentation:
    """The augmentation of a resolved config."""
    given = {name: config.data[name] for name in _AUGMENTATION_FIELDS if config.data[name]}
    return Augmentation(info.shape[:2], **given)


def _loss_of(config: Config) -> classification.Loss:
    smoothing, scale = config.train.label_smoothing, config.model.logit_scale
    if config.train.loss == "cross_entropy" and (smoothing or scale):
        return classification.smoothed_loss(smoothing or 0.0, scale or 1.0)
    return classification.find(config.train.loss)


def schedule_of(train: Config, steps_per_epoch: int = 1) -> Schedule:
    """The schedule of a resolved config's `train` section."""
    name = train.schedule or ("steps" if train.recipe == "paper" else "linear")
    drops = tuple(max(1, math.floor(share * train.epochs + 0.5)) for share in train.lr_drops)
    return Schedule(train.learning_rate, schedules.find(name), train.epochs, drops, steps_per_epoch)


def optimizer_of(
    train: Config, network: Classifier, image_shape: tuple[int, ...], steps_per_epoch: int = 1
) -> Optimizer:
    """The optimiser of a resolved config's `train` section."""
    name, own_arguments = train.optimizer, train.optimizer_args.to_dict()
    is_built_in = name in transformations.BUILT_IN
    family = "sgd" if name == "sgd_muon" else name

    make = transformations.find(name)
    if parts.is_own(name):
        # A partial equals only itself, so the user's function is traced for each run, and an edit
        # takes effect.
        make = functools.partial(make)
    arguments = (
        {"weight_decay": train.weight_decay} if transformations.takes_weight_decay(name) else {}
    )
    if is_built_in:
        arguments["momentum"] = train.momentum
        arguments["mask"] = None if train.recipe == "paper" else outside_class_layer

    class_rate = train.class_rate
    if not class_rate:
        class_rate = 1.0 if train.recipe == "paper" else _class_rate(network, image_shape, family)
    decoder_rate = (
        _DECODER_RATE / train.learning_rate if train.reconstruction and family == "sgd" else None
    )
    # Some other optimisers keep their own copy of the weights, which scaled updates would put out
    # of step.
    backbone_rate = _PRETRAINED_RATE if parts.is_timm(network.backbone) and is_built_in else 1
    return Optimizer(
        make,
        schedule_of(train, steps_per_epoch),
        parts.hashable(arguments | own_arguments),
        class_rate,
        decoder_rate,
        layout=None if own_arguments or decoder_rate else name,
        backbone_rate=backbone_rate,
    )


def _class_rate(network: Classifier, image_shape: tuple[int, ...], optimizer: str) -> float:
    """The default `train.class_rate` outside the paper's recipe.

    Each rule holds only for one optimiser.
    """
    if network.plan and optimizer == network.plan[-1].routing.quick.optimizer:
        quick = network.plan[-1].routing.quick
        children = class_layer_children(network, image_shape)
        return max(1.0, quick.class_rate + quick.class_rate_per_child * children)
    if network.head == "conv" and optimizer == "sgd":
        # A step moves a logit in proportion to the layer's inputs. With tens of thousands of them,
        # it overshoots.
        inputs = class_layer_children(network, image_shape) * network.pose_size
        return min(1.0, _POOLED_INPUTS / inputs)
    return 1.0
