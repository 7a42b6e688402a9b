"""Stands in front of the ``c10d`` operators, through which every collective of PyTorch passes.

A process group that could wrap another, for all who hold that other, would replace this file.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d as c10d

from float8comm._compat.callers import calls_a_group
from float8comm._compat.groups import boxed_finished_work, boxed_work

# The one key that no mode or guard leaves out. Subclasses and fake tensors have had their turn.
_KEY = torch.DispatchKey.BackendSelect

# [Note: overrides that stay]
# Readers of PyTorch's dispatch table take no lock, so any change to it can fail a collective that
# another thread is starting, as a background save does. So an override is installed once, at first
# need, and from then on passes through whatever does not concern it.
_libraries: list[torch.library.Library] = []

_registers_works = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input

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
    returns_to_python: bool  # whether it has a work, which C++ will not keep for itself
    is_coalesced: bool = False

    @property
    def is_separable(self) -> bool:
        """Whether each transfer is a collective of its own.

        A call that is not coalesced takes several tensors for the terms or shards of further ranks.
        """
        return self.is_coalesced or len(self.transfers) == 1


Start = Callable[[], dist.Work | None]


class Interceptor(Protocol):
    def is_watching(self) -> bool:
        """Returns whether it wants to see the call that this thread is making."""

    def plan(self, request: Request) -> list[Start | None]:
        """Returns, for each transfer, what starts it in PyTorch's place, or else ``None``."""

    def after_exact(self, request: Request, work: dist.Work) -> None:
        """Follows a call that PyTorch has started, and whose work goes to Python."""

    def join(self, request: Request, works: list[dist.Work]) -> tuple[dist.Work, bool]:
        """Returns one work for these, and whether the interceptor keeps it alive."""


def intercept(interceptor: Interceptor) -> None:
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name, operator in _OPERATORS.items():
        kernel = _kernel(operator, "coalesced" in name, _next_kernel(name), interceptor)
        library.impl(name, kernel, _KEY.name, with_keyset=True, allow_override=True)


def _next_kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY.name):
        return torch.library.get_kernel(op, _KEY).call_boxed  # another tool's, which must still run
    redispatch = op._handle.redispatch_boxed
    return lambda keys, *args: redispatch(keys.remove(_KEY), *args)


def _kernel(
    operator: Operator, is_coalesced: bool, stock: Callable[..., Any], interceptor: Interceptor
) -> Callable[..., Any]:
    kind, group_at, async_at, transfers_of, returns_outputs = operator

    def work_in(result: Any) -> dist.Work | None:
        boxed = result[1] if returns_outputs else result
        return None if boxed is None else dist.Work.unbox(boxed)

    def kernel(keys: Any, *args: Any) -> Any:
        if not interceptor.is_watching():
            return stock(keys, *args)
        group, tensors = dist.ProcessGroup.unbox(args[group_at]), args[:group_at]
        (async_op,) = args[async_at : async_at + 1] or (True,)  # a default is not passed
        caller = sys._getframe().f_back
        how = async_op, caller, async_op and calls_a_group(caller) and not _registers_works()
        transfers = transfers_of(*tensors)
        request = Request(kind, group, transfers, args[group_at + 1 :], *how, is_coalesced)
        starts = interceptor.plan(request)
        if not any(starts):
            result = stock(keys, *args)
            if request.returns_to_python and (work := work_in(result)) is not None:
                interceptor.after_exact(request, work)
            return result
        started = []
        if None in starts:
            rest = [[t for t, s in zip(side, starts, strict=True) if not s] for side in tensors]
            started.append(work_in(stock(keys, *rest, *args[group_at:])))
        started += [start() for start in starts if start]
        if works := [work for work in started if work is not None]:
            boxed = boxed_work(*interceptor.join(request, works))
        else:
            boxed = boxed_finished_work(args[0])
        return (args[0], boxed) if returns_outputs else boxed

    # Between the graphs of a compiled function, the compiler would trace this and all it calls.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def is_in_backend_group(request: Request) -> bool:
    """Returns whether the backend may be holding calls back.

    NCCL does inside ``_coalescing_manager``, so nothing can be decoded yet.
    """
    frame = request.caller
    if frame is not None and frame.f_code.co_name == "_coalescing_manager":
        return bool(frame.f_locals["device"])
    return request.group in c10d._world.pg_coalesce_state


def returns_to_python_from_subclass() -> bool:
    """Returns whether Python made the call that a subclass's ``__torch_dispatch__`` is handling."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    caller = frame.f_back
    is_python = calls_a_group(caller) or (caller is not None and caller.f_globals is vars(c10d))
    return is_python and not _registers_works()
