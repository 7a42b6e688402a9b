"""What an encoding depends on, beside its values and its layout."""

from typing import NamedTuple, TypeVar

from torch import Tensor

_Int = TypeVar("_Int", int, Tensor)
_LOW_32 = 0xFFFFFFFF

# A tensor under a limit repeats its one scale for each this many elements. It can then be encoded
# in one pass and in chunks, and a NaN still has a scale to show in.
LIMITED_GROUP = 4096


class AmaxState(NamedTuple):
    """Maxima to scale by in place of the groups' own, and what was seen. Indexed by ``key``."""

    limit: Tensor  # fp32; 0 leaves a segment's scales to its groups
    amax: Tensor  # fp32, raised to the largest magnitude in any finite group
    saturated: Tensor  # int64, increased by the elements of finite groups beyond the limit


class Rounding(NamedTuple):
    seed: int = 0  # 32 bits, for stochastic segments
    limits: AmaxState | None = None


DEFAULT_ROUNDING = Rounding()


def scrambled(x: _Int) -> _Int:
    """Hashes int64 tensors to 32 bits, with the constants of Chris Wellons's lowbias32."""
    x = x & _LOW_32
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_32
    x = (x ^ (x >> 15)) * (0x846CA68B - (1 << 32)) & _LOW_32  # the same product, within int64
    return x ^ (x >> 16)


def seed_from(*numbers: int) -> int:
    seed = 0
    for number in numbers:
        seed = scrambled(scrambled(seed + 1 + (number >> 32)) + number)
    return seed
