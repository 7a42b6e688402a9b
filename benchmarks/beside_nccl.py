"""The memory that NCCL takes for us and for a stock run, and each collective's time beside its own.

Start it with torchrun, on one host.
"""

import os
import sys
from collections.abc import Callable, Iterator

import harness
import torch
import torch.distributed as dist
from host import dispatch
from report import Table, report
from torch import Tensor

from float8comm import WireFormat
from float8comm.cli.measure import (
    COLLECTIVES,
    Row,
    alternate,
    collective,
    is_launched,
    ranks_by_node,
    synchronize,
)
from float8comm.distributed import set_topology

SIDES = {"PyTorch": None, "float8comm": WireFormat()}


def bytes_outside_pytorch() -> float:
    """Returns the GPUs' memory that is in use but not in PyTorch's cache, as a mean over ranks."""
    torch.cuda.synchronize()
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    gpus = torch.cuda.device_count()
    sharers = len(range(dist.get_rank() % gpus, dist.get_world_size(), gpus))
    own = (total - free) / sharers - torch.cuda.memory_reserved()
    dist.barrier()
    dist.all_reduce(mean := torch.tensor(own, device="cuda"), dist.ReduceOp.AVG)
    return mean.item()


def memory(whole: Tensor, bytes_in_use: Callable[[], float]) -> list[Row]:
    """What a new group takes for the collectives of FSDP2 and DDP."""
    ranks = dist.get_world_size()
    layouts = {str(len(ranks_by_node(whole.device))): None}
    if ranks >= 4:
        layouts["2, simulated"] = [2 * rank // ranks for rank in range(ranks)]

    def taken(format: WireFormat | None, nodes: list[int] | None) -> float:
        before = bytes_in_use()
        set_topology(group := dist.new_group(), nodes=nodes)
        for name in COLLECTIVES[:3]:
            collective(name, whole.clone(), format, group)()
        synchronize(whole.device)
        return (bytes_in_use() - before) / 1e6

    for format in SIDES.values():  # the first use also loads kernels
        taken(format, [*layouts.values()][-1])
    return [
        {"nodes": name} | {f"{side}, MB": taken(format, nodes) for side, format in SIDES.items()}
        for name, nodes in layouts.items()
    ]


def times(whole: Tensor, repeats: int) -> list[Row]:
    rows = []
    for name in (*COLLECTIVES, "new splits"):
        calls = {
            side: dispatch(whole.view(-1, 2048), format, new_splits=True)
            if name == "new splits"
            else collective(name, whole.clone(), format)
            for side, format in SIDES.items()
        }
        seconds = alternate(calls, repeats, whole.device)
        row = {"MiB": whole.nbytes >> 20, "collective": name}
        row |= {f"{side}, ms": time * 1e3 for side, time in seconds.items()}
        rows.append(row | {"speed-up": seconds["PyTorch"] / seconds["float8comm"]})
    return rows


def tables(device: torch.device, repeats: int) -> Iterator[Table]:
    ranks = dist.get_world_size()
    small, large = (torch.randn(ranks << n, device=device).bfloat16() for n in (19, 23))
    where = f"{ranks} ranks on {torch.cuda.device_count()} {torch.cuda.get_device_name()}"
    if ranks > torch.cuda.device_count():
        where += ", over loopback, so that this says nothing of a cluster"
    rows = memory(large, bytes_outside_pytorch)
    yield Table("nccl-memory", f"Memory outside PyTorch's cache, for each rank; {where}", rows)
    rows = times(small, repeats) + times(large, repeats)
    yield Table("nccl-times", f"Each collective in bf16 and FP8; {where}", rows)


def main() -> None:
    args = harness.options(__doc__).parse_args()
    if not torch.cuda.is_available() or not is_launched():
        sys.exit("this benchmark needs a GPU and torchrun; run make gpu-check-speed")
    device = harness.choose_gpu(rank := int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("nccl", device_id=device)
    made = tables(device, 5 if args.quick else 15)
    list(made) if rank else report(args, made)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
