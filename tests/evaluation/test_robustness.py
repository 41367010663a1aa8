"""`sr-jax attack` and `sr-jax audit`."""

import dataclasses
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sr_jax
from sr_jax import attacks, data, loading
from sr_jax.attacks import auto_pgd, gradient_sign, minimum_norm
from sr_jax.attacks.table import Settings
from sr_jax.evaluation import Attacks, Audit, Minimum, audit_run, minimum, paper_attacks
from sr_jax.evaluation.audit import audit
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.loading import Model
from sr_jax.runs import Run
from tests.attacks.linear import length
from tests.support import (
    assert_close,
    cli,
    cli_json,
    finish,
    golden_network,
    refusal,
    start,
    tiny_config,
)

CHECKPOINTS = ["resnet_self_routing", "resnet_avg"]


@pytest.fixture(scope="module")
def digits():
    return data.load(tiny_config()).splits["test"].take(slice(128))


@pytest.mark.slow
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("name", ["fgsm", "bim"])
def test_the_releases_adversarial_images(name, targeted):
    file, _, network, variables = golden_network("resnet20_self_1")
    with jax.enable_x64(True):
        model = Model(variables, network, (32, 32, 3), tuple("abc"))
        spec = paper_attacks.PaperAttack(name, "released", targeted)
        found, *_ = paper_attacks.perturb(
            model, jnp.asarray(file["images"][:2] / 255), file["attack/labels"], 0.3, spec
        )
        assert_close(
            np.asarray(found.images),
            file[f"attack/{name}_{'' if targeted else 'un'}targeted"],
            1e-6,
        )


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_releases_counts(shared, imported, name):
    opened = loading.open_run(imported(name))
    for row in json.loads((shared / f"golden/checkpoints/{name}.json").read_text())["attacks"]:
        spec = paper_attacks.PaperAttack(
            row["attack"], row["protocol"], row["targeted"], Selection(limit=row["images"])
        )
        (result,) = paper_attacks.attack(opened, spec, [row["eps"]])["results"]
        assert result["attacked"] == row["attacked"]
        assert abs(result["succeeded"] - row["succeeded"]) <= 2, row


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_audit_leaves_no_more_than_the_reference_pgd(shared, imported, name):
    """The audit's later attacks can only lower what its first ones leave, so these are enough."""
    reference = json.loads((shared / f"golden/checkpoints/{name}.json").read_text())["pgd40"]
    words = [f"--eps={','.join(reference)}", "--limit=256", "--attacks=fgsm,pgd,apgd_ce"]
    results = cli_json("audit", imported(name), *words)["results"]
    for result, expected in zip(results, reference.values(), strict=True):
        assert round(256 * result["robust_accuracy"]) <= expected["robust"]


def test_attack_counts_and_stores_each_image(run, digits):
    results = cli_json(
        "attack", run, "--attack=bim", "--eps=0,0.3", "--targeted", "--limit=128", "--save-images"
    )
    nothing, some = results["results"]
    model, images, targets = (
        sr_jax.load(run),
        digits.images / np.float32(255),
        (digits.labels + 1) % 10,
    )
    found = attacks.bim(model, images, targets, 0.3 * model.network.std[0], targeted=True)
    attacked = model(images).argmax(axis=1) == digits.labels
    stored = Run(run).arrays("attack_bim_corrected_targeted_eps0.3_test128")
    np.testing.assert_array_equal(
        stored["succeeded"], attacked & (model(found).argmax(axis=1) == targets)
    )
    np.testing.assert_allclose(stored["images"][attacked], found[attacked], atol=1e-6)
    assert (nothing["succeeded"], some["attacked"]) == (0, attacked.sum())
    assert some["success_rate"] == stored["succeeded"].sum() / attacked.sum() > 0
    assert len(list((run / "results").glob("attack*.png"))) == 2


def test_the_papers_attack_holds_a_bounded_number_of_adversarial_images(run, monkeypatch):
    held, in_batches = [], paper_attacks.in_batches

    def counted(function, *arguments):
        outputs = in_batches(function, *arguments)
        if isinstance(outputs, tuple):
            held.append(len(outputs.outcome.images))
        return outputs

    monkeypatch.setattr(paper_attacks, "in_batches", counted)
    monkeypatch.setattr(paper_attacks, "_BATCHES_AT_ONCE", 1)
    opened = loading.open_run(run)
    (result,) = paper_attacks.attack(opened, paper_attacks.PaperAttack(), [0.1])["results"]
    assert max(held) == opened.model.batch_size < result["attacked"] / 3
    assert sum(held) >= result["attacked"]
    stored = Run(run).arrays(paper_attacks.PaperAttack().result_name(0.1))
    assert {len(array) for array in stored.values() if array.ndim == 4} == {8}


