"""What the NCCL route asks of the host and of NCCL, on PyTorch's fake backend, in nodes of 8."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import harness
import torch
import torch.distributed as dist
from report import Table, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, WireFormat, quantize_
from float8comm.check.measure import COLLECTIVES, Row, collective

# isort: split
from llama import Llama, next_token_loss


@contextmanager
def fake_cluster(ranks: int, per_node: int = 8) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=ranks)
    try:
        dist8.set_topology(nodes=[rank // per_node for rank in range(ranks)])
        yield
    finally:
        dist.destroy_process_group()


def is_in_fake_backend(frame: Any) -> bool:
    """Since 2.16 it is Python that loops over ranks. NCCL, which it stands for, is not."""
    return any(f.f_code.co_filename.endswith("_backends/fake.py") for f, _ in walk_stack(frame))


def count_calls(call: Callable[[], object], warm_ups: int = 2) -> int:
    """Of Python and C functions."""
    count = 0

    def profile(frame: Any, event: str, _: Any) -> None:
        nonlocal count
        count += event in ("call", "c_call") and not is_in_fake_backend(frame)

    for _ in range(warm_ups):
        call()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def collective_calls(ranks: int) -> Row:
    whole = torch.zeros(8 << 20, dtype=torch.bfloat16)
    with fake_cluster(ranks):
        counts = {n: count_calls(collective(n, whole, WireFormat())) for n in COLLECTIVES[:4]}
    return {"ranks": ranks} | counts


def fsdp_calls(ranks: int) -> Row:
    def step_calls(config: Float8CommConfig | None) -> int:
        model, batch = Llama(512, 4), torch.zeros(1, 8, dtype=torch.int64)
        if config:
            quantize_(model, config)
        policy, mesh = MixedPrecisionPolicy(torch.bfloat16), init_device_mesh("cpu", (ranks,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)

        def step() -> None:
            model.zero_grad()
            next_token_loss(model(batch), batch).backward()

        return count_calls(step)

    with fake_cluster(ranks):
        plain, ours = step_calls(None), step_calls(Float8CommConfig())
    return {"ranks": ranks, "PyTorch": plain, "float8comm": ours, "ratio": ours / plain}


def tables(only: list[str]) -> Iterator[Table]:
    if "collectives" in only:
        rows = [collective_calls(ranks) for ranks in (8, 64, 512, 4096)]
        yield Table(
            "host-calls", "Python and C calls of a repeated collective of 8M elements", rows
        )
    if "fsdp" in only:
        rows = [fsdp_calls(ranks) for ranks in (8, 512)]
        yield Table("host-fsdp", "Python and C calls of an FSDP2 step of four blocks", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "collectives", "fsdp").parse_args()
    report(args, tables(args.only))
