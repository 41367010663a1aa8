"""The built-in sets: from files, from a loopback server, and from what stock TFDS prepared."""

import collections
import dataclasses
import hashlib
import http.server
import importlib.util
import io
import os
import pickle
import runpy
import socket
import sys
import tempfile
import threading
import types
from pathlib import Path

import numpy as np
import pooch
import pytest
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image

import sr_jax
from sr_jax import config, data
from sr_jax.data import builtin, download, rules
from sr_jax.data.builtin import sources
from sr_jax.data.identity import image_key
from sr_jax.data.tfds import prepared, stock
from sr_jax.runs import Run
from tests import formats
from tests.support import cli_json, finish, flags, kill_when, refusal, start


@pytest.fixture(autouse=True)
def _no_pause_between_downloads(monkeypatch):
    monkeypatch.setattr(pooch.core, "time", types.SimpleNamespace(sleep=lambda seconds: None))


without_tensorflow = pytest.mark.skipif(
    bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed"
)


def load(base, path=None, **fields):
    changes = {"data.path": path, **{f"data.{key}": value for key, value in fields.items()}}
    return data.load(config.load(f"{base}_sr", changes))


def test_the_digits_test_set_is_every_fifth_image():
    from sklearn.datasets import load_digits

    splits = load("digits").splits
    np.testing.assert_allclose(
        splits["test"].images[..., 0] / 255, load_digits().images[::5] / 16, atol=0.5 / 255 + 1e-9
    )
    assert sum(len(labels) for _, labels in splits.values()) == 1797


def test_the_addresses_and_checksums_are_those_of_tfds():
    root = Path(tfds.__file__).parent
    files = [
        "url_checksums/cifar10.txt",
        "url_checksums/mnist.txt",
        "datasets/svhn_cropped/checksums.tsv",
        "datasets/smallnorb/checksums.tsv",
    ]
    shipped = {
        tuple(line.split()[:3]) for file in files for line in (root / file).read_text().splitlines()
    }
    assert {
        (d.url, str(d.size), d.sha256) for some in builtin.SETS.values() for d in some.downloads
    } <= shipped


def test_every_form_of_cifar_gives_the_same_data(tmp_path):
    binary, python = tmp_path / "a/cifar-10-batches-bin", tmp_path / "b/cifar-10-batches-py"
    images, labels = formats.write_cifar(binary)
    formats.write_cifar(python, "py")
    packed = formats.pack(binary, tmp_path / "c/cifar-10-binary.tar.gz")
    forms = [binary, binary.parent, python, python.parent, packed, packed.parent]
    forms.append(formats.pack(python, tmp_path / "d/cifar-10-python.tar.gz").parent)
    first, *others = (load("cifar10", path, validation_fraction=0) for path in forms)
    np.testing.assert_array_equal(
        np.concatenate([first.splits[s].images for s in ("train", "test")]), images
    )
    np.testing.assert_array_equal(
        np.concatenate([first.splits[s].labels for s in ("train", "test")]), labels
    )
    assert first.info.official is False
    assert all(other.info == first.info for other in others)


def test_other_files_under_the_same_name_get_no_stale_cache(tmp_path):
    formats.write_cifar(tmp_path)
    before = load("cifar10", tmp_path).info.fingerprints
    images, _ = formats.write_cifar(tmp_path, seed=1)
    after = load("cifar10", tmp_path)
    assert after.info.fingerprints != before
    np.testing.assert_array_equal(after.splits["test"].images, images[50:])


def test_without_array_record_the_data_is_the_same(tmp_path, monkeypatch):
    formats.write_cifar(tmp_path / "files")
    expected, find = load("cifar10", tmp_path / "files").info, importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "array_record" else find(n, *a)
    )
    assert load("cifar10", tmp_path / "files", cache=tmp_path / "cache").info == expected
    assert any((tmp_path / "cache").rglob("*.parquet*"))


def test_bad_files_are_named(tmp_path):
    command = [
        "--config=cifar10_sr",
        f"--workdir={tmp_path / 'run'}",
        f"--config.data.path={tmp_path / 'files'}",
    ]
    assert "does not exist" in refusal(*command)
    formats.write_cifar(tmp_path / "files")
    file = tmp_path / "files/data_batch_3.bin"
    file.write_bytes(file.read_bytes()[:-5])
    assert "data_batch_3.bin is damaged, cut short" in refusal(*command)
    file.unlink()
    assert "Missing: " + str(file) in refusal(*command)
    assert not (tmp_path / "run").exists()


