"""From FSDP2 to an FP8 checkpoint.   torchrun --nproc-per-node 2 examples/export_fp8.py

It trains a small Llama, saves it with save_fp8, and loads the folder with from_pretrained.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import trainer
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM

from float8comm.integrations.transformers import save_fp8

if __name__ == "__main__":
    parser = trainer.options(__doc__, steps=50)
    parser.add_argument("--output", type=Path, help="where to keep the checkpoint")
    args, device = parser.parse_args(), trainer.start()
    tokens = trainer.bytes_of(trainer.read_text(args.text)).to(device)

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    trainer.train(trainer.run_of(model, dist.get_rank()), tokens, args.steps, label="training")

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        trained = model(batch := tokens[None, :64]).logits.cpu()

        save_fp8(model, directory := args.output or Path(scratch))  # on every rank

        if dist.get_rank() == 0:
            # On a GPU that multiplies FP8, leave out quantization_config to keep the weights FP8.
            dequantize = FineGrainedFP8Config(dequantize=True)
            loaded = AutoModelForCausalLM.from_pretrained(directory, quantization_config=dequantize)
            error = (loaded(batch.cpu()).logits - trained).norm() / trained.norm()
            print(f"The loaded model's logits differ by {error:.2%} from the trained model's.")
    dist.barrier()
    dist.destroy_process_group()
