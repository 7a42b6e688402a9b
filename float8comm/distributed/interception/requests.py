"""Decides whether one of PyTorch's own collectives can travel compressed, and starts it.

Every rank must decide alike, so only facts that all ranks share may count.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import hardware
from float8comm._compat.c10d_operators import Request, Start, Transfer
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives import staging
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT, check_own_run, split_sizes
from float8comm.format import HIGH_PRECISION_DTYPES, MXFP8, WireFormat, for_tokens
from float8comm.tracking import all_reduce_bytes

# Of the last dimension. Narrower rows are a router's weights or a loss's statistics.
NARROWEST_ROW = 64
_FLAT_WIDTH = 32  # divides the size of nearly any attention head
_OPS = {op.value: op for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)}


class Rule(NamedTuple):
    format: WireFormat
    min_bytes: int
    spares_fast_links: bool = False  # whether groups of GPUs inside one node stay exact


def is_eligible(request: Request, transfer: Transfer, min_bytes: int) -> bool:
    """Returns whether a call can be compressed.

    A malformed one cannot, so that PyTorch reports it.
    """
    kind, (outputs, inputs) = request.kind, transfer
    if kind == "broadcast" or not outputs or not inputs:
        return False
    first = inputs[0]
    if first.dtype not in HIGH_PRECISION_DTYPES or first.layout != torch.strided or first.is_meta:
        return False
    ranks = request.group.size()
    if kind == "all_to_all":
        is_eligible = _is_eligible_exchange(request, transfer, min_bytes, ranks)
    else:
        whole, (part, *_) = (outputs, inputs) if kind == "all_gather" else (inputs, outputs)
        parts = 1 if kind == "all_reduce" else ranks
        is_eligible = (
            part.nbytes * parts >= min_bytes
            and (part.shape or (1,))[-1] >= NARROWEST_ROW
            and (kind == "all_gather" or request.options[0].op() in _OPS)
            and _has_parts(whole, part, parts)
        )
    if not is_eligible or ranks == 1:
        return False
    for tensor in (*outputs, *inputs):
        if tensor.dtype != first.dtype or tensor.device != first.device:
            return False
    return True


def _has_parts(whole: list[Tensor], part: Tensor, parts: int) -> bool:
    if not whole[1:]:
        return whole[0].nbytes == parts * part.nbytes
    return [tensor.nbytes for tensor in whole] == [part.nbytes] * parts


def _is_eligible_exchange(request: Request, transfer: Transfer, min_bytes: int, ranks: int) -> bool:
    outputs, inputs = transfer
    if _is_even(request, inputs):
        is_wide = (inputs[0].shape or (1,))[-1] >= NARROWEST_ROW
        return inputs[0].nbytes // (1 if is_wide else ranks) >= min_bytes and inputs[0].ndim > 0
    return len(outputs) == len(inputs) in (1, ranks)  # no rank knows the others' sizes


def _smallest_run(request: Request, transfer: Transfer, min_bytes: int) -> int:
    """Returns the bytes under which a run of an all-to-all stays exact.

    Wide rows are tokens. Flat or narrow ones may be attention's heads or a router's probabilities,
    and only their size tells which. Both ends of a run know that, though no rank knows every run's.
    """
    outputs, inputs = transfer
    # Dimension 0 counts tokens, so it cannot be a row.
    widths = [tensor.shape[-1] for tensor in (*outputs, *inputs) if tensor.ndim > 1]
    is_wide = max(widths, default=0) >= NARROWEST_ROW
    return 0 if is_wide or _is_even(request, inputs) else min_bytes


def _is_even(request: Request, inputs: list[Tensor]) -> bool:
    return not inputs[1:] and request.options[:2] == ([], [])


def prepare(request: Request, transfer: Transfer, rule: Rule, *, by_tokens: bool) -> Start:
    """Returns what starts the call. ``by_tokens`` says that its rows are a model's tokens."""
    # As in PyTorch's own collectives, the writes count for neither autograd nor version checks.
    outputs, inputs = ([tensor.data for tensor in side] for side in transfer)
    format = _token_format(rule.format, request.kind, transfer) if by_tokens else rule.format
    how = request.group, request.async_op, format
    if request.kind == "all_gather":
        return partial(staging.all_gather, outputs, inputs[0], *how)
    if request.kind == "all_to_all":
        sent, received = _runs(request, outputs, inputs)
        smallest = _smallest_run(request, transfer, rule.min_bytes)
        return partial(staging.all_to_all, outputs, inputs, sent, received, *how, smallest)
    op = _OPS[request.options[0].op()]
    if request.kind == "reduce_scatter":
        return partial(staging.reduce_scatter, outputs[0], inputs, op, *how)
    return partial(staging.all_reduce, outputs[0], None, op, *how)


