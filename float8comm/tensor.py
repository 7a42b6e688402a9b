"""A tensor stored as FP8 codes and scales. The ``dispatch`` package fills its table of handlers."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchao.quantization import Float8Tensor, PerRow

from float8comm import _compat
from float8comm.blocks import Blocks, block_of, deferred, foreign, gathered, grids, has_groups
from float8comm.format import (
    E8M0,
    FP8_DTYPES,
    HIGH_PRECISION_DTYPES,
    WireFormat,
    check_compressible,
    is_storable,
    stored_dtypes,
)
from float8comm.hardware import wire_dtype

if TYPE_CHECKING:  # it is a prototype of torchao's, so only a conversion imports it
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

_SAVED_VERSION = 2  # 1 has FP8 codes, where 2 has their bytes and, at the end, their dtype
_DEFAULT_FORMAT = WireFormat(granularity=PerRow())
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_HANDLERS: dict[str, tuple[Callable[..., Any], int]] = {}
_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def handles(*names: str, operand: int = 0) -> Callable[[_Handler], _Handler]:
    """Registers a handler, which takes the operator's arguments.

    Operators go by name, as some exist only in some versions. The handler is called if the argument
    at ``operand`` is the subclass or a list, and may decline by returning ``NotImplemented``.
    """

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(names, (handler, operand)))
        return handler

    return register


class MatmulMode(Enum):
    """How a matrix product treats the tensor."""

    DEQUANTIZED = auto()  # like any other operator, unless fp8_matmul gathered it
    SCALED = auto()  # by torch._scaled_mm, on a GPU that multiplies FP8
    EMULATED = auto()  # the same operands in fp32, on a CPU or with emulate=True


class Float8CommTensor(Tensor):
    """A tensor that is stored, and sent between ranks, as FP8 with fp32 scales, or as MXFP8.

    It reports the dtype that it was made from. Views, slices and collectives that only move data
    keep its bytes; other operations act on the dequantized values and return plain tensors.
    Make one with ``from_hp``, ``from_qdata`` or ``from_torchao``.

    A write rounds the new values, and every view sees it; a write that cannot do so raises.
    """

    _state: deferred.State  # the codes and scales, or how to get them; read it through _blocks
    # A view whose scales are copies, or cover more than it does. Of a collective's result, that is
    # known only after wait().
    _read_only: bool
    _matmul_mode: MatmulMode
    _last_copies: dict[str, Tensor]  # of codes and scales, once such a view has given them out

    @staticmethod
    def from_hp(x: Tensor, format: WireFormat = _DEFAULT_FORMAT) -> "Float8CommTensor":
        """Rounds an fp32, bf16 or fp16 tensor. Gradients pass straight through.

        Args:
            x: the values.
            format: unrotated FP8 with nearest rounding, or ``MXFP8``.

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

    @staticmethod
    def from_qdata(
        qdata: Tensor, scale: Tensor, *, dtype: torch.dtype, block_size: Sequence[int] | None = None
    ) -> "Float8CommTensor":
        """Wraps existing codes and scales, without copying. A value is its code times its scale.

        Args:
            qdata: FP8 codes.
            scale: fp32, one for each block, with as many dimensions as ``qdata``; or just one.
                For e4m3fn codes it may be ``float8_e8m0fnu``, as in MXFP8.
            dtype: the one to report: fp32, bf16 or fp16.
            block_size: of the last dimensions, where those at the edges may be short. It is needed
                only if the shapes leave it in doubt, as 200 rows with 2 scales do.

        Raises:
            TypeError: an argument has the wrong type or dtype.
            ValueError: the shapes do not fit together, or need ``block_size``.
        """
        for name, tensor in ("qdata", qdata), ("scale", scale):
            if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor | Float8CommTensor):
                raise TypeError(f"{name} must be a plain tensor, got {type(tensor).__name__}")
        if dtype not in HIGH_PRECISION_DTYPES:
            raise TypeError(f"dtype={dtype!r} must be torch.float32, bfloat16 or float16")
        blocks = foreign.blocks_from(qdata.detach(), scale.detach(), block_size)
        read_only = _is_expanded(qdata) or _is_expanded(scale)
        return Float8CommTensor(blocks, dtype, _read_only=read_only)

    @staticmethod
    def from_torchao(t: "Float8Tensor | MXTensor") -> "Float8CommTensor":
        """Shares the codes and scales of a tensor of torchao's, but not its matmul settings.

        Args:
            t: a ``Float8Tensor`` of any granularity, or an ``MXTensor`` in MXFP8. Swizzled scales
                are copied.

        Raises:
            TypeError: it is neither.
            ValueError: its codes and scales do not fit together, or are another MX format.
        """
        if not isinstance(t, Float8Tensor):
            return Float8CommTensor(foreign.blocks_of_mx(t), t.dtype)
        block = foreign.block_size_of(t)
        return Float8CommTensor.from_qdata(t.qdata, t.scale, dtype=t.dtype, block_size=block)

    def to_torchao(self) -> "Float8Tensor | MXTensor":
        """Shares the codes and scales with a ``Float8Tensor``, or for MXFP8 an ``MXTensor``.

        Raises:
            ValueError: the last block is short, or a slice has cut MXFP8's blocks. torchao would
                read either wrongly.
        """
        return foreign.torchao_tensor(self._unshared_blocks(), self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a plain tensor of ``dtype``, which by default is the one this reports.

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
        """The FP8 codes, in this tensor's shape. They are a copy wherever ``scale`` has to be."""
        return self._handed_out("qdata")

    @property
    def scale(self) -> Tensor:
        """The scale of each block of ``qdata``, with as many dimensions: fp32, or MXFP8's e8m0."""
        scale = self._stored_scale
        return scale.view(E8M0) if scale.dtype == torch.uint8 else scale

    @property
    def _stored_scale(self) -> Tensor:
        return self._handed_out("scale")

    def _handed_out(self, name: str) -> Tensor:
        tensor = getattr(self._blocks, name)
        if isinstance(self._state, deferred.Replayed):
            with _compat.mode_for(tensor):
                tensor = tensor.clone() if name == "qdata" else tensor
            # The compiler's guards take two tensors for one if the second reuses the first's id.
            vars(self).setdefault("_last_copies", {})[name] = tensor
        return tensor

    def wait(self) -> "Float8CommTensor":
        """Waits for the collective that returned this tensor, as any use of it does."""
        self._state, is_read_only = deferred.awaited(self._state)
        self._read_only |= is_read_only
        return self

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        """Takes on another tensor's values. PyTorch's setter would keep the old codes."""
        if not isinstance(new, Float8CommTensor):
            new = self._rounded_alike(new)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._state, self._read_only = new._state, new._read_only
        vars(self).pop("_sharded_as", None)

    def share_memory_(self) -> "Float8CommTensor":
        if isinstance(self.wait()._state, deferred.Replayed):
            raise RuntimeError(
                "this view of a Float8CommTensor has no scales of its own to share; "
                "share its base, or a clone"
            )
        self.qdata.share_memory_()
        self.scale.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.qdata.is_shared() and self.scale.is_shared()

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "a Float8CommTensor keeps codes and scales, and no memory that holds its values; to "
            "save a model with safetensors or save_pretrained, call float8comm.dequantize_(model) "
            "first, and otherwise use the tensor's dequantize()"
        )

    # These bypass dispatch, and would follow a null pointer. safetensors ends up in storage().
    storage = apply_ = map2_ = __dlpack__ = _refuse_memory

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    @property
    def _blocks(self) -> Blocks:
        state = self._state
        return state if isinstance(state, Blocks) else deferred.current(self.wait()._state)

    def _unshared_blocks(self) -> Blocks:
        """Returns codes and scales for a writable tensor, which may share no part of a block."""
        blocks = self._blocks
        return blocks.cloned() if self._read_only else blocks

    def _rounded_alike(self, new: Tensor) -> "Float8CommTensor":
        is_plain = isinstance(new, Tensor) and not isinstance(new, DTensor)
        if not is_plain or new.dtype not in HIGH_PRECISION_DTYPES:
            raise TypeError(
                f"a Float8CommTensor cannot take on a {type(new).__name__} of dtype "
                f"{getattr(new, 'dtype', None)}, only a plain fp32, bf16 or fp16 tensor; if it is "
                "a stored weight, call float8comm.dequantize_(model) first"
            )
        old = self._blocks
        block = (*[1] * new.ndim, *old.extents())[self.ndim :]
        blocks = Blocks.quantize(new, block, old.wire_dtype, grids.round_once)
        blocks = blocks._replace(block_size_may_differ=old.block_size_may_differ)
        return Float8CommTensor(blocks, new.dtype)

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
        state: deferred.State,
        dtype: torch.dtype,
        *,
        _like: Tensor | None = None,
        _device: torch.device | None = None,
        _read_only: bool = False,
        _matmul_mode: MatmulMode = MatmulMode.DEQUANTIZED,
    ) -> "Float8CommTensor":
        codes = state.qdata if isinstance(state, Blocks) else _like
        assert codes is not None
        like = codes if _like is None else _like
        self = _compat.make_wrapper(cls, like, dtype, _device or codes.device)
        self._state, self._read_only, self._matmul_mode = state, _read_only, _matmul_mode
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Is not public. Use ``from_hp`` or ``from_qdata``."""

    __torch_function__ = _compat.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, _compat.OUTER_SUBCLASSES) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        handler, operand = _HANDLERS.get(op.name(), (None, 0))
        # Inference mode and calls below autograd skip the step that turns reshape into a view.
        if handler is None and _compat.is_composite(op):
            return op.decompose(*args, **kwargs)
        result = NotImplemented
        if handler and isinstance(args[operand], (cls, list)):
            result = handler(*args, **kwargs)
        return _on_values(op, args, kwargs) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = self._blocks[2:], self.dtype, self._read_only, self._matmul_mode
        return ["qdata", "_stored_scale"], context

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> "Float8CommTensor":
        layout, dtype, read_only, mode = context
        blocks, like = Blocks(inner["qdata"], inner["_stored_scale"], *layout), None
        # Its codes may be a copy with other strides, as the compiler makes of an empty tensor.
        if stride is not None and (read_only or tuple(stride) != blocks.qdata.stride()):
            like = torch.empty_strided(size, stride, device="meta")
        return Float8CommTensor(blocks, dtype, _like=like, _read_only=read_only, _matmul_mode=mode)

    def __reduce_ex__(self, protocol: Any) -> Any:
        qdata, *rest = self._unshared_blocks()
        codes = qdata.view(torch.uint8)  # pickle, unlike torch.load, cannot open an FP8 tensor
        autograd = self.requires_grad, isinstance(self, torch.nn.Parameter)
        return _rebuild, (_SAVED_VERSION, codes, *rest, self.dtype, *autograd, qdata.dtype)

    def __copy__(self) -> Tensor:
        return _leaf(self.detach(), self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied; detach it")
        copy = Float8CommTensor(self._blocks.cloned(), self.dtype)
        return _leaf(copy, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
        """Gives FSDP2 the codes and scales, in a model that has not been through ``quantize_``."""
        if "_sharded_as" not in vars(self):
            self._sharded_as = _compat.parameter_holding(self)
        return gathered.inputs(self._blocks, self._sharded_as, mesh.size())

    @staticmethod
    def fsdp_post_all_gather(
        outputs: Sequence[Tensor],
        metadata: Any,
        dtype: torch.dtype,
        *,
        out: Any = None,
        mode: MatmulMode = MatmulMode.DEQUANTIZED,
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        blocks = gathered.assemble(outputs, metadata, out)
        return None if blocks is None else (Float8CommTensor(blocks, dtype, _matmul_mode=mode), ())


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


def _on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator that no handler takes on the dequantized values."""
    # On a dequantized copy, these would send full precision or quietly change nothing.
    if op.namespace in _COLLECTIVE_NAMESPACES:
        raise NotImplementedError(
            f"{op} does not support these Float8CommTensor arguments; use a functional "
            "collective, or call float8comm.distributed on the dequantized tensor"
        )
    written = _compat.tree_leaves(_compat.written_arguments(op, args, kwargs))
    if any(isinstance(tensor, Float8CommTensor) for tensor in written):
        raise NotImplementedError(
            f"{op} cannot change a Float8CommTensor in place; compute the result out of place "
            "and use copy_, or if it is a stored weight, call float8comm.dequantize_(model) first"
        )
    if op.is_view and isinstance(args[0], Float8CommTensor):
        raise NotImplementedError(
            f"{op} cannot make this view of a Float8CommTensor; call it on dequantize()"
        )
    args, kwargs = _compat.tree_map_only(Float8CommTensor, dequantized, (args, kwargs))
    return op(*args, **kwargs)


