"""A sweep's runs are its own, and one damaged file costs that file."""

import json
import random
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from sr_jax import config, data, loading
from sr_jax.building import run_data
from sr_jax.building.defaults import resolve
from sr_jax.data.trained_images import TrainedImages
from sr_jax.report import plots
from sr_jax.runs import Run, SweepFolder, upgrade
from sr_jax.sweep import picking
from sr_jax.sweep.one_run import RunResult
from sr_jax.sweep.placing import placed
from sr_jax.sweep.run_groups import run_name
from sr_jax.sweep.sweep_file import SweepFlags, load_sweep
from tests.report.folders import table, variants
from tests.support import cli, cli_json, kill_when, refusal, start, untimed_metrics
from tests.sweep.test_sweep import write_sweep

EVALUATED = (
    "seeds=2, evaluations=[Attacks('fgsm', 0.3, 'corrected', False, "
    "64), Audit(16 / 255, 64, 'fgsm')]"
)
DAMAGE = {
    "cut": lambda content: content[:-10],
    "emptied": lambda content: b"",
    "noise": lambda content: random.Random(0).randbytes(len(content)),
    "other JSON": lambda content: b"[]",
}


def figures(folder):
    return {
        name: (untimed_metrics(run.path), run.results(""))
        for name, run in SweepFolder(folder).named_runs().items()
    }


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """Drawing takes most of a report's time."""
    for name in (
        "learning_curves",
        "success_rates",
        "adversarial_images",
        "curves",
        "confusions",
        "roc_curves",
    ):
        monkeypatch.setattr(plots, name, lambda *_: [])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    cli_json(*write_sweep(root, EVALUATED))
    return root / "out"


