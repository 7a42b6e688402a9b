import copy
import json
import logging
import pickle
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchao.quantization
from llama import Llama
from parameterized import parameterized
from support import assert_equal, assert_near, each, rounded
from torch import nn
from torchao.core.config import config_from_dict, config_to_dict
from torchao.quantization import FqnToConfig

from float8comm import (
    MXFP8,
    NVFP4,
    Float8CommConfig,
    Float8CommTensor,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    UnsupportedHardwareError,
    WireFormat,
    _compat,
    hardware,
    module_formats,
    quantize_,
    track,
)
from float8comm.distributed import compress_gradients, set_topology

GPU = torch.device("cuda", 0)


def chosen(model):
    return {
        f"{path}.{name}": config
        for path, module in model.named_modules()
        if (row := module_formats.row_of(module))
        for name, config in row.weights.items()
    }


def test_default_choice(caplog):
    model = Llama(32, 1)
    with caplog.at_level(logging.INFO, "float8comm"):
        quantize_(model, Float8CommConfig())
    names = {name.split(".")[-2] for name in chosen(model)}
    assert names == {"wq", "wk", "wv", "wo", "w1", "w2", "w3"}
    assert "layers.0.attention.wq.weight" in caplog.text


def test_hugging_face_models():
    import transformers

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=24, n_head=2))
    quantize_(gpt2, Float8CommConfig())
    assert {name.split(".")[-2] for name in chosen(gpt2)} == {"c_attn", "c_proj", "c_fc"}
    assert gpt2.lm_head.weight is gpt2.transformer.wte.weight
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 50, "num_hidden_layers": 1}
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    quantize_(mixtral, Float8CommConfig())
    left = {name for name, p in mixtral.named_parameters() if p.ndim > 1} - set(chosen(mixtral))
    assert {name.split(".")[-2] for name in left} == {"embed_tokens", "gate", "lm_head"}


def test_warns_if_it_takes_nothing():
    with pytest.warns(UserWarning, match="no weights"):
        quantize_(nn.Embedding(4, 4), Float8CommConfig())


def test_parameters_stay_as_they_were():
    model = Llama(32, 1)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        quantize_(model, Float8CommConfig())
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert max(len(module._forward_pre_hooks) for module in model.modules()) == 1
    assert_equal(model.state_dict(), before)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert chosen(twin) == chosen(model)


@parameterized.expand(each(quantize_, torchao.quantization.quantize_))
def test_filters_and_names(quantize):
    rows, tensors = Float8CommConfig(), Float8CommConfig(granularity=PerTensor())
    quantize(model := Llama(32, 1), rows, lambda _, name: name.endswith("wq"))
    assert chosen(model) == {"layers.0.attention.wq.weight": rows}
    by_name = FqnToConfig({"output.weight": rows, r"re:.*\.w2": tensors})
    quantize(model := Llama(32, 1), by_name, filter_fn=None)
    assert chosen(model) == {"output.weight": rows, "layers.0.feed_forward.w2.weight": tensors}


@parameterized.expand(
    each(
        Float8CommConfig(),
        Float8CommConfig.from_recipe_name("4bit"),
        Float8CommConfig(granularity=PerBlock((128, 128))),
        Float8CommConfig(granularity=PerGroup(32), grad_format=None, emulate=True),
        Float8CommConfig(
            weight_format=None, grad_format=WireFormat(torch.float8_e5m2, PerTensor())
        ),
    )
)
def test_config_serialisation(config):
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config


def test_names_of_recipes_may_stand_for_an_fqn_to_configs_entries():
    by_name, by_config = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    recipes = {"0": "fp8", "1": "accurate"}
    quantize_(by_name, FqnToConfig(recipes))
    configs = {path: Float8CommConfig.from_recipe_name(name) for path, name in recipes.items()}
    quantize_(by_config, FqnToConfig(configs))
    assert str(by_name) == str(by_config) and str(by_name[0]) != str(by_name[1])


def test_bad_input_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    by_name = {"0": Float8CommConfig(), "1": Float8CommConfig(activation_format=WireFormat())}
    with pytest.raises(ValueError, match="activation_format applies to a whole model"):
        quantize_(model, FqnToConfig(by_name))
    with pytest.raises(TypeError, match="not a config"):
        quantize_(model, Float8CommConfig)
    assert not module_formats.rows_under(model) and not model._forward_pre_hooks
    with pytest.raises(TypeError, match="'rowwise'"):
        Float8CommConfig(granularity="rowwise")
    with pytest.raises(TypeError, match="grad_format"):
        Float8CommConfig(grad_format=torch.float8_e5m2)


