import copy
import itertools
import json
import os
import resource
import shutil
import warnings
from contextlib import ExitStack
from functools import partial
from unittest import mock

import faults
import peft
import pytest
import torch
import torch.distributed as dist
from checkpoints import assert_loads_as, quantization_of, saved_tensors, tiny_model
from ranks import on_ranks, shared_directory
from safetensors.torch import load_file, save_file
from support import assert_equal, assert_near, assert_same_bits, each, expand
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    AutoModelForCausalLM,
    Ernie4_5_VLMoeConfig,
    Ernie4_5_VLMoeForConditionalGeneration,
)
from transformers.distributed import DistributedConfig

from float8comm import Float8CommConfig, PerBlock, WireFormat, quantize_, track
from float8comm.distributed import WeightReceiver, WeightSender
from float8comm.export import save
from float8comm.integrations.transformers import save_fp8

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

BLOCKS = WireFormat(granularity=PerBlock([128, 128]))
TOKENS = torch.arange(2, 34)[None]


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def received(model, folder, **options):
    WeightSender(model, folder, **options).send()
    return dict(WeightReceiver(folder).updates())


def assert_round_trip(model, folder):
    """Returns the names of the FP8 tensors."""
    save_fp8(model, folder / "fp8")
    assert_loads_as(folder / "fp8", model)
    model.save_pretrained(folder / "own")
    ours, own = saved_tensors(folder / "fp8"), saved_tensors(folder / "own")
    assert {name for name in ours if not name.endswith("_scale_inv")} == own.keys()
    assert_same_bits(received(model, folder / "sync", format=BLOCKS), ours)
    assert_same_bits(received(model, folder / "sync", dtype=torch.float32), own)
    return {name for name, tensor in ours.items() if tensor.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize(
    "kind",
    slow(
        *("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "olmo2", "opt", "bert"),
        *("phi3", "gpt_neox", "glm4"),  # with fused projections
        *("t5", "bart", "whisper"),
        *("llava", "qwen2_5_vl", "gemma3", "kimi_k25"),  # the last permutes rows when it saves
    ),
)
def test_architectures(tmp_path, kind):
    assert assert_round_trip(tiny_model(kind), tmp_path)


@pytest.mark.parametrize(
    "kind",
    [
        "mixtral",
        *slow("qwen3_moe", "qwen2_moe", "olmoe", "deepseek_v3", "glm4_moe", "phimoe", "jamba"),
        *slow("qwen3_next", "minimax_m2", "switch_transformers", "glm4v_moe"),
    ],
)
def test_experts_are_fp8(tmp_path, kind):
    rounded = assert_round_trip(tiny_model(kind), tmp_path)
    experts = {name for name in saved_tensors(tmp_path / "own") if ".experts." in name}
    assert experts and experts <= rounded
    listed = quantization_of(tmp_path / "fp8")["modules_to_not_convert"]
    for name, tensor in saved_tensors(tmp_path / "own").items():
        if tensor.dim() == 2 and name.endswith(".weight"):  # routers too, whatever their class
            assert (name.removesuffix(".weight") in listed) != (name in rounded), name


@pytest.mark.parametrize("kind", slow("gpt_oss", "llama4_text", "granitemoe", "qwen3_vl_moe"))
def test_experts_whose_scales_the_loader_would_drop_stay_exact_with_a_warning(tmp_path, kind):
    with pytest.warns(UserWarning, match=r"stay exact, such as \S+experts"):
        assert assert_round_trip(tiny_model(kind), tmp_path)


@pytest.mark.slow
def test_a_model_that_transformers_cannot_build_in_fp8_is_refused(tmp_path):
    text = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    text |= {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [128, 64]}
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 4, "intermediate_size": 128}
    config = Ernie4_5_VLMoeConfig(text_config=text, vision_config=vision)
    with pytest.raises(ValueError, match="cannot load an FP8 checkpoint of a Ernie4_5_VLMoe"):
        save_fp8(Ernie4_5_VLMoeForConditionalGeneration(config), tmp_path)


@pytest.mark.parametrize("kind", ["gpt2", *slow("falcon")])
def test_a_model_with_no_layer_that_loads_fp8_is_refused(tmp_path, kind):
    model = tiny_model(kind)
    with pytest.raises(ValueError, match=f"no weight of this {type(model).__name__}"):
        save_fp8(model, tmp_path / "fp8")
    assert not list(tmp_path.iterdir())
    assert "transformer.ln_f.weight" in received(model, tmp_path)


@pytest.mark.parametrize(
    ("width", "block", "exact_layers"), [(192, 64, 0), (240, 128, 3), (960, 64, 0), (96, 32, 0)]
)
def test_the_block_fits_the_widths(tmp_path, width, block, exact_layers):
    model = tiny_model("llama", 1, intermediate_size=width)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        save_fp8(model, tmp_path)
    assert any("stay exact" in str(warning.message) for warning in warned) == bool(exact_layers)
    assert any("VLLM_DISABLED" in str(warning.message) for warning in warned) == (block != 128)
    assert_near(assert_loads_as(tmp_path, model)(TOKENS).logits, model(TOKENS).logits, 0.08)
    listed = quantization_of(tmp_path)
    assert listed["weight_block_size"] == [block, block]
    assert len(listed["modules_to_not_convert"]) == 2 + exact_layers  # with the embedding and head


def test_a_block_size_can_be_forced(tmp_path):
    model = tiny_model("llama", 1, intermediate_size=256)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*VLLM_DISABLED")
        save_fp8(model, tmp_path / "fp8", block_size=32)
    assert quantization_of(tmp_path / "fp8")["weight_block_size"] == [32, 32]
    assert_loads_as(tmp_path / "fp8", model)
    sent = received(model, tmp_path / "sync", format=BLOCKS, block_size=32)
    assert_same_bits(sent, saved_tensors(tmp_path / "fp8"))


def test_a_block_size_that_cannot_apply_is_refused(tmp_path):
    model = tiny_model("llama", 1, hidden_size=192)
    for size, message in ((128, "no weight .* of 128"), (16, "one of"), (64.0, "one of")):
        with pytest.raises(ValueError, match=message):
            save_fp8(model, tmp_path, block_size=size)
        with pytest.raises(ValueError, match=message):
            WeightSender(model, tmp_path, format=BLOCKS, block_size=size)
    for other, format in ((model, None), (nn.Linear(64, 64), BLOCKS)):
        with pytest.raises(ValueError, match="needs a transformers model and a format"):
            WeightSender(other, tmp_path, format=format, block_size=64)
    assert not list(tmp_path.iterdir())


def test_layers_that_engines_join_have_one_precision(tmp_path):
    model = tiny_model("llama", 1, head_dim=16, num_key_value_heads=1, intermediate_size=512)
    save_fp8(model, tmp_path)
    assert "model.layers.0.self_attn.q_proj" in quantization_of(tmp_path)["modules_to_not_convert"]


def test_files_are_written_as_it_goes_and_replace_an_earlier_save(tmp_path):
    model = tiny_model("mixtral", tie_word_embeddings=True)
    save_fp8(model, tmp_path)
    whole = {name: tensor.clone() for name, tensor in saved_tensors(tmp_path).items()}
    assert "lm_head.weight" not in whole and whole["model.norm.weight"].dtype == torch.bfloat16
    with mock.patch.object(save, "_BATCH_NUMEL", 70_000):
        save_fp8(model, tmp_path, max_shard_size="100KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    files = list(tmp_path.glob("*.safetensors"))
    assert set(index.values()) == {file.name for file in files} and index.keys() == whole.keys()
    assert len(files) > 5 and max(file.stat().st_size for file in files) < 102_000
    assert_same_bits(saved_tensors(tmp_path), whole)
    assert_loads_as(tmp_path, model)


def adapted(kind, **options):
    adapters = {
        "lora": peft.LoraConfig(target_modules="all-linear", use_rslora=True),
        "tied": peft.LoraConfig(target_modules=["embed_tokens"]),
        "saved": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"]),
        "dora": peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        "ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        "tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 5]),
        "experts": peft.LoraConfig(
            target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        ),
    }
    base = tiny_model("mixtral" if kind == "experts" else "llama", 1, **options)
    model = peft.get_peft_model(base, adapters[kind])
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    return model.eval()


