"""Reduce-scatter and all-reduce. Sums of encoded terms are made in fp32, in rank order."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from float8comm import codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import ALIGNMENT, Segment, aligned
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.gather import gather_buffer, gather_messages
from float8comm.distributed.algorithms.plans import Segments
from float8comm.distributed.transport import Communicator, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.distributed.transport.topology import Topology

_TERMS, _SUMS, _IN_NODE = range(3)  # the roundings of a reduction, each with its own noise
_PACKED = Segment.uncompressed(1, torch.float32)


def reduce_scatter(
    call: Call, segments: Segments, parts: Tensor, out: Tensor, factor: float
) -> None:
    """Sends each rank its part, encoded, and then sums what arrives into a single row."""

    def reduce(chunk: plans.Chunk) -> Steps[None]:
        residual = residuals.get(chunk)
        terms = yield from _collect_terms(call, chunk, parts[:, chunk.span], factor, residual)
        if call.context.sums is None:
            codec.decode_sum(*terms, out[:, chunk.span])
        else:
            message = out.new_empty((1, chunk.dense.nbytes), dtype=torch.uint8)
            _encode_sum(call, chunk, terms, message, factor, residual, out.dtype)
            codec.decode(chunk.dense, message, out[:, chunk.span])

    plan = plans.for_reduce_scatter(call.transport.geometry, segments)
    if plan.may_pack_later:
        codec.precompile(_PACKED, parts.dtype, parts.device, "sum")
    residuals = _residuals(call, plan)
    call.transport.run(plan.signature, map(reduce, plan.chunks))


def all_reduce(
    call: Call,
    segments: Segments,
    values: Tensor,
    out: Tensor,
    factor: float,
    *,
    is_one_tensor: bool = False,
) -> None:
    """Reduces one row into another, which may be the same. ``segments`` describe the whole row.

    Replicas on another mesh dimension must take the same steps. They share a tensor's size but not
    a bucket's, so the size counts only for ``is_one_tensor``.
    """
    geometry, context = call.transport.geometry, call.context
    goes_by_size = is_one_tensor and call.size > 2 and not geometry.topology.has_two_levels
    is_small = goes_by_size and segments[0].numel * call.size <= geometry.tuning.one_step_numel
    if goes_by_size:
        _precompile_both_ways(segments[0], values.dtype, values.device)
    # A scaling policy needs the rounding of the sum. Residuals are each rank's own affair.
    if (call.size <= 2 or is_small) and context.terms is None:
        plan = plans.by_parts("all_reduce", geometry, segments, 1)
        _all_reduce_in_one_step(call, plan, values, out, factor)
    else:
        plan = plans.by_partition(geometry, segments)
        if plan.may_pack_later:
            codec.precompile(_PACKED, values.dtype, values.device, "sum")
        _all_reduce_in_two_steps(call, plan, values, out, factor)


def _precompile_both_ways(segment: Segment, dtype: torch.dtype, device: torch.device) -> None:
    """The next batch may take the other number of steps."""
    codec.precompile(segment, dtype, device, "encode", "decode", "sum")
    if dtype == torch.float16 and segment.saturates:  # as in `_encode_sum`
        codec.precompile(segment, dtype, device, "sum in fp32")
        codec.precompile(segment, torch.float32, device, "encode")
    else:
        codec.precompile(segment, dtype, device, "sum and encode")


def _all_reduce_in_one_step(
    call: Call, plan: plans.Plan, values: Tensor, out: Tensor, factor: float
) -> None:
    """Gathers and sums all the terms on every rank. Its own is rounded too, so that all agree."""

    def reduce(chunk: plans.Chunk) -> Steps[None]:
        layout, piece = chunk.dense, values[:, chunk.span]
        messages, mine = gather_buffer(call, chunk, values)
        codec.encode(layout, piece, mine, rounding=call.rounding(chunk.is_stochastic, _TERMS, None))
        if chunk in residuals:
            # The errors are -(-exact + rounded), a sum that the kernels make with no fp32 copy.
            errors = torch.neg(piece, out=residuals[chunk])
            codec.decode_sum(layout, mine.expand(2, 1, -1), errors, 0, -1.0, errors)
        ratio = layout.density * values.itemsize * 2 / call.size  # beside a ring's bytes
        yield call.transport.everyone.all_gather(messages, call.meter, ratio)
        codec.decode_sum(layout, messages[:, None], None, 0, factor, out[:, chunk.span])

    residuals = _residuals(call, plan)
    call.transport.run(plan.signature, map(reduce, plan.chunks))


def _all_reduce_in_two_steps(
    call: Call, plan: plans.Plan, values: Tensor, out: Tensor, factor: float
) -> None:
    """Reduce-scatters an equal share of every segment, and then gathers the encoded sums."""

    def reduce(chunk: plans.Chunk) -> Steps[None]:
        residual, ratio = residuals.get(chunk), chunk.dense.density * values.itemsize
        terms = yield from _collect_terms(call, chunk, values[:, chunk.span], factor, residual)
        messages, mine = gather_buffer(call, chunk, values)
        _encode_sum(call, chunk, terms, mine, factor, residual, out.dtype)
        del terms
        yield from gather_messages(call, chunk.order, messages, ratio)
        codec.decode(chunk.everyone, messages, out[:, chunk.span])

    residuals = _residuals(call, plan)
    call.transport.run(plan.signature, map(reduce, plan.chunks))


def _residuals(call: Call, plan: plans.Plan) -> dict[plans.Chunk, Tensor]:
    """Returns each chunk's columns of the residual, if the call has one."""
    if (residual := call.context.residual) is None:
        return {}
    if not plan.chunks or not plan.chunks[0].rounds_only_sums:
        whole = residual.new_buffer()
        return {chunk: whole[:, chunk.span] for chunk in plan.chunks}
    order = plan.chunks[0].order
    whole = residual.new_buffer(tuple(order.everyone[order.block]), plan.widths)
    pieces = whole.split([chunk.dense.numel for chunk in plan.chunks], 1)
    return dict(zip(plan.chunks, pieces, strict=True))


