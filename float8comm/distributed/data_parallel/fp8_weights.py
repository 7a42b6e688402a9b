"""``fp8_matmul``: a gathered weight stays in FP8 and feeds ``torch._scaled_mm``."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from float8comm import _compat, hardware
from float8comm.codec import gathered
from float8comm.codec.blocks import EVEN, Blocks, block_of
from float8comm.config import Float8CommConfig
from float8comm.format import WireFormat
from float8comm.tensor import Float8CommTensor, Product

_MULTIPLE = 16  # of both of a weight's dimensions, for cuBLAS and hipBLASLt


def keep_in_fp8(
    group: _compat.ParameterGroup, parameter: _compat.ShardedParameter, config: Float8CommConfig
) -> None:
    """Other weights are decoded as usual: the hardware could not multiply by them."""
    is_linear = all(
        name == "weight" and (type(module).forward is nn.Linear.forward or _is_conv1d(module))
        for module, name in parameter.owners
    )
    if not is_linear or parameter.shard_dim or any(n % _MULTIPLE for n in parameter.shape):
        return
    assert config.weight_format is not None
    product = Product.EMULATED if config.emulate or group.device.type == "cpu" else Product.SCALED
    before = partial(_before_all_gather, format=config.weight_format)
    group.set_all_gather_hooks(parameter, before, partial(_after_all_gather, product=product))


def check_device(config: Float8CommConfig, device: torch.device) -> None:
    assert config.weight_format is not None
    dtype, native = (
        hardware.wire_dtype(config.weight_format, device),
        hardware.native_dtypes(device),
    )
    if device.type != "cpu" and not config.emulate and dtype not in native:
        raise hardware.UnsupportedHardwareError(
            f"{device} cannot multiply {dtype}; for fp8_matmul, leave the format's dtype as None"
        )


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def _before_all_gather(shard: Tensor, mesh: Any, *, format: WireFormat) -> Any:
    if isinstance(shard, Float8CommTensor):
        return shard.fsdp_pre_all_gather(mesh)
    block, dtype = block_of(format.granularity, 2), hardware.wire_dtype(format, shard.device)
    blocks = Blocks.quantize(shard, block, dtype)
    return gathered.inputs(blocks, _compat.parameter_being_prepared(), mesh.size())


def _after_all_gather(
    outputs: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, product: int, out: Any = None
) -> Any:
    blocks = gathered.assemble(outputs, metadata, out)
    return None if blocks is None else (Float8CommTensor(blocks, dtype, _product=product), ())


def multiply(x: Tensor, weight: Float8CommTensor) -> Tensor:
    """``x @ weight``, with ``x`` rounded by rows and the weight's codes as they are."""
    codes, scale = weight.qdata, weight.scale
    dtype = x.dtype
    if scale.size(0) > 1:
        # These scales run along the sum, as in backward, so they go into the other operand.
        x, scale = x * scale.t(), scale.new_ones((1, 1))
    left = Blocks.quantize(x, (1, EVEN), codes.dtype)
    scale = scale.expand(1, codes.size(1)).contiguous()
    if weight._product == Product.EMULATED:
        return ((left.qdata.float() @ codes.float()) * left.scale * scale).to(dtype)
    by_columns = codes.view(torch.uint8).t().contiguous().t().view(codes.dtype)
    return _compat.scaled_mm(left.qdata, by_columns, left.scale, scale).to(dtype)


def can_multiply(x: Tensor, weight: Tensor) -> bool:
    return (
        isinstance(weight, Float8CommTensor)
        and weight._product != Product.DEQUANTIZED
        and not isinstance(x, Float8CommTensor)
        and x.dtype == weight.dtype
        and x.size(0) > 0
        and all(size % _MULTIPLE == 0 for size in weight.shape)
        and weight.scale.shape in ((1, 1), (1, weight.size(1)), (weight.size(0), 1))
    )
