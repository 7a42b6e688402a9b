"""Describes FSDP2's parameters and groups, and reaches their comms."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from float8comm._compat.fsdp_patches import (
    AllReduceRedirect,
    Hooks,
    ParamWithHooks,
    change_form,
    observe,
)


class ShardedParameter(NamedTuple):
    owners: tuple[tuple[nn.Module, str], ...]  # more than one if it is tied
    shape: torch.Size  # unsharded
    padded_shard_shape: torch.Size
    shard_dim: int
    dtype: torch.dtype  # once gathered
    has_own_all_gather: bool  # a tensor subclass with FSDP2's extension hooks
    local_type: type
    has_our_hooks: bool


class GatherInput(NamedTuple):
    """One tensor in a rank's row of FSDP2's all-gather buffer."""

    parameter: ShardedParameter
    dtype: torch.dtype
    start: int  # in bytes
    nbytes: int


def describe(fsdp_param: Any) -> ShardedParameter:
    info = fsdp_param._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return ShardedParameter(
        ((info.module, info.param_name), *shared),
        fsdp_param._orig_size,
        fsdp_param.padded_sharded_param_size,
        fsdp_param.fsdp_placement.dim,
        getattr(fsdp_param, "param_dtype", None) or fsdp_param._sharded_local_tensor.dtype,
        hasattr(fsdp_param._sharded_local_tensor, "fsdp_pre_all_gather"),
        type(fsdp_param._sharded_local_tensor),
        isinstance(fsdp_param, ParamWithHooks),
    )


def groups_of_twins(fsdp_params: Iterable[Any]) -> list[dist.ProcessGroup]:
    """Returns the groups, such as tensor parallelism's, whose ranks each reduce a replica."""
    found: dict[dist.ProcessGroup, None] = {}
    for fsdp_param in fsdp_params:
        own = getattr(fsdp_param.mesh_info, "replicate_process_group", None)
        for dim, placement in enumerate(fsdp_param._spmd_placements):
            if placement.is_replicate() and (group := fsdp_param._spmd_mesh.get_group(dim)) != own:
                found[group] = None
    return list(found)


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
    def stock(self) -> Any:
        """The group's object in FSDP2 itself, which lives as long as its model."""
        return self._group

    @property
    def module(self) -> nn.Module:
        return self._group.modules[0]

    @property
    def shard_ranks(self) -> int:
        return getattr(self._group.mesh_info, "shard_mesh_size", 1)

    @property
    def shard_process_group(self) -> dist.ProcessGroup | None:
        return getattr(self._group.mesh_info, "shard_process_group", None)

    @property
    def replica_ranks(self) -> int:
        return self._group.mesh_info.replicate_mesh_size

    @property
    def meshes(self) -> list[DeviceMesh]:
        """The mesh of each parameter, tensor-parallel dimensions included."""
        return [fsdp_param._spmd_mesh for fsdp_param in self._group.fsdp_params]

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self._group._use_post_forward_mesh

    @property
    def comms(self) -> list[Any]:
        return [self.all_gather, self.reduce_scatter, self.all_reduce if self.replicates else None]

    def all_gather_inputs(self) -> list[GatherInput]:
        """Returns what the group would gather now.

        This makes the inputs again, so keep the answer.
        """
        found, start = [], 0
        for fsdp_param in self._group.fsdp_params:
            for tensor in fsdp_param.all_gather_inputs:
                found.append(GatherInput(describe(fsdp_param), tensor.dtype, start, tensor.nbytes))
                start += tensor.nbytes
        return found

    def set_all_gather_hooks(self, hooks: dict[tuple[nn.Module, str], Hooks]) -> None:
        """Sets FSDP2's extension hooks, by first owner, without the subclass that it expects.

        Only FSDP2 sees them, so the optimiser and checkpoints keep a plain tensor. The group must
        hold no gathered weights.
        """
        for fsdp_param in self._group.fsdp_params:
            info = fsdp_param._module_info
            fsdp_param.all_gather_hooks = own = hooks.get((info.module, info.param_name))
            if bool(own) != isinstance(fsdp_param, ParamWithHooks):
                change_form(fsdp_param, ParamWithHooks if own else FSDPParam)

    def forget_gathered_forms(self) -> None:
        """Drops the gathered tensors of parameters that have, or once had, hooks.

        A graph that holds one will raise.
        """
        for fsdp_param in self._group.fsdp_params:
            if "_float8comm_forms" in vars(fsdp_param):
                change_form(fsdp_param, FSDPParam)
                for form in vars(fsdp_param).pop("_float8comm_forms").values():
                    if "_unsharded_param" in form:
                        torch.autograd.graph.increment_version(form["_unsharded_param"])

    def has_unreduced_gradients(self, owners: Collection[tuple[nn.Module, str]]) -> bool:
        """Returns whether these parameters' gathered tensors hold gradients.

        A change of form would set those aside.
        """
        return any(
            getattr(vars(p).get("_unsharded_param"), "grad", None) is not None
            for p in self._group.fsdp_params
            if (p._module_info.module, p._module_info.param_name) in owners
        )

    def drop_gathered_weights(self) -> None:
        """Frees the gathered weights, and those that are on their way."""
        self._group.wait_for_unshard()
        self._group._to_sharded()

    @property
    def has_pending_all_gather(self) -> bool:
        return self._group._all_gather_result is not None

    @property
    def is_in_forward(self) -> bool:
        return self._group._training_state == TrainingState.FORWARD

    @property
    def is_in_backward(self) -> bool:
        return self._group._training_state == TrainingState.PRE_BACKWARD

    @property
    def observer(self) -> Any:
        """The object that follows this group's gathers.

        It has ``before_unshard()``, for whenever FSDP2 needs the weights, even if it has them;
        ``on_wait``, which if set is taken and called before FSDP2 reads an all-gather's output; and
        ``passes``, which if set is told once each forward and each backward has its weights.
        """
        return vars(self._group).get("_float8comm_observer")

    @observer.setter
    def observer(self, observer: Any) -> None:
        observe(self._group, observer)

    def gather_after_current_stream(self) -> None:
        current = self._group.device_handle.current_stream()
        for name in "all_gather_copy_in_stream", "all_gather_stream":
            if (stream := getattr(self._group.comm_ctx, name, None)) is not None:  # after lazy init
                stream.wait_stream(current)

    @property
    def ranks(self) -> set[int]:
        """The ranks that share out or copy the parameters."""
        return set(self._group.mesh_info.mesh.mesh.flatten().tolist())

    @property
    def sharded_parameters(self) -> list[nn.Parameter]:
        return [fsdp_param.sharded_param for fsdp_param in self._group.fsdp_params]

    @property
    def parameter_getters(self) -> list[Callable[[], nn.Parameter]]:
        """A function for each sharded parameter, which returns it.

        FSDP2 may take up another object, as after ``load_state_dict(assign=True)``.
        """
        return [partial(getattr, p, "sharded_param") for p in self._group.fsdp_params]

    @property
    def placements(self) -> list[tuple[DeviceMesh, tuple[Any, ...]]]:
        """The mesh and placements of each sharded parameter."""
        return [(p.device_mesh, p.placements) for p in self.sharded_parameters]

    @property
    def device(self) -> torch.device:
        return self._group.device

    @cached_property
    def parameters(self) -> list[ShardedParameter]:
        """The parameters, as they were when this object was first asked."""
        return [describe(fsdp_param) for fsdp_param in self._group.fsdp_params]

    @property
    def all_gather(self) -> AllGather | None:
        """The all-gather comm, or ``None`` for PyTorch's default."""
        comm = self._group._all_gather_comm
        return None if type(comm) is _fsdp_collectives.DefaultAllGather else comm

    @all_gather.setter
    def all_gather(self, comm: AllGather | None) -> None:
        self._group._all_gather_comm = comm or _fsdp_collectives.DefaultAllGather()

    @property
    def reduce_scatter(self) -> ReduceScatter | None:
        comm = self._group._reduce_scatter_comm
        return None if type(comm) is _fsdp_collectives.DefaultReduceScatter else comm

    @reduce_scatter.setter
    def reduce_scatter(self, comm: ReduceScatter | None) -> None:
        self._group._reduce_scatter_comm = comm or _fsdp_collectives.DefaultReduceScatter()

    @property
    def replicates(self) -> bool:
        return hasattr(self._group.mesh_info, "replicate_process_group")

    @property
    def all_reduce(self) -> Any:
        """The comm that replaces HSDP's all-reduce between replicas, if there is one."""
        if hasattr(self._group, "_all_reduce_comm"):
            comm = self._group._all_reduce_comm
            return None if type(comm).__name__ == "DefaultAllReduce" else comm
        return getattr(self._group.mesh_info.replicate_process_group, "all_reduce_comm", None)

    @all_reduce.setter
    def all_reduce(self, comm: Callable[..., Any] | None) -> None:
        if hasattr(self._group, "_all_reduce_comm"):  # 2.16 has a hook
            self._group._all_reduce_comm = comm or _fsdp_collectives.DefaultAllReduce()
            return
        mesh_info = self._group.mesh_info = copy.copy(self._group.mesh_info)
        group = mesh_info.replicate_process_group
        group = getattr(group, "real", group)
        mesh_info.replicate_process_group = AllReduceRedirect(group, comm) if comm else group


