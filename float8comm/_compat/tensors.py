"""Tensors and their operators: wrapper subclasses, shared memory, schemas and custom operators."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch._dynamo.variables.tensor import all_tensor_attrs
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from float8comm._compat.patches import run_between_cuda_graphs

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
storage_id: Callable[[Tensor], int] = torch._C._storage_id
shares_memory = torch._C._is_alias_of
norm_of_each = torch._foreach_norm  # in few launches on a GPU
base_of = attrgetter("_base")
is_composite = methodcaller("_can_decompose")
to_copy = torch.ops.aten._to_copy
assert_on_device = torch._assert_async
PARAMETER_FLAG = "_is_param"  # which ``nn.Parameter`` sets on a subclass

_UPDATE_STATISTICS = {
    "aten::native_batch_norm",
    "aten::native_batch_norm.out",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}
_SUBCLASS_KEY = "PythonTLSSnapshot"  # only a call with a Python subclass or mode reaches it
_overrides: dict[type, tuple[torch.library.Library, ...]] = {}


def _guard_data_assignment(cls: type) -> torch.library.Library:
    """Makes ``plain.data = wrapper`` raise, where it would give ``plain`` a null pointer.

    See [Note: overrides that stay].
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, new: Tensor) -> bool:
        return (isinstance(tensor, cls) or not isinstance(new, cls)) and op.decompose(tensor, new)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, _SUBCLASS_KEY)
    return library


def _dequantize_before_dropout(cls: type) -> torch.library.Library:
    """Makes dropout's result plain even for an empty tensor, which PyTorch would hand back as is.

    That rank alone would then send FP8. See [Note: overrides that stay].
    """

    def dropout(stock: Any, keys: Any, x: Any, p: float, train: bool) -> Tensor:
        is_dropped = isinstance(x, cls) and p and train
        return stock.call_boxed(keys, x.dequantize() if is_dropped else x, p, train)

    library = torch.library.Library("aten", "IMPL")
    for name in "dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout":
        op = getattr(torch.ops.aten, name).default
        stock = torch.library.get_kernel(op, _SUBCLASS_KEY)
        library.impl(op, partial(dropout, stock), _SUBCLASS_KEY, with_keyset=True)
    return library


def make_wrapper(cls: type[Any], like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns an instance of a wrapper subclass, with the shape and strides of ``like``."""
    if cls not in _overrides:
        _overrides[cls] = _guard_data_assignment(cls), _dequantize_before_dropout(cls)
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )


def has_own_dispatch(tensor: Tensor) -> bool:
    """Returns whether it is a fake tensor or wrapper subclass, whose memory cannot be addressed."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return has_own_dispatch(tensor) and not isinstance(tensor, FakeTensor)


def is_in_use(tensor: Tensor) -> bool:
    """Returns whether ``torch.utils.swap_tensors`` would refuse it."""
    return tensor._use_count() > 1 or bool(weakref.getweakrefs(tensor))


def has_other_users(tensors: list[Tensor]) -> bool:
    """Returns whether the first one's memory is held by any but these tensors and their bases."""
    storage = tensors[0].untyped_storage()
    known = {id(t) for view in tensors for t in (view, view._base) if t is not None}
    sharers = len(known) if tensors[0]._is_view() else 1
    return torch._C._storage_Use_Count(storage._cdata) > sharers + 1  # the storage object is one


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


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator changes, whether or not its schema says so."""
    schema = op._schema.arguments
    named = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    is_silent_writer = op.name() in _UPDATE_STATISTICS and named.get("training", True)
    return [
        named.get(argument.name)
        for argument in schema
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (is_silent_writer and argument.name in ("running_mean", "running_var"))
    ]


def foreach_amax(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Returns the largest magnitude in each. None may be empty."""
    return torch._foreach_norm(list(tensors), torch.inf)


def foreach_copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def _trace_own_method(name: str) -> None:
    """Makes Dynamo leave this method's lookup to the tensor, as it does with no function mode."""
    all_tensor_attrs[name] = None


_trace_own_method("dequantize")
run_between_cuda_graphs("float8comm")


def custom_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    return torch.library.custom_op(f"float8comm::{name}", mutates_args=())


def in_order(op: Any) -> Callable[..., Any]:
    """Stops the compiler from reordering, repeating or dropping calls of a custom operator."""
    op.register_effect(torch.library.EffectType.ORDERED)
    return partial(call_once, op)


def call_once(op: Any, *args: Any) -> Any:
    """Calls an operator, and keeps the compiler from recomputing it.

    Before 2.16, activation checkpointing would try to repeat an ordered call, and fail.
    """
    if (mode := get_proxy_mode()) is None:
        return op(*args)
    nodes = mode.tracer.graph.nodes
    before, result = len(nodes), op(*args)
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None)
    return result


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """Multiplies FP8 matrices, with a scale for each row of ``a`` and column of ``b``.

    Only a bf16 result works on every GPU.
    """
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
