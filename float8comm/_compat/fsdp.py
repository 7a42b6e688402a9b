"""FSDP2."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


class ShardedParameter(NamedTuple):
    owners: tuple[tuple[nn.Module, str], ...]  # more than one if it is tied
    shape: torch.Size  # unsharded
    padded_shard_shape: torch.Size
    shard_dim: int
    dtype: torch.dtype  # once gathered
    has_own_all_gather: bool  # a tensor subclass with FSDP2's extension hooks


def _sharded_parameter(fsdp_param: Any) -> ShardedParameter:
    info = fsdp_param._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return ShardedParameter(
        ((info.module, info.param_name), *shared),
        fsdp_param._orig_size,
        fsdp_param.padded_sharded_param_size,
        fsdp_param.fsdp_placement.dim,
        getattr(fsdp_param, "param_dtype", None) or fsdp_param._sharded_local_tensor.dtype,
        hasattr(fsdp_param._sharded_local_tensor, "fsdp_pre_all_gather"),
    )


class _HookedParam(FSDPParam):
    all_gather_hooks: tuple[Callable[..., Any], Callable[..., Any]]

    @property
    def _sharded_local_tensor(self) -> Tensor:
        shard, (before, after) = super()._sharded_local_tensor.detach(), self.all_gather_hooks
        hooked = shard.detach()
        hooked.fsdp_pre_all_gather = lambda mesh: before(shard.to(self.device), mesh)
        hooked.fsdp_post_all_gather = after
        return hooked


class ParameterGroup:
    """The parameters that FSDP2 gathers and reduces together.

    Its comms are set directly, since the public setters refuse a module with several meshes.
    """

    def __init__(self, group: Any) -> None:
        self._group = group

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParameterGroup) and other._group is self._group

    def __hash__(self) -> int:
        return id(self._group)

    @property
    def shard_ranks(self) -> int:
        return getattr(self._group.mesh_info, "shard_mesh_size", 1)

    @property
    def replica_ranks(self) -> int:
        return self._group.mesh_info.replicate_mesh_size

    @property
    def meshes(self) -> list[DeviceMesh]:
        """Of each parameter, tensor-parallel dimensions included."""
        return [fsdp_param._spmd_mesh for fsdp_param in self._group.fsdp_params]

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self._group._use_post_forward_mesh

    @property
    def comms(self) -> list[Any]:
        return [self.all_gather, self.reduce_scatter, self.all_reduce if self.replicates else None]

    def set_all_gather_hooks(
        self, parameter: ShardedParameter, before: Callable[..., Any], after: Callable[..., Any]
    ) -> None:
        """FSDP2's extension hooks, without the tensor subclass that it expects them on.

        Only FSDP2 sees them, so the optimiser and checkpoints keep a plain tensor.
        """
        (found,) = (p for p in self._group.fsdp_params if _sharded_parameter(p) == parameter)
        found.__class__, found.all_gather_hooks = _HookedParam, (before, after)
        found._init_extensions()

    @property
    def device(self) -> torch.device:
        return self._group.device

    @property
    def parameters(self) -> list[ShardedParameter]:
        return [_sharded_parameter(fsdp_param) for fsdp_param in self._group.fsdp_params]

    @property
    def all_gather(self) -> AllGather | None:
        """``None`` stands for PyTorch's default."""
        comm = self._group._all_gather_comm
        return None if type(comm) is _fsdp_collectives.DefaultAllGather else comm

    @all_gather.setter
    def all_gather(self, comm: AllGather) -> None:
        self._group._all_gather_comm = comm

    @property
    def reduce_scatter(self) -> ReduceScatter | None:
        comm = self._group._reduce_scatter_comm
        return None if type(comm) is _fsdp_collectives.DefaultReduceScatter else comm

    @reduce_scatter.setter
    def reduce_scatter(self, comm: ReduceScatter) -> None:
        self._group._reduce_scatter_comm = comm

    @property
    def replicates(self) -> bool:
        return hasattr(self._group.mesh_info, "replicate_process_group")

    @property
    def all_reduce(self) -> Any:
        """What replaces HSDP's all-reduce between replicas, if anything."""
        if hasattr(self._group, "_all_reduce_comm"):
            comm = self._group._all_reduce_comm
            return None if type(comm).__name__ == "DefaultAllReduce" else comm
        return getattr(self._group.mesh_info.replicate_process_group, "all_reduce_comm", None)

    @all_reduce.setter
    def all_reduce(self, comm: Callable[..., Any]) -> None:
        if hasattr(self._group, "_all_reduce_comm"):  # 2.16 has a hook
            self._group._all_reduce_comm = comm
            return
        mesh_info = self._group.mesh_info = copy.copy(self._group.mesh_info)
        group = mesh_info.replicate_process_group
        mesh_info.replicate_process_group = _AllReduceRedirect(getattr(group, "real", group), comm)


