import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks, topology
from support import assert_between, assert_equal, each, expand, randn
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from training import tokens

from float8comm import (
    Float8CommConfig,
    Float8CommTensor,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    WireFormat,
    quantize_,
)
from float8comm.distributed import gather_weights

pytestmark = [pytest.mark.route(part="model-parallel"), pytest.mark.same_on_any_route]

BLOCKS = WireFormat(granularity=PerBlock([128, 128]))
SMALL_BLOCKS = WireFormat(torch.float8_e5m2, PerBlock([4, 8]))


def expected_of(model, is_chosen, format=BLOCKS):
    """Call it before sharding."""
    expected = {}
    for name, value in model.state_dict().items():
        if is_chosen(name, value):
            rounded = Float8CommTensor.from_hp(value, format)
            expected |= {name: rounded.qdata, f"{name}_scale_inv": rounded.scale}
        else:
            expected[name] = value.clone()
    return expected


def is_in_a_block(name, value):
    return name.startswith("layers") and value.ndim == 2


def check(model, expected, **options):
    for dst in None, dist.get_world_size() - 1:
        found = list(gather_weights(model, dst=dst, **options))
        if dst not in (None, dist.get_rank()):
            assert not found
            continue
        assert [name for name, _ in found] == list(expected)
        for name, tensor in found:
            assert type(tensor) is torch.Tensor and tensor.is_contiguous(), name
            assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), (
                name
            )
            assert not tensor.requires_grad
            assert_equal(tensor.float(), expected[name].float())


def holding(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def test_the_layout_is_hugging_faces():
    weight = randn(200, 300, seed=0)
    found = dict(gather_weights(holding(weight)))
    codes, scale = found["weight"], found["weight_scale_inv"]
    assert (codes.dtype, scale.dtype, scale.shape) == (torch.float8_e4m3fn, torch.float32, (2, 3))
    for i, j in itertools.product(range(2), range(3)):
        tile = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        assert scale[i, j] == weight[tile].abs().max() / torch.tensor(448.0)
        assert_equal(
            codes[tile].float(), (weight[tile] * (1 / scale[i, j])).to(codes.dtype).float()
        )


@on_ranks(1, 2, 3, 4)
def test_fsdp_gives_the_bits_of_the_whole_tensor():
    model = Llama(256, 1).bfloat16()
    model.register_buffer("counts", torch.arange(3))
    expected = expected_of(model, is_in_a_block)
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    fully_shard(model.layers[0], offload_policy=CPUOffloadPolicy(pin_memory=False))
    fully_shard(model).unshard()  # as the root stays after a forward with no backward
    check(model, expected)
    with topology([0, 0, 1, 1][: dist.get_world_size()]):
        check(model, expected)


@expand(
    each(SMALL_BLOCKS), slow=[(WireFormat(None, g),) for g in (PerRow(), PerGroup(8), PerTensor())]
)
@on_ranks(3, 4)
def test_every_placement_and_uneven_shards(format):
    mesh = init_device_mesh(DEVICE, (2, 2) if dist.get_world_size() == 4 else (3,))
    for shape in (48, 96), (23, 50), (1, 2), (5, 9, 17):
        weight = randn(*shape, seed=1) * randn(*shape, seed=2).exp()
        if shape == (23, 50):
            weight[:4], weight[11, 24], weight[15, 33] = 0, torch.nan, -torch.inf
        expected = expected_of(holding(weight), lambda *_: True, format)
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        for placements in itertools.product(choices, repeat=mesh.ndim):
            sharded = distribute_tensor(weight, mesh, placements, src_data_rank=None)
            check(holding(sharded), expected, format=format)


@parameterized.expand(each("hsdp", "tp", "2d"))
@on_ranks(4)
def test_meshes(kind):
    model = nn.Sequential(nn.Linear(136, 520), nn.Linear(520, 512), nn.Linear(512, 131))
    expected = expected_of(model, lambda _, value: value.ndim == 2)
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    if kind != "hsdp":
        parallelize_module(
            model,
            mesh["tp"],
            {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()},
        )
    if kind != "tp":
        fully_shard(model, mesh=mesh if kind == "hsdp" else mesh["dp"])
    with measured() as sent:
        dict(gather_weights(model))
    assert sent.traffic.bytes_sent < 0.27 * sent.traffic.bytes_uncompressed
    if kind != "tp":  # where dst's own pair of ranks is the only one that could send to it
        return check(model, expected)
    assert_equal(dict(gather_weights(model))["0.weight"].float(), expected["0.weight"].float())
    if dist.get_rank() < 2:
        with pytest.raises(ValueError, match=r"rank 3 holds no shard of 0\.weight"):
            gather_weights(model, dst=3)


@on_ranks(3)
def test_stacked_experts_and_a_filter():
    model = nn.ModuleDict({"experts": nn.Module(), "router": nn.Linear(140, 2, bias=False)})
    model.experts.w1 = nn.Parameter(randn(2, 130, 140, seed=3))
    by_default = expected_of(model, lambda name, _: "w1" in name)
    filtered = expected_of(model, lambda name, _: "router" in name)
    fully_shard(model.experts), fully_shard(model.router)  # the last rank's shards are empty
    check(model, by_default)
    check(model, filtered, filter_fn=lambda _, name: name == "router")


@on_ranks(2)
def test_a_model_that_trains_compressed_and_has_stored_weights():
    model = Llama(128, 1)
    model.layers[0].attention.requires_grad_(False)
    quantize_(model, Float8CommConfig(store_frozen=True, granularity=PerBlock([128, 128])))
    expected = expected_of(model, is_in_a_block)
    fully_shard(model)(tokens()).sum().backward()
    check(model, expected)


@on_ranks(2, 3, 4)
def test_bytes():
    model = fully_shard(nn.Linear(1024, 1024, bias=False).bfloat16())
    world = dist.get_world_size()
    full_tensor = model.weight.nbytes * (world - 1) / world
    dict(gather_weights(model))
    with measured() as sent:
        dict(gather_weights(model))
    assert_between(sent.wire / full_tensor, 0.5, 0.51)
    assert_between(sent.traffic.bytes_sent / full_tensor, 0.5, 0.51)
    with measured() as sent:
        dict(gather_weights(model, dst=0))
    share = 0.51 * model.weight.nbytes / world if dist.get_rank() else 0
    assert max(sent.wire, sent.traffic.bytes_sent) < share + 4096


@on_ranks(2)
def test_it_works_one_tensor_ahead_and_keeps_none():
    model = fully_shard(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6))))
    with measured() as sent:
        stream, seen = gather_weights(model), []
        assert not sent.traffic.operations
        for index, (_, tensor) in enumerate(stream):
            assert sent.traffic.operations["gather_weights"].calls == min(index // 2 + 2, 6)
            seen.append(weakref.ref(tensor))
            assert sum(reference() is not None for reference in seen) <= 3


@on_ranks(2)
def test_a_rank_may_leave_its_loop_early():
    model = fully_shard(nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))))
    for dst in 0, None:
        names = []
        for name, _ in gather_weights(model, dst=dst):
            names.append(name)
            if dist.get_rank() == 0:
                break
        assert len(names) == (1 if dist.get_rank() == 0 else 0 if dst == 0 else 18)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2


