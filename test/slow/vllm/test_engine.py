"""What a real vLLM, in this process, makes of our checkpoints and versions."""

import copy
import re
from collections import defaultdict
from itertools import product

import peft
import pytest
import torch
from checkpoints import saved_tensors, tiny_model
from support import assert_same_bits
from vllm_on_cpu import OPTIONS, packed

from float8comm import PerBlock, WireFormat
from float8comm.distributed import WeightSender
from float8comm.integrations.transformers import save_fp8

BLOCKS = WireFormat(granularity=PerBlock([128, 128]))
SIZES = {"intermediate_size": 256, "max_position_embeddings": 512}
# vLLM's joined layers, with their parts in order.
JOINED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
EXPERTS = {"w13": ["gate_proj", "up_proj", "w1", "w3"], "w2": ["down_proj", "w2"]}


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # which takes most of a start's time


@pytest.fixture(params=["direct", "layerwise"])
def _each_reload(request, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)


def new_model(kind="llama", layers=2, **options):
    if kind == "qwen3_moe":
        options["moe_intermediate_size"] = 128
    model = tiny_model(kind, layers, **SIZES | options)
    return step(model)  # so that no two norms are equal


def step(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 1e-2 * torch.randn_like(parameter)
    return model


def saved(model, folder, format):
    save_fp8(model, folder) if format else model.save_pretrained(folder)
    return folder


class Engine:
    """Only one may be open, since closing it ends this process's groups."""

    def __init__(self, checkpoint, directory=None):
        from vllm import LLM  # only once vllm_on_cpu has chosen the platform

        with torch.random.fork_rng():
            self.llm = LLM(
                str(checkpoint),
                skip_tokenizer_init=True,
                distributed_executor_backend="uni",
                weight_transfer_config={"backend": "float8comm"},
                **OPTIONS,
            )
        if directory:
            self.follow(directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.llm.llm_engine.engine_core.shutdown()

    def follow(self, directory):
        self.llm.init_weight_transfer_engine({"init_info": {"directory": str(directory)}})

    def update(self, version):
        self.llm.start_weight_update()
        self.llm.update_weights({"update_info": {"version": version}})
        self.llm.finish_weight_update()

    def parameters(self):
        return self.llm.collective_rpc("parameters")[0]


def loaded_from(checkpoint):
    with Engine(checkpoint) as engine:
        return engine.parameters()


def as_vllm_holds(tensors):
    """Joins and packs a checkpoint's tensors."""
    parts = defaultdict(lambda: defaultdict(dict))  # by name, expert and place
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)", name):
            parent, expert, layer, kind = found.groups()
            [(joined, order)] = [item for item in EXPERTS.items() if layer in item[1]]
            name = f"{parent}.routed_experts.{joined}_{kind}"
            parts[name][int(expert)][order.index(layer)] = tensor
            continue
        place, layer = 0, name.split(".")[-2]
        for joined, order in JOINED.items():
            if layer in order:
                name, place = name.replace(layer, joined), order.index(layer)
        parts[name][None][place] = tensor

    def in_order(items):
        return [items[key] for key in sorted(items)]

    held = {}
    for name, experts in parts.items():
        wholes = [torch.cat(in_order(places)) for places in in_order(experts)]
        whole = wholes[0] if None in experts else torch.stack(wholes)
        held[name] = packed(whole) if whole.dtype == torch.float8_e4m3fn else whole
    return held


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "mixtral"])
def test_each_parameter_has_our_codes_and_scales_or_the_exact_values(tmp_path, kind):
    save_fp8(new_model(kind), tmp_path)
    held, expected = loaded_from(tmp_path), as_vllm_holds(saved_tensors(tmp_path))
    # Those of attention are for the KV cache, and in no checkpoint of ours.
    assert_same_bits({n: t for n, t in held.items() if ".attn." not in n}, expected)
    assert sum(t.dtype == torch.float8_e4m3fn for t in held.values()) == 8


def test_smaller_blocks_are_warned_of_and_128_can_be_forced(tmp_path):
    model = new_model(intermediate_size=192)
    with pytest.warns(UserWarning, match="blocks of 64, which vLLM loads only on a GPU"):
        save_fp8(model, tmp_path)
    with pytest.raises(ValueError, match="block size of 128"):
        Engine(tmp_path)
    with pytest.warns(UserWarning, match="stay exact"):
        save_fp8(model, tmp_path, block_size=128)
    held = {n: t for n, t in loaded_from(tmp_path).items() if ".attn." not in n}
    assert_same_bits(held, as_vllm_holds(saved_tensors(tmp_path)))


