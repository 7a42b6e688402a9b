"""``torch.distributed``'s sends and receives, with a ``format``.

Both ends need the same shape and format. Every transfer is posted when it is called, so transfers
between two ranks match in the order of the calls, as PyTorch's do.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, switch
from float8comm.distributed.collectives import transfers
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    compressible,
    group_rank,
    member_group,
)
from float8comm.distributed.transport.work import DeferredWork
from float8comm.format import WireFormat, check_format
from float8comm.tracking import TrafficMeter

Group = dist.ProcessGroup | None


@torch.compiler.disable
def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> None:
    """Sends the tensor rounded once, and leaves it unchanged.

    Args:
        tensor: what to send.
        dst: the receiver's global rank.
        group: the default group if ``None``.
        tag: matches a send with a receive, on gloo.
        group_dst: or else its rank in the group.
        format: the same at both ends; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the receiver is not given once, is this rank, or is not in the group.
    """
    if (work := isend(tensor, dst, group, tag, group_dst, format=format)) is not None:
        work.wait()


@torch.compiler.disable
def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> int:
    """Receives in place, and returns the sender's global rank.

    Args:
        tensor: filled in place.
        src: the sender's global rank. With none, gloo receives from any rank.
        group: the default group if ``None``.
        tag: matches a send with a receive, on gloo.
        group_src: or else its rank in the group.
        format: the same at both ends; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the sender is this rank or not in the group; or, on gloo, it sent another size.
    """
    check_format("format", format)
    if format is None or switch.state.is_off:
        return dist.recv(tensor, src, group, tag, group_src)
    if (group := member_group(group)) is None:
        return -1
    work = irecv(tensor, src, group, tag, group_src, format=format)
    assert work is not None
    work.wait()
    return dist.get_global_rank(group, _compat.source_rank(work))


@torch.compiler.disable
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Starts a ``send``. The tensor may be changed as soon as this returns.

    Args:
        tensor: what to send.
        dst: the receiver's global rank.
        group: the default group if ``None``.
        tag: matches a send with a receive, on gloo.
        group_dst: or else its rank in the group.
        format: the same at both ends; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the receiver is not given once, is this rank, or is not in the group.
    """
    check_format("format", format)
    if (group := member_group(group)) is None:
        return None
    peer = _peer("dst", group, dst, group_dst)
    if format is None or switch.state.is_off:
        TrafficMeter("send").add(tensor.nbytes, 1.0)
        return dist.isend(tensor, group=group, tag=tag, group_dst=peer)
    tensor = compressible("tensor", tensor)
    return transfers.start_send(tensor, group, peer, tag, format)


@torch.compiler.disable
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Starts a ``recv``. The tensor is filled by the time the work is done.

    Args:
        tensor: filled in place.
        src: the sender's global rank. With none, gloo receives from any rank.
        group: the default group if ``None``.
        tag: matches a send with a receive, on gloo.
        group_src: or else its rank in the group.
        format: the same at both ends; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the sender is this rank or not in the group; or, on gloo, it sent another size.
    """
    check_format("format", format)
    if format is None or switch.state.is_off:
        return dist.irecv(tensor, src, group, tag, group_src)
    if (group := member_group(group)) is None:
        return None
    tensor = compressible("tensor", tensor)
    peer = None if src is None and group_src is None else _peer("src", group, src, group_src)
    return transfers.Receive(tensor, group, peer, tag, format).start()


class P2POp(dist.P2POp):
    """PyTorch's ``P2POp``, which also takes this package's ``isend`` and ``irecv``.

    Either way, the ``batch_isend_irecv`` that it is given to decides the format.

    Args:
        op: ``isend`` or ``irecv``, of either package. The other arguments are PyTorch's.

    Raises:
        ValueError: ``op`` is none of those four functions.
    """

    def __new__(cls, op: Callable[..., Any], *args: Any, **kwargs: Any) -> "P2POp":
        return super().__new__(cls, _STOCK_OPS.get(op, op), *args, **kwargs)

    def __init__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(_STOCK_OPS.get(op, op), *args, **kwargs)


_STOCK_OPS: dict[Any, Any] = {isend: dist.isend, irecv: dist.irecv}


@torch.compiler.disable
def batch_isend_irecv(
    p2p_op_list: list[dist.P2POp], *, format: WireFormat | None = DEFAULT_FORMAT
) -> list[dist.Work]:
    """Starts ``P2POp``s together, and returns a work for each.

    Args:
        p2p_op_list: PyTorch's or this package's, all on one group.
        format: the same at both ends; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the list is empty, or has several groups.
    """
    check_format("format", format)
    if not p2p_op_list or not all(isinstance(op, dist.P2POp) for op in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of one or more torch.distributed.P2POp")
    group = p2p_op_list[0].group
    if any(op.group is not group for op in p2p_op_list):
        raise ValueError("all of p2p_op_list must use the same group")
    if format is None or switch.state.is_off:
        TrafficMeter("send").add(
            sum(op.tensor.nbytes for op in p2p_op_list if op.op is dist.isend), 1.0
        )
        return dist.batch_isend_irecv(p2p_op_list)
    tensors = [
        compressible(f"p2p_op_list[{i}].tensor", op.tensor) for i, op in enumerate(p2p_op_list)
    ]
    if transfers.is_gloo(tensors[0], group):  # which batches nothing
        for op in p2p_op_list:
            _peer("peer", group, None, op.group_peer)
        starts = [isend if op.op is dist.isend else irecv for op in p2p_op_list]
        return [
            start(op.tensor, None, group, op.tag, op.group_peer, format=format)  # type: ignore[misc]
            for start, op in zip(starts, p2p_op_list, strict=True)
        ]
    packed, unpacks = [], []
    for op, tensor in zip(p2p_op_list, tensors, strict=True):
        # With no tag, since NCCL has none.
        packed.append(op := dist.P2POp(op.op, tensor, group=group, group_peer=op.group_peer))
        unpacks.append(
            transfers.pack(op, format, TrafficMeter("send") if op.op is dist.isend else None)
        )
    works = dist.batch_isend_irecv(packed)
    # NCCL gives one work for the whole batch. A backend that gives one each may not wait twice.
    awaited = [[work] for work in works] if len(works) == len(packed) else [works] * len(packed)

    def finish(unpack: Callable[[], None], own: list[dist.Work], timeout: timedelta | None) -> None:
        transfers.wait_all(own, group, tensors[0], timeout)
        unpack()

    return [
        DeferredWork(partial(finish, unpack, own), [tensor], own)
        for unpack, tensor, own in zip(unpacks, tensors, awaited, strict=True)
    ]


def _peer(name: str, group: dist.ProcessGroup, rank: int | None, in_group: int | None) -> int:
    peer = group_rank(name, group, rank, in_group)
    if peer == group.rank():
        raise ValueError(f"{name} is this rank itself; send to or receive from another")
    return peer
