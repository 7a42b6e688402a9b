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

[Note: one sender at a time]
A sender first writes a claim, the empty file ``sender-000000003-<id>``, numbered above any other.
The highest claim owns the directory, and only its sender publishes or removes. To publish, it
writes a draft of the manifest, sees that it is still the owner, and renames the draft. A new owner
removes all drafts before it looks at the versions, so none can appear behind its back.
"""

import json
import math
import re
import secrets
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from float8comm.codec import deltas
from float8comm.codec.delta_reference import INTEGERS
from float8comm.codec.segment import ceil_div
from float8comm.export.catalog import Piece
from float8comm.export.shards import Box
from float8comm.export.storage import Storage

FORMAT = 1
CHUNK_BYTES = 16 << 20
# A manifest takes about 100 bytes for each tensor, and is nested 6 deep.
MAX_JSON_BYTES, MAX_JSON_DEPTH = 128 << 20, 32
_MANIFEST = re.compile(r"(\d{9})\.json")
_FOLDER = re.compile(r"(\d{9})-[0-9a-f]{16}")
_DRAFT = re.compile(rf"{_FOLDER.pattern}\.json\.new")
_CLAIM = re.compile(rf"sender-{_FOLDER.pattern}")
_DATA_FILE = re.compile(rf"{_FOLDER.pattern}/\d+\.(delta|whole)")
_SIZES = struct.Struct("<QQI")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class UnreadableError(OSError):
    """A file is missing, cut short or damaged. Storage that fails raises another ``OSError``."""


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


def folder_name(version: int, id_: str) -> str:
    return f"{version:09}-{id_}"


def new_id() -> str:
    return secrets.token_hex(8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


def for_delta_code(chunk: Tensor) -> Tensor:
    """Returns a chunk as a type that the code takes. It is exact for any bits."""
    return chunk if chunk.dtype in deltas.DTYPES else chunk.view(torch.float8_e4m3fn)


class Listing(NamedTuple):
    """A directory's entries at one moment, and the number in each one's name."""

    manifests: dict[str, int]
    folders: dict[str, int]
    drafts: dict[str, int]
    claims: dict[str, int]

    @property
    def newest(self) -> int | None:
        return max(self.manifests.values(), default=None)

    @property
    def owner(self) -> str | None:
        return max(self.claims, default=None)

    @property
    def versions(self) -> set[int]:
        """The versions that a sender wrote. A user's own file has no folder beside it."""
        return {*self.manifests.values()} & {*self.folders.values()}


