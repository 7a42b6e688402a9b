"""Decides which of PyTorch's own collectives travel compressed.

It serves both ``compress_collectives``, which gives groups a rule, and ``activation_format``, which
gives modules one. Where both apply, the context decides.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from float8comm import _compat, hardware, switch
from float8comm._compat import c10d_operators, callers
from float8comm._compat.c10d_operators import Request, Start
from float8comm._compat.callers import Caller
from float8comm.distributed.interception import ordering, payloads, regions, requests
from float8comm.distributed.interception.requests import Rule
from float8comm.distributed.transport import agreement
from float8comm.distributed.transport.state import own_calls, state_of
from float8comm.distributed.transport.topology import has_only_fast_links
from float8comm.distributed.transport.work import JoinedWork
from float8comm.tracking import TrafficMeter

logger = logging.getLogger("float8comm")

Rules = dict[dist.ProcessGroup, Rule | None]


class _Work(JoinedWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        is_done = super().wait(timeout)
        ordering.forget(self)
        return is_done


class _Engine:
    """Its rules are process-wide, not per thread, since backward runs on autograd's threads."""

    def __init__(self) -> None:
        self.rules: Rules = {}  # of the innermost context that names each group
        self._contexts: dict[object, Rules] = {}
        self._lock = threading.Lock()
        self._is_installed = self._has_modules = False

    def watch_modules(self) -> None:
        if not self._has_modules:
            self._install()
            self._has_modules = True

    def _install(self) -> None:
        with self._lock:
            if not self._is_installed:
                c10d_operators.intercept(self)
                _compat.run_collectives_between_cuda_graphs()
                self._is_installed = True

    @contextmanager
    def following(self, rules: Rules) -> Iterator[None]:
        self._install()
        self._set(token := object(), rules)
        try:
            yield
        finally:
            self._set(token, None)
            if ordering.unfinished and not hardware.is_capturing(torch.device("cuda")):
                ordering.forget_finished()

    def _set(self, token: object, rules: Rules | None) -> None:
        with self._lock:
            if rules is None:
                del self._contexts[token]
            else:
                self._contexts[token] = rules
            self.rules = {g: rule for each in self._contexts.values() for g, rule in each.items()}

    def is_watching(self) -> bool:
        if own_calls.depth:
            return False
        if self._contexts or ordering.unfinished:
            return True
        return self._has_modules and regions.current() is not None

    def plan(self, request: Request) -> list[Start | None]:
        """Returns, for each transfer, what starts it in PyTorch's place, or else ``None``."""
        region, rules = regions.current(), self.rules
        rule = rules.get(request.group, region.rule if region else None)
        if rule or request.group in rules:
            _announce(request, rule)
        starts: list[Start | None] = [None] * len(request.transfers)
        if rule and not (region and region.is_excluded):
            block = region.block if region and request.group not in rules else None
            for index, transfer in enumerate(request.transfers):
                if (
                    requests.is_eligible(request, transfer, rule.min_bytes)
                    and request.is_separable
                    and (block is None or payloads.is_activation(request, transfer, block))
                    and _may_round(request, rule)
                ):
                    by_tokens = block is not None
                    starts[index] = requests.prepare(request, transfer, rule, by_tokens=by_tokens)
        if ordering.unfinished and not _is_captured(request):
            ordering.wait_for_conflicts(request, {start is not None for start in starts})
        exact = [pair[0] for pair in zip(request.transfers, starts, strict=True) if not pair[1]]
        if exact and (self._contexts or region):
            nbytes = sum([requests.exact_bytes(request, transfer) for transfer in exact])
            TrafficMeter(f"{request.kind} (exact)").add(nbytes, 1.0)
        return starts

    def after_exact(self, request: Request, work: dist.Work) -> None:
        # Only NCCL promises an order. Some of gloo's works would copy again at a second wait.
        outputs = request.transfers[0][0] if request.transfers else []
        if (
            (self._contexts or regions.current())
            and outputs
            and "nccl" in _compat.backend_name(request.group, outputs[0].device)
            and not c10d_operators.is_in_backend_group(request)
            and not _is_captured(request)
        ):
            ordering.remember(request, work, is_compressed=False)

    def join(self, request: Request, works: list[dist.Work]) -> tuple[dist.Work, bool]:
        """Returns the call's work, and whether it is kept alive here."""
        work, is_kept = _Work(works), request.returns_to_python and not _is_captured(request)
        if is_kept:
            ordering.remember(request, work, is_compressed=True)
        return work, is_kept


engine = _Engine()


def compressed_group_names() -> set[str]:
    """Returns the names of the groups to which an open ``compress_collectives`` gives a format."""
    return {group.group_name for group, rule in engine.rules.items() if rule is not None}


def _announce(request: Request, rule: Rule | None) -> None:
    """Has the ranks compare a rule at its first use. A background save's bytes are no use of it."""
    state = state_of(request.group)
    if state.last_rule != rule and any(
        x.is_floating_point() for _, inputs in request.transfers for x in inputs
    ):
        state.last_rule = rule
        agreement.announce(request.group, described(rule, request.transfers[0][1][0].device))


def described(rule: Rule | None, device: torch.device) -> str:
    """Returns what ranks must agree on."""
    if rule is None:
        return "format=None"
    return f"format={hardware.resolved(rule.format, device)}, min_bytes={rule.min_bytes}"


def _may_round(request: Request, rule: Rule) -> bool:
    """Returns whether a call that could be compressed should be, given who has made it and when."""
    if _is_switched_off() or c10d_operators.is_in_backend_group(request):
        return False
    (out, *_), (first, *_) = request.transfers[0]
    if rule.spares_fast_links and is_spared(request.group, first.device):
        return False
    found, is_flat = callers.callers(request.caller), first.ndim == out.ndim == 1
    if found & (Caller.STATE | Caller.STATISTICS):
        return False
    is_bucket = is_flat and request.kind == "all_reduce" and callers.is_in_gradient_hook()
    if (is_bucket and not found & Caller.PYTHON_REDUCER) or found & Caller.DATA_PARALLEL:
        if request.group in engine.rules:
            _warn_of_data_parallelism()
        return False
    if found & Caller.CUDA_GRAPH_TREES:
        raise RuntimeError(
            'this function was compiled with mode="reduce-overhead" or "max-autotune" before it '
            "had a format, so its collectives lie inside a CUDA graph; make its first call inside "
            "compress_collectives, or after quantize_"
        )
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


def _is_captured(request: Request) -> bool:
    """Returns whether a CUDA graph is recording the call.

    While a CUDA graph is captured, no work may be asked whether it has completed.
    """
    outputs = request.transfers[0][0] if request.transfers else []
    return bool(outputs) and hardware.is_capturing(outputs[0].device)
