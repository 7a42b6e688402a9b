"""Gives a sharded model the comms of ``fsdp_comms.py``, or says why it cannot have them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from float8comm import _compat, hardware, module_formats
from float8comm._compat import ParameterGroup, ShardedParameter
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.distributed.data_parallel import fp8_weights
from float8comm.distributed.data_parallel.fsdp_comms import (
    AllGather,
    AllReduce,
    Comm,
    ReduceScatter,
    compresses,
)
from float8comm.distributed.data_parallel.gather_mode import GatherMode
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.data_parallel.weight_deltas import CopyBudget, DeltaAllGather
from float8comm.distributed.transport.launch import connect_early
from float8comm.format import narrows
from float8comm.module_formats import (
    FormatTable,
    GradientChoice,
    LazyInstaller,
    Reduction,
    gradient_choices,
    weight_config,
)
from float8comm.scaling.state import CommSpec, CompressionState, Owner, ParamInfo

Traffic = Reduction | Literal["weights"]

FIRST_FSDP = "quantize_ cannot work with FullyShardedDataParallel; use fully_shard"


def groups_under(root: nn.Module) -> list[ParameterGroup]:
    found = (group for module in root.modules() for group in _compat.parameter_groups(module))
    return list(dict.fromkeys(found))  # modules that were sharded as a list share theirs


def compression_states(root: nn.Module) -> list[CompressionState]:
    groups = groups_under(root)
    for group in groups:
        installer.update(group.stock)
    return _states_of(groups)


def _states_of(groups: Sequence[ParameterGroup]) -> list[CompressionState]:
    comms = (comm for group in groups for comm in group.comms)
    return list(dict.fromkeys(comm.compression for comm in comms if isinstance(comm, Comm)))


class Shardings:
    """Finds the sharded model and the group that hold a parameter. Neither module knows."""

    def __init__(self) -> None:
        self._roots: dict[nn.Module, nn.Module] = {}
        self._groups: dict[Owner, tuple[ParameterGroup, ShardedParameter]] = {}

    def root_of(self, module: nn.Module) -> nn.Module | None:
        if module not in self._roots and _compat.is_managed_by_fsdp(module):
            self._search()
        return self._roots.get(module)

    def group_of(self, owner: Owner) -> tuple[ParameterGroup, ShardedParameter] | None:
        return None if self.root_of(owner[0]) is None else self._groups.get(owner)

    def _search(self) -> None:
        trees = {root: list(root.modules()) for root in _compat.sharded_modules()}
        for root in sorted(trees, key=lambda root: len(trees[root])):
            self._roots.update(dict.fromkeys(trees[root], root))
            for group in _compat.parameter_groups(root):
                for parameter in group.parameters:
                    self._groups.update(dict.fromkeys(parameter.owners, (group, parameter)))


def _install_around(stock_group: Any) -> list[Any]:
    """Updates the whole of the sharded model that holds this group, and returns its groups."""
    group = ParameterGroup(stock_group)
    trees = [list(root.modules()) for root in _compat.sharded_modules()]
    root = max((tree for tree in trees if group.module in tree), key=len, default=[group.module])[0]
    if not all(row.sharded for row in module_formats.rows_under(root)):
        install(root)
        group.gather_after_current_stream()  # on which the new state was made
    return [other.stock for other in groups_under(root)]


installer: LazyInstaller[Any] = LazyInstaller(
    _install_around, lambda: _compat.watch_unshards(installer.update)
)


@_compat.outside_modes()
def install(root: nn.Module) -> None:
    """Makes the comms match the table. Those that ``compress_gradients`` has set up stay."""
    table, groups = FormatTable(root), groups_under(root)
    unchosen = [group for group in groups if group.stock not in gradient_choices]
    for group in groups:
        configs = [weight_config(parameter.owners) for parameter in group.parameters]
        for parameter, config in zip(group.parameters, configs, strict=True):
            check_weight(group, parameter, config)
        check_together(configs)
    for group in unchosen:
        if any(_spec(table, "shard", group, parameter).format for parameter in group.parameters):
            check_gradients(group)
    if _set_gather_hooks(groups):
        groups = groups_under(root)  # to describe the parameters as they are now
    if not table.rows:
        _remove_comms(groups, unchosen)
        return
    gradients = _install_gradient_comms(table, unchosen) if unchosen else []
    weights = _compression(table, "weights", groups)
    with_deltas = {g for g in groups if any(_weight_spec(p).weight_deltas for p in g.parameters)}
    budget = CopyBudget(len(with_deltas), partial(_rounds_any, groups))
    for group in groups:
        if group in with_deltas:
            group.all_gather = DeltaAllGather(weights, group, budget)
            if group.replicates and isinstance(group.all_reduce, AllReduce):
                group.all_reduce.after_first_exact = budget.check_network_is_spared
        elif not _is_custom(group.all_gather):
            group.all_gather = AllGather(weights, group)
    follow_optimizer([weights, *gradients], _process_groups(groups))
    for row in table.rows:
        row.sharded = True


@_compat.outside_modes()
def compress_gradients(root: nn.Module, choice: GradientChoice) -> None:
    groups = groups_under(root)
    for group in groups:
        check_gradients(
            group, shard=bool(choice.shard.format), replicate=bool(choice.replicate.format)
        )
    module_formats.forget_dequantized(root.modules())
    gradient_choices.update({group.stock: choice for group in groups})
    _install_choices(root)
    for process_group, group in {group.shard_process_group: group for group in groups}.items():
        if process_group is not None:
            connect_early(process_group, group.device, compresses(group.reduce_scatter))


def prepare_for_change(root: nn.Module) -> None:
    """Puts the sharded parameters back in their modules."""
    for group in groups_under(root):
        if group.observer is not None:
            GatherMode.of(group).check_can_change(set())
    for group in groups_under(root):
        group.drop_gathered_weights()


def undo(root: nn.Module) -> None:
    """Updates the comms after ``dequantize_`` has taken some of the model, or all."""
    for group in groups_under(root):
        module_formats.drop_choice_if_dequantized(group.stock, (p.owners for p in group.parameters))
    install(root)
    _install_choices(root)


def _install_choices(root: nn.Module) -> None:
    """Gives the groups of each ``compress_gradients`` call their comms, with a state of its own."""
    table, by_choice = FormatTable(root), defaultdict(list)
    for group in groups_under(root):
        if choice := gradient_choices.get(group.stock):
            by_choice[choice].append(group)
    for groups in by_choice.values():
        follow_optimizer(_install_gradient_comms(table, groups), _process_groups(groups))


def _set_gather_hooks(groups: Sequence[ParameterGroup]) -> bool:
    """Returns whether any parameter has them, or had."""
    changes, had_hooks = [], any(p.has_our_hooks for group in groups for p in group.parameters)
    for group in groups:
        hooks, rounded = {}, set()
        for parameter in group.parameters:
            config = weight_config(parameter.owners)
            if own := fp8_weights.hooks_for(parameter, config, group.device):
                hooks[parameter.owners[0]] = own
                rounded |= set() if fp8_weights.is_stored(parameter) else {parameter.owners[0]}
        GatherMode.of(group).check_can_change(rounded)
        changes.append((hooks, rounded))
    for group, change in zip(groups, changes, strict=True):
        GatherMode.of(group).reset(*change)
    return had_hooks or any(hooks for hooks, _ in changes)


def _remove_comms(groups: Sequence[ParameterGroup], unchosen: Sequence[ParameterGroup]) -> None:
    for group in groups:
        group.observer = None
        if isinstance(group.all_gather, Comm):
            group.all_gather = None
    for group in unchosen:
        if isinstance(group.reduce_scatter, Comm):
            group.reduce_scatter = None
        if group.replicates and isinstance(group.all_reduce, Comm):
            group.all_reduce = None


def _rounds_any(groups: Sequence[ParameterGroup]) -> bool:
    formats = {param.spec.format for state in _states_of(groups) for param in state.params}
    return any(narrows(f, dtype) for g in groups for dtype in g.reduce_dtypes for f in formats)


def _spec(
    table: FormatTable, traffic: Traffic, group: ParameterGroup, parameter: ShardedParameter
) -> CommSpec:
    if traffic == "weights":
        return _weight_spec(parameter)
    return table.gradient_spec(parameter.owners, group.stock, traffic)


def _weight_spec(parameter: ShardedParameter) -> CommSpec:
    config = weight_config(parameter.owners)
    if config is None or (parameter.has_own_all_gather and not config.weight_deltas):
        return CommSpec()
    return weight_spec(config)


def check_weight(
    group: ParameterGroup, parameter: ShardedParameter, config: Float8CommConfig | None
) -> None:
    if config is not None and config.weight_deltas:
        _refuse_custom(group.all_gather, "all-gather", "weight_deltas=False, weight_format=None")
    if config is None or (format := weight_spec(config).format) is None:
        return
    if not config.emulate:
        hardware.check_weight_format(format, group.device)
    _refuse_custom(group.all_gather, "all-gather", "weight_format=None")
    if config.fp8_matmul:
        fp8_weights.check_device(config, group.device)
    if group.reshards_to_fewer_ranks and (fp8_weights.is_stored(parameter) or config.fp8_matmul):
        raise ValueError(
            "PyTorch cannot reshard a weight that stays in FP8 to fewer ranks; pass "
            "reshard_after_forward=True or False, or turn off store_frozen and fp8_matmul"
        )


def check_together(configs: Sequence[Float8CommConfig | None]) -> None:
    """Refuses configs that the weights of one group cannot have together."""
    chosen = [config for config in configs if config]
    if any(c.weight_deltas for c in chosen) and any(c.weight_scaling for c in chosen):
        raise ValueError(
            "weight_deltas applies to all that one fully_shard call gathers, so none of those "
            "weights can have weight_scaling; shard them apart, or drop one of the two"
        )


def check_gradients(group: ParameterGroup, *, shard: bool = True, replicate: bool = True) -> None:
    """Refuses to compress a reduce-scatter or an all-reduce that has another's comm."""
    if shard:
        _refuse_custom(group.reduce_scatter, "reduce-scatter", "grad_format=None")
    if group.replicates and replicate:
        _refuse_custom(group.all_reduce, "all-reduce", "grad_format=None")


