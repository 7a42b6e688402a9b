"""One kind of a model's traffic, such as its weights, and what it remembers between steps."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from float8comm import _compat, codec, hardware
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import LIMITED_GROUP, AmaxState, Rounding, seed_from
from float8comm.codec.segment import Segment
from float8comm.format import WireFormat
from float8comm.scaling.feedback import ErrorFeedback, Residual, RunningSums
from float8comm.scaling.policies import LoadDetector, Policy, PolicyScales
from float8comm.tracking import TrafficMeter

Owner = tuple[nn.Module, str]  # a module, and a parameter's name in it

_PASSES_BEFORE_WARNING = 1000
# A weight's own scale must follow any element. For its gradient's, these tell a load well enough.
_SAMPLE_FOR_GRADIENTS = 4096


class CommSpec(NamedTuple):
    """How a parameter, or its gradient, travels."""

    format: WireFormat | None = None
    scaling: Policy | None = None
    error_feedback: bool | torch.dtype = False
    seed: int = 0
    weight_deltas: bool = False


class ParamInfo(NamedTuple):
    owner: Owner
    name: str
    spec: CommSpec
    ranks: int  # in the group that carries it
    numel: int  # of the tensor that each of them reduces
    parameter: Callable[[], Tensor]  # as the optimiser has it
    gathered_as: WireFormat | None = None  # of a weight that is FP8 before it reaches the comm


class CollectiveContext(NamedTuple):
    """What one collective takes from past steps, and leaves for later ones."""

    seed: tuple[int, int]  # of a stream of noise, and the position in it
    terms: AmaxState | None = None
    sums: AmaxState | None = None  # if given, the sum is rounded under these
    residual: Residual | None = None


class Contents(NamedTuple):
    """What a flat buffer holds, in order: each parameter's key, and its segment."""

    keys: tuple[int, ...]
    segments: tuple[Segment, ...]
    is_compressed: bool  # any of it

    @staticmethod
    def of(pairs: Sequence[tuple[int, Segment]]) -> "Contents":
        keys, segments = zip(*pairs, strict=True)
        return Contents(keys, segments, any(segment.group for segment in segments))

    @property
    def numels(self) -> list[int]:
        return [segment.numel for segment in self.segments]