@expand([], slow=each("lora", "experts", "tied", "saved", "dora", "ia3", "tokens"))
@on_ranks(3)
def test_adapters_are_merged_shard_by_shard_and_the_model_is_unchanged(kind):
    model = adapted(kind, tie_word_embeddings=kind == "tied")
    whole, logits = copy.deepcopy(model), model(TOKENS).logits
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    fully_shard(layers[0]), fully_shard(model)
    before = copy.deepcopy(model.state_dict())
    with shared_directory() as folder:
        save_fp8(torch.compile(model), folder / "fp8")
        with track() as traffic:
            sent = received(model, folder / "sync", format=BLOCKS)
        assert_same_bits(sent, saved_tensors(folder / "fp8"))
        if kind in ("lora", "experts"):
            adapters = sum(p.nbytes for p in whole.parameters() if p.requires_grad)
            assert 0 < traffic.bytes_sent < adapters
        dist.barrier()
        exact = received(model, folder / "sync", dtype=torch.float32)
        loaded = AutoModelForCausalLM.from_pretrained(folder / "fp8", dtype=torch.float32)
    assert_near(loaded(TOKENS).logits, logits, 0.1)
    merged = type(loaded).from_pretrained(None, config=whole.config, state_dict=exact)
    assert_near(merged(TOKENS).logits, logits, 1e-5)
    assert loaded.config.tie_word_embeddings is False
    for name, tensor in model.state_dict().items():
        assert_equal(tensor.to_local(), before[name].to_local())
    assert_near(model(TOKENS).logits, logits, 1e-5)


