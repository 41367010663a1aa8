"""MultiMNIST: names the two digits that overlap in a picture, and draws each of them alone.

It trains self-routing, dynamic routing and a CNN of the same size, in a plain Optax loop.
"""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from sr_jax import Capsules, config, data, layers, losses, routing
from sr_jax.models import Decoder

ROUTINGS = {"self": routing.SelfRouting, "dynamic": routing.DynamicRouting}
HEADS = {"self": "Self-routing", "dynamic": "Dynamic routing", "cnn": "CNN"}
SIDE = 36
BATCH = 64


def overlap(digits: data.Examples, first: np.ndarray, rng: np.random.Generator) -> data.Examples:
    """Pairs each digit in `first` with one of another class, and shifts both by up to 4 pixels.

    It gives each digit on a canvas of its own, [B, 2, 36, 36, 1], and the labels, [B, 2].
    """
    second = first.copy()
    while (is_alike := digits.labels[first] == digits.labels[second]).any():
        second[is_alike] = rng.integers(len(digits.labels), size=is_alike.sum())
    pairs = np.stack([first, second], axis=1)
    alone = np.zeros((*pairs.shape, SIDE, SIDE, 1), np.float32)
    for place, index in np.ndenumerate(pairs):
        top, left = rng.integers(9, size=2)
        alone[place][top : top + 28, left : left + 28] = digits.images[index] / 255
    return data.Examples(alone, digits.labels[pairs])


def merged(alone: Any) -> jax.Array:
    """What the network sees: the sum of the two canvases, clipped."""
    return jnp.minimum(alone.sum(axis=1), 1)


class Network(nn.Module):
    """Images -> log-probabilities [B, 10], and a drawing of each of two classes, [B, 2, 36, 36, 1].

    It draws the classes in `labels`, or else the two most active.
    """

    head: str

    @nn.compact
    def __call__(self, x: Any, labels: Any = None, train: bool = False) -> tuple[Any, Any]:
        x = layers.ConvNorm(16, stride=2, size=5, relu=True)(x, train)
        x = layers.ConvNorm(32, stride=2, relu=True)(x, train)
        x = layers.ConvNorm(32, relu=True)(x, train)
        if self.head == "cnn":
            # As many weights as the capsule layers have, and as many numbers for the decoder.
            x = layers.ConvNorm(8 * 8, stride=2, relu=True)(x, train)
            x = nn.Dense(10 * 16)(x.reshape(len(x), -1))
            logits = nn.Dense(10)(nn.relu(x))
            poses = x.reshape(-1, 10, 16)
        else:
            route = ROUTINGS[self.head](parents=10, pose_size=16)
            conv = functools.partial(layers.ConvNorm, stride=2)
            primary = layers.PrimaryCaps(8, squashes=route.squashes, pose_size=8, conv=conv)
            pose, activation = primary(x, train)
            children = Capsules(pose.reshape(len(x), -1, 8), activation.reshape(len(x), -1))
            poses, activations = route(children)
            # With the factor, activations need to differ less for a confident answer.
            logits = 3 * jnp.log(activations + 1e-9)

        if labels is None:
            _, labels = jax.lax.top_k(logits, 2)
        decoder = Decoder((SIDE, SIDE, 1), widths=(256, 512))
        drawn = jnp.stack([decoder(poses, label) for label in labels.T], axis=1)
        return nn.log_softmax(logits), drawn


