"""Process groups, their collectives, and subgroups that end with their parent."""

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from float8comm._compat.torchft import is_torchft

functional_ops = torch.ops._c10d_functional
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
source_rank = methodcaller("_source_rank")

_FIRST_FREE_BACKEND_TYPE = 32


def default_group() -> dist.ProcessGroup:
    return c10d._world.default_pg or c10d._get_default_group()


def group_named(group: Any) -> dist.ProcessGroup:
    """Returns the group that an operator's argument names, or since 2.13 perhaps is."""
    return c10d._resolve_process_group(group) if isinstance(group, str) else group


def is_listed(group: dist.ProcessGroup) -> bool:
    """Returns whether ``torch.distributed`` made the group."""
    return group in c10d._world.pg_map


def is_fake(group: dist.ProcessGroup) -> bool:
    return is_listed(group) and dist.get_backend(group) == "fake"


def has_backend(group: dist.ProcessGroup, device: torch.device) -> bool:
    return any(device.type == served.type for served in group._device_types)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    try:
        return group._get_backend(device)
    except RuntimeError as error:
        advice = "; torchft's groups work only in eager drop-in calls and compress_collectives"
        raise ValueError(
            f"this process group has no backend for {device.type} tensors"
            + advice * is_torchft(group)
        ) from error


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """Returns the backend's name, as given to ``init_process_group`` if that made the group."""
    backend = backend_of(group, device)
    config = c10d._world.pg_backend_config.get(group, "")
    names = dict(entry.split(":") for entry in config.split(",") if ":" in entry)
    return names.get(device.type) or backend.name()


def _options_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    try:
        return backend_of(group, device).options
    except (AttributeError, RuntimeError):  # a backend need not have any
        return None


def timeout_reader(group: dist.ProcessGroup, device: torch.device) -> Callable[[], timedelta]:
    """Reads the group's time-out, which its user may change at any time."""
    options = _options_of(group, device)
    return lambda: getattr(options, "_timeout", dist.default_pg_timeout)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    return max(timeout_reader(group, device)() for device in group._device_types)


def store_timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Returns how long to wait for a peer's key. torchft gives NCCL no time-out, only the store."""
    return timeout_of(group) if is_listed(group) else group.get_group_store().timeout


@cache
def has_blocking_wait() -> bool:
    """Returns whether NCCL's works block the host. Nothing else then enforces a time-out."""
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    return value.lower() in ("1", "y", "yes", "t", "true")


def membership(group: dist.ProcessGroup) -> str | None:
    """Returns a text that each ``reconfigure`` changes, if the group can be reconfigured."""
    for device in group._device_types:
        if getattr(_options_of(group, device), "enable_reconfigure", False):
            backend = backend_of(group, device)
            return backend.get_reconfigure_handle() if backend.supports_reconfigure else None
    return None


def is_reconfigurable(group: dist.ProcessGroup) -> bool:
    return membership(group) is not None


def _in_stream_order(options: Any) -> Any:
    options.asyncOp = False  # NCCL then uses the current stream, and returns no Work
    return options


# The group's own methods, since torch.distributed's functions take only groups that it lists.
_GATHER = _in_stream_order(torch._C._distributed_c10d.AllgatherOptions())
_EXCHANGE = _in_stream_order(dist.AllToAllOptions())
_SUM = _in_stream_order(dist.ReduceScatterOptions())
_all_gather = getattr(dist.ProcessGroup, "all_gather_single", dist.ProcessGroup._allgather_base)
_reduce_scatter = getattr(
    dist.ProcessGroup, "reduce_scatter_single", dist.ProcessGroup._reduce_scatter_base
)
_reduce_scatters = getattr(dist.ProcessGroup, "reduce_scatter_single_coalesced", None) or (
    dist.ProcessGroup.reduce_scatter_tensor_coalesced
)


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def all_gather_on_stream(group: Any, out: Tensor, own: Tensor) -> None:
    _wait(_all_gather(group, out, own, _GATHER))


