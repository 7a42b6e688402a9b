"""``WeightSender``: publishes a sharded model's weights, version by version."""

import hashlib
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchao.quantization import PerBlock

from float8comm.codec import deltas
from float8comm.export import drained, files, on_every_rank, on_first_rank, own_rank, shards
from float8comm.export.adapters import is_transformers_model, transformers_model_in
from float8comm.export.catalog import Catalog, Piece, Placement
from float8comm.export.files import DataFile, Directory, Manifest, RecordWriter, dtype_name
from float8comm.export.shards import SCALE_SUFFIX, Box, Source
from float8comm.format import WireFormat, check_model

# SGLang loads one of these projections only if the same call has the other.
_LOADED_TOGETHER = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa)(?=\.)")

_Checksums = dict[str, Tensor]  # of each replicated shard
_Description = tuple[list[Source], dict[str, Placement]]


class _Plan(NamedTuple):
    """What the ranks have agreed on. It holds until a tensor or its sharding changes."""

    layout: str
    catalog: Catalog
    owned: set[str]  # the shards that this rank writes, since no lower rank has them
    replicated: dict[str, str]  # its parameters' shards that others have too, and which ranks do
    tensors: list[list[Any]]  # as in a manifest


class _Written(NamedTuple):
    files: dict[str, DataFile]  # by kind
    replicas: dict[str, str]  # a digest of what this rank shares with each set of ranks


class _History(NamedTuple):
    last: Manifest
    complete: Manifest  # the last complete version
    delta_bytes: int  # since that


