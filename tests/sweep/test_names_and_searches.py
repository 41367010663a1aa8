"""Models with names, and searches over any field. Training is replaced by made-up figures."""

import dataclasses
import json
import sys

import pytest

from sr_jax.config import flatten
from sr_jax.report import plots, tables
from sr_jax.runs import Run, SweepFolder
from sr_jax.runtime import console
from sr_jax.sweep.sweep_file import SweepFlags, load_sweep
from sr_jax.training import loop
from tests.report.folders import finished, table, variants, with_learning_curve
from tests.support import ROOT, cli, cli_json, refusal
from tests.sweep.test_sweep import write_sweep

MODELS = {"Ours": {"model.head": "self"}, "CNN": {"model.head": "avgpool"}}


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """The configs that were trained.

    Validation is best at a weight decay of 0.01 and a momentum of 0.8, where the test is worst.
    """
    configs = []

    def train(config, path, _):
        run = Run(path)
        if not run.exists():
            configs.append(config)
            console.say("training")
            validation = 0.9 - abs(config.train.weight_decay - 0.01)
            validation -= abs(config.train.momentum - 0.8)
            finished(path, 1 - validation, config.to_dict(), weights=path.name)
            with_learning_curve(run)
            result = run.status()["result"] | {"validation_accuracy": validation}
            run.set_status("finished", result=result)
        return run.status()["result"]

    monkeypatch.setattr(loop, "train", train)
    return configs


def test_names_are_in_the_log_the_status_the_tables_and_the_legends(tmp_path, monkeypatch):
    swept, out = cli(*write_sweep(tmp_path, repr(MODELS))), tmp_path / "out"
    status = cli("status", out).out
    for start in ("Ours: digits_SR-1", "CNN: digits_AvgPool"):
        assert f"[{start}" in swept.err
        assert start in swept.out
        assert start in status
    cli_json("report", out)
    for name in ("summary", "errors", "models"):
        assert [row["model"] for row in table(out, name)] == ["CNN", "Ours"]
    assert [(row["model"], row["against"]) for row in table(out, "pairs")] == [("Ours", "CNN")]
    monkeypatch.setattr(plots, "rendered", lambda name, caption, figure: figure)
    (figure,) = plots.learning_curves(variants(out))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["CNN", "Ours"]


def test_naming_or_renaming_a_model_trains_nothing(tmp_path, trained):
    def run_names(models):
        return [run["name"] for run in cli_json(*write_sweep(tmp_path, repr(models)))["runs"]]

    renamed = {"Capsules": MODELS["Ours"], "Baseline": MODELS["CNN"]}
    assert run_names(list(MODELS.values())) == run_names(MODELS) == run_names(renamed)
    assert len(trained) == 2
    assert [variant.label for variant in variants(tmp_path / "out")] == ["Baseline", "Capsules"]


def test_two_widths_under_one_name_are_told_apart(tmp_path):
    for capsules in (4, 8):
        run = finished(tmp_path / str(capsules), changes={"model.capsules": capsules})
        run.write_model_name("Ours")
    labels = [variant.label for variant in variants(tmp_path)]
    assert labels == ["Ours capsules=4", "Ours capsules=8"]


def test_a_search_tries_every_combination_and_picks_on_validation(tmp_path, trained):
    search = {"train.weight_decay": (0, 0.01, 0.1), "train.momentum": (0.8, 0.9)}
    words = write_sweep(tmp_path, f"seeds=2, search={search}")
    (outcome,) = cli_json(*words)["searches"]
    assert outcome["picked"] == {"train.weight_decay": 0.01, "train.momentum": 0.8}
    *trials, later = [(c.seed, c.train.weight_decay, c.train.momentum) for c in trained]
    assert trials == [(0, decay, momentum) for decay in (0, 0.01, 0.1) for momentum in (0.8, 0.9)]
    assert later == (1, 0.01, 0.8)

    edge = "The search picked train.momentum=0.8, the least that it tried"
    assert [sentence.startswith(edge) for sentence in outcome["edges"]] == [True]
    assert edge in cli(*words).out
    (row,) = tables.errors(variants(tmp_path / "out")).rows
    assert (row["seeds"], row["error_percent"].mean) == pytest.approx((2, 90))
    assert edge in row["note"]