def reduce_scatters_on_stream(
    group: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    """Sums each input over the group and scatters it into its output, all in one call."""
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # 2.11's checking wrapper cannot coalesce
        for out, terms in zip(outputs, inputs, strict=True):
            _wait(_reduce_scatter(group, out, terms, _SUM))
    else:
        _wait(_reduce_scatters(group, outputs, inputs, _SUM))


def all_to_all_on_stream(
    group: Any, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]
) -> None:
    _wait(group.alltoall_base(inbox, outbox, received, sent, _EXCHANGE))


def broadcast_on_stream(group: Any, message: Tensor, root: int) -> None:
    options = _in_stream_order(dist.BroadcastOptions())
    options.rootRank = root
    _wait(group.broadcast([message], options))


def before_barriers(
    prepare: Callable[[dist.ProcessGroup], dist.Work | None],
    join: Callable[[dist.Work, dist.Work], Any],
) -> torch.library.Library:
    """Makes each barrier call ``prepare`` and wait for a work it returns, while the result lives.

    For an asynchronous barrier, ``join`` boxes the backend's work and that one together.
    A way to add a ``Work`` to a backend's own queue would replace this.
    """
    key = torch.DispatchKey.BackendSelect

    def barrier(keys: Any, tensor: Tensor, group: Any, devices: Any, *options: Any) -> Any:
        pending = prepare(dist.ProcessGroup.unbox(group))
        is_async = options[0] if options and isinstance(options[0], bool) else True
        if pending is not None and not is_async:
            pending.wait()
        work = torch.ops.c10d.barrier.default.redispatch(
            keys.remove(key), tensor, group, devices, *options
        )
        if pending is None or not is_async:
            return work
        return join(dist.Work.unbox(work), pending)

    library = torch.library.Library("c10d", "IMPL")
    library.impl("barrier", barrier, key.name, with_keyset=True)
    return library


class WorkWithSource(dist.Work):
    """PyTorch's receives tell their sender through a private method. This one calls the public."""

    def _source_rank(self) -> int:
        return self.source_rank()


def premultiplier(op: Any) -> float | Tensor:
    """Returns the factor of a ``PREMUL_SUM``."""
    return op.__getstate__()[1]


def boxed_finished_work(result: Any) -> Any:
    """Returns a ``c10d`` operator's work for a blocking call. It refuses a time-out."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


class _WorkKeeper(dist.ProcessGroup):
    """C++ wraps what a Python group returns in a ``Work`` that keeps the Python object alive."""

    work: dist.Work

    def barrier(self, *_: Any) -> dist.Work:  # type: ignore[override]
        return self.work


def boxed_work(work: dist.Work, is_kept_alive: bool) -> Any:
    """Wraps a ``Work`` for an operator to return.

    A ``Work`` written in Python loses its methods once only C++ holds it.

    One made from its future would hide errors. The keeper's never reports ``is_completed`` before
    2.16, so a caller in Python gets the object itself.
    """
    if is_kept_alive:
        return work.boxed()
    keeper = _WorkKeeper(0, 1)
    keeper.work = work
    return dist.ProcessGroup.barrier(keeper, dist.BarrierOptions()).boxed()


_OP_NAMES = {op: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def reduce_op_name(op: Any) -> str:
    """Returns the name of a string, a ``ReduceOp``, or the boxed form that operators receive."""
    if type(op) is str:
        return op.lower()
    if type(op) is dist.ReduceOp.RedOpType:
        return _OP_NAMES[op]
    kind = dist.ReduceOp.RedOpType(op.op()) if isinstance(op, torch.ScriptObject) else op
    return getattr(getattr(kind, "op", kind), "name", repr(op)).lower()


def group_name(group: Any, tag: str = "") -> str:
    """Returns the name of anything that PyTorch's functional collectives take for a group."""
    if isinstance(group, dist.ProcessGroup):
        return group.group_name
    if isinstance(group, tuple) and isinstance(group[0], DeviceMesh):
        return group[0]._dim_group_names[group[1]]
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"the mesh has {group.ndim} dimensions; pass (mesh, dimension)")
        return group._dim_group_names[0]
    if isinstance(group, str):
        return group
    return c10d._resolve_group_name_by_ranks_and_tag(group, tag)


