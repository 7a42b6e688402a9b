"""Forward and backward under each kind of parallelism, on a limited link. It needs root."""

from collections.abc import Callable, Iterator

import harness
import torch
import torch.distributed as dist
from report import Plot, Table, report
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, quantize_
from float8comm.cli.measure import Row, alternate

# isort: split
from llama import Llama, next_token_loss

Step = Callable[[], None]
CPU = torch.device("cpu")


def step_of(model: nn.Module, tokens: int, *, accumulates: bool = False) -> Step:
    batch = torch.randint(256, (tokens // 32, 32))

    def step() -> None:
        if not accumulates:
            model.zero_grad()
        next_token_loss(model(batch), batch).backward()

    return step


def sharded(side: str) -> nn.Module:
    model = Llama(512, 4)
    if side == "float8comm":
        quantize_(model, Float8CommConfig())
    elif side == "torchao":
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model.layers, config=config)
    for module in (*model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    return model


def replicated(side: str, dtype: torch.dtype, *, accumulates: bool = False) -> Step:
    model = DistributedDataParallel(Llama(512, 4).to(dtype), gradient_as_bucket_view=True)
    if side == "float8comm":
        dist8.compress_gradients(model)
    elif dtype == torch.float32:
        # Under its own name, PyTorch refuses this hook without NCCL.
        model.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    return step_of(model, 32, accumulates=accumulates)


def bottlenecks(count: int) -> nn.Sequential:
    """Wide activations and little compute, since a CPU computes far more slowly than it sends."""
    pairs = (
        [nn.Linear(2048, 32, False), nn.GELU(), nn.Linear(32, 2048, False)] for _ in range(count)
    )
    return nn.Sequential(*(nn.Sequential(*pair) for pair in pairs)).bfloat16()


def tensor_parallel(side: str) -> Step:
    styles = tp.ColwiseParallel, tp.RowwiseParallel
    if side == "float8comm":
        styles = dist8.Float8CommColwiseParallel, dist8.Float8CommRowwiseParallel
    plan = {"*.0": styles[0](), "*.2": styles[1]()}
    model = tp.parallelize_module(bottlenecks(2), init_device_mesh("cpu", (2,)), plan)
    x = torch.randn(1024, 2048, dtype=torch.bfloat16, requires_grad=True)
    return lambda: torch.autograd.grad(model(x), [x, *model.parameters()], x)[0].sum()


def pipelined(side: str) -> Step:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def loss(y: Tensor, target: Tensor) -> Tensor:
        return y[:, 0].sum()

    kind = dist8.Float8CommPipelineStage if side == "float8comm" else PipelineStage
    schedule = ScheduleGPipe(kind(bottlenecks(1), dist.get_rank(), 2, CPU), 16, loss)
    x = torch.randn(4096, 2048, dtype=torch.bfloat16)
    if dist.get_rank() == 0:
        return lambda: schedule.step(x)
    return lambda: schedule.step(target=x, return_outputs=False)


KINDS: dict[str, Callable[[str], Step]] = {
    "FSDP2": lambda side: step_of(sharded(side), 32),
    "DDP": lambda side: replicated(side, torch.bfloat16),
    "DDP, fp32 with bf16 hook": lambda side: replicated(side, torch.float32),
    "tensor parallel": tensor_parallel,
    "pipeline parallel": pipelined,
}


def compared(steps: dict[str, Step], repeats: int) -> list[Row]:
    for step in steps.values():
        step()
    times = alternate(steps, repeats)
    sent = {side: harness.bytes_out_of(step) for side, step in steps.items()}
    return [
        {
            "side": side,
            "ms": times[side] * 1e3,
            "speed-up": times["PyTorch"] / times[side],
            "bytes": sent[side] / sent["PyTorch"],
        }
        for side in steps
    ]


def fsdp(repeats: int) -> list[Row]:
    rows = []
    for tokens, ours in (32, "torchao"), (2048, "float8comm"):  # `every_kind` has ours at 32
        steps = {side: step_of(sharded(side), tokens) for side in ("PyTorch", ours)}
        found = compared(steps, repeats if tokens == 32 else 3)
        columns = {name: found[1][name] for name in ("side", "speed-up", "bytes")}
        rows.append({"tokens a rank": tokens} | columns)
    return rows


def every_kind(gbit: float, repeats: int) -> list[Row]:
    rows, repeats = [], repeats * (3 if gbit > 1 else 1)  # a fast link's results are noisier
    for name, build in KINDS.items():
        harness.progress(f"{name} at {gbit} Gbit/s")
        plain, ours = compared({side: build(side) for side in ("PyTorch", "float8comm")}, repeats)
        row = {"parallelism": name, "Gbit/s": f"{gbit:g}", "PyTorch ms": plain["ms"]}
        rows.append(
            row
            | {"float8comm ms": ours["ms"], "speed-up": ours["speed-up"], "bytes": ours["bytes"]}
        )
    return rows


def accumulation(repeats: int) -> list[Row]:
    """All four take turns, so that the two speed-ups meet the same noise."""
    loops = {"cleared": False, "accumulated": True}
    steps = {
        f"{side}, {loop}": replicated(side, torch.bfloat16, accumulates=accumulates)
        for loop, accumulates in loops.items()
        for side in ("PyTorch", "float8comm")
    }
    for step in 2 * list(steps.values()):  # DDP rebuilds its buckets, and then a residual starts
        step()
    times, rows = alternate(steps, repeats), []
    for loop in loops:
        stock, ours = times[f"PyTorch, {loop}"], times[f"float8comm, {loop}"]
        row = {"gradients": loop, "PyTorch ms": stock * 1e3, "float8comm ms": ours * 1e3}
        rows.append(row | {"speed-up": stock / ours})
    return [row | {"share of the first": row["speed-up"] / rows[0]["speed-up"]} for row in rows]


def peak_memory(side: str) -> int:
    before = harness.resident_bytes()
    step = step_of(sharded(side), 32)
    step()
    return harness.peak_resident_bytes(step) - before


def tables(only: list[str], repeats: int) -> Iterator[Table]:
    if "fsdp" in only:
        rows = harness.on_ranks(fsdp, repeats, gbit=1)
        yield Table("fsdp", "FSDP2, 13M-parameter Llama in bf16, 2 ranks, 1 Gbit/s", rows)
    if "memory" in only:
        peaks = {side: harness.on_ranks(peak_memory, side) for side in ("PyTorch", "float8comm")}
        rows = [{"side": s, "MB": n / 1e6, "ratio": n / peaks["PyTorch"]} for s, n in peaks.items()]
        yield Table("fsdp-memory", "Peak memory of that model and its step", rows)
    if "accumulation" in only:
        rows = harness.on_ranks(accumulation, 2 * repeats, gbit=0.5)
        yield Table("accumulation", "DDP in bf16 without no_sync, 2 ranks, 500 Mbit/s", rows)
    if "kinds" in only:
        rows = [r for g in (0.5, 1, 10) for r in harness.on_ranks(every_kind, g, repeats, gbit=g)]
        title = "A communication-bound step beside stock PyTorch in bf16 (2 CPU ranks, gloo)"
        yield Table("steps", title, rows, Plot("parallelism", "speed-up", "Gbit/s"))
        columns = "parallelism", "speed-up"
        headline = [{name: row[name] for name in columns} for row in rows if row["Gbit/s"] == "1"]
        yield Table("headline", "The README's table: at 1 Gbit/s", headline)


if __name__ == "__main__":
    args = harness.options(__doc__, "fsdp", "memory", "accumulation", "kinds").parse_args()
    report(args, tables(args.only, 2 if args.quick else 9))
