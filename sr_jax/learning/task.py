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
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import lax

from sr_jax import losses, parts
from sr_jax.attacks.core import keys_for
from sr_jax.data import Augmentation, DataInfo, Examples
from sr_jax.kernels import platforms
from sr_jax.kernels.cpu_choice import cpu_kernels
from sr_jax.learning import freezing
from sr_jax.learning.adversary import Adversary
from sr_jax.learning.optimizer import Optimizer
from sr_jax.losses.classification import Loss
from sr_jax.models.classifier import Classifier, initialise, variable_shapes, variables_of
from sr_jax.routing.base import LOSSES
from sr_jax.runtime.devices import AXIS
from sr_jax.types import Array, PyTree

HEALTHY = -1
_WEIGHTS, _AUGMENTATION, _DROPOUT, _ADVERSARY = range(4)
"""Each use of the seed has a stream of random numbers of its own."""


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


class _Batch(NamedTuple):
    """A device's share of a batch, ready for the network.

    `clean` has the `images` before any attack.
    """

    images: Array
    clean: Array
    labels: Array
    dropout_key: Array


class _Observed(NamedTuple):
    """What a forward pass gives besides the loss."""

    accuracy: Array
    sown: dict[str, Array]
    batch_stats: PyTree


@dataclasses.dataclass(frozen=True)
class Task:
    """The parts of a training, as objects.

    Runs that differ only in their seed have equal tasks, and so they share a compiled program.

    Attributes:
      image_shape, stored_shape: (H, W, C) of an image after and before augmentation.
      reconstruction: the weight of the decoder's loss.
      adversary: perturbs each batch before the network learns from it.
      frozen: the parts whose weights and statistics stay as they are.
      class_weights: an image's classification loss is multiplied by the weight of its class.
    """

    network: Classifier
    loss: Loss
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

    def step(
        self, state: PyTree, metrics: EpochMetrics, seed: Array, examples: Examples
    ) -> tuple[PyTree, EpochMetrics]:
        """One step on this device's share of a batch of uint8 images."""
        step = state["step"]
        batch = self._prepared(examples, state, seed)
        objective = functools.partial(self._objective, state=state, batch=batch)

        def loss_of(trainable: PyTree) -> Array:
            return objective(trainable)[0]

        trainable = freezing.without(state["params"], self.frozen)
        (loss, observed), grads = jax.value_and_grad(objective, has_aux=True)(trainable)
        # Optax's optimisers ask for the loss by several names.
        extras = {"value": loss, "grad": grads, "value_fn": loss_of, "obj_fn": loss_of}
        trainable, optimizer_state = self.optimizer.update(
            trainable, grads, state["optimizer"], step, **extras
        )

        batch_stats = freezing.updated(
            state["batch_stats"], freezing.without(observed.batch_stats, self.frozen)
        )
        summed = _added(metrics, loss, observed, step)
        # The optimiser skips such a step, so we do too.
        if self.optimizer.uses(optax.ApplyIfFiniteState, trainable):
            batch_stats, summed = _where(
                jnp.isfinite(loss), (batch_stats, summed), (state["batch_stats"], metrics)
            )
        params = freezing.updated(state["params"], trainable)
        return {
            "params": params,
            "batch_stats": batch_stats,
            "optimizer": optimizer_state,
            "step": step + 1,
        }, summed

    def _prepared(self, examples: Examples, state: PyTree, seed: Array) -> _Batch:
        """Augments the images, and attacks them if there is an adversary."""
        step, labels = state["step"], jnp.asarray(examples.labels)
        # An image's key depends on its place in the global batch, and not on its device.
        places = lax.axis_index(AXIS) * len(labels) + jnp.arange(len(labels))

        def keys(stream: int) -> Array:
            of_stream = jax.random.fold_in(jax.random.key(seed), stream)
            return keys_for(jax.random.fold_in(of_stream, step), places)

        augment = functools.partial(self.augmentation, epoch=step // self.steps_per_epoch)
        clean = jax.vmap(augment)(keys(_AUGMENTATION), jnp.asarray(examples.images))
        images = clean
        if self.adversary:
            log_probs: Any = functools.partial(self.network.apply, variables_of(state))
            images = self.adversary(log_probs, keys(_ADVERSARY), clean, labels)
        return _Batch(images, clean, labels, keys(_DROPOUT)[0])

    def _objective(
        self, trainable: PyTree, state: PyTree, batch: _Batch
    ) -> tuple[Array, _Observed]:
        """The mean loss of the global batch."""
        params = freezing.updated(state["params"], _with_mean_gradient(trainable))
        with nn.intercept_methods(freezing.interceptor(self.frozen, AXIS)):
            (loss, accuracy), changed = self.network.apply(
                {"params": params, "batch_stats": state["batch_stats"]},
                batch,
                state["step"],
                method=self._loss_and_accuracy,
                mutable=["batch_stats", LOSSES],
                rngs={"dropout": batch.dropout_key},
            )
        sown = _sown_losses(changed)
        total = lax.pmean(sum(sown.values(), loss), AXIS)
        accuracy, sown = lax.pmean((accuracy, sown), AXIS)
        return total, _Observed(accuracy, sown, changed.get("batch_stats", {}))

    def _loss_and_accuracy(
        self, network: Classifier, batch: _Batch, step: Array
    ) -> tuple[Array, Array]:
        decoder_loss: Any = 0
        if self.reconstruction:
            log_scores, poses = network.log_scores_and_poses(batch.images, True)
            decoded = network.decode(poses, batch.labels)
            decoder_loss = self.reconstruction * losses.reconstruction(decoded, batch.clean)
        else:
            log_scores = network.log_scores(batch.images, True)

        progress = step // self.steps_per_epoch / self.epochs
        loss = self.loss(log_scores, batch.labels, progress)
        if self.class_weights:
            loss *= jnp.asarray(self.class_weights, loss.dtype)[batch.labels]
        accuracy = jnp.mean(log_scores.argmax(axis=1) == batch.labels)
        return (loss + decoder_loss).mean(), accuracy

    def steps_on_device(
        self,
        most: int,
        state: PyTree,
        metrics: EpochMetrics,
        seed: Array,
        data: Examples,
        order: Array,
    ) -> tuple[PyTree, EpochMetrics]:
        """Up to `most` steps of an epoch, on a training set that the device holds whole.

        `order` is [steps of the epoch, this device's share of a batch]. The loop's length is fixed,
        since a GPU would wait for the host to learn any other, so steps past the epoch's end are
        computed and thrown away.
        """
        end_of_epoch = (state["step"] // len(order) + 1) * len(order)
        may_overshoot = len(order) % most != 0

        def advance(_: int, before: tuple[PyTree, EpochMetrics]) -> tuple[PyTree, EpochMetrics]:
            step = before[0]["step"]
            after = self.step(*before, seed, data.take(order[step % len(order)]))
            return _where(step < end_of_epoch, after, before) if may_overshoot else after

        if most == 1:
            return advance(0, (state, metrics))
        return lax.fori_loop(0, most, advance, (state, metrics))

    def first_state(self, seed: Array | int, pretrained: PyTree = None) -> PyTree:
        """The state before the first step.

        The variables in `pretrained` replace the random ones, except for its entries that are NaN.
        """
        key = jax.random.fold_in(jax.random.key(seed), _WEIGHTS)
        variables = initialise(self.network, key, self.image_shape)
        for collection, given in (pretrained or {}).items():
            arrays = flatten_dict(variables[collection])
            for path, array in flatten_dict(given).items():
                arrays[path] = jnp.where(jnp.isnan(array), arrays[path], array)
            variables[collection] = unflatten_dict(arrays)
        trainable = freezing.without(variables["params"], self.frozen)
        return {**variables, "optimizer": self.optimizer.init(trainable), "step": jnp.int32(0)}

    def first_metrics(self) -> EpochMetrics:
        """The metrics before an epoch's first step, with a zero for each loss that is sown."""
        network = self.network.clone(axis_name=None)

        def sown_losses(variables: PyTree) -> dict[str, Array]:
            image = jnp.zeros((1, *self.image_shape), jnp.float32)
            _, changed = network.apply(
                variables,
                image,
                train=True,
                mutable=["batch_stats", LOSSES],
                rngs=jax.random.key(0),
            )
            return _sown_losses(changed)

        names = jax.eval_shape(sown_losses, variable_shapes(network, self.image_shape))
        return EpochMetrics(sown=dict.fromkeys(names, np.float32(0)))

    def input_shapes(self, images: int) -> tuple[Any, ...]:
        """The shapes of the arguments of `step`, for a device with so many images of a batch."""

        def inputs() -> tuple[Any, ...]:
            pixels: Any = jnp.zeros((images, *self.stored_shape), jnp.uint8)
            labels: Any = jnp.zeros(images, jnp.int32)
            return self.first_state(0), EpochMetrics(), jnp.int32(0), Examples(pixels, labels)

        return jax.eval_shape(inputs)

    def weights_to_score(self, state: PyTree) -> PyTree | None:
        """The `params` to validate and to load, if they are not the state's own.

        See `Optimizer.weights_to_score`.
        """
        trainable = freezing.without(state["params"], self.frozen)
        scored = self.optimizer.weights_to_score(trainable, state["optimizer"])
        return None if scored is None else freezing.updated(state["params"], scored)

    def with_data(self, info: DataInfo, class_weights: tuple[float, ...] | None) -> "Task":
        """The same task, with the statistics, channels and number of the images as read."""
        steps = max(1, info.examples["train"] // self.batch_size)
        decoded_shape = info.shape if self.reconstruction else None
        schedule = dataclasses.replace(self.optimizer.schedule, steps_per_epoch=steps)
        return dataclasses.replace(
            self,
            network=self.network.clone(
                mean=info.mean or (0.0,), std=info.std or (1.0,), decoded_shape=decoded_shape
            ),
            optimizer=dataclasses.replace(self.optimizer, schedule=schedule),
            image_shape=info.shape,
            stored_shape=info.stored_shape,
            steps_per_epoch=steps,
            class_weights=class_weights,
        )

    def with_implementation(self, name: str) -> "Task":
        """The same task in the form `plain`, `fast` or `pallas`."""
        task = dataclasses.replace(self, network=self.network.clone(implementation=name))
        if not self.adversary:
            return task
        # On a CPU, the gradient of XLA's own convolution is many times slower inside a loop.
        backbone = self.network.backbone
        is_ours = isinstance(backbone, str) and not parts.is_timm(backbone)
        has_only_kernels = is_ours and name != "plain" and cpu_kernels(dtype=self.network.dtype)
        unroll = platforms.platform() == "cpu" and not has_only_kernels
        return dataclasses.replace(
            task, adversary=dataclasses.replace(self.adversary, unroll=unroll)
        )


def _added(metrics: EpochMetrics, loss: Array, observed: _Observed, step: Array) -> EpochMetrics:
    is_first_bad_step = (metrics.bad_step == HEALTHY) & ~jnp.isfinite(loss)
    sown = metrics.sown
    if sown:
        sown = {name: total + observed.sown.get(name, 0) for name, total in sown.items()}
    return EpochMetrics(
        loss=metrics.loss + loss,
        accuracy=metrics.accuracy + observed.accuracy,
        bad_step=jnp.where(is_first_bad_step, step + 1, metrics.bad_step),
        sown=sown,
    )


def _where(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def _sown_losses(collections: PyTree) -> dict[str, Array]:
    """Each array counts with its mean, and those with the same name are added."""
    totals: dict[str, Any] = {}
    for path, values in flatten_dict(collections.get(LOSSES, {})).items():
        name = path[-1]
        means = [jnp.mean(x, dtype=jnp.float32) for x in jax.tree.leaves(values)]
        totals[name] = totals.get(name, 0) + sum(means)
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