def test_store_frozen_halves_the_memory():
    model = Llama(256, 1).bfloat16().requires_grad_(False)
    trained = model.layers[0].attention.wo.requires_grad_()
    weight = model.layers[0].feed_forward.w1.weight
    expected = rounded(weight)
    quantize_(model, Float8CommConfig(store_frozen=True))
    assert isinstance(weight, Float8CommTensor) and type(trained.weight) is nn.Parameter
    assert_equal(weight.dequantize(), expected)
    assert weight.qdata.nbytes + weight.scale.nbytes < 0.51 * expected.nbytes
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    assert trained.weight.grad.any()
    copies = [x for x in saved if x.numel() == weight.numel()]
    assert copies and all(isinstance(x, Float8CommTensor) for x in copies)


def test_store_frozen_gives_a_convolution_a_scale_for_each_filter():
    conv, x = nn.Conv2d(64, 32, 3).requires_grad_(False), torch.randn(1, 64, 5, 5)
    expected = conv(x)
    quantize_(conv, Float8CommConfig(store_frozen=True))
    assert conv.weight.scale.shape == (32, 1, 1, 1)
    assert_near(conv(x), expected)


def test_store_frozen_changes_nothing_if_a_weight_is_in_use():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
    held = model[1](torch.ones(4, requires_grad=True))
    with pytest.raises(ValueError, match=r"1\.weight cannot be replaced"):
        quantize_(model, Float8CommConfig(store_frozen=True))
    assert held.requires_grad and not isinstance(model[0].weight, Float8CommTensor)


def test_tracing_warns_that_it_drops_the_marks():
    quantize_(model := nn.Sequential(nn.Linear(4, 4)), Float8CommConfig())
    with pytest.warns(UserWarning, match="forgets quantize_"):
        torch.export.export(model, (torch.ones(4),))


def pretend(patch, arch):
    is_amd = arch.startswith("gfx")
    sm = 0 if is_amd else int(arch[2:])
    gpu = SimpleNamespace(name="Card", major=sm // 10, minor=sm % 10, gcnArchName=f"{arch}:xnack-")
    patch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    patch.setattr(torch.version, "hip", "7.0" if is_amd else None)


@parameterized.expand(
    [
        ("sm80", False, False),
        ("sm86", False, False),
        ("sm89", True, False),
        ("sm90", True, True),
        ("sm100", True, True),
        ("gfx90a", False, False),
        ("gfx1100", False, False),
        ("gfx942", True, True),
        ("gfx950", True, True),
        ("gfx1201", True, True),
    ]
)
def test_hardware_gate(arch, per_tensor, per_row):
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, arch)
        model = nn.Linear(4, 4)
        patch.setattr(nn.Parameter, "device", GPU, raising=False)
        quantize_(model, Float8CommConfig())  # DDP may wrap it, and sends no weights
        for granularity in PerTensor(), PerRow(), PerGroup(128):
            config = Float8CommConfig(granularity=granularity, store_frozen=True)
            if per_tensor if granularity == PerTensor() else per_row:
                quantize_(model, config)
            else:
                with pytest.raises(UnsupportedHardwareError, match=f"{arch}.*emulate=True"):
                    quantize_(model, config)
            quantize_(model, replace(config, emulate=True))
        for format, archs in (MXFP8, ("sm100", "gfx950")), (NVFP4, ("sm100",)):
            refused = pytest.raises(UnsupportedHardwareError, match=f"sm100.*{arch}.*emulate=True")
            with nullcontext() if arch in archs else refused:
                hardware.check_weight_format(format, GPU)
        hardware.check_weight_format(WireFormat(torch.int8, rotate=True), GPU)
        expected = torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn
        assert hardware.wire_dtype(WireFormat(), GPU) == expected


@pytest.mark.parametrize("value", ["false", "", None, 0.5])
def test_a_flag_must_be_a_bool(value):
    calls = dict.fromkeys(
        ["emulate", "store_frozen", "fp8_matmul", "weight_deltas"], Float8CommConfig
    )
    calls |= dict.fromkeys(["shard", "replicate"], lambda **f: compress_gradients(nn.Tanh(), **f))
    calls |= {"rotate": WireFormat, "compress_intra_node": set_topology}
    calls |= {"error": lambda **flag: track(**flag).__enter__()}
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"{name}={value!r} must be True or False"):
            call(**{name: value})


def test_a_pytorch_beyond_the_newest_tested_gets_a_warning():
    newest = (Path(__file__).parents[1] / "requirements/newest.txt").read_text().split("==")[1]
    major, minor, _ = map(int, newest.split("."))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _compat.warn_if_untested(f"{major}.{minor}.3+cu130")
    for version in f"{major}.{minor + 1}.0.dev20270101", f"{major}.{minor + 1}.0a0+git1", "3.0.0":
        with pytest.warns(UserWarning, match=f"tested up to {major}.{minor}"):
            _compat.warn_if_untested(version)
