"""Fits trained weights to images with another number of channels.

The channels that both have are the first ones.
"""

import numpy as np


def kernel_for(kernel: np.ndarray, channels: int) -> np.ndarray:
    """A first convolution's kernel [K, K, C, F], for images with so many `channels`.

    Each channel keeps its own kernel, so the network still tells colours apart. A grey image gives
    the same result as before.

    >>> kernel_for(np.array([1.0, 2.0, 6.0]).reshape(1, 1, 3, 1), 2).ravel().tolist()
    [4.0, 5.0]
    """
    before = kernel.shape[2]
    if channels == 1:
        return kernel.sum(axis=2, keepdims=True)
    if channels <= before:
        of_missing_channels = kernel[:, :, channels:].sum(axis=2, keepdims=True)
        return kernel[:, :, :channels] + of_missing_channels / channels
    for_new_channels = kernel.mean(axis=2, keepdims=True).repeat(channels - before, axis=2)
    return np.concatenate([kernel, for_new_channels], axis=2) * (before / channels)


def statistic_for(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """A mean or a standard deviation for each of so many `channels`.

    Grey, and any new channel, gets the average.
    """
    average = float(np.mean(values))
    if channels == 1:
        return (average,)
    return (*values, *[average] * channels)[:channels]
