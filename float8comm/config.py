"""The options of ``quantize_``."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchao.core.config import ALLOWED_AO_MODULES, AOBaseConfig
from torchao.quantization import PerBlock, PerGroup, PerRow, PerTensor

from float8comm.format import (
    NVFP4,
    Granularity,
    WireFormat,
    check_flags,
    check_format,
    is_storable,
    largest_code,
    narrows,
)
from float8comm.scaling.policies import AutoScaling, DelayedScaling
from float8comm.scaling.state import CommSpec

MIN_BYTES = 1 << 20

_DEFAULT_WEIGHT_FORMAT = WireFormat(granularity=PerRow())
_DEFAULT_GRAD_FORMAT = WireFormat()
_ROTATED_INT8 = WireFormat(torch.int8, rotate=True)
_BF16 = WireFormat(torch.bfloat16)
RECIPES: dict[str, dict[str, Any]] = {
    "fp8": {},
    "accurate": {"weight_format": _ROTATED_INT8},
    "4bit": {"weight_deltas": True, "weight_format": None, "grad_format": NVFP4},
    "16bit": {"weight_deltas": True, "weight_format": None, "grad_format": _BF16},
    "lossless": {"weight_deltas": True, "weight_format": None, "grad_format": None},
}
_FLAGS = "emulate", "store_frozen", "fp8_matmul", "weight_deltas"
_NEEDED_BY = {
    "weight_format": ("granularity", "store_frozen", "fp8_matmul", "weight_scaling"),
    "grad_format": ("grad_scaling", "error_feedback"),
}


@dataclass(kw_only=True)
class Float8CommConfig(AOBaseConfig):
    """How a model's weights, gradients and activations travel between ranks.

    Args:
        weight_format: for FSDP2's all-gather of the chosen weights. ``None`` leaves them
            uncompressed. The default, e4m3 with a scale for each row, costs about one byte an
            element.
        grad_format: for the reduction of every parameter's gradient. ``None`` leaves them
            uncompressed. The default, e4m3 with a scale for each 128, costs 1.03 bytes an element.
        granularity: shorthand that replaces the granularity of ``weight_format``.
        emulate: allow FP8 weights on a GPU without FP8 hardware. The bytes are the same.
        store_frozen: replace each chosen weight that does not require a gradient by a
            ``Float8CommTensor``. It takes half the memory of bf16, and its exact value is lost.
        fp8_matmul: under FSDP2, keep gathered linear weights in FP8 and multiply by them in FP8.
            That also rounds each layer's input and output gradient.
        weight_scaling: a ``DelayedScaling``, which makes the weights' format per tensor.
        grad_scaling: a ``DelayedScaling`` or ``AutoScaling``, likewise for the gradients.
        error_feedback: add what rounding dropped from a gradient to the next one. Each rank keeps
            a residual as large as its unsharded gradients, divided by the ranks in a node if the
            group spans several; ``torch.int8`` keeps it in 8 bits.
        weight_deltas: under FSDP2, send only each weight's exact change since it was last
            gathered, and no weights between nodes in backward. Nothing is rounded, so
            ``weight_format`` is not used. Each node keeps a copy of the weights, shared out among
            its ranks. GPUs keep none for a group inside one node, or beyond a quarter of their
            memory, and gather those weights whole. By default this takes every parameter.
        activation_format: for the collectives that the model's blocks issue in forward and
            backward, as under tensor, sequence, context or expert parallelism. Parameters, inputs,
            masks and logits stay exact. ``None`` leaves activations uncompressed.
        activation_min_bytes: smaller collectives of activations stay exact.
        seed: for stochastic rounding, which leaves PyTorch's random streams alone.

    Raises:
        TypeError: an option has the wrong type.
        ValueError: options cannot work together.
    """

    weight_format: WireFormat | None = _DEFAULT_WEIGHT_FORMAT
    grad_format: WireFormat | None = _DEFAULT_GRAD_FORMAT
    granularity: Granularity | None = None
    emulate: bool = False
    store_frozen: bool = False
    fp8_matmul: bool = False
    weight_scaling: DelayedScaling | None = None
    grad_scaling: DelayedScaling | AutoScaling | None = None
    error_feedback: bool | torch.dtype = False
    weight_deltas: bool = False
    activation_format: WireFormat | None = None
    activation_min_bytes: int = MIN_BYTES
    seed: int = 0

    @staticmethod
    def from_recipe_name(name: str) -> "Float8CommConfig":
        """Returns a config by name, for a YAML file or a flag.

        Args:
            name: ``"fp8"`` for the defaults, ``"accurate"`` for weights in rotated INT8,
                ``"lossless"`` for weight deltas alone, ``"16bit"`` for weight deltas and fp32
                gradients in bf16, or ``"4bit"`` for weight deltas and gradients in NVFP4.

        Raises:
            ValueError: the name is unknown.
        """
        if not isinstance(name, str) or name not in RECIPES:
            raise ValueError(f"unknown recipe {name!r}; use one of {', '.join(map(repr, RECIPES))}")
        return Float8CommConfig(**RECIPES[name])

    def __post_init__(self) -> None:
        check_format("weight_format", self.weight_format, is_for_weights=True)
        check_format("grad_format", self.grad_format)
        check_format("activation_format", self.activation_format)
        check_min_bytes("activation_min_bytes", self.activation_min_bytes)
        check_flags(**{name: getattr(self, name) for name in _FLAGS})
        for option in "store_frozen", "fp8_matmul", "weight_scaling":
            if self.weight_deltas and getattr(self, option):
                raise ValueError(
                    f"{option} cannot work with weight_deltas, under which weights are neither "
                    "rounded nor scaled; drop one of the two"
                )
        for format, options in _NEEDED_BY.items():
            for option in options:
                if getattr(self, option) not in (None, False) and getattr(self, format) is None:
                    raise ValueError(
                        f"{option}={getattr(self, option)!r} applies to {format}, which is None; "
                        "give that a WireFormat, or drop the option"
                    )
        if self.weight_format and self.granularity is not None:
            self.weight_format = replace(self.weight_format, granularity=self.granularity)
            self.granularity = self.weight_format.granularity
        if self.weight_format and self.weight_scaling is not None:
            _check_type("weight_scaling", self.weight_scaling, DelayedScaling)
            default = None if self.granularity else PerRow()
            self.weight_format = _per_tensor("weight", self.weight_format, default)
            _check_margin(self.weight_scaling, self.weight_format)
        if self.grad_format and self.grad_scaling is not None:
            _check_type("grad_scaling", self.grad_scaling, DelayedScaling, AutoScaling)
            self.grad_format = _per_tensor("grad", self.grad_format, None)
            _check_margin(self.grad_scaling, self.grad_format)
        if self.error_feedback not in (False, True, torch.int8):
            raise ValueError(
                f"error_feedback={self.error_feedback!r} must be True, False, or torch.int8 for an "
                "8-bit residual"
            )
        _check_type("seed", self.seed, int)
        self._check_weights_that_stay_in_fp8()

    def _check_weights_that_stay_in_fp8(self) -> None:
        format = self.weight_format
        if format is None or not (self.store_frozen or self.fp8_matmul):
            return
        if not is_storable(format) or self.weight_scaling:
            raise ValueError(
                f"store_frozen and fp8_matmul cannot work with {self.weight_scaling or format}; "
                "use unrotated FP8 with nearest rounding, and no weight_scaling"
            )
        if self.fp8_matmul and (
            isinstance(format.granularity, PerGroup | PerBlock) or "e5" in str(format.dtype)
        ):
            raise ValueError(
                f"fp8_matmul cannot multiply by {format}; use e4m3, PerRow or PerTensor"
            )


def check_min_bytes(name: str, min_bytes: object) -> None:
    if type(min_bytes) is not int:
        raise TypeError(f"{name}={min_bytes!r} must be an integer")
    if min_bytes < 0:
        raise ValueError(f"{name}={min_bytes} must not be negative")


def _check_type(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name}={value!r} must be an instance of {wanted}")


def _per_tensor(what: str, format: WireFormat, default: Granularity | None) -> WireFormat:
    """Returns the format with one scale for each tensor.

    A granularity that was left at its default gives way to a scaling policy.
    """
    if format.rotate or format.granularity not in (PerTensor(), WireFormat().granularity, default):
        raise ValueError(
            f"{what}_scaling gives each tensor one scale, which cannot work with {format}; "
            "use PerTensor() and no rotation"
        )
    return replace(format, granularity=PerTensor())


def _check_margin(policy: DelayedScaling | AutoScaling, format: WireFormat) -> None:
    dtype, margin = format.dtype or torch.float8_e4m3fn, getattr(policy, "margin", 0)
    smallest = torch.finfo(dtype).tiny if dtype.is_floating_point else 1
    if margin > (most := int(math.log2(largest_code(dtype) / smallest))):
        raise ValueError(
            f"margin={margin} would round most values to zero in {dtype}; use at most {most}"
        )


def weight_spec(config: Float8CommConfig) -> CommSpec:
    if config.weight_deltas:
        return CommSpec(weight_deltas=True)
    return CommSpec(config.weight_format, config.weight_scaling, False, config.seed)


def rounds_parameters(config: Float8CommConfig, dtype: torch.dtype) -> bool:
    """Returns whether the config rounds weights or gradients of this dtype."""
    return narrows(weight_spec(config).format, dtype) or narrows(config.grad_format, dtype)


def is_cautious(config: Float8CommConfig) -> bool:
    """Returns whether it is like "lossless" or "16bit", whose activations are meant to be exact."""
    is_coarse = config.activation_format or rounds_parameters(config, torch.bfloat16)
    return config.weight_deltas and not is_coarse


def sends_weights_compressed(config: Float8CommConfig) -> bool:
    return bool(config.weight_format or config.weight_deltas)


def gradient_spec(config: Float8CommConfig) -> CommSpec:
    return CommSpec(config.grad_format, config.grad_scaling, config.error_feedback, config.seed)


def checked_config(config: object) -> Float8CommConfig:
    """Returns a named recipe's config, or a copy that later edits of the caller's do not reach."""
    if isinstance(config, str):
        return Float8CommConfig.from_recipe_name(config)
    if not isinstance(config, Float8CommConfig):
        raise TypeError(
            f"config={config!r} is not a config; pass Float8CommConfig(...), or a recipe's name "
            'such as "fp8"'
        )
    return replace(config)


def config_or_default(config: object) -> Float8CommConfig:
    return Float8CommConfig() if config is None else checked_config(config)


ALLOWED_AO_MODULES.add("float8comm")  # where torchao's config_from_dict looks for classes
