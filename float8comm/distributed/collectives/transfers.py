"""The messages of one send or receive, whose arguments have been checked."""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import PLAIN, Rounding, seed_from
from float8comm.codec.segment import ALIGNMENT, Segment
from float8comm.distributed.algorithms.chunking import chunk_sizes, chunked
from float8comm.distributed.transport.agreement import announce_send, expect_send, is_debugging
from float8comm.distributed.transport.gloo import GlooTransport, tag_for
from float8comm.distributed.transport.launch import uses_gloo
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.work import DeferredWork, has_streams
from float8comm.format import WireFormat
from float8comm.tracking import TrafficMeter


def start_send(
    tensor: Tensor, group: dist.ProcessGroup, peer: int, tag: int, format: WireFormat
) -> dist.Work:
    if is_debugging():
        announce_send(group, peer, tag, _described(tensor, format))
    transfer, works = _transfer_of(tensor, group, format), []
    values, meter = tensor.contiguous().view(1, -1), TrafficMeter("send")
    if transfer.signature is not None:
        works.append(group.send([transfer.signature], peer, tag))
    for span, layout in transfer.chunks:
        message = _encode(layout, values[:, span], format, group, meter)
        works.append(group.send([message], peer, transfer.tag(tag, layout)))
    return DeferredWork(partial(wait_all, works, group, tensor), [tensor], works)


def pack(
    op: dist.P2POp, format: WireFormat | None, meter: TrafficMeter | None
) -> Callable[[], None]:
    """Makes ``op`` move its tensor's message, in one piece. Returns what to call once it has.

    Only a send has a meter.
    """
    tensor = op.tensor
    if format is None:
        if meter is not None:
            meter.add(tensor.nbytes, 1.0)
        return _nothing
    chunks = _transfer(tensor.shape, format, tensor.dtype, tensor.device, False).chunks
    ((_, layout),) = chunks
    if meter is not None:
        op.tensor = _encode(
            layout, tensor.detach().contiguous().view(1, -1), format, op.group, meter
        )
        return _nothing
    op.tensor = tensor.new_empty((1, layout.nbytes), dtype=torch.uint8)
    return partial(_decode_into, tensor.detach(), chunks, [op.tensor])


def _nothing() -> None:
    pass


class _Transfer(NamedTuple):
    chunks: Sequence[tuple[slice, Layout]]
    signature: Tensor | None  # on gloo it goes first: the number of elements, and a checksum

    def tag(self, tag: int, layout: Layout) -> int:
        return 0 if self.signature is None else tag_for(-1 - tag, layout.nbytes)  # NCCL has no tags


def _transfer_of(tensor: Tensor, group: dist.ProcessGroup, format: WireFormat) -> _Transfer:
    return _transfer(tensor.shape, format, tensor.dtype, tensor.device, is_gloo(tensor, group))


@lru_cache(maxsize=256)
def _transfer(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device, on_gloo: bool
) -> _Transfer:
    segment = Segment.of(shape, format, dtype, device)
    sizes = chunk_sizes(GlooTransport.tuning, segment.numel) if on_gloo else []
    chunks = [(span, Layout.packed(pieces)) for span, pieces in chunked([segment], sizes)]
    if not on_gloo:
        return _Transfer(
            chunks or [(slice(None), Layout(Layout.packed([]).table, 0, ALIGNMENT))], None
        )
    checksum = zlib.crc32(repr(segment).encode())
    return _Transfer(chunks, torch.tensor([segment.numel, checksum], device="cpu"))


def _encode(
    layout: Layout,
    values: Tensor,
    format: WireFormat,
    group: dist.ProcessGroup,
    meter: TrafficMeter,
) -> Tensor:
    meter.add(layout.nbytes, values.nbytes / layout.nbytes)
    seed, rounding = state_of(group).next_seed(), PLAIN
    if format.rounding == "stochastic":
        rounding = Rounding(seed_from(seed_from(*seed), group.rank()))
    return codec.encode(layout, values, rounding=rounding)


