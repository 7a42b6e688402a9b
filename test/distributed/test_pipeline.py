import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import (
    GRANULARITIES,
    assert_between,
    assert_equal,
    assert_near,
    each,
    randn,
    rounded_flat,
)
from torch import nn
from torch.distributed import pipelining
from training import assert_same_gradients

from float8comm import WireFormat
from float8comm.distributed import Float8CommPipelineStage, pipeline

pytestmark = pytest.mark.route(part="model-parallel")

IS_OLD = torch.__version__ < "2.13"  # 2.11 cannot train with integer tensors or V schedules
SCHEDULES = {
    "GPipe": [[0], [1]],
    "1F1B": [[0], [1]],
    "Interleaved1F1B": [[0, 2], [1, 3]],
    "LoopedBFS": [[0, 2], [1, 3]],
    "InterleavedZeroBubble": [[0, 2], [1, 3]],
    "ZBVZeroBubble": [[0, 3], [1, 2]],
    "DualPipeV": [[0, 3], [1, 2]],
}


class InFp32(nn.Linear):
    """Without AVX-512, a bf16 product takes many times as long."""

    def forward(self, x):
        return F.linear(x.float(), self.weight.float(), self.bias.float()).to(x.dtype)


def layers(count, width=256, linear=nn.Linear):
    return nn.Sequential(*(nn.Sequential(linear(width, width), nn.Tanh()) for _ in range(count)))


def run(schedule, is_first, is_last, x, target, method="step"):
    return getattr(schedule, method)(*[x][:is_first], **({"target": target} if is_last else {}))


@parameterized.expand(each(*SCHEDULES))
@on_ranks(2)
def test_every_schedule(name):
    if IS_OLD and "V" in name:
        pytest.skip("PyTorch 2.11 cannot train with a V schedule")
    own, count = SCHEDULES[name][dist.get_rank()], 2 * len(SCHEDULES[name][0])
    plain = layers(count, linear=InFp32).bfloat16()
    ours = copy.deepcopy(plain)
    x, target = (randn(2048, 256, seed=seed, dtype=torch.bfloat16) for seed in range(2))
    wire, outputs = [], []
    for model, kind in (plain, pipelining.PipelineStage), (ours, Float8CommPipelineStage):
        stages = [kind(model[index], index, count, torch.device(DEVICE)) for index in own]
        schedule = getattr(pipelining, f"Schedule{name}")(
            stages if count > 2 else stages[0], 4, F.mse_loss
        )
        for _ in range(2):
            model.zero_grad()
            with measured() as sent:
                output = run(schedule, 0 in own, count - 1 in own, x, target)
        wire.append(sent.wire), outputs.append(output)
    assert_between(wire[1] / wire[0], 0.5, 0.53)  # on each rank, so in each direction
    assert_same_gradients(ours, plain, 0.08)
    if count - 1 in own:
        assert_near(outputs[1], outputs[0])


@parameterized.expand(each(*GRANULARITIES))
@on_ranks(2)
def test_formats_and_evaluation(granularity):
    rank, model = dist.get_rank(), layers(2, 100)
    x, format = randn(64, 100, seed=0), WireFormat(torch.float8_e5m2, granularity)
    stage = Float8CommPipelineStage(
        model[rank], rank, 2, torch.device(DEVICE), format=format, grad_format=None
    )
    schedule = pipelining.ScheduleGPipe(stage, 2, F.mse_loss)
    for method in "step", "eval", "step":
        with measured() as sent:
            output = run(schedule, rank == 0, rank == 1, x, x, method)
        if rank == 0:
            assert_between(sent.traffic.bytes_sent / x.nbytes, 0.25, 0.32)
        else:
            assert_near(output, model(x), 0.07)
            assert sent.traffic.bytes_sent == (x.nbytes if method == "step" else 0)