def _token_format(format: WireFormat, kind: str, transfer: Transfer) -> WireFormat:
    """Returns the format that keeps tokens apart, even where a flat tensor hides their rows."""
    outputs, inputs = transfer
    if kind == "all_to_all" and inputs[1:]:  # each pair of ranks may have its own width
        return for_tokens(format)
    parts = {"all_gather": inputs, "all_to_all": inputs + outputs}.get(kind, outputs)
    if next((part.size(-1) for part in parts if part.ndim > 1), _FLAT_WIDTH) != _FLAT_WIDTH:
        return for_tokens(format)
    # MXFP8 has a scale for each 32 elements, in the bytes that the default format takes for 128.
    device = inputs[0].device
    is_default = hardware.resolved(format, device) == hardware.resolved(DEFAULT_FORMAT, device)
    return for_tokens(MXFP8 if is_default else format, _FLAT_WIDTH)


def _runs(request: Request, outputs: list[Tensor], inputs: list[Tensor]) -> tuple[Runs, Runs]:
    ranks, rank = request.group.size(), request.group.rank()
    if len(inputs) > 1:
        check_own_run(rank, (inputs[rank].numel(),), (outputs[rank].numel(),))
        return _listed_runs(inputs), _listed_runs(outputs)
    (out,), (x,) = outputs, inputs
    received = split_sizes("output_split_sizes", request.options[0], out.shape, ranks)
    sent = split_sizes("input_split_sizes", request.options[1], x.shape, ranks)
    out_row, row = out.shape[1:].numel(), x.shape[1:].numel()
    check_own_run(rank, (sent[rank] * row,), (received[rank] * out_row,))
    # Peers may give both tensors rows, and every rank must cut its messages alike.
    if x.ndim == 1 and out_row and not any(n % out_row for n in sent):
        sent, row = [n // out_row for n in sent], out_row
    elif out.ndim == 1 and row and not any(n % row for n in received):
        received, out_row = [n // row for n in received], row
    last_dim = next((tensor.shape[-1] for tensor in (x, out) if tensor.ndim > 1), 0)
    form = last_dim, max(x.ndim, out.ndim) == 2
    if _is_even(request, inputs):
        return Runs(sent[0], row, *form), Runs(received[0], out_row, *form)
    return Runs(tuple(sent), row, *form), Runs(tuple(received), out_row, *form)


def _listed_runs(tensors: Sequence[Tensor]) -> Runs:
    last_dims = tuple(tensor.size(-1) if tensor.ndim else 1 for tensor in tensors)
    return Runs(tuple(map(torch.numel, tensors)), 1, last_dims)


def exact_bytes(request: Request, transfer: Transfer) -> int:
    """Returns what this rank sends for a transfer, counted as for the drop-in calls."""
    kind, (outputs, inputs) = request.kind, transfer
    if not inputs or not outputs or inputs[0].layout != torch.strided or inputs[0].is_meta:
        return 0
    ranks, nbytes = request.group.size(), inputs[0].nbytes
    if kind == "all_reduce":
        return all_reduce_bytes(nbytes, ranks)
    if kind == "all_gather":
        return nbytes * (ranks - 1)
    rank = request.group.rank()
    if kind == "broadcast":
        return nbytes * (ranks > 1 and rank == request.options[0])
    if inputs[1:]:
        return sum([x.nbytes for peer, x in enumerate(inputs) if peer != rank])
    if kind == "all_to_all" and nbytes and ranks > 1 and (rows := request.options[1])[rank:]:
        return nbytes - nbytes * rows[rank] // (inputs[0].shape or (1,))[0]
    return nbytes - nbytes // ranks
