"""Turns compression off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


class _Switch:
    """Process-wide, not per thread: backward runs on autograd's own threads."""

    is_off = False


state = _Switch()


@contextmanager
def disabled() -> Iterator[None]:
    """Inside it weights, gradients and activations travel exact, and no scaling state moves.

    Enter it alike on every rank. Stored weights stay as they are.
    """
    was_off, state.is_off = state.is_off, True
    try:
        yield
    finally:
        state.is_off = was_off
