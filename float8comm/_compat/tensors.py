"""Tensors, operators and DTensor."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

to_copy = torch.ops.aten._to_copy
disabled_torch_function: Any = torch._C._disabled_torch_function_impl

# These unwrap to a local tensor, so they handle an operator before any that they might hold.
OUTER_SUBCLASSES = (DTensor, funcol.AsyncCollectiveTensor)

_UPDATE_STATISTICS = {
    "aten::native_batch_norm",
    "aten::native_batch_norm.out",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}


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
    """An instance of a wrapper subclass, with the shape and strides of ``like``."""
    if cls not in _data_guards:
        _data_guards[cls] = _guard_data_assignment(cls)
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )


def is_composite(op: Any) -> bool:
    return op._can_decompose()


def has_own_dispatch(tensor: Tensor) -> bool:
    """True of fake tensors and wrapper subclasses, whose memory cannot be addressed."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)


def local_tensor(tensor: Tensor) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_in_use(tensor: Tensor) -> bool:
    """Whether ``torch.utils.swap_tensors`` would refuse it."""
    return tensor._use_count() > 1 or bool(weakref.getweakrefs(tensor))


def has_views(tensor: Tensor) -> bool:
    """Whether any other tensor holds its memory. Its own storage object counts as a second user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def is_being_traced(tensor: Tensor) -> bool:
    return funcol._are_we_tracing() or has_own_dispatch(tensor)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it changes, and those that it omits to."""
    named = name_arguments(op, args, kwargs)
    is_silent_writer = op.name() in _UPDATE_STATISTICS and named.get("training", True)
    return [
        named.get(argument.name)
        for argument in op._schema.arguments
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (is_silent_writer and argument.name in ("running_mean", "running_var"))
    ]


def name_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {a.name: value for a, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def foreach_copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def awaited(tensor: Tensor) -> Tensor:
    """The plain result of one of PyTorch's functional collectives."""
    return tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def custom_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    # The Triton kernels cache tables, which must not land in a compiled CUDA graph's private pool.
    tags = (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(f"float8comm::{name}", mutates_args=(), tags=tags)


def in_order(op: Any) -> Callable[..., Any]:
    """Stops the compiler from reordering, repeating or dropping calls of a custom operator."""
    op.register_effect(torch.library.EffectType.ORDERED)
    return partial(call_once, op)


def call_once(op: Any, *args: Any) -> Any:
    """Before 2.16, activation checkpointing would try to repeat an ordered call, and fail."""
    if (mode := get_proxy_mode()) is None:
        return op(*args)
    nodes = mode.tracer.graph.nodes
    before, result = len(nodes), op(*args)
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None)
    return result


def dtensor_like(x: DTensor, local: Tensor, placements: tuple[Placement, ...]) -> DTensor:
    """Unlike ``from_local``, for use inside an autograd function."""
    stride = x.stride() if local.shape == x._local_tensor.shape else None
    if stride is None or local.stride() != x._local_tensor.stride():
        local, stride = local.contiguous(), make_contiguous_strides_for(x.shape)
    spec = DTensorSpec(x.device_mesh, placements, TensorMeta(x.shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=x.requires_grad)


def partial_op(placement: Partial) -> str:
    return "norm" if hasattr(placement, "norm_type") else placement.reduce_op


def settled(placement: Placement, local: Tensor) -> Tensor:
    """A row-wise embedding's output holds junk for other ranks' tokens until this zeroes it."""
    if (mask := getattr(placement, "mask_buffer", None)) is not None:
        mask.apply_mask(local)
        mask.release_mask()
    return local


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """With a scale for each row of ``a`` and column of ``b``, which gives only bf16 everywhere."""
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def wait_for(boxed_work: Any) -> None:
    """On what a ``c10d`` operator returned. NCCL returns no work for a blocking call."""
    if boxed_work is not None and (work := torch.distributed.Work.unbox(boxed_work)) is not None:
        work.wait()


def add_load_hook(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    """Adds it once, by name: PyTorch's next number may be one that a loaded module has."""
    hooks: Any = module._load_state_dict_pre_hooks
    if not any(getattr(wrapped, "hook", None) is hook for wrapped in hooks.values()):
        hooks[hook.__name__] = torch.nn.modules.module._WrappedHook(hook, module)


def remove_load_hook(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, wrapped in hooks.items() if getattr(wrapped, "hook", None) is hook]:
        del hooks[key]


def dtensor_holding(local: Tensor, like: DTensor) -> DTensor:
    """Unlike ``from_local``, it leaves a shard on the CPU or on meta where it is."""
    return DTensor(local, like._spec, requires_grad=False)


def split_factor(placement: Placement) -> int | None:
    """Into how many pieces a dimension was cut before this placement shards each, if it does."""
    return getattr(placement, "split_factor", 1 if isinstance(placement, Shard) else None)


def mode_for(tensor: Tensor) -> AbstractContextManager:
    """The compiler inspects real tensors in a mode that refuses operators on them."""
    return nullcontext() if has_own_dispatch(tensor) else unset_fake_temporarily()
