"""Thresholds on pretrained models, which are downloaded. Each recipe's control is a coarser one."""

import pytest
import torch
from parameterized import parameterized
from pretrained import MODELS, kl_by_hand
from support import each

from float8comm import Float8CommConfig, PerTensor, WireFormat, check_accuracy
from float8comm.cli import accuracy

pytestmark = pytest.mark.same_on_any_torch


@parameterized.expand(each(*MODELS))
@pytest.mark.slow
def test_kl_of_each_recipe(name):
    model, batch = accuracy.load(name, accuracy.default_text())
    reports = accuracy.reports_for(model, batch, ["fp8", "accurate", "4bit"])
    coarse = WireFormat(torch.float8_e5m2, PerTensor())
    config = Float8CommConfig(weight_format=coarse, grad_format=coarse)
    control = check_accuracy(model, lambda model: model(batch, labels=batch), config)
    fp8, accurate, four_bits = reports.values()
    assert accurate.kl <= 0.002 < fp8.kl <= 0.015 < control.kl
    assert accurate.kl <= fp8.kl / 5
    assert control.gradient_snr < 18 <= four_bits.gradient_snr
    assert fp8.kl == pytest.approx(kl_by_hand(model, batch), rel=0.1)
