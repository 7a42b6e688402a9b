"""``torch.distributed``'s sends and receives, with a ``format``.

Both ends need the same shape and format. Every transfer is posted when it is called, so transfers
between two ranks match in the order of the calls, as PyTorch's do.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, codec, hardware, switch
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, Rounding, seed_from
from float8comm.codec.segment import ALIGNMENT, Segment
from float8comm.distributed.algorithms.plans import chunked
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    compressible,
    group_rank,
    member_group,
)
from float8comm.distributed.transport.agreement import expect, is_debugging, tell
from float8comm.distributed.transport.gloo import GlooTransport, tag_for
from float8comm.distributed.transport.launch import meter_for, uses_gloo
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import placement_of
from float8comm.distributed.transport.work import DeferredWork, has_streams
from float8comm.format import WireFormat, check_format, narrows
from float8comm.tracking import TrafficMeter

Group = dist.ProcessGroup | None

_SIGNATURE = struct.Struct("3q")  # the elements, a checksum, and the transfer's number on its tag
_MOST_ENCLOSED = 1 << 16  # bytes, up to which a copy costs less than a message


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
    if (group := member_group(group)) is None:
        return -1
    is_wrapped = _compat.is_torchft(group)
    if is_wrapped and group_src is None:
        raise ValueError("torchft's groups have no global ranks; pass the sender as group_src")
    if not _compresses(format, tensor) and not is_wrapped:
        _make_known_to_sender(group, tensor)
        return dist.recv(tensor, src, group, tag, group_src)
    work = irecv(tensor, src, group, tag, group_src, format=format)
    assert work is not None
    work.wait()
    if is_wrapped and group_src is not None:
        return group_src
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
    if _compat.is_torchft(group):
        start = partial(isend, tensor, dst, tag=tag, group_dst=group_dst, format=format)
        return _compat.call_inner_group(group, start, async_op=True)
    peer = _peer("dst", group, dst, group_dst)
    if not _compresses(format, tensor):
        meter_for("send", group, tensor.device).add(tensor.nbytes, 1.0, peer)
        return dist.isend(tensor, group=group, tag=tag, group_dst=peer)
    return _start_send(compressible("tensor", tensor), group, peer, tag, format)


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
    if (group := member_group(group)) is None:
        return None
    if _compat.is_torchft(group):
        start = partial(irecv, tensor, src, tag=tag, group_src=group_src, format=format)
        return _compat.call_inner_group(group, start, async_op=True)
    if not _compresses(format, tensor):
        _make_known_to_sender(group, tensor)
        return dist.irecv(tensor, src, group, tag, group_src)
    tensor = compressible("tensor", tensor)
    peer = None if src is None and group_src is None else _peer("src", group, src, group_src)
    return _Receive(tensor, group, peer, tag, format).start()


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
_OWN_OPS = {stock: own for own, stock in _STOCK_OPS.items()}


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
    if not any(_compresses(format, op.tensor) for op in p2p_op_list):
        meter = meter_for("send", group, p2p_op_list[0].tensor.device)
        for op in p2p_op_list:
            meter.add(op.tensor.nbytes if op.op is dist.isend else 0, 1.0, op.group_peer)
        return dist.batch_isend_irecv(p2p_op_list)
    tensors = [
        compressible(f"p2p_op_list[{i}].tensor", op.tensor) for i, op in enumerate(p2p_op_list)
    ]
    if _is_gloo(tensors[0], group):  # which batches nothing
        peers = [_peer("peer", group, None, op.group_peer) for op in p2p_op_list]
        return [
            _OWN_OPS[op.op](tensor, None, group, op.tag, peer, format=format)
            for op, tensor, peer in zip(p2p_op_list, tensors, peers, strict=True)
        ]
    packed = [  # with no tag, since NCCL has none
        dist.P2POp(op.op, tensor, group=group, group_peer=op.group_peer)
        for op, tensor in zip(p2p_op_list, tensors, strict=True)
    ]
    unpacks = [pack(op, format, "send") for op in packed]
    works = dist.batch_isend_irecv(packed)
    # NCCL gives one work for the whole batch. A backend that gives one each may not wait twice.
    awaited = [[work] for work in works] if len(works) == len(packed) else [works] * len(packed)

    def finish(unpack: Callable[[], None], own: list[dist.Work], timeout: timedelta | None) -> None:
        _wait_all(own, group, tensors[0], timeout)
        unpack()

    return [
        DeferredWork(partial(finish, unpack, own), [tensor], own)
        for unpack, tensor, own in zip(unpacks, tensors, awaited, strict=True)
    ]


def _compresses(format: WireFormat | None, tensor: object) -> TypeGuard[WireFormat]:
    return narrows(format, getattr(tensor, "dtype", None)) and not switch.state.is_off


def _peer(name: str, group: dist.ProcessGroup, rank: int | None, in_group: int | None) -> int:
    peer = group_rank(name, group, rank, in_group)
    if peer == group.rank():
        raise ValueError(f"{name} is this rank itself; send to or receive from another")
    return peer


@_compat.profiled("float8comm::send")
def _start_send(
    tensor: Tensor, group: dist.ProcessGroup, peer: int, tag: int, format: WireFormat
) -> dist.Work:
    if is_debugging():
        tell(group, peer, f"a transfer with tag {tag}", _described(tensor, format))
    transfer, works, number = _transfer_of(tensor, group, format), [], 0
    values, meter = tensor.contiguous().view(1, -1), meter_for("send", group, tensor.device)
    if transfer.checksum is not None:
        sends = state_of(group).sends
        number, sends[peer, tag] = sends[peer, tag], sends[peer, tag] + 1
        envelope = bytearray(_SIGNATURE.pack(tensor.numel(), transfer.checksum, number))
        if transfer.enclosed:
            envelope.extend(_encode(transfer.enclosed, values, format, group, peer, meter).numpy())
        works.append(group.send([torch.frombuffer(envelope, dtype=torch.uint8)], peer, tag))
    messages = []
    for span, layout in transfer.chunks:
        messages.append(_encode(layout, values[:, span], format, group, peer, meter))
        works.append(group.send(messages[-1:], peer, transfer.tag(tag, number, layout)))

    def finish(timeout: timedelta | None) -> None:
        _wait_all(works, group, tensor, timeout)
        while messages:
            _keep_for_current_stream(messages.pop())

    return DeferredWork(finish, [tensor], works)


def pack(op: dist.P2POp, format: WireFormat | None, operation: str) -> Callable[[], None]:
    """Makes ``op`` move its tensor's message, in one piece. Returns what to call once it has.

    ``track()`` lists a send under ``operation``.
    """
    tensor, is_send = op.tensor, op.op is dist.isend
    if not is_send:
        _make_known_to_sender(op.group, tensor)
    if not _compresses(format, tensor):
        if is_send:
            meter_for(operation, op.group, tensor.device).add(tensor.nbytes, 1.0, op.group_peer)
        return lambda: None
    chunks = _transfer(tensor.shape, format, tensor.dtype, tensor.device, on_gloo=False).chunks
    ((_, layout),) = chunks
    if is_send:
        values = tensor.detach().contiguous().view(1, -1)
        meter = meter_for(operation, op.group, tensor.device)
        op.tensor = _encode(layout, values, format, op.group, op.group_peer, meter)
        return partial(_keep_for_current_stream, op.tensor)
    op.tensor = tensor.new_empty((1, layout.nbytes), dtype=torch.uint8)
    return partial(_decode_into, tensor.detach(), chunks, [op.tensor])


def _make_known_to_sender(group: dist.ProcessGroup, tensor: Tensor) -> None:
    """Lets the sender's ``track()`` find which node this rank is on."""
    placement_of(group, tensor.device)


