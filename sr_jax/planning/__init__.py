"""What is decided before a task is trained: its cost, whether it fits, and how it computes on this
machine.
"""

__all__: list[str] = []
