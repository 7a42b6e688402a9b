"""Tells a block's activations from the other things that collectives inside it carry.

Those are parameters, gradients, inputs, masks, logits and statistics. Only shapes, dtypes and the
kind of call count, never values, so all ranks decide alike. In doubt a call stays exact, which
costs bytes and never a result.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from float8comm import _compat
from float8comm._compat import callers
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives.request import Request

_NARROWEST_TOKEN = 32
_WIDEST_HEAD = 256


class BlockCall(NamedTuple):
    """What is known of one forward of a block."""

    module: ref[nn.Module]
    widths: frozenset[int]  # that its layers take in
    computes_in_fp32: bool

    @staticmethod
    def of(module: nn.Module, args: Any, widths: frozenset[int]) -> "BlockCall":
        x = args[0] if args else None
        is_fp32 = isinstance(x, Tensor) and x.dtype == torch.float32
        return BlockCall(ref(module), widths, is_fp32 and not _compat.is_any_autocast_enabled())


def is_activation(request: Request, block: BlockCall, caller: FrameType | None) -> bool:
    """Returns whether a call that could be compressed carries what the block has computed."""
    outputs, inputs = request.outputs, request.inputs
    if callers.is_in_gradient_hook() or (
        request.kind == "all_reduce" and callers.is_next_to_parameters()
    ):
        return False
    if request.kind == "all_to_all":  # a rank that has no tokens may give one side no rows
        shape = max((t.shape for t in (*outputs, *inputs)), key=lambda s: (len(s) > 1, s[-1:]))
    else:
        shape = request.part.shape
    is_in_place = callers.is_in_place(caller)
    # A block of 16 bits keeps in fp32 what rounding would spoil, such as a softmax's statistics.
    is_precise = inputs[0].dtype == torch.float32 and not block.computes_in_fp32
    if len(shape) <= 1:
        # Megatron, DeepSpeed and TorchRec move parameters, gradients and inputs from hooks inside
        # a block, in flat buffers, with the in-place calls.
        return not is_in_place and not is_precise
    if shape[-1] < _NARROWEST_TOKEN or (is_precise and shape[-1] not in block.widths):
        return False
    if request.kind == "all_gather" and not _gathers_tokens(shape, request.group.size(), block):
        return False
    return not (is_in_place and model_memory.is_used_by(request, block))


def _gathers_tokens(shape: torch.Size, ranks: int, block: BlockCall) -> bool:
    """Returns whether a gather's shards are hidden states, keys or values, and no mask or logits.

    The call does not say along which dimension its result will be joined.
    """
    first, *_, last = shape
    if len(shape) <= 3:
        return any(last in (width, ceil_div(width, ranks)) for width in block.widths)
    rows = shape[-2]
    may_be_square = last in (rows, rows * ranks, first * ranks) or rows == last * ranks
    return last <= _WIDEST_HEAD and not may_be_square and rows > 1  # a padding mask has one row


class _ModelMemory:
    """Knows the storages of the marked modules' parameters and buffers.

    Listing them takes milliseconds, so a list serves a whole forward and its backward.
    """

    def __init__(self) -> None:
        self.modules: WeakSet[nn.Module] = WeakSet()
        self._storages: set[int] | None = None
        self._blocks_run: set[int] = set()

    def add(self, module: nn.Module) -> None:
        self.modules.add(module)
        self._storages = None

    def note_forward(self, block: nn.Module) -> None:
        if id(block) in self._blocks_run:
            self._storages, self._blocks_run = None, set()
        self._blocks_run.add(id(block))

    def is_used_by(self, request: Request, block: BlockCall) -> bool:
        used = _storages_of([*request.outputs, *request.inputs])
        # A storage on the list may have been freed, and a gather's may have just become a weight's.
        if (
            self._storages is None
            or not used.isdisjoint(self._storages)
            or (request.kind == "all_gather" and _compat.has_other_users(request.outputs))
        ):
            self._storages = _storages_of(_compat.parameters_and_buffers(list(self.modules)))
        # The running block may have assigned a buffer since.
        own = _compat.parameters_and_buffers([] if (module := block.module()) is None else [module])
        return not (used.isdisjoint(self._storages) and used.isdisjoint(_storages_of(own)))


def _storages_of(tensors: Iterable[Tensor]) -> set[int]:
    return {
        _compat.storage_id(_compat.local_tensor(t)) for t in tensors if t.layout == torch.strided
    }


model_memory = _ModelMemory()
