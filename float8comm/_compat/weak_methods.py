"""Overrides a method on one object."""

import weakref
from collections.abc import Callable
from typing import Any


class WeakMethod:
    """A bound method that makes no reference cycle, and follows its object into copies."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return WeakMethod, (self._function, self._owner())
