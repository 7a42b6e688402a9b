"""The messages of a ``Float8CommTensor``'s collective, which say how they are laid out.

NCCL hangs, or moves the wrong bytes, if ranks disagree on a message's size. So the size of a call's
first message follows from the shape alone. It holds a header, the codes, and as many scales as fit
in ``_room``. Any other scales follow in a second message, once the headers have been compared:

- Ranks whose block sizes may differ read the headers on the host, and settle on a grid to share.
- The others must have one layout. A GPU checks that itself, so that the host waits for nothing.

Messages come in stacks, which are ``Blocks`` with an entry of dimension 0 for each message.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from float8comm import _compat, hardware
from float8comm.blocks import Blocks, grid_shape
from float8comm.codec.layout import TYPE_IDS, TYPES
from float8comm.codec.segment import UNBOUNDED, aligned, ceil_div
from float8comm.distributed.transport import Signature, Steps
from float8comm.distributed.transport.agreement import agree_via_store, is_debugging
from float8comm.distributed.transport.launch import Call
from float8comm.format import stored_dtypes
from float8comm.tracking import Splits

Shape = Sequence[int]
_Sizes = Callable[[Shape], list[int]]

_DIFFERENT = (
    "ranks disagree on the layout of a Float8CommTensor; give it one shape and format on all of "
    "them, and transpose it on all or on none"
)


class _Layout(NamedTuple):
    """What a header says of its message."""

    shape: tuple[int, ...]  # with UNBOUNDED rows in an all-to-all, where their number varies
    dtype: torch.dtype
    block: tuple[int, ...]

    @staticmethod
    def of(stack: Blocks, name: str) -> "_Layout":
        _, *shape = stack.qdata.shape
        if name == "all_to_all":
            shape[0] = UNBOUNDED
        # One block that covers its dimension is the same at any size.
        block = (b if b < n else 0 for b, n in zip(stack.extents()[1:], shape, strict=True))
        return _Layout(tuple(shape), stack.wire_dtype, tuple(block))

    def header(self) -> list[int]:
        words = [TYPE_IDS[self.dtype], *self.block]
        return [zlib.crc32(repr((self.shape, words)).encode()), *words]

    def scale_bytes(self, shape: Shape) -> int:
        return stored_dtypes(self.dtype)[1].itemsize * math.prod(grid_shape(shape, self.block))

    def fits_in_room(self) -> bool:
        """Returns whether the scales always fit, with however many rows an all-to-all has."""
        if self.shape[0] == UNBOUNDED and self.block[0] > 1:
            return False
        shapes = self.shape, (0, *self.shape[1:]) if self.shape[0] == UNBOUNDED else self.shape
        return all(self.scale_bytes(shape) <= _room(shape) for shape in shapes)


def _room(shape: Shape) -> int:
    """Returns the bytes that a first message has for scales.

    That is enough for one scale, or one for each row. Every tensor of the shape pays for the room,
    so rows have none if they are many and short, or if they are transposed and not long.
    """
    numel, rows = math.prod(shape), math.prod(shape[:-1])
    rows = rows if shape[-1] >= 32 or rows <= 64 else 1
    return aligned(4 * max(1, rows, *(numel // size for size in shape if size >= 512)))


class _Route(NamedTuple):
    """Where a collective's messages go."""

    call: Call
    name: str
    root: int | None
    shape: Shape  # as in _Layout
    sent: Sequence[Shape]  # of each stack
    received: list[Shape]
    fixed_layout: int  # a checksum for gloo to compare, where a rank cannot take on the root's

    def move(
        self, sizes: _Sizes, fields: list[list[Tensor]], itemsize: int, header: Tensor | None = None
    ) -> list[list[Tensor]]:
        """Sends each of the ``fields`` of each stack, and returns the bytes of those that arrive.

        ``sizes`` gives their bytes in a message of some shape, to which they are padded.
        ``itemsize`` is what ``track()`` counts as uncompressed for each element. A message that
        never arrives has this ``header``, so that a lost peer does not pass for another layout.
        """
        call, name, root, shape, sent, received, fixed_layout = self
        transport, meter, rank = call.transport, call.meter, call.rank
        out_bytes, in_bytes = (
            [count * sum(map(aligned, sizes(shape))) for count, *shape in side]
            for side in (sent, received)
        )
        inbox = fields[0][0].new_empty(sum(in_bytes), dtype=torch.uint8)
        arrived = _slots(inbox, in_bytes, received, sizes)
        if header is not None and not inbox.is_cpu:  # on a CPU, a lost peer raises at once
            own = header.view(torch.uint8)
            _compat.foreach_copy(arrived[0], [own.expand_as(slot) for slot in arrived[0]])
        if name == "all_gather":
            outbox = inbox.view(call.size, -1)[rank]
        else:
            outbox = inbox if name == "broadcast" else inbox.new_empty(sum(out_bytes))
        if root in (None, rank):
            for slots, field in zip(_slots(outbox, out_bytes, sent, sizes), fields, strict=True):
                contents = [content.view(torch.uint8) for content in field]
                _compat.foreach_copy(list(map(_start_of, slots, contents)), contents)

        stays = rank if name == "all_to_all" else None
        numel = sum(math.prod(shape) for peer, shape in enumerate(sent) if peer != stays)
        nbytes = sum(n for peer, n in enumerate(out_bytes) if peer != stays)
        ratio = numel * itemsize / max(nbytes, 1)

        def steps() -> Steps[None]:
            if root is not None:
                yield from transport.broadcast(inbox, root, meter, ratio)
            elif name == "all_gather":
                yield from transport.gather_in_place(inbox.view(call.size, -1), meter, ratio)
            elif name == "all_to_all":
                meter.add(nbytes, ratio, Splits(out_bytes, [*map(math.prod, sent)]))
                yield transport.exchange(inbox, outbox, in_bytes, out_bytes)
            else:
                rows, own_rows = inbox.view(call.size, -1), outbox.view(call.size, -1)
                rows[rank] = own_rows[rank]
                (everyone,) = transport.levels.rails
                yield everyone.all_to_all(rows, own_rows, meter, ratio)

        sends, receives = (np.array([math.prod(s[1:]) for s in side]) for side in (sent, received))
        checksum = zlib.crc32(repr((shape, root, fixed_layout)).encode())
        signature = Signature(f"a Float8CommTensor's {name}", sends, receives, checksum)
        transport.run(signature, [steps()])
        return arrived