def train(network: Network, digits: data.Examples, steps: int, seed: int) -> dict[str, Any]:
    """The variables after `steps` batches of new pairs."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.005, steps))

    def loss_of(params: Any, statistics: Any, alone: Any, labels: Any) -> tuple[Any, Any]:
        variables = {"params": params, **statistics}
        (log_probs, drawn), statistics = network.apply(
            variables, merged(alone), labels, train=True, mutable=["batch_stats"]
        )
        loss = 0.0
        for digit in range(2):
            loss += losses.cross_entropy(log_probs, labels[:, digit])
            loss += 0.005 * losses.reconstruction(drawn[:, digit], alone[:, digit])
        return jnp.mean(loss), statistics

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(params: Any, statistics: Any, state: Any, batch: data.Examples) -> tuple[Any, ...]:
        grads, statistics = jax.grad(loss_of, has_aux=True)(params, statistics, *batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), statistics, state

    statistics = jax.jit(network.init)(jax.random.key(seed), jnp.zeros((1, SIDE, SIDE, 1)))
    params = statistics.pop("params")
    state = optimizer.init(params)
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        batch = overlap(digits, rng.integers(len(digits.labels), size=BATCH), rng)
        params, statistics, state = step(params, statistics, state, batch)
    return {"params": params, **statistics}


def predict(
    network: Network, variables: dict[str, Any], batches: list[jax.Array]
) -> tuple[np.ndarray, np.ndarray]:
    """The log-probabilities and the drawings for all the batches."""
    apply = jax.jit(network.apply)
    outputs = [apply(variables, batch) for batch in batches]
    log_probs, drawn = zip(*outputs, strict=True)
    return np.concatenate(log_probs), np.concatenate(drawn)


def share_right(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """The share of the pictures whose two most active classes are their two digits."""
    answers = np.argsort(log_probs, axis=1)[:, -2:]
    return float(np.mean(np.all(np.sort(answers) == np.sort(labels), axis=1)))


def draw(pairs: data.Examples, outputs: dict[str, Any], file: Path, count: int = 10) -> None:
    """The first pictures, their true digits, and each model's two drawings in two colours."""
    labelled = {"Truth": (pairs.labels, pairs.images)}
    for head, (log_probs, drawn) in outputs.items():
        most_active = np.argsort(-log_probs)[:, :2]
        labelled[HEADS[head]] = (most_active, drawn)

    # The two colours add up to white, so the input is drawn in both.
    rows = {"Input": np.stack([merged(pairs.images[:count])] * 2, axis=1)}
    answers = {}
    for name, (labels, alone) in labelled.items():
        order = np.argsort(labels[:count])  # The lower digit is orange in every row.
        rows[name] = alone[np.arange(count)[:, None], order]
        answers[name] = np.sort(labels[:count])

    figure = Figure(figsize=(0.8 * count + 0.4, 1.0 * len(rows)), layout="constrained")
    for axes, (name, alone) in zip(figure.subplots(len(rows), count), rows.items(), strict=True):
        axes[0].set_ylabel(name, fontsize=8)
        for column, axis in enumerate(axes):
            lower, higher = alone[column]
            axis.imshow(np.clip(lower * [1, 0.5, 0] + higher * [0, 0.5, 1], 0, 1))
            axis.set(xticks=[], yticks=[])
            if name in answers:
                axis.set_xlabel("{}, {}".format(*answers[name][column]), labelpad=1)
    figure.savefig(file, dpi=100)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST's four files; by default, download")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/overlapping_digits"))
    flags = parser.parse_args(words)

    changes = {"data.path": flags.data} if flags.data else {}
    splits = data.load(config.load("mnist_sr", changes)).splits
    # Every model and every seed is tested on the same pairs.
    test = overlap(splits["test"], np.arange(len(splits["test"].labels)), np.random.default_rng(0))
    batches = [merged(alone) for alone in np.array_split(test.images, 20)]

    outputs = {}
    results = {}
    for head, name in HEADS.items():
        network = Network(head)
        variables = train(network, splits["train"], flags.steps, flags.seed)
        log_probs, drawn = predict(network, variables, batches)
        outputs[head] = (log_probs, drawn)
        del variables["params"]["Decoder_0"]
        results[head] = {
            "weights": optax.tree.size(variables["params"]),
            "both_right": share_right(log_probs, test.labels),
        }
        print(name, results[head], flush=True)

    flags.out.mkdir(parents=True, exist_ok=True)
    schedule = {"steps": flags.steps, "seed": flags.seed, "test_pairs": len(test.labels)}
    (flags.out / "results.json").write_text(json.dumps(schedule | results, indent=2) + "\n")
    draw(test, outputs, flags.out / "separated.png")


if __name__ == "__main__":
    main(sys.argv[1:])
