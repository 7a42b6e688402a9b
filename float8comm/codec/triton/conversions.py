"""Between fp32 and each type, in Triton, with a check of a GPU's own FP8 conversions.

``V`` is the kernel's ``Variant``. Where it allows no hardware conversion, these use integer
operations, which every GPU and the interpreter have.
"""

import warnings
from functools import cache

import torch
import triton
import triton.language as tl

from float8comm import hardware
from float8comm.codec.triton.plan import Variant
from float8comm.codec.triton.tiles import even_and_odd, interleaved

_CHECKED_RUNS = 128  # in each program of the check


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def product(x, factor, V: tl.constexpr):
    """Multiplies, with a rounding of its own.

    For sm100, some assemblers fuse a paired multiply with a later add.
    """
    if V.backend == "cuda":
        return tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, factor], tl.float32, True, 1
        )
    else:
        return x * factor


@triton.jit
def quotient(dividend, divisor):
    return tl.div_rn(*tl.broadcast(tl.cast(dividend, tl.float32), tl.cast(divisor, tl.float32)))


@triton.jit
def clamped(x, LARGEST: tl.constexpr):
    """Keeps NaN."""
    return tl.maximum(tl.minimum(x, LARGEST, tl.PropagateNan.ALL), -LARGEST, tl.PropagateNan.ALL)


@triton.jit
def widened(words, TYPE: tl.constexpr):
    """Returns the values in these words. "bits16" is any 16 bits, which ``narrowed`` gives back."""
    if TYPE == "float32":
        return float_of(words)
    elif TYPE == "float16":
        halves = interleaved(words, words >> 16).to(tl.int16)
        return halves.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return float_of(interleaved(words << 16, words & -0x10000))


@triton.jit
def narrowed(x, TYPE: tl.constexpr, V: tl.constexpr):
    """Returns the words of these values in that type."""
    if TYPE == "float32":
        return bits_of(x)
    elif TYPE != "bits16" and V.backend == "cuda" and V.has_fp8:
        CONVERT: tl.constexpr = "cvt.rn.f16x2" if TYPE == "float16" else "cvt.rn.bf16x2"
        low, high = even_and_odd(x)
        return tl.inline_asm_elementwise(
            CONVERT + ".f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1
        )
    else:
        if TYPE == "float16":
            halves = x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        elif TYPE == "bits16":
            halves = bits_of(x) >> 16
        elif V.backend != "interpreter":
            halves = x.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)
        else:
            bits = bits_of(x)
            halves = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return packed(halves, 16)


@triton.jit
def packed(fields, BITS: tl.constexpr):
    """Packs the low ``BITS`` of neighbouring int32 into words."""
    if BITS == 32:
        return fields
    else:
        low, high = even_and_odd(fields)
        return packed((low & (2**BITS - 1)) | (high << BITS), 2 * BITS)


@triton.jit
def packed_counts(sums, BITS: tl.constexpr):
    """Packs counts of so many ``BITS``, given the bits of the float that is 2**23 plus each."""
    for level in tl.static_range(3 if BITS == 4 else 2):
        low, high = even_and_odd(sums)
        sums = low + (high << (BITS << level))
    return sums - (0x4B000000 if BITS == 8 else -0x5000000)  # what is left of their exponents


@triton.jit
def unpacked(words, BITS: tl.constexpr):
    """Undoes ``packed``, but puts each field in the top of its int32, above stray bits."""
    if BITS == 32:
        return words
    else:
        pairs = unpacked(words, 2 * BITS)
        return interleaved(pairs << BITS, pairs)


@triton.jit
def to_codes(x, V: tl.constexpr):
    """Rounds values within the range of the variant's codes, and packs them into words."""
    if V.bias == 0:
        # 2**23 leaves no room for a fraction. A code plus half its range differs in its top bit.
        counts = packed_counts(bits_of(x + (2.0**23 + 2 ** (V.code_bits - 1))), V.code_bits)
        return counts ^ (-0x7F7F7F80 if V.code_bits == 8 else -0x77777778)
    elif V.native and V.backend == "cuda":
        CONVERT: tl.constexpr = "cvt.rn.satfinite." + ("e4m3" if V.mantissa == 3 else "e5m2")
        even, odd = even_and_odd(x)
        return tl.inline_asm_elementwise(
            "{.reg .b16 low, high; "
            + (CONVERT + "x2.f32 low, $3, $1; ")
            + (CONVERT + "x2.f32 high, $4, $2; mov.b32 $0, {low, high};}"),
            "=r,f,f,f,f",
            even_and_odd(even) + even_and_odd(odd),
            tl.int32,
            True,
            1,
        )
    else:
        return packed(to_fp8(x, V), 8)