@torch.compiler.assume_constant_result
def group_size(name: str) -> int:
    return group_named(name).size()


def wait_for(boxed_work: Any) -> None:
    """Waits for what a ``c10d`` operator returned. NCCL returns no work for a blocking call."""
    if boxed_work is not None:
        _wait(dist.Work.unbox(boxed_work))


class Subgroup(NamedTuple):
    group: dist.ProcessGroup
    flight_recorder_hook: Any  # since 2.16; it records for as long as it lives


def can_make_subgroups(parent: dist.ProcessGroup, device: torch.device) -> bool:
    """Returns whether a group may have subgroups.

    A parent that adopted one could no longer be reconfigured.
    """
    return (
        is_listed(parent)
        and backend_name(parent, device) != "mpi"
        and not is_reconfigurable(parent)
    )


def new_subgroup(
    parent: dist.ProcessGroup,
    device: torch.device,
    ranks: list[int],
    purpose: str,
    number: int,
    max_ctas: int | None = None,
) -> Subgroup:
    """Makes a group of some of a parent's ranks, with no call on the others.

    ``ranks`` are the parent's, and ``number`` counts the subgroups it has on this rank.

    ``new_group`` needs every rank of the world, ``split_group`` a default group that is bound to a
    device, and neither ties the result to a parent. A ``split_group`` that did would replace this.
    """
    world, global_ranks = default_group(), c10d.get_process_group_ranks(parent)
    digest = hashlib.sha256(repr((device.type, ranks)).encode()).hexdigest()[:16]
    # Under a bound default group, PyTorch would split its communicator, which takes all its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(parent.rank()),
            [global_ranks[rank] for rank in ranks],
            backend_name(parent, device),
            parent.get_group_store(),
            f"{parent.group_name}_{purpose}_{digest}",
            backend_options=subgroup_options(backend_of(parent, device), max_ctas),
            timeout=timeout_reader(parent, device)(),
            device_id=device if device.type != "cpu" and torch.accelerator.is_available() else None,
            group_desc=f"float8comm_{purpose}",
        )
    finally:
        world.bound_device_id = bound
    # Some versions name later groups by how many are listed, which must not differ between ranks.
    hook = getattr(c10d._world, "pg_flight_recorder_hooks", {}).pop(group, None)
    c10d._cleanup_process_group_global_state(group)
    c10d._world.tags_to_pg[""] = [
        other for other in c10d._world.tags_to_pg[""] if other is not group
    ]
    _adopt(parent, group, device, number)
    return Subgroup(group, hook)


def subgroup_options(backend: Any, max_ctas: int | None) -> Any:
    """Returns a copy of NCCL's options, with at most ``max_ctas``. Other backends take none."""
    options: Any = getattr(backend, "options", None)
    if not hasattr(options, "split_from"):
        return None
    options = copy.copy(options)
    options.split_from, options.split_color = None, type(options)().split_color
    if max_ctas is not None:
        config = options.config  # a field that is not set is negative
        config.max_ctas = min(config.max_ctas, max_ctas) if config.max_ctas > 0 else max_ctas
        config.min_ctas = min(config.min_ctas, config.max_ctas)
    return options


def _adopt(
    parent: dist.ProcessGroup, child: dist.ProcessGroup, device: torch.device, number: int
) -> None:
    """Ties a subgroup's life to its parent's.

    A group shuts down, aborts and times out every backend that it has, even an unused one.
    """
    kinds, own = dist.ProcessGroup.BackendType, backend_of(parent, device)
    own_kind = dist.Backend.backend_type_map.get(backend_name(parent, device), kinds.CUSTOM)
    backend, bound = backend_of(child, device), parent.bound_device_id
    # Registering binds a backend to its new group's device, and this one has its own.
    parent.bound_device_id = child.bound_device_id
    try:
        parent._register_backend(device, kinds(_FIRST_FREE_BACKEND_TYPE + number), backend)
    finally:  # it also sends the device's calls to that backend
        parent.bound_device_id = bound
        parent._register_backend(device, own_kind, own)
