"""Weight deltas beside stock bf16 FSDP2. All but the kernels need root."""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import cycle, product

import harness
import torch
import torch.distributed as dist
from convergence import CPU, text
from fine_tuning import MODEL
from huggingface_hub import snapshot_download
from report import Table, report
from steps import Step, step_of
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from float8comm import Float8CommConfig, quantize_, track
from float8comm.cli.measure import Row, alternate
from float8comm.codec import deltas, native

# isort: split
import train_fsdp2
import trainer
from llama import Llama

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
LOSSLESS, FOUR_BITS = map(Float8CommConfig.from_recipe_name, ("lossless", "4bit"))
CONFIGS = {
    "PyTorch": None,
    "PyTorch, not resharding across nodes": None,
    "fp8": Float8CommConfig(),
    "lossless": LOSSLESS,
    "4bit": FOUR_BITS,
}
CHANGES = {"2e-4": 2e-4, "6e-5": 6e-5, "4e-6": 4e-6, "2e-7": 2e-7, "none": 0.0, "unrelated": None}


def before_and_after(like: torch.Tensor, change: float | None) -> list[torch.Tensor]:
    """Weights of deviation 0.02, which move by a normal change, or are drawn again."""
    weights, noise = 0.02 * torch.randn_like(like), torch.randn_like(like)
    return [weights, 0.02 * noise if change is None else weights + change * noise]


def moving(side: str, change: float | None) -> tuple[nn.Module, Step]:
    """A sharded model, and a call that moves all its masters by that much."""
    model, in_node = Llama(512, 4), dist.get_world_size() // 2
    if config := CONFIGS.get(side, side):  # or any other recipe
        quantize_(model, config)
    reshards = (in_node > 1 and in_node) if "resharding" in side else None
    for layer in model.layers:
        fully_shard(layer, mp_policy=BF16, reshard_after_forward=reshards)
    masters = [p.data.to_local() for p in fully_shard(model, mp_policy=BF16).parameters()]
    torch.manual_seed(dist.get_rank())
    states = cycle(zip(*(before_and_after(own, change) for own in masters), strict=True))
    return model, lambda: torch._foreach_copy_(masters, next(states))


def moving_step(side: str, change: float) -> tuple[nn.Module, Step]:
    model, move = moving(side, change)
    step = step_of(model, 32)
    return model, lambda: (move(), step())


def forward_bytes() -> list[Row]:
    def sent(side: str, change: float | None) -> int:
        (model, move), batch = moving(side, change), torch.randint(256, (1, 32))
        move(), model(batch).sum().backward(), move()
        return harness.bytes_out_of(lambda: model(batch))

    plain = sent("PyTorch", 0)
    return [{"change": name, "bytes": sent("lossless", c) / plain} for name, c in CHANGES.items()]


