"""Training with Muon under each recipe, over many seeds, and what Muon's own step sends."""

import statistics
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace

import harness
import torch
import torch.distributed as dist
from adam_error import Muon
from report import Table, report
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from float8comm import Float8CommConfig, PerTensor, WireFormat, track
from float8comm.accuracy import Rounder
from float8comm.cli.measure import Row
from float8comm.config import RECIPES
from float8comm.distributed import compress_collectives

# isort: split
import trainer
from llama import Llama, next_token_loss

RANKS, RATE = 2, 3e-2
ROTATED = WireFormat(torch.int8, rotate=True)
STOCK = Float8CommConfig(weight_format=None, grad_format=None)
CONFIGS = {
    f'`"{name}"`': Float8CommConfig.from_recipe_name(name) for name in RECIPES if name != "lossless"
}
CONFIGS["rotated INT8 gradients"] = replace(STOCK, grad_format=ROTATED)
POOR, POOR_SEEDS = "INT4 per tensor (poor)", 4  # a control, whose harm shows at once
CONFIGS[POOR] = replace(STOCK, grad_format=WireFormat(torch.int4, PerTensor()))
STEP_FORMATS = {"exact": None, "e4m3": WireFormat(), "rotated INT8": ROTATED}


def simulated(model: nn.Module, config: Float8CommConfig) -> trainer.Run:
    """Rounds in one process what ranks would send, with the library's codec.

    Weights and each rank's gradients are rounded as FSDP2 sends them, and the terms are summed in
    fp32. FSDP2 would leave a rank's own term exact, but on many ranks that hardly counts.
    """
    rounder, gathered = Rounder(model, config), deepcopy(model)
    masters, weights = dict(model.named_parameters()), list(gathered.parameters())

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        for (name, master), weight in zip(masters.items(), weights, strict=True):
            weight.data = rounder.weight(name, master) if name in rounder.chosen else master.data
        if not torch.is_grad_enabled():
            return next_token_loss(gathered(inputs), targets)
        for own_inputs, own_targets in zip(inputs.chunk(RANKS), targets.chunk(RANKS), strict=True):
            value = next_token_loss(gathered(own_inputs), own_targets)
            terms = torch.autograd.grad(value / RANKS, weights)
            for (name, master), term in zip(masters.items(), terms, strict=True):
                sent = rounder.gradient(name, term)
                master.grad = sent if master.grad is None else master.grad + sent
        return value.detach()

    return trainer.Run(masters.values(), loss, data_rank=0)


def matrices_of(model: Llama) -> list[nn.Parameter]:
    return [p for p in model.layers.parameters() if p.ndim == 2]


def held_out_loss(config: Float8CommConfig, seed: int, steps: int) -> float:
    """A seed chooses the first weights and the batches. AdamW takes what Muon does not."""
    torch.manual_seed(seed)
    model, text = Llama(64, 2), trainer.bytes_of(trainer.read_text(None))
    matrices = matrices_of(model)

    def optimizers(parameters: Iterable[nn.Parameter], rate: float) -> list[torch.optim.Optimizer]:
        others = [p for p in parameters if p not in set(matrices)]
        return [Muon(matrices, rate, adjust_lr_fn="match_rms_adamw"), *trainer.adamw(others, rate)]

    run = simulated(model, config)
    return trainer.train(run, text, steps, seed=seed, rate=RATE, optimizers_for=optimizers).loss


def by_recipe(seeds: int, steps: int) -> Table:
    stock, rows = [held_out_loss(STOCK, seed, steps) for seed in range(seeds)], []
    mean = statistics.mean(stock)
    for name, config in CONFIGS.items():
        harness.progress(name)
        changes = [
            100 * (held_out_loss(config, seed, steps) - plain) / mean
            for seed, plain in enumerate(stock[:POOR_SEEDS] if name == POOR else stock)
        ]
        change, error = statistics.mean(changes), statistics.stdev(changes) / len(changes) ** 0.5
        rows.append(
            {"recipe": name, "seeds": len(changes), "change, %": f"{change:.2f} ± {error:.2f}"}
        )
    spread = f"{statistics.stdev(stock) / mean:.2%}"
    title = f"Held-out loss under Muon, against stock's {mean:.4f}, whose spread is {spread}"
    return Table("muon", title, rows)


def block_gradients() -> list[Tensor]:
    """Of a block's matrices, on real text. Every rank gets the same."""
    torch.manual_seed(0)
    model = Llama(128, 1)
    rows = trainer.bytes_of(trainer.read_text(None))[: 8 * 65].view(8, 65)
    loss = next_token_loss(model(rows[:, :-1]), rows[:, 1:])
    return list(torch.autograd.grad(loss, matrices_of(model)))


def sharded_muon(gradients: list[Tensor]) -> torch.optim.Muon:
    """PyTorch's own, on zero weights that are sharded as FSDP2 shards them."""
    mesh, weights = init_device_mesh(gradients[0].device.type, (dist.get_world_size(),)), []
    for gradient in gradients:
        sharded = distribute_tensor(gradient, mesh, [Shard(0)])
        weights.append(nn.Parameter(torch.zeros_like(sharded)))
        weights[-1].grad = sharded
    return torch.optim.Muon(weights)


def weights_of(optimizer: torch.optim.Optimizer) -> Tensor:
    weights = optimizer.param_groups[0]["params"]
    return torch.cat([weight.detach().full_tensor().flatten() for weight in weights])


def by_step_format() -> list[Row]:
    gradients, ranks, rows, exact = block_gradients(), dist.get_world_size(), [], None
    one_gather = 2 * sum(gradient.numel() for gradient in gradients) * (ranks - 1) / ranks
    for name, format in STEP_FORMATS.items():
        optimizer = sharded_muon(gradients)
        with track() as traffic, compress_collectives(None, format=format, min_bytes=0):
            optimizer.step()
        moved = weights_of(optimizer)
        exact = moved if exact is None else exact
        rows.append(
            {"ranks": ranks, "format": name, "bytes / a gather's": traffic.bytes_sent / one_gather}
            | {"update's error, %": 100 * ((moved - exact).norm() / exact.norm()).item()}
        )
    return rows


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "step" in only:
        rows = [row for ranks in (2, 4) for row in harness.on_ranks(by_step_format, ranks=ranks)]
        yield Table("muon-step", "Muon's step, beside one gather of its matrices in bf16", rows)
    if "training" in only:
        torch.set_num_threads(1)
        yield by_recipe(2, 10) if quick else by_recipe(13, 300)


if __name__ == "__main__":
    args = harness.options(__doc__, "step", "training").parse_args()
    report(args, tables(args.only, args.quick))
