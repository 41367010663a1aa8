"""Records small examples of everything that a release stores.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/pin.py tests/release/COMMIT

What it wrote for a release is never changed.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import sr_jax
from sr_jax import config, data, main
from sr_jax.runs import checkpoints

TINY = {
    "model.backbone": "convnet",
    "model.channels": 2,
    "model.capsules": 2,
    "train.epochs": 3,
    "data.limit": 160,
}
CUSTOM = {"data.name": "custom", "train.batch_size": 8, "model.head": "avgpool"}
UNFINISHED = {
    "sgd_quick": {
        "data.pad": 1,
        "data.flip": True,
        "data.contrast": 0.2,
        "train.learning_rate": 0.02,
    },
    "sgd_paper": {"train.recipe": "paper", "model.head": "avgpool", "train.weight_decay": 0.01},
    "adamw_quick": {"train.optimizer": "adamw", "model.head": "uniform", "train.weight_decay": 0.1},
    "adamw_paper": {"train.optimizer": "adamw", "train.recipe": "paper", "model.head": "avgpool"},
    "folders": {**CUSTOM, "data.path": "data/folders"},
    "arrays": {**CUSTOM, "data.path": "data/arrays.npz"},
}
EVALUATIONS = (
    ["attack", "finished", "--eps=0.3", "--limit=24"],
    [
        "attack",
        "finished",
        "--eps=0.3",
        "--limit=24",
        "--attack=bim",
        "--targeted",
        "--protocol=released",
    ],
    ["audit", "finished", "--eps=16/255", "--limit=24", "--queries=20"],
    ["audit", "finished", "--eps=8/255", "--limit=8"],
)
OWN_PARTS = """import optax

from sr_jax.routing import UniformRouting


class Mine(UniformRouting):
    pass


def adam(learning_rate):
    return optax.adam(learning_rate)
"""
LATER_UNFINISHED = {
    "own_parts": {"model.head": "own_stored:Mine", "train.optimizer": "own_stored:adam"},
    "modern": {
        "train.recipe": "modern",
        "data.pad": 1,
        "data.rotate": 10,
        "train.reconstruction": 0.1,
    },
    "fine_tuned": {
        "model.head": "avgpool",
        "seed": 1,
        "train.init_from": "source",
        "train.freeze": "backbone",
        "train.optimizer": "lion",
        "adversary.eps": 0.05,
        "adversary.steps": 2,
    },
    "copies": {**CUSTOM, "data.path": "data/copies.npz"},
}
LATER_EVALUATIONS = (
    ["attack", "unbroken/own_parts", "--eps=0.3", "--limit=8"],
    ["audit", "source", "--eps=0.5", "--norm=l2", "--limit=8", "--queries=20"],
    ["shift", "source", "--limit=8"],
)
"""These two use what the first release did not have."""
SWEEP = f"""from sr_jax.sweep import Attacks, Audit, Runs


def get_sweep():
    attacks = Attacks("fgsm", 0.3, "corrected", False, limit=16)
    evaluations = [attacks, Audit(8 / 255, 16, ("fgsm", "pgd"))]
    model = { ({**TINY, "model.head": "avgpool"})!r}
    return [Runs(["digits_sr"], [model], 3, (0.1, 0.01), evaluations)]
"""


@contextlib.contextmanager
def interrupted_after(saves):
    """Ends the work inside as Ctrl-C would, once that many checkpoints are written."""
    save, saved = checkpoints.save, []

    def save_and_stop(*arguments):
        save(*arguments)
        saved.append(arguments)
        if len(saved) == saves:
            raise KeyboardInterrupt

    with (
        mock.patch.object(checkpoints, "save", save_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield


def write_data():
    digits = load_digits()
    images, labels = np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target
    for index in np.flatnonzero(labels < 3)[:45]:
        folder = Path(
            "data/folders",
            "test" if index % 4 == 0 else "train",
            ("zero", "one", "two")[labels[index]],
        )
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(folder / f"{index}.png")
    np.savez("data/arrays.npz", x_train=images[:60], y_train=labels[:60])
    Path("data/cifar10").mkdir()
    planes = np.tile(images[:60].repeat(4, 1).repeat(4, 2).reshape(60, -1), 3)
    records = np.split(np.column_stack([labels[:60].astype(np.uint8), planes]), 6)
    for name, batch in zip(
        [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], records, strict=True
    ):
        Path(f"data/cifar10/{name}.bin").write_bytes(batch.tobytes())


def write_unfinished(runs):
    for name, changes in runs.items():
        run_config = config.load("digits_sr", {**TINY, **changes})
        sr_jax.train(run_config, f"unbroken/{name}")
        with interrupted_after(1):
            sr_jax.train(run_config, f"unfinished/{name}")


def write_later_work():
    digits = load_digits()
    images, labels = np.rint(digits.images[:40] * 255 / 16).astype(np.uint8), digits.target[:40] % 2
    Path("data").mkdir()
    np.savez(
        "data/copies.npz",
        images=np.concatenate([images, images[:20]]),
        labels=np.r_[labels, labels[:20]],
    )
    Path("own_stored.py").write_text(OWN_PARTS)
    sys.path.insert(0, str(Path.cwd()))
    sr_jax.train(
        config.load("digits_sr", {**TINY, "model.head": "avgpool", "train.epochs": 8}), "source"
    )
    write_unfinished(LATER_UNFINISHED)
    assert not any(main.run(words) for words in LATER_EVALUATIONS)


def write_stored_work():
    """Into the working directory."""
    write_data()
    data_set = data.load(
        config.load("cifar10_sr", {"data.path": "data/cifar10", "data.cache": "prepared"})
    )
    Path("prepared.json").write_text(json.dumps(data_set.info.fingerprints))
    finished = {
        **TINY,
        "model.channels": 4,
        "model.capsules": 4,
        "train.epochs": 4,
        "data.limit": None,
    }
    sr_jax.train(config.load("digits_sr", finished), "finished")
    assert not any(main.run(words) for words in EVALUATIONS)
    assert main.run(["export", "finished", "exported"]) == 0
    write_unfinished(UNFINISHED)
    Path("sweep.py").write_text(SWEEP)
    assert main.run(["sweep", "sweep.py", "--workdir=whole_sweep"]) == 0
    assert main.run(["sweep", "sweep.py", "--workdir=sweep", "--seeds=1"]) == 0
    with interrupted_after(1):
        main.run(["sweep", "sweep.py", "--workdir=sweep", "--seeds=2"])


def anonymous(member):
    return (
        None
        if member.name.endswith(".lock")
        else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
    )


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    for name, write in (("stored", write_stored_work), ("later", write_later_work)):
        if not (target / f"{name}.tar.xz").exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                write()
                shutil.rmtree("prepared/downloads", ignore_errors=True)
                shutil.rmtree("__pycache__", ignore_errors=True)
                with tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive:
                    archive.add(".", filter=anonymous)
