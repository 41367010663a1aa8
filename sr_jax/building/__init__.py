"""Turns a config into objects: a data set, a network and a task.

Training, planning and loading all build them here.

`defaults` works out the fields that depend on others. `experiment` joins `dataset`, `network` and
`task`, and refuses what cannot work.
"""

__all__: list[str] = []