class Receive:
    """Posts a receive. One from any source learns its sender from the signature, and posts then."""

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
        self._works: list[dist.Work] = []
        self._signature = torch.empty(2, dtype=torch.int64, device="cpu")
        if self._transfer.signature is None:
            if peer is None:
                raise ValueError("only gloo can receive from any source; pass src")
        elif peer is None:
            self._works.append(group.recv_anysource([self._signature], tag))
        else:
            self._works.append(group.recv([self._signature], peer, tag))

    def start(self) -> DeferredWork:
        queued, outputs = state_of(self._group).last_queued_receive, [self._tensor]
        self._previous, self._posted = queued.get(self._tag), threading.Event()
        # While an earlier receive has yet to post, this one might take its data.
        if self._peer is None or (self._previous and not self._previous.is_set()):
            queued[self._tag] = self._posted
            work = DeferredWork(self._post_and_finish, outputs, source=self._source)
            work.start()
            return work
        self._post()
        return DeferredWork(self._finish, outputs, self._works, source=self._source)

    def _source(self) -> int:
        return _compat.source_rank(self._works[0]) if self._peer is None else self._peer

    def _post(self) -> None:
        group, peer, transfer = self._group, self._source(), self._transfer
        self._check_in_store = None
        if is_debugging():
            self._check_in_store = expect_send(
                group, peer, self._tag, _described(self._tensor, self._format)
            )
        self._messages = []
        for _, layout in transfer.chunks:
            self._messages.append(
                message := self._tensor.new_empty((1, layout.nbytes), dtype=torch.uint8)
            )
            self._works.append(group.recv([message], peer, transfer.tag(self._tag, layout)))

    def _post_and_finish(self) -> None:
        try:
            wait_all(self._works, self._group, self._tensor)
            if self._previous:
                self._previous.wait()
            self._post()
        finally:
            self._posted.set()
        self._finish(has_signature=True)

    def _finish(self, has_signature: bool = False) -> None:
        if self._check_in_store:
            self._check_in_store()
        works = self._works
        if (expected := self._transfer.signature) is not None:
            wait_all([] if has_signature else works[:1], self._group, self._tensor)
            if not torch.equal(self._signature, expected):
                raise ValueError(
                    f"ranks disagree on a transfer: rank {self._source()} of the group sends "
                    f"{self._signature[0]} elements, and rank {self._group.rank()} expects "
                    f"{expected[0]}, with {_described(self._tensor, self._format)}"
                )
            works = works[1:]

        def arriving() -> Iterator[Tensor]:
            for work, message in zip(works, self._messages, strict=True):
                wait_all([work], self._group, self._tensor)
                yield message

        _decode_into(self._tensor, self._transfer.chunks, arriving())


def _described(tensor: Tensor, format: WireFormat) -> str:
    return f"shape {tuple(tensor.shape)} as {format}"


def _decode_into(
    tensor: Tensor, chunks: Sequence[tuple[slice, Layout]], messages: Iterable[Tensor]
) -> None:
    out = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
    row = out.view(1, -1)
    for (span, layout), message in zip(chunks, messages, strict=True):
        if has_streams(message):  # it may have been allocated on another
            message.record_stream(torch.accelerator.current_stream(message.device))  # type: ignore[arg-type]
        codec.decode(layout, message, row if len(chunks) == 1 else row[:, span])
    if out is not tensor:
        tensor.copy_(out)


def is_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    is_gloo = _compat.backend_name(group, tensor.device) == "gloo"
    if is_gloo and tensor.device.type != "cpu":
        raise ValueError(f"gloo cannot send or receive {tensor.device.type} tensors; use NCCL")
    return is_gloo


def wait_all(works: Sequence[dist.Work], group: dist.ProcessGroup, like: Tensor) -> None:
    # Gloo's transfers keep the time-out that the group began with. On NCCL, one blocks the host.
    limit = [_compat.timeout_reader(group, like.device)()] if uses_gloo(group, like.device) else []
    for work in works:
        work.wait(*limit)
