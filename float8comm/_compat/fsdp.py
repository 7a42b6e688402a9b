"""FSDP2's parameters, groups and comms, and the hooks that it lacks."""

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from float8comm._compat.patches import Undo, call_before, override, while_held

Hooks = tuple[Callable[..., Any], Callable[..., Any]]  # before and after an all-gather

_OBSERVER = "_float8comm_observer"
_GATHERED = "all_gather_outputs", "_unsharded_inner_tensors", "_unsharded_param"
_reduction = threading.local()  # autograd has a thread for each device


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


def replica_process_groups(fsdp_params: Iterable[Any]) -> list[dist.ProcessGroup]:
    """Returns the groups, such as tensor parallelism's, whose ranks each reduce a replica."""
    found: dict[dist.ProcessGroup, None] = {}
    for fsdp_param in fsdp_params:
        own = getattr(fsdp_param.mesh_info, "replicate_process_group", None)
        for dim, placement in enumerate(fsdp_param._spmd_placements):
            if placement.is_replicate() and (group := fsdp_param._spmd_mesh.get_group(dim)) != own:
                found[group] = None
    return list(found)


@dataclass(unsafe_hash=True)
class ParameterGroup:
    """The parameters that FSDP2 gathers and reduces together.

    Its comms are set directly, since the public setters refuse a module with several meshes.
    """

    stock: Any  # the group's object in FSDP2 itself, which lives as long as its model

    @property
    def module(self) -> nn.Module:
        return self.stock.modules[0]

    @property
    def shard_ranks(self) -> int:
        return getattr(self.stock.mesh_info, "shard_mesh_size", 1)

    @property
    def shard_process_group(self) -> dist.ProcessGroup | None:
        return getattr(self.stock.mesh_info, "shard_process_group", None)

    @property
    def replica_ranks(self) -> int:
        return self.stock.mesh_info.replicate_mesh_size

    @property
    def meshes(self) -> list[DeviceMesh]:
        """The mesh of each parameter, tensor-parallel dimensions included."""
        return [fsdp_param._spmd_mesh for fsdp_param in self.stock.fsdp_params]

    @property
    def reduce_dtypes(self) -> set[torch.dtype]:
        """What its gradients are reduced in, which FSDP2 decides in its first forward."""
        return {
            getattr(p, "reduce_dtype", None) or describe(p).dtype for p in self.stock.fsdp_params
        }

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self.stock._use_post_forward_mesh

    @property
    def comms(self) -> list[Any]:
        return [self.all_gather, self.reduce_scatter, self.all_reduce if self.replicates else None]

    def all_gather_inputs(self) -> list[GatherInput]:
        """Returns what the group would gather now.

        This makes the inputs again, so keep the answer.
        """
        found, start = [], 0
        for fsdp_param in self.stock.fsdp_params:
            for tensor in fsdp_param.all_gather_inputs:
                found.append(GatherInput(describe(fsdp_param), tensor.dtype, start, tensor.nbytes))
                start += tensor.nbytes
        return found

    def set_all_gather_hooks(self, hooks: dict[tuple[nn.Module, str], Hooks]) -> None:
        """Sets FSDP2's extension hooks, by first owner, without the subclass that it expects.

        Only FSDP2 sees them, so the optimiser and checkpoints keep a plain tensor. The group must
        hold no gathered weights.
        """
        for fsdp_param in self.stock.fsdp_params:
            info = fsdp_param._module_info
            fsdp_param.all_gather_hooks = own = hooks.get((info.module, info.param_name))
            if bool(own) != isinstance(fsdp_param, ParamWithHooks):
                change_form(fsdp_param, ParamWithHooks if own else FSDPParam)

    def forget_gathered_forms(self) -> None:
        """Drops the gathered tensors of parameters that have, or once had, hooks.

        A graph that holds one will raise.
        """
        for fsdp_param in self.stock.fsdp_params:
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
            for p in self.stock.fsdp_params
            if (p._module_info.module, p._module_info.param_name) in owners
        )

    def drop_gathered_weights(self) -> None:
        """Frees the gathered weights, and those that are on their way."""
        self.stock.wait_for_unshard()
        self.stock._to_sharded()

    @property
    def has_pending_all_gather(self) -> bool:
        return self.stock._all_gather_result is not None

    @property
    def is_in_forward(self) -> bool:
        return self.stock._training_state == TrainingState.FORWARD

    @property
    def is_in_backward(self) -> bool:
        return self.stock._training_state == TrainingState.PRE_BACKWARD

    @property
    def observer(self) -> Any:
        """The object that follows this group's gathers.

        It has ``before_unshard()``, for whenever FSDP2 needs the weights, even if it has them;
        ``on_wait``, which if set is taken and called before FSDP2 reads an all-gather's output; and
        ``passes``, which if set is told once each forward and each backward has its weights.
        """
        return vars(self.stock).get(_OBSERVER)

    @observer.setter
    def observer(self, observer: Any) -> None:
        observe(self.stock, observer)

    def gather_after_current_stream(self) -> None:
        current = self.stock.device_handle.current_stream()
        for name in "all_gather_copy_in_stream", "all_gather_stream":
            if (stream := getattr(self.stock.comm_ctx, name, None)) is not None:  # after lazy init
                stream.wait_stream(current)

    @property
    def ranks(self) -> set[int]:
        """The ranks that share out or copy the parameters."""
        return set(self.stock.mesh_info.mesh.mesh.flatten().tolist())

    @property
    def sharded_parameters(self) -> list[nn.Parameter]:
        return [fsdp_param.sharded_param for fsdp_param in self.stock.fsdp_params]

    @property
    def parameter_getters(self) -> list[Callable[[], nn.Parameter]]:
        """A function for each sharded parameter, which returns it.

        FSDP2 may take up another object, as after ``load_state_dict(assign=True)``.
        """
        return [partial(getattr, p, "sharded_param") for p in self.stock.fsdp_params]

    @property
    def device(self) -> torch.device:
        return self.stock.device

    @cached_property
    def parameters(self) -> list[ShardedParameter]:
        """The parameters, as they were when this object was first asked."""
        return [describe(fsdp_param) for fsdp_param in self.stock.fsdp_params]

    @property
    def all_gather(self) -> AllGather | None:
        """The all-gather comm, or ``None`` for PyTorch's default."""
        comm = self.stock._all_gather_comm
        return None if type(comm) is _fsdp_collectives.DefaultAllGather else comm

    @all_gather.setter
    def all_gather(self, comm: AllGather | None) -> None:
        self.stock._all_gather_comm = comm or _fsdp_collectives.DefaultAllGather()

    @property
    def reduce_scatter(self) -> ReduceScatter | None:
        comm = self.stock._reduce_scatter_comm
        return None if type(comm) is _fsdp_collectives.DefaultReduceScatter else comm

    @reduce_scatter.setter
    def reduce_scatter(self, comm: ReduceScatter | None) -> None:
        self.stock._reduce_scatter_comm = comm or _fsdp_collectives.DefaultReduceScatter()

    @property
    def replicates(self) -> bool:
        return hasattr(self.stock.mesh_info, "replicate_process_group")

    @property
    def all_reduce(self) -> Any:
        """The comm that replaces HSDP's all-reduce between replicas, if there is one."""
        if hasattr(self.stock, "_all_reduce_comm"):
            comm = self.stock._all_reduce_comm
            return None if type(comm).__name__ == "DefaultAllReduce" else comm
        return getattr(self.stock.mesh_info.replicate_process_group, "all_reduce_comm", None)

    @all_reduce.setter
    def all_reduce(self, comm: Callable[..., Any] | None) -> None:
        if hasattr(self.stock, "_all_reduce_comm"):  # 2.16 has a hook
            self.stock._all_reduce_comm = comm or _fsdp_collectives.DefaultAllReduce()
            return
        mesh_info = self.stock.mesh_info = copy.copy(self.stock.mesh_info)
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


