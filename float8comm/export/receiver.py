"""``WeightReceiver``: follows a ``WeightSender``'s directory, and yields what has changed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import index as as_integer
from typing import Any

import torch
from torch import Tensor

from float8comm.codec import deltas
from float8comm.export import files
from float8comm.export.catalog import is_filled
from float8comm.export.files import DataFile, Directory, Manifest, UnreadableError
from float8comm.export.shards import Box

_FILES_AT_ONCE = 8
_Pieces = dict[str, list[tuple[Box, Tensor]]]


@dataclass
class _Chunk:
    values: Tensor
    pieces: list[tuple[str, Box]]
    version_id: str  # so that a version that failed halfway can be tried again

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [box.shape for _, box in self.pieces]


class WeightReceiver:
    """Reads the weights that a ``WeightSender`` publishes. It needs no process group.

    It keeps one copy of the model in host memory. ``version`` is the number of the version that
    was last yielded in full, or ``None`` before the first.

    Args:
        directory: the sender's path or fsspec URL. It need not exist yet.

    Raises:
        TypeError: ``directory`` is not a path or a URL.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.version: int | None = None
        self._directory = Directory(directory)
        self._chunks: list[list[_Chunk]] = []  # for each of the sender's ranks
        self._pieces: _Pieces = {}
        self._tensors: list[list[Any]] = []
        self._held: Manifest | None = None  # the last version that was read to its end
        self._is_mixed = False  # with some chunks of the next version, whose reading failed
        self._changed = set[str]()  # since ``version``
        self._is_all_new = True
        self._calls = 0

    def updates(self) -> Iterator[tuple[str, Tensor]]:
        """Yields ``(name, tensor)`` for all that has changed, up to the newest version.

        The first call yields everything. Tensors are whole, on the CPU, and the caller's to keep.
        An FP8 weight is followed by its scales. If the loop ends early, the next call yields those
        tensors again. With no new version it yields nothing, and does not wait.

        Raises:
            OSError: a file that is needed is missing or damaged. This comes before any tensor, and
                a later call works once the file is back or a newer version is complete.
        """
        call = self._calls = self._calls + 1
        self._catch_up()
        if self._held is not None and not self._is_mixed:
            yield from self._yielded(call, self._held.version, self._is_all_new)

    def weights(self, version: int | None = None) -> Iterator[tuple[str, Tensor]]:
        """Reads and checks a version, by default the newest, and returns all its tensors.

        They come as from ``updates()``. The iterator reads no file, so an engine can call this
        before it gives up its old weights.

        Raises:
            OSError: there is no such version, or a file that it needs is missing or damaged.
            ValueError: ``version`` is not a positive integer.
        """
        if version is not None and (type(version) is not int or version < 1):
            raise ValueError(f"version={version!r} must be a positive integer")
        self._calls += 1
        if version is None:
            self._catch_up()
        else:
            self._read_up_to(version)
        if self._held is None or self._is_mixed:
            raise UnreadableError(f"{self._directory.path('')} holds no version")
        return self._yielded(self._calls, self._held.version, everything=True)

    def _yielded(self, call: int, version: int, everything: bool) -> Iterator[tuple[str, Tensor]]:
        def check_is_last_call() -> None:  # a later one has overwritten the copy
            if call != self._calls:
                raise RuntimeError("the receiver was called again before this loop ended")

        check_is_last_call()
        for group in self._tensors:
            names = [original or name for name, _, _, original in group]
            if everything or not self._changed.isdisjoint(names):
                for (name, shape, dtype, _), stored in zip(group, names, strict=True):
                    yield name, self._assembled(stored, shape, files.DTYPES[dtype])
                    check_is_last_call()
        self.version, self._changed, self._is_all_new = version, set(), False

    def _assembled(self, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device="cpu")
        for box, values in self._pieces[name]:
            whole[box.slices] = values
        return whole

    def _catch_up(self) -> None:
        """Tries again if the sender has moved on, since it may have removed what was being read."""
        while (newest := self._directory.listing().newest) is not None:
            try:
                return self._read_up_to(newest)
            except OSError:
                if self._directory.listing().newest == newest:
                    raise

    def _read_up_to(self, newest: int) -> None:
        """Follows the deltas from the version that is held, or else the last complete version."""
        chain, held = [self._directory.manifest(newest)], self._held
        if held and chain[0].id == held.id and not self._is_mixed:
            return
        while not (self._follows_held(chain[0]) or chain[0].tensors is not None):
            chain.insert(0, self._parent_of(chain[0]))
        if chain[0].tensors is not None:
            self._reach_complete(chain.pop(0))
        for manifest in chain:
            self._apply(manifest)

    def _follows_held(self, manifest: Manifest) -> bool:
        return self._held is not None and manifest.parent == self._held.id

    def _parent_of(self, manifest: Manifest) -> Manifest:
        parent = self._directory.manifest(manifest.version - 1)
        if parent.id != manifest.parent:
            path = self._directory.path(files.manifest_name(parent.version))
            raise UnreadableError(f"{path} was written by another sender than the next version")
        return parent

    def _reach_complete(self, complete: Manifest) -> None:
        """Uses deltas while they are there and sound, since they are smaller."""
        try:
            chain = [complete]
            while self._held and chain[0].parent and chain[0].version > self._held.version + 1:
                chain.insert(0, self._parent_of(chain[0]))
            if self._follows_held(chain[0]):
                for manifest in chain:
                    self._apply(manifest)
                return
        except OSError:
            pass
        self._load(complete)

    def _apply(self, manifest: Manifest) -> None:
        if len(manifest.deltas) != len(self._chunks):
            path = self._directory.path(files.manifest_name(manifest.version))
            raise UnreadableError(f"{path} does not have a file for each of its parent's")
        self._is_mixed = True
        self._read_files(self._apply_file, manifest.deltas, manifest.id)
        self._held, self._is_mixed = manifest, False

    def _load(self, manifest: Manifest) -> None:
        """Overwrites the copy chunk by chunk, so that there are never two."""
        self._held, self._is_mixed, self._pieces = None, False, {}
        if manifest.tensors != self._tensors or len(manifest.wholes) != len(self._chunks):
            self._chunks, self._is_all_new = [[] for _ in manifest.wholes], True
        self._read_files(self._load_file, manifest.wholes, manifest.id)
        with self._directory.checking(files.manifest_name(manifest.version)):
            self._pieces = _pieces_of(manifest.tensors or [], self._chunks)
        self._tensors, self._held = manifest.tensors or [], manifest

    def _read_files(self, read: Callable[..., None], data: list[DataFile], version_id: str) -> None:
        def read_file(file: DataFile, own: list[_Chunk]) -> None:
            with self._directory.checking(file.name):
                read(version_id, file, own)

        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(read_file, data, self._chunks))

    def _apply_file(self, version_id: str, file: DataFile, own: list[_Chunk]) -> None:
        for (header, message), chunk in zip(self._directory.records(file), own, strict=True):
            if len(message) and chunk.version_id != version_id:
                changed = int(header["changed"], 16)
                self._changed.update(n for i, (n, _) in enumerate(chunk.pieces) if changed >> i & 1)
                try:
                    deltas.apply_(message[None], files.for_delta_code(chunk.values)[None])
                    if int(deltas.checksum(chunk.values)) != header["checksum"]:
                        raise ValueError("it did not give the sender's weights")
                except BaseException:  # the chunk is now of no version
                    self._held, self._is_all_new = None, True
                    raise
            chunk.version_id = version_id

    def _load_file(self, version_id: str, file: DataFile, own: list[_Chunk]) -> None:
        for index, (header, payload) in enumerate(self._directory.records(file)):
            values = payload.view(files.DTYPES[header["dtype"]])
            pieces = [
                (name, Box(tuple(map(as_integer, starts)), tuple(map(as_integer, shape))))
                for name, starts, shape in header["pieces"]
            ]
            chunk = _Chunk(values, pieces, version_id)
            if index < len(own) and own[index].pieces == pieces and not self._is_all_new:
                changed = files.changed_pieces(values, own[index].values, chunk.shapes)
                self._changed.update(pieces[piece][0] for piece in changed)
            else:
                self._is_all_new = True
            own[index : index + 1] = [chunk]
        del own[file.records :]


def _pieces_of(tensors: list[list[Any]], chunks: list[list[_Chunk]]) -> _Pieces:
    """Returns each tensor's pieces, as views of the chunks, once they have proved to fill it."""
    pieces: _Pieces = defaultdict(list)
    for chunk in (chunk for own in chunks for chunk in own):
        found = files.views_of(chunk.values, chunk.shapes)
        for (name, box), values in zip(chunk.pieces, found, strict=True):
            pieces[name].append((box, values))
    for name, shape, dtype, original in (entry for group in tensors for entry in group):
        own = pieces[original or name]
        is_typed = all(values.dtype == files.DTYPES[dtype] for _, values in own)
        if not (is_typed and is_filled(shape, [box for box, _ in own])):
            raise ValueError(f"its files do not hold {name}, a {dtype} tensor of shape {shape}")
    return dict(pieces)


def shapes_held_by(receiver: WeightReceiver) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the version that was last read, without assembling its tensors."""
    return {name: tuple(shape) for group in receiver._tensors for name, shape, *_ in group}
