"""Gradient descent on a network: the optimiser, the compiled step, and epochs on several devices.

It takes objects, and knows nothing of configs or of runs' folders.
"""

from sr_jax.learning.adversary import Adversary
from sr_jax.learning.optimizer import Optimizer
from sr_jax.learning.schedules import Schedule
from sr_jax.learning.task import EpochMetrics, Task
from sr_jax.learning.trainer import Trainer

__all__ = ["Adversary", "EpochMetrics", "Optimizer", "Schedule", "Task", "Trainer"]
