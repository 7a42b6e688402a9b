"""Weights that another library quantizes are left alone, and gradients are still compressed."""

import copy
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torchao.quantization as ao
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import DEVICE, on_ranks
from support import assert_between, assert_equal, each, error, expand, randn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from training import assert_same_gradients, shard, step, tokens

from float8comm import Float8CommConfig, Float8CommTensor, check_accuracy, quantize_, track

pytestmark = [pytest.mark.route(part="data-parallel"), pytest.mark.same_on_any_route]


def in_blocks(module, name):
    return isinstance(module, nn.Linear) and name.startswith("layers") and "lora_" not in name


def prepare_for_qat(model):
    ao.quantize_(model, QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=8)))
    return model


def share(traffic, operation):
    row = traffic.operations[operation]
    return row.bytes_sent / row.bytes_uncompressed


@expand(each("before", "after"), slow=each("torchao's quantize_", "a filter of blocks"))
@on_ranks(2)
def test_fake_quantized_layers_stay_exact(way):
    ours = copy.deepcopy(plain := Llama(64, 1))
    if way == "after":
        quantize_(ours, "fp8")
    prepare_for_qat(plain), prepare_for_qat(ours)
    if way == "before":
        quantize_(ours, "fp8")
    elif way == "torchao's quantize_":
        ao.quantize_(ours, Float8CommConfig())
    elif way == "a filter of blocks":
        quantize_(ours, "fp8", lambda _, name: name == "layers.0")
    with track() as traffic:
        loss = step(shard(ours))
    assert_equal(loss, step(shard(plain)))
    assert share(traffic, "fsdp all_gather") == 1
    assert share(traffic, "fsdp reduce_scatter") < 0.3
    assert_same_gradients(ours, plain, 0.05)


def is_rounded(layer):
    return "weight_format=float8" in layer.extra_repr()


@pytest.mark.slow
def test_other_kinds_of_fake_quantized_layers():
    from torch.ao.nn import qat
    from torch.ao.quantization import default_qat_qconfig
    from torchao.prototype.qat import MXFakeQuantizeConfig, MXFakeQuantizedLinear

    mx = MXFakeQuantizeConfig()
    layers = nn.ModuleList(
        [
            qat.Linear(32, 32, qconfig=default_qat_qconfig),
            qat.Conv2d(32, 32, 3, qconfig=default_qat_qconfig),
            MXFakeQuantizedLinear(32, 32, activation_config=mx, weight_config=mx),
            nn.Linear(32, 32),
        ]
    )
    quantize_(layers, "fp8")
    assert list(map(is_rounded, layers)) == [False, False, False, True]


def test_a_fake_quantized_layer_can_be_asked_for():
    attention = (model := prepare_for_qat(Llama(32, 1))).layers[0].attention
    quantize_(model, "fp8", lambda _, name: name.endswith("wq"))
    quantize_(model, ao.FqnToConfig({"re:.*wk": Float8CommConfig()}))
    assert is_rounded(attention.wq) and is_rounded(attention.wk) and not is_rounded(attention.wv)


def test_check_accuracy_spares_the_same_layers():
    batch, model = tokens(0), prepare_for_qat(Llama(32, 1))

    def run(model):
        return next_token_loss(model(batch), batch)

    report = check_accuracy(model, run, Float8CommConfig())
    assert report.loss == report.exact_loss


def quantize_base(model, kind):
    if kind == "int8":
        ao.quantize_(model, ao.Int8WeightOnlyConfig(), in_blocks)
    for name, module in model.named_modules():
        if kind == "nf4" and in_blocks(module, name):
            module.weight = nn.Parameter(ao.to_nf4(module.weight.detach(), 16, 2), False)
    return model


@expand(
    [("ddp", "fp8", False), ("fsdp", "fp8", False)],
    slow=[
        ("fsdp", "fp8", True),
        ("fsdp", "matmul", True),
        ("fsdp", "store", False),
        ("fsdp", "4bit", False),
        ("ddp", "store", False),
    ],
)
@on_ranks(2)
def test_a_base_in_nf4_is_left_alone(wrapper, recipe, is_quantized_later):
    options = {"store": {"store_frozen": True}, "matmul": {"fp8_matmul": True}}
    config = Float8CommConfig(**options[recipe]) if recipe in options else recipe
    ours = copy.deepcopy(plain := Llama(64, 1).bfloat16())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "quantize_")
        if is_quantized_later:
            quantize_(ours, config)
        quantize_base(plain, "nf4"), quantize_base(ours, "nf4")
        if not is_quantized_later:
            quantize_(ours, config)
    wrap = shard if wrapper == "fsdp" else lambda model: DDP(model, init_sync=False)
    with track() as traffic:
        loss = step(wrap(ours))
    assert_equal(loss, step(wrap(plain)))
    assert share(traffic, "fsdp reduce_scatter" if wrapper == "fsdp" else "ddp all_reduce") < 0.55
    assert_same_gradients(ours, plain, 0.2 if recipe == "4bit" else 0.05)


