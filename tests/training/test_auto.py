"""What `auto` decides.

A stand-in takes the place of a kernel, and the CPU that of an accelerator.
"""

import functools
import json
from types import SimpleNamespace

import jax
import pytest

import sr_jax
from sr_jax.errors import UserError
from sr_jax.kernels import platforms
from sr_jax.models import Classifier
from sr_jax.planning import candidate_trials, choice, trial_process
from sr_jax.planning.candidate_trials import Verdict
from sr_jax.planning.choice import Choice
from sr_jax.runs import Run
from sr_jax.runtime import storage
from sr_jax.runtime.devices import DeviceGroup
from tests.support import assert_close, cli, flags, last_state, tiny_config, untimed_metrics
from tests.training.stand_in import TRAINING_ROWS, StandIn

HEAD = "tests.training.stand_in:StandIn"
SMALL = {"data.limit": 80, "train.batch_size": TRAINING_ROWS}
OPTION = {"xla_cpu_enable_fast_min_max": True}
"""It stands in for a GPU's option, since a CPU has none to try."""
NETWORK = Classifier(3, backbone="convnet", channels=2, capsules=2)


@pytest.fixture(autouse=True)
def remembered(tmp_path, monkeypatch):
    """The folder of verdicts, which starts empty.

    Trial processes still share the compiled programs.
    """
    usual = storage.cache_folder

    def cache_folder(name):
        return tmp_path / "cache" / name if name == "trials" else usual(name)

    monkeypatch.setattr(storage, "cache_folder", cache_folder)
    return tmp_path / "cache/trials"


@pytest.fixture(autouse=True)
def _offers_an_option(monkeypatch):
    monkeypatch.setitem(choice.COMPILER_OPTIONS, "cpu", ("an option", OPTION))


@pytest.fixture
def tunes_every_run(monkeypatch):
    """Any candidate that is right wins, so that no test depends on a timing."""
    monkeypatch.setattr(choice, "SHORT_RUN_FLOPS", 0)
    monkeypatch.setattr(choice, "LEAST_GAIN", -1e9)


@pytest.fixture
def offers_kernels(monkeypatch):
    accelerator = SimpleNamespace(
        tuning=lambda: platforms.ACCELERATOR, ACCELERATOR=platforms.ACCELERATOR
    )
    monkeypatch.setattr(choice, "platforms", accelerator)
    monkeypatch.setattr(choice, "COMPILER_OPTIONS", {})


@pytest.fixture
def tries_here(monkeypatch):
    """Saves the start of a process for each trial."""
    monkeypatch.setattr(
        trial_process, "_in_a_new_process", lambda trial, device: trial_process._attempt(trial)
    )


@pytest.fixture
def verdicts(monkeypatch):
    """A list from which each trial takes its verdict."""
    waiting = []
    monkeypatch.setattr(trial_process, "_in_a_new_process", lambda trial, device: waiting.pop(0))
    return waiting


def choose(network=NETWORK, **arguments):
    return choice.choose(
        SimpleNamespace(network=network, batch_size=4, image_shape=(8, 8, 1)),
        DeviceGroup.of(),
        **{"asked": "auto", "train_flops": 1e15, **arguments},
    )


def train(workdir, fault):
    changes = {**SMALL, "model.head": HEAD, "model.head_args.fault": fault}
    finished = cli("--config=digits_sr", f"--workdir={workdir}", *flags(changes))
    assert finished.code == 0, finished.err
    return Run(workdir).environment()["implementation"], finished.err


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("none", "None"),
        ("values", "its outputs differ from the plain form's by 0.01 of their size"),
        ("gradient", "the weights' gradients differ from the plain form's by 0.01 of their size"),
        ("nan", "its outputs differ from the plain form's by nan of their size"),
        ("raises", "it failed with NotImplementedError: this card is too old"),
        ("memory", "it ran out of memory"),
    ],
)
def test_a_trial_names_what_is_wrong(fault, failure):
    layers = [candidate_trials.RoutingCall(StandIn(3, 2, fault=fault), "__call__", (40, 5, 2))]
    verdict = trial_process._attempt(
        functools.partial(candidate_trials.try_form, layers, "pallas", "default")
    )
    # An error may be the machine's, so only a result is final.
    has_result = fault not in ("raises", "memory")
    assert (str(verdict.failure), verdict.is_final) == (failure, has_result)


