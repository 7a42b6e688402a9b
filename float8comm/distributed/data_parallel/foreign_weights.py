"""Weights that are not ours to round, since another library quantizes them or no format fits."""

from dataclasses import replace

from torch import Tensor, nn

from float8comm import _compat
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.tensor import Float8CommTensor

# Classes are told by their package, which spares importing each.
_QAT_PACKAGES = (
    "torchao.quantization.qat.",
    "torchao.prototype.qat.",
    "torch.ao.nn.qat.",
    "torch.ao.nn.intrinsic.qat.",
)
_PACKING_PACKAGES = ("bitsandbytes.",)  # whose packed codes FSDP2 holds as a plain bf16 tensor


def is_fake_quantized(module: nn.Module) -> bool:
    """Returns whether a layer is prepared for quantization-aware training.

    Rounding its weight before the fake quantizer does would train another model than is converted.
    """
    return any(_comes_from(_QAT_PACKAGES, part) for part in (module, *module.children()))


def can_round(module: nn.Module, weight: Tensor) -> bool:
    """Returns whether a weight holds fp32, bf16 or fp16 values, in a plain tensor or in ours."""
    local = _compat.local_tensor(weight)
    is_plain = not (_compat.is_wrapper_subclass(local) or hasattr(local, "fsdp_pre_all_gather"))
    return (
        (is_plain or isinstance(local, Float8CommTensor))
        and weight.dtype in HIGH_PRECISION_DTYPES
        and not _comes_from(_PACKING_PACKAGES, module)
    )


def without_rounding(config: Float8CommConfig) -> Float8CommConfig:
    """Returns the config for a weight that is left alone. Its gradient is still compressed."""
    if weight_spec(config).format is None:
        return config
    return replace(
        config,
        weight_format=None,
        granularity=None,
        store_frozen=False,
        fp8_matmul=False,
        weight_scaling=None,
    )


def _comes_from(packages: tuple[str, ...], module: nn.Module) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(module).__mro__)
