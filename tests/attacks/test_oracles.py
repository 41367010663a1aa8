"""Our attacks beside Foolbox's and ART's, on one trained model."""

import numpy as np
import pytest

import sr_jax
from sr_jax import attacks, data
from tests.support import tiny_config

pytestmark = pytest.mark.slow
EPS = 0.08


@pytest.fixture(scope="module")
def case(trained_runs):
    model = sr_jax.load(trained_runs())
    images, labels = data.load(tiny_config()).splits["test"].take(slice(256))
    return model, images / np.float32(255), labels


def test_fgsm_and_bim_agree_with_foolbox(case):
    import foolbox
    import jax.numpy as jnp

    model, images, labels = case[0], jnp.asarray(case[1]), jnp.asarray(case[2])
    theirs = foolbox.JAXModel(model, bounds=(0, 1))
    bim, targets = (
        foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.1, steps=10),
        (labels + 1) % 10,
    )
    for ours, attack, goal in (
        (attacks.fgsm(model, images, labels, EPS), foolbox.attacks.FGSM(), labels),
        (attacks.bim(model, images, labels, EPS), bim, labels),
        (
            attacks.bim(model, images, targets, EPS, targeted=True),
            bim,
            foolbox.TargetedMisclassification(targets),
        ),
    ):
        # Foolbox takes a second softmax, whose rounding can flip the sign of a gradient near 0.
        assert np.mean(np.abs(ours - attack(theirs, images, goal, epsilons=EPS)[1]) > 1e-6) < 0.002


@pytest.fixture(scope="module")
def art_classifier(case):
    import jax
    from art.estimators.classification import ClassifierMixin
    from art.estimators.estimator import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin

    model = case[0]
    gradient = jax.jit(jax.grad(lambda x, y: -(model(x) * y).sum()))

    def padded(x):  # One shape to compile.
        return np.resize(x, (256, *x.shape[1:])).astype(np.float32)

    class Classifier(ClassifierMixin, LossGradientsMixin, NeuralNetworkMixin, BaseEstimator):
        input_shape = (8, 8, 1)
        fit = get_activations = None

        def predict(self, x, **options):
            return np.array(model(padded(x)))[: len(x)]

        def loss_gradient(self, x, y, **options):
            return np.array(gradient(padded(x), padded(y)))[: len(x)]

        def compute_loss(self, x, y, reduction="none", **options):
            values = -(self.predict(x) * y).sum(axis=1)
            return values.mean() if reduction == "mean" else values

    classifier = Classifier(model=model, clip_values=(0.0, 1.0), channels_first=False)
    classifier.nb_classes = 10
    return classifier


@pytest.mark.parametrize("name", ["apgd_ce", "square"])
def test_at_least_as_strong_as_art(case, art_classifier, name):
    from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack

    model, images, labels = case
    common = {"eps": EPS, "batch_size": 256, "verbose": False}
    np.random.seed(0)  # noqa: NPY002  ART draws from the global state.
    if name == "square":
        ours = attacks.square(model, images, labels, EPS, queries=1000)
        attack = SquareAttack(art_classifier, max_iter=1000, **common)
    else:
        ours = attacks.apgd_ce(model, images, labels, EPS)
        attack = AutoProjectedGradientDescent(
            art_classifier, eps_step=2 * EPS, nb_random_init=1, **common
        )
    theirs = attack.generate(images, np.eye(10, dtype=np.float32)[labels])
    clean, left_by_us, left_by_them = (
        np.asarray(model(x)).argmax(axis=1) == labels for x in (images, ours, theirs)
    )
    assert 10 < left_by_them.sum() < clean.sum() - 10, (
        "the comparison needs an ε that is neither trivial nor hopeless"
    )
    disagreements = np.sum(clean & (left_by_us != left_by_them))
    assert (clean & left_by_us).sum() <= left_by_them.sum() + 2 * np.sqrt(disagreements)
