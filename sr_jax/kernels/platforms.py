"""What is arranged differently on a CPU and on an accelerator.

None of it changes a result beyond rounding.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    """One platform's choices.

    Attributes:
      block_bytes: the most that a routing layer holds at once of votes, or of votes and their
        gradient.
      most_votes: XLA's form of the paper's routings cuts a batch that has more votes than this.
      steps_per_dispatch: train steps in one compiled call.
      shares_host_memory: reading a result is no transfer, so training may look at it within an
        epoch.
      inference_batch: images in one call when evaluating or attacking.
    """

    block_bytes: int
    most_votes: int
    steps_per_dispatch: int
    shares_host_memory: bool
    inference_batch: int


CPU = Tuning(
    block_bytes=5 << 20,  # A block and its gradient stay in the last-level cache.
    most_votes=2 << 20,
    steps_per_dispatch=1,
    shares_host_memory=True,
    inference_batch=64,
)
ACCELERATOR = Tuning(
    block_bytes=96 << 20,  # Few, large kernels.
    most_votes=1 << 29,  # 2 GiB, and as much for their gradient.
    steps_per_dispatch=64,
    shares_host_memory=False,
    inference_batch=256,
)

_target: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)


def platform() -> str:
    """`cpu`, `gpu` or `tpu`: the one being traced for."""
    return _target.get() or jax.default_backend()


def tuning() -> Tuning:
    """The choices for `platform()`."""
    return CPU if platform() == "cpu" else ACCELERATOR


@contextlib.contextmanager
def tracing_for(name: str) -> Iterator[None]:
    """Makes the choices of another platform, as when lowering for it with `jax.export`."""
    token = _target.set(name)
    try:
        yield
    finally:
        _target.reset(token)
