"""``WeightSender``: publishes a sharded model's weights, version by version."""

import hashlib
import os
import re
import secrets
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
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
from float8comm.export.shards import Source
from float8comm.format import WireFormat, check_model

# SGLang loads one of these projections only if the same call has the other.
_LOADED_TOGETHER = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa)(?=\.)")

_Description = tuple[list[Source], dict[str, Placement]]


class _Plan(NamedTuple):
    """What the ranks have agreed on. It holds until a tensor or its sharding changes."""

    layout: str
    catalog: Catalog
    owned: set[str]  # the shards that this rank writes, since no lower rank has them
    tensors: list[list[Any]]  # as in a manifest


class _History(NamedTuple):
    last: Manifest
    complete: Manifest  # the last complete version
    delta_bytes: int  # since that


class WeightSender:
    """Publishes a model's weights to a directory, as exact differences from the last version.

    Each rank compares and writes its own shard, of which it keeps one copy. A new sender carries on
    after the directory's newest version. ``WeightReceiver`` reads the result.

    Args:
        model: sharded or not. A transformers model is sent under its checkpoint's names, with its
            adapters merged. Any other is sent as its state dict.
        directory: a path or an fsspec URL that every rank can write to.
        format: sends large weights as FP8 with scales, as ``gather_weights`` gives them. For a
            transformers model it must be e4m3 in blocks, whose size is that of ``save_fp8``.
        block_size: as for ``save_fp8``. It needs a transformers model and a ``format``.
        dtype: of the floating-point tensors that are not sent as FP8.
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

        Raises:
            OSError: this rank cannot write. The others then raise ``RuntimeError``. Nothing is
                published, and the next call sends a complete version.
        """
        sources, placements = self._describe()
        starts: list[Any] = on_every_rank(
            lambda: (_fingerprint(sources), None if own_rank() else self._next())
        )
        (version, id_, has_parent), layout = starts[0][1], _digest([own for own, _ in starts])
        if self._plan is None or self._plan.layout != layout:
            shards.warn_of_interleaved(sources)
            self._plan, has_parent = _agree(layout, sources, placements), False
        # Until this version is out, the copy matches no version.
        plan, history, self._history = self._plan, self._history if has_parent else None, None
        is_complete = history is None or self._is_due(history)
        if history is None:
            self._copy.clear()

        stem = f"{version:09}-{id_}/{own_rank():05}"
        kinds = ["delta"] * (history is not None) + ["whole"] * is_complete
        written = on_every_rank(lambda: self._write(stem, kinds, sources, plan))
        manifest = Manifest(
            version,
            id_,
            history.last.id if history else None,
            [own["delta"] for own in written if "delta" in own],
            [own["whole"] for own in written if "whole" in own],
            plan.tensors if is_complete else None,
        )
        on_first_rank(lambda: self._publish(manifest, history))
        if history is None or is_complete:
            self._history = _History(manifest, manifest, 0)
        else:
            delta_bytes = history.delta_bytes + sum(file.nbytes for file in manifest.deltas)
            self._history = _History(manifest, history.complete, delta_bytes)
        return version

    def _next(self) -> tuple[int, str, bool]:
        """Returns the next version's number and id, and whether it can follow from the copy."""
        newest = self._directory.newest() or 0
        last = self._history.last.version if self._history else 0
        return max(newest, last) + 1, secrets.token_hex(8), 0 < last == newest

    def _is_due(self, history: _History) -> bool:
        """Returns whether a late receiver would have too many versions, or bytes, to apply."""
        is_old = history.last.version + 1 - history.complete.version >= self._complete_every
        return is_old or history.delta_bytes >= sum(file.nbytes for file in history.complete.wholes)

    def _write(
        self, stem: str, kinds: list[str], sources: list[Source], plan: _Plan
    ) -> dict[str, DataFile]:
        with drained(_own_pieces(sources, plan)) as pieces, ExitStack() as stack:
            if not plan.owned:
                return {}
            writers = {
                kind: stack.enter_context(self._directory.writing(f"{stem}.{kind}"))
                for kind in kinds
            }
            device = max(sources, key=lambda source: torch.Size(source.shape).numel()).device
            for index, batch in enumerate(files.in_batches(pieces)):
                self._write_chunk(index, batch, files.packed(batch, device), writers)
        return {kind: writer.written for kind, writer in writers.items()}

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
        if history is None:
            for file in manifest.wholes:
                if not self._directory.has(file.name):
                    raise FileNotFoundError(
                        f"rank 0 cannot see {self._directory.path(file.name)}, which another rank "
                        "wrote; the directory must be shared by all ranks"
                    )
        self._directory.publish(manifest)
        if manifest.tensors is None:
            return
        try:
            # The deltas since the last complete version stay, for receivers that lag a little.
            last = history.complete.version if history else manifest.version - 1
            self._directory.remove_up_to(last)
        except OSError as error:  # the version is out, and the next complete one tries again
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
        source = source._replace(dtype=dtype) if source.dtype.is_floating_point else source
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
    for earlier, _ in shared[: own_rank()]:
        owned -= {name for name in owned if earlier.get(name) == boxes[name]}
    is_first = [digest for _, digest in shared].index(shared[own_rank()][1]) == own_rank()
    groups: dict[str, Any] = {}
    for group in (g for found in on_every_rank(lambda: tensors * is_first) for g in found):
        if groups.setdefault(name := group[0][0], group) != group:
            raise ValueError(f"ranks disagree on the shape or dtype of {name}")
    return _Plan(layout, catalog, owned, list(groups.values()))


def _own_pieces(sources: list[Source], plan: _Plan) -> Iterator[Piece]:
    for source in sources:
        results = source.export_shard(source.read())
        for (name, box), values in zip(source.boxes().items(), results, strict=True):
            if name in plan.owned:
                yield from plan.catalog.pieces(name, box, values)