class _Terms(NamedTuple):
    """The arguments of ``codec.decode_sum``."""

    layout: Layout
    messages: Tensor
    own: Tensor
    own_at: int
    factor: float


def _collect_terms(
    call: Call, chunk: plans.Chunk, values: Tensor, factor: float, residual: Tensor | None
) -> Steps[_Terms]:
    """Brings this rank the terms of its part's sum: one for each rank, or for each node."""
    (sent, kept), ratio = chunk.terms, chunk.dense.density * values.itemsize
    (node, rails), remaining = call.transport.levels, factor
    if chunk.backend_sums_in_node:
        values, remaining = yield from _reduce_in_node(call, node, chunk, values, factor)
        if residual is not None or call.context.terms is not None:
            # Residuals and scaling limits are in the units of the result, on either transport.
            values, remaining = values.float().mul_(remaining), 1.0
    elif chunk.has_two_levels:
        values = yield from _exchange_in_node(call, node, chunk, values, factor, residual)
        remaining = 1.0
    if residual is not None and chunk.rounds_only_sums:
        values.add_(residual, alpha=factor)
    rounding = call.rounding(chunk.is_stochastic, _TERMS, call.context.terms)
    boxes = call.transport.new_messages(values, 2 * sent.parts, sent.nbytes)
    inbox, outbox = boxes[: sent.parts], boxes[sent.parts :]
    codec.encode(sent, values, outbox, rounding=rounding)
    if residual is not None:
        errors = _errors(sent, values, outbox)
        errors = errors.div_(factor) if chunk.has_two_levels else errors
        if chunk.has_two_levels and chunk.compresses_in_node:
            _keep_sums_errors(chunk, chunk.residuals[1], errors, residual)
        else:
            residual.copy_(errors)
    steps, start = [], 0
    for rail in rails:
        rows = slice(start, start := start + rail.size)
        steps.append(rail.all_to_all(inbox[rows], outbox[rows], call.meter, ratio))
    yield steps
    return _Terms(kept, inbox[: rails[0].size, None], values, chunk.order.own, remaining)


def _reduce_in_node(
    call: Call, node: Communicator, chunk: plans.Chunk, values: Tensor, factor: float
) -> Steps[tuple[Tensor, float]]:
    """Returns this node's sums of the parts on this rank's rails, and the factor that they lack.

    [Note: the sum inside a node]
    The backend's reduce-scatter makes it, in the values' dtype, as a stock run would. That needs no
    connections of its own, can use the switch, and rounds far less than the next level does. Where
    nodes hold consecutive ranks, each node's parts are a contiguous input for it. Otherwise the
    parts are first packed in rail order, as are those that NCCL would find unaligned. It is always
    a SUM, since an average would weigh unequal nodes wrongly, and NCCL cannot use the switch for
    one.
    """
    topology, block = call.transport.geometry.topology, chunk.order.block
    numel, itemsize = chunk.dense.numel, values.itemsize
    pitch = aligned(numel * itemsize) // itemsize
    sums = values.new_empty((block.stop - block.start, pitch))
    scale = _scale_against_overflow(factor, topology) if values.dtype == torch.float16 else 1.0
    is_aligned = pitch == numel and chunk.span.start * itemsize % ALIGNMENT == 0
    if chunk.needs_packing or scale != 1.0 or not is_aligned:
        allocate = values.new_empty if topology.is_regular else values.new_zeros  # for proxies
        packed = allocate((chunk.packing.parts, pitch))
        if pitch > numel:
            packed[:, numel:].zero_()  # or PyTorch's check for NaN might find one there
        codec.pack(chunk.packing, values, scale, packed[:, :numel])
        yield node.reduce_scatter(sums.view(1, -1), packed.view(1, -1), call.meter)
    else:
        yield node.reduce_scatter(sums, values.reshape(sums.shape[0], -1), call.meter)
    return sums[:, :numel], factor / scale


