"""The messages of one send or receive, whose arguments have been checked."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, codec, hardware, switch
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, Rounding, seed_from
from float8comm.codec.segment import ALIGNMENT, Segment
from float8comm.distributed.algorithms.plans import chunked
from float8comm.distributed.transport.agreement import expect, is_debugging, tell
from float8comm.distributed.transport.gloo import GlooTransport, tag_for
from float8comm.distributed.transport.launch import uses_gloo
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.work import DeferredWork, has_streams
from float8comm.format import WireFormat
from float8comm.tracking import TrafficMeter


@_compat.profiled("float8comm::send")
def start_send(
    tensor: Tensor, group: dist.ProcessGroup, peer: int, tag: int, format: WireFormat
) -> dist.Work:
    if is_debugging():
        tell(group, peer, f"a transfer with tag {tag}", _described(tensor, format))
    transfer, works, number = _transfer_of(tensor, group, format), [], 0
    values, meter = tensor.contiguous().view(1, -1), TrafficMeter("send")
    if transfer.checksum is not None:
        sends = state_of(group).sends
        number, sends[peer, tag] = sends[peer, tag], sends[peer, tag] + 1
        signature = torch.tensor([tensor.numel(), transfer.checksum, number], device="cpu")
        works.append(group.send([signature], peer, tag))
    messages = []
    for span, layout in transfer.chunks:
        messages.append(_encode(layout, values[:, span], format, group, meter))
        works.append(group.send(messages[-1:], peer, transfer.tag(tag, number, layout)))

    def finish(timeout: timedelta | None) -> None:
        wait_all(works, group, tensor, timeout)
        while messages:
            _keep_for_current_stream(messages.pop())

    return DeferredWork(finish, [tensor], works)


def pack(
    op: dist.P2POp, format: WireFormat | None, meter: TrafficMeter | None
) -> Callable[[], None]:
    """Makes ``op`` move its tensor's message, in one piece. Returns what to call once it has.

    Only a send has a meter.
    """
    tensor = op.tensor
    if format is None or switch.state.is_off:
        if meter is not None:
            meter.add(tensor.nbytes, 1.0)
        return _nothing
    chunks = _transfer(tensor.shape, format, tensor.dtype, tensor.device, False).chunks
    ((_, layout),) = chunks
    if meter is not None:
        op.tensor = _encode(
            layout, tensor.detach().contiguous().view(1, -1), format, op.group, meter
        )
        return partial(_keep_for_current_stream, op.tensor)
    op.tensor = tensor.new_empty((1, layout.nbytes), dtype=torch.uint8)
    return partial(_decode_into, tensor.detach(), chunks, [op.tensor])


def _nothing() -> None:
    pass


def _keep_for_current_stream(message: Tensor) -> None:
    """NCCL lets go of a message once any stream waits for it, even one that did not allocate it."""
    if has_streams(message):
        message.record_stream(torch.accelerator.current_stream(message.device))  # type: ignore[arg-type]


class _Transfer(NamedTuple):
    chunks: Sequence[tuple[slice, Layout]]
    # On gloo a signature goes first: the elements, this, and the transfer's number on its tag.
    checksum: int | None

    def tag(self, tag: int, number: int, layout: Layout) -> int:
        return 0 if self.checksum is None else tag_for(hash((tag, number)), layout.nbytes)


def _transfer_of(tensor: Tensor, group: dist.ProcessGroup, format: WireFormat) -> _Transfer:
    return _transfer(tensor.shape, format, tensor.dtype, tensor.device, is_gloo(tensor, group))


@lru_cache(maxsize=256)
def _transfer(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device, on_gloo: bool
) -> _Transfer:
    segment = Segment.of(shape, format, dtype, device)
    sizes = GlooTransport.tuning.chunk_sizes(segment.numel) if on_gloo else []
    chunks = [(span, Layout.packed(pieces)) for span, pieces in chunked([segment], sizes)]
    if not on_gloo:
        return _Transfer(
            chunks or [(slice(None), Layout(Layout.packed([]).table, 0, ALIGNMENT))], None
        )
    return _Transfer(chunks, zlib.crc32(repr(segment.on_wire).encode()))


def _encode(
    layout: Layout,
    values: Tensor,
    format: WireFormat,
    group: dist.ProcessGroup,
    meter: TrafficMeter,
) -> Tensor:
    meter.add(layout.nbytes, values.nbytes / layout.nbytes)
    seed, rounding = state_of(group).next_seed(), DEFAULT_ROUNDING
    if format.rounding == "stochastic":
        rounding = Rounding(seed_from(seed_from(*seed), group.rank()))
    return codec.encode(layout, values, rounding=rounding)


class Receive:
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

    @_compat.profiled("float8comm::recv")
    def start(self) -> DeferredWork:
        state, peer, tag, outputs = self._state, self._peer, self._tag, [self._tensor]
        if self._transfer.checksum is None:
            if peer is None:
                raise ValueError("only gloo can receive from any source; pass src")
            self._post(0)
            return DeferredWork(self._decode, outputs, self._works, self._source)
        self._signature = torch.empty(3, dtype=torch.int64, device="cpu")
        with state.receiving:
            if peer is None:
                self._header = self._group.recv_anysource([self._signature], tag)
            else:
                self._header = self._group.recv([self._signature], peer, tag)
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
        self._check_in_store: Callable[[], None] = _nothing
        if is_debugging():
            topic, own = f"a transfer with tag {self._tag}", _described(self._tensor, self._format)
            self._check_in_store = expect(group, peer, topic, own, on_any_thread=True)
        self._messages = []
        for _, layout in transfer.chunks:
            self._messages.append(self._tensor.new_empty((1, layout.nbytes), dtype=torch.uint8))
            tag = transfer.tag(self._tag, number, layout)
            self._works.append(group.recv(self._messages[-1:], peer, tag))

    def _wait(self, work: dist.Work, timeout: timedelta | None) -> None:
        wait_all([work], self._group, self._tensor, timeout)

    def _match_and_finish(self, timeout: timedelta | None) -> None:
        self._wait(self._header, timeout)
        with self._state.receiving:
            self._state.unmatched_receives.remove(self._tag)
            self._state.receives[self._source(), self._tag] += 1
        self._post(int(self._signature[2]))
        self._decode(timeout)

    def _finish(self, timeout: timedelta | None) -> None:
        self._wait(self._header, timeout)
        self._decode(timeout)

    def _decode(self, timeout: timedelta | None) -> None:
        self._check_in_store()
        if self._transfer.checksum is not None:
            numel, checksum, _ = self._signature.tolist()
            if checksum != self._transfer.checksum:
                raise ValueError(
                    f"ranks disagree on a transfer: rank {self._source()} of the group sends "
                    f"{numel} elements, and rank {self._group.rank()} expects "
                    f"{self._tensor.numel()}, with {_described(self._tensor, self._format)}"
                )

        def arriving() -> Iterator[Tensor]:
            for work, message in zip(self._works, self._messages, strict=True):
                self._wait(work, timeout)
                yield message

        _decode_into(self._tensor, self._transfer.chunks, arriving())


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


def is_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    is_gloo = _compat.backend_name(group, tensor.device) == "gloo"
    if is_gloo and tensor.device.type != "cpu":
        raise ValueError(f"gloo cannot send or receive {tensor.device.type} tensors; use NCCL")
    return is_gloo


def wait_all(
    works: Sequence[dist.Work], group: dist.ProcessGroup, like: Tensor, timeout: timedelta | None
) -> None:
    # Gloo's transfers keep the time-out that the group began with. On NCCL, one blocks the host.
    limit = []
    if uses_gloo(group, like.device):
        limit = [max(_compat.timeout_reader(group, like.device)(), timeout or timedelta())]
    for work in works:
        work.wait(*limit)
