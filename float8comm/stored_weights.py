"""Frozen weights that ``store_frozen`` keeps in FP8, and the way back to plain ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from float8comm import _compat, hardware
from float8comm.blocks import INFER_BLOCK_SIZE, Blocks, block_of
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.format import WireFormat
from float8comm.tensor import Float8CommTensor

_OWN_ATTRIBUTES = {*Float8CommTensor.__annotations__, "_sharded_as", _compat.PARAMETER_FLAG}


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
        # A scale for each filter, not for each few taps.
        block = (1, *[INFER_BLOCK_SIZE] * (local.ndim - 1))
    # A model that is built on the CPU or on meta has yet to move.
    device = local.device if local.is_cuda else hardware.likely_device()
    blocks = Blocks.quantize(local, block, hardware.wire_dtype(format, device))
    _replace_local(weight, Float8CommTensor(blocks, local.dtype))
    add_load_hook(module)


def add_load_hook(module: nn.Module) -> None:
    if any(map(is_stored, module.parameters(recurse=False))):
        _compat.add_load_hook(module, _round_assigned_weights)


def remove_load_hook(module: nn.Module) -> None:
    _compat.remove_pre_hook(module, _round_assigned_weights)


def restore(root: nn.Module) -> None:
    """Makes each stored weight under ``root`` a plain parameter, or none if any cannot be.

    The modules must hold FSDP2's shards, and no gathered weights.
    """
    weights = {name: weight for name, weight in root.named_parameters() if is_stored(weight)}
    droppers = _compat.buffer_droppers()
    for name, weight in weights.items():
        check_replaceable(name, weight)
    for weight in weights.values():
        with torch.no_grad():
            values = _compat.local_tensor(weight).dequantize()
        _replace_local(weight, values)
        if drop := droppers.get(id(weight)):
            drop()  # which frees its codes before the next weight grows


def _round_assigned_weights(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Keeps weights stored through ``load_state_dict(assign=True)``. Released pickles name it."""
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        new = state_dict.get(prefix + name)
        if not isinstance(new, Tensor) or new.shape != weight.shape:
            continue  # for load_state_dict to report
        if not is_stored(weight):
            continue
        old, local = _compat.local_tensor(weight), _compat.local_tensor(new)
        if not is_stored(new):
            state_dict[prefix + name] = _laid_out_like(new, old._rounded_alike(local))
        elif local._blocks.wire_dtype != (dtype := old._blocks.wire_dtype):
            blocks = local._blocks.as_variant(dtype)
            state_dict[prefix + name] = _laid_out_like(new, Float8CommTensor(blocks, local.dtype))


def _laid_out_like(like: Tensor, local: Tensor) -> Tensor:
    return _compat.dtensor_holding(local, like) if isinstance(like, DTensor) else local


def _replace_local(weight: nn.Parameter, local: Tensor) -> None:
    new = nn.Parameter(_laid_out_like(weight, local), weight.requires_grad)
    new.grad, weight.grad = weight.grad, None
    # Swapping keeps the object, and so any tie. It also swaps what others have noted on it.
    notes = {key: value for key, value in vars(weight).items() if key not in _OWN_ATTRIBUTES}
    torch.utils.swap_tensors(weight, new)
    vars(weight).update(notes | vars(weight))
