"""The three passes of `passes.skeleton` as Pallas kernels.

This file imports nothing, because Pallas loads slowly.
"""

__all__: list[str] = []
