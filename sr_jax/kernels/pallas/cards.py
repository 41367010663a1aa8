"""What the GPU kernels need to know about the card that they are compiled for."""

from typing import NamedTuple

# The shared memory that the compiler and the driver add to each program's own.
RESERVED_BYTES = 3 << 10


class Card(NamedTuple):
    """An NVIDIA GPU."""

    has_kernels: bool  # It is from the Ampere generation or later.
    # It has the copy engine of Hopper and Blackwell. Older cards copy with `cp.async`.
    has_tma: bool
    has_wgmma: bool  # It has Hopper's matrix product. Older and newer cards use `mma`.
    sms: int  # The number of streaming multiprocessors.
    shared: int  # The bytes of shared memory on each of them.


def current() -> Card:
    """JAX's default device. As in Mosaic GPU itself, a device that is no GPU counts as an H100."""
    # (It imports part of Pallas, which loads slowly.)
    from jax.extend import backend  # noqa: PLC0415

    device = backend.get_default_device()
    if not hasattr(device, "compute_capability"):
        return Card(True, True, True, 132, 228 << 10)
    if device.compute_capability.startswith("gfx"):  # These are AMD's cards.
        return Card(False, False, False, 0, 0)
    major = int(device.compute_capability.partition(".")[0])
    return Card(
        major >= 8,
        major >= 9,
        major == 9,
        device.core_count,
        device.shared_memory_per_block_optin + 1024,
    )
