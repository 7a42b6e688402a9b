"""DTensor, and what splits a model with it: parallel styles, pipeline stages and torchtitan."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining.stage import _PipelineStage
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from float8comm._compat.groups import default_group

TracedPipelineStage = _PipelineStage
# These unwrap to a local tensor, so they handle an operator before any that they might hold.
OUTER_SUBCLASSES = (DTensor, funcol.AsyncCollectiveTensor)


def local_tensor(tensor: Tensor) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def awaited(tensor: Tensor) -> Tensor:
    """Returns the plain result of one of PyTorch's functional collectives."""
    return tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def dtensor_like(x: DTensor, local: Tensor, placements: tuple[Placement, ...]) -> DTensor:
    """Wraps a shard as ``x`` is wrapped. Unlike ``from_local``, it suits an autograd function."""
    stride = x.stride() if local.shape == x._local_tensor.shape else None
    if stride is None or local.stride() != x._local_tensor.stride():
        local, stride = local.contiguous(), make_contiguous_strides_for(x.shape)
    spec = DTensorSpec(x.device_mesh, placements, TensorMeta(x.shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=x.requires_grad)


def partial_op(placement: Partial) -> str:
    return "norm" if hasattr(placement, "norm_type") else placement.reduce_op


def with_mask_applied(placement: Placement, local: Tensor) -> Tensor:
    """Returns a shard with any pending mask applied.

    A row-wise embedding's output holds junk for other ranks' tokens until this zeroes it.
    """
    if (mask := getattr(placement, "mask_buffer", None)) is not None:
        mask.apply_mask(local)
        mask.release_mask()
    return local


def dtensor_holding(local: Tensor, like: DTensor) -> DTensor:
    """Wraps a shard as ``like`` is wrapped.

    Unlike ``from_local``, it leaves a shard on the CPU or on meta where it is.
    """
    return DTensor(local, like._spec, requires_grad=False)


def split_factor(placement: Placement) -> int | None:
    """Returns how many pieces a dimension was cut into before this placement shards each.

    It is ``None`` for a placement that does not shard.
    """
    return getattr(placement, "split_factor", 1 if isinstance(placement, Shard) else None)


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


class EngineSteps:
    """Goes before torchtitan's ``TrainingEngine`` among a class's bases, and forwards its steps."""

    def _initialize_model(self, **options: Any) -> None:
        self._around_model(super()._initialize_model, **options)  # type: ignore[misc]

    def _initialize_checkpointer(self, **options: Any) -> None:
        self._around_checkpointer(super()._initialize_checkpointer, **options)  # type: ignore[misc]


def stages_of(schedule: Any) -> list[Any]:
    return schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]


class Stage:
    """What a pipeline stage sends and receives, by position among its outputs and inputs."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.index: int = stage.stage_index
        self.count: int = stage.num_stages
        self.device = torch.device(stage.device)
        self.group: dist.ProcessGroup = stage.group or default_group()

    @property
    def trains(self) -> bool:
        return self._stage.has_backward and torch.is_grad_enabled()

    def outputs(self, chunk: int) -> Sequence[Tensor]:
        if hasattr(self._stage, "_forward_chunk_states"):  # 2.16
            return self._stage._forward_chunk_states[chunk].live_outputs
        return self._stage.fwd_cache[chunk][0]

    def destinations(self) -> list[tuple[int, int]]:
        """Returns the output and the stage of each forward send, in order."""
        sends = sorted(self._stage.act_send_info.items())
        return [(position, to) for position, stages in sends for to in stages if to is not None]

    def sources(self) -> list[tuple[int, int]]:
        """Returns the input and the stage of each forward receive, in order."""
        infos = enumerate(self._stage.args_recv_info[0])
        return [(i, info.source) for i, info in infos if getattr(info, "source", None) is not None]

    def gradients_sent(self) -> list[int]:
        stage = self._stage
        if not stage.has_backward or stage.is_first:
            return []
        positions = [position for position, _ in self.sources()]
        if hasattr(stage, "_get_grad_send_meta"):  # after 2.11
            return [i for i in positions if stage._get_grad_send_meta(i) is not None]
        return positions

    def gradients_received(self, chunk: int) -> list[int]:
        infos = self._stage.grad_recv_info[chunk]
        if hasattr(self._stage, "_get_grad_send_meta"):
            return [position for position, info in enumerate(infos) if info.buffer is not None]
        return [position for position, _ in self.destinations()]
