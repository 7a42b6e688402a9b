"""Warns of an unsharded model whose weights equal those that FSDP2 rounds in another.

Only a gather rounds weights, so the two give different results. DPO and GRPO would count that as
the policy having moved from its reference. The values tell such a pair from a moving average.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from float8comm import _compat, hardware, module_formats, switch
from float8comm.config import weight_spec


def runs_unsharded(module: nn.Module) -> bool:
    """Returns whether compression is on, and FSDP2 holds no part of the module."""
    if switch.state.is_off or _compat.is_managed_by_fsdp(module):
        return False
    return not any(map(_compat.is_managed_by_fsdp, module.modules()))


@_compat.outside_modes()
def warn_if_policy_is_rounded(model: nn.Module) -> None:
    """Compares one of the model's weights with this rank's shards, and sends nothing."""
    weight = next(_rounded_weights(model), None)
    if weight is None or hardware.is_capturing(weight.device):
        return
    if any(_are_equal(*pair) for pair in _shards_beside_parts_of(weight)):
        warnings.warn(
            f"this {type(model).__name__} has the weights of a model under fully_shard, but is not "
            "sharded itself, so only that model's weights are rounded and their outputs differ; if "
            "it is a reference model, as in DPO or GRPO, shard both alike, or give both the "
            '"lossless" recipe',
            stacklevel=2,
        )


def _is_rounded(owners: module_formats.Owners) -> bool:
    config = module_formats.weight_config(owners)
    return config is not None and weight_spec(config).format is not None


def _has_values(tensor: Tensor) -> bool:
    return not (_compat.has_own_dispatch(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor))


def _rounded_weights(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if _is_rounded([(module, name)]) and _has_values(local := _compat.local_tensor(weight)):
                yield local


def _shards_beside_parts_of(weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each rounded shard of a weight of this shape, and the part that it would hold."""
    for module in _compat.sharded_modules():
        for group in _compat.parameter_groups(module):
            if group.shard_process_group is None or group.shard_ranks == 1:
                continue
            for described, parameter in zip(
                group.parameters, group.sharded_parameters, strict=True
            ):
                shard, dim = _compat.local_tensor(parameter), described.shard_dim
                is_alike = described.shape == weight.shape and _is_rounded(described.owners)
                if is_alike and _has_values(shard) and shard.numel():
                    start = group.shard_process_group.rank() * described.padded_shard_shape[dim]
                    yield shard, weight.narrow(dim, start, shard.size(dim))


def _are_equal(shard: Tensor, part: Tensor) -> bool:
    """A reference is often a 16-bit copy of fp32 masters. Zeros are the same however they round."""
    return torch.equal(shard.to(part), part) and bool(part.any())
