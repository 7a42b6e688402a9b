"""The drop-in calls."""

import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import wiretap
from parameterized import parameterized
from ranks import (
    ON_GLOO,
    assert_same_on_all_ranks,
    measured,
    on_ranks,
    signal_through_store,
    topology,
    wait_in_store,
)
from support import (
    FLOATS,
    GRANULARITIES,
    assert_between,
    assert_equal,
    assert_near,
    each,
    expand,
    randn,
    rounded,
    rounded_flat,
)

import float8comm
import float8comm.distributed as dist8
from float8comm import WireFormat
from float8comm.distributed import algorithms

pytestmark = pytest.mark.route(part="collectives")

SIZES = [0, 1, 7, 35, 128, 1000, 2_100_003]  # the last takes several chunks
BF16 = torch.bfloat16


def inputs(*shape, dtype=torch.float32):
    """Every rank's input, and this rank's own."""
    every = [randn(*shape, seed=rank, dtype=dtype) for rank in range(dist.get_world_size())]
    return every, every[dist.get_rank()].clone()


def check_every_collective(numel, dtype=torch.float32, limit=0.06):
    rank, world = dist.get_rank(), dist.get_world_size()
    every, own = inputs(numel, dtype=dtype)
    out = own.new_empty(world * numel)
    dist8.all_gather_into_tensor(out, own)
    assert_equal(out, torch.cat([rounded_flat(x) for x in every]))
    dist8.broadcast(x := own.clone(), src=world - 1)
    assert_equal(x, rounded_flat(every[-1]))
    dist8.all_reduce(x := own.clone())
    # Small sums can cancel, so compare the error with the terms.
    assert (x - sum(every)).float().norm() <= limit * torch.stack(every).float().norm()
    assert_same_on_all_ranks(x)

    every, own = inputs(world, numel, dtype=dtype)
    dist8.all_to_all_single(out := torch.empty_like(own), own)
    assert_equal(out, torch.stack([rounded_flat(x[rank]) for x in every]))
    dist8.reduce_scatter_tensor(out := own.new_empty(numel), own)
    terms = torch.stack([x[rank] for x in every]).float()
    assert (out - terms.sum(0)).norm() <= limit * terms.norm()


@on_ranks(1, 2, 3)
def test_any_size():
    for numel in SIZES:
        check_every_collective(numel)
    for dtype in FLOATS:
        check_every_collective(1000, dtype)


@on_ranks(3)
def test_sums_are_fp32_in_rank_order():
    rank = dist.get_rank()
    every, own = inputs(3, 500)
    dist8.reduce_scatter_tensor(out := torch.empty(500), own)
    a, b, c = (x[rank] if i == rank else rounded_flat(x[rank]) for i, x in enumerate(every))
    assert_equal(out, a + b + c)


