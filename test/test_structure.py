"""Which modules are blocks, and which layers lie at a model's ends."""

import peft
import pytest
import torch
import transformers
from llama import Block, FeedForward, Llama
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm

from float8comm import selection, structure

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def linear():
    return nn.Linear(8, 8)


def block():
    return Block(8, FeedForward(8, 24))


def compressed(model):
    modules = structure.compressed_modules(model)
    return [name for name, module in model.named_modules() if module in modules]


def exact_matrices(model):
    chosen = {module for module, _ in selection.default_weights(model)}
    return [n for n, m in model.named_modules() if structure.is_matrix_layer(m) and m not in chosen]


def test_blocks_are_the_outermost_members_that_have_submodules():
    model = Llama(32, 2, lambda *sizes: nn.ModuleList([FeedForward(*sizes)]))
    assert compressed(model) == ["layers.0", "layers.1"]
    assert structure.compressed_modules(model)[model.layers[0]] == {32, 88}
    pairs = nn.ModuleList([nn.ModuleList([block(), linear()])])
    model = holding(parts=nn.ModuleDict({"table": nn.Embedding(4, 8), "pairs": pairs}))
    assert compressed(model) == ["parts.pairs.0.0"]


def test_a_stage_of_blocks_that_have_experts():
    model = Llama(32, 2, lambda *sizes: nn.ModuleList([FeedForward(*sizes)]))
    assert compressed(model.stage(0, 1)) == ["1", "2"]


def test_a_sequential_whose_layers_differ():
    def with_experts():
        return holding(router=linear(), experts=nn.ModuleList([FeedForward(8, 24)]))

    assert compressed(nn.Sequential(block(), with_experts(), nn.RMSNorm(8), linear())) == ["0", "1"]
    assert compressed(nn.Sequential(with_experts())) == ["0"]
    head = holding(proj=linear())
    assert compressed(nn.Sequential(nn.Embedding(4, 8), with_experts(), head)) == ["1"]
    assert compressed(nn.Sequential(Llama(8, 1), head)) == ["0.layers.0"]


def test_an_empty_shortcut_is_no_missing_block():
    model = holding(a=holding(conv=linear(), shortcut=nn.Sequential()), b=linear())
    assert compressed(model) == ["a", "b"]


def test_wrappers_make_no_block_of_a_layer():
    layers = checkpoint_wrapper(linear()), torch.compile(linear()), weight_norm(linear())
    model = holding(heads=nn.ModuleList(layers), layers=nn.ModuleList([torch.compile(block())]))
    assert compressed(model) == ["layers.0"]
    model = holding(layers=nn.ModuleList([linear(), linear()]), head=nn.Sequential(linear()))
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["layers.0"], modules_to_save=["head"])
    )
    found = [name.removeprefix("base_model.model.") for name in compressed(adapted)]
    assert found == ["layers.0", "layers.1", "head.original_module.0"]


def test_a_model_with_no_blocks():
    assert compressed(nn.Sequential(linear(), nn.GELU(), linear())) == ["0", "1", "2"]
    assert compressed(holding(a=nn.ModuleList([linear()]), b=block())) == ["a.0", "b"]
    assert compressed(nn.Sequential(nn.Sequential(linear()), linear())) == ["0", "1"]
    assert compressed(linear()) == [""]
    language = nn.Sequential(nn.Embedding(4, 8), linear(), nn.Sequential(block().attention.wq))
    assert compressed(language.append(nn.Softmax(-1))) == ["0", "1"]
    assert compressed(holding(net=holding(a=language[0], b=block(), c=linear()))) == [
        "net.a",
        "net.b",
    ]


@pytest.mark.parametrize("layers", [nn.ModuleDict(), nn.ModuleList([nn.Identity()])])
def test_a_last_stage_with_no_blocks(layers):
    model = holding(layers=layers, norm=nn.RMSNorm(8), proj=linear())
    assert compressed(model) == compressed(holding(model=model)) == []
    assert exact_matrices(model) == ["proj"]


def test_a_head_inside_a_block():
    model = Llama(8, 1)
    model.layers.append(holding(mix=block(), proj=nn.Linear(8, 256)))
    assert compressed(model) == ["layers.0", "layers.1"]
    model.get_output_embeddings = lambda: model.layers[1].proj
    assert compressed(model) == ["layers.0", "layers.1.mix"]
    del model.get_output_embeddings
    model.layers[1].proj.weight = model.embedding.weight
    assert compressed(model) == ["layers.0", "layers.1.mix"]


def test_models_in_a_container():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    model = nn.ModuleList(transformers.GPT2LMHeadModel(config) for _ in range(2))
    assert compressed(model) == ["0.transformer.h.0", "1.transformer.h.0"]
    assert structure.input_widths(model[0].transformer.h[0]) == {8, 32}


def resnet():
    stage = nn.Sequential(holding(conv=nn.Conv2d(8, 8, 1)))
    return holding(conv1=nn.Conv2d(3, 8, 1), layer1=stage, neck=linear(), fc=linear())


def test_the_first_and_last_matrix_stay_exact_outside_the_blocks():
    assert exact_matrices(resnet()) == ["conv1", "fc"]
    both = holding(policy=resnet(), reference=resnet())
    assert exact_matrices(both) == ["policy.conv1", "policy.fc", "reference.conv1", "reference.fc"]
    assert exact_matrices(nn.Sequential(linear(), linear())) == []
    assert exact_matrices(holding(layers=nn.ModuleList([block()]))) == []
    adapted = peft.get_peft_model(resnet(), peft.LoraConfig(target_modules=["fc"]))
    assert "base_model.model.fc.base_layer" in exact_matrices(adapted)


def test_a_filter_that_picks_a_block_takes_its_ends():
    assert (
        len(selection.filtered_weights(holding(net=resnet()), lambda _, name: name == "net")) == 4
    )
