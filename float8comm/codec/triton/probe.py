"""Checks a GPU's own FP8 conversions before the kernel relies on them."""

import warnings
from functools import cache

import torch
import triton
import triton.language as tl

from float8comm import hardware
from float8comm.codec.triton.conversions import (
    bits_of,
    clamped,
    float_of,
    from_codes,
    from_fp8,
    to_codes,
    to_fp8,
)
from float8comm.codec.triton.plan import Variant

_RUNS = 128


@cache
def converts_exactly(device: torch.device, dtype: torch.dtype, backend: str) -> bool:
    """Returns whether the GPU's own conversion gives the reference's codes.

    The first call for a device and a type waits for a check on that device.
    """
    if dtype not in hardware.native_dtypes(device):
        return False
    software = Variant.of_codes(dtype, backend)._replace(groups=_RUNS, width=16)
    mismatches = torch.zeros(1, dtype=torch.int32, device=device)
    try:
        _count_mismatches[3 * 2**16 // (16 * _RUNS),](
            mismatches, software._replace(native=True), software, **software.options
        )
    except Exception as error:  # Triton's front end, passes and assembler each raise their own
        warnings.warn(f"converting to {dtype} in software: {error}", RuntimeWarning, stacklevel=2)
        return False
    return not mismatches.item()


@triton.jit
def _count_mismatches(mismatches, NATIVE: tl.constexpr, SOFTWARE: tl.constexpr):
    run = tl.program_id(0) * SOFTWARE.groups + tl.arange(0, SOFTWARE.groups)[:, None]
    index = 16 * run + tl.arange(0, 16)[None, :]
    # Every tie, and the fp32 numbers on each side, which a detour through fp16 would get wrong.
    x = float_of((index << 16) + (index >> 16) - 1)
    x = clamped(tl.where(x == x, x, 0.0), SOFTWARE.top)
    words, codes = to_codes(x, SOFTWARE), to_fp8(x, SOFTWARE)
    values = bits_of(from_fp8(codes, SOFTWARE))
    is_wrong = (to_fp8(x, NATIVE) != codes) | (bits_of(from_fp8(codes, NATIVE)) != values)
    is_wrong |= bits_of(from_codes(words, NATIVE)) != values
    count = tl.sum(is_wrong.to(tl.int32)) + tl.sum((to_codes(x, NATIVE) != words).to(tl.int32))
    tl.atomic_add(mismatches, count, sem="relaxed")
