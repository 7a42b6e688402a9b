"""Generates with the weights that grpo_trainer.py sends.   python examples/grpo_engine.py weights/

It stands in for an inference engine, and shares only the directory with the trainer.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from float8comm.distributed import WeightReceiver

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="as given to the trainer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--until", type=int, default=4, help="the last version to wait for")
    parser.add_argument("--output", help="where to save the last weights")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # A Llama's checkpoint has the model's own names. An engine's load_weights maps any others.
    weights, prompt = model.state_dict(), tokenizer("21 + 21 is", return_tensors="pt").input_ids

    receiver = WeightReceiver(args.directory)
    while (receiver.version or 0) < args.until:
        before, count = receiver.version, 0
        for name, tensor in receiver.updates():
            weights[name].copy_(tensor)
            count += 1
        if receiver.version == before:
            time.sleep(0.2)
            continue
        text = tokenizer.decode(model.generate(prompt, max_new_tokens=8, do_sample=False)[0])
        print(f"version {receiver.version}, {count} new tensors: {text!r}", flush=True)
    if args.output:
        model.save_pretrained(args.output)
