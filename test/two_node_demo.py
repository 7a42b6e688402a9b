"""The FSDP2 demo on the NCCL route, as 2 nodes of 2 ranks. Start it with `make demo-nodes`.

It runs on NCCL if there is a GPU, and otherwise on the test backend that keeps NCCL's rules. It
fails if the loss moves by over 0.5%, or a reduce-scatter of S bytes sends over 0.28 S from a node.
"""

import os
import sys

import ranks
import torch
import torch.distributed as dist
import train_fsdp2
import trainer
import wiretap
from llama import Llama

from float8comm import Float8CommConfig
from float8comm.distributed import set_topology

NODES = [0, 0, 1, 1]


def main():
    args = trainer.options(__doc__).parse_args()
    backend, device = ("nccl", "cuda") if torch.cuda.is_available() else ("strict", "cpu")
    ranks.prepare_backend(backend, int(os.environ["RANK"]), len(NODES))
    dist.init_process_group(backend)
    set_topology(nodes=NODES)

    def build(compress, dtype):
        config = Float8CommConfig(emulate=True) if compress else None
        return train_fsdp2.build(Llama(), config, torch.device(device), dtype)

    tokens = trainer.bytes_of(trainer.read_text(args.text)).to(device)
    run, batch = build(True, torch.bfloat16), tokens[None, :64]
    run.loss(batch, batch)  # the first step also connects the ranks
    with wiretap.recording() as calls:
        run.loss(batch, batch)
    reducing = [call for call in calls if call.name in ("reduce_scatter", "all_to_all")]
    size = 2 * sum(parameter.numel() for parameter in Llama().parameters())
    share, is_reporting = wiretap.bytes_leaving_node(reducing, NODES) / size, trainer.is_reporting()
    dtype = train_fsdp2.compute_dtype(torch.device(device))
    plain, ours = trainer.compare(lambda compress: build(compress, dtype), tokens, args.steps)
    change = ours.loss / plain.loss - 1
    if is_reporting:
        print(f"On {backend}, a reduce-scatter of S bytes of bf16 sends {share:.3f} S from a node.")
        sys.exit(abs(change) > 0.005 or not 0.25 <= share <= 0.28)


if __name__ == "__main__":
    main()
