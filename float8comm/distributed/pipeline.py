"""A pipeline stage whose activations and gradients travel compressed."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import Pipe, PipelineStage

from float8comm import _compat, hardware, module_formats
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.point_to_point import pack
from float8comm.distributed.transport.agreement import publish, read
from float8comm.format import (
    HIGH_PRECISION_DTYPES,
    WireFormat,
    by_tokens,
    check_format,
    format_named,
    name_of,
    refuse_wide,
)

logger = logging.getLogger("float8comm")

_LEFT_EXACT = (
    "outputs %s of stage %d travel exact, since a stage compresses only its first floating-point "
    "output, and not if that looks like a mask; to choose for yourself, pass outputs=[...]"
)

_FORWARD, _BACKWARD = "pipeline activations", "pipeline gradients"  # as track() lists them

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
        check_format("format", format)
        check_format("grad_format", grad_format)
        inputs, outputs = _positions("inputs", inputs), _positions("outputs", outputs)
        super().__init__(*args, **kwargs)
        for name, parameter in self.submod.named_parameters() if format else ():  # type: ignore[attr-defined]
            refuse_wide(name, parameter.dtype)
        for row in module_formats.rows_under(self.submod):  # type: ignore[attr-defined]
            row.pipelined = True
        self._edges = _Edges(_compat.Stage(self), _Route(format, grad_format), inputs, outputs)
        self._unpacks: dict[tuple[str, int], list[Callable[[], None]]] = {}

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if ops := super().get_fwd_send_ops(fwd_chunk_id):  # type: ignore[misc]
            _pack(_FORWARD, ops, [route.format for route in self._edges.outgoing(fwd_chunk_id)])
        return ops

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        ops = super().get_fwd_recv_ops(fwd_chunk_id)  # type: ignore[misc]
        formats = [route.format for route in self._edges.incoming()] if ops else []
        self._unpacks[_FORWARD, fwd_chunk_id] = _pack(_FORWARD, ops, formats)
        return ops

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        formats = self._edges.formats_of_gradients_sent()
        _pack(_BACKWARD, ops := super().get_bwd_send_ops(bwd_chunk_id), formats)  # type: ignore[misc]
        return ops

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        ops = super().get_bwd_recv_ops(bwd_chunk_id)  # type: ignore[misc]
        formats = self._edges.formats_of_gradients_received(bwd_chunk_id) if ops else []
        self._unpacks[_BACKWARD, bwd_chunk_id] = _pack(_BACKWARD, ops, formats)
        return ops

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for unpack in self._unpacks.pop((_FORWARD, fwd_chunk_id), ()):
            unpack()
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)  # type: ignore[misc]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for unpack in self._unpacks.pop((_BACKWARD, bwd_chunk_id), ()):
            unpack()
        return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)  # type: ignore[misc]


def _pack(
    operation: str, ops: list[dist.P2POp], formats: Sequence[WireFormat | None]
) -> list[Callable[[], None]]:
    return [pack(op, format, operation) for op, format in zip(ops, formats, strict=True)]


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
        **options: Any,
    ) -> Any:
        """Does what ``pipe.build_stage`` does, for a model that ``pipeline()`` has split.

        Args:
            pipe: the split model.
            stage_index: the stage to build.
            device: where it runs.
            group: the default group if ``None``.
            options: the class's four keywords. It also says what is raised.
        """
        module = pipe.build_stage(stage_index, device, group).submod
        return _TracedStage(module, stage_index, pipe.info(), device, group, **options)


class _TracedStage(_CompressedStage, _compat.TracedPipelineStage):
    pass


def _positions(name: str, value: Any) -> list[int] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or any(type(i) is not int or i < 0 for i in value):
        raise ValueError(f"{name}={value!r} must be a list of positions, such as [0, 2], or None")
    return list(value)


class _Route(NamedTuple):
    """How one tensor travels."""

    format: WireFormat | None
    grad_format: WireFormat | None


class _Edges:
    """Settles with a stage's neighbours how each of its transfers travels.

    Only the sender can see whether a tensor is a mask, and a receiver that guessed wrong would
    hang. So the sender decides, at its first micro-batch, and tells the receiver through the store.
    """

    def __init__(
        self, stage: _compat.Stage, route: _Route, inputs: _Positions, outputs: _Positions
    ) -> None:
        # The other end may have another kind of GPU, so it is told the very dtype.
        self._format, grad_format = (name_of(hardware.resolved(f, stage.device)) for f in route)
        self._stage, self._chosen_outputs = stage, outputs
        # A group may serve several pipelines, one after another.
        store = stage.group.get_group_store()
        built = store.add(f"float8comm/pipeline/{stage.count}/built/{stage.index}", 1)
        self._prefix = f"pipeline/{stage.count}/{built}"
        self._publish(f"receiver options/{stage.index}", [grad_format, inputs])
        # By whether the stage is training.
        self._outgoing: dict[bool, list[_Route]] = {}
        self._incoming: dict[bool, list[_Route]] = {}

    def outgoing(self, chunk: int) -> list[_Route]:
        stage = self._stage
        if stage.trains not in self._outgoing:
            outputs, destinations = stage.outputs(chunk), stage.destinations()
            floating = sorted(
                {i for i, _ in destinations if outputs[i].dtype in HIGH_PRECISION_DTYPES}
            )
            for to in dict.fromkeys(to for _, to in destinations):
                positions = [position for position, other in destinations if other == to]
                try:
                    answer: Any = self._decide(to, positions, outputs, floating)
                except ValueError as error:
                    answer = str(error)  # for both ends to raise
                self._publish(f"routes/{stage.trains}/{stage.index}/{to}", answer)
            edges = [(stage.index, to) for _, to in destinations]
            self._outgoing[stage.trains] = self._routes(edges)
        return self._outgoing[stage.trains]

    def incoming(self) -> list[_Route]:
        stage = self._stage
        if stage.trains not in self._incoming:
            edges = [(source, stage.index) for _, source in stage.sources()]
            self._incoming[stage.trains] = self._routes(edges)
        return self._incoming[stage.trains]

    def formats_of_gradients_sent(self) -> list[WireFormat | None]:
        if not (positions := self._stage.gradients_sent()):
            return []
        routes = dict(zip((i for i, _ in self._stage.sources()), self.incoming(), strict=True))
        return [routes[position].grad_format for position in positions]

    def formats_of_gradients_received(self, chunk: int) -> list[WireFormat | None]:
        positions = (position for position, _ in self._stage.destinations())
        routes = dict(zip(positions, self.outgoing(chunk), strict=True))
        return [routes[position].grad_format for position in self._stage.gradients_received(chunk)]

    def _decide(
        self, to: int, positions: list[int], outputs: Sequence[Tensor], floating: list[int]
    ) -> list[tuple[str, str]]:
        grad_format, inputs = self._read(f"receiver options/{to}", to)
        index, chosen = self._stage.index, self._chosen_outputs
        _check_range(f"outputs={chosen} of stage {index}", chosen, len(outputs))
        _check_range(f"inputs={inputs} of stage {to}", inputs, len(positions))
        if inputs is not None:
            wanted = {positions[i] for i in inputs}
            if chosen is not None and wanted != set(chosen) & set(positions):
                raise ValueError(
                    f"stage {index} has outputs={chosen} but stage {to} has inputs={inputs}; "
                    "make them agree, or pass only one"
                )
            chosen = list(wanted)
        if chosen is None:
            chosen = [i for i in floating[:1] if not _is_mask(outputs[i], len(floating) == 1)]
            exact = [i for i in floating if i in positions and i not in chosen]
            if exact and (self._format or grad_format):
                logger.warning(_LEFT_EXACT, exact, index)
        for i in set(chosen) & set(positions) - set(floating):
            raise ValueError(
                f"output {i} of stage {index} has dtype {outputs[i].dtype}, which cannot be "
                "compressed; leave it out of inputs and outputs"
            )
        return [(self._format, grad_format) if i in chosen else ("", "") for i in positions]

    def _routes(self, edges: list[tuple[int, int]]) -> list[_Route]:
        answers = {}
        for source, to in dict.fromkeys(edges):
            answer = self._read(f"routes/{self._stage.trains}/{source}/{to}", source)
            if isinstance(answer, str):
                raise ValueError(answer)
            answers[source, to] = iter(answer)
        return [
            _Route(*(format_named(by_tokens(name)) for name in next(answers[edge])))
            for edge in edges
        ]

    def _publish(self, key: str, value: Any) -> None:
        publish(self._stage.group, f"{self._prefix}/{key}", value)

    def _read(self, key: str, stage: int) -> Any:
        complaint = (
            f"stage {self._stage.index} heard nothing from stage {stage}; check that it is "
            "running, and that every stage is a Float8CommPipelineStage"
        )
        return read(self._stage.group, [f"{self._prefix}/{key}"], complaint)[0]


def _check_range(name: str, positions: _Positions, count: int) -> None:
    if positions and max(positions) >= count:
        raise ValueError(f"{name} is out of range: there are {count} tensors")


def _is_mask(x: Tensor, is_alone: bool) -> bool:
    """Returns whether an output looks like an attention mask. This reads from the device, once.

    Older models mask with -10,000. Activations can have a few such values, and a mask has many or
    far lower ones. One with a learned bias may have none yet, but it has the scores' shape.
    """
    if not is_alone and x.ndim == 4 and x.size(-2) in (1, x.size(-1)):
        return True
    values = _compat.local_tensor(x).detach()
    if x.requires_grad:
        return bool((values < -6e4).any() | ((values < -9000).sum() > values.numel() / 1000))
    return bool((values < -9000).any() | (values == 0).all())
