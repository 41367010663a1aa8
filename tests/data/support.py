"""Lays scikit-learn's digits out as people keep their images."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import sr_jax
from sr_jax import config, data
from sr_jax.data.rules import CURRENT
from sr_jax.runs.upgrade import EARLIER_CONVENTIONS

_DIGITS = load_digits()
X, Y = np.rint(_DIGITS.images * 255 / 16).astype(np.uint8), _DIGITS.target
NAMES = ("zero", "one", "two")
RULES = {rules.version: rules for rules in (CURRENT, *(x.data_rules for x in EARLIER_CONVENTIONS))}


def _config(path, seed, fields):
    return config.load(
        "custom_sr",
        {"data.path": path, "seed": seed, **{f"data.{k}": v for k, v in fields.items()}},
    )


def load(path, seed=0, strict=True, **fields):
    return data.load(_config(path, seed, fields), strict)


def read(path, earlier_release=False, **fields):
    """The classes and the table, before it is split.

    A run of an earlier release exists, so it is not strict.
    """
    rules = RULES[1] if earlier_release else CURRENT
    source = data.open_source(_config(path, 0, fields), not earlier_release, rules=rules)
    return source.info.classes, source.read()


def rows_of(path, **fields):
    """The set of (index in `X`, class, split) of a data set of digits."""
    names, table = read(path, **fields)
    index = {pixels.tobytes(): row for row, pixels in enumerate(X)}
    return {(index[x.tobytes()], names[y], split) for x, y, split in zip(*table[:3], strict=True)}


def refused(path, *parts, **fields):
    """The message that the data is refused with, which has all of `parts`."""
    with pytest.raises(sr_jax.UserError) as caught:
        load(path, **fields)
    assert not [part for part in parts if part not in str(caught.value)], caught.value
    return str(caught.value)


def put(folder, label, first=0, count=10, suffix=".png", change=lambda x: x):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(first, first + count):
        Image.fromarray(change(X[np.flatnonzero(label == Y)[index]])).save(
            folder / f"{3 * index + label:03}{suffix}"
        )


def classes(root, *splits, inner="", names=NAMES, **options):
    """Ten images of each class in each split. The nth split always has the same ones."""
    for number, split in enumerate(splits or [""]):
        for label, name in enumerate(names):
            put(Path(root, split, name, inner), label, 10 * number, **options)
    return root


def flat(folder, first=0):
    """The images of `classes` in one folder. Returns (file name, class) for each."""
    for label in range(3):
        put(folder, label, first)
    return [(f"{number:03}.png", NAMES[number % 3]) for number in range(3 * first, 3 * first + 30)]


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def save(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, **options)


def photographs(count, side=32, seed=0):
    """uint8 [count, side, side, 3]: smooth pictures of many colours, all different."""
    coarse = np.random.default_rng(seed).integers(30, 226, (count, 6, 6, 3), np.uint8)
    enlarged = (Image.fromarray(x).resize((side, side), Image.Resampling.BICUBIC) for x in coarse)
    return np.stack([np.asarray(image) for image in enlarged])
