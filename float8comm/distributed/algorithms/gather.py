"""All-gather and broadcast. Every rank decodes the same messages, its own too."""

from __future__ import annotations  # or each call would evaluate its inner function's

from torch import Tensor

from float8comm import codec
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.plans import Segments
from float8comm.distributed.transport import Signature, Steps
from float8comm.distributed.transport.launch import Call


def all_gather(call: Call, segments: Segments, own: Tensor, parts: Tensor) -> None:
    """Encodes this rank's part, a single row, gathers the messages, and decodes them all."""

    def gather(chunk: plans.Chunk) -> Steps[None]:
        messages, mine = gather_buffer(call, chunk, own)
        rounding = call.rounding(chunk.is_stochastic, 0, call.context.terms)
        codec.encode(chunk.dense, own[:, chunk.span], mine, rounding=rounding)
        yield from gather_messages(call, chunk, messages, chunk.dense.density * own.itemsize)
        codec.decode(chunk.everyone, messages, parts[:, chunk.span])

    plan = plans.by_parts("all_gather", call.transport.geometry, segments, call.size)
    call.transport.run(plan.signature, map(gather, plan.chunks))


def gather_buffer(call: Call, chunk: plans.Chunk, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns room for everyone's message, and this rank's row of it."""
    own = chunk.order.block.start + chunk.order.own
    messages = call.transport.new_messages(like, chunk.everyone.parts, chunk.dense.nbytes)
    return messages, messages[own : own + 1]


def gather_messages(call: Call, chunk: plans.Chunk, messages: Tensor, ratio: float) -> Steps[None]:
    """Gathers every rank's message.

    With two levels, a message enters a node once, on its rail, and is passed on inside.
    """
    if not chunk.has_two_levels:
        yield call.transport.everyone.all_gather(messages, call.meter, ratio)
        return
    node, rails = call.transport.levels
    start = chunk.order.block.start
    steps = []
    for rail in rails:
        steps.append(rail.all_gather(messages[start : start + rail.size], call.meter, ratio))
        start += rail.size
    yield steps
    yield node.all_gather(messages.view(node.size, -1), call.meter, ratio)


def gather_bytes(call: Call, messages: Tensor, ratio: float = 1.0) -> None:
    """Fills each row of ``messages`` from the rank of that number, as it is."""
    signature = Signature("an all_gather of bytes", messages.shape[1], messages.shape[1])
    call.transport.run(signature, [call.transport.gather_in_place(messages, call.meter, ratio)])


def broadcast(call: Call, segments: Segments, values: Tensor, root: int) -> None:
    """Broadcasts a single row in place, on the root too, so that all ranks hold the same bits."""

    def spread(chunk: plans.Chunk) -> Steps[None]:
        layout, piece = chunk.dense, values[:, chunk.span]
        message = call.transport.new_messages(values, 1, layout.nbytes)
        if call.rank == root:
            codec.encode(
                layout, piece, message, rounding=call.rounding(chunk.is_stochastic, 0, None)
            )
        ratio = layout.density * values.itemsize
        yield from call.transport.broadcast(message[0], root, call.meter, ratio)
        codec.decode(layout, message, piece)

    plan = plans.by_parts(f"broadcast from {root}", call.transport.flat_geometry, segments, 1)
    call.transport.run(plan.signature, map(spread, plan.chunks))
