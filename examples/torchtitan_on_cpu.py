"""Stands in for what torchtitan needs from a GPU. Import it before the rest of torchtitan."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


class CpuModule:
    """``torch.cpu``, with the memory statistics that torchtitan logs."""

    def current_device(self) -> int:
        return 0

    def get_device_name(self, device: object) -> str:
        return "CPU"

    def get_device_properties(self, device: object) -> SimpleNamespace:
        return SimpleNamespace(total_memory=1 << 40)

    def memory_stats(self, device: object) -> dict[str, int]:
        return {}

    def reset_peak_memory_stats(self) -> None: ...

    def empty_cache(self) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, *_: Any, **how: Any
) -> Tensor:
    """For documents of one length."""
    q, k, v = (x.float().unflatten(0, (len(starts) - 1, -1)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=how["scale"], enable_gqa=True
    )
    return out.transpose(1, 2).flatten(0, 1).bfloat16()


def mm_in_fp32(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """A CPU has no product with an ``out_dtype``, and most are very slow in bf16."""
    out = a.new_empty(len(a), b.size(1), dtype=torch.float32)
    return torch.mm(a.float(), b.float(), out=out).to(out_dtype or a.dtype)


def addmm_in_fp32(
    total: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor
) -> Tensor:
    return torch.add(total, mm_in_fp32(a, b, dtype), out=out)


def sum_gradients(module: FSDPModule, factor: float) -> None:
    """With a factor alone, FSDP2 asks for PREMUL_SUM, which gloo lacks."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


if not torch.cuda.is_available():
    set_factor = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = sum_gradients
    kernels = torch.library.Library("aten", "IMPL")
    for name in "mm", "mm.dtype":
        kernels.impl(name, mm_in_fp32, "CPU")
    kernels.impl("addmm.dtype_out", addmm_in_fp32, "CPU")
    utils.device_type, utils.device_module = "cpu", CpuModule()
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan.models.common.attention import attention

    attention.varlen_attn = causal_attention