def _install_gradient_comms(
    table: FormatTable, groups: Sequence[ParameterGroup]
) -> list[CompressionState]:
    compressions = [_compression(table, "shard", groups)]
    if replicated := [group for group in groups if group.replicates]:
        compressions.append(_compression(table, "replicate", replicated))
    for group in groups:
        if not _is_custom(group.reduce_scatter):
            group.reduce_scatter = ReduceScatter(compressions[0])
        if group.replicates and not _is_custom(group.all_reduce):
            group.all_reduce = AllReduce(compressions[1])
    return compressions


def _compression(
    table: FormatTable, traffic: Traffic, groups: Sequence[ParameterGroup]
) -> CompressionState:
    params = []
    for group in groups:
        ranks = group.replica_ranks if traffic == "replicate" else group.shard_ranks
        shards = 1 if traffic == "replicate" else ranks
        for parameter, get in zip(group.parameters, group.parameter_getters, strict=True):
            owner, spec = parameter.owners[0], _spec(table, traffic, group, parameter)
            numel = parameter.padded_shard_shape.numel() * shards
            info = ParamInfo(owner, table.name(*owner), spec, ranks, numel, get)
            if traffic == "weights" and parameter.has_our_hooks:
                config = weight_config(parameter.owners)
                info = info._replace(gathered_as=config and config.weight_format)
            params.append(info)
    return CompressionState(traffic, params, groups[0].device)


def _process_groups(groups: Sequence[ParameterGroup]) -> list[dist.ProcessGroup]:
    """Returns groups that together reach every rank that holds a part of the model."""
    meshes = {id(mesh): mesh for group in groups for mesh in group.meshes}
    widest = max(meshes.values(), key=lambda mesh: mesh.size(), default=None)
    if widest is None or widest.size() == dist.get_world_size():
        return [_compat.default_group()]
    return widest.get_all_groups()


def _is_custom(comm: object) -> bool:
    return comm is not None and not isinstance(comm, Comm)


def _refuse_custom(comm: object, collective: str, way_out: str) -> None:
    if _is_custom(comm):
        raise ValueError(
            f"FSDP2 already has a custom {collective}, {type(comm).__name__}, which compression "
            f"would replace; remove it, or keep it by passing {way_out} to Float8CommConfig"
        )
