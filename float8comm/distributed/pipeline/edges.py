"""How two pipeline stages agree on which of their tensors are compressed, and in what format.

Only the sender can see whether a tensor is a mask, and a receiver that guessed wrong would hang. So
the sender decides, at its first micro-batch, and tells the receiver through the store.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.format import (
    HIGH_PRECISION_DTYPES,
    WireFormat,
    by_tokens,
    check_format,
    format_named,
    name_of,
)

logger = logging.getLogger("float8comm")

_LEFT_EXACT = (
    "outputs %s of stage %d travel exact, since a stage compresses only its first floating-point "
    "output, and not if that looks like a mask; to choose for yourself, pass outputs=[...]"
)


class Options(NamedTuple):
    format: WireFormat | None
    grad_format: WireFormat | None
    inputs: list[int] | None
    outputs: list[int] | None

    @staticmethod
    def checked(format: Any, grad_format: Any, inputs: Any, outputs: Any) -> "Options":
        check_format("format", format)
        check_format("grad_format", grad_format)
        return Options(
            format, grad_format, _positions("inputs", inputs), _positions("outputs", outputs)
        )


def _positions(name: str, value: Any) -> list[int] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or any(type(i) is not int or i < 0 for i in value):
        raise ValueError(f"{name}={value!r} must be a list of positions, such as [0, 2], or None")
    return list(value)


class Route(NamedTuple):
    """How one tensor travels."""

    format: WireFormat | None
    grad_format: WireFormat | None


class Edges:
    """A stage's routes, in the order of its transfers."""

    def __init__(self, stage: _compat.Stage, options: Options) -> None:
        # The other end may have another kind of GPU, so it is told the very dtype.
        options = options._replace(
            format=hardware.resolved(options.format, stage.device),
            grad_format=hardware.resolved(options.grad_format, stage.device),
        )
        self._stage, self._options = stage, options
        self._store = stage.group.get_group_store()
        # A group may serve several pipelines, one after another.
        built = self._store.add(f"float8comm/pipeline/{stage.count}/built/{stage.index}", 1)
        self._prefix = f"float8comm/pipeline/{stage.count}/{built}"
        self._store_set(
            f"receiver options/{stage.index}", [name_of(options.grad_format), options.inputs]
        )
        # By whether the stage is training.
        self._outgoing: dict[bool, list[Route]] = {}
        self._incoming: dict[bool, list[Route]] = {}

    def outgoing(self, chunk: int) -> list[Route]:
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
                self._store_set(f"routes/{stage.trains}/{stage.index}/{to}", answer)
            self._outgoing[stage.trains] = self._routes(
                [(stage.index, to) for _, to in destinations]
            )
        return self._outgoing[stage.trains]

    def incoming(self) -> list[Route]:
        stage = self._stage
        if stage.trains not in self._incoming:
            edges = [(source, stage.index) for _, source in stage.sources()]
            self._incoming[stage.trains] = self._routes(edges)
        return self._incoming[stage.trains]

    def formats_of_gradients_sent(self, chunk: int) -> list[WireFormat | None]:
        if not (positions := self._stage.gradients_sent(chunk)):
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
        grad_format, inputs = self._store_get(f"receiver options/{to}", to)
        index, chosen = self._stage.index, self._options.outputs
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
            if exact and (self._options.format or grad_format):
                logger.warning(_LEFT_EXACT, exact, index)
        for i in set(chosen) & set(positions) - set(floating):
            raise ValueError(
                f"output {i} of stage {index} has dtype {outputs[i].dtype}, which cannot be "
                "compressed; leave it out of inputs and outputs"
            )
        formats = name_of(self._options.format), grad_format
        return [formats if i in chosen else ("", "") for i in positions]

    def _routes(self, edges: list[tuple[int, int]]) -> list[Route]:
        answers = {}
        for source, to in dict.fromkeys(edges):
            answer = self._store_get(f"routes/{self._stage.trains}/{source}/{to}", source)
            if isinstance(answer, str):
                raise ValueError(answer)
            answers[source, to] = iter(answer)
        return [
            Route(*(format_named(by_tokens(name)) for name in next(answers[edge])))
            for edge in edges
        ]

    def _store_set(self, key: str, value: Any) -> None:
        self._store.set(f"{self._prefix}/{key}", json.dumps(value))

    def _store_get(self, key: str, stage: int) -> Any:
        try:
            return json.loads(self._store.get(f"{self._prefix}/{key}"))
        except dist.DistStoreError as error:
            raise RuntimeError(
                f"stage {self._stage.index} heard nothing from stage {stage}; check that it is "
                "running, and that every stage is a Float8CommPipelineStage"
            ) from error


def _check_range(name: str, positions: list[int] | None, count: int) -> None:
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
