"""Stands in front of the ``c10d`` operators, through which every collective of PyTorch passes.

A process group that could wrap another, for all who hold that other, would replace this file.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d as c10d

from float8comm._compat.groups import boxed_finished_work

# The one key that no mode or guard leaves out. Subclasses and fake tensors have had their turn.
_KEY = torch.DispatchKey.BackendSelect
_FRONT_END = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
# Another thread may have picked a kernel and be waiting for the GIL when that kernel is removed.
# PyTorch would free it under that thread, so the latest few outlive their registration.
_recent_kernels: deque[list[object]] = deque(maxlen=256)

Transfer = tuple[list[Tensor], list[Tensor]]  # outputs and inputs: a whole, or one for each rank


class Operator(NamedTuple):
    kind: str
    group_at: int  # the tensors come before it, and the reduce op or the splits right after
    async_at: int
    transfers: Callable[..., list[Transfer]]  # from its tensor arguments
    returns_outputs: bool


def _in_place(tensors: list[Tensor]) -> list[Transfer]:
    return [([tensor], [tensor]) for tensor in tensors]


def _single(output: Tensor, input: Tensor) -> list[Transfer]:
    return [([output], [input])]


def _listed(outputs: list[Tensor], inputs: list[Tensor]) -> list[Transfer]:
    return [(outputs, inputs)]


def _paired(outputs: list[Any], inputs: list[Any]) -> list[Transfer]:
    return [
        (out if type(out) is list else [out], x if type(x) is list else [x])
        for out, x in zip(outputs, inputs, strict=True)
    ]


_OPERATORS = {
    "allreduce_": Operator("all_reduce", 1, 4, _in_place, True),
    "allreduce_coalesced_": Operator("all_reduce", 1, 3, _in_place, False),
    "allgather_": Operator("all_gather", 2, 3, _paired, True),
    "_allgather_base_": Operator("all_gather", 2, 3, _single, True),
    "allgather_into_tensor_coalesced_": Operator("all_gather", 2, 3, _paired, False),
    "reduce_scatter_": Operator("reduce_scatter", 2, 4, _paired, True),
    "_reduce_scatter_base_": Operator("reduce_scatter", 2, 4, _single, True),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", 2, 4, _paired, False),
    "alltoall_": Operator("all_to_all", 2, 3, _listed, True),
    "alltoall_base_": Operator("all_to_all", 2, 5, _single, False),
    "broadcast_": Operator("broadcast", 1, 4, _in_place, True),
}


class Request(NamedTuple):
    """A call of an operator. A coalesced one has several transfers."""

    kind: str
    group: dist.ProcessGroup
    transfers: list[Transfer]
    options: Sequence[Any]  # starts with the reduce op, the root, or both lists of splits
    async_op: bool
    caller: FrameType | None  # the innermost Python frame; none on a thread of C++


Start = Callable[[], dist.Work | None]
# Gives, for each transfer, what starts it in PyTorch's place or else None. It may give no list.
Handler = Callable[[Request], list[Start | None] | None]


def intercept(handler: Handler, join: Callable[[list[dist.Work]], dist.Work]) -> Callable[[], None]:
    """Shows ``handler`` each collective that float8comm did not issue. Returns what ends that."""
    library = torch.library.Library("c10d", "IMPL")
    for name, operator in _OPERATORS.items():
        kernel = _kernel(operator, _next_kernel(name), handler, join)
        library.impl(name, kernel, _KEY.name, with_keyset=True, allow_override=True)
    _recent_kernels.append([torch.library.get_kernel(f"c10d::{name}", _KEY) for name in _OPERATORS])
    return library._destroy


def _next_kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY.name):
        return torch.library.get_kernel(op, _KEY).call_boxed  # another tool's, which must still run
    redispatch = op._handle.redispatch_boxed
    return lambda keys, *args: redispatch(keys.remove(_KEY), *args)


def _kernel(
    operator: Operator,
    stock: Callable[..., Any],
    handler: Handler,
    join: Callable[[list[dist.Work]], dist.Work],
) -> Callable[..., Any]:
    kind, group_at, async_at, transfers_of, returns_outputs = operator

    def kernel(keys: Any, *args: Any) -> Any:
        caller = frame = sys._getframe().f_back
        while frame is not None and _module_of(frame) in _FRONT_END:
            frame = frame.f_back
        # Our own calls have chosen their format already, even where that is none.
        if frame is not None and _module_of(frame)[:11] == "float8comm.":
            return stock(keys, *args)
        group, tensors = dist.ProcessGroup.unbox(args[group_at]), args[:group_at]
        options = args[group_at + 1 :]
        (async_op,) = args[async_at : async_at + 1] or (True,)  # a default is not passed
        starts = handler(Request(kind, group, transfers_of(*tensors), options, async_op, caller))
        if starts is None:
            return stock(keys, *args)
        works: list[dist.Work] = []
        if None in starts:
            rest = [[t for t, s in zip(side, starts, strict=True) if not s] for side in tensors]
            result = stock(keys, *rest, *args[group_at:])
            works.append(dist.Work.unbox(result[1] if returns_outputs else result))
        started = (start() for start in starts if start)
        works = [work for work in (*works, *started) if work is not None]
        if works:
            work = _boxed(works[0] if async_op and len(starts) == 1 else join(works), caller)
        else:
            work = boxed_finished_work(args[0])
        return (args[0], work) if returns_outputs else work

    # Between the graphs of a compiled function, the compiler would trace this and all it calls.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def _module_of(frame: FrameType) -> str:
    return frame.f_globals["__name__"] if "__name__" in frame.f_globals else ""  # noqa: SIM401


def is_in_backend_group(request: Request) -> bool:
    """Inside ``_coalescing_manager`` NCCL may hold calls back, so nothing can be decoded yet."""
    frame = request.caller
    if frame is not None and frame.f_code.co_name == "_coalescing_manager":
        return bool(frame.f_locals["device"])
    return request.group in c10d._world.pg_coalesce_state


class _WorkKeeper(dist.ProcessGroup):
    """C++ wraps what a Python group returns in a ``Work`` that keeps the Python object alive."""

    work: dist.Work

    def barrier(self, *_: Any) -> dist.Work:  # type: ignore[override]
        return self.work


def _boxed(work: dist.Work, caller: FrameType | None) -> Any:
    """A ``Work`` written in Python loses its methods once only C++ holds it.

    One made from its future would hide errors. The keeper's never reports ``is_completed`` before
    2.16, so ``torch.distributed``'s functions get the object itself, which their frame holds.
    """
    is_registered = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()
    if caller is not None and _module_of(caller) in _FRONT_END and not is_registered:
        caller.f_locals["_float8comm_work"] = work
        return work.boxed()
    keeper = _WorkKeeper(0, 1)
    keeper.work = work
    return dist.ProcessGroup.barrier(keeper, dist.BarrierOptions()).boxed()
