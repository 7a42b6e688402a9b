"""Lines up a rank's pieces in flat chunks, so that small pieces share one call of the codec."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from float8comm.codec.delta_reference import INTEGERS
from float8comm.codec.segment import ceil_div
from float8comm.export.catalog import Piece
from float8comm.export.sharding import Box

CHUNK_BYTES = 16 << 20


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Yields the pieces of each chunk. They have one dtype and about ``CHUNK_BYTES``."""
    batches, sizes = defaultdict[torch.dtype, list[Piece]](list), Counter[torch.dtype]()
    for piece in chain.from_iterable(map(_in_rows, pieces)):
        batches[dtype := piece.dtype].append(piece)
        sizes[dtype] += piece.values.numel() * dtype.itemsize
        if sizes[dtype] >= CHUNK_BYTES // 2:
            del sizes[dtype]
            yield batches.pop(dtype)
    yield from batches.values()


def _in_rows(piece: Piece) -> Iterator[Piece]:
    name, (starts, shape), dtype, values = piece
    if (nbytes := values.numel() * dtype.itemsize) <= CHUNK_BYTES:
        yield piece
        return
    rows = ceil_div(shape[0], ceil_div(nbytes, CHUNK_BYTES))
    for first, part in zip(range(0, shape[0], rows), values.split(rows), strict=True):
        yield Piece(name, Box((starts[0] + first, *starts[1:]), tuple(part.shape)), dtype, part)


def packed(batch: Sequence[Piece], device: torch.device) -> Tensor:
    """Returns a new chunk, padded with zeros to whole words."""
    dtype, shapes = batch[0].dtype, [piece.box.shape for piece in batch]
    nbytes = sum(map(math.prod, shapes)) * dtype.itemsize
    with torch.inference_mode(False):  # a later send may write to it outside that mode
        chunk = torch.empty((nbytes + -nbytes % 4) // dtype.itemsize, dtype=dtype, device=device)
    chunk.view(torch.uint8)[nbytes:] = 0
    for place, piece in zip(places_in(chunk, shapes), batch, strict=True):
        place.copy_(piece.values)
    return chunk


def places_in(chunk: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    flat = chunk[: sum(sizes)].split(sizes)
    return [part.view(tuple(shape)) for part, shape in zip(flat, shapes, strict=True)]


def changed_pieces(new: Tensor, old: Tensor, shapes: Sequence[Sequence[int]]) -> list[int]:
    """Returns the indices of the pieces whose bits differ between two chunks."""
    sizes = [math.prod(shape) * new.itemsize for shape in shapes]
    pairs = zip(*(c.view(torch.uint8)[: sum(sizes)].split(sizes) for c in (new, old)), strict=True)
    return [index for index, (a, b) in enumerate(pairs) if not torch.equal(_wide(a), _wide(b))]


def _wide(data: Tensor) -> Tensor:
    """Returns bytes as the widest integers that they align with, which compare much faster."""
    size = math.gcd(len(data), int(data.storage_offset()), 8)
    return data.view(INTEGERS[size])