class Directory(Storage):
    """A local or remote folder of versions. Files that no sender wrote are never touched."""

    _claim: str | None = None

    def listing(self) -> Listing:
        names = self.names()
        kinds = (map(kind.fullmatch, names) for kind in (_MANIFEST, _FOLDER, _DRAFT, _CLAIM))
        return Listing(*({match[0]: int(match[1]) for match in kind if match} for kind in kinds))

    def is_claimed(self, listing: Listing) -> bool:
        """Returns whether this sender is the owner, and raises if it has been replaced."""
        if self._claim and listing.owner not in (None, self._claim):
            raise RuntimeError(
                f"a newer WeightSender has taken over {self.path('')}; give each run a directory "
                "of its own"
            )
        return self._claim is not None and listing.owner == self._claim

    def _listing_as_owner(self) -> Listing:
        if not self.is_claimed(listing := self.listing()):
            raise FileNotFoundError(f"{self.path('')} was emptied while a version was written")
        return listing

    def claim(self, listing: Listing) -> None:
        claim = f"sender-{max(listing.claims.values(), default=0) + 1:09}-{new_id()}"
        self.write(claim, b"")
        self._claim = claim

    def remove_unpublished(self) -> Listing:
        """Removes what failed, killed or replaced senders have left, and returns what remains."""
        listing = self._listing_as_owner()
        for name in (*listing.drafts, *listing.claims.keys() - {self._claim}):
            with suppress(FileNotFoundError, PermissionError):
                self.remove([name])
        versions = (listing := self._listing_as_owner()).versions
        folders = {name for name, number in listing.folders.items() if number not in versions}
        with suppress(PermissionError):  # a key that may not delete can still send
            self.remove_folders(folders, _DATA_FILE)
        return listing

    def remove_up_to(self, version: int) -> None:
        """Removes manifests before their data, so that every version that is listed is whole."""
        listing = self._listing_as_owner()
        old = sorted((number for number in listing.versions if number <= version), reverse=True)
        self.remove([*map(manifest_name, old), *listing.drafts])
        folders = {name for name, number in listing.folders.items() if number <= version}
        self.remove_folders(folders, _DATA_FILE)

    def publish(self, manifest: Manifest) -> None:
        """See [Note: one sender at a time]. An ``OSError`` means that nothing was published."""
        content, name = manifest._asdict(), manifest_name(manifest.version)
        text = json.dumps({"format": FORMAT, "crc32": _crc_of_json(content), "content": content})
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"the model's list of tensors takes over {MAX_JSON_BYTES} bytes")
        if not _MANIFEST.fullmatch(name):
            raise FileExistsError(f"no version can follow {self.path('999999999.json')}; move it")
        draft = f"{folder_name(manifest.version, manifest.id)}.json.new"
        self.write(draft, text.encode())
        if name in self._listing_as_owner().manifests:
            raise FileExistsError(f"something else has written {self.path(name)}")
        try:
            self.rename(draft, name)
        except OSError as error:  # perhaps only the reply was lost
            try:
                is_published = self._withdraw(manifest.version, manifest.id)
            except OSError:
                raise RuntimeError(
                    f"cannot tell whether {self.path(name)} was published: {error}"
                ) from error
            if not is_published:
                raise

    def _withdraw(self, version: int, id_: str) -> bool:
        """Removes a version's draft, so that it cannot appear later. Returns whether it has."""
        if self._is_published(version, id_):
            return True
        with suppress(FileNotFoundError):
            self.remove([f"{folder_name(version, id_)}.json.new"])
        return self._is_published(version, id_)

    def _is_published(self, version: int, id_: str) -> bool:
        with suppress(UnreadableError):
            return version in self.listing().versions and self.manifest(version).id == id_
        return False

    def discard(self, version: int, id_: str) -> None:
        """Removes the files of a send that failed, unless it was published."""
        if not self._withdraw(version, id_):
            self.remove_folders({folder_name(version, id_)}, _DATA_FILE)

    def last_tensors(self, listing: Listing) -> list[list[Any]] | None:
        """Returns the tensors of the last complete version whose manifest is sound."""
        for version in sorted(listing.versions, reverse=True):
            with suppress(UnreadableError):
                if (tensors := self.manifest(version).tensors) is not None:
                    return tensors
        return None

    def manifest(self, version: int) -> Manifest:
        with self._parsing(manifest_name(version)) as (file, size):
            stored = _parsed(_json_text(file, size))
            if stored["format"] != FORMAT:
                raise ValueError(
                    f"it has format {stored['format']}, and this float8comm reads format {FORMAT}"
                )
            found = _checked(Manifest(**stored["content"]))
            if stored["crc32"] != _crc_of_json(stored["content"]):
                raise ValueError("its checksum is wrong")
            if found.version != version:
                raise ValueError(f"it describes version {found.version}")
            return found

    def records(self, data: DataFile) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yields each record's header and payload, once its checksum has proved right."""
        with self._parsing(data.name) as (file, left):
            for index in range(data.records):
                *sizes, crc = _SIZES.unpack(_filled(file, bytearray(_SIZES.size)))
                if (left := left - _SIZES.size - sum(sizes)) < 0:
                    raise ValueError("it is cut short, or a record's size is wrong")
                header = _json_text(file, sizes[0])
                payload = torch.empty(sizes[1], dtype=torch.uint8, device="cpu")
                if crc != _crc_of_record(data.name, index, header, _filled(file, payload.numpy())):
                    raise ValueError("its checksum is wrong")
                yield _parsed(header), payload

    @contextmanager
    def _parsing(self, name: str) -> Iterator[tuple[Any, int]]:
        try:
            with self.reading(name) as opened, self.checking(name):
                yield opened
        except UnreadableError:
            raise
        except FileNotFoundError as error:
            raise UnreadableError(f"cannot read {self.path(name)}: it is missing") from error
        except OSError as error:
            if self.path(name) in str(error):
                raise
            raise OSError(f"cannot read {self.path(name)}: {error}") from error

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Blames a file for whatever its content makes the block raise."""
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise UnreadableError(f"cannot read {self.path(name)}: {error}") from error

    @contextmanager
    def writing_records(self, name: str) -> Iterator["RecordWriter"]:
        with self.writing(name) as write:
            yield RecordWriter(name, write)


class RecordWriter:
    """Appends records to a data file. ``written`` describes it so far."""

    def __init__(self, name: str, write: Callable[[Any], None]) -> None:
        self._write, self.written = write, DataFile(name, 0, 0)

    def add(self, header: dict[str, Any], payload: Tensor) -> None:
        name, nbytes, index = self.written
        text = json.dumps(header, separators=(",", ":")).encode()
        data = payload.view(torch.uint8).cpu().numpy().data
        sizes = _SIZES.pack(len(text), len(data), _crc_of_record(name, index, text, data))
        self._write(sizes + text)
        self._write(data)
        self.written = DataFile(name, nbytes + len(sizes) + len(text) + len(data), index + 1)


def _json_text(file: Any, size: int) -> bytearray:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"it has {size} bytes of JSON, and the limit is {MAX_JSON_BYTES}")
    return _filled(file, bytearray(size))


def _parsed(text: bytearray) -> Any:
    """Measures the nesting first, since Python's parser recurses."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = re.sub(b'"[^"]*"', b"", unescaped.translate(_DEPTH_STEPS, _NO_STRUCTURE))
    if np.frombuffer(brackets, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested over {MAX_JSON_DEPTH} deep")
    return json.loads(text.decode())


def _checked(found: Manifest) -> Manifest:
    """Returns a manifest from JSON, once each field has proved to be of its kind."""
    files = [[DataFile(*file) for file in kind] for kind in (found.deltas, found.wholes)]
    for data in chain(*files):
        if not _DATA_FILE.fullmatch(data.name):
            raise ValueError(f"it names {data.name!r}, which is no file of this directory")
    if type(found.version) is not int or type(found.id) is not str:
        raise ValueError("its version or id is malformed")
    for name, shape, dtype, original in chain.from_iterable(found.tensors or ()):
        is_named = type(name) is str and isinstance(original, str | None)
        is_shape = type(shape) is list and all(type(n) is int and n >= 0 for n in shape)
        if not (
            is_named and is_shape and math.prod(filter(None, shape)) < 2**63 and dtype in DTYPES
        ):
            raise ValueError(f"its entry for {name} is malformed")
    return found._replace(deltas=files[0], wholes=files[1])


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
