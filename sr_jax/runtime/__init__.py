"""The machine: devices and hosts, process settings, the console, and files and their locks."""

import lazy_loader

__all__ = ["process"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, __all__)