@expand([], slow=each("int8", "nf4"))
@on_ranks(2)
def test_adapters_on_a_quantized_base(kind):
    import peft

    adapters = peft.LoraConfig(target_modules=["wq", "wv"], init_lora_weights=False)
    ours = copy.deepcopy(plain := peft.get_peft_model(Llama(64, 1).bfloat16(), adapters))
    for model in plain, ours:
        quantize_base(model.base_model.model, kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "quantize_")
        quantize_(ours, Float8CommConfig(store_frozen=True))
    with track() as traffic:
        loss = step(DDP(ours, init_sync=False))
    assert_equal(loss, step(DDP(plain, init_sync=False)))
    assert share(traffic, "ddp all_reduce") < 0.55
    assert_same_gradients(ours, plain, 0.05)


@parameterized.expand(each("int8", "nf4"))
def test_store_frozen_takes_only_plain_weights(kind):
    model = quantize_base(Llama(64, 1).bfloat16(), kind).requires_grad_(False)
    x = randn(2, 8, 64, seed=0, dtype=torch.bfloat16)
    expected = model.layers(x)
    quantize_(model, Float8CommConfig(store_frozen=True), lambda m, _: isinstance(m, nn.Linear))
    assert_equal(model.layers(x), expected)
    assert isinstance(model.output.weight, Float8CommTensor)


@pytest.mark.slow
@on_ranks(2)
def test_bitsandbytes_codes_that_look_like_bf16():
    bnb = pytest.importorskip("bitsandbytes")
    layers = [
        bnb.nn.Linear4bit(64, 64, quant_type="nf4", quant_storage=torch.bfloat16) for _ in range(2)
    ]
    layers[1].load_state_dict(layers[0].state_dict())
    plain, ours = (fully_shard(layer.bfloat16().to(DEVICE)) for layer in layers)
    quantize_(ours, "fp8")
    x = randn(4, 64, seed=0, dtype=torch.bfloat16)
    assert_equal(ours(x), plain(x))


@expand([], slow=[("fp8", 0.037), ("accurate", 0.027), ("lossless", 0.0265)])
@on_ranks(2)
def test_row_wise_float8_training_rounds_weights_again(recipe, documented):
    layer = nn.Linear(1024, 1024, bias=False)
    weight = nn.init.normal_(layer.weight, std=0.02).detach().clone()
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    quantize_(layer := convert_to_float8_training(layer, config=config), recipe)
    identity = torch.eye(1024)  # which FP8 holds exactly
    seen = fully_shard(layer)(identity).T
    assert_between(error(seen, weight), 0.98 * documented, 1.02 * documented)


@pytest.mark.slow
def test_from_pretrained_would_freeze_the_model(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def load(**options):
        config = transformers.TorchAoConfig(Float8CommConfig(**options))
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)

    assert isinstance(load(store_frozen=True).model.layers[0].mlp.up_proj.weight, Float8CommTensor)
    logger = transformers.modeling_utils.logger
    with mock.patch.object(logger, "warning") as report, pytest.raises(RuntimeError):
        load()
    assert "and then call float8comm.quantize_" in str(report.call_args_list)


def test_torchaos_configs_are_sent_to_its_quantize():
    model, int8 = Llama(32, 1), ao.Int8WeightOnlyConfig()
    mixed = ao.FqnToConfig({"re:.*wq": Float8CommConfig(), "re:.*wk": int8})
    for config in mixed, int8:
        with pytest.raises(TypeError, match=r"Int8WeightOnlyConfig .*torchao\.quantization\.quant"):
            quantize_(model, config)
    assert "Float8Comm" not in repr(model)
    ao.quantize_(model, mixed, filter_fn=None)
    attention = model.layers[0].attention
    assert is_rounded(attention.wq) and isinstance(attention.wk.weight, ao.Int8Tensor)
