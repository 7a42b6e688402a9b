"""Marks the collectives that float8comm itself issues, which have chosen their format already."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from float8comm.tracking import TrafficMeter


class _OwnCalls(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


own_calls = _OwnCalls()


@contextmanager
def sending_exact(operation: str, nbytes: int) -> Iterator[None]:
    """Surrounds a call of PyTorch's own collective, for which ``track()`` counts these bytes."""
    TrafficMeter(operation).add(nbytes, 1.0)
    with own_calls:
        yield
