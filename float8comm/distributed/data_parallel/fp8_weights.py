"""Weights that stay in FP8 once FSDP2 has gathered them: stored ones, and ``fp8_matmul``'s."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8.float8_linear import Float8Linear

from float8comm import _compat, hardware
from float8comm.blocks import Blocks, block_of, gathered
from float8comm.config import Float8CommConfig
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat
from float8comm.structure import is_conv1d
from float8comm.tensor import Float8CommTensor, MatmulMode


def hooks_for(
    parameter: _compat.ShardedParameter, config: Float8CommConfig | None, device: torch.device
) -> _compat.Hooks | None:
    """Returns hooks for a weight that is stored or multiplied in FP8, and none for others."""
    if config is None or config.weight_format is None:
        return None
    if config.fp8_matmul and _can_multiply(parameter):
        is_emulated = config.emulate or device.type == "cpu"
        mode = MatmulMode.EMULATED if is_emulated else MatmulMode.SCALED
    elif is_stored(parameter):
        mode = MatmulMode.DEQUANTIZED
    else:
        return None
    before = partial(_before_all_gather, parameter=parameter, format=config.weight_format)
    return before, partial(Float8CommTensor.fsdp_post_all_gather, mode=mode)


def is_stored(parameter: _compat.ShardedParameter) -> bool:
    return issubclass(parameter.local_type, Float8CommTensor)


def _can_multiply(parameter: _compat.ShardedParameter) -> bool:
    is_ours = is_stored(parameter) or parameter.has_our_hooks or not parameter.has_own_all_gather
    if not is_ours or parameter.dtype not in HIGH_PRECISION_DTYPES:
        return False
    is_matrix = all(name == "weight" and is_linear(module) for module, name in parameter.owners)
    return is_matrix and not parameter.shard_dim and hardware.can_multiply(parameter.shape)


def is_linear(module: nn.Module) -> bool:
    # torchao's layer multiplies in FP8 by itself, from a plain weight.
    is_linear = isinstance(module, nn.Linear) and not isinstance(module, Float8Linear)
    return is_linear or is_conv1d(module)


def check_device(config: Float8CommConfig, device: torch.device) -> None:
    assert config.weight_format is not None
    dtype = hardware.wire_dtype(config.weight_format, device)
    native = hardware.native_dtypes(device)
    if device.type != "cpu" and not config.emulate and dtype not in native:
        raise hardware.UnsupportedHardwareError(
            f"{device} cannot multiply {dtype}; for fp8_matmul, leave the format's dtype as None"
        )


def _before_all_gather(
    shard: Tensor, mesh: Any, *, parameter: _compat.ShardedParameter, format: WireFormat
) -> Any:
    dtype = hardware.wire_dtype(format, shard.device)
    if isinstance(shard, Float8CommTensor):
        blocks = shard._blocks.as_variant(dtype)  # a pickle may come from another kind of GPU
    else:
        blocks = Blocks.quantize(shard, block_of(format.granularity, shard.ndim), dtype)
    return gathered.inputs(blocks, parameter, mesh.size())
