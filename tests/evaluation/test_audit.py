"""`audit()` on linear models, whose robust accuracy is known exactly."""

import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sr_jax
from sr_jax.attacks import auto_pgd, projected_gradient
from sr_jax.attacks.table import Settings
from sr_jax.data.disk_images import DiskImages
from sr_jax.evaluation import audit as audits
from sr_jax.evaluation.attack_pool import Pool
from sr_jax.evaluation.audit import Auditor, audit
from sr_jax.loading import Model
from tests.attacks.linear import MISBEHAVING, linear_case, true_distances

MODEL, IMAGES, LABELS, WEIGHTS = linear_case(0, 4, count=48)


def robust_accuracy(model, eps=0.03, **settings):
    return audit(model, IMAGES, LABELS, eps, **{"attacks": ("pgd",), **settings})["results"][0][
        "robust_accuracy"
    ]


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_autoattack_finds_the_true_robust_accuracy(norm):
    distances = np.sort(true_distances(MODEL, IMAGES, LABELS, norm))
    eps = float(distances[31:33].mean())
    (result,) = audit(MODEL, IMAGES, LABELS, eps, attacks=("fgsm", "autoattack"), norm=norm)[
        "results"
    ]
    assert list(result["attacks"]) == ["apgd_ce", "apgd_t", "fab", "square", "fgsm"]
    assert result["robust_accuracy"] == result["autoattack_accuracy"] == 16 / 48
    assert (result["adversarial"], result["warnings"]) == (32, [])


@pytest.mark.slow
def test_autoattack_with_fewer_queries_does_not_get_the_name():
    report = audit(MODEL, IMAGES[:4], LABELS[:4], 0.9, attacks=("autoattack",), queries=10)
    assert "autoattack_accuracy" not in report["results"][0]
    assert "not autoattack's published settings" in report["warnings"][0]


def test_an_audit_sees_the_present_weights():
    held = {"weights": WEIGHTS}

    def model(x):
        return x.reshape(len(x), -1) @ held["weights"]

    assert 0 < robust_accuracy(model) == robust_accuracy(MODEL) < 1
    held["weights"] = np.roll(WEIGHTS, 1, axis=1)
    assert robust_accuracy(model) == 0


@pytest.mark.parametrize("fault", MISBEHAVING)
def test_a_model_that_would_give_a_wrong_figure_is_refused(fault):
    spoil, cause = MISBEHAVING[fault]
    with pytest.raises(sr_jax.UserError, match=cause):
        audit(spoil(MODEL), IMAGES[:1], LABELS[:1], 0.03)


def test_one_step_without_a_gradient_is_not_taken_for_robustness():
    def blocked(x):
        return MODEL(jax.lax.stop_gradient(x))

    report = audit(blocked, IMAGES, LABELS, 0.2, attacks="fgsm")
    assert report["results"][0]["robust_accuracy"] == 1
    assert "the gradient is exactly 0 for 48 of 48 images" in report["warnings"][0]
    with pytest.raises(sr_jax.UserError, match="gradient is exactly 0"):
        sr_jax.attacks.pgd(blocked, IMAGES, LABELS, 0.2)


def test_an_audit_reads_and_holds_a_bounded_number_of_images(monkeypatch, tmp_path):
    pixels, reads, held = np.uint8(255 * IMAGES), [], []
    labels = np.asarray(MODEL(pixels / np.float32(255)).argmax(axis=1))
    apply = Pool.apply

    def read(rows):
        reads.append(len(rows))
        return pixels[rows % 48]

    def counted(self, function, shared, numbers, *arguments, **options):
        held.append(len(numbers))
        return apply(self, function, shared, numbers, *arguments, **options)

    monkeypatch.setattr(Pool, "apply", counted)
    most = []
    for count in (600, 1800):
        images = DiskImages(read, np.arange(count), tmp_path / "notes")
        report = audit(MODEL, images, labels[np.arange(count) % 48], 0.03, attacks="fgsm")
        assert 0 < report["results"][0]["robust_accuracy"] < 1
        most.append((max(reads), max(held)))
    assert most[0] == most[1]


