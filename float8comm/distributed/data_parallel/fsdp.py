"""Gives a sharded model the comms of ``fsdp_comms.py``, or says why it cannot have them."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import nn

from float8comm import _compat, hardware
from float8comm._compat import ParameterGroup, ShardedParameter
from float8comm.config import gradient_spec, weight_spec
from float8comm.distributed.data_parallel import fp8_weights, module_config
from float8comm.distributed.data_parallel.fsdp_comms import (
    AllGather,
    AllReduce,
    Comm,
    ReduceScatter,
)
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.format import refuse_wide
from float8comm.scaling.state import CommSpec, CompressionState, ParamInfo

Names = dict[nn.Module, str]
SpecOf = Callable[[ShardedParameter], CommSpec]


def groups_under(root: nn.Module) -> list[ParameterGroup]:
    found = (group for module in root.modules() for group in _compat.parameter_groups(module))
    return list(dict.fromkeys(found))  # modules that were sharded as a list share theirs


def compression_states(root: nn.Module) -> list[CompressionState]:
    comms = (comm for group in groups_under(root) for comm in group.comms)
    return list(dict.fromkeys(comm.compression for comm in comms if isinstance(comm, Comm)))


def install_comms(comm_config: module_config.ModuleCommConfig) -> None:
    """Gives comms to the whole of the sharded model that holds this module's config."""
    if comm_config.sharded:
        return
    trees = [(root, module_config.comm_configs_under(root)) for root in _compat.sharded_modules()]
    trees = [(root, found) for root, found in trees if comm_config in found]
    if not trees:
        return
    root, found = max(trees, key=lambda tree: len(list(tree[0].modules())))
    default, groups = module_config.commonest_config(found), groups_under(root)

    def of_gradient(parameter: ShardedParameter) -> CommSpec:
        return gradient_spec(module_config.gradient_config(parameter.owners, default))

    for group in groups:
        _check_weights(group)
    # A group that compress_gradients has set up keeps that setting.
    fresh = [group for group in groups if not isinstance(group.reduce_scatter, Comm)]
    names = module_config.names_under(root)
    compressions = _install_gradient_comms(fresh, names, of_gradient, of_gradient)
    for group in groups:
        for parameter in group.parameters:
            fp8_weights.keep_in_fp8(group, parameter, module_config.weight_config(parameter.owners))
    weights = _compression("weights", groups, names, _of_weight, lambda group: group.shard_ranks)
    for group in groups:
        if not _is_custom(group.all_gather):
            group.all_gather = AllGather(weights, group)
    follow_optimizer([weights, *compressions], _process_groups(groups))
    for other in found:
        other.sharded = True


def compress_gradients(root: nn.Module, shard: CommSpec, replicate: CommSpec) -> None:
    groups, names = groups_under(root), module_config.names_under(root)
    compressions = _install_gradient_comms(groups, names, lambda _: shard, lambda _: replicate)
    follow_optimizer(compressions, _process_groups(groups))


def _of_weight(parameter: ShardedParameter) -> CommSpec:
    config = None if parameter.has_own_all_gather else module_config.weight_config(parameter.owners)
    return weight_spec(config) if config else CommSpec()


def _check_weights(group: ParameterGroup) -> None:
    for parameter in group.parameters:
        config = module_config.weight_config(parameter.owners)
        if config is None or config.weight_format is None:
            continue
        if not config.emulate:
            hardware.check_weight_format(config.weight_format, group.device)
        _refuse_custom(group.all_gather, "all-gather", "weight_format=None")
        if config.fp8_matmul:
            fp8_weights.check_device(config, group.device)
        if parameter.has_own_all_gather or config.fp8_matmul:
            _check_can_stay_in_fp8(group, parameter)
        if parameter.has_own_all_gather and not (config.store_frozen or config.fp8_matmul):
            raise ValueError(
                f"{parameter.owners[0][1]!r} has an all-gather of its own; turn that off (in "
                "torchao, enable_fsdp_float8_all_gather=False), or pass weight_format=None"
            )


def _check_can_stay_in_fp8(group: ParameterGroup, parameter: ShardedParameter) -> None:
    if group.reshards_to_fewer_ranks:
        raise ValueError(
            "PyTorch cannot reshard a weight that stays in FP8 to fewer ranks; pass "
            "reshard_after_forward=True or False, or turn off store_frozen and fp8_matmul"
        )


def _install_gradient_comms(
    groups: Sequence[ParameterGroup], names: Names, shard: SpecOf, replicate: SpecOf
) -> list[CompressionState]:
    if not groups:
        return []
    replicated = [group for group in groups if group.replicates]
    for group in groups:
        for parameter in group.parameters:
            if shard(parameter).format or (group.replicates and replicate(parameter).format):
                refuse_wide(_name(parameter, names), parameter.dtype)
        if any(shard(parameter).format for parameter in group.parameters):
            _refuse_custom(group.reduce_scatter, "reduce-scatter", "grad_format=None")
        if group.replicates and any(replicate(parameter).format for parameter in group.parameters):
            _refuse_custom(group.all_reduce, "all-reduce", "grad_format=None")
    compressions = [_compression("shard", groups, names, shard, lambda group: group.shard_ranks)]
    if replicated:
        compressions.append(
            _compression("replicate", replicated, names, replicate, lambda g: g.replica_ranks)
        )
    for group in groups:
        if not _is_custom(group.reduce_scatter):
            group.reduce_scatter = ReduceScatter(compressions[0])
        if group.replicates and not _is_custom(group.all_reduce):
            group.all_reduce = AllReduce(compressions[1])
    return compressions


def _compression(
    name: str,
    groups: Sequence[ParameterGroup],
    names: Names,
    spec_of: SpecOf,
    ranks_of: Callable[[ParameterGroup], int],
) -> CompressionState:
    params = []
    for group in groups:
        shards = 1 if name == "replicate" else group.shard_ranks
        for parameter in group.parameters:
            owner, label = parameter.owners[0], _name(parameter, names)
            numel = parameter.padded_shard_shape.numel() * shards
            params.append(ParamInfo(owner, label, spec_of(parameter), ranks_of(group), numel))
    return CompressionState(name, params, groups[0].device)


def _name(parameter: ShardedParameter, names: Names) -> str:
    module, name = parameter.owners[0]
    return names.get(module, "") + name


def _process_groups(groups: Sequence[ParameterGroup]) -> list[dist.ProcessGroup]:
    meshes = [mesh for group in groups for mesh in group.meshes]
    if not meshes or (mesh := max(meshes, key=lambda m: m.size())).size() == dist.get_world_size():
        return [_compat.default_group()]
    return mesh.get_all_groups()


def _is_custom(comm: object) -> bool:
    return comm is not None and not isinstance(comm, Comm)


def _refuse_custom(comm: object, collective: str, way_out: str) -> None:
    if _is_custom(comm):
        raise ValueError(
            f"FSDP2 already has a custom {collective}, {type(comm).__name__}, which compression "
            f"would replace; remove it, or keep it by passing {way_out} to Float8CommConfig"
        )