class CompressionState:
    """One kind of a model's traffic. A parameter's index in the list is its key."""

    def __init__(
        self, name: str, params: Sequence[ParamInfo], device: torch.device, *, is_ddp: bool = False
    ) -> None:
        self.name, self.params, self.device = name, params, device
        self.key_of = {param.owner: key for key, param in enumerate(params)}
        specs = [param.spec for param in params]
        policies = [spec.scaling for spec in specs]
        self.scales: PolicyScales | None = None
        if any(policies):
            scaled = {key: p.parameter for key, p in enumerate(params) if p.spec.scaling}
            sample = None if name == "weights" else _SAMPLE_FOR_GRADIENTS
            loads = LoadDetector(scaled, device, sample)
            ranks, numels = [p.ranks for p in params], [p.numel for p in params]
            self.scales = PolicyScales(policies, ranks, numels, device, loads)
        has_feedback = any(spec.error_feedback for spec in specs)
        self.running_sums = RunningSums(params, device) if is_ddp else None
        self.feedback = ErrorFeedback(device, params, self.running_sums) if has_feedback else None
        self._residuals = self.feedback  # or else those of running sums, once there are any
        self.is_stochastic = any(r.format and r.format.rounding == "stochastic" for r in specs)
        self._seed = seed_from(*name.encode(), *sorted({spec.seed for spec in specs}))
        self.steps = self.passes = 0  # of the optimiser, and of backward
        self._passes_in_step, self._is_used = 0, False
        self._reduced: set[int] = set()
        self._gathered: set[int] = set()  # the groups that this forward has gathered, by id
        self.loss_scale = 0.0  # unknown
        self.checked_groups: WeakSet[object] = WeakSet()  # whose ranks have compared configs
        self.updater: Any = None  # kept alive here
        self.follows_steps = any((self.scales, self.feedback, self.is_stochastic))

    def segment(
        self, key: int, shape: Sequence[int], dtype: torch.dtype, *, groups_cross_rows: bool = True
    ) -> Segment:
        param = self.params[key]
        module, format = param.owner[0], param.spec.format
        if format and format.rotate and isinstance(module, nn.Embedding | nn.EmbeddingBag):
            groups_cross_rows = False  # or the rows of unused tokens would get noise for zeros
        key = key if self.scales or self.is_stochastic else 0  # so that equal layers share layouts
        segment = Segment.of(
            shape, format, dtype, self.device, groups_cross_rows=groups_cross_rows, key=key
        )
        return segment.with_groups_up_to(LIMITED_GROUP) if param.spec.scaling else segment

    def before_gather(self, group: object) -> None:
        """Looks for a load at each forward's first gather, which is when a group comes round."""
        if self.scales is None or _compat.is_in_backward():
            return
        if not self._gathered or id(group) in self._gathered:
            self._gathered.clear()
            self._look_for_loads()
        self._gathered.add(id(group))

    def before_step(self) -> None:
        """Looks for a load that no pass has seen, which would be taken for the optimiser's work."""
        if self.scales is not None and not self._reduced:
            self.scales.restart_loaded()

    def _look_for_loads(self) -> None:
        self._use()
        if self.scales is not None:
            self.scales.restart_loaded()
            self.scales.loads.start_watching()

    def gathering(self) -> CollectiveContext:
        """Returns a gather's context.

        It is the same all through a step, so backward gathers the bytes that forward did.
        """
        self._use()
        return CollectiveContext(
            (self._seed, self.steps), self.scales.terms if self.scales else None
        )

    @contextmanager
    def reducing(
        self,
        meter: TrafficMeter,
        contents: Contents,
        parts: Tensor,
        out: Tensor,
        *,
        is_running_sum: bool = False,
    ) -> Iterator[CollectiveContext]:
        """Surrounds the reduction of ``parts``, whose columns hold these gradients, into ``out``.

        ``is_running_sum`` is the result of ``prepare_running_sum``.
        """
        keys = contents.keys
        if not self._reduced.isdisjoint(keys):
            self.end_pass()
        if not self._reduced:
            self._look_for_loads()
        self._reduced.update(keys)
        self._use()
        context = CollectiveContext((self._seed, self.passes))
        if self.scales is not None:
            context = context._replace(terms=self.scales.terms, sums=self.scales.sums)
        if self._residuals is not None and (self.feedback or is_running_sum):
            context = context._replace(residual=self._residuals.begin(keys, contents.numels, parts))
        elif self._residuals is not None:
            self._residuals.drop(keys)
        self.report_errors(meter, context, contents, parts)
        yield context
        if self._residuals is not None and context.residual is not None:
            self._residuals.end(context.residual, out)
        if is_running_sum and self.running_sums is not None:
            self.running_sums.measure(keys, out.split(contents.numels, 1))

    def prepare_running_sum(self, keys: Sequence[int]) -> bool:
        """Returns whether DDP may reduce these again. See [Note: DDP reduces a running sum]."""
        assert self.running_sums is not None
        if not (self.feedback or self.running_sums.is_adding(keys)):
            return False
        if hardware.is_capturing(self.device):  # each replay would read the same old residual
            return False
        self.running_sums.watch(keys)
        if self._residuals is None:
            self._residuals = ErrorFeedback(self.device, self.params, self.running_sums)
            self.follows_steps = True  # a step frees them
        return True

    def report_errors(
        self, meter: TrafficMeter, context: CollectiveContext, contents: Contents, parts: Tensor
    ) -> None:
        """Measures what one rounding costs each tensor, for ``track(error=True)``."""
        if not meter.wants_errors:
            return
        kind = "weight" if self.name == "weights" else "gradient"
        rounding = Rounding(seed_from(*context.seed), context.terms)
        pieces = parts.split(contents.numels, 1)
        for key, segment, piece in zip(contents.keys, contents.segments, pieces, strict=True):
            if segment.group and segment.numel:
                sums = _rounding_error(segment, piece, rounding)
                meter.add_error(self.params[key].name, kind, sums)

    def _use(self) -> None:
        if (self.scales or self.feedback) and hardware.is_capturing(self.device):
            raise RuntimeError(
                "a CUDA graph cannot capture a scaling policy or error feedback, which change from "
                "step to step; turn those off, or capture only the model's blocks"
            )
        self._is_used = True

    def end_pass(self) -> None:
        if not self._reduced:
            return
        if self._residuals is not None:
            self._residuals.end_pass([k for k in range(len(self.params)) if k not in self._reduced])
        self._reduced.clear()
        self.passes += 1
        self._passes_in_step += 1
        if self.scales is not None and self._passes_in_step == _PASSES_BEFORE_WARNING:
            warnings.warn(
                f"{_PASSES_BEFORE_WARNING} backward passes have had no optimiser step, so scales "
                "are stale; step a torch.optim.Optimizer that holds "
                "the model's own parameters, or call CommState.step()",
                stacklevel=2,
            )

    def end_step(self) -> Tensor | None:
        """Returns what this rank observed, if the ranks must now share that."""
        if not self._is_used:
            return None
        self.end_pass()
        passes, self._passes_in_step, self._is_used = self._passes_in_step, 0, False
        self.steps += 1
        self._gathered.clear()
        for part in filter(None, (self._residuals, self.running_sums)):
            part.end_step()  # type: ignore[attr-defined]
        return None if self.scales is None else self.scales.observations(passes)

    def set_loss_scale(self, scale: float) -> None:
        self.end_pass()
        if self.loss_scale and scale != self.loss_scale:
            for part in filter(None, (self.scales, self.feedback)):
                part.rescale(scale / self.loss_scale)  # type: ignore[attr-defined]
        self.loss_scale = scale


def _rounding_error(segment: Segment, parts: Tensor, rounding: Rounding) -> Tensor:
    """Returns signal and noise energy, and counts of all, saturated and underflowed elements."""
    limits = rounding.limits
    if limits is not None:  # this trial must leave no trace in the real ones
        limits = AmaxState(limits.limit, limits.amax.clone(), torch.zeros_like(limits.saturated))
    layout, decoded = Layout.packed([segment]), parts.new_empty(parts.shape, dtype=torch.float32)
    messages = codec.encode(layout, parts, rounding=Rounding(rounding.seed, limits))
    codec.decode(layout, messages, decoded)
    finite = decoded.isfinite()
    exact, decoded = (torch.where(finite, x, 0).double() for x in (parts, decoded))
    sums = [
        exact.square().sum(),
        (decoded - exact).square().sum(),
        finite.sum(),
        exact.new_zeros(()) if limits is None else limits.saturated.sum(),
        ((decoded == 0) & (exact != 0)).sum(),
    ]
    return torch.stack([value.double() for value in sums])
