"""95% intervals that count independent things: images, or the groups that images belong to.

In every function, `clusters` is [N]. Images with the same number are not independent, because they
are copies, variants, or of one group, such as a patient.
"""

import math

import numpy as np
import scipy.special

Interval = tuple[float, float]

_Z = float(scipy.special.ndtri(0.975))


def student(degrees_of_freedom: float) -> float:
    """The number of standard errors on each side of a 95% interval."""
    return float(scipy.special.stdtrit(degrees_of_freedom, 0.975))


def wilson(share: float, size: float) -> list[float]:
    """Wilson's interval for a share of `size` independent things.

    >>> [round(end, 3) for end in wilson(0.5, 100)]
    [0.404, 0.596]
    """
    denominator = 2 * (size + _Z**2)
    centre = (2 * size * share + _Z**2) / denominator
    half = _Z / denominator * math.sqrt(4 * size * share * (1 - share) + _Z**2)
    return [centre - half if share > 0 else 0.0, centre + half if share < 1 else 1.0]


def of_share(outcomes: np.ndarray, clusters: np.ndarray | None = None) -> list[float]:
    """The interval for the share of `outcomes`, bool [N], that are true."""
    return wilson(float(np.mean(outcomes)), effective_size(outcomes, clusters))


def effective_size(outcomes: np.ndarray, clusters: np.ndarray | None) -> float:
    """How many independent images would give the share p of `outcomes` as precisely as these do.

    It is N divided by the design effect, which G clusters estimate as var(p) / (p (1 − p) / N) ·
    (t_{G−1} / z)², where var(p) comes from the clusters' totals (Korn and Graubard, 1998).

    Only the clusters that have the rarer outcome can show how alike a cluster's images are, and a
    few of them usually show too little. So the estimate is averaged with the worst case, that they
    are all alike, which has the weight of half such a cluster.
    """
    count = len(outcomes)
    if clusters is None:
        return count
    _, sizes = np.unique(clusters, return_counts=True)
    if len(sizes) == count:
        return count

    worst_effect = float(np.sum(sizes**2)) / count
    share = float(np.mean(outcomes))
    variance = _variance_of_mean(outcomes - share, clusters)
    if variance < 1e-12:  # The outcomes show nothing of how alike a cluster is.
        return count / worst_effect

    estimate = variance * count / (share * (1 - share)) * (student(len(sizes) - 1) / _Z) ** 2
    evidence = min(len(np.unique(clusters[outcomes == outcome])) for outcome in (False, True))
    effect = (evidence * estimate + worst_effect / 2) / (evidence + 1 / 2)
    return count / max(effect, 1)


def of_difference(differences: np.ndarray, clusters: np.ndarray, seeds: np.ndarray) -> Interval:
    """The interval for the mean of paired differences, over both the images and the seeds.

    The variance over clusters includes the noise of each seed on each image (Cameron, Gelbach and
    Miller, 2011). So Student's interval over the seeds adds only what exceeds the interval of that
    noise. A few seeds may agree by chance, which is why it keeps its whole factor.

    Args:
      differences: [N], each −1, 0 or 1: one model's outcome on an image, minus the other's.
      clusters: [N]. An image that several seeds were tested on has the same number in all.
      seeds: [N], the seed of the two models.
    """
    _, clusters = np.unique(clusters, return_inverse=True)
    _, seeds = np.unique(seeds, return_inverse=True)
    cluster_count, seed_count = int(clusters.max()) + 1, int(seeds.max()) + 1
    if cluster_count == 1:
        return -1.0, 1.0

    # Each model gets one more image that it wins, as in Bonett and Price (2012). Otherwise the
    # interval would shrink to a point when no image differs.
    for winner, cluster in ((1, cluster_count), (-1, cluster_count + 1)):
        differences = np.append(differences, np.full(seed_count, winner))
        clusters = np.append(clusters, np.full(seed_count, cluster))
        seeds = np.append(seeds, np.arange(seed_count))

    mean = float(np.mean(differences))
    residuals = differences - mean
    squared_half = student(cluster_count - 1) ** 2 * _variance_of_mean(residuals, clusters)
    if seed_count > 1:
        noise = _variance_of_mean(residuals, clusters * seed_count + seeds)
        over_seeds = student(seed_count - 1) ** 2 * _variance_of_mean(residuals, seeds)
        squared_half += max(over_seeds - _Z**2 * noise, 0)
    half = math.sqrt(squared_half)
    return max(mean - half, -1.0), min(mean + half, 1.0)


def _variance_of_mean(residuals: np.ndarray, clusters: np.ndarray) -> float:
    """G / (G − 1) · Σ_g (Σ_{i in g} residual_i)² / N², or 0 if there is only one cluster."""
    _, numbers = np.unique(clusters, return_inverse=True)
    totals = np.bincount(numbers, residuals)
    if len(totals) == 1:
        return 0.0
    return len(totals) / (len(totals) - 1) * float(np.sum(totals**2)) / len(residuals) ** 2
