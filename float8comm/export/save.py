"""``save_fp8``: a transformers model as a fine-grained FP8 checkpoint."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from float8comm.export import drained, on_every_rank, on_first_rank
from float8comm.export.adapters import transformers_model_in
from float8comm.export.catalog import Catalog, Output, Piece
from float8comm.export.gather import gather_sources
from float8comm.export.shards import Box, Source, check_dtype, warn_of_interleaved
from float8comm.export.storage import as_os_error
from float8comm.export.transformers_layout import TransformersLayout
from float8comm.format import check_model

_LOCK = ".save_fp8.lock"
_UNFINISHED = ".save_fp8.unfinished"  # the folder that holds a save until all of it is written
_BATCH_NUMEL = 1 << 31
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_INTERIM_FILE = re.compile(r"(?P<prefix>save_fp8-[0-9a-f]{8}-)model.*\.safetensors(\.index\.json)?")
_METADATA = {"format": "pt", "saved_by": "float8comm"}  # in the header of each weights file


def save_fp8(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    block_size: int | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes a folder that ``from_pretrained`` loads as fine-grained FP8. Every rank calls it.

    It leaves exact any weight that would not load right, and does not change the model. Rank 0
    writes the files. Wherever it fails or is killed, the folder loads as its last save or this one.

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
            directory is a URL, or holds an adapter or weights that ``save_fp8`` did not write.
        OSError: rank 0 cannot write, or another save into the directory is under way. The other
            ranks then raise ``RuntimeError``.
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
    # fp16 is made as it is written, where an overflow can be told from the model's own Inf.
    sources = [s._replace(dtype=torch.float32) if s.dtype == torch.float16 else s for s in sources]
    batches = [gather_sources(batch, 0) for batch in _in_batches(sources)]
    with ExitStack() as cleanup:
        on_first_rank(lambda: _start(folder, inner, config, cleanup))
        for batch in batches:
            on_every_rank(partial(writer.write, batch))
        on_first_rank(writer.finish)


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


def _check_is_replaceable(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"{folder} holds an adapter, which from_pretrained would add to the merged weights; "
            "save to another folder"
        )
    found = [file for file in folder.glob("model*.safetensors") if not _is_marked(file)]
    found += folder.glob("pytorch_model*.bin")  # which would lose their config
    if found:
        raise ValueError(
            f"{min(found)} does not bear the mark of save_fp8, and would be lost; "
            "save to another folder, or remove the weights in this one"
        )


def _is_marked(file: Path) -> bool:
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() == _METADATA
    except SafetensorError:
        return False


def _json_in(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _remove_unused_interim_files(folder: Path) -> None:
    """Removes the interim files of every save that neither the config nor the index names."""
    in_use = str([_json_in(folder / name) for name in (CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME)])
    for file in list(folder.iterdir()):
        if (match := _INTERIM_FILE.fullmatch(file.name)) and match["prefix"] not in in_use:
            file.unlink()


def _start(folder: Path, model: Any, config: Any, cleanup: ExitStack) -> None:
    """Writes all but the tensors, so that what would fail does so before anything is sent."""
    _check_is_replaceable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        cleanup.enter_context(FileLock(folder / _LOCK, blocking=False))
    except Timeout:
        raise BlockingIOError(f"another save_fp8 is writing to {folder}") from None
    shutil.rmtree(unfinished := folder / _UNFINISHED, ignore_errors=True)
    _remove_unused_interim_files(folder)
    cleanup.callback(shutil.rmtree, unfinished, ignore_errors=True)
    unfinished.mkdir()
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
        _publish(self._folder, {"metadata": metadata, "weight_map": self._file_of})

    def _add(self, piece: Piece) -> None:
        piece.check_range()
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
        with as_os_error(f"write {self._folder / file}"):
            save_file(tensors, self._folder / _UNFINISHED / file, _METADATA)
        for name in tensors:
            del self._held[name]
        del self._missing[file]


def _publish(folder: Path, index: dict[str, Any]) -> None:
    """Moves a save into place, in steps after each of which the folder is one whole model.

    The weights first come in under interim names, beside the old ones. One rename of the config,
    which can name its index, switches to them. Only then are the usual names free to take.
    """
    unfinished, prefix = folder / _UNFINISHED, f"save_fp8-{secrets.token_hex(4)}-"
    weights = sorted(set(index["weight_map"].values()))
    interim_map = {name: prefix + file for name, file in index["weight_map"].items()}
    interim_index = index | {"weight_map": interim_map}
    config = json.loads((unfinished / CONFIG_NAME).read_bytes())

    def move_in(file: str, name: str) -> None:
        with (unfinished / file).open("rb+") as written:  # or a crash could leave it empty
            os.fsync(written.fileno())
        (unfinished / file).replace(folder / name)

    def write(name: str, content: dict[str, Any]) -> None:
        (unfinished / "next").write_text(json.dumps(content, indent=2))
        move_in("next", name)

    try:
        for file in weights:
            move_in(file, prefix + file)
        for code in list(unfinished.glob("*.py")):
            move_in(code.name, code.name)
        write(prefix + SAFE_WEIGHTS_INDEX_NAME, interim_index)
        write(CONFIG_NAME, config | {"transformers_weights": prefix + SAFE_WEIGHTS_INDEX_NAME})
    except OSError:
        # Over a network a rename can take effect and still report an error, so the config decides.
        _remove_unused_interim_files(folder)
        raise
    write(SAFE_WEIGHTS_INDEX_NAME, interim_index)  # for engines, which know only this name
    _remove_unused_interim_files(folder)
    for old in list(folder.iterdir()):
        if _WEIGHT_FILE.fullmatch(old.name):
            old.unlink()
    for file in weights:
        try:
            os.link(folder / (prefix + file), unfinished / file)
        except OSError:  # a mounted bucket has no hard links
            shutil.copyfile(folder / (prefix + file), unfinished / file)
        move_in(file, file)
    write(SAFE_WEIGHTS_INDEX_NAME, index)
    for rest in list(unfinished.iterdir()):  # the config among them
        move_in(rest.name, rest.name)
    _remove_unused_interim_files(folder)
