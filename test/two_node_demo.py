"""Trains under FSDP2 with each recipe, as 2 nodes of 2 ranks. Start it with `make demo-nodes`.

It runs on NCCL if there is a GPU, and otherwise on the test backend that keeps NCCL's rules. It
fails if a recipe moves the loss by over 0.5% ("lossless" at all), saves no bytes, or compiles a
kernel after its second step, or if a reduce-scatter of S bytes sends over 0.28 S from a node.
"""

import os
import sys
from contextlib import contextmanager

import ranks
import torch
import torch.distributed as dist
import train_fsdp2
import trainer
import wiretap
from llama import Llama
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook

from float8comm import Float8CommConfig
from float8comm.config import RECIPES
from float8comm.distributed import set_topology

NODES = [0, 0, 1, 1]
BACKEND, DEVICE = ("nccl", "cuda") if torch.cuda.is_available() else ("strict", "cpu")


def build(model, recipe, dtype):
    config = recipe and Float8CommConfig(emulate=True, **RECIPES[recipe])
    return train_fsdp2.build(model, config, torch.device(DEVICE), dtype)


@contextmanager
def compilations():
    """Gives a list of how many steps had finished at each call of Triton's compiler."""
    steps, found = [], []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        if DEVICE == "cpu":
            yield found
            return
        from triton import knobs

        with knobs.compilation.scope():
            # Triton calls this even for a kernel that it finds in its cache on disk.
            knobs.compilation.listener = lambda **_: found.append(len(steps))
            yield found


def train(recipe, tokens, steps):
    """Returns the result, and the most kernels that a rank compiled in two steps and after them."""
    torch.manual_seed(0)
    run = build(Llama(64), recipe, train_fsdp2.compute_dtype(torch.device(DEVICE)))
    # The other forms of attention may add in any order, and a lossless run must repeat the plain.
    with compilations() as found, sdpa_kernel(SDPBackend.MATH):
        result = trainer.train(run, tokens, steps, batch=4, context=32)
    late = sum(finished >= 2 for finished in found)
    counts = torch.tensor([len(found) - late, late], device=DEVICE)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return result, *counts.tolist()


def share_leaving_a_node(batch):
    """Of the bytes of bf16 gradients, in a reduce-scatter."""
    run = build(Llama(), "fp8", torch.bfloat16)
    run.loss(batch, batch)  # the first step also connects the ranks
    with wiretap.recording() as calls:
        run.loss(batch, batch)
    reducing = [call for call in calls if call.name in ("reduce_scatter", "all_to_all")]
    size = 2 * sum(parameter.numel() for parameter in Llama().parameters())
    return wiretap.bytes_leaving_node(reducing, NODES) / size


def main():
    args = trainer.options(__doc__, steps=20).parse_args()
    ranks.prepare_backend(BACKEND, int(os.environ["RANK"]), len(NODES))
    dist.init_process_group(BACKEND)
    set_topology(nodes=NODES)
    tokens = trainer.bytes_of(trainer.read_text(args.text)).to(DEVICE)

    plain, *_ = train(None, tokens, args.steps)
    rows, failures, compiled = [("plain", plain.loss)], [], 0
    for recipe in RECIPES:
        ours, early, late = train(recipe, tokens, args.steps)
        change, sent = ours.loss / plain.loss - 1, ours.bytes_sent / ours.bytes_uncompressed
        rows.append((recipe, ours.loss, change, sent, early, late))
        compiled += early
        if not abs(change) <= (0 if recipe == "lossless" else 0.005):
            failures.append(f"{recipe} moved the loss by {change:+.4%}")
        if sent >= 1:
            failures.append(f"{recipe} saved no bytes")
        if late:
            failures.append(f"{recipe} compiled {late} kernels after its second step")
    if DEVICE != "cpu" and not compiled:
        failures.append("no Triton kernel was compiled")
    share = share_leaving_a_node(tokens[None, :64])
    if not 0.25 <= share <= 0.28:
        failures.append("a reduce-scatter should send from 0.25 to 0.28 S")

    if is_reporting := trainer.is_reporting():
        headers = "held-out loss", "change", "bytes", "kernels compiled", "after step 2"
        print(tabulate(rows, ("", *headers), "plain", floatfmt=("", ".4f", "+.3%", ".2f")))
        print(f"On {BACKEND}, a reduce-scatter of S bytes of bf16 sends {share:.3f} S from a node.")
    dist.barrier()
    dist.destroy_process_group()
    if is_reporting and failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
