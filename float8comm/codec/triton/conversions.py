"""Between fp32 and each type, in Triton.

Without ``HARDWARE`` these use integer operations, which every GPU and the interpreter have.
"""

import triton
import triton.language as tl


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def product(x, factor, PTX: tl.constexpr):
    """Multiplies, with a rounding of its own.

    For sm100, some assemblers fuse a paired multiply with a later add.
    """
    if PTX:
        return tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, factor], tl.float32, True, 1
        )
    else:
        return x * factor


@triton.jit
def load_values(pointers, mask, TYPE: tl.constexpr):
    """Loads values.

    bf16 is addressed as int16. So is "bits16", which a store gives back unchanged.
    """
    loaded = tl.load(pointers, mask, other=0)
    if TYPE == "bfloat16" or TYPE == "bits16":
        return float_of(loaded.to(tl.int32) << 16)
    else:
        return loaded.to(tl.float32)


@triton.jit
def store_values(pointers, x, mask, TYPE: tl.constexpr, HARDWARE: tl.constexpr):
    if TYPE == "bits16":
        narrow = (bits_of(x) >> 16).to(tl.int16)
    elif TYPE != "bfloat16":
        narrow = x.to(pointers.dtype.element_ty)
    elif HARDWARE:
        narrow = x.to(tl.bfloat16).to(tl.int16, bitcast=True)
    else:
        bits = bits_of(x)
        narrow = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    tl.store(pointers, narrow, mask)


@triton.jit
def nearest_codes(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, NATIVE: tl.constexpr):
    """Rounds values within the type's range to uint8 codes. An integer type has no ``BIAS``."""
    if NATIVE is not None:
        return x.to(NATIVE).to(tl.uint8, bitcast=True)
    elif BIAS == 0:
        return bits_of(x + 12582912.0).to(tl.uint8)  # 1.5 * 2**23 leaves no room for a fraction
    else:
        # Adding a power of two whose last place is the code's lets the FPU round, ties to even.
        DROPPED: tl.constexpr = 23 - MANTISSA
        LOWEST: tl.constexpr = 128 - BIAS
        bits = bits_of(x)
        exponent = tl.maximum(bits & 0x7F800000, LOWEST << 23)
        rounded = bits_of(tl.abs(x) + float_of(exponent + (DROPPED << 23)))
        code = (rounded + (exponent >> DROPPED) - (LOWEST << MANTISSA)) & 0x7F
        sign = (bits >> 24) & 0x80
        if BIAS % 2 == 0:  # in the fnuz types, -0 would mean NaN
            sign = tl.where(code == 0, 0, sign)
        return (code | sign).to(tl.uint8)


@triton.jit
def values_of(codes, MANTISSA: tl.constexpr, BIAS: tl.constexpr, NATIVE: tl.constexpr):
    if NATIVE is not None:
        return codes.to(NATIVE, bitcast=True).to(tl.float32)
    elif BIAS == 0:
        return codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        wide = codes.to(tl.int32)
        magnitude = wide & 0x7F
        normal = (magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23)
        subnormal = bits_of(magnitude.to(tl.float32) * 2.0 ** (1 - BIAS - MANTISSA))
        bits = tl.where(magnitude < (1 << MANTISSA), subnormal, normal)
        if BIAS % 2 == 0:
            bits = tl.where(wide == 0x80, 0x7FC00000, bits)
        elif MANTISSA == 3:
            bits = tl.where(magnitude == 0x7F, 0x7FC00000, bits)
        else:
            bits = tl.where(magnitude >= 0x7C, bits | 0x7F800000, bits)
        return float_of(bits | ((wide >> 7) << 31))


@triton.jit
def scrambled(x):
    """Hashes uint32 values as rounding.py does."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def random_neighbour(x, counters, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr):
    noise = ((scrambled(counters) >> 16).to(tl.float32) + 0.5) * 2.0**-16
    if BIAS == 0:
        magnitude = tl.floor(tl.abs(x) + noise)
    else:
        step = tl.maximum(bits_of(x) & 0x7F800000, (128 - BIAS) << 23) - (MANTISSA << 23)
        magnitude = tl.floor(tl.abs(x) * float_of((254 << 23) - step) + noise) * float_of(step)
    return float_of(bits_of(tl.minimum(magnitude, TOP)) | ((bits_of(x) >> 31) << 31))


@triton.jit
def rotation_signs(WIDTH: tl.constexpr):
    index = tl.arange(0, WIDTH)[None, :]
    pairs = index & (index >> 1)
    for level in tl.static_range(4):
        pairs = pairs ^ (pairs >> (8 >> level))
    return 1.0 - 2.0 * (pairs & 1).to(tl.float32)


@triton.jit
def hadamard(x, LEVELS: tl.constexpr):
    """Rotates along the rows.

    Each level pairs the columns that differ in one bit, and moves none.
    """
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    for level in tl.static_range(LEVELS):
        pairs = bits_of(x).reshape(ROWS * WIDTH >> (level + 1), 2, 1 << level)
        # A pair's xor, xored with one member, is the other: a shuffle with no change of layout.
        other = float_of(pairs ^ tl.xor_sum(pairs, 1, keep_dims=True))
        is_second = tl.arange(0, 2)[None, :, None] == 1
        x = tl.where(is_second, other - float_of(pairs), float_of(pairs) + other)
        x = x.reshape(ROWS, WIDTH)
    return x