class _AllReduceRedirect:
    """Stands in for the group that FSDP2 hands to ``dist.all_reduce``, and for nothing else."""

    def __init__(self, real: dist.ProcessGroup, comm: Callable[..., Any]) -> None:
        self.real, self.all_reduce_comm = real, comm

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        self.all_reduce_comm(tensor=tensors[0], group=self.real, op=options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def parameter_groups(module: nn.Module) -> list[ParameterGroup]:
    """The groups of the ``fully_shard`` call on this very module, if there was one."""
    state = _composable_state._get_module_state(module)
    if not isinstance(state, FSDPState):
        return []
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # 2.11 has at most one
        groups = [state._fsdp_param_group]
    return [ParameterGroup(group) for group in groups if group is not None]


def sharded_modules() -> Iterator[nn.Module]:
    """Every module in this process that ``fully_shard`` was called on."""
    for module, state in list(_composable_state._module_state_mapping.items()):
        if isinstance(state(), FSDPState):
            yield module


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def _fsdp_call(function: str) -> dict[str, Any]:
    # FSDP2 hands a custom comm one flat buffer, and says nowhere what is in it. That changes from
    # step to step, by rules that change from version to version, so ask the caller, not a copy of
    # its rules.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and "._fully_shard." in frame.f_globals["__name__"]:
            return frame.f_locals
        frame = frame.f_back
    raise RuntimeError(
        f"expected to be called from FSDP2's {function}; "
        f"this float8comm may not support PyTorch {torch.__version__}"
    )


def parameters_being_reduced() -> list[ShardedParameter]:
    """From inside a custom reduce-scatter or all-reduce: whose gradients it holds, in order."""
    return [_sharded_parameter(p) for p in _fsdp_call("foreach_reduce")["fsdp_params"]]


def parameters_being_gathered() -> Iterator[tuple[ShardedParameter, torch.dtype, int]]:
    """From inside a custom all-gather: the parameter, dtype and size of each input, in order."""
    call = _fsdp_call("foreach_all_gather")
    for fsdp_param, dtypes, numels in zip(
        call["fsdp_params"],
        call["param_all_gather_input_dtypes"],
        call["param_all_gather_input_numels"],
        strict=True,
    ):
        for dtype, numel in zip(dtypes, numels, strict=True):
            yield _sharded_parameter(fsdp_param), dtype, numel


def parameter_being_prepared() -> ShardedParameter:
    """From inside ``fsdp_pre_all_gather``, whose form that is told this refuses uneven shards."""
    return _sharded_parameter(_fsdp_call("all_gather_inputs")["self"])


class _FSDPInitWatcher(OrderedDict):
    callback: Callable[[], None] | None = None

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        super().__setitem__(key, hook)
        if self.callback and getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            self.callback()


def on_fsdp_init(module: nn.Module, callback: Callable[[], None]) -> None:
    """Calls back once FSDP2 has sharded ``module``'s parameters, before their first all-gather.

    A forward hook is too late: FSDP2 puts its own first, and ``unshard()`` runs none. But its lazy
    initialisation, on every route, adds a state-dict hook to each module that owns a parameter.
    """
    if not isinstance(module._state_dict_pre_hooks, _FSDPInitWatcher):
        module._state_dict_pre_hooks = _FSDPInitWatcher(module._state_dict_pre_hooks)
    module._state_dict_pre_hooks.callback = callback


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()
