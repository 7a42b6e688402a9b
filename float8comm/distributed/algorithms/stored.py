"""Collectives on tensors that are FP8 already. They send the stored codes and scales."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.codec.blocks import EVEN, Blocks, concatenated, grid_shape
from float8comm.codec.layout import Layout
from float8comm.codec.segment import ALIGNMENT, Segment, ceil_div
from float8comm.distributed.algorithms import reduce
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.transport.base import Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.distributed.transport.store import settle

_GROUP = 128  # for sums that cannot keep their own grid on the way


class MetaComm:
    """The steps that involve other ranks. This one only works out shapes, for the compiler."""

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank = size, rank

    def agree(self, blocks: Blocks) -> Blocks:
        """Refines a grid to one that all ranks can share."""
        return blocks

    def gather(self, messages: Tensor, compression_ratio: float) -> None:
        pass

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> None:
        pass

    def exchange(
        self, sends: list[Tensor], sizes: list[int], compression_ratio: float
    ) -> list[Tensor]:
        """Returns each rank's message, whose bytes ``sizes`` gives."""
        return [sends[0].new_empty(size) for size in sizes]

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        """This rank's share of dimension 0, summed over the ranks in fp32."""
        return blocks.scale.new_empty((blocks.qdata.size(0) // self.size, *blocks.qdata.shape[1:]))


class GroupComm(MetaComm):
    def __init__(self, call: Call, group: dist.ProcessGroup, *, may_refine: bool = True) -> None:
        super().__init__(call.size, call.rank)
        self._call, self._group, self._may_refine = call, group, may_refine

    def agree(self, blocks: Blocks) -> Blocks:
        # Uneven slices can give ranks different block sizes, so agree on one before sending.
        if not blocks.block_size_may_differ and all(size <= 1 for size in blocks.block):
            return blocks
        extents = settle(
            self._group, "grid", blocks.extents(), lambda every: [*set(map(tuple, every))]
        )
        if not self._may_refine and len(extents) > 1:
            raise RuntimeError(
                f"the ranks' Float8CommTensors have different scale blocks, {extents}, after "
                "uneven slicing; run this collective outside torch.compile, or use from_hp again"
            )
        return blocks.refined_to([math.gcd(*sizes) for sizes in zip(*extents, strict=True)])

    def gather(self, messages: Tensor, compression_ratio: float) -> None:
        gather_bytes(self._call, messages, compression_ratio)

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> None:
        transport, size = self._call.transport, message.numel()
        steps = transport.broadcast(message, root, self._call.meter, compression_ratio)
        transport.run(Signature(f"a broadcast of bytes from {root}", size, size), [steps])

    def exchange(
        self, sends: list[Tensor], sizes: list[int], compression_ratio: float
    ) -> list[Tensor]:
        transport, filler = self._call.transport, sends[0].new_zeros(ALIGNMENT)
        sends = [message if message.numel() else filler for message in sends]  # none may be empty
        sent, received = [len(message) for message in sends], [n or ALIGNMENT for n in sizes]
        inbox = filler.new_empty(sum(received))

        def steps() -> Steps[None]:
            yield transport.exchange(inbox, torch.cat(sends), received, sent)

        self._call.meter.add(sum(sent) - sent[self.rank], compression_ratio)
        signature = Signature("an all_to_all of bytes", np.array(sent), np.array(received))
        transport.run(signature, [steps()])
        return [message[:n] for message, n in zip(inbox.split(received), sizes, strict=True)]

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        out = super().sum(blocks, dtype, factor)
        if not out.numel():
            return out
        pieces = [piece.in_rows() for piece in blocks.split(0, [len(out)] * self.size)]
        order, segment, _ = pieces[0]
        is_too_fine = 32 * segment.scale_count > max(out.numel(), 32)
        if self._call.transport.geometry.topology.has_two_levels or is_too_fine:
            # Nodes send on sums, not stored bytes; and a grid cut this fine outweighs its codes.
            parts = blocks.dequantize(dtype).contiguous().view(self.size, out.numel())
            segment = Segment.compressed(out.numel(), out.numel(), _GROUP, blocks.qdata.dtype)
            reduce.reduce_scatter(self._call, (segment,), parts, out.view(1, -1), factor)
            return out
        layout = Layout.packed([segment])
        (slot,), outbox = layout.slots, out.new_empty((self.size, layout.nbytes), dtype=torch.uint8)
        for message, (_, _, piece) in zip(outbox, pieces, strict=True):
            message[: segment.numel] = _flat_bytes(piece.qdata.contiguous())
            message.narrow(0, slot.scales_at, 4 * segment.scale_count).copy_(_scale_bytes(piece))
        ratio = layout.density * dtype.itemsize
        reduce.reduce_scatter_messages(self._call, layout, outbox, ratio, out.view(1, -1), factor)
        return out.view([out.size(dim) for dim in order]).movedim(list(range(out.ndim)), order)


def all_gather(comm: MetaComm, blocks: Blocks, dtype: torch.dtype) -> Blocks:
    blocks = comm.agree(blocks if blocks.qdata.ndim else blocks.unsqueezed(0))
    own = _pack(blocks)
    messages = own.new_empty((comm.size, own.numel()))
    messages[comm.rank] = own
    comm.gather(messages, _compression_ratio([blocks], dtype))
    unpack = partial(_unpack, like=blocks, shape=blocks.qdata.shape, grid=blocks.scale.shape)
    return concatenated([unpack(message) for message in messages.unbind()], 0)


def broadcast(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, root: int) -> Blocks:
    blocks = comm.agree(blocks)
    message = _pack(blocks)
    comm.broadcast(message, root, _compression_ratio([blocks], dtype))
    return _unpack(message, blocks, blocks.qdata.shape, blocks.scale.shape).cloned()


def all_to_all(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, *splits: int) -> Blocks:
    """``splits`` are the rows to send to each rank, and then the rows to receive from each."""
    sent, received = splits[: comm.size], splits[comm.size :]
    if not blocks.is_whole(0) and blocks.block[0] != 1:
        blocks = blocks.refined(0, math.gcd(*sent))._replace(block_size_may_differ=True)
    pieces = comm.agree(blocks).split(0, sent)
    return concatenated(_exchange(comm, pieces, received, dtype), 0)


def reduce_scatter(comm: MetaComm, blocks: Blocks, dtype: torch.dtype, factor: float) -> Blocks:
    """The sum is rounded once, to the same block size, so that it stays FP8 for the next step."""
    blocks = comm.agree(blocks)
    total = Blocks.quantize(comm.sum(blocks, dtype, factor), blocks.block, blocks.qdata.dtype)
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
    block_size_may_differ = blocks.block_size_may_differ or EVEN in blocks.block
    return Blocks(
        total.qdata.contiguous(), total.scale.contiguous(), total.block, block_size_may_differ
    )


def _exchange(
    comm: MetaComm, pieces: list[Blocks], rows: Sequence[int], dtype: torch.dtype
) -> list[Blocks]:
    like = pieces[0]
    shapes = [(count, *like.qdata.shape[1:]) for count in rows]
    grids = [(*grid_shape([count], like.block[:1]), *like.scale.shape[1:]) for count in rows]
    sizes = [4 * math.prod(g) + math.prod(shape) for shape, g in zip(shapes, grids, strict=True)]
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
    scale, codes = message.split([4 * math.prod(grid), math.prod(shape)])
    return like._replace(
        qdata=codes.view(like.qdata.dtype).view(shape),
        scale=scale.clone().view(torch.float32).view(grid),  # the clone aligns it
    )


def _compression_ratio(pieces: Sequence[Blocks], dtype: torch.dtype) -> float:
    codes, scales = sum(p.qdata.numel() for p in pieces), sum(p.scale.numel() for p in pieces)
    if isinstance(codes, torch.SymInt):
        return 1.0  # only shapes are being worked out
    return codes * dtype.itemsize / max(codes + 4 * scales, 1)
