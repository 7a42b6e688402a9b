"""How two pipeline stages agree on which of their tensors are compressed, and in what format.

Only the sender can tell which tensors carry a gradient, and a receiver that guessed wrong would
hang. So the sender decides, at its first micro-batch, and tells the receiver through the store.
"""

import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.format import (
    HIGH_PRECISION_DTYPES,
    WireFormat,
    check_format,
    format_named,
    name_of,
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
    carries_gradient: bool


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
            inert = self._inert_inputs(chunk)
            carries = [stage.trains and _carries_gradient(x, inert) for x in outputs]
            for to in dict.fromkeys(to for _, to in destinations):
                positions = [position for position, other in destinations if other == to]
                try:
                    answer: Any = self._decide(to, positions, outputs, carries)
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
        self, to: int, positions: list[int], outputs: Sequence[Tensor], carries: list[bool]
    ) -> list[tuple[Any, ...]]:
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
        floating = [i for i in positions if outputs[i].dtype in HIGH_PRECISION_DTYPES]
        if chosen is None:
            chosen = _choose({i: outputs[i] for i in floating}, carries, index)
        for i in set(chosen) & set(positions) - set(floating):
            raise ValueError(
                f"output {i} of stage {index} has dtype {outputs[i].dtype}, which cannot be "
                "compressed; leave it out of inputs and outputs"
            )
        formats = name_of(self._options.format), grad_format
        return [(*(formats if i in chosen else ("", "")), carries[i]) for i in positions]

    def _inert_inputs(self, chunk: int) -> list[Tensor]:
        """Returns the inputs that carry no gradient.

        PyTorch 2.11 has every input require a gradient, masks included.
        """
        routes = self._incoming.get(self._stage.trains, [])
        pairs = zip(self._stage.received(chunk), routes, strict=False)
        return [buffer for buffer, route in pairs if not route.carries_gradient]

    def _routes(self, edges: list[tuple[int, int]]) -> list[Route]:
        answers = {}
        for source, to in dict.fromkeys(edges):
            answer = self._store_get(f"routes/{self._stage.trains}/{source}/{to}", source)
            if isinstance(answer, str):
                raise ValueError(answer)
            answers[source, to] = iter(answer)
        named = [next(answers[edge]) for edge in edges]
        return [Route(format_named(f), format_named(g), carries) for f, g, carries in named]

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


def _carries_gradient(x: Tensor, inert: list[Tensor]) -> bool:
    if not x.requires_grad or not inert:
        return x.requires_grad
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in inert):
            return True
        nodes.extend(parent for parent, _ in node.next_functions)
    return False


def _choose(outputs: dict[int, Tensor], carries: list[bool], stage: int) -> list[int]:
    """Returns the positions of the activations among a stage's floating-point outputs.

    A mask with a learned bias may have nothing masked at first, so its shape counts against it too.
    """
    unmasked = {i: x for i, x in outputs.items() if not _is_masked(x, carries[i])}
    like_scores = {
        i
        for i, x in unmasked.items()
        if any(_has_shape_of_scores(x, other) for j, other in unmasked.items() if j != i)
    }
    trained = [i for i in unmasked if carries[i]]
    if chosen := [i for i in trained if i not in like_scores]:
        return chosen
    if len(trained) > 1:
        warnings.warn(
            f"outputs {trained} of stage {stage} travel exact, since each has the shape of an "
            "attention mask; to compress those that are not masks, pass outputs=[...]",
            stacklevel=2,
        )
        return []
    return [i for i, x in unmasked.items() if not (i in like_scores and x.ndim == 4)][:1]


def _is_masked(x: Tensor, carries_gradient: bool) -> bool:
    """Returns whether a tensor has the values of an attention mask.

    Older models mask with -10,000. Activations can have a few such values, and a mask has many or
    far lower ones. This read from the device happens once, not every step.
    """
    x = _compat.local_tensor(x).detach()
    if carries_gradient:
        return bool((x < -6e4).any() | ((x < -9000).sum() > x.numel() / 1000))
    return bool((x < -9000).any() | (x == 0).all())


def _has_shape_of_scores(x: Tensor, hidden: Tensor) -> bool:
    """Returns whether ``x`` could be added to the attention scores of these hidden states."""
    fits = (hidden.ndim == 3 and x.ndim >= 2) or (hidden.ndim == 2 and x.ndim >= 3)
    lengths = hidden.shape[:-1]
    return fits and x.size(-1) in lengths and x.size(-2) in (1, *lengths)
