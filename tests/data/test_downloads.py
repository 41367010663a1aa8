"""Downloads retry and resume, against a server on loopback."""

import dataclasses
import hashlib
import http.server
import importlib.machinery
import sys
import threading
import types

import numpy as np
import pytest
import urllib3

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
    state = types.SimpleNamespace(
        files={"a.gz": CONTENT}, faults=[], ranges=[], resumes=True, headers={}
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.ranges.append(self.headers["Range"])
            fault, body = (
                state.faults.pop(0) if state.faults else 1.0,
                state.files.get(self.path[1:]),
            )
            start = (
                int(self.headers["Range"][6:-1]) if self.headers["Range"] and state.resumes else 0
            )
            status = (
                404 if body is None else fault if isinstance(fault, int) else 206 if start else 200
            )
            body = body[start:] if status < 300 else b""
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **state.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[: round(fault * len(body))])

        def log_message(self, *arguments):
            pass

    state.waits = []
    monkeypatch.setattr(urllib3.util.retry, "time", types.SimpleNamespace(sleep=state.waits.append))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        state.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        running.shutdown()


def published(url, content):
    return download.Download(url, len(content), hashlib.sha256(content).hexdigest())


def fetch(server, folder):
    return download.fetch([[published(f"{server.url}/a.gz", CONTENT)]], folder)[0].read_bytes()


def test_a_503_is_tried_again_and_a_cut_is_resumed(server, tmp_path):
    server.faults, server.headers = [503, 0.9, 429], {"Retry-After": 3, "Content-Encoding": "gzip"}
    assert fetch(server, tmp_path) == CONTENT
    assert server.ranges == [None, None, "bytes=90000-", "bytes=90000-"]
    assert server.waits[0] == 3
    assert [file.name for file in tmp_path.iterdir()] == ["a.gz"]


def test_any_number_of_cuts_is_survived_while_bytes_come(server, tmp_path):
    server.faults = [0.1] * 20
    assert fetch(server, tmp_path) == CONTENT


def test_a_server_that_sends_nothing_more_is_given_up_on(server, tmp_path):
    server.faults = [0.5, 0.0]
    with pytest.raises(sr_jax.UserError, match="cut after 50,000 of 100,000 bytes"):
        fetch(server, tmp_path)


def test_a_server_that_cannot_resume_starts_again(server, tmp_path):
    server.faults, server.resumes = [0.9], False
    assert fetch(server, tmp_path) == CONTENT


def test_a_later_run_goes_on_from_what_came(server, tmp_path):
    server.faults = [0.9, *[503] * 6]
    with pytest.raises(sr_jax.UserError, match=r"(?s)503.*data\.mirror.*data\.path"):
        fetch(server, tmp_path)
    assert fetch(server, tmp_path) == CONTENT
    assert server.ranges[-1] == "bytes=90000-"


def test_kept_bytes_that_are_wrong_are_fetched_again(server, tmp_path):
    (tmp_path / ".a.gz.partial").write_bytes(bytes(500))
    assert fetch(server, tmp_path) == CONTENT
    assert server.ranges == ["bytes=500-", None]


@pytest.mark.parametrize(
    ("files", "cause"),
    [({}, "404"), ({"a.gz": CONTENT[::-1]}, "checksum"), ({"a.gz": CONTENT * 9}, "checksum")],
)
def test_a_permanent_fault_is_not_tried_again(server, tmp_path, files, cause):
    server.files = files
    with pytest.raises(sr_jax.UserError, match=cause):
        fetch(server, tmp_path)
    assert len(server.ranges) == 1
    assert not (tmp_path / "a.gz").exists()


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


@pytest.mark.parametrize("step", ["preparing", "reading"])
def test_tensorflow_is_shown_no_gpu_before_tfds_works(tmp_path, monkeypatch, step):
    from sr_jax.data.tfds import prepared

    calls, tensorflow = [], types.ModuleType("tensorflow")
    tensorflow.__spec__ = importlib.machinery.ModuleSpec("tensorflow", None)
    tensorflow.config = types.SimpleNamespace(
        set_visible_devices=lambda *arguments: calls.append(arguments)
    )
    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    monkeypatch.setattr(
        prepared.tfds, "builder_from_directory", lambda folder: calls.append("read")
    )
    with prepared.preparing(tmp_path, "any") if step == "preparing" else prepared.reading(tmp_path):
        assert calls[0] == ([], "GPU")
