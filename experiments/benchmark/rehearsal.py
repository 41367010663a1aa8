"""Runs a command line on a CPU, arranged as on an accelerator.

It checks results, and says nothing of speed.

    python experiments/benchmark/rehearsal.py --config=cifar10_sr --config.train.recipe=quick --config.train.epochs=1

Many steps go into one call, the host does not look at them, and `auto` measures its candidates, of
which the Pallas kernels are interpreted. The `fast` form is still the CPU's kernels.
"""

from sr_jax import main
from sr_jax.kernels import platforms

if __name__ == "__main__":
    platforms.CPU = platforms.ACCELERATOR
    main.main()
