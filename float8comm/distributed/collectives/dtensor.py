"""``DTensor.redistribute`` with compressed collectives, forward and backward."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from float8comm import _compat, switch
from float8comm.distributed.collectives import operators
from float8comm.distributed.collectives.arguments import reduction_factor
from float8comm.format import WireFormat, name_of

_REPLICATE, _UNCHANGED = -1, -2  # beside a shard's dimension, so that the compiler can pass them


class Direction(NamedTuple):
    """How the forward or the backward travels."""

    gather_format: WireFormat | None  # for all-gather and all-to-all
    reduce_format: WireFormat | None
    dtype: torch.dtype | None = None


def redistribute(
    x: DTensor, placements: Sequence[Placement], forward: Direction, backward: Direction
) -> DTensor:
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
    names = [name_of(format) for format in (*forward[:2], *backward[:2])]
    return _apply(x, targets, names, forward.dtype, backward.dtype)


# Dynamo would trace the backward with a gradient placed like the output. The compiler's next stage
# traces it with the real one, which is often Partial.
@torch.compiler.allow_in_graph
def _apply(x: DTensor, targets: Sequence[int], *options: Any) -> DTensor:
    placements = tuple(
        source if code == _UNCHANGED else Replicate() if code == _REPLICATE else Shard(code)
        for source, code in zip(x.placements, targets, strict=True)
    )
    return _Redistribute.apply(x, placements, *options)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: DTensor,
        placements: tuple[Placement, ...],
        formats: Sequence[str],
        dtype: torch.dtype | None,
        backward_dtype: torch.dtype | None,
    ) -> DTensor:
        # The gradient of each term of a sum is the whole gradient.
        ctx.placements = tuple(Replicate() if p.is_partial() else p for p in x.placements)
        ctx.formats, ctx.dtype, ctx.backward_dtype = formats[2:], x.dtype, backward_dtype
        dtype = dtype or x.dtype
        with switch.as_in_forward():
            return _moved(x, placements, formats[:2], dtype, dtype)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor | None, ...]:
        sent_as = ctx.backward_dtype or ctx.dtype
        return _moved(grad, ctx.placements, ctx.formats, sent_as, ctx.dtype), *[None] * 4


def _moved(
    x: DTensor,
    placements: tuple[Placement, ...],
    formats: Sequence[str],
    sent_as: torch.dtype,
    dtype: torch.dtype,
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
    """Changes of one mesh dimension at a time."""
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