def parameter_holding(shard: Tensor) -> ShardedParameter:
    """Returns the parameter that a shard belongs to.

    The form of ``fsdp_pre_all_gather`` that is told the shapes refuses uneven shards.
    """
    every = _every_fsdp_param()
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


def buffer_droppers() -> dict[int, Callable[[], None]]:
    """Returns, by each shard's id, what frees FSDP2's buffers once the shard has another type."""

    def drop(fsdp_param: Any) -> None:
        vars(fsdp_param).pop("_unsharded_param", None)
        fsdp_param.all_gather_outputs = []
        fsdp_param._init_extensions()
        fsdp_param.reset_sharded_param()

    return {id(p.sharded_param): partial(drop, p) for p in _every_fsdp_param()}


def _every_fsdp_param() -> list[Any]:
    return [p for m in sharded_modules() for g in parameter_groups(m) for p in g.stock.fsdp_params]


class ParamWithHooks(FSDPParam):
    all_gather_hooks: Hooks

    @property
    def _sharded_local_tensor(self) -> Tensor:
        shard, (before, after) = super()._sharded_local_tensor.detach(), self.all_gather_hooks
        hooked = shard.detach()
        hooked.fsdp_pre_all_gather = lambda mesh: before(shard.to(self.device), mesh)
        hooked.fsdp_post_all_gather = after
        # CPU offload's copy would have no hooks.
        hooked.to = lambda *_, **__: hooked  # type: ignore[method-assign]
        return hooked


