"""``save_fp8``: a transformers model as a fine-grained FP8 checkpoint."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from float8comm.export import drained, on_every_rank, on_first_rank, own_rank
from float8comm.export.adapters import transformers_model_in
from float8comm.export.catalog import Catalog, Output, Piece
from float8comm.export.gather import gather_sources
from float8comm.export.shards import Box, Source, check_dtype, warn_of_interleaved
from float8comm.export.transformers_layout import TransformersLayout
from float8comm.format import check_model

_UNFINISHED = ".unfinished"  # the folder that holds a save until all of it is written
_BATCH_NUMEL = 1 << 31
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")


def save_fp8(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    block_size: int | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes a folder that ``from_pretrained`` loads as fine-grained FP8. Every rank calls it.

    It leaves exact any weight that would not load right, and the model itself is not
    changed. Rank 0 writes the files, and an earlier save stays whole until they are all written.

    Args:
        model: a transformers model, which may be sharded, or wrapped by DDP, ``torch.compile`` or
            PEFT. Active adapters are merged into the saved weights.
        directory: a path on rank 0's machine.
        dtype: of the floating-point tensors that stay exact, unless the model keeps them in fp32.
        block_size: 128, 64 or 32. By default it is the largest that fits nearly all the weights.
        max_shard_size: the most bytes in a file, which is also what rank 0 holds in memory.

    Raises:
        TypeError: an argument has the wrong type, or the model is already quantized.
        ValueError: no weight can be FP8, the model is not what its config describes, or the
            directory is a URL or holds an adapter.
        OSError: rank 0 cannot write. The other ranks then raise ``RuntimeError``.
    """
    check_model(model)
    check_dtype(dtype)
    if "://" in os.fspath(directory):
        raise ValueError(f"{directory} is a URL; save to a path, and then upload that folder")
    folder = Path(directory)
    if (inner := transformers_model_in(model)) is None:
        raise TypeError(
            f"this {type(model).__name__} is no transformers model, or has weights outside one, "
            "such as a value head or a learned prompt; pass the transformers model itself"
        )
    layout = TransformersLayout(model, inner, dtype, is_fp8=True, block_size=block_size)
    (sources, placements), config = layout.describe(), layout.config()
    warn_of_interleaved([source for source in sources if source.format])
    writer = _Writer(folder, Catalog(sources, placements), max_shard_size)
    batches = [gather_sources(batch, 0) for batch in _in_batches(sources)]
    try:
        on_first_rank(lambda: _start(folder, inner, config))
        for batch in batches:
            on_every_rank(partial(writer.write, batch))
        on_first_rank(writer.finish)
    except BaseException:
        if not own_rank():
            shutil.rmtree(folder / _UNFINISHED, ignore_errors=True)
        raise


def _in_batches(sources: list[Source]) -> Iterator[list[Source]]:
    """Yields batches. Ranks meet after each, so that one with nothing to send cannot time out."""
    ends = accumulate(math.prod(source.shape) for source in sources)
    for _, batch in groupby(zip(ends, sources, strict=True), lambda x: x[0] // _BATCH_NUMEL):
        yield [source for _, source in batch]


def _nbytes(outputs: Iterable[Output]) -> int:
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs)


def _files(catalog: Catalog, max_shard_size: int | str) -> dict[str, list[Output]]:
    """Returns each file's tensors. A weight shares a file with its scales."""
    if type(max_shard_size) not in (int, str):
        raise TypeError(f'max_shard_size={max_shard_size!r} must be bytes, or a size like "5GB"')
    groups = {group[0].name: group for group in catalog.groups}
    split = split_state_dict_into_shards_factory(
        groups,
        get_storage_size=_nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    return {
        file: [output for name in names for output in groups[name]]
        for file, names in split.filename_to_tensors.items()
    }


def _start(folder: Path, model: Any, config: Any) -> None:
    """Writes all but the tensors, so that what would fail does so before anything is sent."""
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"{folder} holds an adapter, which from_pretrained would add to the merged weights; "
            "save to another folder"
        )
    shutil.rmtree(unfinished := folder / _UNFINISHED, ignore_errors=True)
    unfinished.mkdir(parents=True)
    if model.is_remote_code():
        custom_object_save(model, unfinished, config=config)
    config.save_pretrained(unfinished)
    if model.can_generate():
        model.generation_config.save_pretrained(unfinished)


class _Writer:
    """Writes each file as soon as all of its tensors have come."""

    def __init__(self, folder: Path, catalog: Catalog, max_shard_size: int | str) -> None:
        self._folder, self._catalog, self._files = folder, catalog, _files(catalog, max_shard_size)
        self._outputs = {output.name: output for group in catalog.groups for output in group}
        self._file_of = {o.name: file for file, found in self._files.items() for o in found}
        self._missing = {file: _nbytes(found) for file, found in self._files.items()}
        self._held: dict[str, Tensor] = {}

    def write(self, stream: Iterator[tuple[str, Tensor]]) -> None:
        with drained(stream):
            for source, tensor in stream:
                for piece in self._catalog.pieces(source, Box.whole(tensor.shape), tensor):
                    self._add(piece)

    def finish(self) -> None:
        assert not any(self._missing.values()), self._missing
        for file in list(self._missing):  # of tensors with no elements
            self._save(file)
        metadata = {"total_size": _nbytes(self._outputs.values())}
        index = json.dumps({"metadata": metadata, "weight_map": self._file_of}, indent=2)
        (self._folder / _UNFINISHED / SAFE_WEIGHTS_INDEX_NAME).write_text(index)
        _publish(self._folder)

    def _add(self, piece: Piece) -> None:
        self._tensor(piece.name)[piece.box.slices] = piece.values
        file = self._file_of[piece.name]
        self._missing[file] -= piece.values.numel() * piece.dtype.itemsize
        if not self._missing[file]:
            self._save(file)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._held:
            _, shape, dtype, _ = self._outputs[name]
            self._held[name] = torch.empty(shape, dtype=dtype, device="cpu")
        return self._held[name]

    def _save(self, file: str) -> None:
        tensors = {output.name: self._tensor(output.name) for output in self._files[file]}
        save_file(tensors, self._folder / _UNFINISHED / file, {"format": "pt"})
        for name in tensors:
            del self._held[name]
        del self._missing[file]


def _publish(folder: Path) -> None:
    """Moves the files into place. The folder has no config while it is a mixture of two saves."""
    (folder / CONFIG_NAME).unlink(missing_ok=True)
    for old in folder.iterdir():
        if _WEIGHT_FILE.fullmatch(old.name):
            old.unlink()
    for new in sorted((folder / _UNFINISHED).iterdir(), key=lambda path: path.name == CONFIG_NAME):
        new.replace(folder / new.name)
    (folder / _UNFINISHED).rmdir()
