"""Decides whether a backward may take its weights from the copy that weight deltas keep.

[Note: which gathers update the copy]
Every gather for a new forward does, so that it sees the masters, whatever has written to them.
A backward may take the copy as it is if that still holds what its own forward saw. Every rank must
decide alike, or some would wait for an exchange that the others skip. Autograd's numbers, grad mode
and a graph's lifetime can differ by rank, so each rank counts FSDP2's forwards and backwards, and
the decision rests on the highest counts in the last exchange of sizes.

A change of the copy strands the forwards that still await a backward. Nothing tells which of the
next backwards is theirs, or whether their graphs were dropped, so a good many gather afresh. That
costs only an exchange of sizes, and one stray forward does not slow the rest of the run.
"""

from collections.abc import Sequence

from float8comm import _compat

_FURTHER_BACKWARDS = 32


class OpenForwards:
    """Counts one FSDP2 group's forwards that have yet to have their backward."""

    def __init__(self) -> None:
        self._open = 0  # since the copy last changed
        self._doubtful_backwards = 0
        self._was_bypassed = self._expects_backward = False
        self._sure_backwards = 0

    @property
    def saw_the_copy(self) -> bool:
        """Whether a backward that runs now belongs to a forward that saw the present copy."""
        return self._sure_backwards > 0 and not (self._doubtful_backwards or self._was_bypassed)

    def before_unshard(self) -> None:
        self._expects_backward = _compat.may_need_backward() and not _compat.is_in_backward()

    def after_forward(self) -> None:
        self._open += self._expects_backward

    def after_backward(self) -> None:
        self._open = max(self._open - (not _compat.keeps_graph()), 0)
        self._sure_backwards = max(self._sure_backwards - 1, 0)
        self._doubtful_backwards = max(self._doubtful_backwards - 1, 0)

    def bypass(self) -> None:
        """Notes that the group's weights were gathered without the copy, or that it was freed."""
        self._was_bypassed = True

    def counts(self) -> tuple[int, ...]:
        return self._open, self._doubtful_backwards, self._was_bypassed, self._expects_backward

    def after_update(self, highest_counts: Sequence[int], has_changed: bool) -> None:
        self._open, self._doubtful_backwards, was_bypassed, expects_backward = highest_counts
        if self._open and (has_changed or was_bypassed):
            self._open, self._doubtful_backwards = 0, self._open + _FURTHER_BACKWARDS
        self._sure_backwards, self._was_bypassed = self._open + expects_backward, False