def _keep_for_current_stream(message: Tensor) -> None:
    """NCCL lets go of a message once any stream waits for it, even one that did not allocate it."""
    if has_streams(message):
        message.record_stream(torch.accelerator.current_stream(message.device))  # type: ignore[arg-type]


class _Transfer(NamedTuple):
    chunks: Sequence[tuple[slice, Layout]]
    checksum: int | None  # on gloo, for the signature that goes first
    enclosed: Layout | None = None  # in place of chunks, a message that follows in the same send

    def tag(self, tag: int, number: int, layout: Layout) -> int:
        return 0 if self.checksum is None else tag_for(hash((tag, number)), layout.nbytes)


def _transfer_of(tensor: Tensor, group: dist.ProcessGroup, format: WireFormat) -> _Transfer:
    return _transfer(tensor.shape, format, tensor.dtype, tensor.device, _is_gloo(tensor, group))


@lru_cache(maxsize=256)
def _transfer(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device, on_gloo: bool
) -> _Transfer:
    segment = Segment.of(shape, format, dtype, device)
    sizes = GlooTransport.tuning.chunk_sizes(segment.numel) if on_gloo else []
    chunks = [(span, Layout.packed(pieces)) for span, pieces in chunked([segment], sizes)]
    if on_gloo:
        checksum = zlib.crc32(repr(segment.on_wire).encode())
        if len(chunks) == 1 and chunks[0][1].nbytes <= _MOST_ENCLOSED:
            return _Transfer((), checksum, chunks[0][1])
        return _Transfer(chunks, checksum)
    padding = Layout(Layout.packed([]).table, 0, ALIGNMENT)  # all that an empty tensor sends
    return _Transfer(chunks or [(slice(None), padding)], None)


