"""Turns compression off for a while."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from float8comm import _compat


class _Switch:
    """Process-wide, not per thread: backward runs on autograd's own threads."""

    def __init__(self) -> None:
        self.is_off = False
        self.off_since = 0
        # Autograd numbers its nodes as it makes them. These were made while the switch was off.
        self.exact_nodes: deque[range] = deque(maxlen=256)


state = _Switch()


@contextmanager
def disabled() -> Iterator[None]:
    """Inside it weights, gradients and activations travel exact, and no scaling state moves.

    Enter it alike on every rank, outside any compiled function. Stored weights stay as they are.
    It may be entered or left between a forward and its backward, which sees the weights and the
    recomputed activations that its forward saw.
    """
    if state.is_off:
        yield
        return
    state.is_off, state.off_since = True, _compat.next_node_number()
    try:
        yield
    finally:
        state.is_off = False
        if made := range(state.off_since, _compat.next_node_number()):
            state.exact_nodes.append(made)


def was_off_in_forward() -> bool:
    """Whether it is off; or during a backward, whether it was for that backward's forward."""
    if not state.is_off and not state.exact_nodes:
        return False
    if (number := _compat.running_node_number()) is None:
        return state.is_off
    is_recent = state.is_off and number >= state.off_since
    return is_recent or any(number in made for made in state.exact_nodes)


@contextmanager
def as_in_forward() -> Iterator[None]:
    """For a collective that activation checkpointing may be repeating."""
    is_off, state.is_off = state.is_off, was_off_in_forward()
    try:
        yield
    finally:
        state.is_off = is_off
