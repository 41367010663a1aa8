"""Each routing, forward and backward, written as the passes that `skeleton` defines."""

__all__: list[str] = []
