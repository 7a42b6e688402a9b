"""The NCCL route at a cluster's scale, on PyTorch's fake backend, as far as a CPU can follow it."""

import sys
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count

import host
import pytest
import torch
import torch.distributed as dist
import wiretap
from host import fake_cluster
from parameterized import parameterized
from ranks import in_new_process
from support import each, expand
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

import float8comm.distributed as dist8
from float8comm import (
    AutoScaling,
    Float8CommConfig,
    PerRow,
    WireFormat,
    _compat,
    codec,
    quantize_,
    track,
)
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.algorithms import plans
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.transport import Geometry
from float8comm.distributed.transport.launch import launch
from float8comm.distributed.transport.nccl import NcclTransport
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import Topology
from float8comm.scaling.state import CommSpec, CompressionState, Contents, ParamInfo

pytestmark = pytest.mark.one_process

# A CPU build cannot index even a fake CUDA tensor. The fake backend takes NCCL's route either way.
DEVICE = "cuda:0" if torch.backends.cuda.is_built() else "cpu"
# One layer of a model of 70B parameters: 855M elements.
LAYER = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (8192,), (8192,)]
LAYER += [(28672, 8192), (28672, 8192), (8192, 28672)]


class Calls(TorchDispatchMode):
    """The group's size and the tensors' of each ``c10d`` call, which it does not make."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "c10d":
            return op(*args, **(kwargs or {}))
        group = next(dist.ProcessGroup.unbox(a) for a in args if isinstance(a, torch.ScriptObject))
        tensors = [t for t in _compat.tree_leaves(args) if isinstance(t, torch.Tensor)]
        splits = [n for a in args if isinstance(a, list) for n in a if isinstance(n, int)]
        self.seen.append((group.size(), [t.numel() // group.size() for t in tensors[:1]] + splits))
        work = _compat.boxed_finished_work([])
        return (args[0], work) if len(op._schema.returns) == 2 else work


def calls_for_a_layer(per_node):
    """As one tensor, and as its parameters. The kernels are left out, and so is the memory."""
    numel, found = sum(torch.Size(shape).numel() for shape in LAYER), {}
    for name in "encode", "decode", "decode_sum", "decode_sum_encode":
        setattr(codec.reference, name, lambda *_: None)
    with fake_cluster(512, per_node), FakeTensorMode():
        whole = torch.empty(numel, dtype=torch.bfloat16, device=DEVICE)
        part, form = whole.new_empty(numel // 512), (whole.dtype, whole.device)
        gradients = tuple(Segment.of(shape, WireFormat(), *form) for shape in LAYER)
        shards = tuple(
            Segment.of((n // 512, *rest), WireFormat(None, PerRow()), *form) for n, *rest in LAYER
        )
        parts = whole.view(512, -1)

        def run(algorithm, *args):
            return lambda: launch(
                "", dist.group.WORLD, lambda call: algorithm(call, *args), [], [whole]
            )

        for name, calls in {
            "all_gather": [
                lambda: dist8.all_gather_into_tensor(whole, part),
                run(algorithms.all_gather, shards, part.view(1, -1), parts),
            ],
            "reduce_scatter": [
                lambda: dist8.reduce_scatter_tensor(part, whole),
                run(algorithms.reduce_scatter, shards, parts, part.view(1, -1), 1.0),
            ],
            "all_reduce": [
                lambda: dist8.all_reduce(whole),
                run(algorithms.all_reduce, gradients, *[whole.view(1, -1)] * 2, 1.0),
            ],
        }.items():
            for call in calls:
                with Calls() as recorded:
                    call()
                found.setdefault(name, []).append(recorded.seen)
    return found


@parameterized.expand([(8, {8, 64}), (1, {512})])
def test_a_large_layer_on_512_ranks(per_node, group_sizes):
    for name, runs in in_new_process(calls_for_a_layer, per_node).items():
        for calls in runs:
            assert {size for size, _ in calls} == group_sizes, name
            assert all(min(messages) > 0 for _, messages in calls), name
            hops = sum(size - 1 for size, _ in calls)
            assert hops <= (2044 if name == "all_reduce" else 1022), name


def test_the_host_makes_as_few_calls_on_any_number_of_ranks():
    one_node, some, many = (in_new_process(host.collective_calls, n) for n in (8, 64, 4096))
    for name in "all_gather", "reduce_scatter", "all_reduce", "all_to_all":
        assert many[name] <= 1.2 * some[name], name
    for calls in one_node, some, many:
        assert calls["new splits"] <= 1.2 * calls["same splits"]


@parameterized.expand([(False, 0.6), (True, 2.6)])
def test_the_sum_in_a_node_takes_few_launches_and_little_traffic(packs, most):
    row = in_new_process(host.codec_traffic, packs)
    assert 0.2 < row["kernels' memory traffic / S"] <= most
    assert row["kernels"] + row["NCCL calls"] < 24


@parameterized.expand(
    [
        ([rank // 8 for rank in range(16)], 1 << 25, 1, False),
        ([rank // 8 for rank in range(512)], host.LLAMA_8B_BLOCK, 2, True),  # not 64 calls
        ([rank // 8 for rank in range(64)], host.LLAMA_8B_BLOCK, 4, True),  # so that chunks overlap
        ([rank % 2 for rank in range(16)], 1 << 25, 1, True),  # for the order of the ranks
        ([rank // 8 for rank in range(64)], 1 << 23, 1, True),  # 8 calls would slow the host
    ]
)
def test_a_reduce_scatter_packs_only_where_that_pays(nodes, numel, count, packs):
    geometry = Geometry(1, len(nodes), Topology(nodes), NcclTransport.tuning)
    part = Segment.of([numel // len(nodes)], WireFormat(), torch.bfloat16, torch.device("cpu"))
    chunks = plans.for_reduce_scatter(geometry, (part,)).chunks
    assert [chunk.needs_packing for chunk in chunks] == [packs] * count


@parameterized.expand(each(8, 512))
def test_an_fsdp_step_makes_few_more_calls_than_a_plain_one(ranks):
    assert in_new_process(host.fsdp_calls, ranks)["ratio"] <= 1.2


def new_splits(ranks, width):
    """The lines that an all-to-all with new splits runs, and its uploads to a GPU."""
    from triton_driver import launching_on

    from float8comm.codec.triton import plan

    x, numbers, lines, uploads = torch.zeros(4 * ranks, width).bfloat16(), count(), count(), []
    real = plan.Tables.__init__
    plan.Tables.__init__ = lambda self, *args: real(self, *args) or uploads.append(self)

    def call():
        moved = next(numbers)
        splits = [4 - moved, *[4] * (ranks - 1)]
        dist8.all_to_all_single(torch.empty_like(x[moved:]), x[moved:], splits, splits)

    def trace(frame, *_):
        if host.is_in_fake_backend(frame):
            return None
        next(lines)
        return trace

    with fake_cluster(ranks), launching_on("sm90") as launches:
        call(), call(), uploads.clear(), launches.clear()
        sys.settrace(trace)
        call()
        sys.settrace(None)
    return next(lines), len(launches), [sum(t.nbytes for t in tables.tensors) for tables in uploads]


def test_new_splits_of_wide_rows_take_no_plan_and_no_upload():
    pytest.importorskip("triton")
    few, many = (in_new_process(new_splits, ranks, 256) for ranks in (16, 512))
    assert many == few and many[1:] == (2, [])


def test_new_splits_of_narrow_rows_take_no_loop_over_ranks_and_one_upload():
    pytest.importorskip("triton")
    (few_lines, *_), (lines, launches, uploads) = (
        in_new_process(new_splits, n, 96) for n in (16, 512)
    )
    assert lines <= few_lines + 20 and launches == 2
    assert len(uploads) == 1 and uploads[0] <= 512 * 256


def subgroups_of_a_mesh():
    with fake_cluster(64), Calls() as recorded:
        mesh = init_device_mesh("cpu", (16, 4))
        listed = len(dist.distributed_c10d._world.pg_names)
        for _ in range(2):
            for dimension in range(2):
                dist8.reduce_scatter_tensor(
                    torch.zeros(128),
                    torch.zeros(128 * mesh.size(dimension)),
                    group=mesh.get_group(dimension),
                )
        state = state_of(mesh.get_group(0))
        names = [subgroup.group.group_desc for subgroup in state.subgroups.values()]
        assert len(dist.distributed_c10d._world.pg_names) == listed
        return [size for size, _ in recorded.seen], names, [key[1] for key in state.subgroups]


def test_a_mesh_dimension_gets_its_own_levels_once():
    sizes, names, ranks = in_new_process(subgroups_of_a_mesh)
    assert sizes == [2, 8, 4] * 2
    assert names == ["float8comm_node", "float8comm_rail"]
    assert ranks == [(0, 1), tuple(range(0, 16, 2))]


def many_shapes():
    with fake_cluster(8):
        for numel in range(1, plans.PLANS_KEPT + 50):
            dist8.all_gather_into_tensor(torch.zeros(8 * numel), torch.zeros(numel))
    return plans.by_parts.cache_info().currsize


def test_the_cache_of_plans_is_bounded():
    assert in_new_process(many_shapes) == plans.PLANS_KEPT


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of PyTorch with NCCL")
def test_a_subgroup_takes_a_copy_of_nccls_options():
    class Parent:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)

    Parent.options.config.min_ctas, Parent.options.split_color = 7, 3
    bounded = _compat.subgroup_options(Parent, 4).config
    assert (bounded.min_ctas, bounded.max_ctas) == (4, 4) and Parent.options.config.max_ctas < 0
    options = _compat.subgroup_options(Parent, None)
    options._timeout = timedelta(seconds=3)
    assert options.is_high_priority_stream and options.config.min_ctas == 7
    assert options.split_from is None and options.split_color < 0
    assert Parent.options.split_color == 3 and Parent.options._timeout != options._timeout


@contextmanager
def unreadable_tensor(nodes):
    """On rank 1 of 8, with no values for the host to read."""
    with fake_cluster(8, 8 // nodes), FakeTensorMode(), Calls():
        yield torch.empty(8, 40_960, dtype=torch.bfloat16, device=DEVICE)


def every_collective(nodes, format):
    with unreadable_tensor(nodes) as x, track() as traffic:
        part = x.new_empty(x.size(1))
        with pytest.raises(DataDependentOutputException):
            part.sum().item()
        for async_op in False, True:
            options = {"format": format, "async_op": async_op}
            dist8.all_gather_into_tensor(x, part, **options)
            dist8.reduce_scatter_tensor(part, x, **options)
            dist8.all_reduce(x, **options)
            dist8.all_to_all_single(torch.empty_like(x), x, **options)
            dist8.broadcast(x, 1, **options)
        dist8.send(x, 2, format=format), dist8.recv(x, 0, format=format)
        ops = [dist.P2POp(dist.isend, x, 2), dist.P2POp(dist.irecv, part, 0)]
        for work in dist8.batch_isend_irecv(ops, format=format):
            work.wait()
    assert len(traffic.operations) == 6
    for name, row in traffic.operations.items():
        if nodes == 1 or "reduce" not in name:
            assert 0 < row.bytes_sent <= 0.53 * row.bytes_uncompressed


@expand(
    [(2, WireFormat())],
    slow=[(1, WireFormat()), (2, WireFormat(torch.int4, rounding="stochastic", rotate=True))],
)
def test_no_collective_reads_from_the_device(nodes, format):
    in_new_process(every_collective, nodes, format)


def steps_with_state(nodes):
    with unreadable_tensor(nodes) as x:
        spec = CommSpec(WireFormat(), AutoScaling(interval=1), torch.int8)
        param = ParamInfo((None, "weight"), "weight", spec, 8, x.numel(), lambda: x)
        compression = CompressionState("replicate", [param], x.device)
        contents = Contents.of([(0, compression.segment(0, x.shape, x.dtype))])
        for _ in range(2):
            all_reduce_gradients(
                "", compression, contents, x.view(-1), dist.group.WORLD, 1 / 8, False
            )
            observed = compression.end_step()
            compression.scales.advance(compression.steps, observed.unsqueeze(0))
    assert compression.steps == compression.passes == 2


@parameterized.expand(each(1, 2))
def test_scaling_and_error_feedback_read_nothing_from_the_device(nodes):
    in_new_process(steps_with_state, nodes)


def with_null_works():
    """Since 2.15, NCCL's blocking calls return no work."""
    calls = []

    def returning_nothing(name):
        return lambda *_: calls.append(name)

    with fake_cluster(16), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat.groups, "_all_gather", returning_nothing("all_gather"))
        patch.setattr(_compat.groups, "_reduce_scatters", returning_nothing("reduce_scatter"))
        for name in "alltoall_base", "broadcast":
            patch.setattr(dist.ProcessGroup, name, returning_nothing(name))
        dist8.all_reduce(x := torch.zeros(1 << 16))
        dist8.broadcast(x, 0, async_op=True).wait()
    return calls


