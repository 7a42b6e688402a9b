"""The drop-in calls inside ``torch.compile``: an operator of ``operators.py``, and then a copy.

What no operator can express, such as a ``Work``, breaks the graph and runs as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.distributed.collectives.arguments import group_rank
from float8comm.format import WireFormat, check_format, name_of


def fits_in_graph(group: Any, async_op: bool, op: Any = dist.ReduceOp.SUM) -> bool:
    is_member = not isinstance(group, int)
    return is_member and not async_op and op_name(op) in ("sum", "avg")


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def op_name(op: Any) -> str:
    """Returns an op's name, since not every Dynamo compares ops, or recompiles for another."""
    return getattr(op, "name", "").lower()


def group_name(group: Any) -> str:
    return _compat.group_name(dist.group.WORLD if group is None else group)


@torch.compiler.assume_constant_result
def root(group: str, src: int | None, group_src: int | None) -> int:
    return group_rank("src", _compat.group_named(group), src, group_src)


def run(
    name: str,
    outputs: Sequence[Tensor],
    x: Tensor,
    *args: Any,
    group: Any,
    format: WireFormat | None,
) -> None:
    """Shares the operator's result equally among ``outputs``. As ever, autograd sees nothing."""
    check_format("format", format)
    result = _operator(name, x.detach(), *args, group_name(group), name_of(format))
    for out, piece in zip(
        outputs, result.view(len(outputs), result.numel() // len(outputs)), strict=True
    ):
        out.detach().copy_(piece.view(out.shape))


@torch.compiler.allow_in_graph
def _operator(name: str, x: Tensor, *args: Any) -> Tensor:
    return _compat.call_once(getattr(torch.ops.float8comm, name), _compat.awaited(x), *args)