@pytest.mark.parametrize("first_grid", [(0.01, 0.1), (0.05, 0.1)])
@pytest.mark.parametrize("more", ["", "search_with={'data.limit': 720}"])
def test_a_grid_that_is_widened_past_its_edge_leaves_one_row_and_no_note(
    tmp_path, trained, first_grid, more
):
    def edges_after(grid):
        search = {"train.weight_decay": grid}
        words = write_sweep(tmp_path, f"{{'Ours': {{}}}}, seeds=2, search={search}, {more}")
        return cli_json(*words)["searches"][0]["edges"]

    assert edges_after(first_grid)
    assert not edges_after((0.001, 0.01, 0.05, 0.1))
    (variant,) = variants(tmp_path / "out")
    assert [entry.config.train.weight_decay for entry in variant.entries] == [0.01, 0.01]
    (row,) = tables.errors([variant]).rows
    assert (row["label"], "search picked" in row["note"]) == ("Ours", False)


def test_learning_rates_are_a_search_of_one_field(tmp_path):
    def names(arguments):
        (group,) = load_sweep(str(write_sweep(tmp_path, arguments)[1]), SweepFlags())
        return group.search_name, list(group.possible_runs())

    assert names("learning_rates=(0.1, 1)") == names("search={'train.learning_rate': (0.1, 1)}")


@pytest.mark.parametrize("search", ["", ", learning_rates=(0.1, 1)"])
@pytest.mark.parametrize(
    ("field", "first", "second", "joined"),
    [
        ("train.keep_every", 50, None, 50),
        ("train.keep_every", None, 50, 50),
        ("train.keep_every", 50, 20, 10),
        ("train.deterministic", True, False, True),
        ("log.tensorboard", False, True, False),
    ],
)
def test_a_run_that_is_listed_twice_has_the_settings_of_both(
    tmp_path, search, field, first, second, joined
):
    models = [{field: first}, {field: second}]
    (group,) = load_sweep(str(write_sweep(tmp_path, f"{models}{search}")[1]), SweepFlags())
    for resolved in (group, *group.earlier.values()):
        seeded = dataclasses.replace(resolved, seeds=group.seeds)
        assert {flatten(run)[field] for run in seeded.possible_runs().values()} == {joined}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{'model.head': 'em'}", "or have names"),
        ("{'A': {}, 'B': {}}", "have the same config"),
        ("[{'data.placement': 'host'}, {'data.placement': 'device'}]", "they are one run"),
        ("search={'data.test_fraction': (0.1, 0.2)}", "cannot be searched"),
        ("search={'train.weight_decay': 0.1}", "needs a list of values"),
        ("search={'train.weight_dekay': (0, 0.1)}", "train.weight_decay"),
        ("[{'data.validation_fraction': 0}], learning_rates=(0.1, 1)", "needs validation data"),
    ],
)
def test_mistakes_are_refused_before_anything_is_trained(tmp_path, arguments, message):
    assert message in refusal(*write_sweep(tmp_path, arguments))
    assert not (tmp_path / "out").exists()


def test_folds_with_searches_of_their_own_do_not_hide_an_edit(tmp_path):
    cli_json(*write_sweep(tmp_path, "learning_rates=(0.1, 0.01)"), "--config.data.folds=2")
    assert len(variants(tmp_path / "out")) == 1
    for run in SweepFolder(tmp_path / "out").runs():
        environment = run.environment() | {"code": {"model.head": f"v:{run.config().data.fold}"}}
        (run.path / "environment.json").write_text(json.dumps(environment))
    assert len(variants(tmp_path / "out")) == 2


def test_an_argument_of_the_users_routing_can_be_searched(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments/own_routing")
    models = {"Ours": {"model.head": "my_routing:LongestVote"}}
    search = {"model.head_args.temperature": (0.5, 2)}
    try:
        swept = cli_json(*write_sweep(tmp_path, f"{models}, seeds=2, search={search}"))
    finally:
        sys.modules.pop("my_routing", None)
    # Of two that are equally good, the first wins.
    assert swept["searches"][0]["picked"] == {"model.head_args.temperature": 0.5}
    (variant,) = variants(tmp_path / "out")
    assert [entry.config.model.head_args.temperature for entry in variant.entries] == [0.5, 0.5]