def _slots(
    box: Tensor, nbytes: list[int], shapes: Sequence[Shape], sizes: _Sizes
) -> list[list[Tensor]]:
    """Cuts a buffer into each field's slot in each stack, which has a row for each message."""
    stacks = []
    for part, (count, *shape) in zip(box.split(nbytes), shapes, strict=True):
        messages, widths = part.view(count, len(part) // count), sizes(shape)
        starts = accumulate(map(aligned, widths), initial=0)
        stacks.append([messages.narrow(1, at, n) for at, n in zip(starts, widths, strict=False)])
    return [list(field) for field in zip(*stacks, strict=True)]


def _start_of(slot: Tensor, content: Tensor) -> Tensor:
    return slot[:, : math.prod(content.shape[1:])].view(content.shape)


class Peers(NamedTuple):
    """The ranks of a collective."""

    group: ProcessGroup
    dtype: torch.dtype  # the one that the tensor reports
    call: Call | None = None  # without one, only shapes are worked out, for the compiler
    is_compiled: bool = False

    @property
    def size(self) -> int:
        return self.group.size()

    def send(
        self, name: str, stacks: list[Blocks], shapes: list[Shape], root: int | None = None
    ) -> list[Blocks]:
        """Returns the stacks that arrive, which have these shapes and share a layout.

        An all-to-all has a stack for each rank, and the other collectives have one.
        """
        like, device = stacks[0], stacks[0].qdata.device
        if self.call is None or 0 in (own := _Layout.of(like, name)).shape:
            return [_unfilled(like, shape) for shape in shapes]
        # A CPU reads for free, so there a broadcast's receivers always take the root's layout.
        adapts = like.block_size_may_differ or (root is not None and device.type == "cpu")
        if is_debugging():
            self._check_via_store(own, adapts)
        if adapts and not hardware.is_capturing(device):
            header = torch.tensor([own.header()], device=device)
        else:  # only the checksum, which takes no upload
            header = torch.full((1, 2 + len(own.block)), own.header()[0], device=device)
        sent, fixed_layout = [s.qdata.shape for s in stacks], self.is_compiled and root is not None
        route = _Route(
            self.call, name, root, own.shape, sent, shapes, fixed_layout * own.header()[0]
        )

        scales = [_scale_bytes(stack) for stack in stacks]
        fitting = [x[:, : _room(shape[1:])] for x, shape in zip(scales, route.sent, strict=True)]
        headers, codes, first_scales = route.move(
            lambda shape: [header.nbytes, math.prod(shape), _room(shape)],
            [
                [header.expand(len(like.qdata), -1)] * len(stacks),
                [s.qdata for s in stacks],
                fitting,
            ],
            self.dtype.itemsize,
            header,
        )
        table = torch.cat(headers) if len(headers) > 1 else headers[0]
        agreed = self._agree(route, own, table.view(torch.int64), adapts)
        layout, is_sent_again = agreed or own, agreed is not None and root is None
        if is_sent_again:
            stacks = [stack._replace(block=(1, *own.block)) for stack in stacks]
            scales = [_scale_bytes(stack.refined_to((1, *layout.block))) for stack in stacks]

        def kept(shape: Shape) -> int:
            return 0 if is_sent_again else min(layout.scale_bytes(shape), _room(shape))

        found = [x[:, : kept(shape[1:])] for x, shape in zip(first_scales, shapes, strict=True)]
        if is_sent_again or not layout.fits_in_room():
            rest = [x[:, kept(shape[1:]) :] for x, shape in zip(scales, route.sent, strict=True)]
            (rest,) = route.move(lambda shape: [layout.scale_bytes(shape) - kept(shape)], [rest], 0)
            found = [
                torch.cat([a, b], 1) if b.numel() else a for a, b in zip(found, rest, strict=True)
            ]

        code_dtype, scale_dtype = stored_dtypes(layout.dtype)
        return [
            Blocks(
                qdata.view(code_dtype).view(shape),
                scale.view(scale_dtype).view(shape[0], *grid_shape(shape[1:], layout.block)),
                like.block if agreed is None else (1, *agreed.block),
                like.block_size_may_differ or agreed is not None,
            )
            for qdata, scale, shape in zip(codes, found, shapes, strict=True)
        ]

    def _check_via_store(self, own: _Layout, adapts: bool) -> None:
        """Also tells a broadcast's root, and ranks whose shapes would make NCCL hang."""
        facts = [repr(own.shape), repr(own), adapts]
        every = agree_via_store(self.group, "layout of a tensor", facts, list)
        shapes, layouts, adapting = map(set, zip(*every, strict=True))
        if len(shapes) > 1 or (len(layouts) > 1 and not all(adapting)):
            raise ValueError(_DIFFERENT)

    def _agree(self, route: _Route, own: _Layout, headers: Tensor, adapts: bool) -> _Layout | None:
        """Returns the layout to share, or ``None`` if all messages have this rank's."""
        if self.size == 1 or _compat.backend_name(self.group, headers.device) == "fake":
            return None
        checksum = own.header()[0]
        if not (adapts or headers.is_cpu):
            _compat.assert_on_device((headers[:, 0] == checksum).all(), _DIFFERENT)
            return None
        if hardware.is_capturing(headers.device):  # the host cannot read what a graph will send
            every = agree_via_store(self.group, "layout of a tensor", own.header(), list)
            table = np.array(every if route.root is None else [every[route.root]])
        else:
            table = headers.cpu().numpy()
        if (table[:, 0] == checksum).all():
            return None
        dtype = TYPES[table[0, 1] % len(TYPES)]
        # This fails for another shape or dtype, and for a rank that sent only its checksum.
        if not adapts or any(
            row != _Layout(own.shape, dtype, tuple(row[2:])).header() for row in table.tolist()
        ):
            raise ValueError(_DIFFERENT)
        if self.is_compiled and route.name != "reduce_scatter":  # whose sum has its own layout
            raise ValueError(
                "ranks disagree on the layout of a Float8CommTensor, as they can after uneven "
                "slicing, and a compiled collective cannot change it; run this one outside "
                "torch.compile, or use from_hp again"
            )
        return _Layout(own.shape, dtype, tuple(np.gcd.reduce(table[:, 2:]).tolist()))


def _unfilled(like: Blocks, shape: Shape) -> Blocks:
    grid = [shape[0], *like.scale.shape[1:]]
    if like.block[1]:
        grid[1] = ceil_div(shape[1], like.block[1])
    return like._replace(qdata=like.qdata.new_empty(shape), scale=like.scale.new_ones(grid))


def _scale_bytes(stack: Blocks) -> Tensor:
    count, flat = stack.scale.size(0), stack.scale.contiguous()
    flat = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # whatever a size of 1's stride
    return flat.view(count, len(flat) // count)
