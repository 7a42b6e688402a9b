"""``torch.distributed``'s sends and receives, with a ``format``.

Both ends need the same shape and format. Every transfer is posted when it is called, so transfers
between two ranks match in the order of the calls, as PyTorch's do.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec.layout import ALIGNMENT, Layout, Segment, chunked
from float8comm.codec.rounding import Rounding, seed_from
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    group_rank,
    member_group,
    plain,
)
from float8comm.distributed.transport.agreement import announce_send, expect_send, is_debugging
from float8comm.distributed.transport.base import GlooLink, next_seed
from float8comm.distributed.transport.work import DeferredWork
from float8comm.format import WireFormat, check_format
from float8comm.tracking import TrafficMeter

Group = dist.ProcessGroup | None

_last_from_anyone: WeakKeyDictionary[dist.ProcessGroup, dict[int, threading.Event]]
_last_from_anyone = WeakKeyDictionary()


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> None:
    """Sends the tensor rounded once, and leaves it unchanged."""
    if (work := isend(tensor, dst, group, tag, group_dst, format=format)) is not None:
        work.wait()


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> int:
    """Receives in place, and returns the sender's global rank."""
    check_format("format", format)
    if format is None:
        return dist.recv(tensor, src, group, tag, group_src)
    if (group := member_group(group)) is None:
        return -1
    tensor = plain("tensor", tensor)
    if src is None and group_src is None:
        return _from_anyone(tensor, group, tag, format)()
    peer = _peer("src", group, src, group_src)
    _start_receive(tensor, group, peer, tag, format, is_blocking=True).wait()
    return dist.get_global_rank(group, peer)


def _from_anyone(
    tensor: Tensor, group: dist.ProcessGroup, tag: int, format: WireFormat
) -> Callable[[], int]:
    """These take turns, or one would take the second chunk of another's sender."""
    turns, done = _last_from_anyone.setdefault(group, {}), threading.Event()
    previous, turns[tag] = turns.get(tag), done

    def receive() -> int:
        try:
            if previous is not None:
                previous.wait()
            first = tensor.new_empty(_chunks(tensor, group, format)[0][1].nbytes, dtype=torch.uint8)
            source = dist.recv(first, group=group, tag=tag)
            peer = dist.get_group_rank(group, source)
            _start_receive(tensor, group, peer, tag, format, first, is_blocking=True).wait()
            return source
        finally:
            done.set()

    return receive


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Starts a ``send``. The tensor may be changed as soon as this returns."""
    check_format("format", format)
    if (group := member_group(group)) is None:
        return None
    peer = _peer("dst", group, dst, group_dst)
    if format is None:
        TrafficMeter("send").add(tensor.nbytes, 1.0)
        return dist.isend(tensor, group=group, tag=tag, group_dst=peer)
    tensor = plain("tensor", tensor)
    if is_debugging():
        announce_send(group, peer, tag, _described(tensor, format))
    values, meter = tensor.contiguous().view(1, -1), TrafficMeter("send")
    works = [
        group.send([_encode(layout, values[:, span], group, meter)], peer, tag)
        for span, layout in _chunks(tensor, group, format)
    ]
    return DeferredWork(lambda: _wait_all(works), [tensor], works)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Starts a ``recv`` from a given rank. The tensor is filled by the time the work is done."""
    check_format("format", format)
    if format is None:
        return dist.irecv(tensor, src, group, tag, group_src)
    if (group := member_group(group)) is None:
        return None
    tensor = plain("tensor", tensor)
    if src is None and group_src is None:
        return DeferredWork(_from_anyone(tensor, group, tag, format), [tensor]).start()
    return _start_receive(tensor, group, _peer("src", group, src, group_src), tag, format)


