import re

import pytest
import torch
from checkpoints import assert_loads_as, quantization_of
from commands import output_of
from fine_tuning import MODEL
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file, save_model
from support import assert_near, error
from transformers import LlamaConfig, LlamaForCausalLM

from float8comm import Float8CommConfig, dequantize_, quantize_
from float8comm.integrations.transformers import save_fp8


def test_the_exported_model_loads_as_it_was_written():
    out = output_of("examples/export_fp8.py", "--steps", 5, ranks=2)
    assert 0 < float(re.search(r"logits differ by (\S+)% ", out)[1]) < 5


def test_smollm2_from_fp32_masters(tmp_path):
    model = LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    save_fp8(model, tmp_path)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    loaded = assert_loads_as(tmp_path, model).state_dict()
    worst = max(error(loaded[name], weight) for name, weight in model.state_dict().items())
    print(f"{size / 1e6:.1f} MB, and weights at worst {worst:.2%} off")
    assert size <= 170e6 and quantization_of(tmp_path)["weight_block_size"] == [64, 64]


def test_hugging_face_says_to_dequantize_and_then_saves_and_merges(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes))
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    quantize_(model, Float8CommConfig(store_frozen=True))
    tokens, file = torch.arange(8)[None], tmp_path / "weights"
    saves = (
        lambda: save_file(base.state_dict(), file),
        lambda: save_model(base, file),
        lambda: base.save_pretrained(tmp_path),
    )
    with torch.no_grad():
        expected = model(tokens).logits
    for call in *saves, model.merge_adapter:
        with pytest.raises(RuntimeError, match="dequantize_"):
            call()
    dequantize_(model)
    model.merge_and_unload()
    for save in saves:
        save()
    assert_near(LlamaForCausalLM.from_pretrained(tmp_path)(tokens).logits, expected, 1e-5)
