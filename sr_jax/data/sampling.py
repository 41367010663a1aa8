"""Chooses rows of a table: a share to hold out, a sample, or an order in which the first rows are a
fair sample.
"""

import collections
import math

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from sr_jax.runtime import console

TEST, VALIDATION, ORDER, SAMPLE = range(4)
"""Each use of the seed has a stream of random numbers of its own."""


def permutation(count: int, *seed: int) -> np.ndarray:
    """A random order of `count` rows.

    NumPy never changes RandomState's stream, so a seed always gives the same one.
    """
    return np.random.RandomState(seed).permutation(count)


def clusters_of(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """A number for each image, [N].

    Images have the same number if a chain of copies and shared groups joins them.

    Args:
      keys: [N, K]. Two images that share any key are copies.
      groups: [N], or None.
    """
    links: np.ndarray = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
    if groups is not None:
        links = np.column_stack([links, keys.size + np.unique(groups, return_inverse=True)[1]])
    edges = (np.repeat(links[:, 0], links.shape[1]), links.ravel())
    graph = scipy.sparse.coo_array(
        (np.ones(links.size, bool), edges), shape=(keys.size + len(keys),) * 2
    )
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][links[:, 0]]


def hold_out(
    labels: np.ndarray, clusters: np.ndarray, wanted: np.ndarray, spare: np.ndarray
) -> np.ndarray:
    """Holds out whole clusters, so that each class gives about the wanted number of images, and at
    least one.

    scikit-learn's `StratifiedGroupKFold` takes only shares of 1/k, and may draw another split in a
    later version.

    Args:
      labels, clusters: [N], of the images that may be held out. Clusters are considered in this
        order.
      wanted: [classes], the number of images to hold out.
      spare: [classes], the largest number of clusters that each class can give away.

    Returns:
      bool [N].
    """
    contents = _contents(labels, clusters)
    targets, held, left, taken = wanted.tolist(), [0] * len(wanted), spare.tolist(), set()

    def take(cluster: int) -> None:
        if all(left[label] > 0 for label in contents[cluster]):
            taken.add(cluster)
            for label, count in contents[cluster].items():
                held[label] += count
                left[label] -= 1

    # Take each cluster that brings the classes nearer to their targets.
    for cluster, counts in contents.items():
        if (
            sum(
                (abs(held[c] + n - targets[c]) - abs(held[c] - targets[c])) / targets[c]
                for c, n in counts.items()
            )
            < 0
        ):
            take(cluster)
    # Then fill the empty classes.
    for cluster in sorted(contents, key=lambda cluster: contents[cluster].total()):
        if not all(held[label] for label in contents[cluster]):
            take(cluster)
    return np.isin(clusters, list(taken))


def folds_of(labels: np.ndarray, clusters: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Each image's fold, [N], from 0 to `count` − 1.

    A cluster stays whole, and each class is spread evenly.

    The cluster with the largest shares of its classes goes first, to the fold that has least of
    those classes. The images' `keys` [N] break ties, so the folds depend neither on a seed nor on
    the order of the files. Those of scikit-learn's `StratifiedGroupKFold` depend on the order, and
    may change with its version.
    """
    order, sizes = np.argsort(keys, kind="stable"), np.bincount(labels).tolist()
    contents, fold_of = _contents(labels[order], clusters[order]), np.zeros(clusters.max() + 1, int)
    held, totals = [[0] * len(sizes) for _ in range(count)], [0] * count

    def overlap(
        counts: collections.Counter[int], others: collections.Counter[int] | list[int]
    ) -> float:
        return math.fsum(n * others[label] / sizes[label] ** 2 for label, n in counts.items())

    for cluster, counts in sorted(contents.items(), key=lambda item: -overlap(item[1], item[1])):
        fold_of[cluster] = fold = min(
            (overlap(counts, held[f]), totals[f], f) for f in range(count)
        )[2]
        totals[fold] += counts.total()
        for label, n in counts.items():
            held[fold][label] += n
    return fold_of[clusters]


def _contents(labels: np.ndarray, clusters: np.ndarray) -> dict[int, collections.Counter[int]]:
    """The number of images of each class in each cluster.

    The clusters are in the order of their first images.
    """
    contents: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for cluster, label in zip(clusters.tolist(), labels.tolist(), strict=True):
        contents[cluster][label] += 1
    return contents


def fair_order(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """An order of the rows in which the first N, for every N, are a random sample in the classes'
    proportions.

    The images' `keys` [N] shuffle each class, so the order depends neither on the seed nor on the
    order of the files.
    """
    by_class, sizes = np.lexsort((keys, labels)), np.unique(labels, return_counts=True)[1]
    position = (_place_in_class(sizes) + 0.5) / np.repeat(sizes, sizes)
    return by_class[np.lexsort((keys[by_class], position))]


def choose_rows(
    labels: np.ndarray,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    *,
    prefix: str = "--",
    what: str = "the images",
) -> np.ndarray:
    """The rows that a limit or a sample leaves, in ascending order.

    Args:
      labels: [N].
      limit: how many rows to take from the start.
      sample: how many rows to draw. Each class gets its share, to within one row.
      seed: of the sample.
      prefix: what messages put before `limit` and `sample`, such as `data.`.
      what: what messages call the rows.
    """
    labels = np.asarray(labels)
    if sample is not None and sample < len(labels):
        return _stratified(labels, sample, seed)
    rows = np.arange(len(labels))[:limit]
    kept, classes = len(np.unique(labels[rows])), len(np.unique(labels))
    # Runs of earlier releases keep their splits, and those can be sorted by class.
    if kept < min(classes, len(rows)) and (np.diff(labels) >= 0).all():
        console.warn(
            f"{prefix}limit={limit} leaves only {kept} of the {classes} classes in {what}, which "
            f"are sorted by class. Use {prefix}sample={limit}, which keeps the classes' "
            "proportions."
        )
    return rows


def _stratified(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each class gets the whole part of its share, and the classes with the largest remainders get
    one row more.
    """
    random = np.random.RandomState((seed, SAMPLE))
    shuffled = random.permutation(len(labels))
    sizes = np.unique(labels, return_counts=True)[1]
    shares, remainders = np.divmod(sizes * count, len(labels))
    shares[np.lexsort((random.permutation(len(sizes)), -remainders))[: count - shares.sum()]] += 1
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return np.sort(by_class[_place_in_class(sizes) < np.repeat(shares, sizes)])


def _place_in_class(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each class, for rows that are sorted by class."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