def _encode(
    layout: Layout,
    values: Tensor,
    format: WireFormat,
    group: dist.ProcessGroup,
    peer: int,
    meter: TrafficMeter,
) -> Tensor:
    meter.add(layout.nbytes, values.nbytes / layout.nbytes, peer)
    seed, rounding = state_of(group).next_seed(), DEFAULT_ROUNDING
    if format.rounding == "stochastic":
        rounding = Rounding(seed_from(seed_from(*seed), group.rank()))
    return codec.encode(layout, values, rounding=rounding)


class _Receive:
    """Posts a receive at once, if it can tell which of its peer's transfers it will get.

    One from any source cannot, nor can one that follows it. They wait for the signature first.
    """

    def __init__(
        self,
        tensor: Tensor,
        group: dist.ProcessGroup,
        peer: int | None,
        tag: int,
        format: WireFormat,
    ) -> None:
        self._tensor, self._group, self._peer, self._tag = tensor, group, peer, tag
        self._format, self._transfer = format, _transfer_of(tensor, group, format)
        self._state = state_of(group)
        self._works: list[dist.Work] = []
        self._check_in_store: Callable[[], None] = lambda: None
        _make_known_to_sender(group, tensor)

    @_compat.profiled("float8comm::recv")
    def start(self) -> DeferredWork:
        state, peer, tag, outputs = self._state, self._peer, self._tag, [self._tensor]
        if self._transfer.checksum is None:
            if peer is None:
                raise ValueError("only gloo can receive from any source; pass src")
            self._post(0)
            return DeferredWork(self._decode, outputs, self._works, self._source)
        # Gloo aborts on a message that is too long, so this has room for whatever the peer sends.
        self._envelope = bytearray(_SIGNATURE.size + _MOST_ENCLOSED)
        self._inbox = torch.frombuffer(self._envelope, dtype=torch.uint8)
        with state.receiving:
            if peer is None:
                self._header = self._group.recv_anysource([self._inbox], tag)
            else:
                self._header = self._group.recv([self._inbox], peer, tag)
            if peer is not None and tag not in state.unmatched_receives:
                self._post(state.receives[peer, tag])
                state.receives[peer, tag] += 1
                return DeferredWork(self._finish, outputs, source=self._source)
            state.unmatched_receives.append(tag)
        work = DeferredWork(self._match_and_finish, outputs, source=self._source)
        work.start()
        return work

    def _source(self) -> int:
        return _compat.source_rank(self._header) if self._peer is None else self._peer

    def _post(self, number: int) -> None:
        group, peer, transfer = self._group, self._source(), self._transfer
        if is_debugging():
            topic, own = f"a transfer with tag {self._tag}", _described(self._tensor, self._format)
            self._check_in_store = expect(group, peer, topic, own, on_any_thread=True)
        self._messages = []
        for _, layout in transfer.chunks:
            self._messages.append(self._tensor.new_empty((1, layout.nbytes), dtype=torch.uint8))
            tag = transfer.tag(self._tag, number, layout)
            self._works.append(group.recv(self._messages[-1:], peer, tag))

    def _wait(self, work: dist.Work, timeout: timedelta | None) -> None:
        _wait_all([work], self._group, self._tensor, timeout)

    def _match_and_finish(self, timeout: timedelta | None) -> None:
        self._wait(self._header, timeout)
        with self._state.receiving:
            self._state.unmatched_receives.remove(self._tag)
            self._state.receives[self._source(), self._tag] += 1
        self._post(_SIGNATURE.unpack_from(self._envelope)[2])
        self._decode(timeout)

    def _finish(self, timeout: timedelta | None) -> None:
        self._wait(self._header, timeout)
        self._decode(timeout)

    def _decode(self, timeout: timedelta | None) -> None:
        self._check_in_store()
        if self._transfer.checksum is not None:
            numel, checksum, _ = _SIGNATURE.unpack_from(self._envelope)
            if checksum != self._transfer.checksum:
                raise ValueError(
                    f"ranks disagree on a transfer: rank {self._source()} of the group sends "
                    f"{numel} elements, and rank {self._group.rank()} expects "
                    f"{self._tensor.numel()}, with {_described(self._tensor, self._format)}"
                )

        if layout := self._transfer.enclosed:
            message = self._inbox.as_strided((1, layout.nbytes), (0, 1), _SIGNATURE.size)
            return _decode_into(self._tensor, [(slice(None), layout)], [message])

        def arriving() -> Iterator[Tensor]:
            for work, message in zip(self._works, self._messages, strict=True):
                self._wait(work, timeout)
                yield message

        return _decode_into(self._tensor, self._transfer.chunks, arriving())