def batch_isend_irecv(
    p2p_op_list: list[dist.P2POp], *, format: WireFormat | None = DEFAULT_FORMAT
) -> list[dist.Work]:
    """Starts PyTorch's own ``P2POp``s together, and returns a work for each."""
    check_format("format", format)
    if not p2p_op_list or not all(isinstance(op, dist.P2POp) for op in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of one or more torch.distributed.P2POp")
    group = p2p_op_list[0].group
    if any(op.group is not group for op in p2p_op_list):
        raise ValueError("all of p2p_op_list must use the same group")
    if format is None:
        TrafficMeter("send").add(
            sum(op.tensor.nbytes for op in p2p_op_list if op.op is dist.isend), 1.0
        )
        return dist.batch_isend_irecv(p2p_op_list)
    tensors = [plain(f"p2p_op_list[{i}].tensor", op.tensor) for i, op in enumerate(p2p_op_list)]
    if _is_gloo(tensors[0], group):  # which batches nothing
        for op in p2p_op_list:
            _peer("peer", group, None, op.group_peer)
        starts = [isend if op.op is dist.isend else irecv for op in p2p_op_list]
        return [
            start(op.tensor, None, group, op.tag, op.group_peer, format=format)  # type: ignore[misc]
            for start, op in zip(starts, p2p_op_list, strict=True)
        ]
    packed = [
        pack(op, format, TrafficMeter("send") if op.op is dist.isend else None)
        for op in p2p_op_list
    ]
    works = dist.batch_isend_irecv([item.op for item in packed])

    def finish(item: Packed) -> None:
        _wait_all(works)
        item.unpack()

    return [
        DeferredWork(partial(finish, item), [t], works)
        for item, t in zip(packed, tensors, strict=True)
    ]


class Packed(NamedTuple):
    op: dist.P2POp  # moves the message
    unpack: Callable[[], None]  # to call once it has


def pack(op: dist.P2POp, format: WireFormat | None, meter: TrafficMeter | None) -> Packed:
    """The same send or receive, of the tensor's message in one piece. Only a send has a meter."""
    if format is None:
        if meter is not None:
            meter.add(op.tensor.nbytes, 1.0)
        return Packed(op, lambda: None)
    tensor = op.tensor.detach()
    layout = Layout.packed([Segment.of(tensor.shape, format, tensor)])
    if op.op is dist.isend:
        assert meter is not None
        message = _encode(layout, tensor.contiguous().view(1, -1), op.group, meter)
        return Packed(_carrying(op, message), lambda: None)
    message = tensor.new_empty(layout.nbytes, dtype=torch.uint8)
    whole = [(slice(None), layout)]
    return Packed(_carrying(op, message), lambda: _decode_into(tensor, whole, [message], [None]))


def _carrying(op: dist.P2POp, message: Tensor) -> dist.P2POp:
    return dist.P2POp(op.op, message, group=op.group, tag=op.tag, group_peer=op.group_peer)


def _encode(
    layout: Layout, values: Tensor, group: dist.ProcessGroup, meter: TrafficMeter
) -> Tensor:
    meter.add(layout.nbytes, values.nbytes / max(layout.nbytes, 1))
    rounding = Rounding(seed_from(next_seed(group), group.rank()))
    return codec.encode(layout, values, rounding=rounding)[0]


def _start_receive(
    tensor: Tensor,
    group: dist.ProcessGroup,
    peer: int,
    tag: int,
    format: WireFormat,
    first: Tensor | None = None,
    is_blocking: bool = False,
) -> dist.Work:
    if not is_debugging():
        return _post_receive(tensor, group, peer, tag, format, first)
    check = expect_send(group, peer, tag, _described(tensor, format))
    if is_blocking:  # nothing need be posted yet, and gloo aborts on a message that is too long
        check()
        return _post_receive(tensor, group, peer, tag, format, first)
    work = _post_receive(tensor, group, peer, tag, format, first)
    return DeferredWork(lambda: check() or work.wait(), [tensor])


def _described(tensor: Tensor, format: WireFormat) -> str:
    return f"shape {tuple(tensor.shape)} as {format}"


def _post_receive(
    tensor: Tensor,
    group: dist.ProcessGroup,
    peer: int,
    tag: int,
    format: WireFormat,
    first: Tensor | None,
) -> dist.Work:
    chunks = _chunks(tensor, group, format)
    messages = [tensor.new_empty(layout.nbytes, dtype=torch.uint8) for _, layout in chunks]
    if first is not None:
        messages[0] = first
    works = [None if m is first else group.recv([m], peer, tag) for m in messages]
    decode = partial(_decode_into, tensor, chunks, messages, works)
    return DeferredWork(decode, [tensor], [work for work in works if work is not None])


def _decode_into(
    tensor: Tensor,
    chunks: Sequence[tuple[slice, Layout]],
    messages: Sequence[Tensor],
    works: Sequence[dist.Work | None],
) -> None:
    out = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
    for (span, layout), message, work in zip(chunks, messages, works, strict=True):
        if work is not None:
            work.wait()
        if message.is_cuda and not _compat.has_own_dispatch(message):
            message.record_stream(torch.cuda.current_stream(message.device))  # it may be another
        codec.decode(layout, message[None], out.view(1, -1)[:, span])
    if out is not tensor:
        tensor.copy_(out)


def _chunks(
    tensor: Tensor, group: dist.ProcessGroup, format: WireFormat
) -> Sequence[tuple[slice, Layout]]:
    segment = Segment.of(tensor.shape, format, tensor)
    if not segment.numel:  # gloo cannot receive nothing from an unnamed rank
        return [(slice(None), Layout((), 0, ALIGNMENT))]
    if _is_gloo(tensor, group):
        return chunked((segment,), GlooLink.limit(segment.numel, 1))
    return [(slice(None), Layout.packed([segment]))]


def _is_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    is_gloo = _compat.backend_name(group, tensor.device) == "gloo"
    if is_gloo and tensor.device.type != "cpu":
        raise ValueError(f"gloo cannot send or receive {tensor.device.type} tensors; use NCCL")
    return is_gloo


def _peer(name: str, group: dist.ProcessGroup, rank: int | None, in_group: int | None) -> int:
    peer = group_rank(name, group, rank, in_group)
    if peer == group.rank():
        raise ValueError(f"{name} is this rank itself; send to or receive from another")
    return peer


def _wait_all(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait()
