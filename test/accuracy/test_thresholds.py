"""Each threshold has a control: a coarser format, which must fail it."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import trainer
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import on_ranks, topology
from support import each, randn, through_codec
from torchao.quantization.utils import compute_error

import float8comm.distributed as dist8
from float8comm import MXFP8, NVFP4, PerBlock, PerGroup, PerRow, PerTensor, WireFormat

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

E4M3, E5M2, INT8, INT4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int4
GRANULARITIES = PerTensor(), PerRow(), PerGroup(128), PerBlock([128, 128])
ROTATED_INT8, ROTATED_INT4 = WireFormat(INT8, rotate=True), WireFormat(INT4, rotate=True)
POOR = WireFormat(INT4, PerTensor())


@cache
def weights_and_gradients():
    """Of a model that has trained a little on real text."""
    torch.manual_seed(0)
    model, text = Llama(128, 1), trainer.bytes_of(trainer.read_text(None))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for rows in text[: 20 * 4 * 33].view(20, 4, 33):
        optimizer.zero_grad()
        next_token_loss(model(rows[:, :-1]), rows[:, 1:]).backward()
        optimizer.step()
    matrices = [parameter for parameter in model.layers.parameters() if parameter.ndim == 2]
    return [matrix.detach() for matrix in matrices] + [matrix.grad for matrix in matrices]


def worst_snr(format):
    return min(compute_error(x, through_codec(x, format)) for x in weights_and_gradients())


@parameterized.expand(
    [
        *((WireFormat(E4M3, g), 31, WireFormat(E5M2, g)) for g in GRANULARITIES),
        *((WireFormat(E5M2, g), 25, POOR) for g in GRANULARITIES),
        (WireFormat(E4M3, rounding="stochastic"), 28, WireFormat(E5M2, rounding="stochastic")),
        (WireFormat(INT8), 37, WireFormat(INT8, PerTensor())),
        (ROTATED_INT8, 43, WireFormat(INT8)),
        (WireFormat(INT4), 13, POOR),
        (ROTATED_INT4, 18, WireFormat(INT4)),
        (MXFP8, 31, WireFormat(E5M2)),
        (NVFP4, 19, ROTATED_INT4),
    ]
)
def test_signal_to_noise_of_each_format(format, decibels, control):
    assert worst_snr(control) < decibels <= worst_snr(format)


def collectives_snr(format):
    """Of each, against fp64."""
    rank, world = dist.get_rank(), dist.get_world_size()
    every = torch.stack([randn(world, 1 << 14, seed=r) for r in range(world)])
    own, total = every[rank], every.double().sum(0)
    gathered, part, exchanged = map(torch.empty_like, (every, own[0], own))
    dist8.all_gather_into_tensor(gathered, own, format=format)
    dist8.reduce_scatter_tensor(part, own, format=format)
    dist8.all_to_all_single(exchanged, own, format=format)
    dist8.broadcast(spread := own.clone(), 0, format=format)
    dist8.all_reduce(summed := own.clone(), format=format)
    pairs = (every, gathered), (total[rank], part), (every[:, rank], exchanged), (every[0], spread)
    once = [compute_error(exact.double(), found.double()) for exact, found in pairs]
    return [*once, compute_error(total, summed.double()) + 3]  # which rounds twice


@parameterized.expand(each([0, 0, 0, 0], [0, 0, 1, 1]))
@on_ranks(4)
def test_each_collective_against_fp64(nodes):
    with topology(nodes):
        formats = ROTATED_INT8, WireFormat(E4M3), ROTATED_INT4, POOR
        found = [collectives_snr(format) for format in formats]
    for decibels, snrs, control in zip((43, 31, 18), found, found[1:], strict=False):
        assert min(control) < decibels <= min(snrs), (decibels, snrs, control)