def test_adapters_that_are_merged_or_disabled_or_on_stored_or_transposed_weights(tmp_path):
    def sent(model):
        return received(model, tmp_path / model.config.model_type, dtype=torch.float32)

    model = adapted("lora")
    active, plain = sent(model), sent(tiny_model("llama", 1))
    with model.disable_adapter():
        assert_same_bits(sent(model), plain)
    stored = copy.deepcopy(model)
    quantize_(stored, Float8CommConfig(store_frozen=True))
    torch.testing.assert_close(sent(stored), active, rtol=0, atol=0.005)
    model.merge_adapter()
    torch.testing.assert_close(sent(model), active)
    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(tiny_model("gpt2", tie_word_embeddings=True), lora)
    torch.testing.assert_close(sent(model), sent(model.merge_and_unload()))


@expand(
    [("mixtral", {"fsdp_size": 2})],
    slow=[
        ("llama", {"tp_size": 2}),
        ("phi3", {"tp_size": 2}),
        ("mixtral", {"tp_size": 2}),
        ("mixtral", {"tp_size": 2, "ep_size": 2}),
        ("llama", None),
    ],
)
@on_ranks(2)
def test_a_sharded_model_gives_the_plain_ones_bits(kind, sharding):
    plain = tiny_model(kind, 1)
    with shared_directory() as folder:
        save_fp8(plain, folder / "plain")
        model = (
            DistributedDataParallel(plain)
            if sharding is None
            else type(plain).from_pretrained(
                None,
                config=copy.deepcopy(plain.config),
                state_dict=plain.state_dict(),
                distributed_config=DistributedConfig(**sharding),
            )
        )
        save_fp8(model, folder / "sharded")
        expected = saved_tensors(folder / "plain")
        assert_same_bits(saved_tensors(folder / "sharded"), expected)
        assert_same_bits(received(model, folder / "sync", format=BLOCKS), expected)
        assert_loads_as(folder / "sharded", plain)