def dequantized(x: Tensor) -> Tensor:
    """Returns any tensor's plain values. Unlike ``x.dequantize()``, it works below autograd."""
    return x._blocks.dequantize(x.dtype) if isinstance(x, Float8CommTensor) else x


def _leaf(x: Tensor, requires_grad: bool, is_parameter: bool) -> Tensor:
    return torch.nn.Parameter(x, requires_grad) if is_parameter else x.requires_grad_(requires_grad)


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and tensor.size(dim) > 1 for dim, stride in enumerate(tensor.stride()))


def _rebuild(version: int, *saved: Any) -> Tensor:
    """Rebuilds a saved tensor. Saved files name this function, so it keeps its name and place."""
    if version not in (1, _SAVED_VERSION):
        raise ValueError(
            f"this Float8CommTensor was saved in format {version!r}, and this float8comm reads "
            f"formats up to {_SAVED_VERSION}; upgrade float8comm"
        )
    qdata, scale, block, block_size_may_differ, dtype, requires_grad, is_parameter = saved[:7]
    if version > 1 and getattr(qdata, "dtype", None) == torch.uint8 and saved[7] in FP8_DTYPES:
        qdata = qdata.view(saved[7])
    if not (
        isinstance(qdata, Tensor)
        and isinstance(scale, Tensor)
        and (qdata.dtype, scale.dtype) in map(stored_dtypes, (*FP8_DTYPES, E8M0))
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
    block_size_may_differ = bool(block_size_may_differ) or has_groups(block)
    tensor = Float8CommTensor(Blocks(qdata, scale, block, block_size_may_differ), dtype)
    return _leaf(tensor, requires_grad, is_parameter)


def _fits(size: int, count: int, block: object) -> bool:
    if type(block) is not int or block < 0:
        return False
    if block == grids.INFER_BLOCK_SIZE:
        return count == 1 or (0 < count <= size and size % count == 0)
    return foreign.fits([size], [count], [block])


def _describe(value: object) -> str:
    return f"{value.dtype}, {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


torch.serialization.add_safe_globals([_rebuild])
