import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import sr_jax
from sr_jax import intervals, loading
from sr_jax.errors import UserError
from sr_jax.evaluation import Shifts, equivariance, shifts
from sr_jax.evaluation.transforms import SHIFTS, shifted
from sr_jax.runs import Run
from tests.support import cli, cli_json, refusal

IMAGES = np.random.RandomState(0).rand(6, 9, 9, 2).astype(np.float32)
NEUTRAL = {name: 1 if name in ("scale", "contrast") else 0 for name in SHIFTS}


def by_scipy(image, matrix, offset=(0, 0)):
    """The image after its point p, from the centre, went to matrix @ p + offset."""
    inverse, centre = np.linalg.inv(matrix), (np.array(image.shape[:2]) - 1) / 2
    planes = [
        ndimage.affine_transform(
            plane, inverse, centre - inverse @ (centre + offset), order=1, mode="grid-constant"
        )
        for plane in np.moveaxis(image, 2, 0)
    ]
    return np.stack(planes, axis=-1)


@pytest.mark.parametrize("quarters", [-1, 1, 2, 3])
def test_rotation_by_right_angles_is_numpys(quarters):
    np.testing.assert_array_equal(
        shifts.apply(IMAGES, "rotate", 90 * quarters), np.rot90(IMAGES, quarters, (1, 2))
    )


def test_rotation_by_other_angles_is_scipys():
    expected = ndimage.rotate(IMAGES, 25, (1, 2), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(shifts.apply(IMAGES, "rotate", 25), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "severity", "matrix"),
    [("scale", 1.3, 1.3 * np.eye(2)), ("shear", 45, [[1, 0], [-1, 1]])],
)
def test_scale_and_shear_are_scipys(name, severity, matrix):
    np.testing.assert_allclose(
        shifts.apply(IMAGES, name, severity), [by_scipy(x, matrix) for x in IMAGES], atol=1e-5
    )


def test_translation_goes_along_an_axis_in_every_direction():
    images = np.zeros((40, 9, 9, 1), np.float32)
    images[:, 4, 4] = 1
    moved = np.asarray(shifts.apply(images, "translate", 3))
    assert {tuple(np.argwhere(image == 1)[0, :2]) for image in moved} == {
        (1, 4),
        (7, 4),
        (4, 1),
        (4, 7),
    }


def test_random_affine_maps_fill_affnists_ranges_keep_the_ink_and_are_scipys():
    images = np.zeros((400, 20, 20, 1), np.float32)
    images[:, 6:13, 8:12] = 1
    moved, maps = map(np.asarray, shifted(SHIFTS["affine"], images, 1.0, 0, np.arange(400)))
    maps = maps.reshape(-1, 2, 3)
    for image, result, matrix in zip(images[:5], moved, maps, strict=False):
        np.testing.assert_allclose(result, by_scipy(image, matrix[:, :2], matrix[:, 2]), atol=1e-5)
    (a, b), (c, d) = maps[:, :, :2].transpose(1, 2, 0)
    # A = diag(tall, wide) · [[1, lean], [0, 1]] · rotation, so the second row is free of the shear.
    wide, area = np.hypot(c, d), a * d - b * c
    for values, bound in (
        (np.degrees(np.arctan2(c, d)), 20),
        (wide - 1, 0.2),
        (area / wide - 1, 0.2),
        ((a * c + b * d) / area, 0.2),
    ):
        assert (
            -1.001 * bound < values.min() < -0.95 * bound
            and 0.95 * bound < values.max() < 1.001 * bound
        )
    ink = maps[:, :, :2] @ (np.argwhere(images[0, ..., 0]) - 9.5).T + maps[:, :, 2:]
    assert 9.3 < np.abs(ink).max() < 9.5001