@on_ranks(2)
def test_a_failed_save_raises_on_every_rank_and_changes_nothing():
    model = fully_shard(tiny_model("llama", 1))
    full = mock.Mock(side_effect=[None, OSError("No space left on device")] * 2)
    with shared_directory() as folder:
        save_fp8(model, folder / "old")
        before = {file: file.read_bytes() for file in folder.glob("*/[!.]*")}
        dist.barrier()
        for name in "old", "new":
            with (
                mock.patch.object(save, "save_file", full),
                pytest.raises(RuntimeError if dist.get_rank() else OSError, match="No space"),
            ):
                save_fp8(model, folder / name, max_shard_size=50_000)
        dist.barrier()
        left = [file for file in folder.glob("*/*") if file.name != ".save_fp8.lock"]
        assert {file: file.read_bytes() for file in left} == before


def loaded_state(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.state_dict()


def indexed_tensors(folder):
    """Reads the weights as an engine does, which knows only the index's usual name."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = {folder / file for file in index["weight_map"].values()}
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    ("fault", "earlier"),
    [
        ("error", "5GB"),
        *(
            pytest.param(fault, earlier, marks=pytest.mark.slow)
            for fault in faults.KINDS
            for earlier in ("5GB", "100KB", None)
            if (fault, earlier) != ("error", "5GB")
        ),
    ],
)
def test_a_fault_at_each_write_rename_and_delete(tmp_path, fault, earlier):
    """The two saves differ in their configs, and some of their files have the same names."""
    old, new = tiny_model("llama", 1), tiny_model("llama", 1)
    for parameter in new.parameters():
        parameter.data += 0.01
    save_new = partial(save_fp8, new, block_size=32, max_shard_size="100KB")
    save_fp8(old, tmp_path / "old", max_shard_size=earlier or "5GB")
    save_new(tmp_path / "new")
    saves = [tmp_path / "old", tmp_path / "new"]
    states, tensors = [*map(loaded_state, saves)], [*map(indexed_tensors, saves)]
    seen = set()
    for step in itertools.count():
        folder = tmp_path / str(step)
        shutil.copytree(tmp_path / "old", folder) if earlier else folder.mkdir()
        (own := folder / "model-notes.txt").write_text("the user's own")
        outcome = faults.outcome_of(partial(save_new, folder), fault, step)
        if not outcome.was_reached:
            break
        assert isinstance(outcome.error, OSError | None)
        if earlier or (folder / "config.json").exists():
            seen.add(is_new := quantization_of(folder)["weight_block_size"] == [32, 32])
            assert is_new or outcome.error or fault == "kill"
            assert_same_bits(loaded_state(folder), states[is_new])
        if earlier:
            found = indexed_tensors(folder)
            is_new = torch.equal(found["model.norm.weight"], tensors[1]["model.norm.weight"])
            assert_same_bits(found, tensors[is_new])
        save_new(folder)
        assert own.read_text() == "the user's own"
        assert {*os.listdir(folder)} == {*os.listdir(tmp_path / "new"), own.name}
    assert step > 20 and seen == ({False, True} if earlier else {True})


def test_a_second_save_at_the_same_time_is_refused(tmp_path):
    model, refusals = tiny_model("llama", 1), []

    def save_another_first(*args):
        with pytest.raises(OSError, match="another save_fp8 is writing") as refusal:
            save_fp8(tiny_model("llama", 2), tmp_path)
        refusals.append(refusal)
        save_file(*args)

    with mock.patch.object(save, "save_file", save_another_first):
        save_fp8(model, tmp_path)
    assert refusals and assert_loads_as(tmp_path, model)


def test_a_write_that_safetensors_cannot_make_is_an_os_error(tmp_path):
    model, limits = tiny_model("llama", 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"model\.safetensors.*too large"), ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        save_fp8(model, tmp_path)


def test_a_folder_without_hard_links(tmp_path):
    with mock.patch.object(os, "link", side_effect=PermissionError):
        for layers in 2, 1:
            save_fp8(model := tiny_model("llama", layers), tmp_path)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("size", ["5GB", "100KB"])
def test_weights_that_something_else_saved_are_kept(tmp_path, size):
    save_fp8(model := tiny_model("llama", 1), tmp_path)
    model.save_pretrained(tmp_path, max_shard_size=size)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="safetensors does not bear the mark of save_fp8"):
        save_fp8(model, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("change", ["unmarked", "model.safetensors", "model.bf16.safetensors"])
def test_weights_that_look_like_a_save_are_kept(tmp_path, change):
    save_fp8(model := tiny_model("llama"), tmp_path, max_shard_size=200_000)
    if change == "unmarked":
        shard = min(tmp_path.glob("*.safetensors"))
        save_file(
            {name: t.clone() for name, t in load_file(shard).items()}, shard, {"format": "pt"}
        )
    else:
        (tmp_path / change).write_text("the user's")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="does not bear the mark of save_fp8"):
        save_fp8(model, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_killed_saves_weights_go_before_the_next_are_written(tmp_path):
    save_fp8(model := tiny_model("llama"), tmp_path)
    (left := tmp_path / "save_fp8-0123abcd-model.safetensors").touch()
    with mock.patch.object(save, "save_file", side_effect=OSError), pytest.raises(OSError):
        save_fp8(model, tmp_path)
    assert not left.exists() and (tmp_path / "model.safetensors").exists()


def test_a_value_that_the_dtype_cannot_hold_is_named(tmp_path):
    model = tiny_model("llama", 1)
    model.model.norm.weight.data[0] = 1e5
    with pytest.raises(ValueError, match=r"model\.norm\.weight has a value"):
        save_fp8(model, tmp_path, dtype=torch.float16)


@pytest.mark.slow
def test_a_sender_follows_a_model_that_changes_and_yields_what_engines_load_together(tmp_path):
    model = tiny_model("deepseek_v3", 1, tie_word_embeddings=True)
    sender, receiver = WeightSender(model, tmp_path), WeightReceiver(tmp_path)
    model.resize_token_embeddings(300, mean_resizing=False)
    sender.send()
    assert len(dict(receiver.updates())["model.embed_tokens.weight"]) == 300
    model.model.layers[0].self_attn.q_a_proj.weight.data += 1
    sender.send()
    layers = [name.split(".")[-2] for name, _ in receiver.updates()]
    assert sorted(layers) == ["kv_a_proj_with_mqa", "q_a_proj"]
    model.add_adapter(peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.warns(UserWarning, match="tie_word_embeddings=False"):
        sender.send()


def test_bad_input(tmp_path):
    def refused(kind, message, model, **options):
        with pytest.raises(kind, match=message):
            save_fp8(model, tmp_path, **options)

    model = tiny_model("llama", 1)
    refused(TypeError, "no transformers model", nn.Linear(2, 2))
    refused(TypeError, "outside one", nn.ModuleList([model, nn.Linear(2, 2)]))
    refused(TypeError, "dtype='bf16'", model, dtype="bf16")
    refused(TypeError, "max_shard_size=None", model, max_shard_size=None)
    with pytest.raises(ValueError, match="e4m3 in blocks"):
        WeightSender(model, tmp_path, format=WireFormat())
    with pytest.warns(UserWarning, match="pass the transformers model itself"):
        WeightSender(nn.ModuleList([model, nn.Linear(2, 2)]), tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        save_fp8(model, "memory://bucket")
    (tmp_path / "adapter_config.json").touch()
    refused(ValueError, "holds an adapter", model)
    model.lm_head = nn.Linear(128, 7, bias=False)
    refused(ValueError, r"lm_head.weight has shape \(7, 128\)", model)
    del model.model.norm.weight
    refused(ValueError, r"lacks model\.norm\.weight", model)
    model.value = nn.Linear(2, 2)
    refused(ValueError, r"has value\.weight", model)
    assert len(list(tmp_path.iterdir())) == 1
