"""Linear models, whose least perturbations are known exactly."""

import contextlib
import itertools

import jax
import numpy as np

SHAPE = (6, 4, 5, 3)


def _linear(weights, bias, images):
    return jax.nn.log_softmax(images.reshape(len(images), -1) @ weights + bias)


def linear_case(seed, classes, bias=0.0, count=SHAPE[0]):
    """A model, images of which many pixels are 0 or 1, the model's labels for them, and its
    weights.
    """
    random = np.random.default_rng(seed)
    weights = 0.2 * random.standard_normal((60, classes), np.float32)
    # Rounding must not decide a gradient's sign.
    weights[:, 1] += 0.01 * np.sign(weights[:, 1] - weights[:, 0])
    model = jax.tree_util.Partial(
        _linear, weights, np.float32(bias) * np.eye(classes, dtype=np.float32)[0]
    )
    images = random.uniform(-0.2, 1.2, (count, *SHAPE[1:])).clip(0, 1).astype(np.float32)
    return model, images, np.asarray(model(images).argmax(axis=1)), weights


def _with_new_noise_in_each_call(model):
    seeds = itertools.count()
    return lambda x: model(
        x + 0.05 * np.random.default_rng(next(seeds)).standard_normal(x.shape[1:], np.float32)
    )


MISBEHAVING = {
    "probabilities": (
        lambda model: lambda x: jax.nn.softmax(10 * model(x)),
        "returns probabilities",
    ),
    "batch statistics": (lambda model: lambda x: model(x - x.mean(axis=0)), "inference mode"),
    "dropout": (
        lambda model: lambda x: model(x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)),
        "inference mode",
    ),
    "noise": (_with_new_noise_in_each_call, "inference mode"),
}
"""Ways to spoil a model so that an attack would mismeasure it, each with the words of the refusal.
"""


def length(change, norm):
    return np.linalg.norm(
        np.asarray(change, np.float64).reshape(len(change), -1), {"linf": np.inf, "l2": 2}[norm], 1
    )


def true_distances(model, images, labels, norm):
    """In float64.

    The shortest way to a rival's plane follows its normal, or the sign of that, clipped to [0, 1].
    """
    weights, bias = (np.asarray(x, np.float64) for x in model.args)
    x, distances = images.reshape(len(images), -1).astype(np.float64), np.full(len(images), np.inf)
    for rival in range(weights.shape[1]):
        normal, offset = weights[:, rival] - weights.T[labels], bias[rival] - bias[labels]
        direction = np.sign(normal) if norm == "linf" else normal
        low, high = np.zeros((len(x), 1)), np.full((len(x), 1), 1e6)
        for _ in range(80):
            middle = (low + high) / 2
            wins = ((np.clip(x + middle * direction, 0, 1) * normal).sum(axis=1) + offset > 0)[
                :, None
            ]
            low, high = np.where(wins, low, middle), np.where(wins, middle, high)
        reached = length(np.clip(x + low * direction, 0, 1) - x, norm)
        distances = np.minimum(distances, np.where(high[:, 0] < 1e6, reached, np.inf))
    return distances


@contextlib.contextmanager
def compilations():
    """A list that gets an entry whenever JAX compiles a program, or loads one from its cache on
    disk.
    """
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