def test_only_layers_that_have_kernels_are_tried_at_their_real_shapes():
    layers = candidate_trials.layers_with_kernels(NETWORK.clone(depth=2), (5, 32, 32, 1))
    assert [(layer.method, layer.shape) for layer in layers] == [
        ("__call__", (20, 18, 16)),
        ("log_activation", (5, 8, 16)),
    ]
    assert candidate_trials.layers_with_kernels(NETWORK.clone(head="uniform"), (5, 8, 8, 1)) == []


@pytest.mark.slow
@pytest.mark.usefixtures("tunes_every_run", "offers_kernels")
def test_a_kernel_that_kills_its_process_does_not_end_the_run(tmp_path, remembered):
    notice = "Not using model.implementation=pallas: it ended its process with exit code -6."
    used, said = train(tmp_path / "first", "kills")
    assert (used, notice in said, "Trying" in said) == ("fast", True, True)
    # A busy card can end a process too, so only the fast form's verdict is remembered.
    verdicts = [json.loads(file.read_text()) for file in remembered.glob("*/verdict.json")]
    assert [verdict["failure"] for verdict in verdicts] == [None]


@pytest.mark.slow
@pytest.mark.usefixtures("tunes_every_run", "offers_kernels", "tries_here")
def test_a_kernel_that_is_wrong_only_at_an_inference_shape_changes_no_result(tmp_path):
    assert train(tmp_path / "run", "other shapes")[0] == "pallas"
    run, plain = Run(tmp_path / "run"), "--config.model.implementation=plain"
    result, own_part = run.status()["result"], f"--config.model.head={HEAD}"
    for split, loss in (("validation", result["validation_loss"]), ("test", result["loss"])):
        finished = cli("eval", run.path, f"--split={split}", own_part, plain, "--json")
        assert json.loads(finished.out)["loss"] == pytest.approx(loss, rel=1e-5)
    images = jax.random.uniform(jax.random.key(0), (3, 8, 8, 1))
    assert_close(*(sr_jax.load(run.path, form)(images) for form in ("pallas", "plain")), 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("tunes_every_run")
def test_a_run_with_compiler_options_resumes_exactly_without_the_remembered_outcome(
    tmp_path, remembered
):
    def stop(record):
        raise KeyboardInterrupt

    config = tiny_config(SMALL)
    sr_jax.train(config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        sr_jax.train(config, tmp_path / "resumed", on_epoch=stop)
    (file,) = remembered.glob("*/verdict.json")
    file.write_text(json.dumps({"failure": "it has broken since"}))
    sr_jax.train(config, tmp_path / "resumed")
    assert [
        Run(tmp_path / name).environment()["compiler_options"] for name in ("whole", "resumed")
    ] == [OPTION] * 2
    assert_close(last_state(tmp_path / "resumed"), last_state(tmp_path / "whole"), 0)
    assert untimed_metrics(tmp_path / "resumed") == untimed_metrics(tmp_path / "whole")


@pytest.mark.usefixtures("offers_kernels", "tries_here")
def test_a_wrong_fast_form_gives_way_to_the_plain_one():
    network = NETWORK.clone(head=HEAD, head_args={"fault": "values", "faulty_form": "fast"})
    assert choose(network).implementation == "plain"


@pytest.mark.usefixtures("tries_here")
def test_a_kernel_that_is_asked_for_by_name_must_be_right():
    with pytest.raises(UserError, match="pallas cannot be used on this device: its outputs differ"):
        choose(
            NETWORK.clone(head=HEAD, head_args={"fault": "values"}), asked="pallas", train_flops=0
        )


def test_an_option_must_be_clearly_faster_and_is_remembered_by_model_and_version(
    verdicts, monkeypatch
):
    verdicts += [
        Verdict(None, 0.9, 1.0),
        Verdict(None, 0.99, 1.0),
        Verdict("it is wrong", 0.1, 1.0),
    ]
    assert choose() == choose() == Choice("fast", OPTION)
    assert choose(NETWORK.clone(channels=3)) == Choice("fast", {})
    monkeypatch.setattr(jax, "__version__", "99")
    assert (choose(), verdicts) == (Choice("fast", {}), [])


def test_running_out_of_memory_is_not_remembered(verdicts):
    verdicts += [Verdict("it ran out of memory", is_final=False), Verdict(None, 0.5, 1.0)]
    assert [choose().compiler_options for _ in range(2)] == [{}, OPTION]


@pytest.mark.parametrize("content", ["", "[]", '{"choice": "gone"}'])
def test_a_damaged_outcome_costs_only_another_trial(verdicts, remembered, content):
    verdicts += [Verdict(None, 2.0, 1.0), Verdict(None, 0.5, 1.0)]
    choose()
    next(remembered.glob("*/verdict.json")).write_text(content)
    assert choose().compiler_options == OPTION


@pytest.mark.usefixtures("verdicts")
@pytest.mark.parametrize(
    "arguments", [{"train_flops": 1e12}, {"deterministic": True}, {"asked": "fast"}]
)
def test_nothing_is_tried_for_a_short_or_deterministic_run_or_a_named_form(arguments):
    assert choose(**arguments) == Choice("fast", {})


@pytest.mark.usefixtures("verdicts")
def test_nothing_is_tried_if_the_outcome_could_not_be_remembered(remembered):
    remembered.parent.write_text("a file in the folder's way")
    assert choose() == Choice("fast", {})


def test_a_device_that_only_one_process_can_hold_is_tried_only_where_no_run_is_at_stake(
    monkeypatch,
):
    monkeypatch.setattr(jax, "default_device", lambda device: jax.default_matmul_precision(None))
    tpu = SimpleNamespace(
        platform="tpu", device_kind="TPU v5", client=SimpleNamespace(platform_version="")
    )
    attempt = functools.partial(
        trial_process.verdict_of, "a kernel", functools.partial(Verdict, None, 1.0, 2.0), tpu
    )
    assert trial_process.can_remember()
    assert "Run `sr-jax plan --measure`" in attempt().failure
    assert attempt(may_try_here=True) == attempt() == Verdict(None, 1.0, 2.0)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Choice("pallas", OPTION)),
        ({"device_count": 2}, None),  # The kernels were checked for another share of the batch.
        ({"versions": {"jax": "0.1"}}, None),
        ({"compiler_options": {"xla_dump_to": "elsewhere"}}, None),
        # Earlier releases chose it.
        ({"compiler_options": {"xla_cpu_experimental_onednn_custom_call": True}}, None),
    ],
)
def test_a_recorded_choice_counts_only_where_it_was_checked(changes, expected):
    environment = {"device_kind": "cpu", "device_count": 1, "versions": {"jax": jax.__version__}}
    environment |= {"implementation": "pallas", "compiler_options": OPTION, **changes}
    assert choice.recorded_in(environment, DeviceGroup.of()) == expected


@pytest.mark.parametrize(
    ("platform", "hosts", "batch_size", "expected"),
    [
        ("gpu", 1, 64, 1),
        ("gpu", 1, 512, 2),
        ("tpu", 1, 4096, 8),
        ("gpu", 2, 64, 8),
        ("cpu", 1, 64, 8),
    ],
)
def test_a_run_takes_as_many_devices_as_its_batch_keeps_busy(
    platform, hosts, batch_size, expected, capsys
):
    devices = tuple(
        SimpleNamespace(platform=platform, process_index=index % hosts) for index in range(8)
    )
    # SR-1's.
    group = choice.devices_that_help(
        DeviceGroup(devices), batch_size, step_flops=3.6e8 * batch_size
    )
    assert group.devices == devices[:expected]
    assert (f"Using {expected} of the 8 devices" in capsys.readouterr().err) == (expected < 8)
