"""Downloads are checked and tried again, against a server on loopback."""

import dataclasses
import hashlib
import http.server
import sys
import threading
import types

import numpy as np
import pooch
import pytest

import sr_jax
from sr_jax import config, data
from sr_jax.data import builtin, download
from tests import formats

CONTENT = formats.pixels(100_000).tobytes()


@pytest.fixture
def server(monkeypatch):
    """Serves `files`.

    Each request takes the next of `faults`: a status, or the share of the body to send.
    """
    state = types.SimpleNamespace(files={"a.gz": CONTENT}, faults=[], requests=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            fault = state.faults.pop(0) if state.faults else 1.0
            body = state.files.get(self.path[1:])
            status = 404 if body is None else fault if isinstance(fault, int) else 200
            body = body if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: round(fault * len(body))])

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(pooch.core, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        state.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        running.shutdown()


def published(url, content):
    return download.Download(url, len(content), hashlib.sha256(content).hexdigest())


def fetch(server, folder):
    return download.fetch([[published(f"{server.url}/a.gz", CONTENT)]], folder)[0].read_bytes()


def test_a_503_and_a_cut_are_tried_again_and_the_file_is_kept(server, tmp_path):
    server.faults = [503, 0.9]
    assert fetch(server, tmp_path) == fetch(server, tmp_path) == CONTENT
    assert server.requests == 3
    assert [file.name for file in tmp_path.iterdir()] == ["a.gz"]


def test_a_kept_file_that_is_wrong_is_fetched_again(server, tmp_path):
    (tmp_path / "a.gz").write_bytes(CONTENT[:500])
    assert fetch(server, tmp_path) == CONTENT


@pytest.mark.parametrize(
    ("files", "fault", "cause"),
    [
        ({}, 1.0, "404"),
        ({"a.gz": CONTENT}, 503, "503"),
        ({"a.gz": CONTENT}, 0.5, "the connection was cut"),
        ({"a.gz": CONTENT[::-1]}, 1.0, "checksum"),
        ({"a.gz": CONTENT * 9}, 1.0, "checksum"),
    ],
    ids=["missing", "busy", "cut", "other bytes", "too long"],
)
def test_a_lasting_fault_is_named_and_leaves_no_file(server, tmp_path, files, fault, cause):
    server.files, server.faults = files, [fault] * 9
    with pytest.raises(sr_jax.UserError, match=rf"(?s){cause}.*data\.mirror.*data\.path"):
        fetch(server, tmp_path)
    assert server.requests == 1 + download.RETRIES
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("held", ["python", None])
def test_a_mirror_may_hold_either_archive_of_cifar(server, tmp_path, monkeypatch, held):
    archives = {}
    for kind, form in (("binary", "bin"), ("python", "py")):
        images, _ = formats.write_cifar(tmp_path / form, form)
        archives[kind] = formats.pack(
            tmp_path / form, tmp_path / f"cifar-10-{kind}.tar.gz"
        ).read_bytes()
    binary, python = (
        (published(f"{server.url}/official/cifar-10-{k}.tar.gz", c),) for k, c in archives.items()
    )
    small = dataclasses.replace(builtin.SETS["cifar10"], downloads=binary, other_downloads=python)
    monkeypatch.setitem(builtin.SETS, "cifar10", small)
    settings = config.load(
        "cifar10_sr", {"data.mirror": server.url, "data.cache": tmp_path / "cache"}
    )
    if held is None:
        with pytest.raises(sr_jax.UserError, match=r"(?s)binary.*404.*python.*404.*data\.mirror="):
            data.load(settings)
    else:
        server.files = {f"cifar-10-{held}.tar.gz": archives[held]}
        dataset = data.load(settings)
        np.testing.assert_array_equal(dataset.splits["test"].images, images[50:])
        assert dataset.info.official is True


def test_tensorflow_is_shown_no_gpu_before_stock_tfds_works(tmp_path, monkeypatch):
    from sr_jax.data.tfds import stock

    calls, tensorflow = [], types.ModuleType("tensorflow")
    tensorflow.config = types.SimpleNamespace(
        set_visible_devices=lambda *arguments: calls.append(arguments)
    )

    def builder(name, **options):
        calls.append(name)
        raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    monkeypatch.setattr(stock.tfds, "builder", builder)
    with pytest.raises(KeyboardInterrupt):
        data.load(config.load("custom_sr", {"data.name": "tfds:any", "data.cache": tmp_path}))
    assert calls == [([], "GPU"), "any"]


def test_a_tensorflow_that_fails_to_import_does_not_stop_a_built_in_set(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('It does not fit NumPy.')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    images, _ = formats.write_cifar(tmp_path / "files")
    dataset = data.load(config.load("cifar10_sr", {"data.path": tmp_path / "files"}))
    np.testing.assert_array_equal(dataset.splits["test"].images, images[50:])
    with pytest.raises(sr_jax.UserError, match="needs TensorFlow"):
        data.load(config.load("custom_sr", {"data.name": "tfds:any", "data.cache": tmp_path}))
