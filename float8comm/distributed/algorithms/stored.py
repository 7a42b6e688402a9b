"""Collectives on tensors that are FP8 already. They send the stored codes and scales."""

import json
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from float8comm.codec.blocks import EVEN, Blocks, concatenated, grid_shape
from float8comm.codec.layout import Segment, ceil_div
from float8comm.distributed.algorithms import flat
from float8comm.distributed.transport.base import Exchange, Link, Steps
from float8comm.distributed.transport.store import share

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
        self, sends: list[Tensor], receives: list[Tensor], compression_ratio: float
    ) -> None:
        pass

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        """This rank's share of dimension 0, summed over the ranks in fp32."""
        return blocks.scale.new_empty((blocks.qdata.size(0) // self.size, *blocks.qdata.shape[1:]))


class GroupComm(MetaComm):
    def __init__(self, link: Link, *, may_refine: bool = True) -> None:
        super().__init__(link.size, link.rank)
        self._link, self._may_refine = link, may_refine

    def agree(self, blocks: Blocks) -> Blocks:
        # A slice may have changed the blocks on some ranks and left the others no trace of it.
        if not blocks.block_size_may_differ and all(size <= 1 for size in blocks.block):
            return blocks
        extents = [*map(json.loads, share(self._link.group, "grid", json.dumps(blocks.extents())))]
        if not self._may_refine and any(other != extents[0] for other in extents):
            raise RuntimeError(
                f"the ranks' Float8CommTensors have different scale blocks, {extents}, after "
                "uneven slicing; run this collective outside torch.compile, or use from_hp again"
            )
        return blocks.refined_to([math.gcd(*sizes) for sizes in zip(*extents, strict=True)])

    def gather(self, messages: Tensor, compression_ratio: float) -> None:
        self._link.run([self._link.gather(messages, compression_ratio)])

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> None:
        self._link.run([self._link.broadcast(message, root, compression_ratio)])

    def exchange(
        self, sends: list[Tensor], receives: list[Tensor], compression_ratio: float
    ) -> None:
        def steps() -> Steps[None]:
            peers = self._link.peers
            yield Exchange(
                [(p, sends[p]) for p in peers], [(p, receives[p]) for p in peers], compression_ratio
            )

        receives[self.rank].copy_(sends[self.rank])
        self._link.run([steps()])

    def sum(self, blocks: Blocks, dtype: torch.dtype, factor: float) -> Tensor:
        out = super().sum(blocks, dtype, factor)
        rows = [len(out)] * self.size
        pieces = [piece._replace(block_size_may_differ=False) for piece in blocks.split(0, rows)]
        if self._link.topology.has_two_levels or 32 * pieces[0].scale.numel() > max(
            out.numel(), 32
        ):
            # Nodes send on sums, not stored bytes; and a grid cut this fine outweighs its codes.
            parts = blocks.dequantize(dtype).contiguous().view(self.size, out.numel())
            segment = Segment.compressed(out.numel(), out.numel(), _GROUP, blocks.qdata.dtype)
            flat.reduce_scatter(self._link, (segment,), parts, out.view(-1), factor)
            return out
        out.zero_()
        for term in _exchange(self, pieces, rows, dtype):
            out += term._replace(scale=term.scale * factor).dequantize(torch.float32)
        return out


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
    # Which dimension was shared out depends on the shape, which may differ on other groups.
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
    receives = [
        like.qdata.new_empty(4 * math.prod(grid) + math.prod(shape), dtype=torch.uint8)
        for shape, grid in zip(shapes, grids, strict=True)
    ]
    others = [piece for peer, piece in enumerate(pieces) if peer != comm.rank]
    comm.exchange([_pack(piece) for piece in pieces], receives, _compression_ratio(others, dtype))
    return list(map(_unpack, receives, [like] * len(rows), shapes, grids))


def _pack(blocks: Blocks) -> Tensor:
    scale = blocks.scale.clone(memory_format=torch.contiguous_format)
    return torch.cat([_flat_bytes(scale), _flat_bytes(blocks.qdata.contiguous())])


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
