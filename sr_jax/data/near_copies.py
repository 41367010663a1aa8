"""Finds pictures that were only saved again, rescaled or brightened, although their pixels differ.

An image's signature is a few random projections of its standardised grey thumbnail. The distance
between two signatures estimates that between the thumbnails (Johnson and Lindenstrauss, 1984), and
so few numbers do not show the image.

Being close is not enough, because two handwritten ones can be closer than a photograph and its
JPEG. So a copy must also be much closer than the image's other neighbours are, as in Lowe's ratio
test (2004).
"""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.spatial
from PIL import Image

SIZE = 24
"""The numbers in a signature, each of one byte."""
_THUMBNAIL_SIDE = 16
_SCALE = 32
"""A projection has a standard deviation of 1, so int8 holds four of them."""
_MOST_DISTANCE = 0.15
"""The largest distance between the thumbnails of a picture and its copy, both of length 1."""
_NEIGHBOUR = 8
"""The neighbour that shows how crowded an image's surroundings are.

The nearer ones may be copies too.
"""
_MOST_SHARE_OF_NEIGHBOUR = 0.2
_LARGEST_SIDE = 256
"""A larger picture is first shrunk by Pillow, which is faster."""
_DISTANCES_AT_ONCE = 2**24


def signatures(images: np.ndarray) -> np.ndarray:
    """uint8 [N, H, W, C] -> int8 [N, `SIZE`].

    An image of one colour gets zeros, and is never a near copy.
    """
    count, height, width, channels = images.shape
    weights = [0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels
    grey = images.astype(np.float32) @ np.array(weights, np.float32)
    shrunk = _shrinking(height) @ grey @ _shrinking(width).T
    thumbnails = shrunk.reshape(count, _THUMBNAIL_SIDE**2)
    centred = thumbnails - thumbnails.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    directions = centred / np.where(lengths > 1, lengths, np.inf)
    return np.rint(_SCALE * directions @ _projection()).clip(-127, 127).astype(np.int8)


def signature_of(picture: Image.Image) -> np.ndarray:
    """`signatures` of one grey or RGB picture, of any size."""
    if max(picture.size) > _LARGEST_SIDE:
        side = _LARGEST_SIDE // 4
        picture = picture.resize((side, side), Image.Resampling.BOX)
    pixels = np.atleast_3d(np.asarray(picture))
    return signatures(pixels[None])[0]


def pairs(all_signatures: np.ndarray) -> np.ndarray:
    """[P, 2]: the rows of the signatures that are near copies of each other.

    Chains of pairs join all copies.
    """
    distinct, first_rows, inverse = np.unique(
        all_signatures, axis=0, return_index=True, return_inverse=True
    )
    links = []
    for row, index in enumerate(inverse.ravel()):
        if distinct[index].any():  # An image of one colour has only zeros, and no near copies.
            links.append((row, first_rows[index]))
    for one, other in _matches(distinct, distinct, skip=1):
        links.append((first_rows[one], first_rows[other]))
    linked = np.array(links, int).reshape(-1, 2)
    return linked[linked[:, 0] != linked[:, 1]]


def are_among(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """bool [N]: whether each of the signatures `queries` has a near copy in `known`."""
    has_copy = np.zeros(len(queries), bool)
    for row, _ in _matches(queries, np.unique(known, axis=0), skip=0):
        has_copy[row] = True
    return has_copy


def _matches(queries: np.ndarray, known: np.ndarray, skip: int) -> Iterator[tuple[int, int]]:
    """Yields pairs of a query's row and the row of a near copy in `known`.

    With a `skip` of 1, each query is itself in `known`.
    """
    if len(known) < skip + 2:  # There is no neighbour to compare with.
        return
    radius = _MOST_DISTANCE * _SCALE * SIZE**0.5
    candidates = np.flatnonzero(_has_any_within(radius, queries, known, skip) & queries.any(axis=1))

    points = known.astype(np.float32)
    squares = (points**2).sum(axis=1)
    neighbour = min(skip + _NEIGHBOUR, len(known)) - 1
    block_count = 1 + len(candidates) * len(known) // _DISTANCES_AT_ONCE
    for rows in np.array_split(candidates, block_count):
        block = queries[rows].astype(np.float32)
        squared_distances = (block**2).sum(axis=1, keepdims=True) + squares - 2 * block @ points.T
        crowding = np.partition(squared_distances, neighbour, axis=1)[:, neighbour, None]
        limits = np.minimum(radius**2, _MOST_SHARE_OF_NEIGHBOUR**2 * crowding)
        for index, other in np.argwhere(squared_distances <= limits):
            yield rows[index], other


def _has_any_within(radius: float, queries: np.ndarray, known: np.ndarray, skip: int) -> np.ndarray:
    """bool [N]: whether each query has more than `skip` rows of `known` within `radius`.

    A tree answers this quickly, though it would be slow to find far neighbours.
    """
    # A tree cuts along the axes, so it does best on the principal ones. Distances stay the same.
    _, axes = np.linalg.eigh(np.cov(known, rowvar=False))
    tree = scipy.spatial.KDTree(known @ axes, leafsize=32, balanced_tree=False)
    bound = radius + 1e-6  # The rotation rounds.
    distances, _ = tree.query(queries @ axes, [skip + 1], distance_upper_bound=bound)
    return np.isfinite(distances[:, 0])


@functools.lru_cache(maxsize=1024)
def _shrinking(side: int) -> np.ndarray:
    """The matrix [thumbnail's side, side] that resizes one axis of an image."""
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    return np.asarray(identity.resize((side, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR))


@functools.cache
def _projection() -> np.ndarray:
    """The random matrix that turns a thumbnail into a signature.

    Stored signatures depend on these numbers. NumPy never changes RandomState's stream.
    """
    return np.random.RandomState(0).standard_normal((_THUMBNAIL_SIDE**2, SIZE)).astype(np.float32)
