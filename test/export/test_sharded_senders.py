from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, measured, on_ranks, shared_directory
from support import assert_same_bits, expand, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from float8comm import Float8CommTensor, PerBlock, PerRow, WireFormat
from float8comm.distributed import WeightReceiver, WeightSender
from float8comm.export import files

pytestmark = [pytest.mark.route(part="state"), pytest.mark.same_on_any_route]

BLOCKS, ROWS = WireFormat(granularity=PerBlock([32, 32])), WireFormat(granularity=PerRow())


def new_model(kind):
    """Its shards are uneven or empty, and cut through blocks."""
    model = nn.Sequential(nn.Linear(70, 100), nn.Tanh(), nn.Linear(100, 67), nn.Linear(67, 2))
    model.register_buffer("steps", torch.zeros((), dtype=torch.int64))
    if kind in ("hsdp", "tp", "2d"):
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    if kind in ("tp", "2d"):
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if kind in ("hsdp", "2d"):
        fully_shard(model, mesh=mesh if kind == "hsdp" else mesh["dp"])
    if kind in ("fsdp", "offload"):
        offload = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if kind != "fsdp" else {}
        fully_shard(model, **offload)
    return DistributedDataParallel(model) if kind == "ddp" else model


def expected_of(model, format):
    expected = {}
    for name, value in model.state_dict().items():
        value = value.to(DEVICE).full_tensor() if isinstance(value, DTensor) else value
        if format and value.ndim == 2:
            rounded = Float8CommTensor.from_hp(value, format)
            expected |= {name: rounded.qdata, f"{name}_scale_inv": rounded.scale}
        else:
            expected[name] = value.bfloat16() if value.is_floating_point() else value.clone()
    return expected


def follow(kind, format, steps):
    model, held = new_model(kind), {}
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, foreach=False)
    with shared_directory() as folder, mock.patch.object(files, "CHUNK_BYTES", 3000):
        sender = WeightSender(model, folder, format=format, complete_every=max(steps // 3, 3))
        receiver = WeightReceiver(folder)
        for step in range(1, steps + 1):
            model(randn(4, 70, seed=step)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            next(model.buffers()).add_(1)
            assert sender.send() == step
            held.update(receiver.updates())
            assert receiver.version == step
            assert_same_bits(held, expected_of(model, format))
        assert_same_bits(dict(WeightReceiver(folder).updates()), held)


@expand([("fsdp", BLOCKS)], slow=[("fsdp", None), ("offload", ROWS), ("ddp", BLOCKS)])
@on_ranks(3)
def test_the_receiver_has_the_trainers_bits(kind, format):
    follow(kind, format, 5)


@expand([("2d", BLOCKS), ("hsdp", None)], slow=[("tp", ROWS)])
@on_ranks(4)
def test_meshes(kind, format):
    follow(kind, format, 2)


@expand([], slow=[(None,), (BLOCKS,)])
@on_ranks(1, 2, 3, 4)
def test_a_hundred_steps(format):
    for kind in ["fsdp", "hsdp", "tp", "2d"] if dist.get_world_size() == 4 else ["fsdp"]:
        follow(kind, format, 100)


@on_ranks(4)
def test_each_shard_is_written_once_and_no_weight_is_gathered():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(nn.Linear(1024, 1000, bias=False), mesh=mesh)
    with shared_directory() as folder:
        sender = WeightSender(model, folder, format=WireFormat(granularity=PerBlock([128, 128])))
        with measured() as sent:
            sender.send()
        sizes = {file.name: file.stat().st_size for file in folder.glob("*/*")}
    assert sizes.keys() == {"00000.whole", "00001.whole"}
    assert all(512_000 < size < 513_000 for size in sizes.values())
    assert sent.traffic.bytes_sent == 8 * 8 * 4  # the blocks' maxima
    assert sent.wire < sizes.get(f"{dist.get_rank():05}.whole", 0) + 20_000


@on_ranks(2)
def test_a_model_that_is_sharded_later_and_the_stages_of_a_pipeline():
    with shared_directory() as folder:
        sender, receiver = WeightSender(model := new_model("plain"), folder), WeightReceiver(folder)
        for change in (lambda _: None), fully_shard:
            change(model)
            sender.send()
            assert_same_bits(dict(receiver.updates()), expected_of(model, None))
        dist.barrier()
        stages = nn.ModuleDict({"0": nn.Linear(3, 4), "1": nn.Linear(4, 5)})
        expected = expected_of(stages, None)
        del stages[str(dist.get_rank())]
        assert WeightSender(stages, folder / "stages").send() == 1
        assert_same_bits(dict(WeightReceiver(folder / "stages").updates()), expected)


@on_ranks(2)
def test_a_rank_that_cannot_write_fails_them_all_and_publishes_nothing():
    model, full = new_model("fsdp"), OSError("No space left on device")
    with shared_directory() as folder, mock.patch.object(files, "CHUNK_BYTES", 100):
        sender, receiver = WeightSender(model, folder, format=BLOCKS), WeightReceiver(folder)
        sender.send()
        held = dict(receiver.updates())
        model[0].weight.detach().mul_(1.1)
        add = mock.Mock(side_effect=full) if dist.get_rank() else files.RecordWriter.add
        kind = OSError if dist.get_rank() else RuntimeError
        before = set(folder.rglob("*"))
        for _ in range(12):
            with (
                mock.patch.object(files.RecordWriter, "add", add),
                pytest.raises(kind, match="space"),
            ):
                sender.send()
        dist.barrier()
        assert set(folder.rglob("*")) == before
        assert not dict(receiver.updates()) and receiver.version == 1
        assert sender.send() == 2
        assert_same_bits(held | dict(receiver.updates()), expected_of(model, BLOCKS))
        with pytest.raises((OSError, RuntimeError), match="must be shared by all ranks"):
            WeightSender(model, folder / str(dist.get_rank())).send()


@on_ranks(4)
def test_replicas_must_agree_on_parameters_and_buffers_are_the_first_ranks():
    model = new_model("hsdp")
    model.expert = nn.Linear(3, 3)
    model.steps += dist.get_rank()
    with shared_directory() as folder:
        sender, receiver = WeightSender(model, folder), WeightReceiver(folder)
        assert sender.send() == 1 and dict(receiver.updates())["steps"] == 0
        shard = model[2].weight.detach().to_local()
        for tensor, message in (shard, "1 and 3 .* 2.weight"), (model.expert.bias, "expert.bias"):
            sound = tensor.detach().clone()
            tensor.data.view(-1)[-1] += dist.get_rank() == 3
            with pytest.raises(ValueError, match=message):
                sender.send()
            tensor.data.copy_(sound)
        dist.barrier()
        assert len(list(folder.glob("0*"))) == 2
        assert sender.send() == 2


@on_ranks(2)
def test_an_overflow_on_one_rank_leaves_none_waiting():
    model = new_model("fsdp")
    model[0].bias.detach().to_local()[0] = 1e5 * dist.get_rank()
    kind = ValueError if dist.get_rank() else RuntimeError
    with shared_directory() as folder, pytest.raises(kind, match=r"0\.bias has a value"):
        WeightSender(model, folder, format=BLOCKS, dtype=torch.float16).send()
