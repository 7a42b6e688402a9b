"""Marks the collectives that float8comm itself issues, which have chosen their format already."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from float8comm.tracking import TrafficMeter


class _Depth(threading.local):
    value = 0


depth = _Depth()


@contextmanager
def own_calls() -> Iterator[None]:
    depth.value += 1
    try:
        yield
    finally:
        depth.value -= 1


@contextmanager
def sending_exact(operation: str, nbytes: int) -> Iterator[None]:
    """Surrounds a call of PyTorch's own collective, for which ``track()`` counts these bytes."""
    TrafficMeter(operation).add(nbytes, 1.0)
    with own_calls():
        yield
