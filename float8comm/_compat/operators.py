"""Operators: their schemas, our custom ones, and private ones that we call."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from float8comm._compat.patches import run_between_cuda_graphs

to_copy = torch.ops.aten._to_copy
assert_on_device = torch._assert_async

_UPDATE_STATISTICS = {
    "aten::native_batch_norm",
    "aten::native_batch_norm.out",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}


def is_composite(op: Any) -> bool:
    return op._can_decompose()


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator changes, whether or not its schema says so."""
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


def foreach_amax(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Returns the largest magnitude in each. None may be empty."""
    return torch._foreach_norm(list(tensors), torch.inf)


def foreach_copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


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
