"""What makes two images the same in a test: being copies, variants, or of one group.

All of it is kept as hashes, so that a record of a run's images shows neither their pixels nor their
names.
"""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from sr_jax.data import near_copies
from sr_jax.data.disk_images import blocks, remembered
from sr_jax.data.rules import Rules
from sr_jax.data.types import Table

NO_KEY = 0
IDENTITY = np.dtype(
    [
        ("stored", "<u8"),  # The key of the pixels that the run holds.
        ("original", "<u8"),  # The key of the pixels before they were resized.
        ("group", "<u8"),
        # The key of the class and the file's name, without any mark of a variant.
        ("origin", "<u8"),
        ("is_variant", "?"),
        ("signature", "i1", near_copies.SIZE),
    ]
)
"""One image's identity. A key that it lacks is `NO_KEY`."""

THOUSANDS = re.compile(r"[1-9]\d{0,2}([ .,'’]\d{3})+")
"""A whole number with separators of thousands."""

_CHANGE = (
    r"aug|augment(?:ed|ation)?|flip(?:ped)?|[hv]flip|flip[hv]|mirror(?:ed)?|rot(?:ate|ated)?|copy"
)
_VARIANT_NAMES = (
    # Roboflow's names, such as cat7_jpg.rf.0a1b2c3d4e5f
    re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]{8,}", re.IGNORECASE),
    # Augmentor's names
    re.compile(r".*?_original_(.+)\.\w+_[0-9a-f-]{36}", re.IGNORECASE),
    # cat7_flip_rot90, cat7 - Copy (2)
    re.compile(rf"(.+?)(?:[ _-]+(?:{_CHANGE})[ _(-]*\d*\)?)+", re.IGNORECASE),
    # aug_3_cat7, Copy of cat7
    re.compile(rf"(?:copy of |(?:{_CHANGE})(?:[_-]?\d+)?[_-])(.+)", re.IGNORECASE),
)
"""In each pattern, the first group is the name of the picture that the file was made from."""


def is_grey(pixels: np.ndarray) -> bool:
    """Whether all channels of an image, [H, W, C], are the same."""
    if pixels.shape[2] == 1:
        return True
    middle_row = pixels[len(pixels) // 2]  # It settles the question quickly for most colour images.
    return all((part[..., 1:] == part[..., :-1]).all() for part in (middle_row, pixels))


def image_key(pixels: np.ndarray) -> int:
    """A 64-bit hash of an image, uint8 [H, W, C], that its copies share.

    Grey is the same in one channel or three.
    """
    if pixels[0, 0, 0] == pixels[0, 0, -1] and is_grey(pixels):
        pixels = pixels[..., :1]
    digest = hashlib.sha256(np.array(pixels.shape, "<i4").data)
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8], "little")


def text_key(*words: object) -> int:
    """A 64-bit hash of some values that have a stable `repr`."""
    return int.from_bytes(hashlib.sha256(ascii(words).encode()).digest()[:8], "little")


def group_key(group: object) -> int:
    """The key of a group, however it is spelt.

    >>> group_key("P 007") == group_key("p7") != group_key("p70")
    True
    """
    spelling = unicodedata.normalize("NFKC", str(group)).casefold()
    # A spreadsheet may show 1234 as 1,234 or 1.234, and it or an array may hold 7 as 7.0.
    if THOUSANDS.fullmatch(spelling):
        spelling = re.sub(r"\D", "", spelling)
    spelling = re.sub(r"^(\d+)\.0+$", r"\1", spelling)
    words = re.findall(r"\d+|[^\W\d_]+", spelling) or [spelling]
    return text_key("group", *(word.lstrip("0") for word in words))


def original_name(stem: str) -> str | None:
    """The name of the picture that a file is named as a variant of, or None.

    >>> original_name("cat7_jpg.rf.0a1b2c3d4e5f"), original_name("cat7_flip"), original_name("cat7")
    ('cat7', 'cat7', None)
    """
    for pattern in _VARIANT_NAMES:
        match = pattern.fullmatch(stem)
        if match:
            return original_name(match[1]) or match[1]
    return None


def identities_of(table: Table, classes: Sequence[str]) -> np.ndarray:
    """The `IDENTITY` of each row of a table, [N]."""
    images = table.images

    def stored_keys() -> np.ndarray:
        every_image = itertools.chain.from_iterable(blocks(images))
        return np.fromiter(map(image_key, every_image), np.uint64)

    identities = np.zeros(len(images), IDENTITY)
    identities["stored"] = remembered(images, "keys", stored_keys)
    identities["original"] = identities["stored"] if table.keys is None else table.keys
    if table.signatures is None:
        signatures = [near_copies.signatures(block) for block in blocks(images)]
        identities["signature"] = np.concatenate(signatures)
    else:
        identities["signature"] = table.signatures
    if table.groups is not None:
        groups, numbers = np.unique(table.groups, return_inverse=True)
        group_keys = np.array([group_key(group) for group in groups], np.uint64)
        identities["group"] = group_keys[numbers]
    if table.places is not None and table.places.dtype == object:  # The images are files.
        for row, (path, label) in enumerate(zip(table.places, table.labels, strict=True)):
            stem = PurePosixPath(path).stem
            original = original_name(stem)
            identities["origin"][row] = text_key("file", classes[label], original or stem)
            identities["is_variant"][row] = original is not None
    return identities


def clusters_of(identities: np.ndarray, table: Table, rules: Rules) -> np.ndarray:
    """A number for each image, [N].

    Images have the same number if a chain of copies, variants and groups joins them.
    """
    rows = np.arange(len(identities))
    pixel_keys = np.concatenate([identities["stored"], identities["original"]])
    links = [_sharing(pixel_keys, np.tile(rows, 2))]
    if table.groups is not None:
        groups = identities["group"] if rules.keeps_variants_together else table.groups
        links.append(_sharing(groups, rows))
    if rules.keeps_variants_together:
        # Files in different folders often share a name, which means nothing unless one is marked as
        # a variant.
        origins = identities["origin"]
        has_variants = np.isin(origins, origins[identities["is_variant"]])
        links.append(_sharing(origins[has_variants], rows[has_variants]))
        near = near_copies.pairs(identities["signature"])
        # In a set of parts with and without a small defect, images of two classes may be nearly the
        # same.
        is_of_one_class = table.labels[near[:, 0]] == table.labels[near[:, 1]]
        links.append(near[is_of_one_class])

    starts, ends = np.concatenate(links).T
    edges = np.ones(len(starts), bool)
    graph = scipy.sparse.coo_array((edges, (starts, ends)), shape=(len(rows), len(rows)))
    _, clusters = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return clusters


def _sharing(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[N, 2]: links each of `rows` with the first row that has the same value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.column_stack([rows, rows[first[inverse]]])
