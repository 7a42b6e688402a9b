"""Rounds an unsharded model's weights and gradients as FSDP2 on two ranks would."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from float8comm import _compat, codec, selection
from float8comm.blocks.blocks import Blocks, block_of
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment, ceil_div
from float8comm.config import Float8CommConfig, gradient_spec, weight_spec
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import foreign_weights, fp8_weights
from float8comm.distributed.data_parallel.fsdp_comms import weight_segment
from float8comm.format import check_compressible
from float8comm.hardware import can_multiply, wire_dtype
from float8comm.scaling.state import CommSpec, CompressionState, ParamInfo
from float8comm.stored_weights import is_stored
from float8comm.tensor import Float8CommTensor, MatmulMode

_RANKS = 2
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"}
_VALUE_ATTRIBUTES = {"T", "mT", "data"}


class Rounder:
    """By each parameter's name in the model."""

    def __init__(self, model: nn.Module, config: Float8CommConfig) -> None:
        self._config, self._keys, self._modules = config, {}, {}
        weights = () if config.weight_deltas else selection.default_weights(model)
        chosen = {
            id(weight)
            for module, name in weights
            if foreign_weights.can_round(module, weight := module.get_parameter(name))
            and config.weight_format
            and not foreign_weights.is_fake_quantized(module)
        }
        self.chosen, owners = set(), []
        for key, (name, parameter) in enumerate(model.named_parameters()):
            path, _, own_name = name.rpartition(".")
            self._keys[name], self._modules[name] = key, model.get_submodule(path)
            owners.append(((self._modules[name], own_name), name))
            if id(parameter) in chosen and not is_stored(parameter):
                self.chosen.add(name)
            if name in self.chosen or (parameter.requires_grad and config.grad_format):
                check_compressible(name, parameter)
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))

        def state(traffic: str, spec: CommSpec) -> CompressionState:
            params = [ParamInfo(*owner, spec, _RANKS, 1, Tensor) for owner in owners]
            return CompressionState(traffic, params, device)

        self._weights = state("weights", weight_spec(config))
        self._gradients = state("shard", gradient_spec(config))

    def weight(self, name: str, x: Tensor) -> Tensor:
        config, module, key = self._config, self._modules[name], self._keys[name]
        assert config.weight_format is not None
        if config.fp8_matmul and fp8_weights.is_linear(module) and can_multiply(x.shape):
            block = block_of(config.weight_format.granularity, x.ndim)
            blocks = Blocks.quantize(x, block, wire_dtype(config.weight_format, x.device))
            return Float8CommTensor(blocks, x.dtype, _matmul_mode=MatmulMode.EMULATED)
        ranks = 1 if config.store_frozen and not x.requires_grad else _RANKS
        segment_of = partial(weight_segment, self._weights, key, dtype=x.dtype)
        return _round_shards(module, x, ranks, segment_of)

    def gradient(self, name: str, x: Tensor) -> Tensor:
        if self._config.grad_format is None:
            return x
        segment_of = partial(self._gradients.segment, self._keys[name], dtype=x.dtype)
        return _round_shards(self._modules[name], x.to_dense(), _RANKS, segment_of)


class Bf16Rounder:
    """Rounds every weight and gradient as mixed precision does."""

    def __init__(self, model: nn.Module) -> None:
        self.chosen = {name for name, p in model.named_parameters() if p.is_floating_point()}

    def weight(self, name: str, x: Tensor) -> Tensor:
        return x.detach().to_dense().bfloat16().to(x.dtype, copy=True)

    gradient = weight


def _round_shards(
    module: nn.Module, x: Tensor, ranks: int, segment_of: Callable[[tuple[int, ...]], Segment]
) -> Tensor:
    if not x.numel():
        return x.clone()
    whole = torch.atleast_1d(x.detach())
    if padding := -len(whole) % ranks:
        whole = F.pad(whole, [0, 0] * (whole.ndim - 1) + [0, padding])
    segment = segment_of(parameter_rows(module, (ceil_div(len(whole), ranks), *whole.shape[1:])))
    layout, parts = Layout.packed([segment]), whole.contiguous().view(-1, segment.numel)
    codec.decode(layout, codec.encode(layout, parts), out := torch.empty_like(parts))
    return out.view(-1)[: x.numel()].view(x.shape)


class RoundedWeights:
    """Stand-ins for the parameters. A rounded value exists only while an operator uses it."""

    def __init__(self, rounder: Rounder | Bf16Rounder, leaves: dict[str, Tensor]) -> None:
        self._rounder, self._leaves = rounder, leaves
        self._names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self.energies: dict[str, tuple[float, float]] = {}  # of each weight, and of its error

    @property
    def stand_ins(self) -> dict[str, Tensor]:
        found = dict(self._leaves)
        for name in self._rounder.chosen:
            with torch.enable_grad():
                found[name] = stand_in = self._leaves[name].as_subclass(_RoundedOnUse)
            vars(stand_in).update(leaf=self._leaves[name], round=partial(self._rounded, name))
        return found

    def _rounded(self, name: str) -> Tensor:
        leaf = self._leaves[name]
        with torch.no_grad():
            rounded = self._rounder.weight(name, leaf)
            if name not in self.energies:
                norms = (torch.linalg.vector_norm(x.float()).item() for x in (leaf, rounded - leaf))
                self.energies[name] = next(norms) ** 2, next(norms) ** 2
        if type(rounded) is Tensor:
            self._names[rounded.untyped_storage()] = name
        return rounded

    def not_kept_for_backward(self) -> AbstractContextManager[Any]:
        """Keeps rounded weights from being saved for backward.

        Backward rounds each weight again, as FSDP2 gathers it again.
        """

        def pack(x: Tensor) -> Callable[[], Tensor]:
            is_plain = type(x) is Tensor and x.layout == torch.strided
            if not is_plain or (name := self._names.get(x.untyped_storage())) is None:
                return x.detach().detach
            view = x.shape, x.stride(), x.storage_offset()
            return lambda: self._rounded(name).as_strided(*view)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, round: Callable[[], Tensor]) -> Tensor:
        return round().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _RoundedOnUse(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_attribute = (
            name == "__get__" and getattr(func.__self__, "__name__", "") not in _VALUE_ATTRIBUTES
        )

        def replace(x: Tensor) -> Tensor:
            if "leaf" not in (own := vars(x)):  # autograd's own alias of a stand-in
                return x.as_subclass(Tensor)
            if is_attribute or name in _METADATA:
                return own["leaf"]
            return _StraightThrough.apply(own["leaf"], own["round"])

        args, kwargs = _compat.tree_map_only(cls, replace, (args, kwargs or {}))
        return func(*args, **kwargs)
