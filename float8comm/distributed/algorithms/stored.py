"""Collectives on tensors that are FP8 already. They send the stored codes and scales."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from float8comm import codec
from float8comm.codec.blocks import INFER_BLOCK_SIZE, Blocks, concatenated, grid_shape
from float8comm.codec.layout import Layout
from float8comm.codec.segment import ALIGNMENT, Segment, aligned, ceil_div
from float8comm.distributed.algorithms import reduce
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.algorithms.grid_agreement import (
    GridAgreement,
    WrongAssumption,
    is_needed,
)
from float8comm.distributed.transport.base import Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.format import E8M0, MICRO_GROUPS

_GROUP = 128  # for sums that cannot keep their own grid on the way


class MetaComm:
    """The steps that involve other ranks. This one only works out shapes, for the compiler."""

    has_two_levels = False

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank = size, rank

    def run(self, name: str, collective: Callable[[], Blocks]) -> Blocks:
        return collective()

    def agree(self, blocks: Blocks, root: int | None = None) -> Blocks:
        """Puts ``blocks`` on a grid that all ranks share. A collective's first call decides."""
        return blocks

    def fitted(self, piece: Blocks) -> Blocks:
        """Puts a piece of what ``agree`` returned on the same grid."""
        return piece

    def gather(self, own: Tensor, compression_ratio: float) -> Tensor:
        return own.new_empty((self.size, own.numel()))

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> Tensor:
        return message

    def exchange(
        self, sends: list[Tensor], sizes: list[int], compression_ratio: float
    ) -> list[Tensor]:
        """Returns each rank's message, whose bytes ``sizes`` gives."""
        return [sends[0].new_empty(size) for size in sizes]

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        """Returns this rank's share of dimension 0, summed over the ranks in fp32."""
        shape = blocks.qdata.size(0) // self.size, *blocks.qdata.shape[1:]
        return blocks.qdata.new_empty(shape, dtype=torch.float32)


