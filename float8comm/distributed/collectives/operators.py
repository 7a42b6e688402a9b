"""The collectives as custom operators, which ``torch.compile`` keeps whole and in order."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, switch
from float8comm.distributed.collectives import drop_in, staging
from float8comm.distributed.collectives.arguments import compressible
from float8comm.distributed.transport.agreement import is_debugging
from float8comm.format import format_named

_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG}


@_compat.custom_op("all_gather")
def _all_gather(x: Tensor, group: str, format: str) -> Tensor:
    out = _gathered(x, group, format)
    drop_in.all_gather_into_tensor(out, x.contiguous(), **_options(group, format))
    return out


@_all_gather.register_fake
def _gathered(x: Tensor, group: str, format: str) -> Tensor:
    return x.new_empty((_compat.group_size(group) * x.size(0), *x.shape[1:]))


@_compat.custom_op("reduce_scatter")
def _reduce_scatter(x: Tensor, op: str, group: str, format: str) -> Tensor:
    out = _scattered(x, op, group, format)
    drop_in.reduce_scatter_tensor(out, x.contiguous(), _OPS[op], **_options(group, format))
    return out


@_reduce_scatter.register_fake
def _scattered(x: Tensor, op: str, group: str, format: str) -> Tensor:
    return x.new_empty((x.size(0) // _compat.group_size(group), *x.shape[1:]))


@_compat.custom_op("all_reduce")
def _all_reduce(x: Tensor, op: str, group: str, format: str) -> Tensor:
    options = _options(group, format)
    if format and not is_debugging() and not switch.state.is_off:
        staging.all_reduce(
            out := x.new_empty(x.shape), compressible("x", x), _OPS[op], async_op=False, **options
        )
    else:
        out = x.clone(memory_format=torch.contiguous_format)
        drop_in.all_reduce(out, _OPS[op], **options)
    return out


@_all_reduce.register_fake
def _reduced(x: Tensor, op: str, group: str, format: str) -> Tensor:
    return x.new_empty(x.shape)


@_compat.custom_op("all_to_all")
def _all_to_all(
    x: Tensor, received: Sequence[int], sent: Sequence[int], group: str, format: str
) -> Tensor:
    out = _exchanged(x, received, sent, group, format)
    drop_in.all_to_all_single(out, x.contiguous(), received, sent, **_options(group, format))
    return out


@_all_to_all.register_fake
def _exchanged(
    x: Tensor, received: Sequence[int], sent: Sequence[int], group: str, format: str
) -> Tensor:
    return x.new_empty((sum(received), *x.shape[1:]))


@_compat.custom_op("broadcast")
def _broadcast(x: Tensor, root: int, group: str, format: str) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    drop_in.broadcast(out, group_src=root, **_options(group, format))
    return out


@_broadcast.register_fake
def _received(x: Tensor, root: int, group: str, format: str) -> Tensor:
    return x.new_empty(x.shape)


def _options(group: str, format: str) -> dict[str, Any]:
    return {"group": _compat.group_named(group), "format": format_named(format)}


all_gather = _compat.in_order(_all_gather)
reduce_scatter = _compat.in_order(_reduce_scatter)
all_reduce = _compat.in_order(_all_reduce)
all_to_all = _compat.in_order(_all_to_all)
broadcast = _compat.in_order(_broadcast)
