"""How nodes are found, and the communicators that each level gets."""

import copy
import ctypes
import os
import socket
from datetime import timedelta
from pathlib import Path

import pynvml
import pytest
import torch
import torch.distributed as dist
import wiretap
from ranks import BACKEND, on_own_ranks, on_ranks, topology
from support import assert_near

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, hardware, quantize_, track
from float8comm.distributed.transport import launch
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import discover_nodes, node_label

pytestmark = [pytest.mark.route(part="transport"), pytest.mark.same_on_any_route]

CPU = torch.device("cpu")


def test_nccl_and_gloo_tell_nodes_apart_in_their_own_ways(monkeypatch):
    monkeypatch.setenv("GROUP_RANK", "3")
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert node_label("nccl", CPU) == socket.gethostname() + boot_id
    monkeypatch.setenv("NCCL_HOSTID", "seven")
    assert (node_label("nccl", CPU), node_label("gloo", CPU)) == ("seven", "3")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no NVIDIA driver")
def test_no_driver_means_no_fabric():
    assert hardware.fabric_of("GPU-0") is None


@pytest.mark.parametrize(
    ("state", "cluster", "expected"),
    [
        (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, bytes(range(16)), f"{bytes(range(16)).hex()}/7"),
        (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, bytes(16), None),  # as an H100 on its own host
        (pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS, bytes(range(16)), None),
        (pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, bytes(16), None),
    ],
)
def test_a_fabric_is_read_through_the_installed_nvml_bindings(
    monkeypatch, state, cluster, expected
):
    def driver(name):
        def get_fabric(_, pointer):
            fabric = pointer._obj
            fabric.state, fabric.cliqueId = state, 7
            ctypes.memmove(ctypes.addressof(fabric) + type(fabric).clusterUuid.offset, cluster, 16)
            return pynvml.NVML_SUCCESS

        return get_fabric if "Fabric" in name else lambda *_: pynvml.NVML_SUCCESS

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", driver)
    assert hardware.fabric_of("GPU-0") == expected


def one_launcher_for_each_rank():
    os.environ.update(GROUP_RANK=str(dist.get_rank()), NCCL_HOSTID=f"host {dist.get_rank() % 2}")
    with wiretap.recording() as calls:
        dist8.reduce_scatter_tensor(out := torch.empty(999), torch.ones(4 * 999))
    assert_near(out, torch.full((999,), 4.0), 1e-6)
    rank = dist.get_rank()
    node, rail = [rank % 2, rank % 2 + 2], [rank // 2 * 2, rank // 2 * 2 + 1]
    assert [wiretap.global_ranks(call.group) for call in calls] == [node, rail]
    dist.barrier()


def test_the_nccl_route_finds_the_hosts():
    assert on_own_ranks(one_launcher_for_each_rank, size=4, backend="strict") == [0] * 4


@on_ranks(8)
def test_finding_nodes_reads_two_keys_for_each_rank():
    group, reads, device = dist.new_group(), [], torch.ones(1).device
    with pytest.MonkeyPatch.context() as patch:
        for name in "get", "multi_get":
            real = getattr(dist.Store, name)
            patch.setattr(
                dist.Store, name, lambda s, keys, real=real: reads.append(keys) or real(s, keys)
            )
        assert len(discover_nodes(group, device)) == len(discover_nodes(group, device)) == 8
    dist.all_reduce(total := torch.tensor(sum(1 if type(k) is str else len(k) for k in reads)))
    assert total == 2 * 8 - 1


@on_ranks(8, backend="nccl" if BACKEND == "nccl" else "strict")
def test_subgroups_are_made_by_members_alone_and_follow_their_parent():
    members = [1, 2, 4, 5, 7]
    group, x = dist.new_group(members, timeout=timedelta(seconds=77)), torch.ones(5 << 14)
    with topology([0, 0, 0, 0, 1, 1, 1, 1]):
        if dist.get_rank() in members:
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                dist8.all_reduce(x, group=group)
            assert_near(x, torch.full_like(x, 5), 1e-6)
            assert {"c10d::alltoall_base_", "c10d::_allgather_base_"} <= {
                e.name for e in profile.events()
            }
            children = [subgroup.group for subgroup in state_of(group).subgroups.values()]
            assert len(children) == (3 if dist.get_rank() == 1 else 2)  # it stands in on a rail
            assert all(type(child) is dist.ProcessGroup for child in children)
            options = [child._get_backend(x.device).options for child in children]
            assert {each._timeout.seconds for each in options} == {77}
            # A group reaches its backends in one way, to set a time-out, to shut down or to abort.
            group.set_timeout(timedelta(seconds=55))
            assert {each._timeout.seconds for each in options} == {55}
    dist.destroy_process_group(group)


def with_changing_members(route):
    rank, store = dist.get_rank(), dist.PrefixStore("members", dist.group.WORLD.get_group_store())
    dist.barrier()  # or a peer may still be connecting
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, enable_reconfigure=True)
    launch.uses_gloo = lambda *_: route == "gloo"
    os.environ["GROUP_RANK"] = str(rank // 2)
    for number, members in enumerate([[0, 1, 2, 3], [3, 1, 0], [2, 0, 1, 3]]):
        if rank not in members:
            continue
        store.set(f"{number}/{rank}", dist._get_reconfigure_handle())
        handles = [store.get(f"{number}/{member}").decode() for member in members]
        dist._reconfigure(number + 1, handles).wait()
        x = torch.full((3 << 15,), float(rank))
        with track() as traffic:
            dist8.all_reduce(x, dist.ReduceOp.AVG)
        assert_near(x, torch.full_like(x, sum(members) / len(members)), 1e-6)
        assert traffic.bytes_sent < 0.4 * x.nbytes
    with pytest.raises(ValueError, match="enable_reconfigure"):
        dist8.set_topology(nodes=[0, 0, 1, 1])


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "reconfigure"), reason="needs PyTorch 2.14")
@pytest.mark.parametrize("route", ["gloo", "nccl"])
def test_a_group_can_be_reconfigured_between_calls(route):
    assert on_own_ranks(with_changing_members, route, size=4) == [0] * 4


def with_pytorchs_checks():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    launch.uses_gloo = lambda *_: False
    dist8.set_topology(group := dist.new_group(), nodes=[0, 0, 1, 1])
    dist8.reduce_scatter_tensor(part := torch.zeros(1 << 12), torch.ones(4 << 12), group=group)
    assert_near(part, torch.full_like(part, 4), 1e-6)


def test_a_sum_in_a_node_passes_pytorchs_detailed_checks():
    assert on_own_ranks(with_pytorchs_checks, size=4) == [0] * 4


def swap_on_one_rank():
    quantize_(model := torch.nn.Linear(8, 8), Float8CommConfig())
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    if dist.get_rank() == 0:
        ddp.module = copy.deepcopy(model)
    dist.barrier()


def test_only_ddps_constructor_waits_to_connect():
    assert on_own_ranks(swap_on_one_rank, size=3, timeout=20, backend="strict") == [0] * 3
