"""Turns compression off for a while."""

from array import array
from bisect import bisect_right, insort
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager

from float8comm import _compat


class _Ranges:
    """A union of ranges. None can be forgotten, since a graph may live for any time."""

    def __init__(self) -> None:
        self._starts, self._stops = array("Q"), array("Q")

    def __bool__(self) -> bool:
        return bool(self._starts)

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._starts, number) > bisect_right(self._stops, number)

    def add(self, numbers: range) -> None:
        insort(self._starts, numbers.start)
        insort(self._stops, numbers.stop)


class _Switch:
    """Process-wide, not per thread: backward runs on autograd's own threads."""

    def __init__(self) -> None:
        self.is_off = False
        self.off_since = 0
        # Autograd numbers its nodes as it makes them. These were made while the switch was off.
        self.exact_nodes = _Ranges()
        self.is_entered_in_backward = False  # by a function that checkpointing repeats
        self.outer_backward: int | None = None
        self.outer_was_off = False  # for the node that it ran last


state = _Switch()


class _Disabled(ContextDecorator):
    """Like ``torch.no_grad``, it can be entered again, even while it is open."""

    def __init__(self) -> None:
        self._states_before: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._states_before.append((state.is_off, state.is_entered_in_backward))
        if not state.is_off and not _compat.is_in_backward():
            state.off_since = _compat.next_node_number()
        state.is_off, state.is_entered_in_backward = True, _compat.is_in_backward()

    def __exit__(self, *_: object) -> None:
        state.is_off, state.is_entered_in_backward = self._states_before.pop()
        is_outermost = not state.is_off and not _compat.is_in_backward()
        if is_outermost and (made := range(state.off_since, _compat.next_node_number())):
            state.exact_nodes.add(made)


def disabled() -> _Disabled:
    """Makes weights, gradients and activations travel exact, and holds scaling state still.

    Enter it alike on every rank, outside any compiled function. Stored weights stay as they are.
    It may be entered or left between a forward and its backward, which sees the weights and the
    recomputed activations that its forward saw.
    """
    return _Disabled()


def was_off_in_forward() -> bool:
    """Returns whether compression is off, or in a backward, whether it was in its forward."""
    if state.is_entered_in_backward or not (state.is_off or state.exact_nodes):
        return state.is_off
    if not _compat.is_in_backward():
        _forget_outer_backward()  # in case it raised
        return state.is_off
    if state.outer_backward is None:
        state.outer_backward, state.outer_was_off = _compat.backward_id(), state.is_off
        _compat.after_backward(_forget_outer_backward)
    # Reentrant checkpointing's inner backward has nodes that another thread may have numbered.
    number = _compat.running_node_number()
    if state.outer_backward == _compat.backward_id() and number is not None:
        is_recent = state.is_off and number >= state.off_since
        state.outer_was_off = is_recent or number in state.exact_nodes
    return state.outer_was_off


def _forget_outer_backward() -> None:
    state.outer_backward = None


@contextmanager
def as_in_forward() -> Iterator[None]:
    """Restores forward's setting, for a collective that checkpointing may be repeating."""
    is_off, state.is_off = state.is_off, was_off_in_forward()
    try:
        yield
    finally:
        state.is_off = is_off
