"""What the NCCL route asks of the host and of NCCL, on PyTorch's fake backend, in nodes of 8."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count as counter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import harness
import torch
import torch.distributed as dist
from report import Table, report
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, WireFormat, codec, quantize_
from float8comm.cli.measure import COLLECTIVES, Row, collective
from float8comm.codec.layout import SKIP, Layout
from float8comm.distributed.algorithms import plans

# isort: split
from llama import Llama, next_token_loss

LLAMA_8B_BLOCK = 218_112_000  # elements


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
    while frame and not frame.f_code.co_filename.endswith("_backends/fake.py"):
        frame = frame.f_back
    return frame is not None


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


def dispatch(tokens: Tensor, format: WireFormat | None, new_splits: bool) -> Callable[[], object]:
    """An all-to-all with uneven splits, which move at every call if they are to be new.

    Rank i sends rank j as many rows as it gets from it, so no rank needs to be told its splits.
    """
    rank, ranks, calls = dist.get_rank(), dist.get_world_size(), counter(1)
    share, out = len(tokens) // ranks - 1, torch.empty_like(tokens)

    def call() -> None:
        splits = [share] * ranks
        splits[(1 - rank) % ranks] -= next(calls) % share if new_splits else 1
        rows = sum(splits)
        dist8.all_to_all_single(out[:rows], tokens[:rows], splits, splits, format=format)

    return call


def collective_calls(ranks: int) -> Row:
    whole = torch.zeros(8 << 20, dtype=torch.bfloat16)
    with fake_cluster(ranks):
        calls = {name: collective(name, whole, WireFormat()) for name in COLLECTIVES[:4]}
        calls["same splits"] = dispatch(whole.view(-1, 256), WireFormat(), new_splits=False)
        calls["new splits"] = dispatch(whole.view(-1, 256), WireFormat(), new_splits=True)
        return {"ranks": ranks} | {name: count_calls(call) for name, call in calls.items()}


def codec_traffic(packs: bool) -> Row:
    """Of a reduce-scatter of S bytes on 8 nodes of 8. The kernels only count their bytes."""
    moved: list[int] = []

    def parts(layout: Layout) -> int:
        return sum(row != SKIP for row in layout.rows)

    def encode(layout: Layout, values: Tensor, *_: Any) -> None:
        moved.append(parts(layout) * (layout.numel * values.itemsize + layout.nbytes))

    def decode_sum(layout: Layout, messages: Tensor, own: Tensor, *rest: Any) -> None:
        values = layout.numel * (own.itemsize + rest[-1].itemsize)
        moved.append(parts(layout) * ((len(messages) - 1) * layout.nbytes + values))

    whole = torch.empty(LLAMA_8B_BLOCK, dtype=torch.bfloat16)
    kernels = SimpleNamespace(encode=encode, decode_sum=decode_sum)
    with (
        fake_cluster(64),
        patch.object(codec, "select", lambda *_: kernels),
        patch.object(plans, "packing_pays", lambda *_: packs),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        collective("reduce_scatter", whole, WireFormat())()
    backend_calls = sum(event.name.startswith("c10d::") for event in profile.events())
    return {
        "input": "packed" if packs else "summed where it lies",
        "kernels": len(moved),
        "NCCL calls": backend_calls,
        "kernels' memory traffic / S": sum(moved) / whole.nbytes,
    }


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
    if "traffic" in only:
        rows = [codec_traffic(packs) for packs in (False, True)]
        yield Table("host-traffic", "A reduce-scatter of S = 436 MB on 8 nodes of 8", rows)
    if "fsdp" in only:
        rows = [fsdp_calls(ranks) for ranks in (8, 512)]
        yield Table("host-fsdp", "Python and C calls of an FSDP2 step of four blocks", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "collectives", "traffic", "fsdp").parse_args()
    report(args, tables(args.only))
