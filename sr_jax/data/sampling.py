"""Chooses rows of a table: a share to hold out, a fold, a sample, or an order."""

import collections
import math

import numpy as np

from sr_jax.runtime import console

TEST, VALIDATION, ORDER, SAMPLE = range(4)
"""Each use of the seed has a stream of random numbers of its own."""

_Counts = collections.Counter[int]
"""The number of images of each class."""


def permutation(count: int, *seed: int) -> np.ndarray:
    """A random order of `count` rows.

    NumPy never changes RandomState's stream, so a seed always gives the same one.
    """
    return np.random.RandomState(seed).permutation(count)


def epoch_order(examples: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """The rows of each step of an epoch, [steps, batch_size].

    A partial last batch is dropped. A set smaller than one batch is repeated to fill it.
    """
    order = permutation(examples, seed, ORDER, epoch)
    steps = max(1, examples // batch_size)
    return np.resize(order, (steps, batch_size)).astype(np.int32)


def hold_out(
    labels: np.ndarray, clusters: np.ndarray, wanted: np.ndarray, spare: np.ndarray
) -> np.ndarray:
    """Holds out whole clusters, so that each class gives about the wanted number of images.

    Where the `spare` clusters allow it, each class gives at least one image.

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
    targets = wanted.tolist()
    clusters_left = spare.tolist()
    held = [0] * len(targets)
    taken = set()

    def take(cluster: int) -> None:
        if all(clusters_left[label] > 0 for label in contents[cluster]):
            taken.add(cluster)
            for label, count in contents[cluster].items():
                held[label] += count
                clusters_left[label] -= 1

    def change_of_error(label: int, count: int) -> float:
        """How much `count` more images add to a class's error, as a share of its target."""
        error = held[label] - targets[label]
        return (abs(error + count) - abs(error)) / targets[label]

    # Take each cluster that brings the classes nearer to their targets.
    for cluster, counts in contents.items():
        if sum(change_of_error(label, count) for label, count in counts.items()) < 0:
            take(cluster)
    # Then give each class that has nothing its smallest cluster.
    for cluster in sorted(contents, key=lambda cluster: contents[cluster].total()):
        if not all(held[label] for label in contents[cluster]):
            take(cluster)
    return np.isin(clusters, list(taken))


def folds_of(labels: np.ndarray, clusters: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Each image's fold, [N], from 0 to `count` − 1.

    A cluster stays whole, and each class is spread evenly. The cluster with the largest shares of
    its classes goes first, to the fold that has least of those classes.

    The images' `keys` [N] break ties, so the folds depend neither on a seed nor on the order of the
    files. Those of scikit-learn's `StratifiedGroupKFold` depend on the order, and may change with
    its version.
    """
    order = np.argsort(keys, kind="stable")
    contents = _contents(labels[order], clusters[order])
    class_sizes = np.bincount(labels).tolist()

    def overlap(counts: _Counts, others: _Counts) -> float:
        """Σ over the classes of the product of the two shares of that class."""
        return math.fsum(
            images * others[label] / class_sizes[label] ** 2 for label, images in counts.items()
        )

    def size_of(cluster: int) -> float:
        return overlap(contents[cluster], contents[cluster])

    in_fold: list[_Counts] = [collections.Counter() for _ in range(count)]
    fold_sizes = [0] * count
    fold_of_cluster = np.zeros(clusters.max() + 1, int)
    for cluster in sorted(contents, key=size_of, reverse=True):
        counts = contents[cluster]
        overlaps = [overlap(counts, others) for others in in_fold]
        # A tie goes to the smallest fold, and then to the first.
        _, _, fold = min(zip(overlaps, fold_sizes, range(count), strict=True))
        fold_of_cluster[cluster] = fold
        in_fold[fold].update(counts)
        fold_sizes[fold] += counts.total()
    return fold_of_cluster[clusters]


def _contents(labels: np.ndarray, clusters: np.ndarray) -> dict[int, _Counts]:
    """The number of images of each class in each cluster.

    The clusters are in the order of their first images.
    """
    contents: dict[int, _Counts] = collections.defaultdict(collections.Counter)
    for cluster, label in zip(clusters.tolist(), labels.tolist(), strict=True):
        contents[cluster][label] += 1
    return contents


def fair_order(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """An order of the rows in which the first N, for every N, are a fair sample.

    That is a random sample in the classes' proportions. The images' `keys` [N] shuffle each class,
    so the order depends neither on the seed nor on the order of the files.
    """
    by_class = np.lexsort((keys, labels))
    _, sizes = np.unique(labels, return_counts=True)
    # Each class is spread evenly from 0 to 1, and then all are merged.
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
    kept = len(np.unique(labels[rows]))
    classes = len(np.unique(labels))
    # Only a split that keeps the order of its files can be sorted by class.
    is_sorted = (np.diff(labels) >= 0).all()
    if is_sorted and kept < min(classes, len(rows)):
        console.warn(
            f"{prefix}limit={limit} leaves only {kept} of the {classes} classes in {what}, which "
            f"are sorted by class. Use {prefix}sample={limit}, which keeps the classes' "
            "proportions."
        )
    return rows


def _stratified(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` random rows in the classes' proportions, in ascending order.

    Each class gets the whole part of its share, and the classes with the largest remainders get one
    row more.
    """
    random = np.random.RandomState((seed, SAMPLE))
    shuffled = random.permutation(len(labels))
    _, sizes = np.unique(labels, return_counts=True)
    shares, remainders = np.divmod(sizes * count, len(labels))
    by_remainder = np.lexsort((random.permutation(len(sizes)), -remainders))
    shares[by_remainder[: count - shares.sum()]] += 1

    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_chosen = _place_in_class(sizes) < np.repeat(shares, sizes)
    return np.sort(by_class[is_chosen])


def _place_in_class(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each class, for rows that are sorted by class."""
    class_starts = np.cumsum(sizes) - sizes
    return np.arange(sizes.sum()) - np.repeat(class_starts, sizes)