@triton.jit
def from_codes(words, V: tl.constexpr):
    if V.bias == 0:
        return (unpacked(words, V.code_bits) >> (32 - V.code_bits)).to(tl.float32)
    elif V.native and V.backend == "cuda":
        CONVERT: tl.constexpr = "cvt.rn.f16x2." + ("e4m3" if V.mantissa == 3 else "e5m2")
        first, second, third, fourth = tl.inline_asm_elementwise(
            "{.reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, b}, $4; "
            + (CONVERT + "x2 low, a; " + CONVERT + "x2 high, b; ")
            + "mov.b32 {a, b}, low; mov.b32 {c, d}, high; "
            + "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;}",
            "=f,=f,=f,=f,r",
            [words],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            True,
            1,
        )
        return interleaved(interleaved(first, third), interleaved(second, fourth))
    else:
        return from_fp8((unpacked(words, 8) >> 24) & 0xFF, V)


@triton.constexpr_function
def _fp8_type(bias):
    types = {7: tl.float8e4nv, 15: tl.float8e5, 8: tl.float8e4b8, 16: tl.float8e5b16}
    return types[bias]


@triton.jit
def to_fp8(x, V: tl.constexpr):
    """Returns the nearest codes, as int32."""
    if V.native:
        return x.to(_fp8_type(V.bias)).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        # Adding a power of two whose last place is the code's lets the FPU round, ties to even.
        DROPPED: tl.constexpr = 23 - V.mantissa
        LOWEST: tl.constexpr = 128 - V.bias
        bits = bits_of(x)
        exponent = tl.maximum(bits & 0x7F800000, LOWEST << 23)
        rounded = bits_of(tl.abs(x) + float_of(exponent + (DROPPED << 23)))
        code = (rounded + (exponent >> DROPPED) - (LOWEST << V.mantissa)) & 0x7F
        sign = (bits >> 24) & 0x80
        if V.bias % 2 == 0:  # in the fnuz types, -0 would mean NaN
            sign = tl.where(code == 0, 0, sign)
        return code | sign


@triton.jit
def from_fp8(codes, V: tl.constexpr):
    if V.native:
        return codes.to(tl.uint8).to(_fp8_type(V.bias), bitcast=True).to(tl.float32)
    else:
        magnitude = codes & 0x7F
        normal = (magnitude << (23 - V.mantissa)) + ((127 - V.bias) << 23)
        subnormal = bits_of(magnitude.to(tl.float32) * 2.0 ** (1 - V.bias - V.mantissa))
        bits = tl.where(magnitude < (1 << V.mantissa), subnormal, normal)
        if V.bias % 2 == 0:
            bits = tl.where(codes == 0x80, 0x7FC00000, bits)
        elif V.mantissa == 3:
            bits = tl.where(magnitude == 0x7F, 0x7FC00000, bits)
        else:
            bits = tl.where(magnitude >= 0x7C, bits | 0x7F800000, bits)
        return float_of(bits | ((codes >> 7) << 31))


@triton.jit
def scrambled(x):
    """Hashes uint32 values as rounding.py does."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def random_neighbour(x, counters, V: tl.constexpr):
    noise = ((scrambled(counters) >> 16).to(tl.float32) + 0.5) * 2.0**-16
    if V.bias == 0:
        magnitude = tl.floor(tl.abs(x) + noise)
    else:
        step = tl.maximum(bits_of(x) & 0x7F800000, (128 - V.bias) << 23) - (V.mantissa << 23)
        magnitude = tl.floor(tl.abs(x) * float_of((254 << 23) - step) + noise) * float_of(step)
    return float_of(bits_of(tl.minimum(magnitude, V.top)) | ((bits_of(x) >> 31) << 31))


@cache
def converts_exactly(device: torch.device, dtype: torch.dtype, backend: str) -> bool:
    """Returns whether the GPU's own conversion gives the reference's codes.

    The first call for a device and a type waits for a check on that device.
    """
    if dtype not in hardware.native_dtypes(device):
        return False
    software = Variant.of_codes(dtype, backend)._replace(groups=_CHECKED_RUNS, width=16)
    mismatches = torch.zeros(1, dtype=torch.int32, device=device)
    try:
        _count_mismatches[3 * 2**16 // (16 * _CHECKED_RUNS),](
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
