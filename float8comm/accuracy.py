"""``check_accuracy``: what a config would cost a model, found in one process."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from float8comm import _compat, codec, selection
from float8comm.blocks import Blocks, block_of
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment, ceil_div
from float8comm.config import Float8CommConfig, checked_config, gradient_spec, weight_spec
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import fp8_weights
from float8comm.distributed.data_parallel.fsdp_comms import weight_segment
from float8comm.format import check_compressible, check_model
from float8comm.hardware import can_multiply, wire_dtype
from float8comm.scaling.state import CommSpec, CompressionState, ParamInfo
from float8comm.stored_weights import is_stored
from float8comm.tensor import Float8CommTensor, MatmulMode

_LAYERS_SHOWN = 10
_LOGITS_AT_ONCE = 1 << 22
_RANKS = 2
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"}
_VALUE_ATTRIBUTES = {"T", "mT", "data"}

_Run = Callable[[nn.Module], Any]


class LayerError(NamedTuple):
    name: str
    weight_snr: float  # in dB; infinite if it travels exact
    gradient_snr: float  # from all the rounding in the model, not only its own


@dataclass(repr=False)
class AccuracyReport:
    loss: float
    exact_loss: float
    kl: float | None  # of the compressed from the exact distribution, in nats a token
    top1_changed: float | None  # the share of tokens
    gradient_snr: float  # in dB
    layers: list[LayerError]  # worst first

    def __repr__(self) -> str:
        summary = [
            ("loss", f"{self.loss:.5g}"),
            ("exact loss", f"{self.exact_loss:.5g}"),
            ("KL, nats a token", None if self.kl is None else f"{self.kl:.3g}"),
            ("top token changed", None if self.kl is None else f"{self.top1_changed:.2%}"),
            ("gradient SNR, dB", f"{self.gradient_snr:.1f}"),
        ]
        headers = "worst parameters", "weight SNR, dB", "gradient SNR, dB"
        return "\n\n".join(
            [
                tabulate(summary, tablefmt="plain", missingval="-", disable_numparse=True),
                tabulate(self.layers[:_LAYERS_SHOWN], headers, "plain", floatfmt=".1f"),
            ]
        )


def check_accuracy(
    model: nn.Module, run: Callable[[nn.Module], Any], config: Float8CommConfig | str
) -> AccuracyReport:
    """Runs a forward and backward with the config's rounding and without, and compares them.

    Weights are rounded as FSDP2 on two ranks would gather them, each when it is used, and each
    gradient is rounded once. With ``weight_deltas`` the weights are exact. The
    model, its gradients and the random streams are left as they were.

    Args:
        model: not sharded.
        run: given the model, returns a loss, or an object with ``loss`` and ``logits``. It is
            called twice, and must use the same batch.
        config: a ``Float8CommConfig``, or a recipe's name.

    Raises:
        TypeError: an argument has the wrong type, or ``run`` returns no loss.
        ValueError: the recipe is unknown, or the model is sharded or on the meta device.
    """
    _check_arguments(model, run)
    return _compare(model, run, Rounder(model, checked_config(config)))


def check_bf16(model: nn.Module, run: _Run) -> AccuracyReport:
    """Runs ``check_accuracy`` for the bf16 weights and gradients that a stock run sends."""
    return _compare(model, run, Bf16Rounder(model))


def _compare(model: nn.Module, run: _Run, rounder: "Rounder | Bf16Rounder") -> AccuracyReport:
    leaves = {
        name: parameter.detach().requires_grad_(parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    signals = dict.fromkeys(trained, 0.0)
    with tqdm(desc="check_accuracy", total=2 * len(trained) + 2, delay=3, leave=False) as progress:
        for leaf in trained.values():
            leaf.register_post_accumulate_grad_hook(lambda _: progress.update() and None)
        weights = RoundedWeights(rounder, leaves)
        with weights.not_kept_for_backward():
            loss, logits = _step(model, run, weights.proxies, progress.update)
        # The exact gradients are added to these, which leaves the error and needs no second set.
        for name, leaf in trained.items():
            if leaf.grad is not None:
                leaf.grad = rounder.gradient(name, leaf.grad).neg_()
            leaf.register_hook(partial(_add_energy, signals, name))
        exact_loss, exact_logits = _step(model, run, leaves, progress.update)

    noises = {name: _energy(leaf.grad) for name, leaf in trained.items()}
    layers = [
        LayerError(
            name,
            _decibels(*weights.energies.get(name, (0, 0))),
            _decibels(signals.get(name, 0), noises.get(name, 0)),
        )
        for name in leaves
    ]
    kl, changed = (None, None) if logits is None else compare_logits(exact_logits, logits)
    gradient_snr = _decibels(sum(signals.values()), sum(noises.values()))
    layers.sort(key=lambda layer: min(layer[1:]))
    return AccuracyReport(loss, exact_loss, kl, changed, gradient_snr, layers)


def _check_arguments(model: nn.Module, run: object) -> None:
    check_model(model)
    if not callable(run):
        raise TypeError(f"run must be a function of the model, got {type(run).__name__}")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is sharded; pass check_accuracy the model before sharding")
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to round")


class _Step(nn.Module):
    """Backward is inside, since recomputation must see the same proxies."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: _Run, tick: Callable[[], Any]) -> tuple[float, Any]:
        result = run(self.model)
        loss, logits = getattr(result, "loss", result), getattr(result, "logits", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(
                "run must return a loss with one element, or an object with one as its loss; "
                "for a Hugging Face model, pass labels"
            )
        tick()
        if loss.requires_grad:
            loss.backward()
        return loss.item(), None if logits is None else logits.detach()


def _step(
    model: nn.Module, run: _Run, parameters: dict[str, Tensor], tick: Callable[[], Any]
) -> tuple[float, Any]:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    tensors = {f"model.{name}": tensor for name, tensor in (parameters | buffers).items()}
    devices = {tensor.device for tensor in tensors.values() if tensor.device.type == "cuda"}
    with torch.random.fork_rng(devices), _fork_python_rng(), torch.enable_grad():
        return torch.func.functional_call(_Step(model), tensors, (run, tick))


@contextmanager
def _fork_python_rng() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def compare_logits(exact: Tensor, found: Tensor) -> tuple[float, float]:
    """Returns the mean KL over tokens, and the share whose likeliest next token differs."""
    exact, found = (x.reshape(-1, x.size(-1)) for x in (exact, found))
    rows, kl = max(_LOGITS_AT_ONCE // exact.size(1), 1), 0.0
    for pair in zip(exact.split(rows), found.split(rows), strict=True):
        p, q = (x.double().log_softmax(-1) for x in pair)
        kl += torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum().item()
    return kl / len(exact), (exact.argmax(-1) != found.argmax(-1)).sum().item() / len(exact)


def _add_energy(totals: dict[str, float], name: str, gradient: Tensor) -> None:
    totals[name] += _energy(gradient)


def _energy(x: Tensor | None) -> float:
    if x is None:
        return 0.0
    return torch.linalg.vector_norm(x.to_dense().float()).item() ** 2


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


class Rounder:
    """Rounds a weight or a gradient, given its parameter's name, as the config would send it."""

    def __init__(self, model: nn.Module, config: Float8CommConfig) -> None:
        self._config, self._keys, self._modules = config, {}, {}
        weights = () if config.weight_deltas else selection.default_weights(model)
        chosen = {
            id(weight)
            for module, name in weights
            if selection.can_round(module, weight := module.get_parameter(name))
            and config.weight_format
            and not selection.is_fake_quantized(module)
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
    """Proxies for the parameters. A rounded value exists only while an operator uses it."""

    def __init__(self, rounder: Rounder | Bf16Rounder, leaves: dict[str, Tensor]) -> None:
        self._rounder, self._leaves = rounder, leaves
        self._names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self.energies: dict[str, tuple[float, float]] = {}  # of each weight, and of its error

    @property
    def proxies(self) -> dict[str, Tensor]:
        found = dict(self._leaves)
        for name in self._rounder.chosen:
            with torch.enable_grad():
                found[name] = proxy = self._leaves[name].as_subclass(_RoundedOnUse)
            vars(proxy).update(leaf=self._leaves[name], round=partial(self._rounded, name))
        return found

    def _rounded(self, name: str) -> Tensor:
        leaf = self._leaves[name]
        with torch.no_grad():
            rounded = self._rounder.weight(name, leaf)
            if name not in self.energies:
                self.energies[name] = _energy(leaf), _energy(rounded - leaf)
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
            if "leaf" not in (own := vars(x)):  # autograd's own alias of a proxy
                return x.as_subclass(Tensor)
            if is_attribute or name in _METADATA:
                return own["leaf"]
            return _StraightThrough.apply(own["leaf"], own["round"])

        args, kwargs = _compat.tree_map_only(cls, replace, (args, kwargs or {}))
        return func(*args, **kwargs)
