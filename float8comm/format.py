"""How numbers are written on the wire."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import TypeAlias, TypeGuard

import torch
from torchao.quantization import PerBlock, PerGroup, PerRow, PerTensor

Granularity: TypeAlias = PerTensor | PerRow | PerGroup | PerBlock

FP8_DTYPES = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
_LARGEST_CODES = {torch.int8: 127.0, INT4: 7.0, E2M1: 6.0, E8M0: 448.0}
WIRE_DTYPES = (*FP8_DTYPES, torch.int8, INT4)  # those that have fp32 scales
_NAMED_DTYPES = {str(dtype): dtype for dtype in (*WIRE_DTYPES, torch.bfloat16)}
# The kernels know MXFP8 by its scales' dtype and NVFP4 by its codes'. Here are their groups.
MICRO_GROUPS = {E8M0: 32, E2M1: 16}
HIGH_PRECISION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LARGEST_ROTATION = 4096  # as in codec/csrc/codec.h
LARGEST_BLOCK = 256  # along each side, since one GPU thread block holds it


@dataclass(frozen=True)
class WireFormat:
    """A narrow type, and how many elements share one scale.

    Args:
        dtype: one of the four FP8 types, ``torch.int8`` or ``torch.int4``. ``None`` is the device's
            own e4m3: ``float8_e4m3fnuz`` on MI300 and ``float8_e4m3fn`` elsewhere. NVFP4 has
            ``float4_e2m1fn_x2``. ``torch.bfloat16`` has no scales and takes no other option. It
            halves fp32 values, and leaves 16-bit ones to the backend's own collective.
        granularity: ``PerTensor()``, ``PerRow()``, ``PerGroup(size)`` or, for weights,
            ``PerBlock([rows, columns])``. A row runs along the last dimension. A group is ``size``
            neighbours in a row, and a block is a tile of the last two dimensions. Those at the
            edges may be short. An fp32 scale costs four bytes.
        rounding: ``"nearest"``, with ties to even, or ``"stochastic"``, which is unbiased and has
            twice the squared error.
        rotate: spread each group's outliers with a Hadamard rotation before rounding, which helps
            the integer types. It needs ``PerGroup`` of a power of two, pads a short group, and
            keeps zeros exact only in an all-zero group.
        scale_dtype: ``torch.float32``, except in ``float8comm.MXFP8`` and ``float8comm.NVFP4``.

    Raises:
        TypeError: the granularity is none of those, or ``rotate`` is not a bool.
        ValueError: the dtype, group size or rounding is unknown, or the options cannot go together.
    """

    dtype: torch.dtype | None = None
    # A factory, since the compiler cannot trace the constructor with an object as its default.
    granularity: Granularity = field(default_factory=lambda: PerGroup(128))
    _: KW_ONLY
    rounding: str = "nearest"
    rotate: bool = False
    scale_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.scale_dtype != torch.float32 or self.dtype == E2M1:
            return _check_microscaled(self)
        if self.dtype == torch.bfloat16:
            return _check_unscaled(self)
        if self.dtype is not None and self.dtype not in WIRE_DTYPES:
            raise ValueError(
                f"dtype={self.dtype!r} is not a wire type; use one of "
                f"{', '.join(_NAMED_DTYPES)}, or None for the device's own e4m3"
            )
        _check_granularity(self.granularity)
        if isinstance(self.granularity, PerBlock):
            # torchao's JSON takes no tuples.
            object.__setattr__(self, "granularity", PerBlock(list(self.granularity.block_size)))
            if self.dtype == INT4 or self.rounding != "nearest":
                raise ValueError(f"{self.granularity} needs an 8-bit dtype and nearest rounding")
        if self.rounding not in ("nearest", "stochastic"):
            raise ValueError(f"unknown rounding {self.rounding!r}; use 'nearest' or 'stochastic'")
        check_flags(rotate=self.rotate)
        size = getattr(self.granularity, "group_size", 0)
        if self.rotate and (not 0 < size <= LARGEST_ROTATION or size & (size - 1)):
            raise ValueError(
                f"rotate=True cannot work with {self.granularity!r}; use PerGroup of a power of "
                f"two up to {LARGEST_ROTATION}, such as PerGroup(128)"
            )
        return None

    def __hash__(self) -> int:
        return hash((self.dtype, type(self.granularity), self.rounding, self.rotate))


def _check_unscaled(format: WireFormat) -> None:
    if (format.granularity, format.rounding, format.rotate) != (PerGroup(128), "nearest", False):
        raise ValueError(
            "torch.bfloat16 has no scales, so it takes no granularity or scaling policy, and it is "
            "neither rotated nor rounded stochastically; use WireFormat(torch.bfloat16) as it is"
        )


def _check_microscaled(format: WireFormat) -> None:
    parts = format.dtype, format.granularity, format.scale_dtype
    known = (torch.float8_e4m3fn, PerGroup(32), E8M0), (E2M1, PerGroup(16), torch.float8_e4m3fn)
    if parts not in known or format.rounding != "nearest" or format.rotate is not False:
        raise ValueError(
            f"{format} is not supported: torch.float4_e2m1fn_x2 and scales other than fp32 exist "
            "only as float8comm.MXFP8 and float8comm.NVFP4, with nearest rounding and no rotation"
        )


MXFP8 = WireFormat(torch.float8_e4m3fn, PerGroup(32), scale_dtype=E8M0)
NVFP4 = WireFormat(E2M1, PerGroup(16), scale_dtype=torch.float8_e4m3fn)
_MICROSCALED = {"MXFP8": MXFP8, "NVFP4": NVFP4}
_BY_TOKENS = " by tokens"


@dataclass(frozen=True)
class TokenFormat(WireFormat):
    """A format for activations, in which each row starts its own scale groups.

    A scale that tokens shared would let a later one change an earlier one, and a model can learn to
    read that.
    """

    flat_width: int = 0  # if not 0, a one-dimensional tensor counts as rows of this width

    __hash__ = WireFormat.__hash__

    def width_of(self, shape: Sequence[int]) -> int:
        return shape[-1] if len(shape) > 1 else self.flat_width


@cache
def for_tokens(format: WireFormat, flat_width: int = 0) -> WireFormat:
    """Returns the format's ``TokenFormat``, unless it has no scales, or asks for only one."""
    if format.dtype == torch.bfloat16 or isinstance(format.granularity, PerTensor):
        return format
    return TokenFormat(**vars(format), flat_width=flat_width)


