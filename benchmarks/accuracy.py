"""Signal to noise of each format on distilgpt2, and how auto scaling recovers."""

import math
import statistics
import time
from collections.abc import Iterator

import harness
import torch
import torch.distributed as dist
from codec import round_trip
from report import Plot, Table, report
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import (
    MXFP8,
    NVFP4,
    AutoScaling,
    CommState,
    Float8CommConfig,
    PerRow,
    PerTensor,
    WireFormat,
)
from float8comm.cli.measure import Row, alternate
from float8comm.distributed import compress_gradients

# isort: split
import train_fsdp2
import trainer
from llama import Llama

FORMATS = {
    "e5m2 per tensor": WireFormat(torch.float8_e5m2, PerTensor()),
    "e4m3 per tensor": WireFormat(None, PerTensor()),
    "e4m3 per row": WireFormat(None, PerRow()),
    "e4m3 per 128": WireFormat(),
    "int8 per 128": WireFormat(torch.int8),
    "int8 per 128, rotated": WireFormat(torch.int8, rotate=True),
    "int4 per 128": WireFormat(torch.int4),
    "int4 per 128, rotated": WireFormat(torch.int4, rotate=True),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
}


def decibels(found: Tensor, exact: Tensor) -> float:
    return 20 * math.log10(exact.double().norm() / (found.double() - exact).norm())


def signal_to_noise() -> list[Row]:
    make, tokens = train_fsdp2.from_hugging_face("distilbert/distilgpt2", trainer.read_text(None))
    model, batch = make().eval(), tokens[:1024].view(4, 256)
    output = model(batch, labels=batch, output_hidden_states=True)
    output.loss.backward()
    weights = [p for p in model.transformer.h.parameters() if p.ndim == 2]
    kinds = {
        "weights": [weight.detach() for weight in weights],
        "activations": [hidden.detach() for hidden in output.hidden_states[1:-1]],
        "gradients": [weight.grad for weight in weights],
    }
    return [
        {"format": name}
        | {
            f"{kind}, dB": sum(decibels(round_trip(x, format)(), x) for x in found) / len(found)
            for kind, found in kinds.items()
        }
        for name, format in FORMATS.items()
    ]


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 << 14))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight @ x


def recovery(steps: int) -> list[Row]:
    policies = {"auto": AutoScaling(interval=2, window=10), "fixed": AutoScaling(interval=10**9)}
    policies["default format"] = None
    torch.manual_seed(0)
    shared = torch.randn(1 << 14)
    torch.manual_seed(dist.get_rank() + 1)
    # Ranks agree, so the sum overflows; or one outlier pushes the rest to the smallest codes.
    overflowing = shared.sign() + torch.randn(1 << 14) / 10
    underflowing = torch.randn(1 << 14) * 1e-5
    underflowing[-1 - dist.get_rank()] = underflowing[dist.get_rank()] = 1
    rows = []
    for case, gradient in ("overflow", overflowing), ("underflow", underflowing):
        dist.all_reduce(exact := gradient / dist.get_world_size())
        for name, policy in policies.items():
            model = DistributedDataParallel(probe := Probe())
            compress_gradients(model, Float8CommConfig(grad_scaling=policy))
            optimizer = torch.optim.SGD(model.parameters(), 0.0)
            for step in range(1, steps + 1):
                optimizer.zero_grad()
                model(gradient).backward()
                optimizer.step()
                if step in (2, 8, 32, steps):
                    row = {"case": f"{case}, {name}", "step": step, "pre_scale": None}
                    if policy is not None:
                        state = CommState(model).state_dict()["scaling"]["replicate"]["weight"]
                        row["pre_scale"] = state["pre_scale"].item()
                    rows.append(row | {"dB": decibels(probe.weight.grad[8:-8], exact[8:-8])})
    return rows


def cost(repeats: int) -> list[Row]:
    config, batch, endings = (
        Float8CommConfig(grad_scaling=AutoScaling()),
        torch.randint(256, (1, 32)),
        [],
    )
    run = train_fsdp2.build(Llama(512, 4), config, torch.device("cpu"), torch.bfloat16)
    # It does nothing itself, so its time is that of ending the policy's step.
    optimizer = torch.optim.SGD(run.parameters, 0.0)

    def step() -> None:
        run.loss(batch, batch)
        optimizer.zero_grad()
        dist.barrier()
        started = time.perf_counter()
        optimizer.step()
        endings.append(time.perf_counter() - started)

    seconds, ending = alternate({"step": step}, repeats)["step"], statistics.median(endings)
    row = {"updating scales, ms": ending * 1e3}
    return [row | {"share of the step, %": 100 * ending / seconds}]


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "noise" in only:
        title = "Signal to noise on distilgpt2, the mean over tensors"
        yield Table("noise", title, signal_to_noise(), Plot("format", "gradients, dB"))
    if "auto" in only:
        rows = harness.on_ranks(recovery, 64, ranks=8)
        yield Table(
            "auto", "Auto scaling beside a fixed pre_scale", rows, Plot("step", "dB", "case")
        )
        rows = harness.on_ranks(cost, 3 if quick else 21, gbit=1)
        yield Table("auto-cost", "What auto scaling adds to an FSDP2 step at 1 Gbit/s", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "noise", "auto").parse_args()
    report(args, tables(args.only, args.quick))
