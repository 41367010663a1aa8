import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sr_jax import routing
from sr_jax.kernels import platforms
from sr_jax.routing import conformance
from sr_jax.types import Capsules
from tests.kernels import forms
from tests.own_parts import NeverShares
from tests.support import GOLDEN, assert_close

FILE = np.load(GOLDEN / "newer_routings.npz")


def part(case, kind):
    return {key.split("/")[2]: FILE[key] for key in FILE if key.startswith(f"{case}/{kind}/")}


def statistics(case, kind):
    flat = part(case, kind)
    return {
        f"{of}_norm": {s: flat[f"{of}_{s}"] for s in ("mean", "var")}
        for of in ("pose", "activation")
        if flat
    }


@pytest.mark.parametrize("case", sorted({key.split("/")[0] for key in FILE}))
def test_values_and_gradients_are_the_authors(case):
    meta, inputs, cotangents = (
        json.loads(str(FILE[f"{case}/meta"])),
        part(case, "in"),
        part(case, "cotangent"),
    )
    is_variational = meta["routing"] == "vb"
    algorithm = routing.VariationalRouting if is_variational else routing.InvertedAttentionRouting
    layer = algorithm(meta["parents"], meta["pose_out"], iterations=meta["iterations"])

    def outputs(layer, children):
        if is_variational:
            return layer(children, meta["training"])._asdict()
        pose = layer(children).pose
        return {"pose": pose, **({"logits": layer.logits(pose)} if "logits" in cotangents else {})}

    def objective(params, inputs):
        children = Capsules(inputs["pose"], inputs.get("activation", inputs["pose"][..., 0]))
        variables = {"params": params, "batch_stats": statistics(case, "state")}
        found, state = layer.apply(variables, children, method=outputs, mutable=["batch_stats"])
        return sum(jnp.vdot(found[name], cotangents[name]) for name in cotangents), (
            found,
            state["batch_stats"],
        )

    with jax.enable_x64(True):
        gradients, (found, state) = jax.device_get(
            jax.jit(jax.grad(objective, (0, 1), has_aux=True))(part(case, "param"), inputs)
        )
    assert_close(found, part(case, "out"), 1e-12)
    gradients, expected = gradients[0] | gradients[1], part(case, "grad")
    if meta.get("training"):
        assert_close(state, statistics(case, "new_state"), 1e-12)
        # BN cancels them, so their gradients are rounding errors.
        for name in ("beta_u", "beta_a"):
            np.testing.assert_allclose(gradients.pop(name), expected.pop(name), atol=1e-12)
    assert_close(gradients, expected, 1e-10 if is_variational else 1e-12)


@pytest.mark.parametrize("name", routing.BUILT_IN)
def test_a_shared_layer_is_an_unshared_one_with_repeated_weights_and_coordinates(name, monkeypatch):
    layer = routing.find(name)(3, 4, iterations=2, shared_over=(2, 3))
    variables, children = forms.random_case(layer, 2, 12, 4)
    variables = {**variables, "batch_stats": jax.tree.map(np.abs, variables.get("batch_stats", {}))}
    assert all(len(x) == 2 for x in jax.tree.leaves(variables["params"]) if x.ndim > 1)
    fast = jax.jit(layer.apply)(variables, children)
    assert_close(
        fast, jax.jit(layer.clone(implementation="plain").apply)(variables, children), 1e-4
    )

    repeated = jax.tree.map(lambda x: np.concatenate([x] * 6) if x.ndim > 1 else x, variables)
    unshared = jax.jit(layer.clone(shared_over=None).apply)(repeated, children)
    assert np.abs(fast.pose - unshared.pose).max() > 1e-3
    monkeypatch.setattr(routing.Routing, "coordinate_offsets", lambda self, n: jnp.zeros((n, 4)))
    assert_close(jax.jit(lambda *inputs: layer.apply(*inputs))(variables, children), unshared, 1e-4)


def test_the_coordinates_are_the_column_and_the_row():
    layer = routing.UniformRouting(1, 4, shared_over=(2, 4))
    only_row_1_column_0 = np.float32(np.arange(16) // 2 == 4)[None]
    children = Capsules(np.ones((1, 16, 4), np.float32), only_row_1_column_0)
    pose = layer.apply({"params": {"W": np.zeros((2, 1, 4, 4), np.float32)}}, children).pose
    np.testing.assert_allclose(pose.ravel(), [-3 / 8, 1 / 4, 0, 0])


@pytest.mark.parametrize(("implementation", "platform"), [("fast", "gpu"), ("pallas", "cpu")])
@pytest.mark.parametrize("name", ["dynamic", "em"])
def test_the_accelerators_forms_serve_a_shared_layer(name, implementation, platform):
    layer = forms.make(name, 3, iterations=2, shared_over=(2, 3))
    forms.assert_equals_plain(
        layer, forms.random_case(layer, 4, 24), implementation, platform, 1e-4
    )


NEWER = ["variational", "inverted_attention", "self_attention"]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("name", NEWER)
def test_blocks_give_the_plain_forms_values_and_gradients(name, platform, monkeypatch):
    # The 137 examples make three blocks, and the last is not full.
    for tuning in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(
            platforms, tuning, dataclasses.replace(getattr(platforms, tuning), block_bytes=8)
        )
    with jax.enable_x64(True):
        layer = routing.find(name)(3, 4, iterations=2, shared_over=(1, 2))
        variables, children = forms.random_case(layer, 137, 6, 4, np.float64)
        variables["batch_stats"] = jax.tree.map(np.abs, variables.get("batch_stats", {}))
        forms.assert_equals_plain(layer, (variables, children), "fast", platform, 1e-10)


@pytest.mark.parametrize("side", [2, 4], ids=["matrices", "vectors"])
def test_route_votes_puts_the_row_in_the_second_entry_of_a_pose(side):
    layer, weights = (
        routing.Routing(1, 4, shared_over=(2, 1)),
        np.zeros((2, 1, side, side), np.float32),
    )
    children = Capsules(np.ones((1, 2, 4), np.float32), np.ones((1, 2), np.float32))
    (pose,) = routing.route_votes(layer.bind({}), lambda v, a, total: (a, v[1:]), weights, children)
    np.testing.assert_allclose(pose.ravel(), [0, 1 / 4, 0, 0])


class ClaimsNoActivations(routing.UniformRouting):
    has_activations = False


class ClaimsSumsOfOne(routing.SelfAttentionRouting):
    coefficients_sum_to_one = True


@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (NeverShares, "weights grow"),
        (ClaimsNoActivations, "must be 1"),
        (ClaimsSumsOfOne, "must sum to 1"),
    ],
)
def test_conformance_checks_what_a_routing_declares(broken, rule):
    with pytest.raises(AssertionError, match=rule):
        conformance.check(broken)
