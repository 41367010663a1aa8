import importlib.metadata
import re
import subprocess
import sys
import tomllib

import jax
import pytest
from packaging.requirements import Requirement

from sr_jax.kernels import platforms, xla_routing
from sr_jax.runtime import accelerators, batches, devices, gpus
from tests.runtime.gpus import pretend
from tests.support import ROOT, finish, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX's GPU build is for Linux")
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def said(monkeypatch, capsys):
    """Gives what is said on a CPU when JAX_PLATFORMS is `chosen`, and the CUDA plug-in has the
    version `plugin`.
    """
    version, before = importlib.metadata.version, jax.config.values["jax_platforms"]
    jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")

    def say(plugin=None, chosen=None):
        def installed(name):
            return (plugin or version("no-such-package")) if "cuda" in name else version(name)

        monkeypatch.setattr(importlib.metadata, "version", installed)
        jax.config.update("jax_platforms", chosen)
        accelerators.warn_if_unused.cache_clear()
        devices.DeviceGroup.of()
        batches.spread(lambda item, device: item, [0])
        return capsys.readouterr().err

    yield say
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("names", "driver", "extra"),
    [
        ([H100], "580.65.06", "cuda"),
        (["Tesla T4"], "590.44", "cuda"),
        ([H100], "535.104.05", "cuda12"),
        ([H100, "Tesla V100-SXM2-16GB"], "580.65.06", "cuda12"),
        (["NVIDIA GeForce GTX 1080 Ti"], "580.65.06", "cuda12"),
        (["GeForce GTX 960M"], "580.65.06", "cuda12"),
        ([H100], "470.82.01", None),
        ([], "", None),
    ],
)
def test_make_run_installs_the_build_for_the_card(names, driver, extra, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, *names, driver=driver)
    command = ["make", "--dry-run", "--always-make", "run", f"PYTHON={sys.executable}"]
    planned = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [name for name in ("cuda", "cuda12") if f"'.[{name}]'" in planned] == (
        [extra] if extra else []
    )


@pytest.mark.parametrize(("extra", "other"), [("cuda", "12"), ("cuda12", "13")])
def test_make_run_removes_the_other_cuda_plugin_first(extra, other):
    command = ["make", "--dry-run", "--always-make", "run", f"EXTRA={extra}"]
    planned = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    removal = re.search(rf"pip uninstall .*jax-cuda{other}-plugin", planned)
    assert removal
    assert removal.start() < planned.index(f"'.[{extra}]'")


def test_the_package_accepts_colabs_versions_and_no_flax_that_fails_on_the_newest_jax():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    accepted = {requirement.name: requirement.specifier for requirement in requirements}
    for name, version in {"jax": "0.11.1", "numpy": "2.1.3", "urllib3": "2.5.0"}.items():
        assert name not in accepted or version in accepted[name]
    assert "0.12.6" not in accepted["flax"]


def test_a_gpu_under_an_older_jax_is_told_why_it_has_no_kernels(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with platforms.tracing_for("gpu"):
        assert "need JAX 0.11.2" in xla_routing.why_no_kernels()


def test_the_package_names_no_signal_that_windows_lacks():
    sources = [file.read_text() for file in (ROOT / "sr_jax").rglob("*.py")]
    named = set(re.findall(r"signal\.(SIG[A-Z]+)\b", "\n".join(sources)))
    assert named <= {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}


def test_the_extra_for_cards_before_turing_has_a_cudnn_that_supports_them():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert any(requirement.startswith("nvidia-cudnn-cu12<9.11") for requirement in extras["cuda12"])


@pytest.mark.parametrize(
    ("chosen", "places"),
    [("2,0", "20"), ("", ""), ("-1", ""), ("1,7,0", "1"), ("GPU-1a", "1"), (" 0, 1", "01")],
)
def test_only_visible_gpus_count(chosen, places, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, H100, H100, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.uuid for gpu in gpus.visible()] == [f"GPU-{place}abc" for place in places]


def test_an_idle_gpu_is_named_once_with_its_fix(said, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, H100)
    assert said().count(H100) == 1
    assert "pip install '.[cuda]'" in said()
    assert "plugin is 0.4.1, and must be" in said(plugin="0.4.1")
    assert "LD_LIBRARY_PATH" in said(plugin=jax.lib.__version__)
    assert not said(chosen="cpu")
    pretend(monkeypatch, tmp_path, H100, driver="470.82.01")
    assert "470.82.01, is too old" in said()
    pretend(monkeypatch, tmp_path).write_text(
        "#!/bin/sh\necho 'Failed to initialize NVML'; exit 9\n"
    )
    assert not said()


@pytest.mark.slow
def test_only_commands_that_run_a_model_open_the_accelerator(run, monkeypatch, tmp_path):
    """JAX is told to use a back end that does not exist, which fails as a TPU does that another
    process holds.
    """
    pretend(monkeypatch, tmp_path, H100)
    script = f"""
import jax
from sr_jax import main
commands = (
    ["plan", "--config=digits_sr"],
    ["report", "{run}"],
    ["export", "{run}", "{tmp_path}/copy"],
    ["convert", "{run}", "{tmp_path}/weights", "--to=safetensors"],
    ["sweep", "smoke", "--dry-run", "--only=avgpool", "--workdir={tmp_path}/sweep"],
)
for words in commands:
    jax.config.update("jax_platforms", "busy")
    print("exit", main.run(words, owns_process=True), jax.config.values["jax_platforms"])
"""
    ended = finish(start(python=("-c", script)))
    assert re.findall(r"^exit (.*)", ended.out, re.MULTILINE) == ["2 busy", *["0 cpu"] * 4], (
        ended.err
    )
    assert "JAX cannot start" in ended.err
    assert "set JAX_PLATFORMS=cpu" in ended.err


def test_other_errors_are_not_blamed_on_the_back_end():
    with pytest.raises(RuntimeError, match="another"), accelerators.explaining():
        raise RuntimeError("another")
