import copy

import pytest
import torch
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import assert_between, assert_equal, assert_near, each, randn, rounded
from tensor_parallel import parallelize
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from training import BF16, assert_same_gradients, full, shard, step, tokens, twins

from float8comm import (
    Float8CommConfig,
    Float8CommTensor,
    PerGroup,
    PerRow,
    PerTensor,
    WireFormat,
    quantize_,
)
from float8comm.tensor import MatmulMode

pytestmark = pytest.mark.off_route

MATMUL = Float8CommConfig(fp8_matmul=True)


@on_ranks(1, 3)
def test_both_products_use_the_gathered_codes():
    layer = nn.Linear(64, 32)
    weight, bias = rounded(layer.weight), layer.bias.detach().clone()
    scale = Float8CommTensor.from_hp(layer.weight.detach()).scale.T
    quantize_(layer, MATMUL)
    fully_shard(layer, reshard_after_forward=True)
    for seed in range(2):
        x, grad = randn(5, 64, seed=seed).requires_grad_(), randn(5, 32, seed=9)
        layer.zero_grad()
        (y := layer(x)).backward(grad)
        assert_near(y, rounded(x) @ weight.T + bias, 1e-5)
        assert_near(x.grad, rounded(grad * scale) / scale @ weight, 1e-5)
        assert_near(full(layer.weight.grad), grad.T @ x)


@parameterized.expand(each(PerTensor(), PerRow()))
@on_ranks(2)
def test_trains_on_half_the_memory_and_bytes(granularity):
    plain, ours = twins(Llama(256, 2), Float8CommConfig(fp8_matmul=True, granularity=granularity))
    step(shard(plain, mp_policy=BF16))
    with measured() as sent:
        step(shard(ours, mp_policy=BF16))
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert_same_gradients(ours, plain, 0.15)
    assert_equal(*({name: full(p) for name, p in m.state_dict().items()} for m in (ours, plain)))
    optimizer = torch.optim.AdamW(ours.parameters(), 3e-3)
    assert [step(ours, optimizer) for _ in range(8)][-1] < 2
    ours.layers[0].unshard()
    weight = ours.layers[0].attention.wq.weight
    assert weight.qdata.untyped_storage().nbytes() + weight.scale.nbytes < 0.51 * 2 * 256 * 256
    ours.layers[0].reshard()
    assert weight.qdata.untyped_storage().nbytes() == 0


@on_ranks(4)
def test_with_tensor_parallelism():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    plain, ours = twins(parallelize(Llama(128, 1), mesh["tensor"], False), MATMUL)
    for model in plain, ours:
        step(shard(model, mesh=mesh["data"]), batch=tokens(0))
    assert_same_gradients(ours, plain, 0.15)
    ours.layers[0].unshard()
    assert isinstance(ours.layers[0].attention.wo.weight.to_local(), Float8CommTensor)


@parameterized.expand(each(torch.float8_e4m3fn, torch.float8_e4m3fnuz))
def test_the_operands_of_scaled_mm(dtype):
    """PyTorch's own shape function checks strides, sizes and dtypes as the GPU kernel does."""
    weight = Float8CommTensor.from_hp(randn(32, 64, seed=0).bfloat16(), WireFormat(dtype, PerRow()))
    weight._matmul_mode, calls, real = MatmulMode.SCALED, [], torch._scaled_mm

    def scaled_mm(a, b, scale_a, scale_b, out_dtype):
        real(*(t.to("meta") for t in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
        assert a.dtype == b.dtype == dtype and a.is_contiguous() and b.T.is_contiguous()
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.size(1)))
        calls.append(tuple(b.shape))
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    x = randn(2, 5, 64, seed=1).bfloat16().requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_scaled_mm", scaled_mm)
        (y := nn.functional.linear(x, weight)).backward(y)
    assert calls == [(64, 32), (32, 64)]
    assert_near(y, x @ weight.dequantize().T)
    assert_near(x.grad, y @ weight.dequantize())


@on_ranks(2)
def test_what_it_cannot_work_with():
    for format in WireFormat(None, PerGroup(32)), WireFormat(torch.int8, PerRow()):
        with pytest.raises(ValueError, match="fp8_matmul"):
            Float8CommConfig(fp8_matmul=True, weight_format=format)
    odd = nn.Linear(30, 7)
    expected = rounded(odd.weight)
    quantize_(odd, MATMUL)
    fully_shard(odd).unshard()
    assert_equal(odd.weight.data, expected)


@on_ranks(2)
def test_a_model_converted_by_torchao():
    def converted(model, **options):
        return convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, **options))

    model = Llama(128, 1)
    plain, ours = twins(converted(copy.deepcopy(model)))
    step(shard(plain, mp_policy=BF16))
    with measured() as sent:
        step(shard(ours, mp_policy=BF16))
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.6)
    assert_same_gradients(ours, plain, 0.25)

    ours = converted(model, enable_fsdp_float8_all_gather=True)
    quantize_(ours, Float8CommConfig())
    with measured() as sent:
        step(shard(ours, mp_policy=BF16))
    row = sent.traffic.operations["fsdp reduce_scatter"]
    assert_between(row.bytes_sent / row.bytes_uncompressed, 0.5, 0.53)
    row = sent.traffic.operations["fsdp all_gather"]  # in torchao's own FP8
    assert_between(row.bytes_sent / row.bytes_uncompressed, 0.5, 0.6)
    assert_same_gradients(ours, plain, 0.25)
