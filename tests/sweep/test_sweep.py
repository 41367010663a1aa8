import json

import pytest

from sr_jax.config.model_names import model_name
from sr_jax.planning import cost
from sr_jax.report import paper
from sr_jax.report.collect import collect
from sr_jax.runs import Run, SweepFolder
from sr_jax.sweep.run_groups import run_name
from sr_jax.sweep.sweep_file import SweepFlags, load_sweep
from sr_jax.training import loop, start
from tests import formats
from tests.support import ROOT, cli, cli_json, flags, refusal

PAPER_SWEEPS = ["errors", "attacks", "viewpoints"]


def write_sweep(folder, arguments):
    file = folder / "mine.py"
    file.write_text(
        "from sr_jax.sweep import *\ndef get_sweep():\n    return [Runs(['digits_sr'], "
        f"{arguments})]\n"
    )
    return ["sweep", file, f"--workdir={folder / 'out'}", *flags()]


def test_a_search_picks_on_validation_and_is_not_repeated(tmp_path, monkeypatch):
    words = write_sweep(tmp_path, "seeds=2, learning_rates=(1e30, 0.1, 1e-4)")
    assert [run["state"] for run in cli_json(*words, "--dry-run")["runs"]] == ["to do"] * 4
    assert not (tmp_path / "out").exists()
    result = cli_json(*words)
    assert [(run["learning_rate"], run["state"]) for run in result["runs"]] == [
        (1e30, "diverged"),
        (1e-4, "finished"),
        (0.1, "finished"),
        (0.1, "finished"),
    ]
    assert result["runs"][1]["validation_accuracy"] < result["runs"][2]["validation_accuracy"]
    alone = cli_json("--config=digits_sr", f"--workdir={tmp_path / 'alone'}", *flags({"seed": 1}))
    assert (
        Run(tmp_path / "out" / result["runs"][3]["name"]).status()["result"]["splits"]
        == alone["splits"]
    )
    monkeypatch.setattr(start, "Trainer", lambda *_, **__: pytest.fail("it trained again"))
    assert cli_json(*words) == result


@pytest.mark.slow
def test_a_shorter_search_and_a_sweep_that_goes_on_from_its_export(tmp_path, monkeypatch):
    words = write_sweep(tmp_path, "learning_rates=(1e-4, 0.1), search_with={'data.limit': 720}")
    planned = cli_json(*words, "--dry-run")["runs"]
    assert [run["train_steps"] for run in planned] == [20, 20, 40]
    result = cli_json(*words)
    runs = [Run(tmp_path / "out" / run["name"]).config() for run in result["runs"]]
    assert [(c.train.learning_rate, c.data.limit, c.seed) for c in runs] == [
        (1e-4, 720, 0),
        (0.1, 720, 0),
        (0.1, None, 0),
    ]

    cli_json("export", tmp_path / "out", tmp_path / "copy", "--no-weights")
    assert [variant.config for variant in collect(SweepFolder(tmp_path / "copy"))[1]] == runs[2:]
    monkeypatch.setattr(start, "Trainer", lambda *_, **__: pytest.fail("it trained again"))
    assert cli_json(*words, f"--workdir={tmp_path / 'copy'}")["runs"] == result["runs"]


def test_the_trials_of_an_unfinished_search_are_not_reported_as_models(tmp_path, monkeypatch):
    words = write_sweep(tmp_path, "learning_rates=(0.1, 1e-4), search_with={'data.limit': 720}")
    train = loop.train

    def fail_at_the_second_rate(config, *arguments):
        if config.train.learning_rate < 0.1:
            raise MemoryError
        return train(config, *arguments)

    monkeypatch.setattr(loop, "train", fail_at_the_second_rate)
    assert cli(*words).code == 1
    entries, variants = collect(SweepFolder(tmp_path / "out"))
    assert [entry.not_counted for entry in entries if entry.is_done] == [
        "a trial; its search has not ended yet"
    ]
    assert not variants
    assert cli_json("report", tmp_path / "out")["runs"] == 2
    assert cli_json(*words, "--dry-run")["runs"][-1]["name"].endswith("lr?_seed0")


def test_a_failed_run_is_recorded_and_the_rest_go_on(tmp_path):
    words = write_sweep(
        tmp_path, f"[{{'data.name': 'svhn', 'data.path': '{tmp_path}/absent'}}, {{}}]"
    )
    finished = cli(*words, "--json")
    failed, other = json.loads(finished.out)["runs"]
    assert (finished.code, failed["state"], other["state"]) == (1, "failed", "finished")
    assert "does not exist" in Run(tmp_path / "out" / failed["name"]).status()["message"]
    assert cli_json("report", tmp_path / "out")["runs"] == 2


def test_the_log_has_a_line_for_each_attack_that_ran(tmp_path):
    evaluations = (
        "[Attacks('fgsm', (0.1, 0.3), 'corrected', False, 64), Audit(16 / 255, 64, 'fgsm')]"
    )
    words = [*write_sweep(tmp_path, f"evaluations={evaluations}"), "--config.log.progress=false"]
    log = cli(*words).err
    (run,) = SweepFolder(tmp_path / "out").named_runs().values()
    expected = [
        f"Untargeted FGSM, ε = {r['eps']}, corrected protocol: succeeded on {r['succeeded']} of "
        f"{r['attacked']} images"
        for r in run.results("attack").values()
    ]
    ledger = run.arrays(next(iter(run.results("audit"))))
    expected.append(
        f"fgsm at 16/255: succeeded on {ledger['fgsm_broke'].sum()} of {ledger['correct'].sum()} "
        "images"
    )
    assert log.splitlines()[-3:] == [f"[{run.path.name}] {line}" for line in expected]
    assert "images" not in cli(*words).err


