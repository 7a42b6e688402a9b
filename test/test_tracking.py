"""The bytes that leave a node, beside those that the backend is asked to send."""

import pickle
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import wiretap
from host import fake_cluster
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, ON_GLOO, in_new_process, on_own_ranks, on_ranks, topology
from support import each
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleGPipe
from training import BF16, shard, step, twins

import float8comm.distributed as dist8
from float8comm import Float8CommTensor, WireFormat, track, tracking
from float8comm.distributed.transport import topology as nodes_module
from float8comm.integrations.steps import StepTracker

pytestmark = pytest.mark.route(part="collectives")

FP8 = WireFormat()


@contextmanager
def found_on(nodes):
    """Gives a new group, whose ranks have to find out that they lie on these nodes."""
    with mock.patch.object(nodes_module, "node_label", lambda *_: str(nodes[dist.get_rank()])):
        yield dist.new_group()


def calls_on(group, format):
    rank, size = group.rank(), group.size()
    whole, options = torch.randn(size * 48, 512), {"group": group, "format": format}
    part, rows = whole[:48].clone(), [4 + 8 * (rank + peer) for peer in range(size)]
    uneven = whole[: sum(rows)]

    def pass_on():
        ops = [
            dist.P2POp(dist.isend, whole, group=group, group_peer=(rank + 1) % size),
            dist.P2POp(dist.irecv, whole.clone(), group=group, group_peer=(rank - 1) % size),
        ]
        for work in dist8.batch_isend_irecv(ops, format=format):
            work.wait()

    def send():
        if rank == 0:
            dist8.send(whole, group_dst=size - 1, **options)
        elif rank == size - 1:
            dist8.recv(whole, group_src=0, **options)

    def exchange(x, *splits):
        return lambda: dist8.all_to_all_single(torch.empty_like(x), x, *splits, **options)

    return {
        "send": send,
        "batch": pass_on,
        "all_to_all": exchange(whole),
        "uneven all_to_all": exchange(uneven, rows, rows),
        "flat all_to_all": exchange(uneven.view(-1), *[[512 * n for n in rows]] * 2),
        "listed all_to_all": lambda: dist8.all_to_all(
            [*uneven.clone().split(rows)], [*uneven.split(rows)], **options
        ),
        "broadcast": lambda: dist8.broadcast(whole, group_src=0, **options),
        "all_gather": lambda: dist8.all_gather_into_tensor(whole, part, **options),
        "reduce_scatter": lambda: dist8.reduce_scatter_tensor(part, whole, **options),
        "all_reduce": lambda: dist8.all_reduce(whole, **options),
    }


def of_this_node(count, nodes):
    dist.all_gather_object(every := [None] * len(nodes), count)
    return sum(n for node, n in zip(nodes, every, strict=True) if node == nodes[dist.get_rank()])


def assert_counted(call, nodes, name="", laps=1):
    """Returns the bytes that left this rank's node, and their uncompressed count."""
    with wiretap.recording() as calls, track() as traffic:
        call()
    counted = of_this_node(traffic.bytes_between_nodes, nodes)
    sent = laps * wiretap.bytes_leaving_node(calls, nodes)
    assert counted == pytest.approx(sent, rel=0.01, abs=200), name  # gloo also sends signatures
    return counted, of_this_node(traffic.bytes_between_nodes_uncompressed, nodes)


def check_every_call(group, nodes):
    baselines = {}
    for format in FP8, None:
        for name, call in calls_on(group, format).items():
            if format is None and name == "listed all_to_all" and DEVICE == "cpu":
                continue  # gloo's own takes only equal sizes
            laps = 2 if ON_GLOO and format is None and name == "reduce_scatter" else 1
            if name == "broadcast" and len(set(nodes)) > 2 and (format is None or not ON_GLOO):
                continue  # the backend's own counts only on its root
            counted, uncompressed = assert_counted(call, nodes, name, laps)
            if format and uncompressed:
                assert 0.25 < counted / uncompressed < 0.265, name
            if len(set(map(nodes.count, nodes))) == 1:
                assert uncompressed == pytest.approx(baselines.setdefault(name, uncompressed), 0.01)
            assert len(set(nodes)) > 1 or counted == uncompressed == 0


@parameterized.expand(each([0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 2, 3], [0, 0, 0, 0]))
@on_ranks(4)
def test_every_call_on_nodes_that_are_given(nodes):
    with topology(nodes):
        check_every_call(dist.group.WORLD, nodes)


