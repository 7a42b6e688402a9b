"""The three forms of each drop-in collective: traced, exact and compressed."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work
from torchao.quantization import PerRow

from float8comm import _compat
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives import staging, traced
from float8comm.distributed.collectives.arguments import (
    check_own_run,
    check_whole,
    compressible,
    group_rank,
    one_for_each_rank,
    split_sizes,
)
from float8comm.distributed.transport.agreement import check_same, check_splits, is_debugging
from float8comm.distributed.transport.state import sending_exact
from float8comm.format import WireFormat
from float8comm.tracking import all_reduce_bytes

Splits = Sequence[int] | None


class Collective:
    """A namespace for one collective's forms. Each ends with the arguments of the public call."""

    name: ClassVar[str]
    part_index: ClassVar[int] = 0  # which of those arguments is one rank's part
    has_equal_parts: ClassVar[bool] = True
    can_be_traced: ClassVar[bool] = True

    traced: ClassVar[Callable[..., None]]  # puts an operator in the compiler's graph
    exact: ClassVar[Callable[..., Work | None]]  # calls PyTorch's own, and counts its bytes
    compressed: ClassVar[Callable[..., Work | None]]  # checks the tensors, and starts ours


class AllGather(Collective):
    name, part_index = "all_gather", 1

    @staticmethod
    def traced(group: Any, format: WireFormat | None, out: Tensor, own: Tensor) -> None:
        traced.run("all_gather", [out], own[None], group=group, format=format)

    @staticmethod
    def exact(group: ProcessGroup, async_op: bool, out: Tensor, own: Tensor) -> Work | None:
        with sending_exact("all_gather", own.nbytes * (group.size() - 1)):
            return _compat.all_gather_single(out, own, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup, async_op: bool, format: WireFormat, out: Tensor, own: Tensor
    ) -> Work | None:
        own, out = compressible("input_tensor", own), compressible("output_tensor", out)
        check_whole("output_tensor", out, own, group.size())
        return staging.all_gather([out], own, group, async_op, format)


class AllGatherList(Collective):
    name, part_index = "all_gather", 1

    @staticmethod
    def traced(group: Any, format: WireFormat | None, outputs: list[Tensor], own: Tensor) -> None:
        traced.run("all_gather", outputs, own[None], group=group, format=format)

    @staticmethod
    def exact(
        group: ProcessGroup, async_op: bool, outputs: list[Tensor], own: Tensor
    ) -> Work | None:
        with sending_exact("all_gather", own.nbytes * (group.size() - 1)):
            return dist.all_gather(outputs, own, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup, async_op: bool, format: WireFormat, outputs: list[Tensor], own: Tensor
    ) -> Work | None:
        own = compressible("tensor", own)
        outputs = one_for_each_rank("tensor_list", outputs, group.size(), own)
        return staging.all_gather(outputs, own, group, async_op, format)


class ReduceScatter(Collective):
    name = "reduce_scatter"

    @staticmethod
    def traced(group: Any, format: WireFormat | None, out: Tensor, parts: Tensor, op: Any) -> None:
        parts = parts.reshape(_compat.group_size(traced.group_name(group)), *out.shape)
        traced.run("reduce_scatter", [out], parts, traced.op_name(op), group=group, format=format)

    @staticmethod
    def exact(
        group: ProcessGroup, async_op: bool, out: Tensor, parts: Tensor, op: Any
    ) -> Work | None:
        with sending_exact("reduce_scatter", out.nbytes * (group.size() - 1)):
            return _compat.reduce_scatter_single(out, parts, op, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup, async_op: bool, format: WireFormat, out: Tensor, parts: Tensor, op: Any
    ) -> Work | None:
        parts, out = compressible("input", parts), compressible("output", out)
        check_whole("input", parts, out, group.size())
        return staging.reduce_scatter(out, [parts], op, group, async_op, format)


class ReduceScatterList(Collective):
    name = "reduce_scatter"

    @staticmethod
    def traced(
        group: Any, format: WireFormat | None, out: Tensor, parts: list[Tensor], op: Any
    ) -> None:
        ReduceScatter.traced(group, format, out, torch.stack(parts), op)

    @staticmethod
    def exact(
        group: ProcessGroup, async_op: bool, out: Tensor, parts: list[Tensor], op: Any
    ) -> Work | None:
        with sending_exact("reduce_scatter", out.nbytes * (group.size() - 1)):
            return dist.reduce_scatter(out, parts, op, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup,
        async_op: bool,
        format: WireFormat,
        out: Tensor,
        parts: list[Tensor],
        op: Any,
    ) -> Work | None:
        out = compressible("output", out)
        parts = one_for_each_rank("input_list", parts, group.size(), out)
        return staging.reduce_scatter(out, parts, op, group, async_op, format)


class AllReduce(Collective):
    name = "all_reduce"

    @staticmethod
    def traced(group: Any, format: WireFormat | None, tensor: Tensor, op: Any) -> None:
        traced.run("all_reduce", [tensor], tensor, traced.op_name(op), group=group, format=format)

    @staticmethod
    def exact(group: ProcessGroup, async_op: bool, tensor: Tensor, op: Any) -> Work | None:
        with sending_exact("all_reduce", all_reduce_bytes(tensor.nbytes, group.size())):
            return dist.all_reduce(tensor, op, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup, async_op: bool, format: WireFormat, tensor: Tensor, op: Any
    ) -> Work | None:
        return staging.all_reduce(compressible("tensor", tensor), None, op, group, async_op, format)


