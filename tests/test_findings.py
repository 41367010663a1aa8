import lzma
import os

import numpy as np
import pytest

from sr_jax.runs import pretrained
from tests.support import ROOT, cli_json


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/findings")


@pytest.fixture
def unpacked(tmp_path, scripts):
    import archive

    archive.unpack(tmp_path / "results")
    return tmp_path / "results"


def test_the_findings_are_the_stored_results(unpacked):
    import page

    pages, plots = page.render(unpacked)
    for file, text in pages.items():
        assert file.read_text(encoding="utf-8") == text, (
            f"{file.name} is out of date: run `make findings`"
        )
    assert [plot[:4] for plot in plots.values()] == [b"\x89PNG"] * 2


def test_the_pretrained_models_figures_are_of_their_weights_and_on_their_cards(unpacked):
    from pretrained_figures import PretrainedModels

    for name, score in PretrainedModels(unpacked / "pretrained").scores.items():
        assert score["weights"] == pretrained.original(name).weights()
        card = (ROOT / f"sr_jax/runs/pretrained/{name}/README.md").read_text(encoding="utf-8")
        assert f"{score['accuracy']:.2%}" in card, name


def test_the_robust_models_cards_have_their_stored_figures(unpacked):
    from pretrained_figures import ROBUST, PretrainedModels

    for name in ROBUST:
        card = (ROOT / f"sr_jax/runs/pretrained/{name}/README.md").read_text(encoding="utf-8")
        for accuracy, images in PretrainedModels(unpacked / "pretrained").attacked(name).values():
            assert f"first {images:,} | {accuracy:.1%}" in card


def test_the_headlines_models_are_the_pretrained_ones_and_score_the_same(unpacked):
    from headline_figures import Headline
    from pretrained_figures import PretrainedModels

    scores = PretrainedModels(unpacked / "pretrained").scores
    models = Headline(unpacked / "headline").models
    assert len(models) == 4
    for (recipe, head), model in models.items():
        name = f"cifar10_{head.lower().replace('-', '')}_{recipe}"
        assert model.run.weights() == pretrained.original(name).weights()
        assert model.error().startswith(f"{100 * (1 - scores[name]['accuracy']):.2f} ")
        assert len(model.run.metrics()) == {"paper": 350, "modern": 35}[recipe]


def test_the_readme_repeats_the_findings_figures(unpacked):
    from headline_figures import Headline
    from smallnorb_figures import SmallNorb

    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    worst_miss = Headline(unpacked / "headline").worst_miss("released")
    assert f"BIM to within {worst_miss:.1f} points" in readme
    close = SmallNorb(unpacked / "viewpoints_smallnorb").quotable()["norb_close"]
    assert f"{close} of its 20 figures" in readme


@pytest.mark.parametrize("sweep", ["headline", "viewpoints_smallnorb", "zoo", "routings"])
@pytest.mark.slow
def test_the_stored_runs_are_the_sweeps(unpacked, sweep):
    planned = {run["name"] for run in cli_json("sweep", sweep, "--dry-run")["runs"]}
    assert planned == {file.parent.name for file in unpacked.glob(f"{sweep}/*/config.json")}


def test_every_smallnorb_cell_has_five_seeds_of_100_epochs(unpacked):
    from smallnorb_figures import SmallNorb

    study = SmallNorb(unpacked / "viewpoints_smallnorb")
    assert (len(study.cells), len(study.checks)) == (12, 2)
    for cell, runs in study.runs.items():
        assert [run.config().seed for run in runs] == [0, 1, 2, 3, 4], cell
        assert [len(run.metrics()) for run in runs] == [100] * 5, cell


@pytest.mark.slow
def test_the_first_smallnorb_run_is_the_pretrained_model(unpacked):
    from smallnorb_figures import SmallNorb

    study = SmallNorb(unpacked / "viewpoints_smallnorb")
    shipped = pretrained.original("smallnorb_sr1")
    assert study.runs["azimuth", "SR-1"][0].weights() == shipped.weights()
    for views, result in shipped.status()["result"]["splits"].items():
        error = study.cells["azimuth", "SR-1"].final(views == "test_novel")[0].mean()
        assert error == pytest.approx(100 * (1 - result["accuracy"]))
        assert f"| {error:.2f}% |" in (shipped.path / "README.md").read_text()


def test_a_difference_between_heads_pairs_the_objects_and_keeps_the_seeds_apart(scripts):
    from smallnorb_figures import difference

    by_object = np.arange(25.0)[None] % 5
    assert difference(by_object + 1, by_object) == pytest.approx((1, 1, 1))
    # ± t(20) · sqrt(2.5 / 25)
    assert difference(by_object, 0 * by_object) == pytest.approx((2, 1.340, 2.660), abs=1e-3)
    # ± t(4) · sqrt(2.5 / 5)
    by_seed = np.arange(5.0)[:, None]
    assert difference(by_object + by_seed, by_object) == pytest.approx((2, 0.037, 3.963), abs=1e-3)


@pytest.mark.parametrize(
    ("objects", "seeds", "noise"), [(5, 0, 0.1), (0, 1, 0.1), (0, 1, 5), (4, 1, 5)]
)
def test_the_interval_of_a_difference_between_heads_covers_the_truth(
    scripts, objects, seeds, noise
):
    from smallnorb_figures import difference

    normal = np.random.default_rng(0).normal

    def errors():
        return normal(0, objects, 25) + normal(0, seeds, (5, 1)) + normal(0, noise, (5, 25))

    _, low, high = np.transpose([difference(errors(), errors()) for _ in range(2000)])
    assert 0.935 < np.mean((low < 0) & (high > 0)) < 0.98


def test_the_angle_to_a_familiar_view_goes_round_the_circle_only_in_azimuth(scripts):
    from smallnorb_figures import degrees_from_familiar

    azimuths = np.array([34, 6, 16, 18, 28])
    assert degrees_from_familiar("azimuth", azimuths).tolist() == [0, 20, 120, 120, 20]
    assert degrees_from_familiar("elevation", np.array([2, 3, 8])).tolist() == [0, 5, 30]


def test_the_same_files_give_the_same_archive(unpacked, tmp_path):
    import archive

    for file in unpacked.rglob("*.json"):
        os.utime(file, (1e9, 1e9))
        file.chmod(0o600)
    (unpacked / "report").mkdir()
    (unpacked / "report/index.html").write_text("")
    (unpacked / ".lock").write_text("")
    archive.pack(unpacked, tmp_path / "again.tar.xz")
    assert lzma.decompress((tmp_path / "again.tar.xz").read_bytes()) == lzma.decompress(
        archive.ARCHIVE.read_bytes()
    )


def test_unpacking_overwrites_nothing(unpacked):
    import archive

    with pytest.raises(SystemExit, match="not empty"):
        archive.unpack(unpacked)
