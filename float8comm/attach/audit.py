"""Watches a model's first training step, and says once if its traffic was left exact."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet, ref

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from float8comm import _compat, module_formats, switch
from float8comm.attach.frameworks import traffic_out_of_reach
from float8comm.config import rounds_parameters
from float8comm.distributed.data_parallel.ddp import PYTHON_REDUCER
from float8comm.distributed.data_parallel.fsdp import Shardings
from float8comm.distributed.interception.engine import compressed_group_names
from float8comm.distributed.interception.rules import Rule
from float8comm.distributed.transport.state import states

_NOTHING_COMPRESSED = (
    "this model has run a step in a distributed job, and quantize_ compressed none of it; wrap it "
    "in fully_shard or DistributedDataParallel, use Float8CommPipelineStage for a pipeline, or "
    "give the config an activation_format for tensor, context or expert parallelism"
)
_DELTAS_ALONE = (
    "this model is training in a distributed job without fully_shard, so weight deltas have "
    "nothing to compress; wrap it in fully_shard, or choose a recipe that compresses gradients, "
    'such as "fp8"'
)
_LEFT_EXACT = (
    "{} is a DTensor, as under tensor or expert parallelism or SimpleFSDP, and that traffic is "
    "in full precision; give quantize_ a Float8CommConfig(activation_format=WireFormat())"
)


class Audit:
    def __init__(self, modules: WeakSet[nn.Module]) -> None:
        self.modules, self.is_done = modules, False
        self._first: Any = None  # the module whose forward begins a step
        self._handles: list[Any] = []
        self._calls: dict[str, int] = {}
        self._in_context: set[str] = set()  # whose small messages may all have stayed exact
        self._split_over: dict[str, str] = {}  # a weight's name, by the name of its group

    def before_forward(self, module: nn.Module | None) -> None:
        """Notes a forward with gradients on. The compiler cannot say which module it is running."""
        if not dist.is_initialized() or dist.get_world_size() == 1 or switch.state.is_off:
            return
        if module is not None:
            self._first = self._first or ref(module)
            if self._first() is not module or _compat.is_in_backward():
                return
        self._remove_hooks()  # the last forward had no backward
        trained = [p for m in self.modules for p in m.parameters(recurse=False) if p.requires_grad]
        configs = module_formats.configs_in(self._rows())
        if problem := traffic_out_of_reach(self.modules):
            self.finish(problem)
        elif not any(map(rounds_parameters, configs)):
            has_deltas = any(config.weight_deltas for config in configs)
            is_wasted = has_deltas and not any(map(_compat.is_managed_by_fsdp, self.modules))
            self.finish(_DELTAS_ALONE if is_wasted else None)
        elif any(map(_compat.has_python_reducer, trained)):
            problem = f"quantize_ cannot compress this model's gradients: {PYTHON_REDUCER}"
            self.finish(None if compressed_group_names() else problem)
        elif self._find_splits() or (trained and not self._is_carried()):
            self._calls, self._in_context = _calls_by_group(), compressed_group_names()
            self._handles = [p.register_post_accumulate_grad_hook(self._on_grad) for p in trained]
        elif module is not None:
            self.finish()

    def finish(self, problem: str | None = None) -> None:
        self._remove_hooks()
        self.is_done = True
        if problem:
            warnings.warn(problem, stacklevel=2)

    def _on_grad(self, _: Tensor) -> None:
        if _compat.is_in_backward() and not switch.state.is_off:
            self._in_context |= compressed_group_names()
            _compat.after_backward(self._judge)

    def _judge(self) -> None:
        if self.is_done:
            return
        used = {name for name, n in _calls_by_group().items() if n != self._calls.get(name, 0)}
        if any(c.activation_format for c in module_formats.configs_in(self._rows())):
            ruled = (g for g, state in list(states.items()) if isinstance(state.last_rule, Rule))
            self._in_context |= {group.group_name for group in ruled}
            used |= self._in_context
        # torchtitan keeps weights on one mesh, and sends activations over another's like group.
        reached = {_ranks_of(name) for name in used & self._in_context}
        used |= self._in_context
        if missed := [
            weight
            for name, weight in self._split_over.items()
            if name not in used and _ranks_of(name) not in reached
        ]:
            self.finish(_LEFT_EXACT.format(min(missed)))
        else:
            self.finish(None if used or self._is_carried() else _NOTHING_COMPRESSED)

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _rows(self) -> list[module_formats.ModuleFormats]:
        return [row for module in self.modules if (row := module_formats.row_of(module))]

    def _is_carried(self) -> bool:
        return any(c.sharded or c.replicated or c.pipelined for c in self._rows())

    def _find_splits(self) -> bool:
        """Finds how chosen weights are split over groups other than FSDP2's."""
        self._split_over = {}
        layouts = {layout: (label, group) for label, layout, group in self._weight_layouts()}
        for (mesh, placements), (label, group) in layouts.items():
            for dim, placement in enumerate(placements):
                ranks = set(dist.get_process_group_ranks(along := mesh.get_group(dim)))
                is_split = len(ranks) > 1 and not placement.is_replicate()
                if is_split and (group is None or not ranks <= group.ranks):
                    self._split_over[along.group_name] = label
        return bool(self._split_over)

    def _weight_layouts(self) -> Iterator[tuple[str, Any, _compat.ParameterGroup | None]]:
        """Lists each chosen DTensor's name, its mesh and placements, and its FSDP2 group if any."""
        shardings = Shardings()
        layouts = cache(lambda group: dict(zip(group.parameters, group.placements, strict=True)))
        for module in self.modules:
            row = module_formats.row_of(module)
            for name, weight in module.named_parameters(recurse=False):
                if row is None or name not in row.weights:
                    continue
                label = (row.prefix or "") + name
                if found := shardings.group_of((module, name)):
                    yield label, layouts(found[0])[found[1]], found[0]
                elif isinstance(weight, DTensor):
                    yield label, (weight.device_mesh, weight.placements), None


def _ranks_of(group_name: str) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(_compat.group_named(group_name)))


def _calls_by_group() -> dict[str, int]:
    return {group.group_name: state.calls for group, state in list(states.items())}
