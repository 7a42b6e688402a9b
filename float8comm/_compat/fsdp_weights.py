"""What FSDP2 remembers about a parameter, for when the parameter changes its type."""

from collections.abc import Iterable

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState

from float8comm._compat.fsdp import parameter_groups, sharded_modules


class ShardedWeights:
    """Those of some modules' parameters that FSDP2 manages, from these modules or from above."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = set(modules)
        groups = {group for module in sharded_modules() for group in parameter_groups(module)}
        self._by_shard = {
            id(param.sharded_param): (group._group, param)
            for group in groups
            for param in group._group.fsdp_params
            if modules & {param._module_info.module, *param._module_info.shared_modules}
        }
        self._gathered = {id(vars(p).get("_unsharded_param")) for _, p in self._by_shard.values()}

    def shards(self) -> list[nn.Parameter]:
        return [param.sharded_param for _, param in self._by_shard.values()]

    def is_gathered_copy(self, weight: nn.Parameter) -> bool:
        return id(weight) in self._gathered

    def reshard(self, shards: Iterable[nn.Parameter]) -> None:
        """Puts these back in their modules, where a gathered copy may stand between steps."""
        for shard in shards:
            group, param = self._by_shard[id(shard)]
            if group._all_gather_result is not None:  # prefetched, in the old form
                group.wait_for_unshard()
            if param.sharded_state != ShardedState.SHARDED:
                group._to_sharded()

    def forget(self, shard: nn.Parameter) -> None:
        """Drops the buffers that were made for its old form."""
        if id(shard) not in self._by_shard:
            return
        _, param = self._by_shard[id(shard)]
        vars(param).pop("_unsharded_param", None)
        param.all_gather_outputs = []
        param._init_extensions()
        param.reset_sharded_param()
