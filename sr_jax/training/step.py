"""The train step: pure functions of one device's view, made to run under `pmap`.

A `state` has `params`, `batch_stats`, `optimizer` and `step`. All randomness is derived from the
seed and the step, so a state is enough to resume exactly.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax import lax

from sr_jax import losses
from sr_jax.attacks.core import keys_for
from sr_jax.attacks.projected_gradient import training_images
from sr_jax.config import Config, parts
from sr_jax.data import Augmentation, DataInfo, Examples
from sr_jax.kernels import platforms
from sr_jax.kernels.cpu_choice import cpu_kernels
from sr_jax.losses import classification
from sr_jax.models.classifier import Classifier, initialise, variable_shapes
from sr_jax.routing.base import LOSSES
from sr_jax.runs.best_weights import variables_of
from sr_jax.runs.resolve import network_of
from sr_jax.runtime.parallel import AXIS, Device
from sr_jax.training import class_weights, freezing
from sr_jax.training.optimizer import Optimizer
from sr_jax.types import Array, LogProbFn, PyTree

HEALTHY = -1
_WEIGHTS, _AUGMENTATION, _DROPOUT, _ADVERSARY = range(4)


class EpochMetrics(NamedTuple):
    """Sums over an epoch's steps.

    Attributes:
      bad_step: the first step, counted from 1, whose loss was not finite.
      sown: the losses that parts of the network sowed, by name. They are included in `loss`.
    """

    loss: Array | np.float32 = np.float32(0)
    accuracy: Array | np.float32 = np.float32(0)
    bad_step: Array | np.int32 = np.int32(HEALTHY)
    sown: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Adversary:
    """PGD on the cross-entropy from a random start (Madry et al., 2018).

    With one step it is Wong et al.'s (2020).

    Attributes:
      eps: the radius, in pixel units.
      step_size: by default 2.5 ε / `steps`, or 1.25 ε for a single step.
      unroll: write the steps out, where the network's gradient would be slow inside a compiled
        loop.
    """

    eps: float
    norm: str = "linf"
    steps: int = 10
    step_size: float | None = None
    unroll: bool = False

    def __call__(self, log_probs: LogProbFn, keys: Array, images: Array, labels: Array) -> Array:
        """The attacked images [B, H, W, C], each from its own key.

        No gradient flows through them.
        """
        settings = {
            **dataclasses.asdict(self),
            "step_size": self.step_size or 2.5 * self.eps / max(self.steps, 2),
        }
        return training_images(log_probs, keys, images, labels, **settings)

    def for_validation(self) -> "Adversary":
        """The same attack with at least ten steps, which exposes a network that only defeats
        one-step attacks.
        """
        return dataclasses.replace(self, steps=max(self.steps, 10), step_size=None)


@dataclasses.dataclass(frozen=True)
class Task:
    """The parts of a training, as objects.

    Runs that differ only in their seed have equal tasks, and share a program.

    Attributes:
      image_shape, stored_shape: (H, W, C) of an image after and before augmentation.
      reconstruction: the weight of the decoder's loss.
      adversary: perturbs each batch before the network learns from it.
      frozen: the parts whose weights and statistics stay as they are.
      class_weights: an image's classification loss is multiplied by the weight of its class.
    """

    network: Classifier
    loss: classification.Loss
    optimizer: Optimizer
    augmentation: Augmentation
    image_shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    batch_size: int
    steps_per_epoch: int
    epochs: int
    reconstruction: float = 0.0
    adversary: Adversary | None = None
    frozen: tuple[str, ...] = ()
    class_weights: tuple[float, ...] | None = None

    @classmethod
    def of(cls, config: Config, info: DataInfo, labels: np.ndarray | None = None) -> "Task":
        """The task of a resolved config, on the data that `info` describes.

        `labels` are the training images'.
        """
        train, network = config.train, network_of(config, info).clone(axis_name=AXIS)
        loss, steps = (
            classification.find(train.loss),
            max(1, info.examples["train"] // train.batch_size),
        )
        if train.loss == "cross_entropy" and (train.label_smoothing or network.logit_scale):
            loss = classification.smoothed_loss(
                train.label_smoothing or 0.0, network.logit_scale or 1.0
            )
        return cls(
            network,
            loss,
            Optimizer.of(train, network, info.shape, steps),
            Augmentation.of(config, info),
            info.shape,
            info.stored_shape,
            train.batch_size,
            steps,
            train.epochs,
            train.reconstruction,
            Adversary(**config.adversary.to_dict()) if config.adversary.eps else None,
            train.freeze,
            class_weights.normalised(train.class_weights, info.classes, labels),
        ).with_implementation(network.implementation)

    def with_implementation(self, name: str) -> "Task":
        """The same task in the form `plain`, `fast` or `pallas`."""
        # On a CPU, the gradient of XLA's own convolution is many times slower inside a loop.
        backbone = self.network.backbone
        may_have_others = not isinstance(backbone, str) or parts.is_timm(backbone)
        has_kernels = name != "plain" and cpu_kernels(dtype=self.network.dtype)
        unroll = platforms.platform() == "cpu" and (may_have_others or not has_kernels)
        adversary = self.adversary and dataclasses.replace(self.adversary, unroll=unroll)
        return dataclasses.replace(
            self, network=self.network.clone(implementation=name), adversary=adversary
        )

    def first_state(self, seed: Array | int, pretrained: PyTree = None) -> PyTree:
        """The state before the first step.

        The variables in `pretrained` replace the random ones.
        """
        variables = initialise(
            self.network, jax.random.fold_in(jax.random.key(seed), _WEIGHTS), self.image_shape
        )
        variables = {
            name: freezing.updated(x, (pretrained or {}).get(name, {}))
            for name, x in variables.items()
        }
        optimizer = self.optimizer.init(freezing.without(variables["params"], self.frozen))
        return {**variables, "optimizer": optimizer, "step": jnp.int32(0)}

    def first_metrics(self) -> EpochMetrics:
        """The metrics before an epoch's first step, with a zero for each loss that the network
        sows.
        """
        network, images = (
            self.network.clone(axis_name=None),
            jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32),
        )
        apply = functools.partial(
            network.apply, train=True, mutable=["batch_stats", LOSSES], rngs=jax.random.key(0)
        )
        sown = jax.eval_shape(
            lambda *x: _by_name(apply(*x)[1]), variable_shapes(network, self.image_shape), images
        )
        return EpochMetrics(sown=dict.fromkeys(sown, np.float32(0)))

    def input_shapes(self, images: int) -> tuple[Any, ...]:
        """The shapes of the arguments of `step`, for a device that has so many images of a batch."""

        def inputs() -> tuple[Any, ...]:
            batch: Any = (
                jnp.zeros((images, *self.stored_shape), jnp.uint8),
                jnp.zeros(images, jnp.int32),
            )
            return self.first_state(0), EpochMetrics(), jnp.int32(0), Examples(*batch)

        return jax.eval_shape(inputs)

    def weights_to_score(self, state: PyTree) -> PyTree | None:
        """The `params` to validate and to load, if they are not the state's own.

        See `Optimizer.weights_to_score`.
        """
        scored = self.optimizer.weights_to_score(
            freezing.without(state["params"], self.frozen), state["optimizer"]
        )
        return scored and freezing.updated(state["params"], scored)

    def step(
        self, state: PyTree, metrics: EpochMetrics, seed: Array, batch: Examples
    ) -> tuple[PyTree, EpochMetrics]:
        """One step on this device's share of a batch of uint8 images."""
        step, labels, variables = state["step"], jnp.asarray(batch.labels), variables_of(state)

        def keys(purpose: int) -> Array:
            """One key for each image.

            It depends on the image's place in the global batch, and not on its device.
            """
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), step)
            return keys_for(key, lax.axis_index(AXIS) * len(labels) + jnp.arange(len(labels)))

        augment = functools.partial(self.augmentation, epoch=step // self.steps_per_epoch)
        clean = images = jax.vmap(augment)(keys(_AUGMENTATION), jnp.asarray(batch.images))
        if self.adversary:
            log_probs: Any = functools.partial(self.network.apply, variables)
            images = self.adversary(log_probs, keys(_ADVERSARY), clean, labels)

        def objective(trainable: PyTree) -> tuple[Array, tuple[Array, dict[str, Array], PyTree]]:
            params = freezing.updated(state["params"], _with_mean_gradient(trainable))
            with nn.intercept_methods(freezing.interceptor(self.frozen, AXIS)):
                (loss, accuracy), changed = self.network.apply(
                    {**variables, "params": params},
                    images,
                    clean,
                    labels,
                    step,
                    method=self._loss_and_accuracy,
                    mutable=["batch_stats", LOSSES],
                    rngs={"dropout": keys(_DROPOUT)[0]},
                )
            sown, statistics = _by_name(changed), changed.get("batch_stats", {})
            return lax.pmean(sum(sown.values(), loss), AXIS), (
                *lax.pmean((accuracy, sown), AXIS),
                statistics,
            )

        def loss_of(trainable: PyTree) -> Array:
            return objective(trainable)[0]

        trainable = freezing.without(state["params"], self.frozen)
        (loss, (accuracy, sown, statistics)), grads = jax.value_and_grad(objective, has_aux=True)(
            trainable
        )
        trainable, optimizer = self.optimizer.update(
            trainable,
            grads,
            state["optimizer"],
            step,
            value=loss,
            grad=grads,
            value_fn=loss_of,
            obj_fn=loss_of,
        )
        statistics = freezing.updated(
            state["batch_stats"], freezing.without(statistics, self.frozen)
        )
        after = EpochMetrics(
            metrics.loss + loss,
            metrics.accuracy + accuracy,
            jnp.where(
                (metrics.bad_step == HEALTHY) & ~jnp.isfinite(loss), step + 1, metrics.bad_step
            ),
            metrics.sown
            and {name: total + sown.get(name, 0) for name, total in metrics.sown.items()},
        )
        # The optimiser skips such a step, so we do too.
        if self.optimizer.uses(optax.ApplyIfFiniteState, trainable):
            statistics, after = _where(
                jnp.isfinite(loss), (statistics, after), (state["batch_stats"], metrics)
            )
        params = freezing.updated(state["params"], trainable)
        return {
            "params": params,
            "batch_stats": statistics,
            "optimizer": optimizer,
            "step": step + 1,
        }, after

    def _loss_and_accuracy(
        self, network: Classifier, images: Array, clean: Array, labels: Array, step: Array
    ) -> tuple[Array, Array]:
        decoder_loss: Any = 0
        if self.reconstruction:
            log_scores, poses = network.log_scores_and_poses(images, True)
            decoder_loss = self.reconstruction * losses.reconstruction(
                network.decode(poses, labels), clean
            )
        else:
            log_scores = network.log_scores(images, True)
        loss = self.loss(log_scores, labels, step // self.steps_per_epoch / self.epochs)
        if self.class_weights:
            loss *= jnp.asarray(self.class_weights, loss.dtype)[labels]
        return (loss + decoder_loss).mean(), jnp.mean(log_scores.argmax(axis=1) == labels)

    def steps_on_device(
        self,
        most: int,
        state: PyTree,
        metrics: EpochMetrics,
        seed: Array,
        data: Examples,
        order: Array,
    ) -> tuple[PyTree, EpochMetrics]:
        """Up to `most` steps, stopping at the epoch's end, on a training set that the device holds
        whole.

        `order` is [steps of the epoch, this device's share of a batch]. The loop's length is fixed,
        since a GPU would wait for the host to learn any other, so steps past the epoch's end are
        computed and thrown away.
        """
        end = (state["step"] // len(order) + 1) * len(order)

        def advance(_: int, before: tuple[PyTree, EpochMetrics]) -> tuple[PyTree, EpochMetrics]:
            step = before[0]["step"]
            after = self.step(*before, seed, data.take(order[step % len(order)]))
            return after if len(order) % most == 0 else _where(step < end, after, before)

        return (
            advance(0, (state, metrics))
            if most == 1
            else lax.fori_loop(0, most, advance, (state, metrics))
        )


def _where(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def _by_name(collections: PyTree) -> dict[str, Array]:
    """The sown losses. Each array counts with its mean, and those with the same name are added."""
    totals: dict[str, Any] = {}
    for path, values in flatten_dict(collections.get(LOSSES, {})).items():
        totals[path[-1]] = totals.get(path[-1], 0) + sum(
            jnp.mean(x, dtype=jnp.float32) for x in jax.tree.leaves(values)
        )
    return totals


@jax.custom_vjp
def _with_mean_gradient(params: PyTree) -> PyTree:
    """The identity, whose gradient is averaged over the devices.

    This covers an optimiser's own gradients too.
    """
    return params


_with_mean_gradient.defvjp(
    lambda params: (params, None), lambda _, grads: (lax.pmean(grads, AXIS),)
)


def on_one_device(function: Any, device: Device, **options: Any) -> Any:
    """`function`, which names the devices' axis, jitted for `device` alone.

    Unlike a `pmap`, it lowers from shapes.
    """
    mesh, whole = jax.sharding.Mesh(np.array([device]), (AXIS,)), jax.P()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(mapped, in_shardings=jax.NamedSharding(mesh, whole), **options)
