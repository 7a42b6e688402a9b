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
import torch.distributed as dist
from torch import Tensor, nn

from float8comm import _compat
from float8comm._compat import callers
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives.request import Request
from float8comm.distributed.transport.agreement import agree_via_store, has_shared_store
from float8comm.distributed.transport.state import state_of

_NARROWEST_TOKEN = 32
_WIDEST_HEAD = 256


class BlockCall(NamedTuple):
    """What is known of one forward of a block."""

    module: ref[nn.Module]
    widths: frozenset[int]  # that its layers take in, on this rank
    input_dtype: torch.dtype | None
    has_autocast: bool

    @staticmethod
    def of(module: nn.Module, args: Any, widths: frozenset[int]) -> "BlockCall":
        dtype = _first_float_dtype(args[:1])
        return BlockCall(ref(module), widths, dtype, _compat.is_any_autocast_enabled())

    def computes_in_fp32(self) -> bool:
        module = self.module()
        dtype = self.input_dtype or _first_float_dtype(module.parameters() if module else ())
        return dtype == torch.float32 and not self.has_autocast

    def shared_widths(self, group: dist.ProcessGroup) -> frozenset[int]:
        """Returns the widths that it has on all these ranks, whose shards may be uneven."""
        if (module := self.module()) is None or not has_shared_store(group):
            return self.widths
        known = state_of(group).block_widths
        if module not in known:
            shared = agree_via_store(group, "layers' widths", list(self.widths), _common)
            known[module] = frozenset(shared)
        return known[module]


def _first_float_dtype(values: Iterable[Any]) -> torch.dtype | None:
    return next((x.dtype for x in values if isinstance(x, Tensor) and x.is_floating_point()), None)


def _common(widths: list[list[int]]) -> list[int]:
    return list(set(widths[0]).intersection(*widths))


def is_activation(request: Request, block: BlockCall, caller: FrameType | None) -> bool:
    """Returns whether a call that could be compressed carries what the block has computed."""
    outputs, inputs, is_sum = request.outputs, request.inputs, "reduce" in request.kind
    is_in_place = callers.is_in_place(caller)
    # SimpleFSDP's functional reduce-scatter is the one way in which its gradients are compressed.
    may_be_gradient = request.kind == "all_reduce" or (is_sum and is_in_place)
    if callers.is_in_gradient_hook() or (may_be_gradient and callers.is_next_to_parameters()):
        return False
    if request.kind == "all_to_all":  # a rank that has no tokens may give one side no rows
        shape = max((t.shape for t in (*outputs, *inputs)), key=lambda s: (len(s) > 1, s[-1:]))
    else:
        shape = request.part.shape
    # A block of 16 bits keeps in fp32 what rounding would spoil, such as a softmax's statistics.
    # Under autocast its attention heads may be fp32 too, but those are not flat, and never summed.
    may_be_heads = len(shape) > 2 and not is_sum
    is_precise = inputs[0].dtype == torch.float32 and not (may_be_heads or block.computes_in_fp32())
    if len(shape) <= 1:
        # Megatron, DeepSpeed and TorchRec move parameters, gradients and inputs from hooks inside
        # a block, in flat buffers, with the in-place calls.
        return not is_in_place and not is_precise
    if shape[-1] < _NARROWEST_TOKEN or (is_in_place and model_memory.is_used_by(request, block)):
        return False
    if is_precise and shape[-1] not in block.shared_widths(request.group):
        return False
    return request.kind != "all_gather" or _gathers_tokens(shape, request.group, block)


def is_framework_traffic(name: str, tensors: list[Tensor], state: list[Tensor]) -> bool:
    """Applies the rules for in-place calls to one that is being compiled, by its fake tensors."""
    is_flat = [tensor.ndim <= 1 for tensor in tensors]
    if all(is_flat) if "all_to_all" in name else any(is_flat):
        return True
    return not _storages_of(tensors).isdisjoint(_storages_of(state))


def _gathers_tokens(shape: torch.Size, group: dist.ProcessGroup, block: BlockCall) -> bool:
    """Returns whether a gather's shards are hidden states, keys or values, and no mask or logits.

    The call does not say along which dimension its result will be joined.
    """
    (first, *_, last), ranks = shape, group.size()
    if len(shape) <= 3:
        return any(last in (width, ceil_div(width, ranks)) for width in block.shared_widths(group))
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