class WeightSender:
    """Publishes a model's weights to a directory, as exact differences from the last version.

    Each rank compares and writes its own shard, of which it keeps one copy. A new sender takes the
    directory over, and carries on after its newest version. ``WeightReceiver`` reads the result.

    Args:
        model: sharded or not. A transformers model is sent under its checkpoint's names, with its
            adapters merged. Any other is sent as its state dict.
        directory: a path or an fsspec URL that every rank can write to.
        format: sends large weights as FP8 with scales, as ``gather_weights`` gives them. For a
            transformers model it must be e4m3 in blocks, whose size is that of ``save_fp8``.
        block_size: as for ``save_fp8``. It needs a transformers model and a ``format``.
        dtype: of the floating-point parameters that are not sent as FP8.
        complete_every: the most versions from one complete version to the next. Each lets a late
            receiver start there, and older files be removed.

    Raises:
        TypeError: an argument has the wrong type, or the state dict holds something but tensors.
        ValueError: the format is not unrotated FP8 with nearest rounding, or ``save_fp8`` would
            refuse the model.
    """

    def __init__(
        self,
        model: nn.Module,
        directory: str | os.PathLike[str],
        *,
        format: WireFormat | None = None,
        block_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        complete_every: int = 50,
    ) -> None:
        check_model(model)
        shards.check_dtype(dtype)
        if format is not None:
            shards.check_format(format)
        if type(complete_every) is not int or complete_every < 1:
            raise ValueError(f"complete_every={complete_every!r} must be a positive integer")
        self._directory, self._complete_every = Directory(directory), complete_every
        self._describe = _describer(model, format, dtype, block_size)
        self._plan: _Plan | None = None
        self._history: _History | None = None
        self._copy: list[Tensor] = []

    @torch.no_grad()
    def send(self) -> int:
        """Publishes the next version and returns its number. Every rank must call it.

        If it raises, it does so on every rank, as ``RuntimeError`` on those that did not meet the
        fault. The last version stays, and the next call sends a complete one.

        Raises:
            OSError: the storage failed, and nothing was published.
            ValueError: the directory holds another model, ranks hold different values of one
                parameter, or a value is too large for ``dtype``.
            RuntimeError: a newer sender has taken the directory over, or the storage failed
                just as the version was published, and cannot say whether it was.
        """
        sources, placements = self._describe()
        # Until this version is out, the copy matches no version.
        previous, self._history = self._history, None
        starts = on_every_rank(
            lambda: (_fingerprint(sources), None if own_rank() else self._next_after(previous))
        )
        following, layout = starts[0][1], _digest([own for own, _ in starts])
        if self._plan is None or self._plan.layout != layout:
            shards.warn_of_interleaved(sources)
            self._plan, following = _agree(layout, sources, placements), None
        plan, history = self._plan, previous if following else None
        version, id_ = following or self._start_afresh(plan, previous)
        is_complete = history is None or self._is_due(history)

        stem = f"{files.folder_name(version, id_)}/{own_rank():05}"
        kinds = ["delta"] * (history is not None) + ["whole"] * is_complete
        checksums: _Checksums = {}
        try:
            written = on_every_rank(lambda: self._write(stem, kinds, sources, plan, checksums))
            _check_replicas([own.replicas for own in written], plan, checksums)
            manifest = Manifest(
                version,
                id_,
                history.last.id if history else None,
                [own.files["delta"] for own in written if "delta" in own.files],
                [own.files["whole"] for own in written if "whole" in own.files],
                plan.tensors if is_complete else None,
            )
            on_first_rank(lambda: self._publish(manifest, history))
        except Exception:
            if not own_rank():
                with suppress(OSError):  # the next send tries again
                    self._directory.discard(version, id_)
            raise
        if history is None or is_complete:
            self._history = _History(manifest, manifest, 0)
        else:
            delta_bytes = history.delta_bytes + sum(file.nbytes for file in manifest.deltas)
            self._history = _History(manifest, history.complete, delta_bytes)
        return version

    def _next_after(self, history: _History | None) -> tuple[int, str] | None:
        """Returns the next version's number and id, if it can follow from the copy."""
        if history is None or not self._directory.is_claimed(listing := self._directory.listing()):
            return None
        last = history.last.version
        return (last + 1, files.new_id()) if listing.newest == last else None

    def _start_afresh(self, plan: _Plan, previous: _History | None) -> tuple[int, str]:
        """Returns the number and id of a version that has no parent."""
        self._copy.clear()
        last = previous.last.version if previous else 0
        version, id_, claim = on_first_rank(lambda: self._take_over(plan, last))
        on_every_rank(lambda: self._check_is_shared(claim))
        return version, id_

    def _take_over(self, plan: _Plan, last: int) -> tuple[int, str, Any]:
        directory = self._directory
        if not directory.is_claimed(listing := directory.listing()):
            if (found := directory.last_tensors(listing)) is not None:
                _check_same_model(found, plan.tensors, directory.path(""))
            directory.claim(listing)
        listing = directory.remove_unpublished()
        return max(listing.newest or 0, last) + 1, files.new_id(), listing.owner

    def _check_is_shared(self, claim: str) -> None:
        if not self._directory.has(claim):
            raise FileNotFoundError(
                f"rank {own_rank()} cannot see {self._directory.path(claim)}, which rank 0 wrote; "
                "the directory must be shared by all ranks"
            )

    def _is_due(self, history: _History) -> bool:
        """Returns whether a late receiver would have too many versions, or bytes, to apply."""
        is_old = history.last.version + 1 - history.complete.version >= self._complete_every
        return is_old or history.delta_bytes >= sum(file.nbytes for file in history.complete.wholes)

    def _write(
        self,
        stem: str,
        kinds: list[str],
        sources: list[Source],
        plan: _Plan,
        checksums: _Checksums,
    ) -> _Written:
        with drained(_exported_shards(sources)) as exported, ExitStack() as stack:
            writers = {
                kind: stack.enter_context(self._directory.writing_records(f"{stem}.{kind}"))
                for kind in (kinds if plan.owned else ())
            }
            largest = max(sources, key=lambda source: math.prod(source.shape), default=None)
            for index, batch in enumerate(files.in_batches(_own_pieces(exported, plan, checksums))):
                assert largest is not None
                self._write_chunk(index, batch, files.packed(batch, largest.device), writers)
        written = {kind: writer.written for kind, writer in writers.items()}
        return _Written(written, _replica_digests(plan, checksums))

    def _write_chunk(
        self, index: int, batch: list[Piece], chunk: Tensor, writers: dict[str, RecordWriter]
    ) -> None:
        if "whole" in writers:
            pieces = [(piece.name, *piece.box) for piece in batch]
            writers["whole"].add({"dtype": dtype_name(chunk.dtype), "pieces": pieces}, chunk)
        if "delta" not in writers:
            self._copy.append(chunk)
            return
        old, new = self._copy[index], files.for_delta_code(chunk)
        message, words = deltas.encode(new, files.for_delta_code(old))
        if not (count := int(words)):
            writers["delta"].add({"changed": "0"}, message[:0])
            return
        changed = files.changed_pieces(chunk, old, [piece.box.shape for piece in batch])
        header = {
            "changed": f"{sum(1 << piece for piece in changed):x}",
            "checksum": int(deltas.checksum(chunk)),
        }
        writers["delta"].add(header, message[: deltas.message_bytes(len(new), count)])
        old.copy_(chunk)  # and not a swap, which would fragment the heap

    def _publish(self, manifest: Manifest, history: _History | None) -> None:
        self._directory.publish(manifest)
        if manifest.tensors is None:
            return
        try:
            # The deltas since the last complete version stay, for receivers that lag a little.
            last = history.complete.version if history else manifest.version - 1
            self._directory.remove_up_to(last)
        except Exception as error:  # the version is out, and the next complete one tries again
            warnings.warn(f"WeightSender could not remove old versions: {error}", stacklevel=2)


