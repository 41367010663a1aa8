"""What is decided before training: the cost, whether it fits, and how to compute."""

__all__: list[str] = []
