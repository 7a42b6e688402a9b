"""The collectives as custom operators, which ``torch.compile`` keeps whole and in order.

They lie below autograd, and groups and formats go by name. The public functions here take any
dimension and uneven shards. A ``Float8CommTensor`` travels as the bytes it holds. Any other
tensor's rows are tokens, which share no scale.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from float8comm import _compat
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives import drop_in
from float8comm.distributed.collectives.request import Request
from float8comm.format import by_tokens, format_named
from float8comm.tensor import Float8CommTensor

_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG}


def shard_size(size: int, ranks: int, rank: int) -> int:
    """Returns a shard's size, as ``torch.chunk`` and DTensor split a dimension."""
    full = ceil_div(size, ranks)
    return torch.sym_max(0, torch.sym_min(full, size - full * rank))


def all_gather(x: Tensor, dim: int, size: int, group: str, format: str) -> Tensor:
    """Joins the shards of a dimension of ``size``."""
    ranks = _compat.group_size(group)
    x = _padded(x, dim, ceil_div(size, ranks))
    if isinstance(x, Float8CommTensor):
        joined = _compat.functional_ops.all_gather_into_tensor(x, ranks, group)
    else:
        joined = _all_gather(x, group, by_tokens(format))
    return _trimmed(_unstacked(joined, dim, ranks), dim, size)


def reduce_scatter(x: Tensor, dim: int, op: str, group: str, format: str) -> Tensor:
    ranks, own = _compat.group_size(group), _own_size(x, dim, group)
    parts = _stacked(x, dim, ranks)
    if isinstance(parts, Float8CommTensor):
        part = _compat.functional_ops.reduce_scatter_tensor(parts, op, ranks, group)
    else:
        part = _reduce_scatter(parts, op, group, by_tokens(format))
    return _trimmed(part, dim, own)


def all_reduce(x: Tensor, op: str, group: str, format: str) -> Tensor:
    if isinstance(x, Float8CommTensor):
        return _compat.functional_ops.all_reduce(x, op, group)
    return _all_reduce(x, op, group, by_tokens(format))


def all_to_all(
    x: Tensor, received: Sequence[int], sent: Sequence[int], group: str, format: str
) -> Tensor:
    if isinstance(x, Float8CommTensor):
        return _compat.functional_ops.all_to_all_single(x, received, sent, group)
    return _all_to_all(x, received, sent, group, by_tokens(format))


def reshard(x: Tensor, dim: int, size: int, new_dim: int, group: str, format: str) -> Tensor:
    """Turns shards of ``dim``, which has ``size``, into shards of ``new_dim``."""
    ranks, own = _compat.group_size(group), _own_size(x, new_dim, group)
    parts = _stacked(_padded(x, dim, ceil_div(size, ranks)), new_dim, ranks)
    rows = [parts.size(0) // ranks] * ranks
    joined = _unstacked(all_to_all(parts, rows, rows, group, format), dim, ranks)
    return _trimmed(_trimmed(joined, dim, size), new_dim, own)


def own_shard(x: Tensor, dim: int, group: str) -> Tensor:
    full = ceil_div(x.size(dim), _compat.group_size(group))
    start = torch.sym_min(full * _compat.group_named(group).rank(), x.size(dim))
    shard = x.narrow(dim, start, _own_size(x, dim, group))
    return shard.clone(memory_format=torch.contiguous_format)


def _own_size(x: Tensor, dim: int, group: str) -> int:
    return shard_size(x.size(dim), _compat.group_size(group), _compat.group_named(group).rank())


def _stacked(x: Tensor, dim: int, ranks: int) -> Tensor:
    """Returns each rank's padded shard of ``dim``, one after another along dimension 0."""
    full = ceil_div(x.size(dim), ranks)
    x = _padded(x, dim, full * ranks)
    return torch.cat(x.split([full] * ranks, dim)) if dim else x


def _unstacked(x: Tensor, dim: int, ranks: int) -> Tensor:
    return torch.cat(x.split([x.size(0) // ranks] * ranks), dim) if dim else x


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    if x.size(dim) == size:
        return x
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, size - x.size(dim)])


def _trimmed(x: Tensor, dim: int, size: int) -> Tensor:
    if x.size(dim) == size:
        return x
    shard = x.narrow(dim, 0, size)
    # A view could share scales with the padding, and so refuse writes on only some ranks.
    return (shard.clone() if isinstance(x, Float8CommTensor) else shard).contiguous()


def _operator(kind: str, *option_names: str) -> Callable[[Callable[..., Tensor]], Any]:
    """Defines an operator from the function that allocates its result, which is all tracing needs.

    The arguments between the tensor and the group are these fields of its ``Request``.
    """

    def define(new_output: Callable[..., Tensor]) -> Any:
        @wraps(new_output)
        def collective(x: Tensor, *args: Any) -> Tensor:
            *values, group, format = args
            options = dict(zip(option_names, values, strict=True))
            if "op" in options:
                options["op"] = _OPS[options["op"]]
            out, group = new_output(x, *args), _compat.group_named(group)
            inputs, format = [x.contiguous()], format_named(format)
            drop_in.run(Request(kind, [out], inputs, group, False, format, **options))
            return out

        operator = _compat.custom_op(kind)(collective)
        operator.register_fake(new_output)
        return _compat.in_order(operator)

    return define


@_operator("all_gather")
def _all_gather(x: Tensor, group: str, format: str) -> Tensor:
    return x.new_empty((_compat.group_size(group) * x.size(0), *x.shape[1:]))


@_operator("reduce_scatter", "op")
def _reduce_scatter(x: Tensor, op: str, group: str, format: str) -> Tensor:
    return x.new_empty((x.size(0) // _compat.group_size(group), *x.shape[1:]))


@_operator("all_reduce", "op")
def _all_reduce(x: Tensor, op: str, group: str, format: str) -> Tensor:
    return x.new_empty(x.shape)


@_operator("all_to_all", "output_splits", "input_splits")
def _all_to_all(
    x: Tensor, received: Sequence[int], sent: Sequence[int], group: str, format: str
) -> Tensor:
    return x.new_empty((sum(received), *x.shape[1:]))


@_operator("broadcast", "group_src")
def _broadcast(x: Tensor, root: int, group: str, format: str) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)  # a broadcast sends from its output
