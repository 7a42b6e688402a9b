from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from engines import (
    ACTIVATIONS_ALONE,
    WIDTH,
    Blocks,
    assert_compressed,
    batches,
    needs,
    warns_once,
)
from ranks import measured
from support import assert_between, assert_equal, assert_near
from torch.distributed.device_mesh import DeviceMesh
from trainers import launch

from float8comm import Float8CommConfig, WireFormat, quantize_, track

pytestmark = needs("megatron")
WARNING = "Megatron's data parallelism", "TorchFullyShardedDataParallel"


def start(tensor_parallel=1, **options):
    """Starts Megatron on CPUs, and returns a model's config."""
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig

    def on_cpu(make):
        return lambda *args, device=None, **kwargs: make(*args, **kwargs)

    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda: None
    torch.cuda.current_stream = mock.Mock()
    torch.tensor, torch.zeros, torch.ones = map(on_cpu, (torch.tensor, torch.zeros, torch.ones))
    type_of = torch.Tensor.type  # its optimiser takes only what calls itself a CUDA tensor
    torch.Tensor.type = lambda x, *to: type_of(x, *to) if to else type_of(x).replace(".", ".cuda.")
    CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    parallel_state.initialize_model_parallel(tensor_parallel)
    return TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=4,
        hidden_dropout=0,
        attention_dropout=0,
        tensor_model_parallel_size=tensor_parallel,
        use_cpu_initialization=True,
        **options,
    )


def new_gpt(config):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    return GPTModel(config, get_gpt_layer_local_spec(), 512, 128, parallel_output=False)


def logits_of(gpt):
    tokens = torch.randint(512, (4, 128), generator=torch.Generator().manual_seed(0))
    mask = torch.ones(1, 1, 128, 128, dtype=torch.bool).triu(1)
    return gpt(tokens, torch.arange(128).expand(4, -1), mask)


def data_parallel(config, model, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    return DistributedDataParallel(config, DistributedDataParallelConfig(**options), model)


def _distributed_optimizer():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    def trained(before=lambda _: None, after=lambda _: None):
        model = Blocks()
        model.config = config
        before(model)
        wrapped = data_parallel(
            config, model, overlap_grad_reduce=True, bucket_size=60_000, **overlap
        )
        optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=1e-3, clip_grad=0.0, **overlap), [wrapped]
        )
        after(wrapped)
        for batch in batches():
            wrapped.zero_grad_buffer()
            optimizer.zero_grad()
            wrapped(batch).square().mean().backward()
            wrapped.finish_grad_sync()
            optimizer.step()
        wrapped(batch)  # which gathers the last step's parameters
        return [parameter.detach() for parameter in model.parameters()]

    config, overlap = start(), {"use_distributed_optimizer": True, "overlap_param_gather": True}
    expected = trained()
    assert not any(map(torch.equal, expected, Blocks().parameters()))
    for when in "before", "after":
        with warns_once(*WARNING):
            found = trained(**{when: lambda model: quantize_(model, ACTIVATIONS_ALONE)})
            assert_equal(found, expected)


def test_the_distributed_optimizer_keeps_stocks_bits():
    launch(_distributed_optimizer)


def _tensor_parallel(sequence_parallel):
    def step(config):
        gpt, outputs = new_gpt(megatron).bfloat16(), []
        if config:
            quantize_(gpt, config)
        gpt.decoder.register_forward_hook(lambda _, __, out: outputs.append(out.detach()))
        logits = logits_of(gpt)
        logits.float().square().mean().backward()
        gradient = gpt.decoder.layers[0].mlp.linear_fc1.weight.grad.clone()
        with measured() as blocks:
            gpt.decoder(outputs[0].clone().requires_grad_(), None).sum().backward()
        return logits, gradient, outputs[0], blocks

    megatron = start(2, params_dtype=torch.bfloat16, bf16=True, sequence_parallel=sequence_parallel)
    # Without Apex, Megatron takes PyTorch's norm, and refuses it under sequence parallelism.
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    WrappedTorchNorm.__new__ = lambda *_, hidden_size, **__: torch.nn.LayerNorm(hidden_size)
    exact_logits, exact_gradient, _, plain = step(None)
    logits, gradient, hidden, sent = step(ACTIVATIONS_ALONE)
    print(f"{sent.traffic}\n{sent.wire / plain.wire:.3f} of the bytes")
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.5, 0.55)
    assert sent.wire < 0.55 * plain.wire
    assert_near(logits, exact_logits, 0.1)
    assert_near(gradient, exact_gradient, 0.1)

    # From the same hidden state, stock's head gives the same logits.
    stock = new_gpt(megatron).bfloat16()
    stock.decoder.register_forward_hook(lambda *_: hidden)
    assert_equal(logits, logits_of(stock))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallelism_is_compressed_and_its_logits_are_not(sequence_parallel):
    launch(_tensor_parallel, sequence_parallel)


def _both_kinds_of_parallelism():
    config = start(2)
    gpt = new_gpt(config)
    quantize_(gpt, Float8CommConfig(activation_format=WireFormat(), activation_min_bytes=0))
    wrapped = data_parallel(config, gpt)
    with warns_once(*WARNING), track() as traffic:
        for _ in range(2):
            logits_of(wrapped).sum().backward()
            wrapped.finish_grad_sync()
    assert_compressed(traffic, "all_reduce")


def test_it_warns_of_the_gradients_though_the_activations_are_compressed():
    launch(_both_kinds_of_parallelism, size=4)


def _advice():
    from megatron.core.distributed import (
        DistributedDataParallelConfig,
        TorchFullyShardedDataParallel,
    )

    config = start(transformer_impl="local")
    gpt = new_gpt(config)
    quantize_(gpt, "fp8", lambda _, name: ".linear_" in name)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    with mock.patch.object(DeviceMesh, "from_group", return_value=mesh):
        wrapped = TorchFullyShardedDataParallel(config, DistributedDataParallelConfig(), gpt)
    with warns_once(), track() as traffic:
        logits_of(wrapped).sum().backward()
    assert_compressed(traffic, "fsdp reduce_scatter")
    gathers = traffic.operations["fsdp all_gather"]  # the embeddings and the head stay exact
    assert gathers.bytes_sent < 0.4 * gathers.bytes_uncompressed, traffic


def test_the_advice_works():
    launch(_advice)
