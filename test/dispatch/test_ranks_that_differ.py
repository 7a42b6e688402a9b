"""Ranks whose Float8CommTensors are laid out differently get right values, or all get an error."""

import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import wiretap
from ranks import DEVICE, ON_GLOO, measured, on_ranks, topology
from support import assert_equal, assert_near, gather, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import float8comm.distributed as dist8
from float8comm import (
    MXFP8,
    Float8CommTensor,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    WireFormat,
    _compat,
    track,
)

pytestmark = pytest.mark.route(part="collectives")
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's assertion ends its process")

FORMATS = {
    "rows": WireFormat(None, PerRow()),
    "columns": WireFormat(None, PerRow()),
    "whole": WireFormat(None, PerTensor()),
    "e5m2": WireFormat(torch.float8_e5m2, PerRow()),
    "groups": WireFormat(None, PerGroup(32)),
    "blocks": WireFormat(None, PerBlock([4, 48])),
    "mx": MXFP8,
}


def made(layout, shape, seed):
    if layout == "columns":
        return made("rows", shape[::-1], seed).T.contiguous()
    return Float8CommTensor.from_hp(randn(*shape, seed=seed), FORMATS[layout])


def scatter(x, group):
    return torch.ops._c10d_functional.reduce_scatter_tensor(x, "sum", 2, group.group_name)


def collectives(group):
    """Gives each with the error that it may have."""
    return [
        (lambda x: gather(x, 0, group), 0),
        (lambda x: funcol.all_to_all_single(x, None, None, group), 0),
        (lambda x: funcol.wait_tensor(scatter(x, group)), 0.05),
        (lambda x: funcol.all_reduce(x, "sum", group), 0.05),
    ]


@on_a_cpu
@on_ranks(2)
def test_a_broadcast_gives_the_values_of_its_root():
    for layouts in itertools.permutations(FORMATS, 2):
        for shape in (64, 64), (8, 96):
            own = made(layouts[dist.get_rank()], shape, dist.get_rank())
            result = funcol.broadcast(own, 1, dist.group.WORLD)
            assert isinstance(result, Float8CommTensor)
            assert_equal(result.dequantize(), made(layouts[1], shape, 1).dequantize())


@on_ranks(2, gloo_only="a GPU's root hears from nobody")
def test_a_compiled_broadcast_raises_on_its_root_too():
    for other in "columns", "e5m2":
        torch.compiler.reset()
        own, group = made(["rows", other][dist.get_rank()], (128, 256), 0), dist.new_group()
        spread = torch.compile(lambda x, to: funcol.broadcast(x, 1, to), backend="aot_eager")
        with pytest.raises(ValueError, match="ranks disagree"):
            spread(own, group).dequantize()


@on_ranks(2)
def test_an_empty_shard_of_blocks_is_as_writable_as_a_short_one():
    shard = made("blocks", (2 * dist.get_rank(), 96), 0)
    shard.unsqueeze(0).flatten(0, 1).zero_()
    assert not shard.dequantize().any()


@on_a_cpu
@on_ranks(2)
def test_other_collectives_share_a_grid_or_raise_on_every_rank():
    for layouts in itertools.combinations(FORMATS, 2):
        own = made(layouts[dist.get_rank()], (64, 96), dist.get_rank())
        for collective, limit in collectives(dist.group.WORLD):
            if layouts == ("groups", "blocks"):
                assert_near(collective(own).dequantize(), collective(own.dequantize()), limit)
                continue
            with pytest.raises(ValueError, match="ranks disagree on the layout"):
                collective(own).dequantize()


@on_a_cpu
@on_ranks(2)
def test_another_shape_of_the_same_size():
    own = made("whole", [(4, 6, 32), (6, 4, 32)][dist.get_rank()], 0)
    with pytest.raises(ValueError, match="ranks disagree"):
        gather(own, 0, dist.group.WORLD).dequantize()


