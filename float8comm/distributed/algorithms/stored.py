"""Collectives on tensors that are FP8 already. They send the stored codes and scales.

Which calls a rank makes never depends on its layout until the ranks have compared theirs.
"""

import math

import torch
from torch import Tensor

from float8comm import codec, hardware
from float8comm.blocks import INFER_BLOCK_SIZE, Blocks, concatenated
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment, ceil_div
from float8comm.distributed.algorithms import reduce
from float8comm.distributed.algorithms.stored_messages import Peers
from float8comm.distributed.transport.launch import Call
from float8comm.format import E8M0, MICRO_GROUPS, WireFormat

_GROUP = 128  # for terms that cannot keep their own grid on the way


def all_gather(peers: Peers, blocks: Blocks) -> Blocks:
    blocks = blocks if blocks.qdata.ndim else blocks.unsqueezed(0)
    shape = peers.size, *blocks.qdata.shape
    (stack,) = peers.send("all_gather", [blocks.unsqueezed(0)], [shape])
    rows, size = shape[1], stack.block[1]
    # The compiler may leave the block size to the shapes.
    if size != 1 and peers.size > 1 and (size or not isinstance(rows, torch.SymInt)):
        stack = stack.refined(1, int(rows) or 1)
    qdata, scale = (x.flatten(0, 1) for x in stack.cloned(torch.contiguous_format)[:2])
    return Blocks(qdata, scale, stack.block[1:], stack.block_size_may_differ or size != 1)


def broadcast(peers: Peers, blocks: Blocks, root: int) -> Blocks:
    if not blocks.qdata.ndim:
        return broadcast(peers, blocks.unsqueezed(0), root).squeezed([0])
    stack = blocks.unsqueezed(0)
    (stack,) = peers.send("broadcast", [stack], [stack.qdata.shape], root)
    return stack.squeezed([0]).cloned(torch.contiguous_format)


def all_to_all(peers: Peers, blocks: Blocks, *splits: int) -> Blocks:
    """Takes the rows to send to each rank, and then the rows to receive from each."""
    sent, received = splits[: peers.size], splits[peers.size :]
    stacks = [piece.unsqueezed(0) for piece in blocks.refined(0, 0).split(0, sent)]
    shapes = [(1, rows, *blocks.qdata.shape[1:]) for rows in received]
    arrived = peers.send("all_to_all", stacks, [*shapes])
    return concatenated([stack.squeezed([0]) for stack in arrived], 0)


def reduce_scatter(peers: Peers, blocks: Blocks, factor: float) -> Blocks:
    """Rounds the sum once, to the same block size, so that it stays FP8 for the next step."""
    shape = blocks.qdata.size(0) // peers.size, *blocks.qdata.shape[1:]
    sums = blocks.qdata.new_empty(shape, dtype=torch.float32)
    if peers.call and sums.numel():
        sums = _sum(peers, peers.call, blocks, factor, sums)
    if blocks.wire_dtype == E8M0 and peers.dtype == torch.float16:
        reduce.mark_fp16_overflow(sums)
    total = Blocks.quantize(sums, blocks.block, blocks.wire_dtype)
    return total._replace(block_size_may_differ=blocks.block_size_may_differ)


def all_reduce(peers: Peers, blocks: Blocks, factor: float) -> Blocks:
    if not blocks.qdata.ndim:
        return all_reduce(peers, blocks.unsqueezed(0), factor).squeezed([0])
    shape, dims = blocks.qdata.shape, list(range(blocks.qdata.ndim))

    def padded_size(dim: int) -> int:
        step = peers.size * (_GROUP if dim == len(shape) - 1 else 1)  # so as to cut no usual group
        return ceil_div(shape[dim], step) * step

    # Share out the first dimension that needs under 2% of padding, else the one that needs least.
    dim = next((d for d in dims if 50 * padded_size(d) <= 51 * shape[d]), None)
    if dim is None:
        dim = min(dims, key=lambda d: padded_size(d) / shape[d])
    dims[0], dims[dim] = dim, 0
    part = reduce_scatter(peers, blocks.padded(dim, padded_size(dim)).permuted(dims), factor)
    total = all_gather(peers, part).permuted(dims)
    if total.qdata.size(dim) != shape[dim]:
        total = total.sliced(dim, 0, shape[dim])
    # Ranks that hold another shape may have shared out another dimension, with other blocks.
    block_size_may_differ = blocks.block_size_may_differ or INFER_BLOCK_SIZE in blocks.block
    total = total.mapped(Tensor.contiguous, total.block)
    return total._replace(block_size_may_differ=block_size_may_differ)


def _sum(peers: Peers, call: Call, blocks: Blocks, factor: float, out: Tensor) -> Tensor:
    """Returns this rank's share of dimension 0, summed in fp32, in the memory of ``out``."""
    dtype, numel = peers.dtype, out.numel()
    if call.transport.geometry.topology.has_two_levels:
        # Nodes send on sums, and not stored bytes, so the ranks' layouts make no difference.
        parts = blocks.dequantize(dtype).contiguous().view(peers.size, numel)
        code_dtype = hardware.wire_dtype(WireFormat(), out.device)
        segment = Segment.compressed(numel, numel, _GROUP, code_dtype)
        reduce.reduce_scatter(call, (segment,), parts, out.view(1, -1), factor)
        return out
    stack = _terms(blocks, peers.size, dtype)
    (stack,) = peers.send("reduce_scatter", [stack], [stack.qdata.shape])
    if stack.wire_dtype == E8M0:  # whose kernels take only whole blocks along rows
        order, segment = list(range(out.ndim)), Segment.uncompressed(numel, dtype)
        codes, scales = stack.dequantize(dtype), stack.scale[:, :0]
    else:
        order, segment, _ = stack.selected(0, 0).in_rows()
        codes, scales = stack.in_rows()[2][:2]
    layout = Layout.packed([segment])
    messages = out.new_empty((peers.size, layout.nbytes), dtype=torch.uint8)
    for at, field in (0, codes), (layout.slots[0].scales_at, scales):
        slot = messages.narrow(1, at, field.nbytes // peers.size)
        slot.view(field.dtype).view(field.shape).copy_(field)
    codec.decode_sum(layout, messages[:, None], None, 0, factor, out.view(1, -1))
    return out.view([out.size(dim) for dim in order]).movedim(list(range(out.ndim)), order)


def _terms(blocks: Blocks, ranks: int, dtype: torch.dtype) -> Blocks:
    """Stacks each rank's share, and rounds it again if its scales would outweigh its codes."""
    fine = blocks.refined(0, blocks.qdata.size(0) // ranks)
    stack = fine.mapped(lambda x: x.unflatten(0, (ranks, -1)), (1, *fine.block))
    qdata, scale = stack[:2]
    if 8 * scale.nbytes <= max(qdata.numel(), 32 * ranks):
        return stack
    # Blocks grow first along the dimensions where they were longest, which mix values already.
    block, left = [1] * qdata.ndim, MICRO_GROUPS.get(blocks.wire_dtype, _GROUP)
    spans = [
        min(b or math.inf, n) for b, n in zip(blocks.extents(), blocks.qdata.shape, strict=True)
    ]
    for dim in sorted(range(1, qdata.ndim), key=lambda dim: (spans[dim - 1], dim), reverse=True):
        block[dim], left = left, max(left // qdata.size(dim), 1)
    coarse = Blocks.quantize(stack.dequantize(dtype), block, blocks.wire_dtype)
    return coarse._replace(block_size_may_differ=blocks.block_size_may_differ)
