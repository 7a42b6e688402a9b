"""The files through which weights are synced.

[Note: the sync format]
A version is a manifest, ``000000042.json``, and a folder of data, ``000000042-<id>/``. Each rank
writes its own data files, and rank 0 writes the manifest last, so a version appears whole or not at
all. The id is random. A manifest names its parent's, so two histories can never be mixed.

A rank lines up its pieces of the tensors in flat chunks, each of one dtype. Its ``.delta`` file
turns each of the parent's chunks into this version's. A complete version has ``.whole`` files with
the chunks themselves, and its manifest lists the tensors. It has deltas too if it has a parent.

A data file is one record for each chunk: the sizes of a header and of a payload (8 bytes each,
little-endian), a CRC-32 (4 bytes), the header as JSON, and the payload. The CRC covers the file's
name and the record's number too, so that a record is valid only in its own place.
"""

import json
import math
import os
import re
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from float8comm.codec import deltas
from float8comm.codec.delta_reference import INTEGERS
from float8comm.codec.segment import ceil_div
from float8comm.export.catalog import Piece
from float8comm.export.shards import Box

FORMAT = 1
CHUNK_BYTES = 16 << 20
_MANIFEST = re.compile(r"(\d{9})\.json")
_ANY_ENTRY = re.compile(r"(\d{9})(\.json|\.json\.new|-[0-9a-f]{16})")
_DATA_FILE = re.compile(r"\d{9}-[0-9a-f]{16}/\d+\.(delta|whole)")
_SIZES = struct.Struct("<QQI")


class UnreadableError(OSError):
    """A file is missing, cut short or damaged."""


class DataFile(NamedTuple):
    name: str
    nbytes: int
    records: int


class Manifest(NamedTuple):
    version: int
    id: str
    parent: str | None  # the id of the version that ``deltas`` start from
    deltas: list[DataFile]  # one for each rank that has pieces, in the order of ``wholes``
    wholes: list[DataFile]
    # Groups of [name, shape, dtype, the name of an equal tensor or None]. Only if it is complete.
    tensors: list[list[Any]] | None


def manifest_name(version: int) -> str:
    return f"{version:09}.json"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


def for_delta_code(chunk: Tensor) -> Tensor:
    """Returns a chunk as a type that the code takes. It is exact for any bits."""
    return chunk if chunk.dtype in deltas.DTYPES else chunk.view(torch.float8_e4m3fn)


class Directory:
    """A local or remote folder of versions. Files with other names are never touched."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise TypeError(f"directory={location!r} must be a path or an fsspec URL")
        self._fs, self._root = url_to_fs(os.fspath(location))
        if not isinstance(self._fs, LocalFileSystem) and re.search(r"[*?[]", self._root):
            raise ValueError(f"fsspec would take {location} for a pattern; leave out *, ? and [")

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _entries(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return [match for match in map(pattern.fullmatch, names) if match]

    def newest(self) -> int | None:
        return max((int(match[1]) for match in self._entries(_MANIFEST)), default=None)

    def has(self, name: str) -> bool:
        return self._fs.exists(self.path(name))

    def remove_up_to(self, version: int) -> None:
        """Removes manifests before their data, with whatever failed sends have left."""
        old = [match for match in self._entries(_ANY_ENTRY) if int(match[1]) <= version]
        for match in sorted(old, key=lambda match: match[2] != ".json"):
            self._fs.rm(self.path(match[0]), recursive=True)

    def publish(self, manifest: Manifest) -> None:
        content = manifest._asdict()
        text = json.dumps({"format": FORMAT, "crc32": _crc_of_json(content), "content": content})
        path = self.path(manifest_name(manifest.version))
        self._fs.pipe_file(f"{path}.new", text.encode())
        self._fs.mv(f"{path}.new", path)

    def manifest(self, version: int) -> Manifest:
        with self._reading(manifest_name(version)) as file:
            stored = json.loads(file.read())
            if stored["format"] != FORMAT:
                raise ValueError(
                    f"it has format {stored['format']}, and this float8comm reads format {FORMAT}"
                )
            found = Manifest(**stored["content"])
            files = [[DataFile(*file) for file in kind] for kind in (found.deltas, found.wholes)]
            for data in (*files[0], *files[1]):
                if not _DATA_FILE.fullmatch(data.name):
                    raise ValueError(f"it names {data.name!r}, which is no file of this directory")
            if stored["crc32"] != _crc_of_json(stored["content"]):
                raise ValueError("its checksum is wrong")
            if found.version != version:
                raise ValueError(f"it describes version {found.version}")
            return found._replace(deltas=files[0], wholes=files[1])

    def records(self, data: DataFile) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yields each record's header and payload, once its checksum has proved right."""
        with self._reading(data.name) as file:
            left = data.nbytes
            for index in range(data.records):
                *sizes, crc = _SIZES.unpack(_filled(file, bytearray(_SIZES.size)))
                if (left := left - _SIZES.size - sum(sizes)) < 0:
                    raise ValueError("a record's size is wrong")
                header = _filled(file, bytearray(sizes[0]))
                payload = torch.empty(sizes[1], dtype=torch.uint8, device="cpu")
                if crc != _crc_of_record(data.name, index, header, _filled(file, payload.numpy())):
                    raise ValueError("its checksum is wrong")
                yield json.loads(header), payload

    @contextmanager
    def _reading(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._fs.open(self.path(name), "rb") as file:
                yield file
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise UnreadableError(f"cannot read {self.path(name)}: {reason}") from error

    @contextmanager
    def writing(self, name: str) -> Iterator["RecordWriter"]:
        self._fs.makedirs(self.path(name.partition("/")[0]), exist_ok=True)
        with self._fs.open(self.path(name), "wb") as file:
            yield RecordWriter(name, file)


class RecordWriter:
    """Appends records to a data file. ``written`` describes it so far."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._file, self.written = file, DataFile(name, 0, 0)

    def add(self, header: dict[str, Any], payload: Tensor) -> None:
        name, nbytes, index = self.written
        text = json.dumps(header, separators=(",", ":")).encode()
        data = payload.view(torch.uint8).cpu().numpy().data
        sizes = _SIZES.pack(len(text), len(data), _crc_of_record(name, index, text, data))
        self._file.write(sizes + text)
        self._file.write(data)
        self.written = DataFile(name, nbytes + len(sizes) + len(text) + len(data), index + 1)


def _filled(file: Any, buffer: Any) -> Any:
    unread = memoryview(buffer)
    while len(unread):
        if not (count := file.readinto(unread)):
            raise ValueError("it is cut short")
        unread = unread[count:]
    return buffer


def _crc_of_record(name: str, index: int, header: Any, payload: Any) -> int:
    return zlib.crc32(payload, zlib.crc32(header, zlib.crc32(f"{name} {index}".encode())))


def _crc_of_json(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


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
    for view, piece in zip(views_of(chunk, shapes), batch, strict=True):
        view.copy_(piece.values)
    return chunk


def views_of(chunk: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Returns the pieces that lie one after another in a chunk."""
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