def narrows(format: WireFormat | None, dtype: torch.dtype | None) -> TypeGuard[WireFormat]:
    """Returns whether there is a format, and values of this dtype are not as narrow already."""
    return format is not None and not (
        format.dtype is torch.bfloat16 and dtype in (torch.bfloat16, torch.float16)
    )


def check_model(model: object, name: str = "model") -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(model).__name__}")


def check_flags(**flags: object) -> None:
    """Refuses what is only truthy, such as the text ``"false"`` from a command line."""
    for name, value in flags.items():
        if not isinstance(value, int) or value not in (False, True):
            raise TypeError(f"{name}={value!r} must be True or False")


def largest_code(dtype: torch.dtype) -> float:
    return _LARGEST_CODES.get(dtype) or torch.finfo(dtype).max


def stored_dtypes(wire_dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtypes of a ``Float8CommTensor``'s codes and scales.

    MXFP8's scales are held as bytes, since few operators and compilers take their own dtype.
    """
    return (torch.float8_e4m3fn, torch.uint8) if wire_dtype == E8M0 else (wire_dtype, torch.float32)


def is_storable(format: WireFormat) -> bool:
    """Returns whether a ``Float8CommTensor`` can hold it."""
    return (
        format.dtype in (None, *FP8_DTYPES) and format.rounding == "nearest" and not format.rotate
    )


def _check_granularity(granularity: object) -> None:
    if not isinstance(granularity, Granularity):
        raise TypeError(
            f"unknown granularity {granularity!r}; use PerTensor(), PerRow(), PerGroup(size) or "
            "PerBlock([rows, columns])"
        )
    if isinstance(granularity, PerRow) and granularity.dim != -1:
        raise ValueError(
            f"{granularity!r} is not supported: rows run along the last dimension; "
            "use PerRow(), and transpose the tensor if you need columns"
        )
    if isinstance(granularity, PerGroup):
        size = granularity.group_size
        if type(size) is not int or size < 1:
            raise ValueError(
                f"group size {size!r} is not a positive integer; use, for example, PerGroup(128)"
            )
    if isinstance(granularity, PerBlock):
        sizes = granularity.block_size
        if len(sizes) != 2 or any(
            type(size) is not int or not 0 < size <= LARGEST_BLOCK for size in sizes
        ):
            raise ValueError(
                f"block size {sizes!r} is not two integers from 1 to {LARGEST_BLOCK}; use, for "
                "example, PerBlock([128, 128])"
            )


def describe(format: WireFormat | None) -> str:
    """Returns a format's name for people, such as ``float8_e4m3 per row``."""
    if format is None:
        return "exact"
    if format.dtype == torch.bfloat16:
        return "bfloat16"
    if format.scale_dtype != torch.float32:
        return name_of(format)
    granularity = format.granularity
    sizes = getattr(granularity, "block_size", [getattr(granularity, "group_size", 0)])
    per = "x".join(map(str, sizes)) if sizes[0] else type(granularity).__name__[3:].lower()
    words = [str(format.dtype or "float8_e4m3").removeprefix("torch."), "per", per]
    words += ["rotated"] * format.rotate + ["stochastic"] * (format.rounding == "stochastic")
    return " ".join(words)


def name_of(format: WireFormat | None) -> str:
    """Returns a format as a string, which a custom operator can take."""
    if format is None:
        return ""
    if format.scale_dtype != torch.float32:
        return "MXFP8" if format.scale_dtype == E8M0 else "NVFP4"
    granularity = format.granularity
    per = "row" if isinstance(granularity, PerRow) else "tensor"
    if isinstance(granularity, PerGroup):
        per = f"{granularity.group_size}"
    return f"{format.dtype} {per} {format.rounding} {format.rotate}"


def by_tokens(name: str) -> str:
    """Returns the name of a named format's ``TokenFormat``."""
    return name and name + _BY_TOKENS


@cache
def format_named(name: str) -> WireFormat | None:
    if name.endswith(_BY_TOKENS):
        format = format_named(name.removesuffix(_BY_TOKENS))
        return format and for_tokens(format)
    if not name or name in _MICROSCALED:
        return _MICROSCALED.get(name)
    dtype, per, rounding, rotate = name.split()
    granularity = PerGroup(int(per)) if per.isdigit() else PerRow() if per == "row" else PerTensor()
    known = _NAMED_DTYPES.get(dtype)
    return WireFormat(known, granularity, rounding=rounding, rotate=rotate == "True")


def check_format(name: str, format: object, *, is_for_weights: bool = False) -> None:
    """Refuses an argument that is neither a ``WireFormat`` nor ``None``."""
    if format is None:
        return
    if not isinstance(format, WireFormat):
        raise TypeError(
            f"{name}={format!r} is not a WireFormat; pass, for example, "
            "WireFormat(torch.float8_e4m3fn, PerRow()), or None for no compression"
        )
    if type(format.granularity) is PerBlock and not is_for_weights:
        raise ValueError(
            f"{name} cannot have {format.granularity}, which is for weights; use PerGroup"
        )


def refuse_wide(name: str, dtype: torch.dtype) -> None:
    """Refuses fp64 and complex, where integers pass exact but no gradient may do so unasked."""
    if dtype == torch.float64 or dtype.is_complex:
        raise TypeError(
            f"{name} has dtype {dtype}, which cannot be compressed; "
            "cast it to float32, bfloat16 or float16, or set its format to None"
        )


def check_compressible(name: str, tensor: object) -> None:
    """Refuses anything but a dense fp32, bf16 or fp16 tensor."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, which cannot be compressed; "
            "cast it to float32, bfloat16 or float16, or leave it uncompressed"
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; make it dense with to_dense()")


torch.serialization.add_safe_globals([WireFormat, PerTensor, PerRow, PerGroup, PerBlock])