@pytest.mark.usefixtures("_each_reload")
@pytest.mark.parametrize(
    ("kind", "format"),
    [*product(["llama", "lora", "tied"], [None, BLOCKS]), ("qwen3_moe", BLOCKS)],
    ids=lambda value: "fp8" if value is BLOCKS else value or "bf16",
)
def test_five_updates_equal_fresh_starts(tmp_path, kind, format):
    model = new_model(kind if kind == "qwen3_moe" else "llama", tie_word_embeddings=kind == "tied")
    with Engine(saved(model, tmp_path / "0", format), tmp_path / "sync") as engine:
        if kind == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        sender = WeightSender(model, tmp_path / "sync", format=format, complete_every=3)
        held = [engine.parameters()]
        for _ in range(5):
            step(model)
            engine.update(version := sender.send())
            held.append(engine.parameters())
            whole = copy.deepcopy(model).merge_and_unload() if kind == "lora" else model
            saved(whole, tmp_path / str(version), format)
    joined = "model.layers.1.self_attn.qkv_proj.weight"
    for version in range(1, 6):
        assert_same_bits(held[version], loaded_from(tmp_path / str(version)))
        assert not torch.equal(held[version][joined].float(), held[version - 1][joined].float())


def test_experts_that_a_cpu_would_not_repack_are_refused(tmp_path):
    with Engine(saved(new_model("qwen3_moe"), tmp_path, None)) as engine:
        with pytest.raises(NotImplementedError, match="packs experts"):
            engine.follow(tmp_path / "sync")
        before = engine.parameters()
        engine.llm.collective_rpc("reload_weights")  # once this is right, the refusal can go
        name = "model.layers.0.mlp.experts.routed_experts.w2_weight"
        assert torch.equal(engine.parameters()[name], packed(before[name]))


@pytest.mark.usefixtures("_each_reload")
@pytest.mark.parametrize("format", [None, BLOCKS], ids=["bf16", "fp8"])
def test_a_damaged_or_missing_version_changes_nothing(tmp_path, format):
    model, sync = new_model(), tmp_path / "sync"
    sender = WeightSender(model, sync, format=format)
    with Engine(saved(model, tmp_path / "start", format), sync) as engine:
        for kind in "whole", "delta":
            before = engine.parameters()
            step(model)
            version = sender.send()
            [file] = sync.glob(f"*{version}-*/*.{kind}")
            sound = file.read_bytes()
            file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
            for wrong, message in ((version, "checksum"), (9, "missing"), (None, "a number")):
                with pytest.raises((OSError, ValueError), match=message):
                    engine.update(wrong)
                assert_same_bits(engine.parameters(), before)
            file.write_bytes(sound)
            engine.update(version)
        held = engine.parameters()
    assert_same_bits(held, loaded_from(saved(model, tmp_path / "end", format)))


@pytest.mark.usefixtures("_each_reload")
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])
@pytest.mark.parametrize("format", [None, BLOCKS], ids=["bf16", "fp8"])
def test_a_version_that_does_not_fit_changes_nothing(tmp_path, format, is_first):
    model = new_model()

    def update(name, model, **options):
        engine.follow(tmp_path / name)
        engine.update(WeightSender(step(model), tmp_path / name, **options).send())

    with Engine(saved(model, tmp_path / "start", format), tmp_path / "right") as engine:
        if not is_first:
            update("right", model, format=format)
        before = engine.parameters()
        for name, other, options in (
            ("format", model, {"format": None if format else BLOCKS}),
            ("blocks", model, {"format": BLOCKS, "block_size": 64}),
            ("wider", new_model(intermediate_size=512), {"format": format}),
            ("deeper", new_model(layers=3), {"format": format}),
            ("norms", new_model("qwen3"), {"format": format}),
            ("shallower", new_model(layers=1), {"format": format}),
        ):
            with pytest.raises((ValueError, RuntimeError), match=r"layers\.\d"):
                update(name, other, **options)
            assert_same_bits(engine.parameters(), before)
        update("right", model, format=format)
        held = engine.parameters()
    assert_same_bits(held, loaded_from(saved(model, tmp_path / "end", format)))