@parameterized.expand(each("partial", "interleaved"))
@on_ranks(2)
def test_shards_that_are_no_box_travel_exact_with_a_warning(kind):
    if kind == "interleaved" and torch.__version__ < (2, 13):
        pytest.skip("this PyTorch cannot gather interleaved shards")
    weight, mesh = randn(8, 8, seed=4), init_device_mesh(DEVICE, (2,))
    local, placement = weight / 2, Partial()
    if kind == "interleaved":
        local = weight.view(2, 2, 2, 8)[:, dist.get_rank()].reshape(4, 8)
        placement = _StridedShard(0, split_factor=2)
    sharded = DTensor.from_local(local, mesh, [placement], shape=weight.shape, stride=(8, 1))
    with pytest.warns(UserWarning, match="uncompressed"):
        check(holding(sharded), expected_of(holding(weight), lambda *_: True))


@parameterized.expand(
    [
        (lambda: gather_weights({}), TypeError, "nn.Module"),
        (lambda: gather_weights(nn.Linear(2, 2), format=None), TypeError, "not a WireFormat"),
        (lambda: gather_weights(nn.Linear(2, 2), format=WireFormat(torch.int8)), ValueError, "FP8"),
        (lambda: gather_weights(nn.Linear(2, 2), dst=1), ValueError, "dst=1"),
        (lambda: gather_weights(nn.Linear(2, 2), dst="0"), TypeError, "dst='0'"),
        (lambda: gather_weights(nn.Linear(2, 2).double()), TypeError, "weight has dtype"),
        (
            lambda: gather_weights(nn.Linear(2, 2, device="meta")),
            ValueError,
            "weight is on the meta",
        ),
    ]
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_choosing_nothing_warns():
    with pytest.warns(UserWarning, match="no weights"):
        assert list(dict(gather_weights(nn.LayerNorm(2)))) == ["weight", "bias"]


def test_a_convolution_comes_exact():
    model = nn.Sequential(nn.Conv2d(256, 256, 1), nn.Linear(256, 256))
    state = dict(gather_weights(model))
    assert_equal(state["0.weight"], model[0].weight.detach())
    assert [name for name in state if name.endswith("_scale_inv")] == ["1.weight_scale_inv"]
