"""Stands in front of the ``c10d`` operators, through which every collective of PyTorch passes.

A process group that could wrap another, for all who hold that other, would replace this file.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.functions import CollectiveFunctionRewriteVariable
from torch.distributed import distributed_c10d as c10d

from float8comm._compat.callers import calls_a_group, frames
from float8comm._compat.patches import override

# The one key that no mode or guard leaves out. Subclasses and fake tensors have had their turn.
_KEY = torch.DispatchKey.BackendSelect
_HELD_BY_A_MODULE = "_dynamo_static_input_type"

# [Note: overrides that stay]
# Readers of PyTorch's dispatch table take no lock, so any change to it can fail a collective that
# another thread is starting, as a background save does. So an override is installed once, at first
# need, and from then on passes through whatever does not concern it.
_libraries: list[torch.library.Library] = []

_registers_works = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input

_coalescing_groups: set[dist.ProcessGroup] = set()

_Tensors = tuple[list[Tensor], list[Tensor]]  # the outputs and the inputs of one collective


class Operator(NamedTuple):
    kind: str
    group_at: int  # the tensors come before it, and the reduce op, root or splits right after
    async_at: int
    tensors: Callable[..., list[_Tensors]]  # of each collective, from the tensor arguments
    options: tuple[str, ...] = ()  # names for the arguments after the group
    is_listed: bool = False
    is_coalesced: bool = False
    returns_outputs: bool = True

    def read(self, args: Sequence[Any]) -> tuple[dist.ProcessGroup, bool, dict[str, Any]]:
        """Returns a call's group, whether it is asynchronous, and its options."""
        (async_op,) = args[self.async_at : self.async_at + 1] or (True,)  # a default is not passed
        options = dict(zip(self.options, args[self.group_at + 1 :], strict=False))
        return dist.ProcessGroup.unbox(args[self.group_at]), async_op, options

    def selected(self, args: Sequence[Any], indices: list[int]) -> list[Any]:
        """Returns the arguments of a coalesced call, for only these of its collectives."""
        tensors = [[side[index] for index in indices] for side in args[: self.group_at]]
        return [*tensors, *args[self.group_at :]]

    def work_in(self, result: Any) -> dist.Work | None:
        boxed = result[1] if self.returns_outputs else result
        return None if boxed is None else dist.Work.unbox(boxed)


def _in_place(tensors: list[Tensor]) -> list[_Tensors]:
    return [(same := [tensor], same) for tensor in tensors]


def _single(output: Tensor, input: Tensor) -> list[_Tensors]:
    return [([output], [input])]


def _listed(outputs: list[Tensor], inputs: list[Tensor]) -> list[_Tensors]:
    return [(outputs, inputs)]


def _paired(outputs: list[Any], inputs: list[Any]) -> list[_Tensors]:
    return [
        (out if type(out) is list else [out], x if type(x) is list else [x])
        for out, x in zip(outputs, inputs, strict=True)
    ]


_OP, _SPLITS = ("op",), ("output_splits", "input_splits")
_coalesced = partial(Operator, is_coalesced=True, returns_outputs=False)
_OPERATORS = {
    "allreduce_": Operator("all_reduce", 1, 4, _in_place, _OP),
    "allreduce_coalesced_": _coalesced("all_reduce", 1, 3, _in_place, _OP),
    "allgather_": Operator("all_gather", 2, 3, _paired, is_listed=True),
    "_allgather_base_": Operator("all_gather", 2, 3, _single),
    "allgather_into_tensor_coalesced_": _coalesced("all_gather", 2, 3, _paired),
    "reduce_scatter_": Operator("reduce_scatter", 2, 4, _paired, _OP, is_listed=True),
    "_reduce_scatter_base_": Operator("reduce_scatter", 2, 4, _single, _OP),
    "reduce_scatter_tensor_coalesced_": _coalesced("reduce_scatter", 2, 4, _paired, _OP),
    "alltoall_": Operator("all_to_all", 2, 3, _listed, is_listed=True),
    "alltoall_base_": Operator("all_to_all", 2, 5, _single, _SPLITS, returns_outputs=False),
    "broadcast_": Operator("broadcast", 1, 4, _in_place, ("group_src",)),
}