@pytest.mark.parametrize(
    ("count", "groups", "interval"),
    [(100, 100, (40, 61)), (6, 6, (1, 6)), (5, 5, (0, np.inf)), (100, 4, (0, np.inf))],
)
def test_the_interval_of_the_median_counts_independent_images(count, groups, interval):
    """The ranks are those of the sign test."""
    distances, clusters = np.arange(1.0, count + 1), np.arange(count) * groups // count
    assert minimum._interval_of_median(distances, clusters) == interval


@pytest.mark.slow
def test_the_released_protocol_shows_what_the_clamp_does_alone(run):
    text = cli("attack", run, "--eps=0.1", "--protocol=released", "--limit=64").out
    assert f"({0.1 * 255 * Run(run).data_info().std[0]:.1f} pixel levels" in text
    assert "ε = 0, the clamp alone" in text


@pytest.mark.slow
def test_an_interrupted_audit_keeps_its_finished_attacks(run, trained_runs, digits, monkeypatch):
    words = [
        "audit",
        run,
        "--eps=16/255",
        "--limit=64",
        "--queries=50",
        f"--transfer-from={trained_runs('avgpool')}",
    ]

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(auto_pgd, "_step", interrupt)
        assert cli(*words, "--save-images").code == 130
    monkeypatch.setattr(gradient_sign, "iterate", interrupt)
    (result,) = cli_json(*words, "--save-images")["results"]
    assert list(result["attacks"]) == [
        "fgsm",
        "pgd",
        "transfer",
        "vote",
        "apgd_ce",
        "apgd_t",
        "square",
    ]
    figures = [result["clean_accuracy"], *result["attacks"].values()]
    assert figures == sorted(figures, reverse=True)
    assert (
        0
        < result["interval"][0]
        < figures[-1]
        == result["robust_accuracy"]
        < result["interval"][1]
        < figures[0]
    )
    ledger = Run(run).arrays(next(iter(Run(run).results("audit"))))
    np.testing.assert_array_equal(
        sr_jax.load(run)(ledger["images"]).argmax(axis=1) == ledger["labels"], ledger["robust"]
    )
    assert np.abs(ledger["images"] - digits.images[:64] / 255).max() <= 16 / 255 + 1e-6
    rounded = sr_jax.load(run)(np.rint(ledger["images"] * 255) / np.float32(255)).argmax(axis=1)
    assert result["adversarial"] == (ledger["correct"] & ~ledger["robust"]).sum()
    assert (
        result["adversarial_after_rounding"]
        == (ledger["correct"] & (rounded != ledger["labels"])).sum()
    )
    assert not (ledger["square_tried"] & ledger["fgsm_broke"]).any()


def test_pixel_levels_are_refused_where_eps_is_in_standard_deviations():
    for eps in ("8/255", "0.1,51/255"):
        assert "sr-jax audit RUN --eps" in refusal("attack", "run", f"--eps={eps}")
    for eps in (8 / 255, (0.1, 0.5 / 255), np.float32(2 / 255)):
        with pytest.raises(sr_jax.UserError, match="pixel levels"):
            Attacks(eps=eps)
    for eps in (0, 0.2, 0.5, 2, np.float32(0.2), np.linspace(0, 0.4, 5)):
        assert Attacks(eps=eps).eps == tuple(np.atleast_1d(eps))


def test_the_corrected_protocol_is_as_strong_on_a_confident_model():
    class Network(nn.Module):
        mean, std = (0.5,), (0.25,)

        @nn.compact
        def __call__(self, images):
            return nn.log_softmax(nn.Dense(2, use_bias=False)(images.reshape(len(images), -1)))

    model = Model(
        {"params": {"Dense_0": {"kernel": 1e4 * np.eye(2)}}}, Network(), (1, 2, 1), ("a", "b")
    )
    images = jnp.array([[[[0.6], [0.4]]]])
    assert paper_attacks.perturb(model, images, jnp.array([0]), 0.5, paper_attacks.PaperAttack())[
        0
    ].succeeded.all()


