"""Finds an operator's handler for a ``Float8CommTensor``, or decides what happens without one.

The handlers are in the ``dispatch`` package.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from float8comm import _compat

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

_HANDLERS: dict[str, Callable[..., Any]] = {}
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def handles(*names: str) -> Callable[[_Handler], _Handler]:
    """Registers a handler, which takes the operator's arguments.

    Operators go by name, as some exist only in some versions. A handler may return
    ``NotImplemented`` to have the operator act on the dequantized values.
    """

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def dispatch(cls: type[Tensor], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if handler := _HANDLERS.get(op.name()):
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    # Inference mode and calls below autograd skip the step that turns, say, reshape into a view.
    elif _compat.is_composite(op):
        return op.decompose(*args, **kwargs)
    # On a dequantized copy, these would send full precision or quietly change nothing.
    if op.namespace in _COLLECTIVE_NAMESPACES:
        raise NotImplementedError(
            f"{op} does not support these Float8CommTensor arguments; use a functional "
            "collective, or call float8comm.distributed on the dequantized tensor"
        )
    written = _compat.tree_leaves(_compat.written_arguments(op, args, kwargs))
    if any(isinstance(tensor, cls) for tensor in written):
        raise NotImplementedError(
            f"{op} cannot change a Float8CommTensor in place; compute the result out of place "
            "and use copy_, or if it is a stored weight, call float8comm.dequantize_(model) first"
        )
    if op.is_view and isinstance(args[0], cls):
        raise NotImplementedError(
            f"{op} cannot make this view of a Float8CommTensor; call it on dequantize()"
        )
    args, kwargs = _compat.tree_map_only(cls, dequantized, (args, kwargs))
    return op(*args, **kwargs)


def dequantized(tensor: Any) -> Tensor:
    """Dequantizes below autograd, unlike ``Float8CommTensor.dequantize``."""
    return tensor._blocks.dequantize(tensor.dtype)
