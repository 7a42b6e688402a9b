"""Overrides of PyTorch's methods, which last only while something needs them."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar
from weakref import finalize, ref

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy

Undo = Callable[[], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Token:
    pass


def while_held(install: Callable[[], Iterable[Undo]]) -> Callable[[], object]:
    """Returns a function that gives a token. What ``install`` did lasts as long as the token."""
    current: Callable[[], _Token | None] = lambda: None  # noqa: E731

    def hold() -> object:
        nonlocal current
        if (token := current()) is None:
            current = ref(token := _Token())
            for undo in install():
                finalize(token, undo)
        return token

    return hold


def override(kind: type, name: str, method: Callable[..., Any]) -> Undo:
    """Replaces a class's method. Undoing that spares any override that was added on top."""
    own = vars(kind).get(name)
    setattr(kind, name, method)

    def undo() -> None:
        if vars(kind).get(name) is method:
            setattr(kind, name, own) if own else delattr(kind, name)

    return undo


def call_before(
    kind: type, name: str, callback: Callable[..., None], *, is_traced: Callable[[Any], bool]
) -> Undo:
    """Calls back eagerly with a method's arguments, except where the compiler must trace it."""
    stock, eager = getattr(kind, name), torch.compiler.disable(callback)

    @wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and is_traced(self)):
            eager(self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    skip_code(method.__code__)  # so that the compiler starts no graph where stock starts none
    return override(kind, name, method)


def compiled_only_inline(function: _Function) -> _Function:
    """Lets the compiler trace a function into its caller's graph, but start no graph inside it.

    A function with many callers would otherwise reach the limit on recompilations.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


class WeakMethod:
    """A bound method that makes no reference cycle, and follows its object into copies."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function, self._owner = function, ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return WeakMethod, (self._function, self._owner())
