"""PyTorch's tensor-parallel styles, with compressed activations and gradients."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from float8comm import _compat
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.functional import move
from float8comm.format import WireFormat, check_format, name_of, refuse_wide

_Layouts = tuple[Placement, ...]


class _Compressed:
    def __init__(
        self,
        *,
        gather_format: WireFormat | None = DEFAULT_FORMAT,
        reduce_format: WireFormat | None = DEFAULT_FORMAT,
        **options: Any,
    ) -> None:
        check_format("gather_format", gather_format)
        check_format("reduce_format", reduce_format)
        super().__init__(**options)
        self.gather_format, self.reduce_format = gather_format, reduce_format

    def _check_module(self, module: nn.Module) -> None:
        if self.gather_format or self.reduce_format:
            for name, parameter in module.named_parameters():
                refuse_wide(f"{type(module).__name__}.{name}", parameter.dtype)

    def _moved(self, x: DTensor, layouts: _Layouts) -> DTensor:
        if not x.is_floating_point():  # token ids
            return x.redistribute(placements=layouts)
        formats = name_of(self.gather_format), name_of(self.reduce_format)
        return move(x, layouts, formats, formats)

    def _input(self, x: Tensor, mesh: DeviceMesh, layouts: _Layouts, desired: _Layouts) -> DTensor:
        if not isinstance(x, DTensor):
            # Even where nothing moves forward, the gradient comes back as a sum to reduce.
            return self._moved(DTensor.from_local(x, mesh, layouts, run_check=False), desired)
        # Layers that share a DTensor leave their gradients to be added first and reduced once.
        return x if x.placements == desired else self._moved(x, desired)


class _CompressedLayer(_Compressed, _compat.LayerSteps):
    def _output(self, output: DTensor, layouts: _Layouts, local: bool) -> Tensor:
        output = self._moved(output, layouts)
        return output.to_local() if local else output


class Float8CommColwiseParallel(_CompressedLayer, ColwiseParallel):  # type: ignore[misc]
    """``ColwiseParallel``, with its keywords and two more.

    Args:
        gather_format: for all-gathers and all-to-alls, forward and backward.
        reduce_format: for reduce-scatters and all-reduces, forward and backward.

    Raises:
        TypeError: a format is not a ``WireFormat``, or a parameter is fp64 or complex.
    """


class Float8CommRowwiseParallel(_CompressedLayer, RowwiseParallel):  # type: ignore[misc]
    """``RowwiseParallel``, with its keywords and two more.

    Args:
        gather_format: for all-gathers and all-to-alls, forward and backward.
        reduce_format: for reduce-scatters and all-reduces, forward and backward.

    Raises:
        TypeError: a format is not a ``WireFormat``, or a parameter is fp64 or complex.
    """


class Float8CommPrepareModuleInput(_Compressed, _compat.PrepareInputSteps, PrepareModuleInput):
    """``PrepareModuleInput``, with its keywords and two more.

    Args:
        gather_format: for all-gathers and all-to-alls, forward and backward.
        reduce_format: for reduce-scatters and all-reduces, forward and backward.

    Raises:
        TypeError: a format is not a ``WireFormat``, or a parameter is fp64 or complex.
    """

    def _argument(
        self,
        input: Any,
        mesh: DeviceMesh,
        input_layout: Placement | None,
        desired_layout: Placement | None,
    ) -> Any:
        if input_layout is None:
            return input
        if not isinstance(input, Tensor):
            raise TypeError(f"an input with a layout must be a tensor, got {type(input).__name__}")
        prepared = self._input(input, mesh, (input_layout,), (desired_layout or input_layout,))
        return prepared.to_local() if self.use_local_output else prepared
