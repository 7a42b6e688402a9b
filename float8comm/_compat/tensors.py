"""Wrapper subclasses, and who shares a tensor's memory."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

disabled_torch_function: Any = torch._C._disabled_torch_function_impl


_data_guards: dict[type, torch.library.Library] = {}


def _guard_data_assignment(cls: type) -> torch.library.Library:
    """Makes ``plain.data = wrapper`` raise, where it would give ``plain`` a null pointer.

    Only a call with a Python subclass or mode reaches this key. See [Note: overrides that stay].
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, new: Tensor) -> bool:
        return (isinstance(tensor, cls) or not isinstance(new, cls)) and op.decompose(tensor, new)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, "PythonTLSSnapshot")
    return library


def make_wrapper(cls: type[Any], like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns an instance of a wrapper subclass, with the shape and strides of ``like``."""
    if cls not in _data_guards:
        _data_guards[cls] = _guard_data_assignment(cls)
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )


def has_own_dispatch(tensor: Tensor) -> bool:
    """Returns whether it is a fake tensor or wrapper subclass, whose memory cannot be addressed."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return has_own_dispatch(tensor) and not isinstance(tensor, FakeTensor)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)


def is_in_use(tensor: Tensor) -> bool:
    """Returns whether ``torch.utils.swap_tensors`` would refuse it."""
    return tensor._use_count() > 1 or bool(weakref.getweakrefs(tensor))


def has_views(tensor: Tensor) -> bool:
    """Returns whether any other tensor holds its memory.

    Its own storage object counts as a second user.
    """
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def has_other_users(tensors: list[Tensor]) -> bool:
    """Returns whether the first one's memory is held by any but these tensors and their bases."""
    storage = tensors[0].untyped_storage()
    known = {id(t) for view in tensors for t in (view, view._base) if t is not None}
    sharers = len(known) if tensors[0]._is_view() else 1
    return torch._C._storage_Use_Count(storage._cdata) > sharers + 1


storage_id: Callable[[Tensor], int] = torch._C._storage_id


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def is_being_traced(tensor: Tensor) -> bool:
    return funcol._are_we_tracing() or has_own_dispatch(tensor)


def mode_for(tensor: Tensor) -> AbstractContextManager:
    """Returns a context in which operators can run on this tensor.

    The compiler inspects real tensors in a mode that refuses operators on them, and a graph's
    outputs after it has left the mode that they need.
    """
    if isinstance(tensor, FunctionalTensor):
        return FunctionalTensorMode()  # which does nothing inside another
    return nullcontext() if has_own_dispatch(tensor) else unset_fake_temporarily()
