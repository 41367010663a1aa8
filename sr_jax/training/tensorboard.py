"""TensorBoard events, in one small file for each epoch.

A bucket cannot append, and an epoch that is trained again after a kill simply replaces its file.
"""

import struct
import time

from etils import epath

from sr_jax import config
from sr_jax.runtime import storage
from sr_jax.types import Json


def write_epoch(folder: epath.Path, record: Json) -> None:
    """Writes every number in an epoch's record as a scalar."""
    from tensorboardX.proto.event_pb2 import Event  # noqa: PLC0415  Only training needs it.
    from tensorboardX.record_writer import masked_crc32c  # noqa: PLC0415

    def framed(event: Event) -> bytes:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))

    scalars = Event(wall_time=time.time(), step=record["step"])
    for name, value in config.flatten(record).items():
        if isinstance(value, int | float) and name != "step":
            scalars.summary.value.add(tag=name.replace(".", "/"), simple_value=value)
    content = framed(Event(wall_time=time.time(), file_version="brain.Event:2")) + framed(scalars)
    storage.write(folder / f"events.out.tfevents.{record['epoch']:010d}.sr_jax", content)