def _described(tensor: Tensor, format: WireFormat) -> str:
    return f"shape {tuple(tensor.shape)} as {hardware.resolved(format, tensor.device)}"


def _decode_into(
    tensor: Tensor, chunks: Sequence[tuple[slice, Layout]], messages: Iterable[Tensor]
) -> None:
    out = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
    row = out.view(1, -1)
    for (span, layout), message in zip(chunks, messages, strict=True):
        _keep_for_current_stream(message)
        codec.decode(layout, message, row if len(chunks) == 1 else row[:, span])
    if out is not tensor:
        tensor.copy_(out)


def _is_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    on_gloo = _compat.backend_name(group, tensor.device) == "gloo"
    if on_gloo and tensor.device.type != "cpu":
        raise ValueError(f"gloo cannot send or receive {tensor.device.type} tensors; use NCCL")
    return on_gloo


def _wait_all(
    works: Sequence[dist.Work], group: dist.ProcessGroup, like: Tensor, timeout: timedelta | None
) -> None:
    # Gloo's transfers keep the time-out that the group began with. On NCCL, one blocks the host.
    limit = []
    if uses_gloo(group, like.device):
        limit = [max(_compat.timeout_reader(group, like.device)(), timeout or timedelta())]
    for work in works:
        work.wait(*limit)
