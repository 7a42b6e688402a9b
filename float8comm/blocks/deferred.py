"""Codes and scales that are not at hand: a collective's result, or a view with copied scales.

A view holds its base's codes and scales, never the base tensor, so that assigning to the base's
``data`` or swapping it leaves the view alone, as it does a plain tensor's.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from float8comm import _compat
from float8comm.blocks import Blocks


class Step(NamedTuple):
    """How a view is taken of its base."""

    apply: Callable[[Blocks], Blocks]
    has_whole_blocks: Callable[[Blocks], bool]  # or it shares a scale with the rest of the base


class Pending:
    """What a collective in flight will produce. A tensor's aliases share it."""

    def __init__(self, wait: Callable[[], Blocks]) -> None:
        self._outcome: Blocks | Callable[[], Blocks] = wait

    def result(self) -> Blocks:
        if not isinstance(self._outcome, Blocks):
            self._outcome = self._outcome()
        return self._outcome


class Replayed(NamedTuple):
    """A view that is taken again at each use, since a copy of scales would miss later writes."""

    base: Blocks | Pending
    steps: tuple[Step, ...]


State: TypeAlias = Blocks | Pending | Replayed


def is_pending(state: State) -> bool:
    return isinstance(state.base if isinstance(state, Replayed) else state, Pending)


def replayed(state: State, step: Step) -> State:
    if isinstance(state, Replayed):
        return Replayed(state.base, (*state.steps, step))
    return Replayed(state, (step,))


def view_of(state: State, step: Step, view: Blocks) -> tuple[State, bool]:
    """Returns the state of a view, and whether it is read-only.

    ``view`` is what ``step`` gives now. It serves for good if it shares the base's memory.
    """
    if isinstance(state, Blocks) and all(map(_compat.shares_memory, state[:2], view[:2])):
        return view, not step.has_whole_blocks(state)
    return replayed(state, step), True


def awaited(state: State) -> tuple[State, bool]:
    """Waits for any collective. Also returns whether a view of its result proves read-only."""
    base, steps = state if isinstance(state, Replayed) else (state, ())
    if not isinstance(base, Pending):
        return state, False
    state, is_read_only = base.result(), False
    for step in steps:
        state, shares_scales = view_of(state, step, step.apply(current(state)))
        is_read_only |= shares_scales
    return state, is_read_only


def current(state: State) -> Blocks:
    if isinstance(state, Blocks):
        return state
    if isinstance(state, Pending):
        return state.result()
    blocks = current(state.base)
    with _compat.mode_for(blocks.qdata):
        for step in state.steps:
            blocks = step.apply(blocks)
    return blocks
