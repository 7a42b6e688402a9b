"""Decides whether one of PyTorch's own collectives travels compressed, and in what format.

Every rank must decide alike, so only facts that all ranks share may count.
"""

import logging
import warnings
from dataclasses import replace
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from float8comm import _compat, hardware, switch
from float8comm._compat import c10d_operators, callers
from float8comm._compat.callers import Caller
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.request import Request
from float8comm.distributed.interception.payloads import BlockCall, is_activation
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import has_only_fast_links
from float8comm.format import HIGH_PRECISION_DTYPES, MXFP8, WireFormat, for_tokens, narrows

logger = logging.getLogger("float8comm")

# Of the last dimension. Narrower rows are a router's weights or a loss's statistics.
_NARROWEST_ROW = 64
_FLAT_WIDTH = 32  # divides the size of nearly any attention head
_OPS = {op.value: op for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)}


class Rule(NamedTuple):
    format: WireFormat
    min_bytes: int
    spares_fast_links: bool = False  # whether groups of GPUs inside one node stay exact
    takes_buckets: bool = False  # on torchft's groups, whose gradients `quantize_` cannot reach


def compressed(
    request: Request, rule: Rule, block: BlockCall | None, caller: FrameType | None
) -> Request | None:
    """Returns the request to run in PyTorch's place, if any. A context's rule has no ``block``."""
    if not _is_eligible(request, rule.min_bytes) or not narrows(rule.format, request.part.dtype):
        return None
    found = callers.callers()
    if not _may_round(request, rule, block, found):
        return None
    if block and not is_activation(request, block, caller):
        return None
    if found & Caller.CUDA_GRAPH_TREES:
        raise RuntimeError(
            'this function was compiled with mode="reduce-overhead" or "max-autotune" before it '
            "had a format, so its collectives lie inside a CUDA graph; make its first call inside "
            "compress_collectives, or after quantize_"
        )
    # As in PyTorch's own collectives, the writes count for neither autograd nor version checks.
    outputs = [tensor.data for tensor in request.outputs]
    return replace(
        request,
        outputs=outputs,
        inputs=outputs if request.kind == "all_reduce" else [x.data for x in request.inputs],
        format=_token_format(request, rule.format) if block else rule.format,
        op=_OPS[request.op.op()] if "reduce" in request.kind else request.op,
        min_run_bytes=rule.min_bytes if _has_doubtful_runs(request) else 0,
    )


def _is_eligible(request: Request, min_bytes: int) -> bool:
    """Returns whether a call can be compressed. A malformed one cannot, so PyTorch reports it."""
    kind, outputs, inputs = request.kind, request.outputs, request.inputs
    if kind == "broadcast" or not outputs or not inputs:
        return False
    first = inputs[0]
    if first.dtype not in HIGH_PRECISION_DTYPES or first.layout != torch.strided or first.is_meta:
        return False
    ranks = request.group.size()
    if kind != "all_to_all":
        whole, part = (outputs, first) if kind == "all_gather" else (inputs, outputs[0])
        parts = 1 if kind == "all_reduce" else ranks
        sizes = [part.nbytes] * parts if request.is_listed else [part.nbytes * parts]
        fits = (
            part.nbytes * parts >= min_bytes
            and part.ndim > 0
            and part.shape[-1] >= _NARROWEST_ROW
            and (kind == "all_gather" or request.op.op() in _OPS)
            and [tensor.nbytes for tensor in whole] == sizes
        )
    elif request.is_even:
        is_wide = first.ndim > 0 and first.shape[-1] >= _NARROWEST_ROW
        fits = first.ndim > 0 and first.nbytes // (1 if is_wide else ranks) >= min_bytes
    else:  # no rank knows the others' sizes
        fits = not request.is_listed or len(outputs) == len(inputs) == ranks
    if not fits or ranks == 1:
        return False
    return all((t.dtype, t.device) == (first.dtype, first.device) for t in (*outputs, *inputs))


def _has_doubtful_runs(request: Request) -> bool:
    """Returns whether it is an all-to-all whose small runs stay exact.

    Wide rows are tokens. Flat or narrow ones may be attention's heads or a router's probabilities,
    and only their size tells which. Both ends of a run know that, though no rank knows every run's.
    """
    if request.kind != "all_to_all" or request.is_even:
        return False
    # Dimension 0 counts tokens, so it cannot be a row.
    widths = [t.shape[-1] for t in (*request.outputs, *request.inputs) if t.ndim > 1]
    return max(widths, default=0) < _NARROWEST_ROW


def _token_format(request: Request, format: WireFormat) -> WireFormat:
    """Returns the format that keeps tokens apart, even where a flat tensor hides their rows."""
    if request.kind == "all_to_all" and request.is_listed:  # each pair may have its own width
        return for_tokens(format)
    parts = request.inputs + request.outputs if request.kind == "all_to_all" else [request.part]
    if next((part.size(-1) for part in parts if part.ndim > 1), _FLAT_WIDTH) != _FLAT_WIDTH:
        return for_tokens(format)
    # MXFP8 has a scale for each 32 elements, in the bytes that the default format takes for 128.
    device = parts[0].device
    is_default = hardware.resolved(format, device) == hardware.resolved(DEFAULT_FORMAT, device)
    return for_tokens(MXFP8 if is_default else format, _FLAT_WIDTH)


def _may_round(request: Request, rule: Rule, block: BlockCall | None, found: Caller) -> bool:
    """Returns whether a call that could be compressed should be, given who has made it and when."""
    if _is_switched_off() or c10d_operators.is_coalescing(request.group):
        return False
    out, first = request.outputs[0], request.inputs[0]
    if rule.spares_fast_links and is_spared(request.group, first.device):
        return False
    is_flat = first.ndim == out.ndim == 1
    if found & (Caller.STATE | Caller.STATISTICS):
        return False
    is_bucket = is_flat and request.kind == "all_reduce" and callers.is_in_gradient_hook()
    is_parallel = (is_bucket and not found & Caller.PYTHON_REDUCER) or found & Caller.DATA_PARALLEL
    if is_parallel and not rule.takes_buckets:
        if block is None:
            _warn_of_data_parallelism()
        return False
    if request.kind == "all_to_all" and is_flat and _compat.is_in_backward():
        # Ring attention hands on a running sum, which every hop would round again. A compiled
        # backward does not show whether its all-to-all is such a hop.
        is_hop = found & Caller.PERMUTATION or callers.is_in_compiled_backward()
        return not is_hop or callers.is_recomputing()
    return True


def is_spared(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Returns whether the group's links are too fast for compression to pay. It logs that once."""
    spared = state_of(group).has_only_fast_links
    if device not in spared:
        spared[device] = has_only_fast_links(group, device)
        if spared[device]:
            logger.info(
                "activations stay exact among ranks %s, which share a node; pass activation_format "
                "to compress them anyway",
                dist.get_process_group_ranks(group),
            )
    return spared[device]


@cache
def _warn_of_data_parallelism() -> None:
    warnings.warn(
        "compress_collectives leaves FSDP's and DDP's traffic exact, since their flat buffers mix "
        "parameters of very different sizes; under fully_shard or DDP, call quantize_ on the model "
        "to compress it, and under the first FSDP, change to fully_shard first",
        stacklevel=2,
    )


def _is_switched_off() -> bool:
    """Returns whether ``disabled()`` applies to this call.

    A forward that activation checkpointing repeats must give what it gave the first time.
    """
    is_off, was_off = switch.state.is_off, switch.was_off_in_forward()
    return was_off if was_off != is_off and callers.is_recomputing() else is_off
