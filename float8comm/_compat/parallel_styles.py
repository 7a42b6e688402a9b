"""Tensor-parallel styles, whose steps are private methods."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh


class _StyleSteps:
    """Goes before one of PyTorch's styles among a class's bases, and forwards its steps."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check_module(module)
        return super()._apply(module, device_mesh)  # type: ignore[misc]


class LayerSteps(_StyleSteps):
    def _prepare_input_fn(self, layouts: Any, desired: Any, _: Any, inputs: Any, mesh: Any) -> Any:
        return self._input(inputs[0], mesh, layouts, desired)

    def _prepare_output_fn(self, layouts: Any, local: bool, _: Any, output: Any, mesh: Any) -> Any:
        return self._output(output, layouts, local)


class PrepareInputSteps(_StyleSteps):
    def _prepare_input_arg(self, input: Any, mesh: Any, layout: Any, desired: Any) -> Any:
        return self._argument(input, mesh, layout, desired)