def test_sweep_mistakes():
    assert "matches no run" in refusal("sweep", "smoke", "--only=resnet", "--dry-run")
    assert "I/N" in refusal("sweep", "smoke", "--shard=2/2")
    assert "built-in experiments" in refusal("sweep", "nothing.py")


@pytest.mark.slow
def test_shards_divide_a_sweep_and_sweeps_share_runs(tmp_path, monkeypatch):
    def names(sweep):
        return [run_name(g.member(0, g.candidates[0])) for g in load_sweep(sweep, SweepFlags())]

    def listed(*more):
        return [
            run["name"]
            for run in cli_json("sweep", "smoke", "--dry-run", f"--workdir={tmp_path}", *more)[
                "runs"
            ]
        ]

    monkeypatch.setattr(cost, "size", lambda *_: (1, 1))
    assert sorted(name for i in range(3) for name in listed(f"--shard={i}/3")) == sorted(listed())
    assert set(names("errors")) < set(names("attacks"))


@pytest.mark.slow
def test_the_shipped_sweeps_cover_the_paper():
    errors, attacks = set(), set()
    for sweep in PAPER_SWEEPS:
        groups = load_sweep(sweep, SweepFlags())
        assert any(group.config.model.head == "uniform" for group in groups)
        for group in groups:
            data, model = group.config.data, group.config.model
            rates = [trial.train.learning_rate for trial in group.trials()]
            assert (len(group.seeds), rates) == (5, [0.1, 0.01, 0.001])
            # Its search needs that.
            held_out = ["data.validation_fraction=0.1"] if sweep == "viewpoints" else []
            assert paper.departures(group.config) == held_out
            name = model_name(model)
            splits = (
                ["test"]
                if data.viewpoints == "all"
                else [f"{data.viewpoints}_{v}" for v in ("familiar", "novel")]
            )
            errors |= {(data.name, split, name) for split in splits}
            attacks |= {
                (data.name, name, model.capsules, spec.attack, spec.targeted, eps, spec.protocol)
                for evaluation in group.evaluations
                for spec in evaluation.specs()
                for eps in evaluation.eps
            }
    assert {(row["data"], row["split"], row["model"]) for row in paper.rows("errors")} <= errors
    assert {
        (
            r["data"],
            r["model"],
            int(r["capsules"] or 32),
            r["attack"],
            r["targeted"] == "true",
            float(r["eps"]),
            protocol,
        )
        for r in paper.rows("attacks")
        for protocol in ("released", "corrected")
    } <= attacks


def test_the_papers_figures_are_the_reference_ones(shared):
    ours = sorted(file.read_text() for file in (ROOT / "sr_jax/report/paper_figures").glob("*.csv"))
    assert ours == sorted(file.read_text() for file in (shared / "paper").glob("*.csv"))


@pytest.mark.parametrize(
    ("sweep", "runs"),
    [
        ("errors", 154),
        ("attacks", 266),
        ("smoke", 14),
        ("robustness_full", 49),
        ("headline", 4),
        ("shifts", 35),
        ("fine_tuning", 6),
    ],
)
@pytest.mark.slow
def test_the_built_in_sweeps_have_the_runs_that_the_manual_says(sweep, runs, tmp_path, monkeypatch):
    # It traces each network.
    monkeypatch.setattr(cost, "size", lambda *_: (1, 1))
    assert len(cli_json("sweep", sweep, "--dry-run", f"--workdir={tmp_path}")["runs"]) == runs


def test_a_dry_run_counts_the_training_but_not_that_of_pretrained_models(tmp_path):
    runs = cli_json("sweep", "robustness", "--dry-run", "--only=avgpool", f"--workdir={tmp_path}")[
        "runs"
    ]
    assert [run["name"] for run in runs if not run["train_flops"] > 0] == [
        "shipped_cifar10_avgpool"
    ]
    assert len(runs) == 5


def test_the_viewpoints_sweep_of_an_earlier_release_keeps_its_names():
    selection = SweepFlags(only="azimuth_SR-1")
    (group,) = load_sweep("viewpoints", selection)
    assert (
        group.name(group.member(1, group.candidates[0]))
        == "smallnorb-azimuth_SR-1_caps32_lr0.1_seed1_13442da8"
    )
    assert group.search_name == "smallnorb-azimuth_SR-1_caps32_e3927ffc_lr0.1-0.01-0.001"
    assert not group.is_search_apart


@pytest.mark.slow
def test_the_viewpoints_sweep_runs_when_shrunk(tmp_path):
    formats.write_smallnorb(tmp_path / "data/smallnorb")
    small = {
        "train.epochs": 1,
        "data.path": tmp_path / "data",
        "train.batch_size": 8,
        "train.learning_rate": 0.1,
    }
    small["data.validation_fraction"] = 0
    cli_json(
        "sweep",
        "viewpoints",
        "--only=azimuth_AvgPool",
        "--seeds=1",
        f"--workdir={tmp_path / 'out'}",
        *flags(small),
    )
    assert cli_json("report", tmp_path / "out")["runs"] == 1
    page = (tmp_path / "out/report/index.html").read_text()
    assert all(
        part in page for part in ("familiar and novel viewpoints", "train.epochs=1", "last epoch")
    )
