import sys
from unittest import mock

import torch
from engines import ACTIVATIONS_ALONE, Blocks, assert_compressed, batches, needs, warns_once
from support import assert_equal
from trainers import launch

from float8comm import quantize_, track

pytestmark = needs("colossalai")
WARNING = "ColossalAI's plugin", "TorchDDPPlugin"


def plugins():
    # Only GaLore needs these packages, which need CUDA.
    for name in "galore_torch", "bitsandbytes.optim.optimizer":
        sys.modules[name] = mock.MagicMock(Optimizer2State=object)
    from colossalai.accelerator import get_accelerator
    from colossalai.booster import plugin

    cpu = get_accelerator()  # its ZeRO asks for a GPU, and for streams
    cpu._name = "cuda"
    cpu.get_current_device = lambda: torch.device("cpu")
    cpu.Stream = cpu.stream = cpu.current_stream = cpu.synchronize = mock.MagicMock()
    return plugin


def trained(plugin, config):
    from colossalai.booster import Booster

    model, booster = Blocks(), Booster(plugin=plugin)
    if config:
        quantize_(model, config)
    wrapped, optimizer, *_ = booster.boost(model, torch.optim.Adam(model.parameters(), 1e-3))
    for batch in batches():
        optimizer.zero_grad()
        booster.backward(wrapped(batch).square().mean(), optimizer)
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def _zero():
    def zero():
        return plugins().LowLevelZeroPlugin(2, "fp32", overlap_communication=False)

    expected = trained(zero(), None)
    with warns_once(*WARNING):
        assert_equal(trained(zero(), ACTIVATIONS_ALONE), expected)


def test_zero_keeps_stocks_bits_and_warns():
    launch(_zero)


def _advice():
    with warns_once(), track() as traffic:
        trained(plugins().TorchDDPPlugin(), "fp8")
    assert_compressed(traffic, "ddp all_reduce")


def test_the_advice_works():
    launch(_advice)
