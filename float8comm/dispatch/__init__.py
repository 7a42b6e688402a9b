"""What each PyTorch operator does to a ``Float8CommTensor``. Importing this registers it."""

from float8comm.dispatch import aten, collectives, views

__all__ = ["aten", "collectives", "views"]