@on_ranks(2, 4)
def test_every_call_on_nodes_that_are_found():
    size = dist.get_world_size()
    for nodes in [0] * size, [2 * rank // size for rank in range(size)]:
        with found_on(nodes) as group:
            check_every_call(group, nodes)


@on_ranks(2)
def test_the_very_first_call_is_placed_though_only_one_rank_tracks():
    for name, nodes in ("send", [0, 0]), ("all_reduce", [0, 0]), ("all_to_all", [0, 1]):
        for format in FP8, None:
            with found_on(nodes) as group, nullcontext() if group.rank() else track() as traffic:
                calls_on(group, format)[name]()
            if traffic:
                assert traffic.bytes_between_nodes == traffic.bytes_sent * nodes[1], name
                assert traffic.bytes_sent
                assert pickle.loads(pickle.dumps(traffic)).operations == traffic.operations


@on_ranks(4)
def test_the_store_is_left_alone_even_if_some_ranks_never_call():
    with found_on([0, 1, 1, 0]) as group:
        for name, warm_ups in ("send", tracking._MOST_LOOK_UPS), ("all_to_all", 1):
            call = calls_on(group, FP8)[name]
            for _ in range(warm_ups):
                with track():
                    call()
            with (
                mock.patch.object(dist.Store, "add", side_effect=AssertionError),
                track() as traffic,
            ):
                call()
            share = 0 if name == "send" else 2 / 3
            assert traffic.bytes_between_nodes == pytest.approx(share * traffic.bytes_sent, abs=2)
            dist.barrier()


def sending_after_the_store_has_gone():
    rank, shared = dist.get_rank(), dist.group.WORLD.get_group_store()
    if rank == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared.set("port", str(server.port))
    store = dist.TCPStore("127.0.0.1", int(shared.get("port")))
    dist.barrier()  # or a peer may still be connecting
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dist.barrier()
    server = None
    dist.barrier()
    with track() as traffic:
        dist8.all_reduce(x := torch.ones(999))
    assert torch.allclose(x, torch.tensor(2.0)) and traffic.bytes_between_nodes > 0
    dist.barrier()


def test_a_store_that_has_gone_fails_no_call():
    assert on_own_ranks(sending_after_the_store_has_gone) == [0, 0]


@on_ranks(4)
def test_the_subclass_and_intercepted_calls():
    x, nodes = Float8CommTensor.from_hp(torch.randn(64, 512)), [0, 0, 1, 1]
    funcol, world = dist._functional_collectives, dist.group.WORLD
    rows = [4 + 2 * (dist.get_rank() + peer) for peer in range(4)]

    def exact_row():
        with dist8.compress_collectives(world):
            dist.all_reduce(torch.ones(4096, dtype=torch.int64))

    with topology(nodes):
        for call in (
            lambda: funcol.all_gather_tensor(x, 0, world).dequantize(),
            lambda: funcol.all_reduce(x, "sum", world).dequantize(),
            lambda: funcol.all_to_all_single(x[: sum(rows)], rows, rows, world).dequantize(),
            exact_row,
        ):
            assert all(assert_counted(call, nodes))


@on_ranks(4)
def test_a_pipeline_crosses_only_where_its_stages_do():
    rank, x = dist.get_rank(), torch.randn(8, 256)
    with found_on([0, 0, 1, 1]) as group:
        stage = dist8.Float8CommPipelineStage(nn.Linear(256, 256), rank, 4, x.device, group=group)
        schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
        with track() as traffic:
            schedule.step(*[x] * (rank == 0), target=x)
    crossing = {name for name, row in traffic.operations.items() if row.bytes_between_nodes}
    assert crossing == [set(), {"pipeline activations"}, {"pipeline gradients"}, set()][rank]
    assert traffic.bytes_between_nodes == traffic.bytes_sent // 2 * len(crossing)


@on_ranks(4)
def test_lossless_warns_if_only_replicas_cross_the_network():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))

    def warnings_of(recipe, nodes, **options):
        model = shard(twins(Llama(64, 1), recipe)[1], mesh=mesh, mp_policy=BF16)
        with topology(nodes, **options), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(model), step(model)
        return sum("weight deltas" in str(warning.message) for warning in caught)

    assert warnings_of("lossless", [0, 0, 1, 1]) == 1
    assert warnings_of("lossless", [0, 0, 1, 1], compress_intra_node=True) == 0
    assert warnings_of("lossless", [0, 1, 0, 1]) == warnings_of("4bit", [0, 0, 1, 1]) == 0
    assert warnings_of("lossless", [0, 0, 0, 0]) == (DEVICE != "cpu")


def a_step_on_32_ranks(recipe, per_node):
    with fake_cluster(32, per_node), torch.device("cpu"):
        model, tracker = twins(Llama(512, 4), recipe)[1], StepTracker()
        step(shard(model, mesh=init_device_mesh("cpu", (32,)), mp_policy=BF16))
        with tracker.step(), track() as traffic:
            step(model)
    return traffic, tracker.take_logs()["float8comm/bytes_share"]


@parameterized.expand([("fp8", 0.505, 0.52), ("4bit", 0.09, 0.15)])
def test_the_table_and_the_logs_lead_with_the_share_between_nodes(recipe, least, most):
    traffic, logged = in_new_process(a_step_on_32_ranks, recipe, 8)
    between, uncompressed = traffic.bytes_between_nodes, traffic.bytes_between_nodes_uncompressed
    assert least < logged == between / uncompressed <= most
    assert uncompressed == pytest.approx(traffic.bytes_uncompressed * 3 / 31, rel=0.01)
    header, *_, total = (line.split() for line in str(traffic).splitlines())
    assert header[2:4] == ["between", "nodes"]
    assert total[2:5] == [f"{between:,}", f"{uncompressed:,}", f"{logged:.3f}"]


def test_on_one_node_they_give_the_share_of_all_bytes():
    traffic, logged = in_new_process(a_step_on_32_ranks, "fp8", 32)
    assert logged == traffic.bytes_sent / traffic.bytes_uncompressed
    assert "between" not in str(traffic)
