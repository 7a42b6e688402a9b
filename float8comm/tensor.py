"""A tensor stored as FP8 codes and scales."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchao.quantization import PerRow

from float8comm import _compat
from float8comm.codec import gathered
from float8comm.codec.blocks import EVEN, Blocks, block_of, grid_shape
from float8comm.format import (
    FP8_DTYPES,
    HIGH_PRECISION_DTYPES,
    WireFormat,
    check_compressible,
    is_storable,
)
from float8comm.hardware import wire_dtype

_SAVED_VERSION = 1
_DEFAULT_FORMAT = WireFormat(granularity=PerRow())


class MatmulMode(Enum):
    """How a matrix product treats the tensor."""

    DEQUANTIZED = auto()  # like any other operator, unless fp8_matmul gathered it
    SCALED = auto()  # by torch._scaled_mm, on a GPU that multiplies FP8
    EMULATED = auto()  # the same operands in fp32, on a CPU or with emulate=True


class Float8CommTensor(Tensor):
    """A tensor that is stored, and sent between ranks, as FP8 with fp32 scales.

    It reports the dtype that it was made from. Views, slices and collectives that only move data
    keep its bytes; other operations act on the dequantized values and return plain tensors.
    Make one with ``from_hp``.
    """

    # Set by the dispatch package, which holds the handlers.
    _dispatch: ClassVar[Callable[[Any, Sequence[Any], dict[str, Any]], Any]]

    _state: Blocks | Callable[[], Blocks]  # callable while a collective is producing it
    _read_only: bool  # a view whose scales are copies, or cover more than it does
    _matmul_mode: MatmulMode

    @staticmethod
    def from_hp(x: Tensor, format: WireFormat = _DEFAULT_FORMAT) -> "Float8CommTensor":
        """Rounds an fp32, bf16 or fp16 tensor. Gradients pass straight through.

        Args:
            x: the values.
            format: unrotated FP8, with nearest rounding.

        Raises:
            TypeError: ``x`` has another dtype, or is a DTensor.
            ValueError: the format cannot be stored.
        """
        check_compressible("x", x)
        if not isinstance(format, WireFormat):
            raise TypeError(
                f"format={format!r} is not a WireFormat; "
                "pass, for example, WireFormat(granularity=PerRow())"
            )
        if not is_storable(format):
            raise ValueError(
                f"a Float8CommTensor holds unrotated FP8 with nearest rounding, not {format}; "
                "pass that format to float8comm.distributed or Float8CommConfig"
            )
        if isinstance(x, Float8CommTensor):
            x = x.dequantize()
        elif isinstance(x, DTensor):
            raise TypeError("x is a DTensor; convert x.to_local(), then use DTensor.from_local")
        block = block_of(format.granularity, x.ndim)
        return _Quantize.apply(x, block, wire_dtype(format, x.device))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor of ``dtype``, which by default is the one this reports.

        Args:
            dtype: any floating-point type.

        Raises:
            TypeError: it is not one.
        """
        dtype = self.dtype if dtype is None else dtype
        if not dtype.is_floating_point:
            raise TypeError(f"cannot dequantize to {dtype}; pass a floating-point dtype")
        if dtype not in HIGH_PRECISION_DTYPES:
            return _Dequantize.apply(self, torch.float32).to(dtype)
        return _Dequantize.apply(self, dtype)

    @property
    def qdata(self) -> Tensor:
        """The FP8 codes, in this tensor's shape."""
        return self._blocks.qdata

    @property
    def scale(self) -> Tensor:
        """fp32, one for each block of ``qdata``, with as many dimensions."""
        return self._blocks.scale

    def wait(self) -> "Float8CommTensor":
        """Waits for the collective that returned this tensor, as any use of it does."""
        if callable(self._state):
            self._state = self._state()
        return self

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    @property
    def _blocks(self) -> Blocks:
        return self.wait()._state  # type: ignore[return-value]

    def __repr__(self) -> str:  # type: ignore[override]
        blocks = self._blocks
        has_values = not self.is_meta and not _compat.has_own_dispatch(blocks.qdata)
        text = f"shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
        text += f"qdata={blocks.qdata.dtype}, scales={tuple(blocks.scale.shape)}"
        if self.requires_grad:
            text += ", requires_grad=True"
        if has_values:
            text += f",\n{blocks.dequantize(self.dtype)}"
        return f"Float8CommTensor({text})"

    def __new__(
        cls,
        state: Blocks | Callable[[], Blocks],
        dtype: torch.dtype,
        *,
        _like: Tensor | None = None,
        _device: torch.device | None = None,
        _read_only: bool = False,
        _matmul_mode: MatmulMode = MatmulMode.DEQUANTIZED,
    ) -> "Float8CommTensor":
        like = state.qdata if isinstance(state, Blocks) and _like is None else _like
        assert like is not None
        self = _compat.make_wrapper(cls, like, dtype, _device or like.device)
        self._state, self._read_only, self._matmul_mode = state, _read_only, _matmul_mode
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Not public: use ``from_hp``."""

    __torch_function__ = _compat.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, _compat.OUTER_SUBCLASSES) for kind in types):
            return NotImplemented
        return cls._dispatch(op, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        _, _, block, block_size_may_differ = self._blocks
        return ["qdata", "scale"], (
            block,
            block_size_may_differ,
            self.dtype,
            self._read_only,
            self._matmul_mode,
        )

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> "Float8CommTensor":
        block, block_size_may_differ, dtype, read_only, mode = context
        blocks = Blocks(inner["qdata"], inner["scale"], block, block_size_may_differ)
        return Float8CommTensor(blocks, dtype, _read_only=read_only, _matmul_mode=mode)

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuild, (
            _SAVED_VERSION,
            *self._blocks,
            self.dtype,
            self.requires_grad,
            is_parameter,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied; detach it")
        _, (version, *_, dtype, requires_grad, is_parameter) = self.__reduce_ex__(None)
        return _rebuild(version, *self._blocks.cloned(), dtype, requires_grad, is_parameter)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
        """For a model that has not been through ``quantize_``, which sets hooks of its own."""
        if "_sharded_as" not in vars(self):
            self._sharded_as = _compat.parameter_holding(self)
        return gathered.inputs(self._blocks, self._sharded_as, mesh.size())

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        blocks = gathered.assemble(outputs, metadata, out)
        return None if blocks is None else (Float8CommTensor(blocks, dtype), ())


@torch.compiler.allow_in_graph
class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Float8CommTensor(Blocks.quantize(x, block, dtype), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.dequantize() if isinstance(grad, Float8CommTensor) else grad, None, None


@torch.compiler.allow_in_graph
class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Float8CommTensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return x._blocks.dequantize(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


def _rebuild(version: int, *saved: Any) -> Tensor:
    """Saved files name this function, so it keeps its name and place."""
    if version != _SAVED_VERSION:
        raise ValueError(
            f"this Float8CommTensor was saved in format {version!r}, and this float8comm reads "
            f"format {_SAVED_VERSION}; upgrade float8comm"
        )
    qdata, scale, block, block_size_may_differ, dtype, requires_grad, is_parameter = saved
    if not (
        isinstance(qdata, Tensor)
        and isinstance(scale, Tensor)
        and qdata.dtype in FP8_DTYPES
        and scale.dtype == torch.float32
        and dtype in HIGH_PRECISION_DTYPES
        and scale.device == qdata.device
        and isinstance(block, tuple)
        and len(block) == qdata.ndim == scale.ndim
        and all(map(_fits, qdata.shape, scale.shape, block))
    ):
        raise ValueError(
            f"the saved Float8CommTensor is damaged: its codes ({_describe(qdata)}), scales "
            f"({_describe(scale)}), block size {block} and dtype {dtype} do not fit together"
        )
    tensor = Float8CommTensor(
        Blocks(qdata, scale, tuple(block), bool(block_size_may_differ)), dtype
    )
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _fits(size: int, count: int, block: object) -> bool:
    if type(block) is not int or block < 0:
        return False
    if block == EVEN:
        return count == 1 or (0 < count <= size and size % count == 0)
    return [count] == grid_shape([size], [block])


def _describe(value: object) -> str:
    return f"{value.dtype}, {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


torch.serialization.add_safe_globals([_rebuild])