def test_images_in_half_precision_are_attacked_within_eps():
    """A change of 0.6/255 cannot fool this model, and bfloat16 would round it to 1/255."""

    def brightest(x):
        return x.reshape(len(x), -1) + jnp.array([1.5 / 255, 0])

    images = jnp.full((4, 1, 2, 1), 0.75, jnp.bfloat16)
    results = audit(brightest, images, [0] * 4, [0.6 / 255, 0.9 / 255], attacks="fgsm")["results"]
    assert [result["robust_accuracy"] for result in results] == [1, 0]


def test_an_image_that_is_fooled_at_one_radius_is_fooled_at_every_larger_one():
    def model(x):
        """It is wrong only in a band of brightness, which a long step jumps over."""
        return jnp.stack([jnp.abs(x.mean(axis=(1, 2, 3)) - 0.55), jnp.full(len(x), 0.03)], axis=1)

    grey, labels = np.full((8, 4, 4, 1), 0.5, np.float32), np.zeros(8, int)
    assert audit(model, grey, labels, 0.2, attacks="fgsm")["results"][0]["robust_accuracy"] == 1
    results = audit(model, grey, labels, (0.2, 0.01, 0.05), attacks="fgsm")["results"]
    assert [(r["eps"], r["robust_accuracy"], r["adversarial_after_rounding"]) for r in results] == [
        (0.2, 0, 8),
        (0.01, 1, 0),
        (0.05, 0, 8),
    ]
    assert "less often than at a smaller ε" in results[0]["warnings"][0]


