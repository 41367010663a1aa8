import os
import socket
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from sr_jax.runtime import process

# Subprocesses inherit these, and share compiled programs with the tests that start them.
os.environ.setdefault("XDG_CACHE_HOME", str(Path(__file__).parents[1] / ".pytest_cache"))
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
# Most tests are tiny, and spend their time compiling. Those marked `optimised` get the compiler
# that users get.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
process.configure()
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def _private_tfds_directory():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TFDS_DATA_DIR"] = folder
        yield


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """One worker compiles more programs than a process can hold."""
    process.make_room_for_programs()


@pytest.fixture(autouse=True)
def _optimise_where_marked(request, monkeypatch):
    is_marked = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_marked)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(not is_marked))
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """A test that looks up any other host fails before a packet leaves."""
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host not in (None, "127.0.0.1", "localhost"):
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and checkpoints beside the checkout. In CI it must be there."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "golden").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {folder}")
    return folder


@pytest.fixture(scope="session")
def trained_runs(tmp_path_factory):
    """Gives the folder of a small digits run with the head asked for. Treat it as read-only."""
    import sr_jax
    from tests.support import TRAINED, tiny_config

    root = tmp_path_factory.mktemp("trained")

    def get(head="self"):
        sr_jax.train(tiny_config({**TRAINED, "model.head": head}), root / head)
        return root / head

    return get


@pytest.fixture
def run(trained_runs, tmp_path):
    """A copy of the small self-routing run."""
    import shutil

    return Path(shutil.copytree(trained_runs(), tmp_path / "run"))


@pytest.fixture(scope="session")
def imported(shared, tmp_path_factory):
    """Gives the folder of one of the two CIFAR-10 checkpoints, imported."""
    from sr_jax import config
    from sr_jax.interop.importer import import_checkpoint

    root = tmp_path_factory.mktemp("imported")

    def get(name):
        changes = {
            "model.head": "avgpool" if name == "resnet_avg" else "self",
            "data.path": shared / "data/cifar10",
        }
        checkpoint = shared / f"golden/checkpoints/{name}_model_best.pth.tar"
        import_checkpoint(
            checkpoint,
            config.load("cifar10_sr", {**changes, "model.precision": "highest"}),
            root / name,
        )
        return root / name

    return get
