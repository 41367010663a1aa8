"""Our numbers against those of the authors' code."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sr_jax
from sr_jax import losses, routing
from sr_jax.layers import windows
from sr_jax.learning import Optimizer, Schedule, transformations
from sr_jax.models.classifier import Classifier, count, variable_shapes
from sr_jax.types import Capsules
from tests.support import GOLDEN, assert_close, cli_json, golden_network

LAYERS = np.load(GOLDEN / "layers.npz")
CASES = sorted({key.split("/")[0] for key in LAYERS})
NETWORKS = sorted(path.stem for path in (GOLDEN / "networks").glob("*.npz"))
QUICK_NETWORKS = ("convnet_conv_1", "convnet_dynamic_1", "convnet_em_1", "resnet20_self_2")


def part(case, prefix):
    start = f"{case}/{prefix}/"
    return {key.removeprefix(start): LAYERS[key] for key in LAYERS if key.startswith(start)}


@pytest.mark.parametrize("implementation", ["fast", "plain"])
@pytest.mark.parametrize("case", CASES)
def test_layer(case, implementation):
    dtype, tolerance = np.float64, 1e-12
    meta = json.loads(str(LAYERS[f"{case}/meta"]))
    layer = routing.find(meta["routing"])(
        parents=meta["parents"],
        pose_size=meta["pose_out"],
        is_class_layer=case.endswith("class"),
        iterations=meta["iterations"],
        implementation=implementation,
    )
    cotangent = part(case, "cotangent")

    def objective(given):
        maps = Capsules(
            given["pose"], given.get("activation", jnp.ones_like(given["pose"][..., 0]))
        )
        cut = jax.tree.map(
            lambda x: windows(x, meta["kernel"], meta["stride"], meta["padding"]), maps
        )
        children = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), cut)
        shapes = jax.eval_shape(layer.init, jax.random.key(0), children)["params"]
        parents = layer.apply(
            {"params": {k: given[k].reshape(s.shape) for k, s in shapes.items()}}, children
        )
        outputs = {
            key: getattr(parents, key).reshape(value.shape) for key, value in cotangent.items()
        }
        return sum(jnp.vdot(outputs[key], cotangent[key].astype(dtype)) for key in outputs), outputs

    with (
        jax.enable_x64(dtype == np.float64),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("raise"),
    ):
        given = jax.tree.map(lambda x: x.astype(dtype), {**part(case, "in"), **part(case, "param")})
        gradients, outputs = jax.device_get(jax.jit(jax.grad(objective, has_aux=True))(given))
    assert_close(outputs, part(case, "out"), tolerance)
    assert_close(
        gradients,
        {key.split("/")[-1]: value for key, value in part(case, "grad").items()},
        tolerance,
    )


def network_cases():
    for name in NETWORKS:
        yield pytest.param(
            name, "fast", np.float64, marks=[] if name in QUICK_NETWORKS else [pytest.mark.slow]
        )
        if name.startswith("convnet") and "_2" in name:
            yield pytest.param(name, "plain", np.float64, marks=pytest.mark.slow)
    yield pytest.param("resnet20_self_2", "plain", np.float32, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "implementation", "dtype"), list(network_cases()))
def test_network(name, implementation, dtype):
    file, meta, network, variables = golden_network(name, implementation, dtype)
    images, labels = (file["images"] / 255).astype(dtype), file["labels"]
    inference, training = (1e-12, 1e-12) if dtype == np.float64 else (1e-4, 1e-3)
    settings = {"momentum": 0.9, "weight_decay": 0.01, "mask": None}
    optimizer = Optimizer(transformations.sgd, Schedule(0.01), settings, layout="sgd")

    def infer(images, variables):
        log_scores = network.apply(variables, images, method="log_scores")
        log_probs = jax.nn.log_softmax(log_scores)
        return losses.cross_entropy(log_probs, labels).mean(), (log_probs, jnp.exp(log_scores))

    @jax.jit
    def step(variables, state):
        def objective(params):
            scores, changed = network.apply(
                {**variables, "params": params},
                images,
                True,
                method="log_scores",
                mutable=["batch_stats"],
            )
            return losses.by_name(meta["loss"], scores, labels).mean(), changed

        (loss, changed), gradients = jax.value_and_grad(objective, has_aux=True)(
            variables["params"]
        )
        params, state = optimizer.update(variables["params"], gradients, state, 0)
        return {"params": params, **changed}, state, loss

    with jax.enable_x64(dtype == np.float64), jax.numpy_rank_promotion("raise"):
        gradient, (log_probs, scores) = jax.device_get(
            jax.jit(jax.grad(infer, has_aux=True))(images, variables)
        )
        state, seen = {"momentum": jax.tree.map(np.zeros_like, variables["params"])}, []
        for _ in range(4):
            variables, state, loss = jax.device_get(step(variables, state))
            # The release counts j = y.
            seen.append(loss + (0.04 if meta["loss"] == "spread" else 0))
    assert_close(log_probs, file["eval/log_probs"], inference)
    assert_close(gradient[0], file["eval/image_grad"].reshape(gradient.shape[1:]), inference)
    if meta["loss"] != "cross_entropy":
        assert_close(scores, file["eval/scores"], inference)
    assert_close(np.array(seen), file["train/losses"], training)
    first = variables["batch_stats"]["backbone"][
        "conv0" if meta["backbone"] == "convnet" else "stem"
    ]
    assert_close(first["norm"]["mean"], file["train/first_running_mean"], training)


@pytest.mark.parametrize(
    ("head", "depth", "parameters"),
    [
        ("avgpool", 1, 269_722),
        ("conv", 1, 892_698),
        ("dynamic", 1, 5_807_888),
        ("dynamic", 2, 4_235_024),
        ("em", 1, 911_204),
        ("em", 2, 813_988),
        ("self", 1, 931_664),
        ("self", 2, 3_187_536),
    ],
)
def test_parameter_count(head, depth, parameters):
    assert (
        count(variable_shapes(Classifier(10, head=head, depth=depth), (32, 32, 3))["params"])
        == parameters
    )


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("name", "correct"), [("resnet_self_routing", 790), ("resnet_avg", 815)])
def test_imported_checkpoint(shared, imported, name, correct):
    records = np.fromfile(
        shared / "data/cifar10/cifar-10-batches-bin/test_batch.bin", np.uint8
    ).reshape(-1, 3073)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) / np.float32(255)
    expected = np.load(shared / f"golden/checkpoints/{name}_log_probs.npy")
    assert_close(np.asarray(sr_jax.load(imported(name))(images)), expected, 1e-4)
    result = cli_json("eval", imported(name))
    assert (result["examples"], result["accuracy"]) == (1000, correct / 1000)
    assert result["official_data"] is False
