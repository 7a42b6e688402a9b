"""Meets FSDP2 and DDP just before they communicate.

[Note: one path to a wrapper]
A module does not know which wrapper holds it, and ``quantize_`` may come before the wrapper or
after. A hook on the module runs too late: FSDP2 gathers first, ``unshard()`` runs no hook, and a
rank that has joined DDP runs no forward at all. So while any model has a config, we override the
methods that start each wrapper's traffic. On its first call after any config has changed, the
wrapper is compared with its modules' configs, and given what it lacks. Every other call passes
through. A hook that each wrapper called on the modules it holds would replace this.
"""

from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, TypeVar
from weakref import WeakKeyDictionary

from float8comm import _compat

Wrapper = TypeVar("Wrapper")


class Watch(Generic[Wrapper]):
    """Keeps the wrappers of one kind up to date.

    Args:
        install: updates a wrapper, and returns all that it has thereby dealt with.
        overrides: makes every such wrapper call ``update``. They last while ``hold()`` is kept.
    """

    _changes: ClassVar[int] = 0

    def __init__(
        self,
        install: Callable[[Wrapper], Iterable[Wrapper]],
        overrides: Callable[[], Iterable[_compat.Undo]],
    ) -> None:
        self._install, self.hold = install, _compat.while_held(overrides)
        self.met: WeakKeyDictionary[Wrapper, int | None] = WeakKeyDictionary()  # and when

    @staticmethod
    def note_change() -> None:
        Watch._changes += 1

    def update(self, wrapper: Wrapper) -> None:
        # Backward, and a forward that it repeats, must see what the first forward saw.
        if self.met.get(wrapper) != Watch._changes and not _compat.is_in_backward():
            self.met.update(dict.fromkeys(self._install(wrapper), Watch._changes))