@pytest.mark.skipif(DEVICE == "cpu", reason="a CPU raises at once")
@on_ranks(2)
def test_a_gpu_asserts_that_layouts_are_the_same():
    rank, group = dist.get_rank(), dist.group.WORLD
    every = [*(call for call, _ in collectives(group)), lambda x: funcol.broadcast(x, 0, group)]

    def raise_instead(condition, message):  # a real assertion would end the process
        if not condition.item():
            raise RuntimeError(message)

    for other, collective in itertools.product(["rows", "columns", "whole", "e5m2"], every):
        own = made(["rows", other][rank], (64, 64), rank)
        with mock.patch.object(_compat, "assert_on_device", raise_instead):
            if other == "rows" or (collective is every[-1] and rank == 0):
                collective(own).wait()
                continue
            with pytest.raises(RuntimeError, match="ranks disagree on the layout"):
                collective(own).wait()


@on_ranks(2)
def test_debugging_tells_every_rank_before_anything_is_sent():
    rank, group = dist.get_rank(), dist.group.WORLD
    every = [*(call for call, _ in collectives(group)), lambda x: funcol.broadcast(x, 0, group)]
    with mock.patch.dict(os.environ, FLOAT8COMM_DEBUG="1"):
        transposed = made(["rows", "columns"][rank], (64, 64), rank)
        reshaped = made("groups", [(64, 128), (128, 64)][rank], rank)
        # On a CPU, a broadcast's receivers take the root's layout.
        for own, calls in (transposed, every[:4] if DEVICE == "cpu" else every), (reshaped, every):
            for collective in calls:
                with track() as traffic, pytest.raises(ValueError, match="ranks disagree"):
                    collective(own).dequantize()
                assert traffic.bytes_sent == 0
        own = made(["groups", "blocks"][rank], (64, 96), rank)
        assert_equal(gather(own, 0, group).dequantize(), gather(own.dequantize(), 0, group) + 0)


@on_ranks(4)
def test_a_sum_across_nodes_takes_any_layouts():
    own = made(["rows", "e5m2", "mx", "columns"][rank := dist.get_rank()], (8, 96), rank)
    dist.all_reduce(total := own.dequantize())
    with topology([0, 0, 1, 1]):
        dist.reduce_scatter_tensor(part := total.new_empty(2, 96), own)
    assert_near(part, total.chunk(4)[rank], 0.08)


@pytest.mark.skipif(ON_GLOO, reason="gloo's number of sends depends on their sizes")
@on_ranks(2)
def test_rows_and_whole_tensors_take_no_extra_collective():
    group = dist.group.WORLD
    every = [*(call for call, _ in collectives(group)), lambda x: funcol.broadcast(x, 0, group)]
    for layout, collective in itertools.product(["rows", "whole"], every):
        own, counts = made(layout, (256, 256), 0), []
        for x, stock_calls in (own, 1), (own.dequantize(), 2 if collective is every[3] else 1):
            with wiretap.recording() as calls, measured() as sent:
                collective(x) + 0
            counts.append((stock_calls * sum(c.name != "barrier" for c in calls), sent.wire))
        (our_calls, our_bytes), (stock_calls, stock_bytes) = counts
        assert our_calls == stock_calls and our_bytes <= 0.255 * stock_bytes


@on_ranks(2)
def test_writes_to_a_view_that_shares_a_scale_are_refused_on_every_rank():
    own = made("whole", (4, 64), dist.get_rank())
    before = own.dequantize()
    for write in lambda x: dist.broadcast(x, 0), dist.all_reduce:
        with pytest.raises(RuntimeError, match="does not hold its scales alone"):
            write(own[1])
    assert_equal(own.dequantize(), before)


@on_ranks(2)
def test_a_rank_that_refuses_a_write_leaves_nobody_waiting():
    row, is_refused = made("whole", (4, 64), 0)[1], dist.get_rank() == 1
    for write, factor in (lambda x: dist.broadcast(x, 0), 1), (dist.all_reduce, 2):
        if is_refused:
            with pytest.raises(RuntimeError, match="does not hold its scales alone"):
                write(row)
        else:
            write(own := row.clone())
            assert_near(own.dequantize(), factor * row.dequantize())