def intercept(kernel: Callable[..., Any]) -> None:
    """Sends each call to ``kernel(operator, stock, keys, *args)``. ``stock`` takes the rest."""
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name, operator in _OPERATORS.items():
        bound = partial(kernel, operator, _next_kernel(name))
        library.impl(name, bound, _KEY.name, with_keyset=True, allow_override=True)


def _next_kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY.name):
        return torch.library.get_kernel(op, _KEY).call_boxed  # another tool's, which must still run
    redispatch = op._handle.redispatch_boxed
    return lambda keys, *args: redispatch(keys.remove(_KEY), *args)


def watch_coalescing() -> None:
    """Notes which groups' backends are coalescing, since none can be asked."""
    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    def start_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)  # which raises if the backend cannot
        _coalescing_groups.add(group)

    def end_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> dist.Work:
        _coalescing_groups.discard(group)
        return end(group, *args, **kwargs)

    override(dist.ProcessGroup, "_start_coalescing", start_coalescing)
    override(dist.ProcessGroup, "_end_coalescing", end_coalescing)


def redirect_traced_calls(
    choose: Callable[[str, list[Tensor], list[Tensor]], partial[Any] | None],
) -> None:
    """Lets ``choose`` replace an in-place call that Dynamo would rewrite as a functional one.

    It gets the call's name, its fake tensors, and those of the modules' parameters and buffers.
    """
    stock = CollectiveFunctionRewriteVariable.call_function

    def call_function(call: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given = signature(call.fn).bind(*args, **kwargs).arguments
        is_async = "async_op" in given and given["async_op"].as_python_constant()
        op = getattr(given.get("op"), "value", dist.ReduceOp.SUM)
        if not is_async and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            lists = (
                v.items if isinstance(v, variables.ListVariable) else [v] for v in given.values()
            )
            nodes = [v.as_proxy().node for vs in lists for v in vs if v.is_tensor()]
            inputs = tx.output.root_tracer.graph.find_nodes(op="placeholder")
            held = [n for n in inputs if n.meta.get("tensor_dict", {}).get(_HELD_BY_A_MODULE)]
            fakes = ([node.meta["example_value"] for node in some] for some in (nodes, held))
            if chosen := choose(call.fn.__name__, *fakes):
                function, create = chosen.func, variables.ConstantVariable.create
                source = AttrSource(tx.import_source(function.__module__), function.__name__)
                kwargs = kwargs | {name: create(value) for name, value in chosen.keywords.items()}
                other = variables.UserFunctionVariable(function, source=source)
                return other.call_function(tx, args, kwargs)
        return stock(call, tx, args, kwargs)

    override(CollectiveFunctionRewriteVariable, "call_function", call_function)


def is_coalescing(group: dist.ProcessGroup) -> bool:
    """Returns whether the backend may be holding calls back.

    NCCL does inside ``_coalescing_manager``, so nothing can be decoded yet.
    """
    return group in _coalescing_groups or group in c10d._world.pg_coalesce_state


def returns_to_python(caller: FrameType | None) -> bool:
    """Returns whether this frame will get an operator's work, which C++ does not keep for it."""
    return calls_a_group(caller) and not _registers_works()


def returns_to_python_from_subclass() -> bool:
    """Returns whether Python made the call that a subclass's ``__torch_dispatch__`` is handling."""
    caller = next(f for f in frames() if f.f_code.co_name == "__torch_dispatch__").f_back
    is_python = calls_a_group(caller) or (caller is not None and caller.f_globals is vars(c10d))
    return is_python and not _registers_works()
