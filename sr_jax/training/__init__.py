"""Trains a run in its folder. Start with `train` in `loop`."""

import lazy_loader

__all__ = ["loop", "plan"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, __all__)