@on_ranks(2)
def test_other_calls_are_refused_before_anything_is_sent():
    own, peer = made("rows", (4, 64), 0), 1 - (rank := dist.get_rank())
    pair = [own.clone(), own.clone()]
    calls = [
        lambda: (dist.send if rank else dist.recv)(own, peer),
        lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend if rank else dist.irecv, own, peer)]),
        lambda: (dist8.send if rank else dist8.recv)(own, peer),
        lambda: (dist8.send if rank else dist8.recv)(own, peer, format=None),
        lambda: dist.reduce(own, 0),
        lambda: dist.gather(own, None if rank else pair, 0),
        lambda: dist.all_gather(pair, own),
        lambda: dist.reduce_scatter(own, pair),
        lambda: dist.all_to_all(pair, pair),
        lambda: dist.all_to_all_single(own.clone(), own),
    ]
    for call in calls:
        with pytest.raises((NotImplementedError, TypeError), match="Float8CommTensor"):
            call()
    dist.all_reduce(one := torch.ones(1))
    assert one == 2


@on_ranks(4)
def test_distributing_uneven_rows_over_two_dimensions():
    mesh, placements = init_device_mesh(DEVICE, (2, 2)), [Shard(0), Replicate()]
    own = made("whole", (301, 256), dist.get_rank())
    expected = distribute_tensor(own.dequantize(), mesh, placements).to_local()
    assert_equal(distribute_tensor(own, mesh, placements).to_local().dequantize(), expected)


@on_ranks(2)
def test_a_flattened_all_to_all_of_one_row_and_two():
    rank = dist.get_rank()
    for layout in "rows", "whole", "groups", "mx":
        flat, sent = made(layout, (1 + rank, 64), rank).view(-1), [[0, 64], [64, 64]]
        splits = [each[rank] for each in sent], sent[rank], dist.group.WORLD
        expected = funcol.all_to_all_single(flat.dequantize(), *splits)
        assert_equal(funcol.all_to_all_single(flat, *splits).dequantize(), expected + 0)


@on_ranks(2)
def test_uneven_shards_take_writes_on_every_rank():
    mesh = init_device_mesh(DEVICE, (2,))
    terms = DTensor.from_local(made("whole", (33,), 0), mesh, [Partial()])
    for redistribute in DTensor.redistribute, dist8.functional.redistribute:
        assert not redistribute(terms, mesh, [Shard(0)]).zero_().to_local().dequantize().any()


@on_ranks(2)
def test_a_compiled_write_to_an_empty_shard():
    mesh = init_device_mesh(DEVICE, (2,))
    empty = DTensor.from_local(made("whole", (0, 2), 0), mesh, [Replicate()])
    write = torch.compile(lambda x: x.redistribute(mesh, [Shard(1)]).zero_(), backend="aot_eager")
    assert write(empty).to_local().shape == (0, 1)


@on_ranks(2)
def test_a_view_of_shards_that_end_in_dimensions_of_one():
    mesh, whole = init_device_mesh(DEVICE, (2,)), made("rows", (4, 3, 1), 0)
    shards = distribute_tensor(whole, mesh, [Shard(1)], src_data_rank=None)
    found = shards.view(1, 4, 3, 1).full_tensor()
    assert_equal(found.dequantize()[0], whole.dequantize())


@on_ranks(2)
def test_a_shard_that_is_empty_when_it_is_flattened():
    width = 1 - dist.get_rank()
    flat = made("whole", (1, 12, width), 0).expand(2, 1, 12, width).flatten(2)
    padded = torch.nn.functional.pad(flat, (0, 12 - flat.size(2)))
    expected = gather(padded.dequantize(), 0, dist.group.WORLD) + 0
    assert_equal(gather(padded, 0, dist.group.WORLD).dequantize(), expected)
