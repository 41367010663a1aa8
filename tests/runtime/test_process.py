"""The settings of a whole process."""

import ctypes
import importlib.util
import os
import platform
from unittest import mock

import jax
import pytest

from sr_jax import UserError
from sr_jax.runtime import process, storage
from tests.support import finish, start

needs_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="these are settings of glibc's heap"
)


@needs_glibc
def test_a_freed_buffer_is_kept_until_the_next_program_is_compiled():
    script = """
import threading, jax, psutil, numpy as np
from sr_jax.runtime import process

def is_kept():
    return psutil.Process().memory_info().rss - before > 150_000_000

before = psutil.Process().memory_info().rss
np.ones(200_000_000, np.uint8)
print(is_kept())
process.configure()
np.ones(200_000_000, np.uint8)
print(is_kept(), threading.active_count())
jax.numpy.ones(1)
print(is_kept())
"""
    assert finish(start(python=("-c", script))).out.split() == ["False", "True", "1", "False"]


@needs_glibc
def test_a_buffer_is_also_kept_on_the_threads_that_train_a_sweeps_runs():
    script = """
import threading, psutil, numpy as np
import sr_jax.main
from sr_jax.runtime import process

process.configure()
before = psutil.Process().memory_info().rss
worker = threading.Thread(target=lambda: np.ones(200_000_000, np.uint8))
worker.start()
worker.join()
print(psutil.Process().memory_info().rss - before > 150_000_000)
"""
    assert finish(start(python=("-c", script))).out.split() == ["True"]


@needs_glibc
@pytest.mark.parametrize(
    ("platforms", "installed", "variable", "is_tuned"),
    [
        (None, None, None, True),
        ("cpu", "jax_plugins", None, True),
        (None, "jax_plugins", None, False),
        (None, "libtpu", None, False),
        ("tpu,cpu", None, None, False),
        (None, None, "MALLOC_ARENA_MAX", False),
    ],
)
def test_the_heap_is_left_alone_on_an_accelerators_host(
    platforms, installed, variable, is_tuned, monkeypatch
):
    libc = mock.Mock()
    monkeypatch.setattr(
        process, "jax", mock.Mock(config=mock.Mock(values={"jax_platforms": platforms}))
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == installed)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(
        os, "environ", {variable or "OTHER": "2", "JAX_COMPILATION_CACHE_DIR": "anywhere"}
    )
    process.configure()
    assert libc.mallopt.called == is_tuned


@pytest.mark.skipif(platform.system() != "Linux", reason="other systems have other places")
def test_caches_are_where_earlier_releases_kept_them(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert storage.cache_folder("compiled") == tmp_path / "sr_jax/compiled"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert storage.cache_folder("compiled") == tmp_path / ".cache/sr_jax/compiled"


def test_xla_takes_the_deterministic_flags_beside_the_users(monkeypatch):
    monkeypatch.setenv(
        "XLA_FLAGS", "--xla_cpu_enable_fast_math=false --xla_gpu_deterministic_ops=false"
    )
    script = """
import os, jax
from sr_jax.runtime import process
process.make_deterministic()
assert jax.device_count() == 3  # An unknown flag would end the process here.
jax.default_backend = lambda: "gpu"
process.make_deterministic()
print(os.environ["XLA_FLAGS"])
"""
    flags = finish(start(python=("-c", script), devices=3)).out.split()
    assert flags == [
        *os.environ["XLA_FLAGS"].split(),
        "--xla_gpu_deterministic_ops=true",
        "--xla_gpu_autotune_level=0",
    ]


def test_determinism_is_refused_once_a_gpu_has_started(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    process.make_deterministic()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(UserError, match="too late"):
        process.make_deterministic()


@pytest.mark.skipif(
    platform.system() != "Linux", reason="only Linux limits a process's memory mappings"
)
@pytest.mark.slow
def test_compiled_programs_are_freed_before_they_use_up_the_mappings(run, tmp_path):
    script = f"""
import contextlib, pathlib, jax, sr_jax
from sr_jax.runtime import process

def mappings():
    return len(pathlib.Path("/proc/self/maps").read_text().splitlines())

def freed_by(action):
    for size in range(1, 40):
        jax.numpy.sort(jax.numpy.ones(size))
    before = mappings()
    action()
    return before - mappings() > 100

print(freed_by(lambda: sr_jax.load({str(run)!r})))
process._MOST_MAPPINGS = pathlib.Path({str(tmp_path / "limit")!r})
process._MOST_MAPPINGS.write_text(str(2 * mappings() - 100))
print(freed_by(lambda: sr_jax.load({str(run)!r})))

def begin_training():
    # This is refused before it compiles programs of its own.
    config = sr_jax.config.load("digits_sr", {{"train.freeze": "backbone"}})
    with contextlib.suppress(sr_jax.UserError):
        sr_jax.train(config, {str(tmp_path / "new")!r})

process._MOST_MAPPINGS.write_text("0")
begin_training()  # The libraries that it imports take mappings too.
print(freed_by(begin_training))
"""
    assert finish(start(python=("-c", script))).out.split() == ["False", "True", "True"]
