"""Several processes, on the loopback interface alone."""

import argparse
import contextlib
import signal
import socket
import time

import jax
import psutil
import pytest

from sr_jax import UserError
from sr_jax.cli import host_flags
from sr_jax.runs import Run
from sr_jax.runtime.hosts import listening_address
from tests.runtime.gpus import pretend
from tests.support import finish, flags, refusal, start

JOIN = """
import argparse, os, sys, jax
from sr_jax import UserError
from sr_jax.cli import host_flags
jax.config.update("jax_platforms", None)
jax.default_backend = lambda: "gpu"  # No back end starts.
parser = argparse.ArgumentParser()
host_flags.add_flags(parser)
parser.add_argument("--sees")
arguments = parser.parse_args()
os.environ["CUDA_VISIBLE_DEVICES"] = arguments.sees or "0,1,2,3"
# As JAX does under Slurm, a process with no choice of its own is given the GPU of its local rank.
initialize = jax.distributed.initialize
def with_local_devices(*given, **options):
    initialize(*given[:3], given[3] or [given[2]], **options)
jax.distributed.initialize = with_local_devices
try:
    host_flags.join(arguments)
    values = jax.config.values
    print(values["jax_cuda_visible_devices"], values["jax_enable_compilation_cache"])
except UserError as error:
    print(error)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def joined(*words, each=((), ()), **options):
    """Starts one process for each list of flags in `each`."""
    words = [*words, f"--coordinator=127.0.0.1:{free_port()}", f"--processes={len(each)}"]
    processes = [
        start(*words, f"--process-id={index}", *own, **options) for index, own in enumerate(each)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def join(*words):
    parser = argparse.ArgumentParser()
    host_flags.add_flags(parser)
    host_flags.join(parser.parse_args(words))


def test_flags_that_do_not_go_together_are_refused():
    with pytest.raises(UserError, match="go together"):
        join("--coordinator=127.0.0.1:1", "--processes=2", "--process-id=2")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        join("--local-devices=0")
    for address in ("127.0.0.1", "127.0.0.1:0", "127.0.0.1:port", ":70000"):
        with pytest.raises(UserError, match="HOST:PORT"):
            join(f"--coordinator={address}", "--processes=2", "--process-id=1")


@pytest.mark.parametrize("way", ["coordinator", "flag", "environment"])
def test_a_bind_address_that_is_taken_is_refused(way, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", taken if way == "environment" else "")
        words = [f"--coordinator={taken if way == 'coordinator' else f'127.0.0.1:{free_port()}'}"]
        with pytest.raises(UserError, match=f"cannot listen on {taken}"):
            join(
                *words,
                *[f"--bind-address={taken}"] * (way == "flag"),
                "--processes=2",
                "--process-id=0",
            )


@pytest.mark.parametrize(
    ("host", "resolves_to", "listens_on"),
    [
        ("node1", "127.0.1.1", "0.0.0.0"),
        ("node1", "10.0.0.7", "node1"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "[::1]"),
    ],
)
def test_process_0_listens_where_the_others_can_reach_it(
    host, resolves_to, listens_on, monkeypatch
):
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, port: [(0, 0, 0, "", (resolves_to, port))]
    )
    assert listening_address(f"{host}:1234") == f"{listens_on}:1234"


@pytest.mark.slow
def test_process_0_listens_on_the_bind_address_alone():
    # It holds the address that the others would call.
    with socket.create_server(("127.0.0.1", 0)) as router:
        bound = free_port()
        words = [
            f"--coordinator=127.0.0.1:{router.getsockname()[1]}",
            f"--bind-address=127.0.0.1:{bound}",
        ]
        process = start(*words, "--processes=2", "--process-id=0", python=("-c", JOIN))
        try:
            router.settimeout(300)
            router.accept()[0].close()  # Process 0 calls its own server once that has started.
            found = [
                c.laddr
                for c in psutil.Process(process.pid).net_connections()
                if c.status == "LISTEN"
            ]
        finally:
            process.kill()
            process.communicate()
    assert [(ip.removeprefix("::ffff:"), port) for ip, port in found] == [("127.0.0.1", bound)]


@pytest.mark.slow
def test_each_process_gets_its_share_of_the_gpus_that_it_sees_and_no_compile_cache(
    monkeypatch, tmp_path
):
    pretend(monkeypatch, tmp_path, *["NVIDIA H100"] * 8)
    expected = [
        ("--sees=0,1,2,3", "0,1 False"),
        ("--sees=0,1,2,3", "2,3 False"),
        ("--sees=4,5", "0,1 False"),
        ("--local-devices=1", "1 False"),
        *[("--sees=6", "The 2 processes on this host cannot share its 1 GPU(s)")] * 2,
    ]
    with joined(each=[[flag] for flag, _ in expected], python=("-c", JOIN)) as processes:
        for process, (_, text) in zip(processes, expected, strict=True):
            assert finish(process).out.startswith(text)


def test_a_tpu_slice_without_distributed_is_refused_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert "add --distributed" in refusal(
        "--config=digits_sr", f"--workdir={tmp_path / 'run'}", *flags()
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_sigterm_to_one_process_stops_both(tmp_path):
    changes = {"train.epochs": 10_000, "model.head": "avgpool"}
    with joined("--config=digits_sr", f"--workdir={tmp_path}", *flags(changes)) as processes:
        while not (Run(tmp_path).exists() and Run(tmp_path).metrics()):
            for process in processes:
                assert process.poll() is None, process.communicate()[1]
            time.sleep(0.1)
        processes[1].terminate()
        said = [process.communicate(timeout=120)[1] for process in processes]
        assert [process.returncode != 0 for process in processes] == [True, True], said
        assert processes[1].returncode == -signal.SIGTERM
    assert Run(tmp_path).environment()["process_count"] == 2
    assert Run(tmp_path).best_checkpoint() >= 1
