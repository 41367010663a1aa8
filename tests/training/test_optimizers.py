"""Optax's optimisers and wrappers, against Optax used directly."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from sklearn.datasets import load_digits

import sr_jax
from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.building.training_task import optimizer_of
from sr_jax.data import DataInfo, Examples
from sr_jax.learning import EpochMetrics, Optimizer, Schedule, transformations
from sr_jax.learning.schedules import linear
from sr_jax.models import Classifier
from sr_jax.runs import Run, upgrade
from sr_jax.runtime.devices import on_one_device
from tests.support import TRAINED, assert_close, cli_json, last_state, tiny_config
from tests.training.support import Stopped, stop, task_of

IMAGES, LABELS = load_digits().data[:128].astype(np.float32) / 16, load_digits().target[:128]
FIRST = {
    "backbone": {"kernel": np.random.default_rng(0).normal(0, 0.1, (64, 10)).astype(np.float32)}
}


def loss(params):
    return optax.softmax_cross_entropy_with_integer_labels(
        IMAGES @ params["backbone"]["kernel"], LABELS
    ).mean()


def objective(params):
    return {"value": loss(params), "grad": jax.grad(loss)(params), "value_fn": loss, "obj_fn": loss}


def our_result(optimizer, steps):
    def step(index, before):
        return optimizer.update(
            before[0], jax.grad(loss)(before[0]), before[1], index, **objective(before[0])
        )

    @jax.jit
    def run():
        params, state = jax.lax.fori_loop(0, steps, step, (FIRST, optimizer.init(FIRST)))
        assert all(
            x.size and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            for x in jax.tree.leaves(state)
        )
        return optimizer.weights_to_score(params, state) or params

    return run()


def their_steps(transformation, steps, first=FIRST, point=lambda params: params, extra=objective):
    def step(_, before):
        params, state = before
        updates, state = transformation.update(
            jax.grad(loss)(point(params)), state, params, **extra(point(params))
        )
        return optax.apply_updates(params, updates), state

    return jax.jit(lambda: jax.lax.fori_loop(0, steps, step, (first, transformation.init(first))))()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(set(transformations.in_optax()) - {"contrib.dpsgd"}))
def test_each_named_optimiser_learns_with_its_defaults(name):
    """From a loss of 2.3, a linear model takes 1,000 steps. RAdam needs that many to warm up."""
    train = resolve(config.default(train={"optimizer": name, "epochs": 1, "class_rate": 1})).train
    assert loss(our_result(optimizer_of(train, Classifier(10), (), 1000), 1000)) < 1.8


def sam(rate, **options):
    return contrib.sam(optax.sgd(rate), optax.chain(contrib.normalize(), optax.sgd(0.5)), **options)


def no_extra(params):
    return {}


SCHEDULE = Schedule(0.1, linear, 20)
WRAPPED = {
    "inject": (
        optax.inject_hyperparams(optax.adam),
        lambda: their_steps(optax.adam(SCHEDULE), 7)[0],
    ),
    "inject in a chain": (
        lambda rate: optax.chain(
            optax.clip(9), optax.inject_hyperparams(optax.sgd)(rate), optax.ema(0.5)
        ),
        lambda: their_steps(optax.chain(optax.sgd(SCHEDULE), optax.ema(0.5)), 7)[0],
    ),
    "lookahead": (
        lambda rate: optax.lookahead(optax.adam(rate), 3, 0.5),
        lambda: (
            their_steps(
                optax.lookahead(optax.adam(SCHEDULE), 3, 0.5),
                7,
                optax.LookaheadParams.init_synced(FIRST),
                lambda params: params.fast,
                no_extra,
            )[0].slow
        ),
    ),
    "MultiSteps": (
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
        lambda: their_steps(optax.adam(lambda count: SCHEDULE(2 * count + 1)), 3)[0],
    ),
    "SAM, stopped uphill": (
        lambda rate: sam(0.1),
        lambda: their_steps(sam(0.1), 6, extra=no_extra)[0],
    ),
    "opaque SAM": (
        lambda rate: sam(0.1, opaque_mode=True),
        lambda: their_steps(sam(0.1), 14, extra=no_extra)[0],
    ),
    "schedule-free": (
        lambda rate: optax.chain(optax.clip(9), contrib.schedule_free_sgd(0.1)),
        lambda: contrib.schedule_free_eval_params(
            *their_steps(contrib.schedule_free_sgd(0.1), 7)[::-1]
        ),
    ),
    "rprop": (optax.rprop, lambda: their_steps(optax.rprop(0.1), 7)[0]),
    "noise": (
        lambda rate: optax.noisy_sgd(rate, key=0),
        lambda: their_steps(optax.noisy_sgd(SCHEDULE, key=0), 7)[0],
    ),
    # The rate is its cap.
    "the loss's value": (optax.polyak_sgd, lambda: their_steps(optax.sgd(SCHEDULE), 7)[0]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_optimiser_gives_optaxs_own_result(name):
    make, expected = WRAPPED[name]
    assert_close(our_result(Optimizer(make, SCHEDULE), 7), expected(), 1e-5)


def test_apply_if_finite_skips_the_whole_step():
    task = task_of(
        resolve(tiny_config({"model.head": "avgpool"})),
        DataInfo((8, 8, 1), ("a",), examples={"train": 4}),
    )
    optimizer = Optimizer(lambda rate: optax.apply_if_finite(optax.sgd(rate), 3), SCHEDULE)
    task = dataclasses.replace(
        task, optimizer=optimizer, loss=lambda scores, *_: jnp.nan * scores[:, 0]
    )
    before, batch = (
        jax.jit(task.first_state)(0),
        Examples(np.ones((4, 8, 8, 1), np.uint8), np.zeros(4, np.int32)),
    )
    after, metrics = on_one_device(task.step, jax.devices()[0])(
        before, EpochMetrics(), np.int32(0), batch
    )
    assert metrics == EpochMetrics()
    chex.assert_trees_all_equal(
        *([state["params"], state["batch_stats"]] for state in (before, after))
    )


def test_a_stored_run_keeps_the_defaults_that_it_began_with():
    asked = config.default(train={"optimizer": "contrib.schedule_free_sgd"})
    now = resolve(asked)
    earlier = config.with_values(now, {"train.learning_rate": 0.001, "train.schedule": None})
    assert (now.train.learning_rate, now.train.schedule) == (1, "constant")
    assert [resolve(asked, known) for known in upgrade.EARLIER_CONVENTIONS] == [now, earlier]


@pytest.mark.slow
def test_a_schedule_free_run_is_scored_and_loaded_on_its_average_and_resumes_exactly(tmp_path):
    changes = {
        "model.head": "avgpool",
        "train.optimizer": "contrib.schedule_free_adamw",
        "train.learning_rate": 0.01,
    }
    settings = tiny_config({**TRAINED, **changes})
    result = sr_jax.train(settings, tmp_path / "whole")
    assert result["accuracy"] > 0.85
    assert cli_json("eval", tmp_path / "whole", "--split=validation")["loss"] == pytest.approx(
        result["validation_loss"]
    )
    state = last_state(tmp_path / "whole")
    average, training = (jax.tree.leaves(x["params"]) for x in (state, state["training"]))
    z = [state["optimizer"][name] for name in sorted(state["optimizer"])[-len(average) :]]
    assert_close([0.9 * x + 0.1 * z for x, z in zip(average, z, strict=True)], training, 1e-5)
    moved = jax.tree.map(
        lambda a, b: (a != b).any(), state["batch_stats"], state["training"]["batch_stats"]
    )
    assert jax.tree.all(moved)

    with pytest.raises(Stopped):
        sr_jax.train(settings, tmp_path / "resumed", on_epoch=stop)
    sr_jax.train(settings, tmp_path / "resumed")
    chex.assert_trees_all_equal(last_state(tmp_path / "resumed"), state)
    assert Run(tmp_path / "resumed").status() == Run(tmp_path / "whole").status()
