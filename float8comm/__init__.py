"""Sends the weights, gradients and activations of distributed training as FP8."""

from torchao.quantization import PerBlock, PerGroup, PerRow, PerTensor

import float8comm.dispatch  # noqa: F401  (registers the subclass's handlers)
from float8comm import _compat, released_names
from float8comm.accuracy import check_accuracy
from float8comm.checkpoint import CommState
from float8comm.config import Float8CommConfig
from float8comm.format import MXFP8, NVFP4, WireFormat
from float8comm.hardware import UnsupportedHardwareError
from float8comm.quantize import dequantize_, quantize_
from float8comm.scaling.accumulate import add_to_fp8
from float8comm.scaling.policies import AutoScaling, DelayedScaling
from float8comm.switch import disabled
from float8comm.tensor import Float8CommTensor
from float8comm.tracking import track

_compat.warn_if_untested()
released_names.register()

__all__ = [
    "MXFP8",
    "NVFP4",
    "AutoScaling",
    "CommState",
    "DelayedScaling",
    "Float8CommConfig",
    "Float8CommTensor",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "UnsupportedHardwareError",
    "WireFormat",
    "add_to_fp8",
    "check_accuracy",
    "dequantize_",
    "disabled",
    "quantize_",
    "track",
]