def _describer(
    model: nn.Module, format: WireFormat | None, dtype: torch.dtype, block_size: int | None
) -> Callable[[], _Description]:
    """Returns a function, since a trainer may shard the model after the sender is made."""
    inner = transformers_model_in(model)
    if block_size is not None and (inner is None or format is None):
        raise ValueError(f"block_size={block_size!r} needs a transformers model and a format")
    if inner is None:
        for name, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}, and only tensors can be sent")
        if any(map(is_transformers_model, model.modules())):
            warnings.warn(
                f"this {type(model).__name__} has weights outside its transformers model, such as "
                "a value head, so it is sent as its state dict; for the names that inference "
                "engines take, pass the transformers model itself",
                stacklevel=3,
            )
        return partial(_describe_state, model, format, dtype)
    is_e4m3 = format is not None and format.dtype in (None, torch.float8_e4m3fn)
    if format is not None and not (is_e4m3 and isinstance(format.granularity, PerBlock)):
        raise ValueError(
            f"a transformers model is sent as e4m3 in blocks, not {format}; pass "
            "WireFormat(granularity=PerBlock([128, 128]))"
        )
    from float8comm.export.transformers_layout import TransformersLayout

    new_layout = partial(TransformersLayout, model, inner, dtype, format is not None, block_size)
    layout = new_layout()

    def describe() -> _Description:
        nonlocal layout
        try:
            sources, placements = layout.describe()
        except ValueError:  # the config may have changed with the model, as when tokens are added
            sources, placements = (layout := new_layout()).describe()
        if untied := sorted(layout.tied_in_config & {source.name for source in sources}):
            warnings.warn(
                f"{untied[0]} is tied to another weight in the config, but no longer equals it, as "
                "when an adapter changes one; start the engine with tie_word_embeddings=False",
                stacklevel=3,
            )
        return sources, placements

    return describe


def _describe_state(
    model: nn.Module, format: WireFormat | None, dtype: torch.dtype
) -> _Description:
    sources, placements = dict[object, Source](), {}
    for source in shards.state_sources(model, format):
        if source.dtype.is_floating_point and not source.is_buffer:
            source = source._replace(dtype=dtype)
        first = sources.setdefault(source.read, source)
        placements[source.name] = Placement.whole(first.name, source.shape)
    return list(sources.values()), placements


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _fingerprint(sources: list[Source]) -> str:
    return _digest([(s.shape, s.dtype, s.device, s.boxes()) for s in sources])


