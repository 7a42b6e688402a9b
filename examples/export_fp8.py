"""From FSDP2 to an FP8 checkpoint.   torchrun --nproc-per-node 2 examples/export_fp8.py

The checkpoint has Hugging Face's fine-grained FP8 layout, and is loaded with from_pretrained.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import trainer
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM

from float8comm import track
from float8comm.distributed import gather_weights


def save(model: LlamaForCausalLM, directory: Path) -> None:
    """Every rank calls this. For a large model, write a file every few gigabytes instead."""
    tensors = {name: tensor.cpu() for name, tensor in gather_weights(model, dst=0)}
    if dist.get_rank() == 0:
        config = copy.deepcopy(model.config)
        config.quantization_config = FineGrainedFP8Config(weight_block_size=(128, 128))
        config.save_pretrained(directory)
        save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})


def dequantized_by_hand(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {name: t for name, t in tensors.items() if not name.endswith("_scale_inv")}
    for name, codes in state.items():
        if (scale := tensors.get(f"{name}_scale_inv")) is not None:
            scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
            state[name] = codes.float() * scale[: codes.size(0), : codes.size(1)]
    return state


@torch.no_grad()
def check(directory: Path, config: LlamaConfig, batch: Tensor, trained: Tensor) -> None:
    # On a GPU that multiplies FP8, leave out quantization_config to keep the weights in FP8.
    loaded = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    by_hand = LlamaForCausalLM(config).eval()
    by_hand.load_state_dict(dequantized_by_hand(load_file(directory / "model.safetensors")))
    logits = loaded(batch).logits
    difference = (logits - by_hand(batch).logits).abs().max()
    print(f"Logits differ by {difference:g} from those of the weights dequantized by hand,")
    print(f"and by {(logits - trained).norm() / trained.norm():.2%} from the trained model's.")
    if difference > 1e-5:
        sys.exit("the checkpoint did not load as it was written")


if __name__ == "__main__":
    parser = trainer.options(__doc__, steps=50)
    parser.add_argument("--output", type=Path, help="where to keep the checkpoint")
    args, device = parser.parse_args(), trainer.start()
    tokens = trainer.bytes_of(trainer.read_text(args.text)).to(device)

    torch.manual_seed(0)
    # transformers needs sizes that are multiples of the block. Shards may still cut through blocks.
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    trainer.train(trainer.run_of(model, dist.get_rank()), tokens, args.steps, label="training")
    with torch.no_grad():
        trained = model(batch := tokens[None, :64]).logits

    with tempfile.TemporaryDirectory() as scratch, track() as traffic:
        save(model, directory := args.output or Path(scratch))
        if dist.get_rank() == 0:
            check(directory, model.config, batch.cpu(), trained.cpu())
    dist.barrier()
    if trainer.is_reporting():
        print(traffic)
    dist.destroy_process_group()
