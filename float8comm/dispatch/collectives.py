"""PyTorch's collectives on a ``Float8CommTensor``, which send its bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm._compat.c10d_operators import returns_to_python_from_subclass
from float8comm.blocks import Blocks, deferred, grids
from float8comm.dispatch.aten import check_writable
from float8comm.distributed.algorithms import stored
from float8comm.distributed.algorithms.stored_messages import Peers
from float8comm.distributed.collectives.arguments import check_root, reduction_factor, split_sizes
from float8comm.distributed.transport.launch import Call, launch, meter_for
from float8comm.distributed.transport.work import JoinedWork, StreamWork, finished
from float8comm.tensor import Float8CommTensor, dequantized, handles
from float8comm.tracking import Route


def _run(peers: Peers, blocks: Blocks, name: str, sizes: Any, factor: float | None) -> Blocks:
    return getattr(stored, name)(peers, blocks, *(sizes if factor is None else [factor]))


def _launch(peers: Peers, blocks: Blocks, name: str, *arguments: Any) -> Callable[[], Blocks]:
    """Returns a function that waits for the result. A compiled collective is not asynchronous."""
    results: list[Blocks] = []

    def run(call: Call) -> None:
        results.append(_run(peers._replace(call=call), blocks, name, *arguments))

    work = launch(name, peers.group, run, [], blocks[:2], async_op=not peers.is_compiled)

    def wait() -> Blocks:
        if work is not None:
            work.wait()
            for tensor in results[0][:2]:
                if not tensor.is_cpu:  # it was allocated for the side stream
                    tensor.record_stream(torch.accelerator.current_stream(tensor.device))  # type: ignore[attr-defined]
        return results[0]

    return wait


def _start(
    name: str,
    x: Float8CommTensor,
    group: dist.ProcessGroup,
    shape: Sequence[int],
    sizes: Sequence[int] = (),
    factor: float | None = None,
) -> Float8CommTensor:
    """Starts a collective of ``algorithms.stored``. The result waits for it when first used."""
    peers, blocks = Peers(group, x.dtype), x._blocks
    if _compat.is_being_traced(blocks.qdata):
        dry = _run(peers, blocks, name, sizes, factor)
        qdata, scale = _traced_in_order(*blocks, x.dtype, group.group_name, name, sizes, factor)
        return Float8CommTensor(dry._replace(qdata=qdata, scale=scale), x.dtype)
    pending = deferred.Pending(_launch(peers, blocks, name, sizes, factor))
    like = torch.empty(shape, device="meta")
    return Float8CommTensor(pending, x.dtype, _like=like, _device=x.device)


@_compat.custom_op("stored_collective")
def _traced(
    qdata: Tensor,
    scale: Tensor,
    block: Sequence[int],
    block_size_may_differ: bool,
    dtype: torch.dtype,
    group_name: str,
    name: str,
    sizes: Sequence[int],
    factor: float | None,
) -> tuple[Tensor, Tensor]:
    peers = Peers(_compat.group_named(group_name), dtype, is_compiled=True)
    blocks = Blocks(qdata, scale, tuple(block), block_size_may_differ)
    result = _launch(peers, blocks, name, sizes, factor)()
    return result.qdata.contiguous(), result.scale.contiguous()


@_traced.register_fake
def _(qdata: Tensor, scale: Tensor, block: Sequence[int], *rest: Any) -> Any:
    block_size_may_differ, dtype, group_name, *request = rest
    blocks = Blocks(qdata, scale, tuple(block), block_size_may_differ)
    dry = _run(Peers(_compat.group_named(group_name), dtype), blocks, *request)
    return qdata.new_empty(dry.qdata.shape), scale.new_empty(dry.scale.shape)


_traced_in_order = _compat.in_order(_traced)


# [Note: refusing a write]
# A rank cannot know what its peers hold, so it takes part in a collective before it refuses to
# write the result, and leaves nobody waiting. A broadcast's root refuses what a receiver would.


def _store(to: Tensor, result: Float8CommTensor) -> Tensor:
    """Writes an in-place form's ``result`` into ``to``'s memory, so that aliases see it too.

    That rounds again only where ``to`` has too few scales to hold it.
    See [Note: refusing a write].
    """
    if not isinstance(to, Float8CommTensor):
        return to.copy_(dequantized(result).view(to.shape))
    check_writable(to)
    old, shape = to._blocks, to.shape

    def store() -> Blocks:
        new = result._blocks.reshaped(shape)
        if (fitted := new.fitted_to(old)) is None:
            fitted = Blocks.quantize(new.dequantize(torch.float32), old.extents(), old.wire_dtype)
        old.qdata.copy_(fitted.qdata)
        old.scale.copy_(fitted.scale)
        return old

    # The base of a view would not know to wait.
    is_urgent = _compat.base_of(to) is not None or not deferred.is_pending(result._state)
    to._state = store() if is_urgent else deferred.Pending(store)
    return to


def _check_destination(to: Tensor, numel: int) -> None:
    if to.numel() != numel:
        raise ValueError(f"the output has {to.numel()} elements, but the result has {numel}")


# Functional collectives. Newer versions pass options at the end that do not concern the bytes.


@handles("_c10d_functional::wait_tensor")
def _wait(x: Float8CommTensor) -> Tensor:
    return x.wait()


@handles("_c10d_functional::wait_tensors")
def _wait_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_compat.functional_ops.wait_tensor(tensor) for tensor in tensors]


@handles("_c10d_functional::_wrap_tensor_autograd")
def _wrap(x: Float8CommTensor) -> Tensor:
    return torch.ops.aten.alias(x)  # it needs no AsyncCollectiveTensor to wait for it


@handles("_c10d_functional::all_gather_into_tensor")
def _all_gather(x: Float8CommTensor, size: int, group: Any, *_: Any) -> Float8CommTensor:
    group = _compat.group_named(group)
    shape = (group.size() * x.size(0), *x.shape[1:]) if x.ndim else (group.size(),)
    return _start("all_gather", x, group, shape)


@handles("_c10d_functional::reduce_scatter_tensor")
def _reduce_scatter(
    x: Float8CommTensor, op: Any, size: int, group: Any, *_: Any
) -> Float8CommTensor:
    group = _compat.group_named(group)
    factor = reduction_factor(op, group.size())
    if not x.ndim or x.size(0) % group.size():
        raise ValueError(f"cannot scatter shape {tuple(x.shape)} evenly among {group.size()} ranks")
    shape = (x.size(0) // group.size(), *x.shape[1:])
    return _start("reduce_scatter", x, group, shape, factor=factor)


@handles("_c10d_functional::all_reduce")
def _all_reduce(x: Float8CommTensor, op: Any, group: Any, *_: Any) -> Float8CommTensor:
    group = _compat.group_named(group)
    return _start("all_reduce", x, group, x.shape, factor=reduction_factor(op, group.size()))


@handles("_c10d_functional::all_to_all_single")
def _all_to_all(
    x: Float8CommTensor, received: Sequence[int], sent: Sequence[int], group: Any, *_: Any
) -> Float8CommTensor:
    group = _compat.group_named(group)
    sent = split_sizes("input_split_sizes", sent, x.shape, group.size())
    received = split_sizes("output_split_sizes", received, [sum(received)], group.size())
    return _start("all_to_all", x, group, (sum(received), *x.shape[1:]), [*sent, *received])


@handles("_c10d_functional::broadcast")
def _broadcast(x: Float8CommTensor, root: int, group: Any, *_: Any) -> Float8CommTensor:
    group = _compat.group_named(group)
    check_root(root, group.size())
    return _start("broadcast", x, group, x.shape, [root])


@handles("_c10d_functional::all_reduce_")
def _all_reduce_in_place(x: Float8CommTensor, *args: Any) -> Tensor:
    return _store(x, _all_reduce(x, *args))


@handles("_c10d_functional::broadcast_")
def _broadcast_in_place(x: Float8CommTensor, *args: Any) -> Tensor:
    return _store(x, _broadcast(x, *args))


@handles("_c10d_functional::all_gather_into_tensor_out")
def _all_gather_out(x: Float8CommTensor, size: int, group: Any, *_: Any, out: Tensor) -> Tensor:
    _check_destination(out, x.numel() * size)
    return _store(out, _all_gather(x, size, group))


@handles("_c10d_functional::reduce_scatter_tensor_out")
def _reduce_scatter_out(x: Any, op: Any, size: int, group: Any, *_: Any, out: Tensor) -> Tensor:
    _check_destination(out, x.numel() // size)
    return _store(out, _reduce_scatter(x, op, size, group))


def _coalesce(name: str, single: Any) -> None:
    @handles(f"_c10d_functional::{name}")
    def handler(tensors: Sequence[Tensor], *args: Any) -> list[Tensor]:
        if not all(isinstance(tensor, Float8CommTensor) for tensor in tensors):
            return NotImplemented
        return [single(tensor, *args) for tensor in tensors]


_coalesce("all_gather_into_tensor_coalesced", _all_gather)
_coalesce("reduce_scatter_tensor_coalesced", _reduce_scatter)
_coalesce("all_reduce_coalesced", _all_reduce)
_coalesce("all_reduce_coalesced_", _all_reduce_in_place)


@handles("_dtensor::shard_dim_alltoall")
def _shard_dim_all_to_all(
    x: Float8CommTensor, gather_dim: int, shard_dim: int, group: Any
) -> Tensor:
    ranks = _compat.group_named(group).size()
    pieces = x.chunk(ranks, shard_dim) if x.size(shard_dim) else [x] * ranks
    rows = [pieces[0].size(0)] * ranks
    received = _all_to_all(torch.cat(pieces), rows, rows, group)  # type: ignore[arg-type]
    return torch.cat(received.split(rows), gather_dim)


# In-place torch.distributed calls. These finish, or on a GPU join the current stream, before they
# return. The others are refused.


def _finished(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> Any:
    for tensor in tensors:
        if isinstance(tensor, Float8CommTensor):
            tensor.wait()
    first, device = tensors[0], tensors[0].device
    data = first._blocks.qdata if isinstance(first, Float8CommTensor) else first
    if _compat.is_being_traced(data) or device.type == "meta":
        return _compat.boxed_finished_work(list(tensors))
    if device.type == "cpu":
        work = finished(tensors)
    else:
        stream = torch.accelerator.current_stream(device)
        work = StreamWork(stream, [], tensors, group)
    return JoinedWork([work]).boxed_for(returns_to_python_from_subclass())


@handles("c10d::allreduce_")
def _c10d_all_reduce(tensors: list[Any], group: Any, op: Any, *_: Any) -> Any:
    (x,), group = tensors, dist.ProcessGroup.unbox(group)
    return tensors, _finished([_all_reduce_in_place(x, op, group)], group)


@handles("c10d::_allgather_base_", operand=1)
def _c10d_all_gather(out: Tensor, x: Float8CommTensor, group: Any, *_: Any) -> Any:
    group = dist.ProcessGroup.unbox(group)
    return out, _finished([_all_gather_out(x, group.size(), group, out=out)], group)


@handles("c10d::_reduce_scatter_base_", operand=1)
def _c10d_reduce_scatter(out: Tensor, x: Float8CommTensor, group: Any, op: Any, *_: Any) -> Any:
    group = dist.ProcessGroup.unbox(group)
    return out, _finished([_reduce_scatter_out(x, op, group.size(), group, out=out)], group)


# Loaders broadcast and scatter the root's tensors into plain ones. Neither side can know what the
# other holds, so these two send plain values.


def _writable_form(x: Float8CommTensor) -> Float8CommTensor:
    """Returns a form of the tensor that can be written to.

    DDP receives a lone weight in a flat view, which has only copies of its blocks' scales.
    """
    base = _compat.base_of(x) if x._read_only and x.is_contiguous() else None
    if isinstance(base, Float8CommTensor) and base.is_contiguous() and base.numel() == x.numel():
        x = base
    check_writable(x)
    return x


def _buffer_for(x: Tensor) -> Tensor:
    if not isinstance(x, Float8CommTensor):
        return x
    # In the order of its memory, as a plain tensor's values travel.
    return torch.empty_like(x._blocks.qdata, dtype=x.dtype)


def _keep(x: Tensor, values: Tensor) -> None:
    if isinstance(x, Float8CommTensor):
        x = _writable_form(x)
        like = x._blocks
        new = Blocks.quantize(values.view(x.shape), like.extents(), like.wire_dtype, grids.recover)
        x.copy_(Float8CommTensor(new, x.dtype))


@handles("c10d::broadcast_")
def _c10d_broadcast(tensors: list[Any], boxed: Any, root: int, *options: Any) -> Any:
    (x,), group = tensors, dist.ProcessGroup.unbox(boxed)
    is_root = group.rank() == root
    values = dequantized(x) if is_root else _buffer_for(x)
    nbytes = values.nbytes if is_root and group.size() > 1 else 0
    meter_for("broadcast", group, values.device).add(nbytes, 1.0, Route.BROADCAST)
    _compat.wait_for(torch.ops.c10d.broadcast_([values], boxed, root, *options)[1])
    if not is_root:
        _keep(x, values)
    elif isinstance(x, Float8CommTensor):
        _writable_form(x)  # see [Note: refusing a write]
    return tensors, _finished(tensors, group)


@handles("c10d::scatter_")
def _c10d_scatter(
    outputs: list[Any], inputs: list[Any], group: Any, root: int, *options: Any
) -> Any:
    (out,), pieces = outputs, [[dequantized(x).contiguous() for x in given] for given in inputs]
    values = _buffer_for(out)
    nbytes = sum(x.nbytes for given in pieces for x in given[1:])
    meter_for("scatter", dist.ProcessGroup.unbox(group), values.device).add(nbytes, 1.0, Route.EVEN)
    _compat.wait_for(torch.ops.c10d.scatter_([values], pieces, group, root, *options)[1])
    _keep(out, values)
    return outputs, _finished(outputs, dist.ProcessGroup.unbox(group))
