"""Out-of-place collectives that are differentiable and compile, with a compressed backward.

They take the arguments of PyTorch's functional collectives, plus ``format`` for the forward
direction and ``grad_format`` for the backward. ``None`` leaves a direction uncompressed. A
``Float8CommTensor`` goes forward as the bytes it holds, whatever ``format`` is. In any other tensor
the rows are tokens, and share no scale.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from float8comm import _compat, switch
from float8comm.distributed.collectives import operators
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

_REPLICATE, _UNCHANGED = -1, -2  # beside a shard's dimension, so that the compiler can pass them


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
    forward = "all_gather", dim, self.size(dim) * _compat.group_size(name), name, name_of(format)
    backward = "reduce_scatter", dim, "sum", name, name_of(grad_format)
    return _collective(self, forward, backward)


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
    op = reduceOp.lower()
    forward = "reduce_scatter", dim, op, name, name_of(format)
    backward = "all_gather", dim, size, name, name_of(grad_format)
    return _collective(self, forward, backward, grad_divisor=ranks if op == "avg" else 1)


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
    call = "all_reduce", reduceOp.lower(), _compat.group_name(group, tag)
    return _collective(self, (*call, name_of(format)), (*call, name_of(grad_format)))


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
    forward = "all_to_all", received, sent, name, name_of(format)
    backward = "all_to_all", sent, received, name, name_of(grad_format)
    return _collective(self, forward, backward)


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
    forward, backward = [name_of(format)] * 2, [name_of(grad_format)] * 2
    return move(self, placements, forward, backward, forward_dtype, backward_dtype)


def move(
    x: DTensor,
    placements: Sequence[Placement],
    formats: Sequence[str],
    grad_formats: Sequence[str],
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> DTensor:
    """Redistributes. Each direction names a format for gathers, and then one for reductions."""
    targets = []
    for source, target in zip(x.placements, placements, strict=True):
        if source == target:
            targets.append(_UNCHANGED)
        elif isinstance(target, Replicate):
            targets.append(_REPLICATE)
        elif type(target) is Shard and -x.ndim <= target.dim < x.ndim:
            targets.append(target.dim % x.ndim)
        else:
            raise ValueError(
                f"cannot redistribute a tensor of shape {tuple(x.shape)} from {source!r} to "
                f"{target!r}; the target must be Replicate() or a Shard of one of its dimensions"
            )
    return _redistribute(x, targets, formats, grad_formats, forward_dtype, backward_dtype)


# Dynamo would trace a backward with a gradient placed like the output. The compiler's next stage
# traces it with the real one, which is often Partial. So Dynamo passes these two functions on
# whole, and they take only tensors, numbers and names.


@torch.compiler.allow_in_graph
def _collective(
    x: Tensor, forward: Sequence[Any], backward: Sequence[Any], grad_divisor: int = 1
) -> Tensor:
    """Each direction is the name of a function in ``operators``, and its further arguments."""

    def run(call: Sequence[Any], divisor: int, tensor: Tensor) -> Tensor:
        name, *args = call
        result = getattr(operators, name)(tensor, *args)
        return result if divisor == 1 else result / divisor

    return _Pair.apply(x, partial(run, forward, 1), partial(run, backward, grad_divisor))


@torch.compiler.allow_in_graph
def _redistribute(
    x: DTensor,
    targets: Sequence[int],
    formats: Sequence[str],
    grad_formats: Sequence[str],
    forward_dtype: torch.dtype | None,
    backward_dtype: torch.dtype | None,
) -> DTensor:
    placements = tuple(
        source if code == _UNCHANGED else Replicate() if code == _REPLICATE else Shard(code)
        for source, code in zip(x.placements, targets, strict=True)
    )
    # The gradient of each term of a sum is the whole gradient.
    grad_placements = tuple(Replicate() if p.is_partial() else p for p in x.placements)
    dtype = forward_dtype or x.dtype
    forward = partial(_moved, placements, formats, dtype, dtype)
    backward = partial(_moved, grad_placements, grad_formats, backward_dtype or x.dtype, x.dtype)
    return _Pair.apply(x, forward, backward)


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


def _moved(
    placements: tuple[Placement, ...],
    formats: Sequence[str],
    sent_as: torch.dtype,
    dtype: torch.dtype,
    x: DTensor,
) -> DTensor:
    mesh, current = x.device_mesh, list(x.placements)
    steps = list(_steps(x.placements, placements))
    local = _compat.awaited(_compat.local_tensor(x)).detach().to(sent_as)
    coordinate = mesh.get_coordinate()
    for axis, target in steps if coordinate is not None else ():
        source, size = current[axis], 0
        if isinstance(source, Shard):
            size = x.size(source.dim)
            for outer in range(axis):
                if current[outer] == source:
                    size = operators.shard_size(size, mesh.size(outer), coordinate[outer])  # type: ignore[index]
        local = _compat.with_mask_applied(source, local)
        if mesh.size(axis) > 1:
            group = _compat.group_name((mesh, axis))
            local = _step(local, source, target, size, group, *formats)
        current[axis] = target
    return _compat.dtensor_like(x, local.to(dtype), placements)


def _steps(
    sources: Sequence[Placement], targets: Sequence[Placement]
) -> Iterator[tuple[int, Placement]]:
    """Yields the changes, of one mesh dimension at a time."""
    if sources == targets:
        return
    current = list(sources)
    for source, target in zip(sources, targets, strict=True):
        _check_movable(source, changes=source != target)
    # A shard of a shard must be undone before the outer one changes.
    for axis, source in reversed(list(enumerate(sources))):
        outer = zip(sources[:axis], targets[:axis], strict=True)
        if source.is_shard() and any((old == source) != (new == source) for old, new in outer):
            current[axis] = Replicate()
            yield axis, current[axis]
    for axis, target in enumerate(targets):
        if current[axis] != target:
            yield axis, target


def _check_movable(placement: Placement, *, changes: bool) -> None:
    if isinstance(placement, Partial):
        if changes:
            reduction_factor(_compat.partial_op(placement), 1)
    elif type(placement) not in (Shard, Replicate):
        raise ValueError(
            f"cannot compress a redistribution from {placement!r}; use DTensor.redistribute"
        )


def _step(
    x: Tensor,
    source: Placement,
    target: Placement,
    size: int,
    group: str,
    gather_format: str,
    reduce_format: str,
) -> Tensor:
    match source, target:
        case Partial(reduce_op=op), Shard(dim=dim):
            return operators.reduce_scatter(x, dim, op, group, reduce_format)
        case Partial(reduce_op=op), _:
            return operators.all_reduce(x, op, group, reduce_format)
        case Shard(dim=dim), Shard(dim=new_dim):
            return operators.reshard(x, dim, size, new_dim, group, gather_format)
        case Shard(dim=dim), _:
            return operators.all_gather(x, dim, size, group, gather_format)
    assert isinstance(target, Shard)
    return operators.own_shard(x, target.dim, group)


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