class GroupComm(MetaComm):
    def __init__(self, call: Call, group: dist.ProcessGroup, *, may_refine: bool = True) -> None:
        super().__init__(call.size, call.rank)
        self._call, self._group, self._may_refine = call, group, may_refine
        self._agreement: GridAgreement | None = None

    @property
    def has_two_levels(self) -> bool:  # type: ignore[override]
        return self._call.transport.geometry.topology.has_two_levels

    def run(self, name: str, collective: Callable[[], Blocks]) -> Blocks:
        self._name, self._has_agreed = name, False
        try:
            result = collective()
            if self._agreement and not self._agreement.is_confirmed:  # no message had room for it
                self._agreement.confirm(self._agreement.gather_headers())
        except WrongAssumption:
            self._has_agreed = False
            result = collective()
        if not self._may_refine and self._agreement and len(self._agreement.seen) > 1:
            raise RuntimeError(
                "the ranks' Float8CommTensors have different scale blocks, "
                f"{sorted(self._agreement.seen)}, after uneven slicing; run this collective "
                "outside torch.compile, or use from_hp again"
            )
        return result

    def agree(self, blocks: Blocks, root: int | None = None) -> Blocks:
        has_agreed, self._has_agreed = self._has_agreed, True
        if has_agreed or not is_needed(blocks):
            return blocks
        if self._agreement is None:
            shape = blocks.qdata.shape[1:] if self._name == "all_to_all" else blocks.qdata.shape
            key = self._name, shape, blocks.wire_dtype
            self._agreement = GridAgreement(self._call, self._group, key, blocks, root)
        return self.fitted(blocks)

    def fitted(self, piece: Blocks) -> Blocks:
        return self._agreement.fitted(piece) if self._agreement else piece

    def _header(self, like: Tensor) -> Tensor:
        """Returns what goes before each message.

        It is empty unless a block size is being assumed.
        """
        if self._agreement and not self._agreement.is_confirmed:
            return self._agreement.header()
        return like.new_empty(0, dtype=torch.uint8)

    def _opened(self, messages: Tensor, header: Tensor) -> Tensor:
        if self._agreement and len(header):
            self._agreement.confirm(messages[:, : len(header)])
        return messages[:, len(header) :]

    def gather(self, own: Tensor, compression_ratio: float) -> Tensor:
        header = self._header(own)
        messages = own.new_empty((self.size, len(header) + len(own)))
        torch.cat([header, own], out=messages[self.rank])
        gather_bytes(self._call, messages, compression_ratio)
        return self._opened(messages, header)

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> Tensor:
        header = self._header(message)
        message = torch.cat([header, message]) if len(header) else message
        transport, size = self._call.transport, message.numel()
        steps = transport.broadcast(message, root, self._call.meter, compression_ratio)
        transport.run(Signature(f"a broadcast of bytes from {root}", size, size), [steps])
        return self._opened(message[None], header)[0]

    def exchange(
        self, sends: list[Tensor], sizes: list[int], compression_ratio: float
    ) -> list[Tensor]:
        transport, header = self._call.transport, self._header(sends[0])
        sent = [len(header) + aligned(len(message)) for message in sends]
        received = [len(header) + aligned(size) for size in sizes]
        inbox, padding = header.new_empty(sum(received)), header.new_zeros(ALIGNMENT)
        outbox = torch.cat([p for m in sends for p in (header, m, padding[: -len(m) % ALIGNMENT])])

        def steps() -> Steps[None]:
            yield transport.exchange(inbox, outbox, received, sent)

        self._call.meter.add(sum(sent) - sent[self.rank], compression_ratio)
        signature = Signature("an all_to_all of bytes", np.array(sent), np.array(received))
        transport.run(signature, [steps()])
        messages = inbox.split(received)
        if len(header):
            self._opened(torch.stack([message[: len(header)] for message in messages]), header)
        return [m.narrow(0, len(header), size) for m, size in zip(messages, sizes, strict=True)]

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        out = super().sum(blocks, dtype, factor)
        if not out.numel():
            return out
        if blocks.wire_dtype == E8M0:
            return self._sum_mx(blocks, dtype, factor, out)
        pieces = [piece.in_rows() for piece in blocks.split(0, [len(out)] * self.size)]
        order, segment, _ = pieces[0]
        is_too_fine = 32 * segment.scale_count > max(out.numel(), 32)
        if self.has_two_levels or is_too_fine:
            # Nodes send on sums, not stored bytes; and a grid cut this fine outweighs its codes.
            parts = blocks.dequantize(dtype).contiguous().view(self.size, out.numel())
            segment = Segment.compressed(out.numel(), out.numel(), _GROUP, blocks.qdata.dtype)
            reduce.reduce_scatter(self._call, (segment,), parts, out.view(1, -1), factor)
            return out
        layout = Layout.packed([segment])
        (slot,), header = layout.slots, self._header(out)
        outbox = header.new_empty((self.size, len(header) + layout.nbytes))
        outbox[:, : len(header)] = header
        for message, (_, _, piece) in zip(outbox[:, len(header) :], pieces, strict=True):
            message[: segment.numel] = _flat_bytes(piece.qdata.contiguous())
            message.narrow(0, slot.scales_at, 4 * segment.scale_count).copy_(_scale_bytes(piece))
        inbox = self._opened(self._swap_rows(outbox, layout, dtype), header)
        codec.decode_sum(layout, inbox[:, None], None, 0, factor, out.view(1, -1))
        return out.view([out.size(dim) for dim in order]).movedim(list(range(out.ndim)), order)

    def _sum_mx(self, blocks: Blocks, dtype: torch.dtype, factor: float, out: Tensor) -> Tensor:
        """Sums MXFP8 tensors, whose values survive a second rounding in the same blocks."""
        extents = blocks.extents()
        order = sorted(range(out.ndim), key=lambda dim: extents[dim] != 1)
        parts = blocks.dequantize(dtype).unflatten(0, (self.size, -1))
        parts = parts.permute(0, *(dim + 1 for dim in order))
        width = parts.size(-1)
        parts = F.pad(parts, (0, -width % MICRO_GROUPS[E8M0])).contiguous()  # no block crosses rows
        sums = out.new_empty(parts.shape[1:])
        segment = Segment.compressed(sums.numel(), sums.numel(), _GROUP, E8M0)
        reduce.reduce_scatter(self._call, (segment,), parts.flatten(1), sums.view(1, -1), factor)
        return sums[..., :width].movedim(list(range(out.ndim)), order)

    def _swap_rows(self, outbox: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        call, inbox = self._call, torch.empty_like(outbox)
        inbox[self.rank] = outbox[self.rank]

        def steps() -> Steps[None]:
            ratio = layout.density * dtype.itemsize
            (everyone,) = call.transport.levels.rails
            yield everyone.all_to_all(inbox, outbox, call.meter, ratio)

        checksum = zlib.crc32(layout.table_bytes)
        call.transport.run(
            Signature("reduce_scatter", layout.numel, layout.numel, checksum), [steps()]
        )
        return inbox


def all_gather(comm: MetaComm, blocks: Blocks, dtype: torch.dtype) -> Blocks:
    blocks = comm.agree(blocks if blocks.qdata.ndim else blocks.unsqueezed(0))
    messages = comm.gather(_pack(blocks), _compression_ratio([blocks], dtype))
    unpack = partial(_unpack, like=blocks, shape=blocks.qdata.shape, grid=blocks.scale.shape)
    return concatenated([unpack(message) for message in messages.unbind()], 0)


def broadcast(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, root: int) -> Blocks:
    blocks = comm.agree(blocks, root)
    message = comm.broadcast(_pack(blocks), root, _compression_ratio([blocks], dtype))
    return _unpack(message, blocks, blocks.qdata.shape, blocks.scale.shape).cloned()


def all_to_all(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, *splits: int) -> Blocks:
    """Exchanges rows as codes and scales.

    ``splits`` are the rows to send to each rank, and then the rows to receive from each.
    """
    sent, received = splits[: comm.size], splits[comm.size :]
    if blocks.block[0] != 1 and (is_needed(blocks) or not blocks.is_whole(0)):
        blocks = blocks.refined(0, math.gcd(*sent))._replace(block_size_may_differ=True)
    pieces = [comm.fitted(piece) for piece in comm.agree(blocks).split(0, sent)]
    return concatenated(_exchange(comm, pieces, received, dtype), 0)


def reduce_scatter(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, factor: float) -> Blocks:
    """Sums and scatters.

    The sum is rounded once, to the same block size, so that it stays FP8 for the next step.
    """
    if not comm.has_two_levels:  # where each rank sums values, whatever its blocks
        blocks = comm.agree(blocks)
    sums = comm.sum(blocks, dtype, factor)
    if blocks.wire_dtype == E8M0 and dtype == torch.float16:
        reduce.mark_fp16_overflow(sums)
    total = Blocks.quantize(sums, blocks.block, blocks.wire_dtype)
    return total._replace(block_size_may_differ=blocks.block_size_may_differ)


def all_reduce(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, factor: float) -> Blocks:
    if not blocks.qdata.ndim:
        return all_reduce(comm, blocks.unsqueezed(0), dtype, factor).squeezed([0])
    blocks, shape = comm.agree(blocks), blocks.qdata.shape

    def padded_size(dim: int) -> int:
        step = comm.size * (blocks.extent(dim) or 1)
        return ceil_div(shape[dim], step) * step

    # Share out the first dimension that needs under 2% of padding, else the one that needs least.
    dims = list(range(len(shape)))
    dim = next((d for d in dims if 50 * padded_size(d) <= 51 * shape[d]), None)
    if dim is None:
        dim = min(dims, key=lambda d: padded_size(d) / shape[d])
    dims[0], dims[dim] = dim, 0
    agreed = (
        blocks.padded(dim, padded_size(dim)).permuted(dims)._replace(block_size_may_differ=False)
    )
    part = reduce_scatter(comm, agreed, dtype, factor)._replace(block_size_may_differ=False)
    total = all_gather(comm, part, dtype).permuted(dims)
    if total.qdata.size(dim) != shape[dim]:
        total = total.sliced(dim, 0, shape[dim])
    # Ranks that hold another shape may have shared out another dimension, with other blocks.
    block_size_may_differ = blocks.block_size_may_differ or INFER_BLOCK_SIZE in blocks.block
    return Blocks(
        total.qdata.contiguous(), total.scale.contiguous(), total.block, block_size_may_differ
    )


def _exchange(
    comm: MetaComm, pieces: list[Blocks], rows: Sequence[int], dtype: torch.dtype
) -> list[Blocks]:
    like = pieces[0]
    shapes = [(count, *like.qdata.shape[1:]) for count in rows]
    grids = [(*grid_shape([count], like.block[:1]), *like.scale.shape[1:]) for count in rows]
    scale_bytes = [like.scale.itemsize * math.prod(grid) for grid in grids]
    sizes = [n + math.prod(shape) for n, shape in zip(scale_bytes, shapes, strict=True)]
    others = [piece for peer, piece in enumerate(pieces) if peer != comm.rank]
    receives = comm.exchange([*map(_pack, pieces)], sizes, _compression_ratio(others, dtype))
    return list(map(_unpack, receives, [like] * len(rows), shapes, grids))


def _pack(blocks: Blocks) -> Tensor:
    return torch.cat([_scale_bytes(blocks), _flat_bytes(blocks.qdata.contiguous())])


def _scale_bytes(blocks: Blocks) -> Tensor:
    return _flat_bytes(blocks.scale.clone(memory_format=torch.contiguous_format))


def _flat_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _unpack(message: Tensor, like: Blocks, shape: Sequence[int], grid: Sequence[int]) -> Blocks:
    scale, codes = message.split([like.scale.itemsize * math.prod(grid), math.prod(shape)])
    return like._replace(
        qdata=codes.view(like.qdata.dtype).view(shape),
        scale=scale.clone().view(like.scale.dtype).view(grid),  # the clone aligns it
    )


def _compression_ratio(pieces: Sequence[Blocks], dtype: torch.dtype) -> float:
    codes = sum(p.qdata.numel() for p in pieces)
    if isinstance(codes, torch.SymInt):
        return 1.0  # only shapes are being worked out
    return codes * dtype.itemsize / max(codes + sum(p.scale.nbytes for p in pieces), 1)