@on_ranks(2, 4, 8)
def test_error_does_not_grow_with_the_world():
    every, own = inputs(1 << 16, dtype=BF16)
    total = sum(x.float() for x in every)
    dist8.reduce_scatter_tensor(part := own.new_empty(len(own) // len(every)), own)
    assert_near(part, total.chunk(len(every))[dist.get_rank()], 0.03)
    dist8.all_reduce(own)
    assert_near(own, total, 0.042)


@on_ranks(2, 4)
def test_bytes():
    world, x = dist.get_world_size(), randn(1 << 20, seed=0, dtype=BF16)
    part, others = x[: len(x) // world].clone(), x.nbytes * (world - 1) // world
    for call, plain in [
        (lambda: dist8.all_gather_into_tensor(x, part), others),
        (lambda: dist8.reduce_scatter_tensor(part, x), others),
        (lambda: dist8.all_to_all_single(torch.empty_like(x), x), others),
        (lambda: dist8.all_reduce(x), 2 * others),
    ]:
        with measured() as sent:
            call()
        assert_between(sent.wire / plain, 0.5, 0.53)
        assert_between(sent.traffic.bytes_sent / sent.wire, 0.98, 1)
        assert sent.traffic.bytes_uncompressed == plain
    with measured() as sent:
        dist8.broadcast(x, src=0)
    dist.all_reduce(total := torch.tensor(sent.wire))
    assert_between(total.item() / (x.nbytes * (world - 1)), 0.5, 0.53)


@on_ranks(2)
def test_a_narrow_last_dimension_costs_nothing_extra():
    with measured() as sent:
        dist8.all_reduce(x := torch.ones(1 << 18, 3, dtype=BF16))
    assert_between(sent.wire / x.nbytes, 0.5, 0.53)


@on_ranks(2)
def test_no_format_is_exact_and_counted():
    every, own = inputs(1000)
    with measured() as sent:
        dist8.all_reduce(own, format=None)
    assert_equal(own, sum(every))
    assert sent.traffic.bytes_sent == sent.traffic.bytes_uncompressed == 4000
    assert "all_reduce" in str(sent.traffic)


@parameterized.expand(each(*GRANULARITIES))
@on_ranks(3)
def test_granularities(granularity):
    format = WireFormat(torch.float8_e5m2, granularity)
    every, own = inputs(5, 48)
    dist8.all_gather(outputs := [torch.empty(5, 48) for _ in every], own, format=format)
    assert_equal(outputs, [rounded(x, format) for x in every])
    dist8.reduce_scatter(out := torch.empty(5, 48), [own] * 3, format=format)
    assert_near(out, sum(every), 0.07)
    dist8.all_reduce(own, format=format)
    assert_near(own, sum(every), 0.09)
    assert_same_on_all_ranks(own)


@on_ranks(4)
def test_extreme_values():
    dist8.all_reduce(x := torch.full((999,), 60000.0, dtype=torch.float16), dist.ReduceOp.AVG)
    assert_near(x, torch.full_like(x, 60000.0), 0.001)
    dist8.all_reduce(x := torch.zeros(999))
    assert not x.any()
    for odd_one in 1e30, torch.inf, torch.nan:
        x = torch.ones(1024, dtype=BF16)
        x[0] = odd_one if dist.get_rank() == 1 else 1
        dist8.all_reduce(x)
        assert x[:128].isfinite().all() if odd_one == 1e30 else not x[0].isfinite()
        assert_equal(x[128:], torch.full_like(x[128:], 4))


@on_ranks(3)
def test_avg_and_premul_sum():
    every, own = inputs(3000)
    premul = dist._make_nccl_premul_sum(dist.get_rank() + 1.0)
    weighted = sum((rank + 1) * x for rank, x in enumerate(every))
    for op, expected in (dist.ReduceOp.AVG, sum(every) / 3), (premul, weighted):
        dist8.reduce_scatter_tensor(part := torch.empty(1000), own, op)
        assert_near(part, expected.chunk(3)[dist.get_rank()])
        dist8.all_reduce(x := own.clone(), op)
        assert_near(x, expected)


@on_ranks(2)
def test_a_premultiplied_term_may_exceed_fp16():
    x = torch.full((256,), [60000.0, -50000.0][dist.get_rank()], dtype=torch.float16)
    dist8.reduce_scatter_tensor(part := x.new_empty(128), x, dist._make_nccl_premul_sum(2.0))
    dist8.all_reduce(x, dist._make_nccl_premul_sum(2.0))
    assert_near(torch.cat([part, x]), torch.full((384,), 20000.0), 0.01)


@on_ranks(3, gloo_only="NCCL cannot receive from any source")
def test_receives_from_anyone_take_whole_tensors():
    if dist.get_rank():
        dist8.send(torch.full((1 << 22,), float(dist.get_rank())), 0)
        return
    outputs = torch.zeros(2, 1 << 22)
    for work in [dist8.irecv(out) for out in outputs]:
        work.wait()
    assert sorted(out.unique().tolist() for out in outputs) == [[1], [2]]


@on_ranks(2)
def test_numpy_splits():
    splits, x = numpy.array([1, 1]), torch.ones(2, 40)
    format = WireFormat(torch.int8, rotate=True)
    dist8.all_to_all_single(out := torch.empty_like(x), x, splits, splits, format=format)
    assert_near(out, x, 0.01)


@on_ranks(3)
def test_uneven_and_empty_splits():
    rank, rows = dist.get_rank(), [[2, 0, 5], [0, 0, 0], [40_000, 0, 1]]
    every = [randn(sum(splits), 24, seed=i) for i, splits in enumerate(rows)]
    received = [splits[rank] for splits in rows]
    expected = [rounded_flat(x.split(splits)[rank]) for x, splits in zip(every, rows, strict=True)]
    dist8.all_to_all_single(
        out := torch.empty(sum(received), 24), every[rank], received, rows[rank]
    )
    assert_equal(out, torch.cat(expected))
    outputs = [torch.empty(count, 24) for count in received]
    dist8.all_to_all(outputs, list(every[rank].split(rows[rank])))
    assert_equal(outputs, expected)


@on_ranks(2)
def test_outputs_that_are_views_are_written_in_place():
    every, own = inputs(4, 8)
    buffer = torch.zeros(10, 20)
    dist8.all_gather_into_tensor(buffer[1:9, 2:18:2], own.T.contiguous().T)
    assert_equal(buffer[1:9, 2:18:2], torch.cat([rounded_flat(x) for x in every]))
    assert buffer.count_nonzero() == 64
    before = buffer.clone()
    dist8.all_reduce(buffer[:, :10])
    assert_near(buffer[:, :10], 2 * before[:, :10])
    assert_equal(buffer[:, 10:], before[:, 10:])


@on_ranks(2)
def test_input_that_overlaps_the_output():
    rank = dist.get_rank()
    every, own = inputs(2, 700_000)
    dist8.reduce_scatter_tensor(own[rank], own)
    assert_near(own[rank], sum(every)[rank])
    dist8.all_gather_into_tensor(own, own[rank])
    assert_near(own, sum(every))


@on_ranks(3)
def test_many_in_flight_beside_plain_collectives():
    every, own = inputs(400_000)
    tensors = [own * (i + 1) for i in range(6)]
    works = [dist8.all_reduce(x, async_op=True) for x in tensors]
    dist.all_reduce(plain := torch.ones(5))
    dist8.all_reduce(last := own.clone())
    assert all(isinstance(work, dist.Work) for work in works)
    assert works[0].get_future().wait()[0].data_ptr() == tensors[0].data_ptr()
    for work in works[:: 1 if dist.get_rank() else -1]:
        assert work.wait()
        tensors[0][0].item()  # on a GPU, only the stream has waited so far
        assert work.is_completed()
    for i, x in enumerate(tensors):
        assert_near(x, sum(every) * (i + 1))
    assert_near(last, sum(every))
    assert_equal(plain, torch.full((5,), 3.0))


@on_ranks(2, gloo_only="NCCL's first call waits for its peers")
def test_an_asynchronous_call_returns_before_its_peer_joins():
    x = torch.ones(10)
    if dist.get_rank() == 0:
        work = dist8.all_reduce(x, async_op=True)
        assert not work.is_completed()
        signal_through_store("all-reduce started")
        work.wait()
    else:
        wait_in_store("all-reduce started")
        dist8.all_reduce(x)
    assert_equal(x, torch.full((10,), 2.0))


@on_ranks(2, gloo_only="on NCCL a future is done at once")
def test_a_work_that_was_waited_for_has_finished_its_futures():
    for _ in range(200):
        work = dist8.all_reduce(torch.ones(10), async_op=True)
        earlier = work.get_future().then(lambda _, work=work: work.wait())
        work.wait()
        assert earlier.done() and work.get_future().done()


@on_ranks(4)
def test_subgroups():
    every, own = inputs(500)
    group = dist.new_group([1, 3])
    if dist.get_rank() in (1, 3):
        dist8.all_reduce(x := own.clone(), group=group)
        assert_near(x, every[1] + every[3])
        dist8.broadcast(own, src=3, group=group)
        assert_equal(own, rounded_flat(every[3]))
    else:
        with pytest.warns(UserWarning, match="not in the group"):
            assert dist8.all_reduce(own, group=group) is None


@on_ranks(2)
def test_send_and_receive():
    rank = dist.get_rank()
    for numel in SIZES:
        every, own = inputs(numel, dtype=BF16)
        expected, out = rounded_flat(every[1 - rank]), torch.empty_like(own)
        with measured() as sent:
            if rank == 0:
                dist8.send(own, 1, tag=3)
                assert dist8.recv(out, None if ON_GLOO else 1) == 1
            else:
                assert dist8.recv(out, 0, tag=3) == 0
                dist8.send(own, 0)
        assert_equal((out, own), (expected, every[rank]))
        starts = [partial(dist8.isend, own), partial(dist8.irecv, out.zero_())]
        # NCCL runs a pair's transfers in turn, so both ends cannot send first.
        works = [start(1 - rank) for start in starts[:: -1 if rank and not ON_GLOO else 1]]
        for future in [work.get_future() for work in works]:
            future.wait()
        assert_equal(out, expected)
        ops = [dist.P2POp(dist.irecv, out.zero_(), 1 - rank), dist.P2POp(dist.isend, own, 1 - rank)]
        for work in dist8.batch_isend_irecv(ops):
            work.wait()
        assert_equal(out, expected)
    assert_between(sent.wire / own.nbytes, 0.5, 0.53)


@parameterized.expand(each([0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1], [0, 1, 1, 2]))
@on_ranks(4)
def test_groups_that_span_nodes(nodes):
    for compress_intra_node in False, True:
        with topology(nodes, compress_intra_node=compress_intra_node):
            for numel in 0, 7, 300_001:
                check_every_collective(numel, BF16, limit=0.07)


@on_ranks(4)
def test_bytes_that_leave_a_node():
    x = randn(1 << 20, seed=0, dtype=BF16)
    part = x[: len(x) // 4].clone()
    with topology(nodes := [0, 0, 1, 1]):
        for call, limit in [
            (lambda: dist8.reduce_scatter_tensor(part, x), 0.28),
            (lambda: dist8.all_gather_into_tensor(x, part), 0.28),
            (lambda: dist8.all_reduce(x), 0.55),
        ]:
            with wiretap.recording() as calls:
                call()
            assert_between(wiretap.bytes_leaving_node(calls, nodes) / x.nbytes, 0.25, limit)


@on_ranks(2)
def test_bad_input_is_refused_before_anything_is_sent():
    out, x = torch.full((8, 4), 7.0), torch.ones(4, 4)
    for call, message in [
        (lambda: dist8.all_reduce(out, dist.ReduceOp.MAX), "MAX.*SUM or AVG"),
        (lambda: dist8.all_reduce(out.long()), "torch.int64"),
        (lambda: dist8.all_reduce(out, format="fp8"), "'fp8'"),
        (lambda: dist8.all_gather_into_tensor(out, x[:3]), r"\(8, 4\)"),
        (lambda: dist8.all_gather_into_tensor(out, x.half()), "one dtype"),
        (lambda: dist8.all_gather([out], x), "2 ranks"),
        (lambda: dist8.reduce_scatter_tensor(out, x), "shape"),
        (lambda: dist8.all_to_all_single(out, x, [4, 4], [1, 2]), "add up"),
        (lambda: dist8.all_to_all_single(out, x), "sends itself"),
        (lambda: dist8.broadcast(out, group_src=2), "2 ranks"),
        (lambda: dist8.send(out, dist.get_rank()), "itself"),
        (lambda: dist8.set_topology(nodes=[0]), "2 ranks"),
    ]:
        with measured() as sent, pytest.raises((ValueError, TypeError), match=message):
            call()
        assert sent.traffic.bytes_sent == 0 and (out == 7).all()


@on_ranks(3)
def test_p2p_op_takes_our_functions():
    rank, (every, own) = dist.get_rank(), inputs(40_000, dtype=BF16)
    ops = [
        dist8.P2POp(dist8.isend, own, (rank + 1) % 3),
        dist8.P2POp(dist8.irecv, out := torch.empty_like(own), group_peer=(rank - 1) % 3),
    ]
    with measured() as sent:
        for work in dist8.batch_isend_irecv(ops):
            work.wait()
    assert_equal(out, rounded_flat(every[rank - 1]))
    assert_between(sent.wire / own.nbytes, 0.5, 0.53)
    with pytest.raises(ValueError, match="Invalid"):
        dist8.P2POp(print, own, (rank + 1) % 3)


@on_ranks(3, gloo_only="NCCL cannot receive from any source")
def test_a_receive_knows_its_source():
    rank = dist.get_rank()
    if rank:
        for number in range(rank):
            dist8.send(torch.full((500,), 10.0 * rank + number), 0, tag=5)
        return
    outputs = torch.zeros(3, 500)
    works = [
        dist8.irecv(out, source, tag=5) for out, source in zip(outputs, (1, None, 2), strict=True)
    ]
    assert [work.wait() and work._source_rank() for work in works] == [1, 2, 2]
    assert_near(outputs[:, 0].sort().values, torch.tensor([10.0, 20, 21]), 1e-6)


@expand(each("aot_eager"), slow=each("inductor"))
@on_ranks(2)
def test_inside_a_compiled_function(backend):
    pair = dist.new_group([0, 1])

    def every_call(x):
        y = x * 2
        dist8.all_reduce(y)
        dist8.all_reduce(
            average := x.clone(), dist.ReduceOp.AVG, pair, format=WireFormat(torch.int8)
        )
        dist8.all_gather_into_tensor(whole := x.new_empty(2, *x.shape), x)
        dist8.all_gather(each_rank := [torch.empty_like(x) for _ in range(2)], x)
        dist8.reduce_scatter_tensor(part := torch.empty_like(x), whole)
        dist8.reduce_scatter(other_part := torch.empty_like(x), each_rank)
        dist8.all_to_all_single(exchanged := torch.empty_like(x), x)
        dist8.broadcast(spread := x + 1, 1)
        return y + 1, average, whole, each_rank, part, other_part, exchanged, spread

    torch.compiler.reset()
    compiled, x = (
        torch.compile(every_call, fullgraph=True, backend=backend),
        inputs(256, 512, dtype=BF16)[1],
    )
    compiled(x)
    with measured() as sent:
        results = compiled(x)
    assert_equal(results, every_call(x))
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.53)


@on_ranks(2)
def test_a_compiled_call_follows_its_op():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def reduced(op):
        dist8.all_reduce(x := torch.ones(1000), op)
        return x

    for op, expected in (dist.ReduceOp.SUM, 2.0), (dist.ReduceOp.AVG, 1.0):
        assert_equal(reduced(op), torch.full((1000,), expected))


@on_ranks(2)
def test_compiled_calls_under_autograd_and_with_a_work():
    def blocking(x):
        dist8.all_reduce(y := x * 2)
        return y * 3

    def asynchronous(x):
        dist8.all_reduce(y := x * 2, async_op=True).wait()
        return y * 3

    torch.compiler.reset()
    for function in blocking, asynchronous:
        x = inputs(1000)[1].requires_grad_()
        y = torch.compile(function, fullgraph=function is blocking, backend="aot_eager")(x)
        assert_equal(y, function(x))
        y.sum().backward()
        assert_equal(x.grad, torch.full_like(x, 6))


@on_ranks(2)
def test_an_all_reduce_reaches_its_algorithm_in_four_frames():
    package, frames = Path(float8comm.__file__).parent, []

    def algorithm(*args, **kwargs):
        frames.extend(
            f.name for f in traceback.extract_stack() if package in Path(f.filename).parents
        )

    with mock.patch.object(algorithms, "all_reduce", algorithm):
        dist8.all_reduce(inputs(1000)[1])
    assert frames[0] == "all_reduce" and len(frames) <= 4, frames
