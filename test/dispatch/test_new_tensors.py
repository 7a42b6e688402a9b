"""New tensors are plain, except for the shards that PyTorch's own sharding makes."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parameterized import parameterized
from ranks import DEVICE, on_ranks
from support import assert_equal, each, expand, gather, randn, rounded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from float8comm import Float8CommTensor, PerBlock, PerRow, PerTensor, WireFormat

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.same_on_any_route]

from_hp = Float8CommTensor.from_hp
FORMATS = [WireFormat(None, g) for g in (PerTensor(), PerRow(), PerBlock([4, 16]))]


def new_tensors(t):
    return (
        t.new_zeros(4, 64),
        t.new_zeros(0, 64),
        t.new_zeros(t.shape),
        t.new_empty(t.shape, device="cpu"),
        torch.empty_like(t),
        torch.empty_like(t, device=t.device),
        t / 2,
        t / 1,
    )


@parameterized.expand(each(False, True))
def test_a_write_to_a_new_tensor_is_not_rounded(compiles):
    make = torch.compile(new_tensors, backend="aot_eager", fullgraph=True, disable=not compiles)
    weight = nn.Parameter(from_hp(randn(4, 64, seed=0)), requires_grad=False)
    for new in make(weight):
        assert type(new) is torch.Tensor
        assert_equal(new.copy_(values := randn(*new.shape, seed=1).to(new.device)), values)


@parameterized.expand(each(F.dropout, F.alpha_dropout, F.dropout1d, F.rrelu, F.gumbel_softmax))
def test_random_functions_give_stocks_result(function):
    t, results = from_hp(randn(4, 64, seed=0)), []
    for x in t, t.dequantize():
        torch.manual_seed(0)
        results.append(function(x, **{} if function is F.gumbel_softmax else {"training": True}))
    assert_equal(*results)


@parameterized.expand(each(F.dropout, F.alpha_dropout, F.dropout1d, F.feature_alpha_dropout))
def test_dropout_gives_one_kind_of_tensor_at_any_size(function):
    for rows in 0, 4:
        t = from_hp(randn(rows, 64, seed=0))
        assert type(function(t, training=True)) is torch.Tensor
        assert type(function(t, training=False)) is type(t)


@on_ranks(2)
def test_gathering_objects():
    every, found = [from_hp(randn(rank + 1, 64, seed=rank)) for rank in range(2)], [None, None]
    dist.all_gather_object(found, every[dist.get_rank()])
    assert_equal([t.cpu().dequantize() for t in found], [t.cpu().dequantize() for t in every])


@on_ranks(2)
def test_a_dtensors_new_tensors_are_plain_too():
    mesh = init_device_mesh(DEVICE, (2,))
    sharded = DTensor.from_local(from_hp(randn(4, 64, seed=0)), mesh, [Shard(0)])
    for new in sharded.new_zeros(8, 64), torch.empty_like(sharded), sharded / 2:
        assert type(new.to_local()) is torch.Tensor


@expand(each(False), slow=each(True))
@on_ranks(3)
def test_dtensor_keeps_the_subclass_in_empty_shards_and_partial_sums(compiles):
    mesh, t = init_device_mesh(DEVICE, (3,)), from_hp(randn(2, 64, seed=0))

    def shards(whole):
        return whole.redistribute(mesh, [Shard(0)]).to_local()

    whole = DTensor.from_local(t, mesh, [Replicate()])
    shard = torch.compile(shards, backend="aot_eager", fullgraph=True, disable=not compiles)(whole)
    assert_equal(shard.dequantize(), t.dequantize()[dist.get_rank() :][:1])
    terms = distribute_tensor(t, mesh, [Partial()], src_data_rank=None)
    torch.testing.assert_close(terms.to_local().dequantize(), t.dequantize() / 3)


@parameterized.expand(each(*FORMATS))
@on_ranks(4)
def test_uneven_shards_all_take_a_write(format):
    mesh, values = init_device_mesh(DEVICE, (2, 2)), randn(13, 33, seed=0)
    for placements in [Shard(0), Replicate()], [Shard(1), Shard(0)]:
        sharded = distribute_tensor(from_hp(values, format), mesh, placements)
        assert isinstance(sharded.to_local(), Float8CommTensor)
        assert_equal(sharded.full_tensor() + 0, rounded(values, format))
        local = from_hp(values, format)
        summed = DTensor.from_local(local, mesh, [Partial()] * 2).redistribute(mesh, placements)
        for tensor in sharded, summed:
            assert not tensor.zero_().full_tensor().any()


@on_ranks(2)
def test_a_view_of_a_result_in_flight_takes_or_refuses_a_write_as_any_view():
    own, new = from_hp(randn(2, 64, seed=0)), randn(2, 64, seed=1)
    result = gather(own, 0, dist.group.WORLD)
    rows, columns = result[2:], result[:, :8]
    rows.copy_(new)
    with pytest.raises(RuntimeError, match="whole rows"):
        columns.zero_()
    assert_equal(result.dequantize(), torch.cat([own.dequantize(), rounded(new)]))


@parameterized.expand(each(*FORMATS))
@on_ranks(3)
def test_fsdp_pads_an_assigned_shard_in_its_own_layout(format):
    for rows in 7, 2:
        layer, values = nn.Linear(32, rows, bias=False), randn(rows, 32, seed=0)
        layer.weight = nn.Parameter(from_hp(values * 2, format), requires_grad=False)
        assert isinstance(
            fully_shard(layer).to_empty(device=DEVICE).weight.to_local(), Float8CommTensor
        )
        new = distribute_tensor(from_hp(values, format), layer.weight.device_mesh, [Shard(0)])
        layer.load_state_dict({"weight": new}, assign=True)
        assert_equal(layer.weight.full_tensor().dequantize(), rounded(values, format))
        assert_equal(layer(torch.eye(32)).T, rounded(values, format))
        layer.reshard()
        assert not layer.weight.zero_().to_local().any()
