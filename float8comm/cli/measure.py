"""Joins torchrun's ranks, times calls on them, and makes tables. The benchmarks use this too."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

import float8comm.distributed as dist8
from float8comm import _compat
from float8comm.distributed.transport.topology import Topology, discover_nodes
from float8comm.format import WireFormat

Row = dict[str, Any]
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "send/recv")
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TIMEOUT = timedelta(minutes=10)


def is_launched() -> bool:
    # A cluster may set the address for every job, but only a launcher sets a rank.
    return "RANK" in os.environ or "WORLD_SIZE" in os.environ


def join_ranks() -> torch.device:
    """Joins the ranks, on NCCL if each has a GPU and else on gloo, or exits with one line."""
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        sys.exit(f"{missing[0]} is not set; start this with torchrun, or unset RANK and WORLD_SIZE")
    try:
        if not 0 <= int(os.environ["RANK"]) < int(os.environ["WORLD_SIZE"]):
            raise ValueError("RANK must be below WORLD_SIZE")
        if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            dist.init_process_group("gloo", timeout=_TIMEOUT)
            return torch.device("cpu")
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank(0)))
        dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=device)
    except (ValueError, dist.DistError) as error:
        sys.exit(f"cannot join the other ranks: {str(error).splitlines()[0]}")
    return device


def ranks_by_node(device: torch.device) -> list[list[int]]:
    return Topology(discover_nodes(_compat.default_group(), device)).nodes


def alternate(
    calls: Mapping[str, Callable[[], object]], repeats: int, device: torch.device | None = None
) -> dict[str, float]:
    """Returns each call's median seconds on the slowest rank. Taking turns shares out the noise."""
    device = device or torch.device("cpu")
    times = torch.zeros(repeats + 1, len(calls), dtype=torch.float64)
    for repeat in range(repeats + 1):  # the first warms up
        for index, call in enumerate(calls.values()):
            if dist.is_initialized():
                dist.all_reduce(torch.zeros(1, device=device))
            synchronize(device)
            started = time.perf_counter()
            call()
            synchronize(device)
            times[repeat, index] = time.perf_counter() - started
    if dist.is_initialized():
        dist.all_reduce(times := times.to(device), dist.ReduceOp.MAX)
    return dict(zip(calls, map(statistics.median, times[1:].T.tolist()), strict=True))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def collective(
    name: str, whole: Tensor, format: WireFormat | None, group: dist.ProcessGroup | None = None
) -> Callable[[], object]:
    """Returns a call whose larger side, input or output, is ``whole``.

    No format means PyTorch's own. A ``group`` must have every rank.
    """
    how: dict[str, Any] = {"format": format, "group": group}
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    part = whole[: len(whole) // (last + 1)].clone()
    out = torch.zeros_like(whole) if name in ("all_gather", "all_to_all") else whole

    def send_or_receive() -> None:
        if rank in (0, last):
            (dist8.recv if rank else dist8.send)(whole, last - rank, **how)

    calls: dict[str, Callable[[], object]] = {
        "all_gather": lambda: dist8.all_gather_into_tensor(out, part, **how),
        "reduce_scatter": lambda: dist8.reduce_scatter_tensor(part, whole, **how),
        "all_reduce": lambda: dist8.all_reduce(whole, **how),
        "all_to_all": lambda: dist8.all_to_all_single(out, whole, **how),
        "broadcast": lambda: dist8.broadcast(whole, 0, **how),
        "send/recv": send_or_receive,
    }
    return calls[name]


def markdown(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[_cell(row.get(name)) for name in names] for row in rows]
    sides = ["left" if any(isinstance(row.get(n), str) for row in rows) else "right" for n in names]
    return tabulate(cells, names, "pipe", colalign=sides, disable_numparse=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