@pytest.mark.parametrize("order", [(0.05, 0.2), (0.2, 0.05)])
def test_stored_robust_accuracy_never_rises_with_eps(run, order):
    class Band(nn.Module):
        """It is wrong only where the first pixel, which is black in the digits, is a little
        brighter.
        """

        dtype, precision = "float32", "highest"

        def __call__(self, images):
            return (
                jnp.zeros((len(images), 10)).at[:, 0].set(jnp.abs(images[:, 0, 0, 0] - 0.05) - 0.03)
            )

    opened = loading.open_run(run)
    opened = opened._replace(model=dataclasses.replace(opened.model, network=Band()))
    selection, settings = Selection(limit=40), Settings(("fgsm",))
    for eps in order:
        (result,) = audit_run.audit(opened, [eps], settings, selection, save_images=eps == 0.2)[
            "results"
        ]
        assert (result["eps"], result["clean_accuracy"] > 0) == (eps, True)
    assert {r["eps"]: r["robust_accuracy"] for r in Run(run).results("audit").values()} == {
        0.05: 0,
        0.2: 0,
    }
    ledger = Run(run).arrays(audit_run.result_name(0.2, settings, selection))
    assert not ledger["robust"].any()
    np.testing.assert_allclose(ledger["images"][ledger["correct"], 0, 0, 0], 0.05)


def test_a_sweep_can_give_the_transfer_attack_a_source_and_the_result_names_it(run, trained_runs):
    with pytest.raises(sr_jax.UserError, match="transfer_from"):
        Audit(attacks="transfer")
    source = trained_runs("avgpool")
    Audit(16 / 255, 8, "transfer", transfer_from=source).run(loading.open_run(run), None)
    (result,) = Run(run).results("audit").values()
    assert (result["transfer_from"], result["transfer_weights"]) == (
        "avgpool",
        sr_jax.load(source).fingerprint(),
    )
    text = cli(
        "audit", run, "--eps=16/255", "--limit=8", "--attacks=transfer", f"--transfer-from={source}"
    ).out
    assert "from avgpool" in text
    assert len(Run(run).results("audit")) == 1


def test_audit_mistakes(run):
    assert "write 8/255" in refusal("audit", run, "--eps=8")
    assert "no attack 'cw'" in refusal("audit", run, "--attacks=cw")
    assert "--transfer-from" in refusal("audit", run, "--attacks=transfer")
    assert "write 128/255" in refusal("audit", run, "--eps=128", "--norm=l2")
    assert "no norm 'l1'" in refusal("audit", run, "--norm=l1")
    assert "not allowed with" in refusal("audit", run, "--limit=8", "--sample=8")


