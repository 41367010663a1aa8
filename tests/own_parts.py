"""Parts as a user would write them, some sound and some that break their contract."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from sr_jax import Capsules
from sr_jax.routing import Routing, UniformRouting


class Backbone(nn.Module):
    widths: tuple = (8,)
    dropout: float = 0.1
    normalises: bool = True

    @nn.compact
    def __call__(self, images, train):
        x = images
        for width in self.widths:
            x = nn.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(
                nn.BatchNorm(use_running_average=not train, momentum=0.8)(x)
                if self.normalises
                else x
            )
        return nn.Dropout(self.dropout, deterministic=not train)(x)


class PooledHead(nn.Module):
    classes: int
    width: int = 16

    @nn.compact
    def __call__(self, features, train):
        x = nn.relu(
            nn.BatchNorm(not train, momentum=0.8)(nn.Dense(self.width)(features.mean(axis=(1, 2))))
        )
        self.sow("losses", "activity", 1e-3 * x)
        return nn.Dense(self.classes)(nn.Dropout(0.1, deterministic=not train)(x))


class Tempered(UniformRouting):
    temperature: float = 1.0

    def log_activation(self, children):
        return nn.log_softmax(self(children).pose.sum(axis=-1) / self.temperature)


class Regularised(Routing):
    penalty: float = 0.0
    dropout: float = 0.1

    @nn.compact
    def __call__(self, children, train):
        n, c = self.sizes(children)
        weights = self.param("W", nn.initializers.normal(0.1), (n, self.parents, self.pose_size, c))
        self.sow("losses", "penalty", self.penalty * jnp.square(weights).sum())
        votes = nn.Dropout(self.dropout, deterministic=not train)(
            jnp.einsum("nmdc,bnc->bnmd", weights, children.pose)
        )
        pose = nn.BatchNorm(use_running_average=not train, momentum=0.8)(votes.mean(axis=1))
        return Capsules(pose, nn.softmax(pose[..., 0]))


class ForgetsTrain(Regularised):
    def log_activation(self, children):
        return jnp.log(self(children, False).activation)


class Annotated(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        start = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("inputs", "outputs"))
        return nn.Dense(8, kernel_init=start)(nn.relu(nn.Conv(8, (4, 4), strides=4)(images)))


def smoothed_loss(log_scores, labels):
    return optax.softmax_cross_entropy(
        log_scores, optax.smooth_labels(nn.one_hot(labels, log_scores.shape[1]), 0.1)
    )


def clipped_adam(learning_rate, largest=1.0):
    return optax.chain(
        optax.clip_by_global_norm(largest), optax.scale_by_adam(), optax.scale(-learning_rate)
    )


def halving(learning_rate, steps):
    return optax.exponential_decay(learning_rate, steps, 0.5)


class Flat(nn.Module):
    def __call__(self, images, train):
        return images.reshape(len(images), -1)


class AlwaysDrops(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dropout(0.5, deterministic=False)(images)


class AlwaysTrains(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.BatchNorm(use_running_average=False)(images)


class TakesNoTrain(nn.Module):
    def __call__(self, images):
        return images


class Counts(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return images + self.variable("counters", "calls", jnp.zeros, ()).value


class NeedsWidth(nn.Module):
    width: int

    def __call__(self, images, train):
        return images


class NeverShares(UniformRouting):
    def child_param(self, name, initialiser, shape):
        return self.param(name, initialiser, shape)


class OneParentShort(UniformRouting):
    def __call__(self, children):
        return Capsules(*(x[:, 1:] for x in super().__call__(children)))


def mean_loss(log_scores, labels):
    return smoothed_loss(log_scores, labels).mean()


def no_transformation(learning_rate):
    return learning_rate


def widening_optimizer(learning_rate):
    return optax.stateless(lambda updates, params: jax.tree.map(lambda u: u[None], updates))


def no_schedule(learning_rate, steps):
    return learning_rate


class Softmax(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, features, train):
        return nn.softmax(nn.Dense(self.classes)(features.mean(axis=(1, 2))))


class MixesImages(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, features, train):
        logits = nn.Dense(self.classes)(features.mean(axis=(1, 2)))
        return logits - logits.mean(axis=0)
