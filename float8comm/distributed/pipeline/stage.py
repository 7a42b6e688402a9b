"""A pipeline stage whose activations and gradients travel compressed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Pipe, PipelineStage

from float8comm import _compat, module_formats
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.transfers import pack
from float8comm.distributed.pipeline.edges import Edges, Options
from float8comm.format import WireFormat, refuse_wide
from float8comm.tracking import TrafficMeter

_Positions = Sequence[int] | None


class _CompressedStage:
    """Swaps each transfer's tensor for its message, and decodes just before the chunk runs."""

    def __init__(
        self,
        *args: Any,
        format: WireFormat | None = DEFAULT_FORMAT,
        grad_format: WireFormat | None = DEFAULT_FORMAT,
        inputs: _Positions = None,
        outputs: _Positions = None,
        **kwargs: Any,
    ) -> None:
        options = Options.checked(format, grad_format, inputs, outputs)
        super().__init__(*args, **kwargs)
        for name, parameter in self.submod.named_parameters() if format else ():  # type: ignore[attr-defined]
            refuse_wide(name, parameter.dtype)
        for comm_config in module_formats.comm_configs_under(self.submod):  # type: ignore[attr-defined]
            comm_config.pipelined = True
        self._edges = Edges(_compat.Stage(self), options)
        self._to_decode: dict[tuple[str, int], list[Callable[[], None]]] = {}

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        ops = super().get_fwd_send_ops(fwd_chunk_id)  # type: ignore[misc]
        formats = [route.format for route in self._edges.outgoing(fwd_chunk_id)] if ops else []
        return _send("pipeline activations", ops, formats)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        ops = super().get_fwd_recv_ops(fwd_chunk_id)  # type: ignore[misc]
        formats = [route.format for route in self._edges.incoming()] if ops else []
        return self._receive(("forward", fwd_chunk_id), ops, formats)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        formats = self._edges.formats_of_gradients_sent(bwd_chunk_id)
        return _send("pipeline gradients", super().get_bwd_send_ops(bwd_chunk_id), formats)  # type: ignore[misc]

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        ops = super().get_bwd_recv_ops(bwd_chunk_id)  # type: ignore[misc]
        formats = self._edges.formats_of_gradients_received(bwd_chunk_id) if ops else []
        return self._receive(("backward", bwd_chunk_id), ops, formats)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode(("forward", fwd_chunk_id))
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)  # type: ignore[misc]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._decode(("backward", bwd_chunk_id))
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)  # type: ignore[misc]

    def _receive(
        self, key: tuple[str, int], ops: list[dist.P2POp], formats: Sequence[WireFormat | None]
    ) -> list[dist.P2POp]:
        self._to_decode[key] = [pack(*pair, None) for pair in zip(ops, formats, strict=True)]
        return ops

    def _decode(self, key: tuple[str, int]) -> None:
        for unpack in self._to_decode.pop(key, ()):
            unpack()


def _send(
    name: str, ops: list[dist.P2POp], formats: Sequence[WireFormat | None]
) -> list[dist.P2POp]:
    for op, format in zip(ops, formats, strict=True):
        pack(op, format, TrafficMeter(name))
    return ops


class Float8CommPipelineStage(_CompressedStage, PipelineStage):
    """``PipelineStage``, with its arguments and four keywords. Use it for every stage.

    Args:
        format: for the activations that this stage sends.
        grad_format: for the gradients of compressed activations that this stage sends back.
        inputs: the positions of the inputs to receive compressed.
        outputs: the positions of the outputs to send compressed. Either end of a transfer may
            choose. If neither does, the first floating-point output is compressed, unless it is a
            mask. The rest arrive exact.

    Raises:
        TypeError: a format is not a ``WireFormat``, or a parameter is fp64 or complex.
        ValueError: the positions are out of range, or the two ends disagree on them.
    """

    @staticmethod
    def from_pipe(
        pipe: Pipe,
        stage_index: int,
        device: torch.device,
        group: dist.ProcessGroup | None = None,
        *,
        format: WireFormat | None = DEFAULT_FORMAT,
        grad_format: WireFormat | None = DEFAULT_FORMAT,
        inputs: _Positions = None,
        outputs: _Positions = None,
    ) -> Any:
        """Does what ``pipe.build_stage`` does, for a model that ``pipeline()`` has split.

        Args:
            pipe: the split model.
            stage_index: the stage to build.
            device: where it runs.
            group: the default group if ``None``.
            format, grad_format, inputs, outputs: as for the class, which also says what is raised.
        """
        module = pipe.build_stage(stage_index, device, group).submod
        return _TracedStage(
            *(module, stage_index, pipe.info(), device, group),
            format=format,
            grad_format=grad_format,
            inputs=inputs,
            outputs=outputs,
        )


class _TracedStage(_CompressedStage, _compat.TracedPipelineStage):
    pass