class AllToAll(Collective):
    name, part_index, has_equal_parts = "all_to_all", 1, False

    @staticmethod
    def traced(
        group: Any,
        format: WireFormat | None,
        out: Tensor,
        values: Tensor,
        out_splits: Splits,
        in_splits: Splits,
    ) -> None:
        ranks = _compat.group_size(traced.group_name(group))
        sent = split_sizes("input_split_sizes", in_splits, values.shape, ranks)
        received = split_sizes("output_split_sizes", out_splits, out.shape, ranks)
        traced.run("all_to_all", [out], values, received, sent, group=group, format=format)

    @staticmethod
    def exact(
        group: ProcessGroup,
        async_op: bool,
        out: Tensor,
        values: Tensor,
        out_splits: Splits,
        in_splits: Splits,
    ) -> Work | None:
        sent = split_sizes("input_split_sizes", in_splits, values.shape, group.size())
        received = split_sizes("output_split_sizes", out_splits, out.shape, group.size())
        with sending_exact("all_to_all", values.nbytes - values[: sent[group.rank()]].nbytes):
            return dist.all_to_all_single(out, values, received, sent, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup,
        async_op: bool,
        format: WireFormat,
        out: Tensor,
        values: Tensor,
        out_splits: Splits,
        in_splits: Splits,
    ) -> Work | None:
        ranks, rank = group.size(), group.rank()
        values, out = compressible("input", values), compressible("output", out)
        sent = split_sizes("input_split_sizes", in_splits, values.shape, ranks)
        received = split_sizes("output_split_sizes", out_splits, out.shape, ranks)
        row = values.shape[1:]
        if out.shape[1:] != row:
            raise ValueError(
                f"output {tuple(out.shape)} and input {tuple(values.shape)} must have the same "
                "shape after dimension 0"
            )
        if is_debugging():
            check_same(group, "rows", {"the shape after dimension 0": tuple(row)})
            check_splits(group, *([n * row.numel() for n in side] for side in (sent, received)))
        check_own_run(rank, (sent[rank], *row), (received[rank], *row))
        form = row.numel(), row[-1] if row else 0, len(row) == 1
        if in_splits is None and out_splits is None:
            runs = Runs(sent[0], *form), Runs(received[0], *form)
        else:
            runs = Runs(tuple(sent), *form), Runs(tuple(received), *form)
        return staging.all_to_all([out], [values], *runs, group, async_op, format)


class AllToAllList(Collective):
    name, has_equal_parts, can_be_traced = "all_to_all", False, False

    @staticmethod
    def exact(
        group: ProcessGroup, async_op: bool, outputs: list[Tensor], inputs: list[Tensor]
    ) -> Work | None:
        nbytes = sum(tensor.nbytes for tensor in inputs) - inputs[group.rank()].nbytes
        with sending_exact("all_to_all", nbytes):
            return dist.all_to_all(outputs, inputs, group, async_op)

    @staticmethod
    def compressed(
        group: ProcessGroup,
        async_op: bool,
        format: WireFormat,
        outputs: list[Tensor],
        inputs: list[Tensor],
    ) -> Work | None:
        inputs = one_for_each_rank("input_tensor_list", inputs, group.size())
        outputs = one_for_each_rank("output_tensor_list", outputs, group.size())
        sent, received = _runs_of(inputs), _runs_of(outputs)
        if is_debugging():
            check_splits(group, sent.rows, received.rows)
        rank, by_rows = group.rank(), isinstance(format.granularity, PerRow)
        staying, arriving = inputs[rank].shape, outputs[rank].shape
        if staying.numel() != arriving.numel() or (by_rows and staying[-1:] != arriving[-1:]):
            check_own_run(rank, tuple(staying), tuple(arriving))
        return staging.all_to_all(outputs, inputs, sent, received, group, async_op, format)


def _runs_of(tensors: list[Tensor]) -> Runs:
    widths = tuple(tensor.size(-1) if tensor.ndim else 1 for tensor in tensors)
    return Runs(tuple(tensor.numel() for tensor in tensors), 1, widths)


class Broadcast(Collective):
    name = "broadcast"

    @staticmethod
    def traced(
        group: Any,
        format: WireFormat | None,
        tensor: Tensor,
        src: int | None,
        group_src: int | None,
    ) -> None:
        root = traced.root(traced.group_name(group), src, group_src)
        traced.run("broadcast", [tensor], tensor, root, group=group, format=format)

    @staticmethod
    def exact(
        group: ProcessGroup, async_op: bool, tensor: Tensor, src: int | None, group_src: int | None
    ) -> Work | None:
        root = group_rank("src", group, src, group_src)
        is_sending = group.rank() == root and group.size() > 1
        with sending_exact("broadcast", tensor.nbytes if is_sending else 0):
            return dist.broadcast(tensor, group=group, async_op=async_op, group_src=root)

    @staticmethod
    def compressed(
        group: ProcessGroup,
        async_op: bool,
        format: WireFormat,
        tensor: Tensor,
        src: int | None,
        group_src: int | None,
    ) -> Work | None:
        root = group_rank("src", group, src, group_src)
        return staging.broadcast(compressible("tensor", tensor), root, group, async_op, format)
