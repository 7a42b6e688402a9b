"""Frozen weights that ``store_frozen`` keeps in FP8, and the way back to plain ones."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from float8comm import _compat, hardware
from float8comm.codec.blocks import EVEN, Blocks, block_of
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.format import WireFormat
from float8comm.tensor import Float8CommTensor


def is_stored(weight: Tensor) -> bool:
    return isinstance(_compat.local_tensor(weight), Float8CommTensor)


def check_replaceable(name: str, weight: nn.Parameter) -> None:
    if _compat.is_in_use(weight):
        raise ValueError(
            f"{name} cannot be replaced, because an autograd graph or a view still holds it; "
            "make this call before the first forward, or let go of them"
        )


def store(module: nn.Module, name: str, format: WireFormat) -> None:
    weight = module.get_parameter(name)
    local = _compat.local_tensor(weight)
    block = block_of(format.granularity, local.ndim)
    if any(block) and len(parameter_rows(module, local.shape)) < local.ndim:
        block = (1, *[EVEN] * (local.ndim - 1))  # a scale for each filter, not for each few taps
    blocks = Blocks.quantize(local, block, hardware.wire_dtype(format, local.device))
    _replace_local(weight, Float8CommTensor(blocks, local.dtype))


def restore(root: nn.Module) -> None:
    """Makes each stored weight under ``root`` a plain parameter, or none if any cannot be."""
    weights = {name: weight for name, weight in root.named_parameters() if is_stored(weight)}
    for name, weight in weights.items():
        check_replaceable(name, weight)
    for weight in weights.values():
        _replace_local(weight, _compat.local_tensor(weight).dequantize())


def _replace_local(weight: nn.Parameter, local: Tensor) -> None:
    if isinstance(weight, DTensor):
        local = DTensor.from_local(
            local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
    # Swapping keeps the object, and so any tie.
    torch.utils.swap_tensors(weight, nn.Parameter(local, requires_grad=False))