def change_form(fsdp_param: Any, kind: type) -> None:
    """Switches a parameter to its form with hooks, or back.

    FSDP2 keeps the tensors of its first gather for good, so each form has its own set.
    """
    state, forms = vars(fsdp_param), vars(fsdp_param).setdefault("_float8comm_forms", {})
    forms[type(fsdp_param)] = {name: state.pop(name) for name in _GATHERED if name in state}
    fsdp_param.__class__, fsdp_param.all_gather_outputs = kind, []
    fsdp_param._init_extensions()
    state.update(forms.pop(kind, {}))


class AllReduceRedirect:
    """Stands in for the group that FSDP2 hands to ``dist.all_reduce``, and for nothing else.

    The all-reduce comm of PyTorch 2.16 replaces this.
    """

    def __init__(self, real: dist.ProcessGroup, comm: Callable[..., Any]) -> None:
        self.real, self.all_reduce_comm = real, comm

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        self.all_reduce_comm(tensor=tensors[0], group=self.real, op=options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def watch_unshards(callback: Callable[[Any], None]) -> list[Undo]:
    """Before any group gathers its weights, calls back with it, and then tells its observer."""

    def before(group: Any, *_: Any, **__: Any) -> None:
        callback(group)
        if observer := vars(group).get(_OBSERVER):
            observer.before_unshard()

    return [
        call_before(_fsdp_param_group.FSDPParamGroup, "unshard", before, is_traced=lambda _: True)
    ]


@while_held
def record_reductions() -> list[Undo]:
    """Makes ``parameters_being_reduced`` work, while the result is kept."""
    stock = _fsdp_param_group.foreach_reduce

    @wraps(stock)
    def foreach_reduce(fsdp_params: list[Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(fsdp_params, *args, **kwargs)
        _reduction.fsdp_params = fsdp_params
        try:
            return stock(fsdp_params, *args, **kwargs)
        finally:
            _reduction.fsdp_params = None

    skip_code(foreach_reduce.__code__)  # so that the compiler starts no graph here
    return [override(_fsdp_param_group, "foreach_reduce", foreach_reduce)]


def parameters_being_reduced() -> tuple[Any, ...]:
    """Returns the parameters whose gradients the running reduce-scatter or all-reduce holds.

    That changes from step to step, by rules that change from version to version.
    """
    if (fsdp_params := getattr(_reduction, "fsdp_params", None)) is None:
        raise RuntimeError(
            "expected to be called from FSDP2's foreach_reduce; "
            f"this float8comm may not support PyTorch {torch.__version__}"
        )
    return tuple(fsdp_params)


def observe(group: Any, observer: Any) -> None:
    """Overrides one group's methods so that they tell the observer. ``None`` undoes that."""
    kind = type(group)

    def pre_forward(*args: Any, **kwargs: Any) -> Any:
        # Modules that were sharded as a list each call this.
        is_new = group._training_state != TrainingState.FORWARD
        inputs = kind.pre_forward(group, *args, **kwargs)
        if is_new and observer.passes:
            observer.passes.after_forward()
        return inputs

    def pre_backward(*args: Any, **kwargs: Any) -> None:
        is_repeat = group._training_state == TrainingState.PRE_BACKWARD
        if is_repeat:  # for an earlier forward; FSDP2 would do nothing
            group.unshard()
            group.wait_for_unshard()
        kind.pre_backward(group, *args, **kwargs)
        if not is_repeat and observer.passes:
            observer.passes.after_backward()

    def wait_for_unshard() -> None:
        on_wait, observer.on_wait = observer.on_wait, None
        if on_wait and (result := group._all_gather_result):
            on_wait(result.all_gather_output)
        kind.wait_for_unshard(group)

    overrides = {
        _OBSERVER: observer,
        "pre_forward": pre_forward,
        "pre_backward": torch.compiler.disable(pre_backward),
        "wait_for_unshard": wait_for_unshard,
    }
    for name, method in overrides.items():
        setattr(group, name, method) if observer else vars(group).pop(name, None)
