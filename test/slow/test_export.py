import re

import pytest
import torch
from commands import output_of
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file, save_model
from support import assert_near
from transformers import LlamaConfig, LlamaForCausalLM

from float8comm import Float8CommConfig, dequantize_, quantize_


def test_the_exported_model_loads_as_it_was_written():
    out = output_of("examples/export_fp8.py", "--steps", 5, ranks=2)
    assert float(re.search(r"Logits differ by (\S+) ", out)[1]) == 0
    assert 0 < float(re.search(r"and by (\S+)% ", out)[1]) < 5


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
