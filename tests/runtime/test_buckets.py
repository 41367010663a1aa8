"""Run folders at gs://, on an in-memory file system that stands in for gcsfs and refuses what a
bucket lacks.
"""

import itertools
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from gcsfs.retry import HttpError

from sr_jax.errors import RunBusy, UserError
from sr_jax.runs import Run, checkpoints
from sr_jax.runtime import buckets, storage
from tests.support import TRAINED, cli, cli_json, flags, untimed_metrics


class Bucket(MemoryFileSystem):
    protocol = ("gs", "gcs")
    errors = iter(())
    """HTTP codes for the next requests, as gcsfs raises them when its own retries are used up.

    None is no error.
    """
    requests = None

    def _request(self, name):
        self.requests.append(name)
        if code := next(self.errors, None):
            raise HttpError({"code": code, "message": "from the mock"})

    def info(self, path, **options):
        self._request("info")
        return super().info(path, **options)

    def ls(self, path, **options):
        self._request("ls")
        return super().ls(path, **options)

    def cat_file(self, path, **options):
        self._request("cat_file")
        return super().cat_file(path, **options)

    def pipe_file(self, path, value, **options):
        self._request("pipe_file")
        self.store[self._strip_protocol(path)] = MemoryFile(self, self._strip_protocol(path), value)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).rpartition("://")[2])

    def _open(self, path, mode="rb", **options):
        raise AssertionError("opening a file takes more requests than reading or writing it whole")

    def mv(self, *paths, **options):
        raise AssertionError("a bucket cannot rename")


@pytest.fixture(autouse=True)
def _bucket(monkeypatch):
    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(Bucket, "pseudo_dirs", [""])
    monkeypatch.setattr(Bucket, "errors", iter(()))
    monkeypatch.setattr(Bucket, "requests", [])
    for protocol in Bucket.protocol:
        fsspec.register_implementation(protocol, Bucket, clobber=True)
    monkeypatch.setattr(buckets, "LEASE_SETTLE_SECONDS", 0)


@pytest.mark.slow
def test_train_resume_attack_and_report(trained_runs, monkeypatch):
    workdir, save = "gs://bucket/study [2]/run", checkpoints.save
    command = ["--config=digits_sr", f"--workdir={workdir}", *flags(TRAINED)]

    def interrupted(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", interrupted)
        assert cli(*command).code == 130
    assert "after epoch 1" in cli(*command).err
    assert untimed_metrics(workdir) == untimed_metrics(trained_runs())
    assert len(checkpoints.epochs(Run(workdir).checkpoints)) <= 2
    assert cli_json("attack", workdir, "--eps=0.3", "--limit=64")["results"][0]["attacked"] > 50
    report = cli_json("report", "gs://bucket/study [2]")
    assert (report["report"], report["runs"]) == ("gs://bucket/study [2]/report/index.html", 1)


def test_a_lease_keeps_others_out_until_it_expires():
    run = Run("gs://bucket/run")
    with run.lock() as confirm:
        with pytest.raises(RunBusy, match="try again in"), run.lock():
            pass
        lease = run.path / ".lock"
        storage.write_json(lease, {**storage.read_json(lease), "renewed": time.time() - 1000})
        with run.lock(), pytest.raises(RunBusy, match="taken over"):
            confirm()


@pytest.mark.parametrize("code", [401, 503])
def test_a_failed_request_is_never_taken_for_a_missing_file(code):
    run = Run("gs://bucket/run")
    Bucket.errors = itertools.repeat(code)
    for ask in (run.status, run.exists, run.metrics, lambda: checkpoints.epochs(run.checkpoints)):
        with pytest.raises(UserError, match=rf"Cannot reach gs://bucket/run.*{code}.*credentials"):
            ask()
    assert cli("eval", "gs://bucket/run").code == 2


def test_each_operation_is_one_request():
    folder = storage.locate("gs://bucket/run")
    storage.write(folder / "a", "text")
    assert (storage.read(folder / "a"), storage.entries(folder)) == (b"text", [folder / "a"])
    assert Bucket.requests == ["pipe_file", "cat_file", "ls"]
    assert storage.entries(folder / "a") == storage.entries(folder / "missing") == []


def test_the_lease_is_renewed_after_an_outage(monkeypatch):
    monkeypatch.setattr(buckets, "LEASE_SECONDS", 0.04)
    renewed = threading.Event()

    def outage():
        yield from [503] * 3
        while Bucket.requests[-1] != "pipe_file":
            yield None
        renewed.set()

    with Run("gs://bucket/run").lock():
        Bucket.errors = outage()
        assert renewed.wait(60)


def test_a_lost_lease_stops_every_write():
    run = Run("gs://bucket/run")
    with run.lock():
        storage.write(run.path / "old/file", "text")
        storage.write_json(run.path / ".lock", {"holder": "another", "renewed": time.time()})
        before = {name: file.getvalue() for name, file in Bucket.store.items()}
        for write in (
            lambda: storage.write(run.path / "new", "text"),
            lambda: storage.remove(run.path / "old"),
            lambda: checkpoints.save(run.checkpoints, 2, {"w": np.ones(2)}),
        ):
            with pytest.raises(RunBusy, match="taken over"):
                write()
    assert {name: file.getvalue() for name, file in Bucket.store.items()} == before


def test_a_name_in_a_bucket_is_not_a_pattern():
    for name in ("v[12]", "v1", "v[12]x"):
        storage.write(storage.locate(f"gs://bucket/{name}/inner/file"), "text")
    storage.remove(storage.locate("gs://bucket/v[12]"))
    assert sorted(Bucket.store) == ["/bucket/v1/inner/file", "/bucket/v[12]x/inner/file"]