@on_ranks(2)
def test_a_model_split_by_the_tracer():
    rank, plain, x = dist.get_rank(), layers(2), randn(1024, 256, seed=0)
    split = {"1": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(copy.deepcopy(plain), (x[:512],), split_spec=split)
    stage = Float8CommPipelineStage.from_pipe(pipe, rank, torch.device(DEVICE))
    schedule = pipelining.Schedule1F1B(stage, 2, F.mse_loss)
    with measured() as sent:
        run(schedule, rank == 0, rank == 1, x, x)
    assert_between(sent.wire / x.nbytes, 0.25, 0.27)
    F.mse_loss(plain(x), x).backward()
    assert_same_gradients(stage.submod, plain[rank], 0.08)


class Mixed(nn.Module):
    """Passes on two activations of odd widths, a mask, and perhaps integers and booleans."""

    def __init__(self, index, with_integers):
        super().__init__()
        self.index, self.with_integers, self.seen = index, with_integers, None
        self.wide, self.narrow = nn.Linear(130, 130), nn.Linear(33, 33)

    def forward(self, *inputs):
        if self.index == 0:
            inputs = self.sent(*inputs)
        self.seen = [x.detach().clone() for x in inputs]
        wide, narrow, mask, *rest = inputs
        wide, narrow = self.wide(wide), self.narrow(narrow)
        if self.index == 2:
            return (wide + mask).softmax(-1) + narrow.sum(-1, keepdim=True)
        return wide, narrow, mask * 1, *rest

    def sent(self, x):
        mask = torch.zeros_like(x)
        mask[:, 3], mask[:, 4], mask[:, 5] = -torch.inf, torch.finfo(x.dtype).min, 0
        extras = [(x * 1e6).long(), x > 0] if self.with_integers else []
        return x, x[:, :33].contiguous(), mask, *extras


@on_ranks(3)
def test_only_the_first_output_is_compressed_unless_others_are_named():
    rank, x = dist.get_rank(), randn(64, 130, seed=0)
    for trains, options, compressed in [
        (True, {}, 130),
        (False, {}, 130),
        (True, {"outputs": [1]}, 33),
        (False, {"inputs": [0, 1]}, 163),
    ]:
        module = Mixed(rank, with_integers=not (IS_OLD and trains))
        stage = Float8CommPipelineStage(module, rank, 3, torch.device(DEVICE), **options)
        schedule = pipelining.ScheduleGPipe(stage, 1, F.mse_loss if trains else None)
        with measured() as sent:
            run(schedule, rank == 0, rank == 2 and trains, x, x)
        for position, expected in enumerate(module.sent(x)):
            if position > 1:
                assert_equal(module.seen[position], expected)
        for name, row in sent.traffic.operations.items():
            saved = row.bytes_uncompressed - row.bytes_sent
            assert_between(saved / (64 * compressed), 2.8, 3), name
        assert len(sent.traffic.operations) == (rank < 2) + (trains and rank > 0)


@on_ranks(2)
def test_bad_positions_raise_at_both_ends():
    rank, x = dist.get_rank(), randn(4, 8, seed=0)
    with pytest.raises(ValueError, match="list of positions"):
        Float8CommPipelineStage(nn.Linear(8, 8), rank, 2, torch.device(DEVICE), inputs=0)
    for options, message in [
        ({"outputs": [1]}, "out of range"),
        ({"outputs": [0], "inputs": []}, "make them agree"),
    ]:
        stage = Float8CommPipelineStage(nn.Linear(8, 8), rank, 2, torch.device(DEVICE), **options)
        with pytest.raises(ValueError, match=message):
            run(pipelining.ScheduleGPipe(stage, 1), rank == 0, False, x, None)


class Passing(nn.Module):
    def forward(self, *inputs):
        self.seen = [x.clone() for x in inputs]
        return tuple(self.seen)


@on_ranks(2)
def test_a_first_output_that_is_a_mask_travels_exact():
    rank, hidden = dist.get_rank(), randn(4, 128, seed=0)
    mask = torch.full((4, 128), -torch.inf).triu(1)
    for inputs, compressed, exact in [
        ((hidden.long(), mask), None, [1]),
        ((mask + hidden, hidden), None, [0, 1]),
        ((0 * hidden, hidden), None, [0, 1]),
        ((hidden.long(), hidden, mask), 1, [2]),
        ((hidden, hidden.long()), 0, None),
    ]:
        stage = Float8CommPipelineStage(module := Passing(), rank, 2, torch.device(DEVICE))
        with torch.no_grad(), mock.patch.object(pipeline.logger, "warning") as log:
            pipelining.ScheduleGPipe(stage, 1).step(*inputs * (rank == 0))
        expected = [
            rounded_flat(x) if rank and i == compressed else x for i, x in enumerate(inputs)
        ]
        assert_equal(module.seen, expected)
        assert [call.args[1] for call in log.call_args_list] == [exact] * bool(exact and not rank)


class Biased(nn.Module):
    """The first stage passes on a mask with a learned bias, and the second attends under it."""

    def __init__(self, index, shape, order):
        super().__init__()
        self.index, self.order, self.linear = index, order, nn.Linear(64, 64)
        self.bias = nn.Parameter(randn(*shape, seed=5))

    def forward(self, *inputs):
        if self.index:
            hidden, mask = inputs[:: self.order]
            if mask.ndim == 2:  # it masks features, and not tokens
                return (self.linear(hidden) + mask[:, None]).softmax(-1)
            scores = self.linear(hidden) @ hidden.mT / 64 + mask.view(len(mask), -1, 32)
            return scores.softmax(-1) @ hidden
        (x,) = inputs
        mask = self.bias.repeat(len(x), *[1] * self.bias.ndim)
        mask[x[:, 0, 0] > 5, ..., -8:] = -torch.inf
        return (self.linear(x), mask)[:: self.order]


@parameterized.expand([((64,), 1), ((32, 32), 1), ((1, 32, 32), -1), ((1, 1, 32), -1)])
@on_ranks(2)
def test_a_learned_bias_that_only_the_second_micro_batch_masks(shape, order):
    rank, x, losses = dist.get_rank(), randn(8, 32, 64, seed=0), []
    x[:, 0, 0] = torch.tensor([0] * 4 + [6] * 4)
    modules = [Biased(index, shape, order) for index in range(2)]
    expected = F.mse_loss(modules[1](*modules[0](x)), x).detach()
    stage = Float8CommPipelineStage(modules[rank], rank, 2, torch.device(DEVICE))
    schedule = pipelining.ScheduleGPipe(stage, 2, F.mse_loss)
    with measured() as sent:
        schedule.step(target=x, losses=losses) if rank else schedule.step(x)
    if rank:
        assert_near(sum(losses) / 2, expected, 0.03)
    hidden_bytes = x.nbytes * 68 // 256 if order == 1 else x.nbytes
    assert sent.traffic.bytes_sent == hidden_bytes + 8 * modules[0].bias.nbytes