def test_noise_blur_and_contrast():
    grey = np.full((50, 9, 9, 2), 0.5, np.float32)
    assert np.std(shifts.apply(grey, "noise", 0.1)) == pytest.approx(0.1, rel=0.03)
    blurred, weight = (
        ndimage.gaussian_filter(x, (0, 1.5, 1.5, 0), mode="constant", truncate=9)
        for x in (IMAGES, IMAGES * 0 + 1)
    )
    np.testing.assert_allclose(shifts.apply(IMAGES, "blur", 1.5), blurred / weight, atol=1e-5)
    mean = IMAGES.mean(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(
        shifts.apply(IMAGES, "contrast", 0.25), mean + (IMAGES - mean) / 4, atol=1e-6
    )


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_has_a_severity_that_changes_nothing_and_stays_in_range(name):
    assert NEUTRAL[name] in SHIFTS[name].severities
    np.testing.assert_array_equal(shifts.apply(IMAGES, name, NEUTRAL[name]), IMAGES)
    for severity in (SHIFTS[name].least, SHIFTS[name].most):
        result = shifts.apply(IMAGES, name, severity)
        assert 0 <= result.min() <= result.max() <= 1


def test_an_images_noise_depends_on_the_seed_and_its_number_alone():
    whole = shifts.apply(IMAGES, "noise", 0.1, seed=3)
    np.testing.assert_array_equal(
        shifted(SHIFTS["noise"], IMAGES[::-1], 0.1, 3, np.arange(6)[::-1])[0], whole[::-1]
    )
    assert not np.array_equal(shifts.apply(IMAGES, "noise", 0.1, seed=4), whole)


def test_any_model_and_a_shift_of_ones_own():
    state = {"level": 0.0}
    model = lambda x: jnp.stack([0.25 + 0 * x[:, 0, 0, 0], x.mean((1, 2, 3))], axis=1)  # noqa: E731
    fog = lambda image, severity, key: state["level"] + 0 * image  # noqa: E731
    for state["level"], accuracy in ((0.0, 0), (1.0, 1)):
        assert shifts.measure(model, IMAGES, np.ones(6, int), fog, 1)[0]["accuracy"] == accuracy
    (result,) = shifts.measure(lambda x: model(x) * jnp.nan, IMAGES, np.zeros(6, int), "rotate", 0)
    assert (result["accuracy"], result["nan_outputs"], result["pose_equivariance"]) == (0, 6, None)
    for images, labels, why in (
        (255 * IMAGES, [0] * 6, r"\[0, 1\]"),
        (IMAGES, [2] * 6, "from 0 to 1"),
        (IMAGES, [0], "each"),
    ):
        with pytest.raises(UserError, match=why):
            shifts.measure(model, images, labels, "rotate", 0)


def test_equivariance_is_the_share_that_follows():
    random, labels, fixed = np.random.RandomState(0), np.arange(400) % 2, np.zeros((400, 6))
    before, noise = random.randn(2, 400, 8) + 5 * labels[:, None]
    turned = np.einsum("nij,nj->ni", np.linalg.qr(random.randn(2, 8, 8))[0][labels], before)
    amounts = random.randn(400, 1)

    def score(after, maps=fixed):
        return equivariance.equivariance(before, after, labels, maps)

    assert (score(before), score(turned)) == pytest.approx((1, 1), abs=1e-4)
    assert score(turned + noise) == pytest.approx(0.5, abs=0.05)
    assert 0 <= score(noise) < 0.02
    assert score(before + amounts * turned, amounts) == pytest.approx(1, abs=1e-3)
    # What T alone explains does not count.
    assert score(noise + 9 * amounts + amounts**2, amounts) < 0.02
    assert score(1 + 0 * before) is score(before * np.nan) is None
    assert (equivariance.change(before, before), equivariance.change(before, -before)) == (0, 2)


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("--shifts=twist", "Choose from: rotate"),
        ("--shifts=rotate:a", "rotate:0,15,30"),
        ("--shifts=rotate:", "rotate:0,15,30"),
        ("--shifts=scale:0", "from 0.05"),
        ("--shifts=noise:8", "pixel units"),
    ],
)
def test_a_bad_shift_is_refused_before_the_run_is_opened(flag, why):
    assert why in refusal("shift", "no_such_run", flag)


def test_an_affine_result_in_the_old_order_is_neither_reused_nor_mixed_with_a_new_one(run):
    (new,) = Shifts("affine:1", limit=8).run(loading.open_run(run))["results"]
    assert "shift_affine1_test8" not in Run(run).results("shift")
    stored = {key: value for key, value in new.items() if key != "groups"}
    Run(run).write_result("shift_affine1_test8", stored)
    old = Run(run).result("shift_affine1_test8")
    assert [row["shift"] for r in (new, old) for row in Shifts.summary.rows(r)] == [
        "affine",
        "affine, old order",
    ]


def test_the_ways_to_name_shifts():
    assert Shifts({"rotate": [0, 15]}) == Shifts("rotate:0,15") == Shifts(["rotate:0,15"])
    assert Shifts("noise,blur").result_names() == Shifts(["noise", "blur", "blur:1"]).result_names()
    plain = Shifts("noise:8/255")
    others = [
        dataclasses.replace(plain, **{name: 9}) for name in ("limit", "sample", "seed", "split")
    ]
    assert len({shift.result_names()[0] for shift in (plain, *others)}) == 5


def test_the_command_scores_the_shifted_images_and_goes_on_from_what_is_stored(run, monkeypatch):
    words = ("shift", run, "--shifts=rotate:0,90", "--shifts=noise:0.3", "--limit=200")
    results = cli_json(*words)["results"]
    model, (images, labels) = sr_jax.load(run), loading.open_run(run).split("test").take(slice(200))
    expected = [
        np.mean(np.argmax(model(x), 1).tolist() == labels)
        for x in (
            images / 255,
            np.rot90(images, 1, (1, 2)) / 255,
            shifts.apply(images, "noise", 0.3),
        )
    ]
    assert [(r["shift"], r["severity"], r["examples"]) for r in results] == [
        ("rotate", 0, 200),
        ("rotate", 90, 200),
        ("noise", 0.3, 200),
    ]
    assert [r["accuracy"] for r in results] == pytest.approx(expected)
    same, turned, noisy = results
    assert (
        same["pose_equivariance"],
        same["feature_equivariance"],
        same["pose_change"],
    ) == pytest.approx((1, 1, 0))
    assert (
        0 <= turned["pose_equivariance"] < 0.9
        and turned["pose_change"] > 0.1
        and noisy["pose_equivariance"] is None
    )

    Run(run).result_file("shift_noise0.3_test200").write_text("{")
    measured, of_share = [], intervals.of_share
    monkeypatch.setattr(
        intervals, "of_share", lambda *values: measured.append(values) or of_share(*values)
    )
    assert cli_json(*words)["results"] == results
    assert len(measured) == 1
    assert f"{turned['accuracy']:.1%}" in cli(*words).out


def test_no_folder_is_named_if_the_results_could_not_be_stored(run, monkeypatch):
    def refuse(*_):
        raise UserError("Read-only file system")

    opened = loading.open_run(run)
    assert Shifts(["rotate:10"], limit=8).run(opened)["folder"] == str(run / "results")
    monkeypatch.setattr(Run, "write_result", refuse)
    assert Shifts(["rotate:20"], limit=8).run(opened)["folder"] is None
