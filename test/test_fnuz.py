"""MI300's e4m3 is ``fnuz``, and so differs from a CPU's, a checkpoint's and MI350's."""

import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_own_ranks
from support import assert_equal, assert_near, randn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, Float8CommTensor, PerRow, WireFormat, hardware, quantize_

pytestmark = pytest.mark.off_route

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
STORED = Float8CommConfig(store_frozen=True, fp8_matmul=True)


def as_on_mi300(is_so=True):
    return mock.patch.object(hardware, "_has_fnuz", lambda _: is_so)


def stored_layer(device=None, config=STORED):
    quantize_(layer := nn.Linear(32, 32, device=device).requires_grad_(False), config)
    return layer


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_weight_is_stored_for_the_gpu_that_it_will_move_to(device):
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(hardware, "_has_fnuz", lambda device: device.type == "cuda"),
    ):
        assert stored_layer(device).weight.qdata.dtype == FNUZ


@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_weight_takes_the_models_type_and_keeps_its_values(assign):
    with as_on_mi300(False):
        elsewhere, back = stored_layer(), stored_layer()
    with as_on_mi300():
        here = stored_layer()
    for to, dtype, source in (here, FNUZ, elsewhere), (back, FN, here):
        to.load_state_dict(source.state_dict(), assign=assign)
        assert to.weight.qdata.dtype == dtype
        assert_near(to.weight.dequantize(), elsewhere.weight.dequantize(), 1e-5)
    assert_equal(here.weight.dequantize(), elsewhere.weight.dequantize())


def test_every_e4m3fn_code_has_its_value_in_fnuz():
    codes = torch.arange(256, dtype=torch.uint8).view(FN)[None]
    source = Float8CommTensor.from_qdata(codes, torch.full((1, 1), 0.3), dtype=torch.float32)
    to = Float8CommTensor.from_hp(torch.ones(1, 256), WireFormat(FNUZ, PerRow())).copy_(source)
    torch.testing.assert_close(to.dequantize(), source.dequantize(), rtol=0, atol=0, equal_nan=True)


def test_an_export_is_e4m3fn_and_is_rounded_once(tmp_path):
    model = nn.Sequential(nn.Linear(128, 128, bias=False))
    with as_on_mi300(False):
        expected = dict(dist8.gather_weights(model))
    with as_on_mi300():
        exported = dict(dist8.gather_weights(model))
        format = WireFormat(granularity=PerRow())
        dist8.WeightSender(model, tmp_path, format=format).send()
        asked = dict(dist8.gather_weights(model, format=WireFormat(FNUZ)))
    sent = dict(dist8.WeightReceiver(tmp_path).updates())
    in_rows = Float8CommTensor.from_hp(model[0].weight.detach(), WireFormat(FN, PerRow()))
    for found, codes in (exported, expected["0.weight"]), (sent, in_rows.qdata):
        assert found["0.weight"].dtype == FN
        assert_equal(found["0.weight"].float(), codes.float())
    assert asked["0.weight"].dtype == FNUZ


def gather_a_pickled_weight():
    torch.manual_seed(0)
    with as_on_mi300(False):
        torch.save(stored_layer(), file := io.BytesIO())
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = layer.weight.dequantize()
    with as_on_mi300():
        fully_shard(layer, reshard_after_forward=False)(torch.ones(2, 32))
    assert layer.weight.qdata.dtype == FNUZ
    assert_equal(layer.weight.dequantize(), expected)


def refuse_mixed_gpus():
    def trained(wrap, **options):
        quantize_(layer := nn.Linear(32, 32), Float8CommConfig(**options))
        model = wrap(layer)
        model(torch.ones(2, 32)).sum().backward()

    def in_the_context():
        with dist8.compress_collectives(None, min_bytes=0):
            dist.all_reduce(torch.ones(4, 64))

    def refused():
        return pytest.raises((ValueError, RuntimeError), match=r"ranks disagree.*fnuz")

    trained(DDP, grad_format=WireFormat(FN))
    for call in (
        lambda: trained(fully_shard, grad_format=None),
        lambda: trained(fully_shard, grad_format=None, fp8_matmul=True),
        lambda: trained(DDP),
        in_the_context,
    ):
        with refused():
            call()
    with mock.patch.dict("os.environ", FLOAT8COMM_DEBUG="1"):
        for call in lambda: dist8.all_reduce(torch.ones(8)), in_the_context:
            with refused():
                call()
        if dist.get_rank() == 0:
            dist8.send(torch.ones(8), 1)
        else:
            with refused():
                dist8.recv(torch.ones(8), 0)


def run_a_pipeline_across_them():
    rank, x = dist.get_rank(), randn(4, 128, seed=0)
    stage = dist8.Float8CommPipelineStage(nn.ReLU(), rank, 2, torch.device("cpu"))
    out = ScheduleGPipe(stage, 2).step(*[] if rank else [x])
    if rank:
        assert_near(out, x.relu())


def on_two_ranks():
    gather_a_pickled_weight()
    with as_on_mi300(dist.get_rank() == 1):
        run_a_pipeline_across_them()
        refuse_mixed_gpus()
    dist.barrier()


def test_gathered_weights_and_ranks_with_different_gpus():
    assert on_own_ranks(on_two_ranks) == [0, 0]
