"""Joins the ranks that torchrun started."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from float8comm import _compat
from float8comm.distributed.transport.topology import Topology, discover_nodes

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TIMEOUT = timedelta(minutes=10)


def is_launched() -> bool:
    # A cluster may set the address for every job, but only a launcher sets a rank.
    return "RANK" in os.environ or "WORLD_SIZE" in os.environ


def join() -> torch.device:
    """Joins the ranks, on NCCL if each has a GPU and else on gloo.

    It exits with one line if it cannot.
    """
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


def nodes(device: torch.device) -> list[list[int]]:
    """Returns the ranks on each node."""
    return Topology(discover_nodes(_compat.default_group(), device)).nodes
