"""Writes small files in the data sets' real formats."""

import gzip
import itertools
import pickle
import tarfile

import numpy as np
import scipy.io

from sr_jax.data.builtin import cifar10, smallnorb


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_cifar(folder, form="bin", seed=0):
    """Six batches of ten. Returns all 60 images and labels, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = pixels(60, 32, 32, 3, seed=seed), np.arange(60) * 7 % 10
    for name, x, y in zip(cifar10.BATCHES, np.split(images, 6), np.split(labels, 6), strict=True):
        planes = x.transpose(0, 3, 1, 2).reshape(10, -1)
        if form == "bin":
            (folder / f"{name}.bin").write_bytes(
                np.column_stack([y.astype(np.uint8), planes]).tobytes()
            )
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": y.tolist()}, 2))
    return images, labels


def pack(folder, archive):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return archive


def write_svhn(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 80), ("test", 20)):
        content = {
            "X": pixels(32, 32, 3, count, seed=count),
            "y": (np.arange(count, dtype=np.uint8) % 10 + 1)[:, None],
        }
        scipy.io.savemat(folder / f"{split}_32x32.mat", content)
    return folder


VIEWS = list(itertools.product(range(9), range(0, 36, 2)))
"""Every (elevation, azimuth) of smallNORB."""


def write_smallnorb(folder, suffix="", views=VIEWS):
    """One pair for each of `views`. The 25 objects of a split take turns.

    An image's grey level is the index of its view.
    """
    folder.mkdir(parents=True, exist_ok=True)
    numbers = np.arange(len(views))
    arrays = {
        "dat": np.broadcast_to(
            numbers.astype(np.uint8)[:, None, None, None], (len(views), 2, 96, 96)
        ),
        "cat": (numbers % 5).astype("<i4"),
    }
    for stem, instances in ((smallnorb.TRAIN, (4, 6, 7, 8, 9)), (smallnorb.TEST, (0, 1, 2, 3, 5))):
        arrays["info"] = np.array(
            [(instances[i // 5 % 5], *view, 1) for i, view in enumerate(views)], "<i4"
        )
        for kind, array in arrays.items():
            header = [
                0x1E3D4C55 if kind == "dat" else 0x1E3D4C54,
                array.ndim,
                *array.shape,
                *[1] * (3 - array.ndim),
            ]
            content = np.array(header, "<i4").tobytes() + array.tobytes()
            (folder / f"{stem}-{kind}.mat{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )
    return folder


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_mnist(folder, seed=0):
    """Forty training images, then ten for testing. Returns all of them, and their labels."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = pixels(50, 28, 28, seed=seed), np.arange(50, dtype=np.uint8) % 10
    for stem, rows in (("train", slice(40)), ("t10k", slice(40, None))):
        (folder / f"{stem}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[rows])))
        (folder / f"{stem}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels[rows])))
    return images, labels