def _scale_against_overflow(factor: float, topology: Topology) -> float:
    """Returns a power of two, so exact, under which a node's sum fits wherever an average does."""
    return 2.0 ** math.floor(math.log2(min(max(abs(factor), 1 / topology.rail_count), 1.0)))


def _exchange_in_node(
    call: Call,
    node: Communicator,
    chunk: plans.Chunk,
    values: Tensor,
    factor: float,
    residual: Tensor | None,
) -> Steps[Tensor]:
    """Returns this node's fp32 sums of the parts on this rank's rails, times ``factor``.

    This is for terms that are compressed inside the node, and for gloo, whose sends outrun its own
    reduce-scatter.
    """
    sent, kept = chunk.in_node(values.dtype)
    # Apart, so that the outbox can be freed first.
    inbox = call.transport.new_messages(values, sent.parts, sent.nbytes)
    outbox = call.transport.new_messages(values, sent.parts, sent.nbytes)
    codec.encode(sent, values, outbox, rounding=call.rounding(chunk.is_stochastic, _IN_NODE, None))
    if residual is not None and chunk.compresses_in_node:
        residual.copy_(_errors(sent, values, outbox))
    inbox, outbox = inbox.view(node.size, kept.parts, -1), outbox.view(node.size, kept.parts, -1)
    yield node.all_to_all(inbox, outbox, call.meter, sent.density * values.itemsize)
    del outbox
    sums = values.new_empty((kept.parts, kept.numel), dtype=torch.float32)
    codec.decode_sum(kept, inbox, values, node.rank, factor, sums)
    return sums


def _encode_sum(
    call: Call,
    chunk: plans.Chunk,
    terms: _Terms,
    out: Tensor,
    factor: float,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> None:
    """Sums the terms, and encodes the sum to be decoded to ``dtype``."""
    if (limits := call.context.sums) is not None:
        limits = limits._replace(limit=limits.limit * abs(terms.factor))
    rounding = call.rounding(chunk.is_stochastic, _SUMS, limits)
    may_hide_overflow = chunk.saturates and dtype == torch.float16
    if residual is None and not may_hide_overflow:
        codec.decode_sum_encode(*terms, out, rounding)
        return
    total = out.new_empty((1, chunk.dense.numel), dtype=torch.float32)
    codec.decode_sum(*terms, total)
    if may_hide_overflow:
        mark_fp16_overflow(total)
    codec.encode(chunk.dense, total, out, rounding=rounding)
    if residual is None:
        return
    errors = _errors(chunk.dense, total, out).div_(factor)
    if chunk.rounds_only_sums:
        residual[chunk.order.own] = errors[0]  # this rank's own term was not rounded
    else:
        _keep_sums_errors(chunk, chunk.residuals[2], errors, residual)


def mark_fp16_overflow(sums: Tensor) -> None:
    """Makes infinite the fp32 sums that fp16 cannot hold, which a decoder might saturate."""
    sums.masked_fill_(sums.half().isinf(), torch.inf)


def _errors(layout: Layout, exact: Tensor, messages: Tensor) -> Tensor:
    """Returns what rounding took from ``exact``, or zero in the parts that the layout skips."""
    rounded = exact.to(torch.float32, copy=True)
    codec.decode(layout, messages, rounded)
    return torch.sub(exact, rounded, out=rounded)


def _keep_sums_errors(chunk: plans.Chunk, layout: Layout, errors: Tensor, residual: Tensor) -> None:
    """Puts a sum's errors in the residual.

    Each part is rounded at one level only, so this overwrites nothing but zeros.
    """
    messages = codec.encode(chunk.residuals[0], errors)
    codec.decode(layout, messages, residual)