def speed(gbit: float, repeats: int) -> list[Row]:
    runs = {side: moving_step(side, CHANGES["6e-5"]) for side in CONFIGS}
    with track() as traffic:
        runs["4bit"][1]()
    steps = {side: step for side, (_, step) in runs.items()}
    for step in steps.values():
        step()
    times = alternate(steps, repeats)
    rows = []
    for side, (model, step) in runs.items():
        # Gloo's reduce-scatter sends twice what NCCL's does, so an exact one is counted as NCCL's.
        # A ring sends out of a node what each rank sends to the next.
        is_exact = not (CONFIGS[side] and CONFIGS[side].grad_format)
        model.set_requires_gradient_sync(not is_exact)
        sent = harness.bytes_out_of(step)
        sent += is_exact * traffic.operations["fsdp reduce_scatter"].bytes_uncompressed
        row = {"ranks a node": dist.get_world_size() // 2, "Gbit/s": f"{gbit:g}"}
        row |= {"side": side, "speed-up": times["PyTorch"] / times[side]}
        rows.append(row | {"bytes beside NCCL's": sent / traffic.bytes_uncompressed})
    return [row for row in rows if row["side"] != "PyTorch"]


def adapters(folder: str) -> list[Row]:
    """A step of LoRA, and then generation, for a pretrained model."""
    import peft
    import transformers

    def sent(config: Float8CommConfig | None) -> dict[str, int]:
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
        if config:
            quantize_(model, config)
        for module in *base.model.layers, base:
            fully_shard(module, mp_policy=BF16)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
        batch = torch.randint(1000, (1, 16))

        def step() -> None:
            base(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step(), step()
        generate = partial(base.generate, batch, min_new_tokens=8, max_new_tokens=8)
        calls = {"a step of LoRA": step, "8 tokens, after a step": generate, "8 more": generate}
        return {name: harness.bytes_out_of(call) for name, call in calls.items()}

    plain, ours = sent(None), sent(LOSSLESS)
    return [
        {"work": name, "PyTorch MB": plain[name] / 1e6, "lossless MB": ours[name] / 1e6}
        | {"bytes": ours[name] / plain[name]}
        for name in plain
    ]


def kernels(repeats: int) -> list[Row]:
    torch.set_num_threads(1)
    harness.keep_freed_memory()
    rows, like = [], torch.empty(1 << 23)
    for name, change in CHANGES.items():
        base, values = (x.bfloat16() for x in before_and_after(like, change))
        # There and back, so that every repeat starts from the same base.
        messages = [deltas.encode(*pair)[0][None] for pair in ((values, base), (base, values))]
        row, held = {"change": name}, base[None].clone()
        for index, kind in enumerate(native.INSTRUCTION_SETS[:2]):
            native.instruction_set = index
            calls = {"encode": partial(deltas.encode, values, base)}
            calls["decode"] = lambda m=cycle(messages), to=held: deltas.apply_(next(m), to)  # noqa: B008
            held.copy_(base)
            times = alternate(calls, repeats)
            row |= {f"{call}, {kind}": round(len(base) / t / 1e6) for call, t in times.items()}
        rows.append(row)
    return rows


def memory(config: Float8CommConfig | None, blocks: int) -> int:
    """The peak of two steps."""
    before, model = harness.resident_bytes(), Llama(256, blocks)
    if config is not None:
        quantize_(model, config)
    step = step_of(train_fsdp2.shard(model, CPU, torch.bfloat16), 32)
    return harness.peak_resident_bytes(lambda: (step(), step())) - before


def trained(config: Float8CommConfig | None, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    run = train_fsdp2.build(Llama(64, 2), config, CPU, torch.bfloat16)
    loss = trainer.train(run, text(), steps, seed=seed).loss
    harness.progress(f"seed {seed}: {loss:.4f}")
    return loss


def training(steps: int) -> list[Row]:
    losses = {str(seed): [trained(c, steps, seed) for c in (None, FOUR_BITS)] for seed in range(3)}
    return loss_rows(losses)


def loss_rows(losses: dict[str, list[float]]) -> list[Row]:
    mean = [statistics.mean(side) for side in zip(*losses.values(), strict=True)]
    return [
        {"seed": seed, "stock": f"{plain:.4f}", "4bit": f"{ours:.4f}"}
        | {"change, %": 100 * (ours / plain - 1)}
        for seed, (plain, ours) in (losses | {"mean": mean}).items()
    ]


def memories() -> list[Row]:
    rows = []
    for ranks, blocks in product((2, 4), (8, 32)):
        with torch.device("meta"):
            copy = 2 * sum(p.numel() for p in Llama(256, blocks).parameters()) / (ranks // 2)
        plain, ours = (
            harness.on_ranks(memory, config, blocks, ranks=ranks, gbit=10)
            for config in (None, LOSSLESS)
        )
        row = {"ranks a node": ranks // 2, "blocks": blocks, "copy, MB": copy / 1e6}
        rows.append(row | {"the rest, MB": (ours - plain - copy) / 1e6})
    return rows


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "bytes" in only:
        rows = harness.on_ranks(forward_bytes, gbit=10)
        yield Table("deltas-bytes", "A forward's bytes, beside stock FSDP2's", rows)
    if "speed" in only:
        rows = []
        for ranks, gbit, repeats in (2, 0.1, 3), (2, 1, 7), (4, 1, 3):
            rows += harness.on_ranks(speed, gbit, 1 if quick else repeats, ranks=ranks, gbit=gbit)
        yield Table("deltas-speed", "A step of the 13M-parameter Llama on 2 nodes", rows)
    if "adapters" in only:
        # The nodes reach only each other.
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        yield Table("deltas-adapters", MODEL, harness.on_ranks(adapters, folder, gbit=10))
    if "memory" in only:
        yield Table("deltas-memory", "Peak memory of a rank, beyond stock FSDP2's", memories())
    if "training" in only:
        rows = harness.on_ranks(training, 20 if quick else 1000, gbit=10)
        yield Table("deltas-training", "Held-out loss", rows)
    if "kernels" in only:
        yield Table("deltas-kernels", "Millions of weights a second", kernels(3 if quick else 21))


if __name__ == "__main__":
    parts = "bytes", "speed", "adapters", "memory", "training", "kernels"
    args = harness.options(__doc__, *parts).parse_args()
    report(args, tables(args.only, args.quick))
