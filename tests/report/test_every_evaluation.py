"""One sweep with every evaluation in the table and one of the user's own, and its report."""

import statistics

import numpy as np
import pytest
from sklearn.datasets import load_digits

from sr_jax.evaluation import EVALUATIONS
from sr_jax.runs import SweepFolder
from tests.report.folders import table
from tests.support import TINY, cli_json

SWEEP = f"""
from sr_jax import sweep

class Mine:
    __hash__ = None

    def result_names(self):
        return ["mine"]

    def run(self, opened, devices):
        opened.result_files("mine", "test").write({{"answer": 40 + opened.config.seed}})

def get_sweep():
    evaluations = [
        sweep.Accuracy(data="night.npz"),
        sweep.Attacks("fgsm", 0.1, "corrected", False),
        sweep.Audit(8 / 255, attacks="fgsm"),
        sweep.Minimum(),
        sweep.Shifts("rotate:0,30"),
        Mine(),
    ]
    return [sweep.Runs(["digits_sr"], [{TINY}], seeds=2, evaluations=evaluations)]
"""


@pytest.mark.slow
def test_every_evaluation_runs_in_a_sweep_and_is_in_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits = load_digits()
    np.savez("night.npz", x=(digits.images[::5] * 5).astype(np.uint8), y=digits.target[::5])
    (tmp_path / "all.py").write_text(SWEEP)
    assert not cli_json("sweep", "all.py", "--workdir=study", "--limit=16")["failed"]
    assert not cli_json("report", "study")["damaged"]

    def mean(kind, key, **wanted):
        results = [r for run in SweepFolder("study").runs() for r in run.results(kind).values()]
        return pytest.approx(
            100 * statistics.fmean(r[key] for r in results if wanted.items() <= r.items())
        )

    study = tmp_path / "study"
    for name in (evaluation.summary.name for evaluation in EVALUATIONS):
        assert {(row["seeds"], bool(row["interval"])) for row in table(study, name)} == {
            ("2", True)
        }, name
    own, night = table(study, "errors")
    assert (own["measured_on"], own["images"]) == ("", "360")
    assert (night["measured_on"], night["images"]) == ("other data: night.npz", "16")
    assert 100 - float(night["error_percent"]) == mean("eval", "accuracy", examples=16)
    assert float(table(study, "shifts")[1]["accuracy_percent"]) == mean(
        "shift", "accuracy", severity=30
    )
    assert float(table(study, "attacks")[0]["success_percent"]) == mean("attack", "success_rate")
    (audit,) = table(study, "audits")
    assert float(audit["robust_percent"]) == mean("audit", "robust_accuracy")
    shown = f"{float(own['error_percent']):.2f} ± {float(own['error_deviation']):.2f}"
    for file, text in {
        "index.html": shown,
        "errors.md": shown,
        "errors.tex": shown.replace("±", r"$\pm$"),
    }.items():
        assert text in (study / "report" / file).read_text()
    assert [(row["figure"], row["value"]) for row in table(study, "other_results")] == [
        ("answer", "40.5")
    ]

    plan = cli_json(
        "plan", "--config=digits_sr", *(f"--config.{name}={value}" for name, value in TINY.items())
    )
    assert (int(own["parameters"]), int(own["flops_per_image"])) == (
        plan["parameters"],
        plan["flops_per_image"],
    )
    drawn = {file.stem.partition("_digits")[0] for file in (study / "report/plots").glob("*.pdf")}
    assert drawn >= {
        "confusion",
        "robust_accuracy",
        "least_perturbations",
        "shifts",
        "success_against_eps",
    }