def test_a_pickled_batch_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    formats.write_cifar(tmp_path, "py")
    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": Payload()}))
    with pytest.raises(sr_jax.UserError, match="mkdir"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "folder"), [("cifar10", "cifar-10-batches-py"), ("svhn",) * 2, ("smallnorb",) * 2]
)
def test_files_that_other_programs_wrote(shared, name, folder):
    dataset = load(name, shared / "formats" / folder, validation_fraction=0)
    assert dataset.splits["test"].images.shape[1:] == builtin.SETS[name].info.shape
    assert dataset.splits["train"].images.std() > 0


@pytest.mark.slow
def test_the_real_svhn_sample(shared, tmp_path):
    original = scipy.io.loadmat(shared / "data/svhn/test_32x32.mat")
    images, labels = load("svhn", shared / "data/svhn").splits["test"]
    np.testing.assert_array_equal(images, original["X"].transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(labels, original["y"][:, 0] % 10)
    assert (labels == 0).any()
    words = [
        "--config=configs/svhn_sr.py",
        f"--config.data.path={shared / 'data/svhn'}",
        f"--workdir={tmp_path}",
    ]
    assert cli_json(*words, *flags({"model.head": "avgpool"}))["examples"] == 486
    assert Run(tmp_path).data_info().official is False


@pytest.mark.parametrize(
    ("experiment", "is_familiar"),
    [
        ("azimuth", lambda e, a: a * 10 in (300, 320, 340, 0, 20, 40)),
        ("elevation", lambda e, a: e <= 2),
    ],
)
def test_viewpoints(tmp_path, experiment, is_familiar):
    fields = {"viewpoints": experiment, "validation_fraction": 0.2}
    dataset = load("smallnorb", formats.write_smallnorb(tmp_path / "plain"), **fields)
    seen = {
        name: sorted(images[:, 0, 0, 0].tolist()) for name, (images, _) in dataset.splits.items()
    }
    familiar = [index for index, view in enumerate(formats.VIEWS) if is_familiar(*view)]
    assert len(familiar) == 54
    assert (
        sorted(seen["train"] + seen["validation"]) == seen["test_familiar"] == sorted(2 * familiar)
    )
    assert seen["test_novel"] == sorted(2 * list(set(range(162)) - set(familiar)))
    assert all(
        (images[:, 0, 0, 0] % 5 == labels).all() for images, labels in dataset.splits.values()
    )
    assert [dataset.splits[s].images.shape[1:] for s in ("train", "validation")] == [
        (48, 48, 1),
        (32, 32, 1),
    ]
    assert (
        load("smallnorb", formats.write_smallnorb(tmp_path / "gz", ".gz"), **fields).info
        == dataset.info
    )


@pytest.mark.slow
def test_the_real_smallnorb(shared, tmp_path, monkeypatch):
    """The files are unpacked, prepared and read once.

    Both experiments then split the same table.
    """
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:  # It holds 1 GB or more.
        monkeypatch.setattr(sys, "argv", ["unpack.py", folder])
        runpy.run_path(str(shared / "data/smallnorb/unpack.py"), run_name="__main__")
        table = sources.read_table(
            "smallnorb", builtin.SETS["smallnorb"], folder, f"{folder}/prepared", None
        )
    assert table.images.shape == (97_200, 48, 48, 1)
    train, test = (
        collections.Counter(table.groups[table.splits == split].tolist())
        for split in ("train", "test")
    )
    assert [*train.values(), *test.values()] == [1_944] * 50
    assert not train.keys() & test.keys()
    monkeypatch.setattr(sources, "read_table", lambda *fields: table)
    for experiment in ("azimuth", "elevation"):
        examples = load("smallnorb", viewpoints=experiment, validation_fraction=0).info.examples
        assert examples == {
            "train": 16_200,
            "test": 48_600,
            "test_familiar": 16_200,
            "test_novel": 32_400,
        }


@pytest.mark.slow
def test_selection_on_novel_views_is_an_option_and_labelled(tmp_path):
    words = [
        "--config=smallnorb_sr",
        f"--config.data.path={formats.write_smallnorb(tmp_path / 'norb')}",
    ]
    words += flags(
        {"data.viewpoints": "azimuth", "data.validation_fraction": 0.2, "model.head": "avgpool"}
    )
    usual = cli_json(*words, f"--workdir={tmp_path / 'usual'}")
    assert (usual["selected_on"], list(usual["splits"])) == (
        "validation",
        ["test_familiar", "test_novel"],
    )
    assert (
        usual["validation_accuracy"]
        == cli_json("eval", tmp_path / "usual", "--split=validation")["accuracy"]
    )
    released = cli_json(
        *words, f"--workdir={tmp_path / 'released'}", "--config.train.select_on=test_novel"
    )
    assert released["selected_on"] == "test_novel"
    assert released["validation_accuracy"] == released["splits"]["test_novel"]["accuracy"]


@dataclasses.dataclass
class Mirror:
    url: str
    downloads: tuple
    fault: str | None = None
    requests: list = dataclasses.field(default_factory=list)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server with small SVHN files, which stand in for the official ones."""
    files = {
        path.name: path.read_bytes()
        for path in sorted(formats.write_svhn(tmp_path / "served").iterdir())[::-1]
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            content, fault = files[self.path[1:]], served.fault if "test" in self.path else None
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"cut": content[:999], "checksum": content[::-1]}.get(fault, content))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        served = Mirror(
            url,
            tuple((f"{url}/{n}", len(c), hashlib.sha256(c).hexdigest()) for n, c in files.items()),
        )
        downloads = tuple(download.Download(*d) for d in served.downloads)
        monkeypatch.setitem(
            builtin.SETS, "svhn", dataclasses.replace(builtin.SETS["svhn"], downloads=downloads)
        )
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        server.shutdown()


def start_with(mirror, *words, before="", **options):
    """The command line in a process whose official SVHN is the mirror's."""
    script = f"""
import dataclasses
from sr_jax import main
from sr_jax.data import builtin, download
downloads = [download.Download(*d) for d in {mirror.downloads}]
builtin.SETS["svhn"] = dataclasses.replace(builtin.SETS["svhn"], downloads=downloads)
{before}
main.main()
"""
    return start("--config=configs/svhn_sr.py", *words, python=("-c", script), **options)


@pytest.mark.slow
@without_tensorflow
def test_the_headline_command_downloads_once_for_two_runs(mirror, tmp_path):
    both = [
        start_with(mirror, *flags({"model.head": "avgpool"}), *more, cwd=tmp_path)
        for more in ([], ["--workdir=second"])
    ]
    assert all("accuracy" in finish(process).out for process in both)
    assert mirror.requests == ["/train_32x32.mat", "/test_32x32.mat"]
    assert Run(tmp_path / "runs/svhn_sr").data_info().official is True
    assert Run(tmp_path / "runs/svhn_sr").status() == Run(tmp_path / "second").status()


@pytest.mark.slow
def test_killed_while_preparing(mirror, tmp_path):
    stall = """
import time
from sr_jax.data.tfds import prepared
records_of = prepared.records_of
def stalling(columns):
    yield next(records_of(columns))
    open("stalled", "w").close()
    time.sleep(100)
prepared.records_of = stalling
"""
    kill_when(start_with(mirror, before=stall, cwd=tmp_path), (tmp_path / "stalled").exists)
    assert any((tmp_path / "cache").rglob("*incomplete*"))
    assert load("svhn").info.examples == {"train": 72, "validation": 8, "test": 20}
    assert not any((tmp_path / "cache").rglob("*incomplete*"))


@pytest.mark.parametrize(
    ("fault", "cause"), [("checksum", "checksum"), ("cut", "connection was cut")]
)
def test_a_failed_download_leaves_nothing_half_prepared(mirror, tmp_path, fault, cause):
    mirror.fault = fault
    message = refusal("--config=svhn_sr", f"--workdir={tmp_path / 'run'}")
    assert all(part in message for part in (cause, "test_32x32.mat", "data.path"))
    assert [p.name for p in (tmp_path / "cache").rglob("[!.]*") if p.is_file()] == [
        "train_32x32.mat"
    ]
    mirror.fault = None
    assert load("svhn").info.official is True
    assert mirror.requests.count("/train_32x32.mat") == 1


def test_with_no_network_the_message_says_where_the_files_are(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        changes = {
            "data.mirror": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "data.cache": tmp_path,
        }
        message = refusal("--config=smallnorb_sr", f"--workdir={tmp_path / 'run'}", *flags(changes))
    assert all(
        part in message
        for part in (
            "no network",
            "data.path",
            *(d.url for d in builtin.SETS["smallnorb"].downloads),
        )
    )


def png(image):
    out = io.BytesIO()
    Image.fromarray(image).save(out, "png")
    out.seek(0)
    return out


def prepare_as_stock(root, set_name, features, rows):
    """A shuffled set of PNGs, as a stock builder leaves it."""

    class Stock(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = set_name, tfds.core.Version("3.0.2")

        def _info(self):
            return prepared.OfflineInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {split: self._generate_examples(some) for split, some in rows.items()}

        def _generate_examples(self, some):
            yield from enumerate(some)

    options = tfds.download.DownloadConfig(try_download_gcs=False)
    Stock(data_dir=root, file_format="array_record").download_and_prepare(download_config=options)


@pytest.fixture
def stock_cifar(tmp_path):
    pytest.importorskip("array_record")
    images, labels = formats.write_cifar(tmp_path / "files")
    rows = [{"id": f"x_{i:05}", "image": png(images[i]), "label": labels[i]} for i in range(60)]
    features = {
        "id": tfds.features.Text(),
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(names=builtin.SETS["cifar10"].info.classes),
    }
    prepare_as_stock(
        tmp_path / "cache", "cifar10", features, {"train": rows[:50], "test": rows[50:]}
    )
    return tmp_path / "cache"


def test_a_stock_set_is_used_in_the_original_order(stock_cifar, tmp_path):
    assert load("cifar10", cache=stock_cifar).info == load("cifar10", tmp_path / "files").info


def test_any_tfds_set(stock_cifar, tmp_path):
    dataset = load("custom", name="tfds:cifar10", cache=stock_cifar)
    assert dataset.info.classes == builtin.SETS["cifar10"].info.classes
    ours = load("cifar10", tmp_path / "files").splits["test"]
    assert {(x.tobytes(), y) for x, y in zip(*dataset.splits["test"], strict=True)} == {
        (x.tobytes(), y) for x, y in zip(*ours, strict=True)
    }


def test_a_resized_tfds_image_is_known_by_its_original_pixels(stock_cifar):
    whole, small = (
        stock.source("cifar10", str(stock_cifar), size, "stretch", rules.CURRENT).read()
        for size in (None, (8, 8))
    )
    assert small.images.shape == (60, 8, 8, 3)
    assert small.keys.tolist() == [image_key(image) for image in whole.images]


@without_tensorflow
def test_an_unprepared_tfds_set_names_the_extra(tmp_path):
    assert "`tensorflow` extra" in refusal(
        "plan", "--config=custom_sr", "--config.data.name=tfds:mnist"
    )


def test_stock_smallnorb_gives_the_original_views_and_objects(tmp_path):
    pytest.importorskip("array_record")

    def rows():
        for index, (elevation, azimuth) in enumerate(formats.VIEWS):
            cameras = {key: png(np.full((96, 96), index, np.uint8)) for key in ("image", "image2")}
            labels = {
                "label_category": index % 5,
                "label_elevation": elevation,
                "label_azimuth": azimuth // 2,
            }
            yield {**cameras, **labels, "instance": index // 5 % 5}

    features = {key: tfds.features.Image(shape=(96, 96, 1)) for key in ("image", "image2")}
    features |= dict.fromkeys(
        ("label_category", "label_elevation", "label_azimuth", "instance"), np.int32
    )
    prepare_as_stock(tmp_path, "smallnorb", features, {"train": rows(), "test": rows()})
    table = sources.read_table("smallnorb", builtin.SETS["smallnorb"], None, str(tmp_path), None)
    indices = table.images[:, 0, 0, 0].astype(int)
    np.testing.assert_array_equal(table.views, np.array(formats.VIEWS)[indices])
    np.testing.assert_array_equal(table.groups, 10 * (indices % 5) + indices // 5 % 5)


def test_mnist_in_torchvisions_layout_beside_a_look_alike(tmp_path):
    formats.write_mnist(tmp_path / "FashionMNIST/raw", seed=1)
    images, labels = formats.write_mnist(tmp_path / "MNIST/raw")
    dataset = load("mnist", tmp_path, validation_fraction=0)
    np.testing.assert_array_equal(dataset.splits["train"].images[..., 0], images[:40])
    np.testing.assert_array_equal(dataset.splits["test"].labels, labels[40:])
    assert dataset.info.official is False


@pytest.mark.slow
def test_the_real_mnist(shared):
    dataset = load("mnist", shared / "data/mnist", validation_fraction=0)
    images, labels = dataset.splits["train"]
    assert (dataset.info.official, dataset.info.examples) == (
        True,
        builtin.SETS["mnist"].info.examples,
    )
    assert (labels[:5].tolist(), dataset.splits["test"].labels[:5].tolist()) == (
        [5, 0, 4, 1, 9],
        [7, 2, 1, 0, 4],
    )
    assert (images.mean() / 255, images.std() / 255) == pytest.approx(
        dataset.info.mean + dataset.info.std, abs=1e-4
    )
