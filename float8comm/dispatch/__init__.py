"""What each PyTorch operator does to a ``Float8CommTensor``."""

from float8comm.dispatch import aten, collectives, products, views
from float8comm.dispatch.table import dispatch
from float8comm.tensor import Float8CommTensor

__all__ = ["aten", "collectives", "products", "views"]

Float8CommTensor._dispatch = staticmethod(dispatch)
