"""FSDP2 and DDP around blocks that are checkpointed, compiled or adapted."""

import copy

import pytest
import torch
from compressed_runs import WAYS, check, small
from parameterized import parameterized
from ranks import on_ranks
from support import each, expand
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import step, tokens, twins

from float8comm import Float8CommConfig
from float8comm.distributed import DDPHookState, ddp_hook

pytestmark = pytest.mark.off_route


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
