import copy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sr_jax
from sr_jax import UserError
from sr_jax.interop import as_torch
from sr_jax.runs.loading import open_run
from tests.interop.models import images_for, random_model
from tests.support import assert_close


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def model():
    return random_model("self")


def nchw(torch, images, **options):
    return torch.tensor(images.transpose(0, 3, 1, 2), **options)


def test_without_pytorch_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="pip install torch"):
        as_torch(jnp.sin)


def test_scores_and_each_gradient_of_one_graph_are_the_models(torch, model):
    images = images_for(model, 3)
    pixels = nchw(torch, images, requires_grad=True)
    scores = as_torch(model)(pixels)
    assert_close(scores.detach().numpy(), model(images), 1e-5)
    gradient = jax.jit(jax.grad(lambda x, label: model(x)[:, label].sum()))
    for label in range(2):
        (found,) = torch.autograd.grad(scores[:, label].sum(), pixels, retain_graph=True)
        assert found.abs().max() > 0
        assert_close(found.numpy().transpose(0, 2, 3, 1), gradient(images, label), 1e-4)


def test_the_graph_does_not_see_later_writes_to_the_images(torch):
    pixels = torch.full((4, 1, 8, 8), 0.5, requires_grad=True)
    scores = as_torch(lambda x: (x * x).sum(axis=(1, 2)))(pixels)
    pixels.data.zero_()
    scores.sum().backward()
    assert (pixels.grad == 1).all()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_the_result_has_the_type_of_the_images(torch, dtype):
    pixels = torch.ones(3, 2, 1, 1, dtype=getattr(torch, dtype), requires_grad=True)
    scores = as_torch(lambda x: 3 * x[:, 0, 0])(pixels)
    scores.sum().backward()
    assert (scores.dtype, scores.tolist(), pixels.grad.unique().tolist()) == (
        pixels.dtype,
        [[3, 3]] * 3,
        [3],
    )


def test_a_shrinking_batch_is_compiled_a_few_times(torch):
    traced = []
    module = as_torch(lambda x: traced.append(len(x)) or x[:, 0, 0])
    assert [len(module(torch.ones(rows, 2, 1, 1))) for rows in range(9)] == list(range(9))
    assert traced == [1, 2, 4, 8]


def test_it_is_a_module_as_libraries_expect(torch, model):
    module = copy.deepcopy(as_torch(model)).to("cpu")
    assert isinstance(module, torch.nn.Module)
    assert not module.training
    assert next(module.parameters()).device.type == "cpu"
    images = images_for(model, 3)
    assert_close(module.train()(nchw(torch, images)).numpy(), model(images), 1e-5)


def test_bad_input_is_refused(torch, model):
    images = images_for(model, 1)
    with pytest.raises(UserError, match=r"\[B, 3, 8, 12\], not \[1, 8, 12, 3\]"):
        as_torch(model)(torch.tensor(images))
    with pytest.raises(UserError, match="Divide by 255"):
        as_torch(model)(nchw(torch, images).byte())
    with pytest.raises(UserError, match=r"sr_jax\.load"):
        as_torch("runs/digits_sr")


@pytest.mark.slow
def test_arts_iterative_attack_finds_what_ours_does(torch, trained_runs):
    from art.attacks.evasion import BasicIterativeMethod
    from art.estimators.classification import PyTorchClassifier

    opened = open_run(trained_runs())
    model, (pixels, labels), eps = opened.model, opened.split("test").take(slice(32)), 0.1
    images = pixels / np.float32(255)
    classifier = PyTorchClassifier(
        as_torch(model), torch.nn.CrossEntropyLoss(), (1, 8, 8), 10, clip_values=(0, 1)
    )
    attack = BasicIterativeMethod(classifier, eps=eps, eps_step=eps / 5, max_iter=10, verbose=False)
    theirs = attack.generate(images.transpose(0, 3, 1, 2), np.eye(10)[labels]).transpose(0, 2, 3, 1)
    ours = sr_jax.attacks.bim(model, images, labels, eps, steps=10, step_size=eps / 5)
    assert np.abs(theirs - images).max() <= eps + 1e-6
    assert np.isclose(theirs, ours, atol=1e-5).mean() > 0.98
    clean, attacked = ((model(x).argmax(axis=1) == labels).mean() for x in (images, theirs))
    assert attacked < clean - 0.3
