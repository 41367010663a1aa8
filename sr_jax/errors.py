"""The failures that the command line reports without a traceback."""


class UserError(ValueError):
    """A mistake that the user can fix.

    The message names the cause and the remedy. The exit code is 2.
    """


class RunBusy(UserError):
    """Another process is writing the run."""


class Diverged(FloatingPointError):
    """A loss or a weight became infinite or NaN in training. The exit code is 1."""


class NonFiniteGradient(FloatingPointError):
    """An attack's gradient was not finite, so its failure would say nothing about robustness.

    The exit code is 1.
    """