def parameter_groups(module: nn.Module) -> list[ParameterGroup]:
    """Returns the groups of the ``fully_shard`` call on this very module, if there was one."""
    state = _composable_state._get_module_state(module)
    if not isinstance(state, FSDPState):
        return []
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # 2.11 has at most one
        groups = [state._fsdp_param_group]
    return [ParameterGroup(group) for group in groups if group is not None]


def sharded_modules() -> Iterator[nn.Module]:
    """Yields every module in this process that ``fully_shard`` was called on."""
    for module, state in list(_composable_state._module_state_mapping.items()):
        if isinstance(state(), FSDPState):
            yield module


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def reduced_in_calling_frame() -> tuple[Any, ...]:
    """Returns the parameters whose gradients the calling reduce-scatter or all-reduce holds.

    That changes from step to step, by rules that change from version to version, and FSDP2 does
    not say. A comm that was told its buffer's parameters would replace this.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if (
            frame.f_code.co_name == "foreach_reduce"
            and "._fully_shard." in frame.f_globals["__name__"]
        ):
            return tuple(frame.f_locals["fsdp_params"])
        frame = frame.f_back
    raise RuntimeError(
        "expected to be called from FSDP2's foreach_reduce; "
        f"this float8comm may not support PyTorch {torch.__version__}"
    )


def parameter_holding(shard: Tensor) -> ShardedParameter:
    """Returns the parameter that a shard belongs to.

    The form of ``fsdp_pre_all_gather`` that is told the shapes refuses uneven shards.
    """
    every = [
        p for m in sharded_modules() for g in parameter_groups(m) for p in g._group.fsdp_params
    ]
    found = [p for p in every if p.sharded_param._local_tensor is shard] or [
        p  # CPU offload passes a copy
        for p in every
        if p.offload_to_cpu
        and type(p.sharded_param._local_tensor) is type(shard)
        and p.sharded_size == shard.shape
    ]
    if len({describe(p)[1:] for p in found}) != 1:
        raise ValueError("cannot tell which parameter this shard is; call quantize_ on its model")
    return describe(found[0])