def _agree(layout: str, sources: list[Source], placements: dict[str, Placement]) -> _Plan:
    """Gives each shard to the first rank that has it. Stages of a pipeline may differ in names."""
    catalog = Catalog(sources, placements)
    boxes = {name: box for source in sources for name, box in source.boxes().items()}
    owned = {name for name, box in boxes.items() if 0 not in box.shape}
    together = defaultdict[str, list[Any]](list)
    for outputs in catalog.groups:
        together[_LOADED_TOGETHER.sub(".", outputs[0].name)] += [
            (o.name, o.shape, dtype_name(o.dtype), catalog.same_as.get(o.name)) for o in outputs
        ]
    tensors = list(together.values())
    # The list of tensors can be long, so only the first rank with each different one sends it.
    shared = on_every_rank(lambda: (boxes, _digest(tensors)))
    buffers, replicated = {source.name for source in sources if source.is_buffer}, {}
    for name in list(owned):
        holders = [rank for rank, (own, _) in enumerate(shared) if own.get(name) == boxes[name]]
        if holders[0] != own_rank():
            owned.remove(name)
        if len(holders) > 1 and name not in buffers:
            replicated[name] = _digest(holders)
    is_first = [digest for _, digest in shared].index(shared[own_rank()][1]) == own_rank()
    groups: dict[str, Any] = {}
    for group in (g for found in on_every_rank(lambda: tensors * is_first) for g in found):
        if groups.setdefault(name := group[0][0], group) != group:
            raise ValueError(f"ranks disagree on the shape or dtype of {name}")
    return _Plan(layout, catalog, owned, replicated, list(groups.values()))


def _check_same_model(found: list[list[Any]], own: list[list[Any]], path: str) -> None:
    """Compares names and shapes. A run may go on in another format or dtype."""
    theirs, ours = (
        {name: tuple(shape) for group in tensors for name, shape, _, _ in group}
        for tensors in (found, own)
    )
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name) and not name.endswith(SCALE_SUFFIX):
            raise ValueError(
                f"{path} holds versions of another model, which this sender would delete: {name} "
                f"is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here; "
                "use another directory, or empty this one"
            )


def _exported_shards(sources: list[Source]) -> Iterator[tuple[str, Box, Tensor]]:
    for source in sources:
        results = source.export_shard(source.read())
        for (name, box), values in zip(source.boxes().items(), results, strict=True):
            yield name, box, values


def _own_pieces(
    exported: Iterator[tuple[str, Box, Tensor]], plan: _Plan, checksums: _Checksums
) -> Iterator[Piece]:
    """Yields what this rank writes, and notes the checksums of what it shares with others."""
    for name, box, values in exported:
        if name in plan.replicated:
            checksums[name] = _checksum(values)
        if name in plan.owned:
            for piece in plan.catalog.pieces(name, box, values):
                piece.check_range()
                yield piece


def _checksum(values: Tensor) -> Tensor:
    """Reads the values where they lie, if they fill whole words there."""
    flat = values.contiguous().view(-1)
    if (flat.storage_offset() * flat.itemsize | flat.nbytes) % 4 or flat.stride() != (1,):
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % 4)])
    return deltas.checksum(flat)


def _replica_digests(plan: _Plan, checksums: _Checksums) -> dict[str, str]:
    """Returns one digest for each set of ranks, so that a step exchanges few bytes."""
    shared = defaultdict[str, list[int]](list)
    for name in sorted(checksums):
        shared[plan.replicated[name]].append(int(checksums[name]))
    return {ranks: _digest(found) for ranks, found in shared.items()}


def _check_replicas(digests: list[dict[str, str]], plan: _Plan, checksums: _Checksums) -> None:
    """Raises on every rank if any two differ, since only the first one's values are written."""
    if not any(_differences(digests)):
        return
    own = {(name, plan.replicated[name]): int(found) for name, found in checksums.items()}
    for (name, _), first, other in _differences(on_every_rank(lambda: own)):
        raise ValueError(
            f"ranks {first} and {other} hold different values of {name}, and only one could be "
            "sent; make local experts DTensors, and name a pipeline's layers as in the whole model"
        )


def _differences(of_each_rank: list[dict[Any, Any]]) -> Iterator[tuple[Any, int, int]]:
    """Yields each key on whose value two ranks differ, and those ranks."""
    first: dict[Any, int] = {}
    for rank, own in enumerate(of_each_rank):
        for key, value in own.items():
            if of_each_rank[first.setdefault(key, rank)][key] != value:
                yield key, first[key], rank
