"""Process groups and their collectives."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from float8comm._compat.tensors import foreach_copy

functional_ops = torch.ops._c10d_functional


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def group_named(group: Any) -> dist.ProcessGroup:
    """The group behind an operator's argument: a name, or since 2.13 perhaps the group itself."""
    return dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    try:
        return group._get_backend(device).name()
    except RuntimeError as error:
        raise ValueError(f"this process group has no backend for {device.type} tensors") from error


def premultiplier(op: Any) -> float | Tensor:
    """The factor of a ``PREMUL_SUM``."""
    return op.__getstate__()[1]


def all_gather_single(out: Tensor, own: Tensor, group: dist.ProcessGroup, async_op: bool) -> Any:
    call = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return call(out, own, group=group, async_op=async_op)


def reduce_scatter_single(
    out: Tensor, parts: Tensor, op: Any, group: dist.ProcessGroup, async_op: bool
) -> Any:
    call = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return call(out, parts, op=op, group=group, async_op=async_op)


def start_all_to_all(
    outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup
) -> Callable[[], Any]:
    """Starts the list form of all-to-all on flat tensors, and returns its ``wait``."""
    if backend_name(group, inputs[0].device) != "gloo":
        return dist.all_to_all(outputs, inputs, group=group, async_op=True).wait
    # Gloo's list form is missing on 2.11, and later it takes equal sizes only.
    sizes = [output.numel() for output in outputs]
    received = inputs[0].new_empty(sum(sizes))
    work = dist.all_to_all_single(
        received, torch.cat(inputs), sizes, [t.numel() for t in inputs], group=group, async_op=True
    )

    def wait() -> None:
        work.wait()
        foreach_copy(outputs, received.split(sizes))

    return wait


def unboxed_group(group: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(group)


def boxed_finished_work(result: Any) -> Any:
    """What a ``c10d`` operator returns for a call that has already run."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def reduce_op_name(op: Any) -> str:
    """From a string, a ``ReduceOp``, or the boxed form that operators receive."""
    if isinstance(op, str):
        return op.lower()
    kind = dist.ReduceOp.RedOpType(op.op()) if isinstance(op, torch.ScriptObject) else op
    return getattr(getattr(kind, "op", kind), "name", repr(op)).lower()


def group_name(group: Any, tag: str = "") -> str:
    """From anything that PyTorch's functional collectives take for a group."""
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
    return dist.distributed_c10d._resolve_group_name_by_ranks_and_tag(group, tag)


@torch.compiler.assume_constant_result
def group_size(name: str) -> int:
    return group_named(name).size()
