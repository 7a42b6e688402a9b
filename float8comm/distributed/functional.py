"""Out-of-place collectives that are differentiable and compile, with a compressed backward.

They take the arguments of PyTorch's functional collectives, plus ``format`` for the forward
direction and ``grad_format`` for the backward. ``None`` leaves a direction uncompressed. A
``Float8CommTensor`` goes forward as the bytes it holds, whatever ``format`` is. In any other tensor
the rows are tokens, and share no scale.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from float8comm import _compat, switch
from float8comm.distributed.collectives import dtensor, operators
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    reduction_factor,
    split_sizes,
)
from float8comm.format import WireFormat, check_compressible, check_format, name_of

__all__ = [
    "all_gather_tensor",
    "all_reduce",
    "all_to_all_single",
    "redistribute",
    "reduce_scatter_tensor",
]


def all_gather_tensor(
    self: Tensor,
    gather_dim: int,
    group: Any,
    tag: str = "",
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    grad_format: WireFormat | None = DEFAULT_FORMAT,
) -> Tensor:
    """Joins every rank's tensor along ``gather_dim``. The backward is a reduce-scatter.

    Args:
        self: this rank's part.
        gather_dim: the dimension to join along.
        group: a process group, a mesh, ``(mesh, dimension)`` or a list of ranks.
        tag: names the group, where that is a list of ranks.
        format: for the forward; ``None`` for no compression.
        grad_format: likewise for the backward.

    Raises:
        TypeError: the tensor is a DTensor, or is not fp32, bf16 or fp16.
        ValueError: the dimension is out of range.
    """
    _check(self, format, grad_format)
    name, dim = _compat.group_name(group, tag), _dimension("gather_dim", gather_dim, self)
    return _all_gather(self, dim, name, name_of(format), name_of(grad_format))


def reduce_scatter_tensor(
    self: Tensor,
    reduceOp: str,
    scatter_dim: int,
    group: Any,
    tag: str = "",
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    grad_format: WireFormat | None = DEFAULT_FORMAT,
) -> Tensor:
    """Returns this rank's share of the ``"sum"`` or ``"avg"``. The backward is an all-gather.

    Args:
        self: this rank's term.
        reduceOp: ``"sum"`` or ``"avg"``.
        scatter_dim: the dimension to share out.
        group: a process group, a mesh, ``(mesh, dimension)`` or a list of ranks.
        tag: names the group, where that is a list of ranks.
        format: for the forward; ``None`` for no compression.
        grad_format: likewise for the backward.

    Raises:
        TypeError: the tensor is a DTensor, or is not fp32, bf16 or fp16.
        ValueError: the op is another, or the ranks do not divide the dimension.
    """
    _check(self, format, grad_format)
    name, dim = _compat.group_name(group, tag), _dimension("scatter_dim", scatter_dim, self)
    ranks, size = _compat.group_size(name), self.size(dim)
    reduction_factor(reduceOp, ranks)
    if size % ranks:
        raise ValueError(f"dimension {dim} has size {size}, which {ranks} ranks do not divide")
    return _reduce_scatter(self, dim, reduceOp.lower(), name, name_of(format), name_of(grad_format))


def all_reduce(
    self: Tensor,
    reduceOp: str,
    group: Any,
    tag: str = "",
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    grad_format: WireFormat | None = DEFAULT_FORMAT,
) -> Tensor:
    """Returns the ``"sum"`` or ``"avg"`` over the ranks. The backward is the same all-reduce.

    Args:
        self: this rank's term.
        reduceOp: ``"sum"`` or ``"avg"``.
        group: a process group, a mesh, ``(mesh, dimension)`` or a list of ranks.
        tag: names the group, where that is a list of ranks.
        format: for the forward; ``None`` for no compression.
        grad_format: likewise for the backward.

    Raises:
        TypeError: the tensor is a DTensor, or is not fp32, bf16 or fp16.
        ValueError: the op is another.
    """
    _check(self, format, grad_format)
    reduction_factor(reduceOp, 1)
    name = _compat.group_name(group, tag)
    return _all_reduce(self, reduceOp.lower(), name, name_of(format), name_of(grad_format))


def all_to_all_single(
    self: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: Any,
    tag: str = "",
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    grad_format: WireFormat | None = DEFAULT_FORMAT,
) -> Tensor:
    """Exchanges runs of rows, which may be uneven or empty. The backward sends them back.

    Args:
        self: a run of rows for each rank.
        output_split_sizes: the rows from each rank; even if ``None``.
        input_split_sizes: the rows to each rank; even if ``None``.
        group: a process group, a mesh, ``(mesh, dimension)`` or a list of ranks.
        tag: names the group, where that is a list of ranks.
        format: for the forward; ``None`` for no compression.
        grad_format: likewise for the backward.

    Raises:
        TypeError: the tensor is a DTensor, or is not fp32, bf16 or fp16.
        ValueError: the splits do not fit the tensor or the group.
    """
    _check(self, format, grad_format)
    name = _compat.group_name(group, tag)
    ranks = _compat.group_size(name)
    sent = split_sizes("input_split_sizes", input_split_sizes, self.shape, ranks)
    rows = self.shape if output_split_sizes is None else [sum(output_split_sizes)]
    received = split_sizes("output_split_sizes", output_split_sizes, rows, ranks)
    return _all_to_all(self, received, sent, name, name_of(format), name_of(grad_format))


def redistribute(
    self: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    format: WireFormat | None = DEFAULT_FORMAT,
    grad_format: WireFormat | None = DEFAULT_FORMAT,
) -> DTensor:
    """Does what ``DTensor.redistribute`` does, among ``Shard``, ``Replicate`` and ``Partial``.

    Args:
        self: the DTensor.
        device_mesh: its own, or ``None``.
        placements: one for each of the mesh's dimensions.
        async_op: accepted for PyTorch's sake; the result is always ready.
        forward_dtype: cast to this first.
        backward_dtype: cast the gradient to this before it travels.
        format: for the forward; ``None`` for no compression.
        grad_format: likewise for the backward.

    Raises:
        TypeError: it is not a DTensor of fp32, bf16 or fp16.
        ValueError: the mesh is another, or a placement cannot be reached.
    """
    if not isinstance(self, DTensor):
        raise TypeError(f"redistribute takes a DTensor, got {type(self).__name__}")
    _check_formats(self, format, grad_format)
    if device_mesh is not None and device_mesh != self.device_mesh:
        raise ValueError("redistribute cannot move a DTensor to another mesh")
    if placements is None or len(placements) != self.device_mesh.ndim:
        raise ValueError(
            f"placements={placements} must have one entry for each of the mesh's "
            f"{self.device_mesh.ndim} dimensions"
        )
    forward = dtensor.Direction(format, format, forward_dtype)
    backward = dtensor.Direction(grad_format, grad_format, backward_dtype)
    return dtensor.redistribute(self, placements, forward, backward)


# Dynamo passes these on whole, so they take only tensors, numbers and names.


@torch.compiler.allow_in_graph
def _all_gather(x: Tensor, dim: int, group: str, format: str, grad_format: str) -> Tensor:
    size = x.size(dim) * _compat.group_size(group)
    return _Pair.apply(
        x,
        partial(operators.all_gather, dim=dim, size=size, group=group, format=format),
        partial(operators.reduce_scatter, dim=dim, op="sum", group=group, format=grad_format),
    )


@torch.compiler.allow_in_graph
def _reduce_scatter(
    x: Tensor, dim: int, op: str, group: str, format: str, grad_format: str
) -> Tensor:
    size = x.size(dim)

    def backward(grad: Tensor) -> Tensor:
        whole = operators.all_gather(grad, dim, size, group, grad_format)
        return whole / _compat.group_size(group) if op == "avg" else whole

    forward = partial(operators.reduce_scatter, dim=dim, op=op, group=group, format=format)
    return _Pair.apply(x, forward, backward)


@torch.compiler.allow_in_graph
def _all_reduce(x: Tensor, op: str, group: str, format: str, grad_format: str) -> Tensor:
    reduce = partial(operators.all_reduce, op=op, group=group)
    return _Pair.apply(x, partial(reduce, format=format), partial(reduce, format=grad_format))


@torch.compiler.allow_in_graph
def _all_to_all(
    x: Tensor, received: list[int], sent: list[int], group: str, format: str, grad_format: str
) -> Tensor:
    return _Pair.apply(
        x,
        partial(operators.all_to_all, received=received, sent=sent, group=group, format=format),
        partial(
            operators.all_to_all, received=sent, sent=received, group=group, format=grad_format
        ),
    )


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.collective = backward
        with switch.as_in_forward():
            return forward(_compat.awaited(x))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(_compat.awaited(grad)), None, None


def _check(tensor: Tensor, format: object, grad_format: object) -> None:
    if isinstance(tensor, DTensor):
        raise TypeError("the tensor is a DTensor; use redistribute, or pass its to_local()")
    _check_formats(tensor, format, grad_format)


def _check_formats(tensor: Tensor, format: object, grad_format: object) -> None:
    check_format("format", format)
    check_format("grad_format", grad_format)
    if format is not None or (grad_format is not None and tensor.requires_grad):
        check_compressible("the tensor", tensor)


def _dimension(name: str, dim: int, tensor: Tensor) -> int:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"{name}={dim} is out of range for shape {tuple(tensor.shape)}")
    return dim % tensor.ndim