def damaged_copy(whole, tmp_path, pattern, damage):
    """(the copy of the sweep, the run with the damaged file, the other run, the path that messages
    must name).
    """
    out = shutil.copytree(whole, tmp_path / "out")
    hurt, spared = sorted(out.glob("digits*"))
    files = [file for file in hurt.glob(pattern) if file.is_file()]
    assert files
    for file in files:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    return out, hurt, spared, str(hurt / pattern.partition("*")[0])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("status.json", "cut"),
        ("results/attack*.npz", "noise"),
        pytest.param("results/audit*.json", "other JSON", marks=pytest.mark.slow),
        pytest.param("results/eval*.json", "emptied", marks=pytest.mark.slow),
        pytest.param("environment.json", "noise", marks=pytest.mark.slow),
        pytest.param("metrics.jsonl", "cut", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_file_is_named_and_the_sweep_makes_it_again(whole, tmp_path, pattern, damage):
    words = write_sweep(tmp_path, EVALUATED)
    out, hurt, spared, named = damaged_copy(whole, tmp_path, pattern, damage)
    assert len(cli_json(*words, "--dry-run")["runs"]) == 2
    for command in (["export", out, tmp_path / "copy"], ["report", out]):
        finished = cli(*command)
        assert (finished.code, named in finished.err) == (0, True), finished.err
    assert loading.load(tmp_path / "copy" / spared.name).fingerprint() == Run(spared).weights()
    assert [run["state"] for run in cli_json(*words)["runs"]] == ["finished"] * 2
    assert figures(out) == figures(whole)
    assert all(Run(hurt).arrays(name) for name in Run(hurt).results("a"))


@pytest.mark.parametrize(("file", "damage"), [("config.json", "cut"), ("data.json", "other JSON")])
def test_a_run_whose_description_is_damaged_fails_and_the_other_is_kept(
    whole, tmp_path, file, damage
):
    words = write_sweep(tmp_path, EVALUATED)
    out, hurt, spared, named = damaged_copy(whole, tmp_path, file, damage)
    assert len(cli_json(*words, "--dry-run")["runs"]) == 2
    swept = cli(*words, "--json")
    assert ([run["state"] for run in json.loads(swept.out)["runs"]], named in swept.err) == (
        ["failed", "finished"],
        True,
    )
    assert Run(hurt).status()["state"] == "finished"
    assert named in refusal("eval", hurt)
    assert named in cli("export", out, tmp_path / "copy").err
    assert figures(tmp_path / "copy") == {spared.name: figures(whole)[spared.name]}


def test_damaged_weights_cost_no_stored_result(whole, tmp_path):
    out, hurt, _, named = damaged_copy(whole, tmp_path, "checkpoints/*/**/d/*", "noise")
    assert [run["state"] for run in cli_json(*write_sweep(tmp_path, EVALUATED))["runs"]] == [
        "finished"
    ] * 2
    assert figures(out) == figures(whole)
    assert not cli_json("report", out)["damaged"]
    assert cli_json("export", out, tmp_path / "copy")["without_weights"] == [hurt.name]
    assert named in refusal("eval", hurt)


@pytest.mark.slow
def test_runs_that_share_a_device_give_what_they_would_alone(whole, tmp_path):
    cli_json(*write_sweep(tmp_path, EVALUATED), "--runs-per-device=2")
    assert figures(tmp_path / "out") == figures(whole)


@pytest.mark.slow
def test_a_sweep_gives_the_same_results_on_two_devices_after_it_was_killed(whole, tmp_path):
    words = write_sweep(tmp_path, "seeds=2")
    kill_when(start(*words, devices=2), lambda: any((tmp_path / "out").glob("*/checkpoints/1")))
    for shard in range(2):
        cli_json(*words, f"--shard={shard}/2")
    for name, run in SweepFolder(whole).named_runs().items():
        assert (
            Run(tmp_path / "out" / name).status()["result"]["splits"]
            == run.status()["result"]["splits"]
        )


@pytest.mark.slow
def test_a_sweep_can_give_a_transfer_source_and_the_report_names_it(whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    source = str(shutil.copytree(min(whole.glob("digits*")), tmp_path / "source"))
    cli_json(
        *write_sweep(
            tmp_path,
            f"seeds=2, evaluations=[Audit(16 / 255, 64, 'fgsm', transfer_from={source!r})]",
        )
    )
    cli_json("report", max(out.glob("digits*")), f"--out={tmp_path / 'report'}")
    named = f"transfer from source (weights {Run(source).weights()[:6]})"
    assert [row["measured_on"] for row in table(tmp_path, "audits")] == ["", named]


def test_a_result_of_other_arithmetic_does_not_stand_for_the_runs_own(whole, tmp_path):
    run = SweepFolder(shutil.copytree(whole, tmp_path / "out")).runs()[0]
    ((name, result),) = run.results("attack").items()
    run.write_result(name, {**result, "dtype": "bfloat16", "succeeded": -1})
    cli_json(*write_sweep(tmp_path, EVALUATED))
    assert run.result(name) == result
    assert sorted(r["succeeded"] for r in run.results("attack").values()) == [
        -1,
        result["succeeded"],
    ]


def test_a_flag_without_effect_is_refused(tmp_path, whole):
    words = [*write_sweep(tmp_path, "seeds=2"), "--dry-run"]
    for flag in ("--limit=8", "--config.data.path=elsewhere", "--config.data.labels=a.csv"):
        assert "would have no effect" in refusal(*words, flag)
    assert "one run at a time" in refusal(
        *words[:-1], "--config.log.profile", "--runs-per-device=2"
    )
    assert "one run's folder" in refusal(*words, f"--workdir={next(whole.glob('digits*'))}")
    write_sweep(tmp_path, "[{}, {'data.name': 'svhn'}]")
    groups = load_sweep(str(words[1]), SweepFlags({"data.path": "elsewhere"}))
    assert [group.config.data.path for group in groups] == [None, "elsewhere"]


def test_the_users_files_in_a_sweeps_folder_hide_no_run(whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    (out / "config.json").write_text('{"mine": true}')
    assert figures(out) == figures(whole)


def test_a_search_under_adversarial_training_goes_by_robust_accuracy(tmp_path):
    file = write_sweep(tmp_path, "[{'adversary.eps': 0.1}], learning_rates=(0.1, 0.2, 0.3)")[1]
    (group,) = load_sweep(str(file), SweepFlags())
    keys = ("validation_accuracy", "validation_robust_accuracy", "validation_robust_loss")
    rows = [(0.1, 0.9, 0.2, 1.0), (0.2, 0.7, 0.5, 2.0), (0.3, 0.6, 0.5, 1.5)]
    tried = [
        RunResult("", rate, "finished", dict(zip(keys, row, strict=True))) for rate, *row in rows
    ]
    assert picking.pick(SweepFolder(tmp_path), group, tried).values == {"train.learning_rate": 0.3}


def write_images(file, seed):
    rng = np.random.default_rng(seed)
    file.parent.mkdir()
    labels = np.arange(40) % 2
    np.savez(
        file,
        x_train=rng.integers(0, 256, (40, 8, 8), np.uint8),
        y_train=labels,
        x_test=rng.integers(0, 256, (40, 8, 8), np.uint8),
        y_test=labels,
    )
    return str(file)


def names(tmp_path, overrides):
    groups = load_sweep(str(write_sweep(tmp_path, repr(overrides))[1]), SweepFlags())
    groups = placed(groups, SweepFolder(tmp_path / "out"))
    return {group.name(group.config): group.config for group in groups}


def test_data_sets_with_one_file_name_do_not_share_a_run(tmp_path):
    easy, hard, moved = (
        {"data.name": "custom", "data.path": write_images(tmp_path / folder / "data.npz", seed)}
        for folder, seed in (("easy", 0), ("hard", 1), ("moved", 0))
    )
    ((plain, first),) = names(tmp_path, [easy]).items()
    assert plain == run_name(first)
    together = list(names(tmp_path, [easy, hard]))
    assert len({plain, *together}) == 3
    Run(tmp_path / "out" / plain).create(first, data.load(first).info, {})
    assert [list(names(tmp_path, some)) for some in ([moved], [hard], [easy, hard])] == [
        [plain],
        together[1:],
        [plain, together[1]],
    ]


def test_a_sweep_of_the_first_rule_for_splits_keeps_its_names_and_can_move(tmp_path):
    easy, hard, moved = (
        {"data.name": "custom", "data.path": write_images(tmp_path / folder / "data.npz", seed)}
        for folder, seed in (("easy", 0), ("hard", 1), ("moved", 0))
    )
    ((plain, first),) = names(tmp_path, [easy]).items()
    conventions = upgrade.EARLIER_CONVENTIONS[-1]
    basis = run_data.SplitBasis(True, conventions.data_rules, TrainedImages())
    info = basis.split(basis.open_source(first), first).info
    Run(tmp_path / "out" / plain).create(first, info, {}, conventions=conventions)
    (tmp_path / "out" / f"{plain}_16c4bc").mkdir()  # That release gave the second file this tag.
    assert list(names(tmp_path, [moved, hard])) == [plain, f"{plain}_16c4bc"]


def test_the_fields_of_a_label_table_reach_only_the_users_data_and_name_other_runs(tmp_path):
    fields = {"data.groups": "patient", "data.file_column": "scan", "data.label_column": "finding"}
    words = [*write_sweep(tmp_path, "seeds=1"), "--dry-run"]
    for field, value in fields.items():
        assert "would have no effect on this sweep" in refusal(*words, f"--config.{field}={value}")
    write_sweep(tmp_path, "[{}, {'data.name': 'custom', 'data.path': 'scans'}]")
    changes = [{}, *({field: value} for field, value in fields.items())]
    sweeps = [
        [run_name(group.config) for group in load_sweep(str(words[1]), SweepFlags(c))]
        for c in changes
    ]
    assert [len(set(found)) for found in zip(*sweeps, strict=True)] == [1, 4]


def test_label_tables_of_one_name_with_other_groups_do_not_share_a_run(tmp_path):
    (tmp_path / "scans").mkdir()
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
    ):
        Image.fromarray(pixels).save(tmp_path / f"scans/{number}.png")
    overrides = []
    for folder, patient in (("a", lambda number: number // 2), ("b", lambda number: number % 20)):
        (tmp_path / folder).mkdir()
        rows = "".join(
            f"{number}.png,{'xy'[number % 2]},p{patient(number)}\n" for number in range(40)
        )
        (tmp_path / folder / "labels.csv").write_text(f"file,label,patient\n{rows}")
        paths = {
            "data.path": str(tmp_path / "scans"),
            "data.labels": str(tmp_path / folder / "labels.csv"),
        }
        overrides.append({"data.name": "custom", "data.groups": "patient", **paths})
    assert len(names(tmp_path, overrides)) == 2
    ((plain, first),) = names(tmp_path, overrides[:1]).items()
    Run(tmp_path / "out" / plain).create(first, data.load(first).info, {})
    assert plain not in names(tmp_path, overrides[1:])


def test_other_labels_or_initial_weights_get_another_run(whole, tmp_path):
    custom = {"data.name": "custom", "data.path": "photos"}
    labelled = [
        resolve(config.default(**custom, **{"data.labels": file}))
        for file in (None, "a.csv", "b.csv")
    ]
    assert len(set(map(run_name, labelled))) == 3
    sources = [
        shutil.copytree(run, tmp_path / run.name / "best") for run in sorted(whole.glob("digits*"))
    ]
    assert len(names(tmp_path, [{"train.init_from": str(source)} for source in sources])) == 2
    ((plain, first),) = names(tmp_path, [{"train.init_from": str(sources[0])}]).items()
    source = Run(sources[0])
    started = {**source.environment(), "initial_weights": source.weights()}
    Run(tmp_path / "out" / plain).create(first, source.data_info(), started)
    assert plain in names(tmp_path, [{"train.init_from": str(sources[0])}])
    shutil.rmtree(sources[0])
    shutil.copytree(sources[1], sources[0])
    assert plain not in names(tmp_path, [{"train.init_from": str(sources[0])}])


@pytest.mark.slow
def test_a_run_whose_loss_was_edited_is_no_seed_of_the_new_code(tmp_path, monkeypatch):
    loss = "import optax\ndef f(scores, labels):\n"
    loss += "    return optax.softmax_cross_entropy_with_integer_labels(scores, labels)"
    (tmp_path / "own_loss.py").write_text(loss)
    monkeypatch.syspath_prepend(tmp_path)
    words = write_sweep(tmp_path, "[{'train.loss': 'own_loss:f'}]")
    assert "warning" not in cli_json(*words)["runs"][0]
    (tmp_path / "own_loss.py").write_text(loss + " * 2")
    del sys.modules["own_loss"]
    assert "before the code of train.loss=own_loss:f changed" in cli(*words, "--dry-run").out
    swept = cli(*words, "--seeds=2", "--json")
    old, new = json.loads(swept.out)["runs"]
    assert (swept.code, old["state"], new["state"]) == (1, "failed", "finished")
    assert "train.loss=own_loss:f" in old["message"]
    assert [len(variant.entries) for variant in variants(tmp_path / "out")] == [1, 1]
    sys.modules.pop("own_loss", None)
