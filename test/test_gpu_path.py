"""The route that GPU tensors take, as far as a CPU can follow it."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from ranks import in_new_process
from support import each
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.testing._internal.distributed.fake_pg import FakeStore

import float8comm.distributed as dist8
from float8comm import AutoScaling, WireFormat, track
from float8comm.distributed.transport import work
from float8comm.scaling.state import CommSpec, CompressionState, ParamInfo

# A CPU build cannot index even a fake CUDA tensor. The fake backend takes NCCL's route either way.
DEVICE = "cuda:0" if torch.backends.cuda.is_built() else "cpu"


@contextmanager
def fake_cluster(nodes):
    """Rank 1 of 8, whose tensors have no values for the host to read."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=8)
    dist8.set_topology(nodes=[rank * nodes // 8 for rank in range(8)])
    # PyTorch has no fake form of its own broadcast, and would look for a real GPU.
    dist.broadcast = lambda tensor, **_: work.finished([tensor])
    with FakeTensorMode():
        yield torch.empty(8, 4096, dtype=torch.bfloat16, device=DEVICE)


def every_collective(nodes, format):
    with fake_cluster(nodes) as x, track() as traffic:
        part = x.new_empty(4096)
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


@parameterized.expand(
    [
        (1, WireFormat()),
        (2, WireFormat()),
        (2, WireFormat(torch.int4, rounding="stochastic", rotate=True)),
    ]
)
def test_no_collective_reads_from_the_device(nodes, format):
    in_new_process(every_collective, nodes, format)


def steps_with_state(nodes):
    with fake_cluster(nodes) as x:
        spec = CommSpec(WireFormat(), AutoScaling(interval=1), torch.int8)
        compression = CompressionState(
            "replicate", [ParamInfo((None, "weight"), "weight", spec, 8, x.numel())], x.device
        )
        flat = x.view(-1)

        def reduce(link):
            segments = (compression.segment(0, x.shape, x),)
            with compression.reducing(
                link.meter, [0], segments, x.view(1, -1), flat
            ) as link.context:
                flat.all_reduce(link, segments, flat, 1 / 8)

        for _ in range(2):
            work.launch("all_reduce", dist.group.WORLD, reduce, [], [x])
            observed = compression.end_step()
            compression.scales.advance(compression.steps, observed.unsqueeze(0))
    assert compression.steps == compression.passes == 2


@parameterized.expand(each(1, 2))
def test_scaling_and_error_feedback_read_nothing_from_the_device(nodes):
    in_new_process(steps_with_state, nodes)


def test_asynchronous_work_orders_its_streams(monkeypatch):
    log = []

    class Stream:
        device = None

        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

        def record_event(self):
            log.append(f"event on {self.name}")

        def wait_event(self, event):
            log.append(f"{self.name} waits for the event")

        def __enter__(self):
            log.append(f"on {self.name}")

        def __exit__(self, *_):
            log.append(f"off {self.name}")

    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: Stream("compute"))
    tensor = SimpleNamespace(record_stream=lambda stream: log.append(f"kept for {stream.name}"))
    work = work.StreamWork(lambda: log.append("all phases"), Stream("side"), [tensor], [tensor])
    assert log == [
        "side waits for compute",
        *["kept for side"] * 2,
        *["on side", "all phases", "off side", "event on side"],
    ]
    work.wait()
    assert log[-1] == "compute waits for the event"