def test_a_model_around_the_users_own_network():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, images, train=False):
            return nn.Dense(4, use_bias=False)(images.reshape(len(images), -1))

    model = Model(
        {"params": {"Dense_0": {"kernel": WEIGHTS}}}, Network(), IMAGES.shape[1:], tuple("abcd")
    )
    assert list(Auditor(model, IMAGES, LABELS, Settings()).attacks) == [
        "fgsm",
        "pgd",
        "apgd_ce",
        "apgd_t",
        "square",
    ]
    assert (
        robust_accuracy(model, attacks=("fgsm",)) == robust_accuracy(MODEL, attacks=("fgsm",)) < 1
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": LABELS[:, None]}, r"labels\[:, 0\]"),
        ({"labels": np.eye(4)[LABELS]}, "one-hot"),
        ({"labels": LABELS + 3}, "from 0 to 3"),
        ({"labels": LABELS + 0.5}, "one integer"),
        ({"labels": LABELS[1:]}, "each of 48 images"),
        ({"labels": LABELS.astype(str)}, "one integer"),
        ({"images": IMAGES * 255}, "from 0 to 255"),
        ({"images": (IMAGES * 255).astype(int)}, "int64"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "at least one image"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "channels last"),
        ({"images": (IMAGES > 0.5).astype(np.uint8)}, "white is 1"),
        ({"eps": 8}, "write 8/255"),
        ({"eps": [0.1, -0.1]}, "not negative"),
        ({"eps": []}, "a list of numbers"),
        ({"restarts": 0}, "restarts must be at least 1"),
        ({"queries": 0}, "queries must be at least 1"),
        ({"norm": "L1"}, "no norm"),
        ({"model": lambda x: MODEL(x)[:, :1]}, "one output"),
        ({"source": lambda x: MODEL(x)[:, :3]}, "3 classes, and the model 4"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(sr_jax.UserError, match=cause):
        audit(**{"model": MODEL, "images": IMAGES, "labels": LABELS, "eps": 0.1, **change})


def test_rounding_undoes_a_change_of_under_half_a_level():
    def brightest(x):
        return x.reshape(len(x), -1) + jnp.array([0.5 / 255, 0])

    small, large = audit(
        brightest,
        np.full((4, 1, 2, 1), 100, np.uint8),
        [0] * 4,
        [0.4 / 255, 1 / 255],
        attacks="fgsm",
    )["results"]
    assert (small["adversarial"], small["adversarial_after_rounding"]) == (4, 0)
    assert (large["adversarial"], large["adversarial_after_rounding"]) == (4, 4)


@pytest.fixture
def rows_stepped(monkeypatch):
    """The size of the batch in each of PGD's steps."""
    rows, step = [], projected_gradient._step

    def counted(index, state, *arguments, **options):
        rows.append(len(state.x))
        return step(index, state, *arguments, **options)

    monkeypatch.setattr(projected_gradient, "_step", counted)
    return rows


def test_an_image_that_has_fooled_the_model_costs_no_more_steps(rows_stepped):
    eps = float(np.sort(true_distances(MODEL, IMAGES, LABELS, "linf"))[-3:-1].mean())
    result = Auditor(MODEL, IMAGES, LABELS, Settings(("pgd",), restarts=2)).run({eps: {}})[eps]
    assert 0 < result.robust_accuracy * 48 <= 8
    assert rows_stepped[:2] == [32, 32]
    assert rows_stepped[-41 - 15 :] == [8] * (41 + 15)


@pytest.mark.slow
def test_a_killed_audit_goes_on_within_a_search_and_ends_the_same(monkeypatch):
    auditor, whole, saved = (
        Auditor(MODEL, IMAGES, LABELS, Settings(("apgd_t",))),
        {"images": IMAGES.copy()},
        [],
    )
    monkeypatch.setattr(audits, "_SECONDS_BETWEEN_SAVES", -1)
    expected = auditor.run({0.03: whole}, lambda eps, ledger: saved.append(copy.deepcopy(ledger)))
    resumed = next(ledger for ledger in saved if ledger.get("pending_apgd_t1_step") == 46)
    indices, step = [], auto_pgd._step
    monkeypatch.setattr(
        auto_pgd, "_step", lambda index, *a, **k: indices.append(index) or step(index, *a, **k)
    )
    assert auditor.run({0.03: resumed}) == expected
    assert indices[0] == 46
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_attack_of_ones_own_runs_last_and_each_images_outcome_is_given(norm):
    calls = []

    def fgsm(model, images, labels, eps, key):
        calls.append((model, eps, key.shape))
        return sr_jax.attacks.fgsm(model, images, labels, eps, norm=norm)

    def idle(model, images, labels, eps, key):
        return np.asarray(images)

    eps = float(np.median(true_distances(MODEL, IMAGES, LABELS, norm)))
    (own,) = audit(MODEL, IMAGES, LABELS, eps, attacks=(idle, fgsm), norm=norm)["results"]
    (both,) = audit(MODEL, IMAGES, LABELS, eps, attacks=(fgsm, "fgsm"), norm=norm)["results"]
    robust = (
        MODEL(sr_jax.attacks.fgsm(MODEL, IMAGES, LABELS, eps, norm=norm)).argmax(axis=1) == LABELS
    )
    assert set(calls) == {(MODEL, eps, ())}
    assert own["robust"] == both["robust"] == robust.tolist()
    assert own["attacks"] == {"idle": np.mean(own["correct"]), "own_fgsm": np.mean(own["robust"])}
    assert (set(own["fooled_by"]), set(both["fooled_by"])) == ({None, "own_fgsm"}, {None, "fgsm"})
    assert [name is None for name in own["fooled_by"]] == own["robust"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda x: jnp.clip(x + 0.0301, 0, 1), "but ε is 0.03"),
        (lambda x: x + 1, r"in \[0, 1\]"),
        (lambda x: x * jnp.nan, "from nan"),
        (lambda x: x[:1], "must return images"),
        (lambda x: (x, x), "not a tuple"),
    ],
)
def test_an_attack_of_ones_own_is_checked(change, why):
    with pytest.raises(sr_jax.UserError, match=why):
        robust_accuracy(MODEL, attacks=lambda model, images, labels, eps, key: change(images))


def test_a_stored_audit_refuses_an_attack_that_it_could_not_name():
    with pytest.raises(sr_jax.UserError, match="only built-in"):
        sr_jax.evaluation.Audit(attacks=("pgd", robust_accuracy))