def test_a_backend_may_return_no_work():
    expected = ["reduce_scatter", "alltoall_base", "all_gather", "all_gather", "broadcast"]
    assert in_new_process(with_null_works) == expected


def calls_before_backward(kind, per_node, options):
    """The name and group of each call with float8comm's own subgroups, and those groups' bounds."""
    model, config = torch.nn.Linear(256, 256), Float8CommConfig(**options)
    with fake_cluster(16, per_node), wiretap.recording() as calls:
        wrap = fully_shard if "fsdp" in kind else partial(DDP, init_sync=False)
        if "gradients" in kind:
            dist8.compress_gradients(model := wrap(model), config)
        else:
            quantize_(model, config)
            model = wrap(model)
        loss = model(torch.ones(256)).sum()
        made = dict(subgroups := state_of(dist.group.WORLD).subgroups)
        found = {(c.name, c.group.group_desc) for c in calls if "all_gather" not in c.name}
        loss.backward()
        assert subgroups == made
    return {pair for pair in found if "float8comm" in pair[1]}, [key[2] for key in made]


@parameterized.expand(each("fsdp", "ddp", "fsdp gradients", "ddp gradients"))
def test_nccl_takes_its_memory_before_the_first_backward(kind):
    one_node = in_new_process(calls_before_backward, kind, 16, {})
    assert one_node == ({("all_to_all", "float8comm_exchange")}, [8])
    calls, bounds = in_new_process(calls_before_backward, kind, 8, {})
    assert calls == {("reduce_scatter", "float8comm_node"), ("all_to_all", "float8comm_rail")}
    assert bounds == [None, None]


def test_exact_gradients_take_none_of_nccls_memory():
    assert in_new_process(calls_before_backward, "fsdp", 16, {"grad_format": None}) == (set(), [])


def calls_under_rccl():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")
        return calls_before_backward("fsdp", 16, {})


def test_rccl_gets_no_communicator_for_the_all_to_all_alone():
    assert in_new_process(calls_under_rccl) == (set(), [])
