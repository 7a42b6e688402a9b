"""Tiny transformers models, and both of transformers' ways to load an FP8 checkpoint."""

import json
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from support import error
from transformers.models.auto import modeling_auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

_CLASSES = {
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_NAMES_OF_SIZE = {
    0: "pad_token_id",
    1: "n_group topk_group first_k_dense_replace depth encoder_layers decoder_layers n_layer",
    2: "num_experts_per_tok num_layers num_decoder_layers",
    4: "num_attention_heads num_heads n_head num_key_value_heads num_local_experts num_experts "
    "n_routed_experts encoder_attention_heads decoder_attention_heads",
    32: "head_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    128: "hidden_size d_model embed_dim n_embd out_hidden_size max_position_embeddings",
    192: "intermediate_size intermediate_size_mlp ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    256: "vocab_size",
}
_SIZES = {name: size for size, names in _NAMES_OF_SIZE.items() for name in names.split()}


def _shrunk(config, layers):
    small, count = dict(config), config.get("num_hidden_layers")
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrunk(value, layers)
        elif key in _SIZES and isinstance(value, int):
            small[key] = _SIZES[key]
        elif isinstance(value, list) and len(value) == count:
            small[key] = value[:layers]
    return small | ({"num_hidden_layers": min(count, layers)} if count else {})


def tiny_model(kind, layers=2, **options):
    """Returns the same weights at every call."""
    torch.manual_seed(0)
    model = getattr(transformers, _CLASSES[kind])
    small = _shrunk(model.config_class().to_dict(), layers)
    return model(model.config_class.from_dict(small | options)).eval()


def saved_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def _loaded(kind, folder):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_loads_as(folder, model):
    """Checks every tensor in both loaders, and returns the dequantized model."""
    dequantized, size = (
        _loaded(type(model), folder),
        quantization_of(folder)["weight_block_size"][0],
    )
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # it wants a GPU
        kept = _loaded(type(model), folder).state_dict()
    found = dequantized.state_dict()
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in kept.values())
    for name, expected in model.state_dict().items():
        scale, limit = torch.tensor(1.0), 0.004
        if kept[name].dtype == torch.float8_e4m3fn:
            scale = kept[f"{name}_scale_inv"].repeat_interleave(size, -1)
            scale, limit = scale.repeat_interleave(size, -2), 0.03
        assert error(found[name], expected) < limit, name
        assert error(kept[name].float() * scale, expected) < limit, name
    return dequantized
