"""What training jobs combine with FSDP2 and DDP. Each must work and stay compressed."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks, shared_directory
from support import assert_equal, assert_near, each, expand
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, full, shard, step, tokens, twins

from float8comm import NVFP4, Float8CommConfig, WireFormat, quantize_
from float8comm.distributed import DDPHookState, ddp_hook

pytestmark = pytest.mark.off_route

MATMUL = Float8CommConfig(fp8_matmul=True)
WRAPS = each(shard, DDP)
# FSDP2 with decoded weights, FSDP2 with weights that stay in FP8, and DDP.
WAYS = [(shard, None), (shard, MATMUL), (DDP, None)]


def assert_compressed(sent):
    """These models are fp32, and their embeddings and heads are gathered as they are."""
    assert sent.traffic.operations
    for name, row in sent.traffic.operations.items():
        limit = 0.5 if "gather" in name else 0.27
        assert 0 < row.bytes_sent <= limit * row.bytes_uncompressed, sent.traffic


def check(models, run=step, limit=0.15):
    plain, ours = models
    for _ in range(2):
        plain.zero_grad(), ours.zero_grad()
        expected = run(plain)
        with measured() as sent:
            loss = run(ours)
    assert_near(loss, expected, 0.01)
    assert_compressed(sent)
    assert sent.wire < 1.1 * sent.traffic.bytes_sent, "something else was sent"
    assert_same_gradients(ours, plain, limit)


def small(config=None):
    return twins(Llama(128, 2), config)


@parameterized.expand(WAYS)
@on_ranks(2)
def test_activation_checkpointing(wrap, config):
    for model in (models := small(config)):
        for index, layer in enumerate(model.layers):
            model.layers[index] = checkpoint_wrapper(layer)
    check([wrap(model) for model in models])


@expand(WAYS[:1], slow=WAYS[1:])
@on_ranks(2)
def test_compiled_blocks(wrap, config):
    torch.compiler.reset()
    plain, ours = small(config)
    for layer in ours.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    plain, ours = wrap(plain), wrap(ours)
    check([plain, ours])
    optimizer = torch.optim.SGD(ours.parameters(), 1.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            step(ours, optimizer)


@parameterized.expand(each("outside", "inside", "hook"))
@pytest.mark.slow
@on_ranks(2)
def test_a_whole_compiled_model_under_ddp(where):
    torch.compiler.reset()
    for _ in range(2):  # the second model finds the first one's compiled code
        plain, ours = small()
        if where == "outside":
            ours = torch.compile(DDP(ours), backend="aot_eager")
        elif where == "hook":
            ours = torch.compile(DDP(copy.deepcopy(plain)), backend="aot_eager")
            ours.register_comm_hook(DDPHookState(), ddp_hook)
        else:
            (ours := torch.compile(ours, backend="aot_eager", fullgraph=True))(tokens())
            ours = DDP(ours)
        check([DDP(plain), ours])


@parameterized.expand(each(None, MATMUL))
@on_ranks(2)
def test_cpu_offload(config):
    check(
        [shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False)) for model in small(config)]
    )


@parameterized.expand(each(True, False, 2))
@on_ranks(4)
def test_reshard_after_forward(value):
    check([shard(model, reshard_after_forward=value) for model in small()])
    if value == 2:
        with pytest.raises(ValueError, match="reshard_after_forward=True"):
            step(shard(small(MATMUL)[1], reshard_after_forward=2))


@parameterized.expand(each(WireFormat(), WireFormat(torch.int8, rotate=True), NVFP4))
@on_ranks(4)
def test_backward_sees_forwards_weights_after_resharding_to_fewer_ranks(format):
    config = Float8CommConfig(weight_format=format, grad_format=None)
    kept, resharded = (
        shard(twins(Llama(64, 1), config)[1], mp_policy=BF16, reshard_after_forward=value)
        for value in (False, 2)
    )
    resharded.load_state_dict(kept.state_dict())
    gathered = []
    for model in kept, resharded:
        with measured() as sent:
            step(model)
        gathered.append(sent.traffic.operations["fsdp all_gather"])
    assert_same_gradients(resharded, kept, 0)
    again = gathered[1].bytes_sent - gathered[0].bytes_sent
    whole = gathered[1].bytes_uncompressed - gathered[0].bytes_uncompressed
    assert 0 < again < whole if format == WireFormat() else again == whole


@on_ranks(2)
def test_four_micro_batches_are_close_to_one_batch():
    plain, ours = map(shard, small())
    batch = tokens(shape=(4, 16))
    step(plain, batch=batch)
    with measured() as sent:
        for index, rows in enumerate(batch.split(1)):
            ours.set_requires_gradient_sync(index == 3)
            (next_token_loss(ours(rows), rows) / 4).backward()
    assert sent.traffic.operations["fsdp reduce_scatter"].calls == 3
    assert_compressed(sent)
    assert_same_gradients(ours, plain)


@parameterized.expand([(wrap, kind) for (wrap,) in WRAPS for kind in ("foreach", "fused")])
@on_ranks(2)
def test_clipping_and_optimisers(wrap, kind):
    results = []
    for model in map(wrap, small()):
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        with measured() as sent:
            for _ in range(3):
                loss = step(model)
                norm = full(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
        results.append(torch.stack([loss, norm]))
    assert_compressed(sent)
    assert_near(results[1], results[0], 0.02)


@parameterized.expand(WRAPS)
@on_ranks(2)
def test_one_inf_makes_the_loss_scaler_skip_on_every_rank(wrap):
    model = wrap(inner := small()[1])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE)
    spike = torch.ones(128)
    inner.norm.register_forward_hook(
        lambda _, __, y: y.register_hook(lambda grad: grad * spike) and None
    )
    for is_bad in True, False:
        spike[0] = torch.inf if is_bad and dist.get_rank() == 1 else 1
        before, scale = full(inner.embedding.weight).clone(), scaler.get_scale()
        optimizer.zero_grad()
        scaler.scale(next_token_loss(model(tokens()), tokens())).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(full(inner.embedding.weight), before) == is_bad
        assert scaler.get_scale() == (scale / 2 if is_bad else scale)


@parameterized.expand([(wrap, stored) for wrap in ("fsdp", "ddp") for stored in (False, True)])
@on_ranks(2)
def test_lora_on_a_frozen_model_and_generate_between_steps(wrap, store_frozen):
    import peft
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    base = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    lora = peft.LoraConfig(r=32, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(transformers.LlamaForCausalLM(base), lora)
    models = twins(model, Float8CommConfig(store_frozen=store_frozen))
    if wrap == "fsdp":
        for model in models:
            for module in (*model.base_model.model.model.layers, model):
                fully_shard(module)
            torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
    else:
        models = [DDP(model) for model in models]

    def run(model):
        generate = getattr(model, "module", model).generate
        assert generate(input_ids=tokens(), max_new_tokens=2, min_new_tokens=2).shape == (2, 18)
        (loss := model(input_ids=tokens(), labels=tokens()).loss).backward()
        return loss

    check(models, run)


@parameterized.expand(WAYS)
@on_ranks(2)
def test_evaluation_between_steps(wrap, config):
    def run(model):
        loss = step(model)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_near(next_token_loss(model(tokens()), tokens()), loss, 1e-5)
        return loss

    check([wrap(model) for model in small(config)], run)


@on_ranks(2)
def test_deep_copies_stay_compressed():
    plain, ours = small()
    check([shard(copy.deepcopy(plain)), shard(copy.deepcopy(ours))])
    step(ours := DDP(ours))
    check([DDP(plain), copy.deepcopy(ours)])


@parameterized.expand(each(None, MATMUL))
@on_ranks(2)
def test_load_state_dict_with_assign(config):
    plain, ours = small(config)
    ours.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    shard(plain), shard(ours)
    for _ in range(2):  # before and after the first forward
        ours.load_state_dict({k: v.clone() for k, v in plain.state_dict().items()}, assign=True)
        check([plain, ours])


@parameterized.expand(WRAPS)
@on_ranks(2)
def test_two_models_keep_their_own_settings(wrap):
    plain, ours = map(wrap, small())
    other = wrap(small(Float8CommConfig(grad_format=None))[1])
    check([plain, ours])
    with measured() as sent:
        step(plain)
    assert not sent.traffic.operations
    with measured() as sent:
        step(other)
    sums = [row for name, row in sent.traffic.operations.items() if "reduce" in name]
    assert all(row.bytes_sent == row.bytes_uncompressed for row in sums)


@on_ranks(2)
def test_layers_sharded_as_a_list_or_without_their_root():
    for model in (models := small()):
        fully_shard(list(model.layers))
        fully_shard(model)
    check(models)
    for model in (models := small()):
        for layer in model.layers:
            fully_shard(layer)
    check(models)


def test_checkpoints_move_between_plain_and_compressed_models_and_worlds(tmp_path):
    save_on_two_ranks(tmp_path)
    load_on_three_ranks(tmp_path)


@on_ranks(2)
def save_on_two_ranks(path):
    model = shard(small()[1])
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    dcp.save(get_model_state_dict(model), checkpoint_id=path / "sharded")
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert all(type(tensor) is torch.Tensor for tensor in whole.values())
    if dist.get_rank() == 0:
        torch.save(whole, path / "whole")
        assert b"float8comm" not in (path / "whole").read_bytes()


@on_ranks(3)
def load_on_three_ranks(path):
    whole = torch.load(path / "whole", weights_only=True)
    assert len(whole["layers.0.attention.wq.weight"].unique()) > 16_000  # not rounded
    plain, ours, matmul = (shard(model) for model in (*small(), small(MATMUL)[1]))
    dcp.load(plain.state_dict(), checkpoint_id=path / "sharded")
    with shared_directory() as again:
        dcp.save(plain.state_dict(), checkpoint_id=again)
        dcp.load(ours.state_dict(), checkpoint_id=again)
    set_model_state_dict(matmul, dict(whole), options=StateDictOptions(full_state_dict=True))
    for model in plain, ours, matmul:
        step(model)
        assert_equal({name: full(tensor) for name, tensor in model.state_dict().items()}, whole)


@on_ranks(2)
def test_a_checkpoint_of_stored_frozen_weights():
    def build(seed):
        torch.manual_seed(seed)
        quantize_(model := Llama(64, 1).requires_grad_(False), Float8CommConfig(store_frozen=True))
        return shard(model)

    saved, loaded = build(0), build(1)
    with shared_directory() as path:
        dcp.save(saved.state_dict(), checkpoint_id=path)
        dcp.load(loaded.state_dict(), checkpoint_id=path)
    assert_equal(loaded(tokens()), saved(tokens()))