@pytest.mark.parametrize(
    ("flag", "others"),
    [
        ("--queries=10", "--attacks=fgsm,pgd"),
        ("--restarts=1", "--attacks=autoattack"),
        ("--seed=0", "--attacks=fgsm,fab"),
        ("--attacks=pgd", "--minimum"),
        ("--all-images", "--minimum"),
        ("--transfer-from=other", "--minimum"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flag, others):
    assert f"{flag.partition('=')[0]} would have no effect" in refusal("audit", "run", flag, others)


def test_a_sample_has_the_classes_proportions(run):
    (result,) = cli_json("audit", run, "--attacks=fgsm", "--sample=20")["results"]
    (name,) = (
        name for name in Run(run).results("audit") if name.partition("_sample")[2].startswith("20")
    )
    assert result["examples"] == result["sample"] == 20
    labels = data.load(tiny_config()).splits["test"].labels
    assert (
        np.abs(
            np.bincount(Run(run).arrays(name)["labels"]) - 20 * np.bincount(labels) / len(labels)
        ).max()
        < 1
    )


def test_an_audit_in_l2_lies_beside_the_one_in_linf(run, digits):
    words = ["audit", run, "--eps=0.5", "--limit=16", "--attacks=fgsm", "--save-images"]
    in_linf, in_l2 = (cli_json(*words, f"--norm={norm}")["results"][0] for norm in ("linf", "l2"))
    assert in_linf["robust_accuracy"] < in_l2["robust_accuracy"] < in_l2["clean_accuracy"]
    (name,) = Audit(norm="l2", limit=16, attacks="fgsm").result_names()
    assert (len(Run(run).results("audit")), Run(run).result(name)["norm"]) == (2, "l2")
    assert (
        0.3
        < length(Run(run).arrays(name)["images"] - digits.images[:16] / 255, "l2").max()
        < 0.500001
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_least_perturbations_of_a_run_go_on_after_an_interrupt(
    trained_runs, tmp_path, digits, monkeypatch
):
    run = shutil.copytree(trained_runs("avgpool"), tmp_path / "run")
    words = ["audit", run, "--minimum", "--norm=l2", "--limit=40", "--save-images", "--eps=0.3"]
    batches, search = [], minimum_norm.run

    def counted(problem):
        batches.append(len(problem.labels))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return search(problem, steps=30, most_targets=3)

    monkeypatch.setattr(minimum_norm, "run", counted)
    assert cli(*words).code == 130
    result = cli_json(*words)
    assert "median" in cli(*words).out
    assert batches == [32, 8, 8]
    arrays, model = Run(run).arrays(Minimum("l2", 40).result_names()[0]), sr_jax.load(run)
    distances = length(arrays["images"] - digits.images[:40] / 255, "l2")
    assert (model(arrays["images"]).argmax(axis=1) != digits.labels[:40]).all()
    np.testing.assert_allclose(result["distances"], distances, atol=1e-6)
    assert result["interval"][0] < result["median"] == pytest.approx(np.median(distances))
    curve = result["curve"]
    assert curve["accuracy"] == [
        np.mean(np.array(result["distances"]) > eps) for eps in curve["eps"]
    ]
    assert (curve["accuracy"][0], curve["accuracy"][-1]) == (result["clean_accuracy"], 0)
    assert result["accuracy_at"] == [{"eps": 0.3, "accuracy": np.mean(distances > 0.3)}]


@pytest.mark.slow
def test_a_plain_cnn_gets_no_warning(trained_runs, digits):
    report = audit(sr_jax.load(trained_runs("avgpool")), *digits, [8 / 255, 24 / 255], queries=300)
    assert report["warnings"] == []
    assert report["results"][1]["robust_accuracy"] < report["results"][0]["robust_accuracy"]


@pytest.mark.slow
def test_masked_gradients_are_caught(trained_runs, digits):
    model = sr_jax.load(trained_runs("avgpool"))
    options = {"attacks": ("fgsm", "pgd", "square"), "queries": 300, "source": model}
    report = audit(lambda x: model(jnp.round(x * 255) / 255), *digits, 32 / 255, **options)
    assert any("transfer succeeded" in warning for warning in report["warnings"])
    assert any("PGD at ε = 1" in warning for warning in report["warnings"])
    assert report["results"][0]["robust_accuracy"] < 0.5


def test_nan_gradients_are_not_robustness(trained_runs, digits):
    model = sr_jax.load(trained_runs("avgpool"))
    report = audit(lambda x: model(x + jnp.sqrt(x - x)), *digits, 1 / 255, attacks=("fgsm",))
    assert report["results"][0]["robust_accuracy"] == 0
    assert "NaN" in report["warnings"][0]


def test_the_vote_attack_beats_noise(trained_runs, digits):
    model, images = sr_jax.load(trained_runs()), digits.images[:32] / np.float32(255)
    noisy = np.clip(images + 0.2 * np.random.default_rng(0).choice([-1, 1], images.shape), 0, 1)
    wrong = [
        np.mean(model(x).argmax(axis=1) != digits.labels[:32])
        for x in (attacks.vote(model, images, digits.labels[:32], 0.2), noisy)
    ]
    assert wrong[0] > wrong[1] + 0.2


@pytest.mark.slow
def test_the_vote_attack_on_em_follows_the_mean_vote(trained_runs, digits):
    """It need not beat noise: EM picks a class by how well its votes agree, not by their mean's
    length.
    """
    model, images = sr_jax.load(trained_runs("em")), digits.images[:32] / np.float32(255)
    poses = np.asarray(model.routing(images)["primary"]["pose"], np.float64).reshape(
        32, -1, 1, 4, 4
    )
    votes = poses @ np.asarray(model.variables["params"]["head"]["classes"]["routing"]["W"])[None]
    squared = np.square(votes.mean(axis=1)).sum(axis=(2, 3))
    lengths = squared / (1 + squared)
    assert_close(
        np.exp(model.vote_surrogate()(images)), lengths / lengths.sum(axis=1, keepdims=True), 1e-4
    )


@pytest.mark.slow
def test_four_devices_give_the_same_outcomes(trained_runs, tmp_path):
    run = shutil.copytree(trained_runs("avgpool"), tmp_path / "run")
    words = ["audit", run, "--eps=16/255", "--attacks=pgd", "--limit=128"]
    expected = cli_json(*words)
    shutil.rmtree(run / "results")
    assert json.loads(finish(start(*words, "--json", devices=4)).out) == expected
