"""Watches a model's first training step, and says once if it is not compressed as expected."""

import traceback
import warnings
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any
from weakref import WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, hardware, module_formats, switch
from float8comm.config import is_cautious, rounds_parameters, weight_spec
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
    "nothing to compress; wrap it in fully_shard, or choose a recipe that compresses its "
    'gradients, such as "fp8"'
)
_LEFT_EXACT = (
    "{} is a DTensor, as under tensor or expert parallelism or SimpleFSDP, and that traffic is "
    "in full precision; give quantize_ a Float8CommConfig(activation_format=WireFormat())"
)
_OWN_DATA_PARALLELISM = (
    "{} sends this model's gradients and parameters itself, and quantize_ does not compress them; "
    'for that, choose a recipe such as "fp8", and use {}'
)
# By the Python modules that define a framework's wrappers: its name, and what to use instead.
_WRAPPERS = {
    ("megatron.core.distributed.", "megatron_fsdp."): (
        "Megatron's data parallelism",
        "its TorchFullyShardedDataParallel, with a filter_fn that picks Megatron's linear layers",
    ),
    ("deepspeed.runtime.engine",): (
        "DeepSpeed's engine",
        "fully_shard or DistributedDataParallel instead",
    ),
    ("colossalai.interface.model", "colossalai.zero.gemini.gemini_ddp"): (
        "ColossalAI's plugin",
        "its TorchDDPPlugin",
    ),
}
_SHARDED_EMBEDDINGS = (
    "TorchRec sends this model's sharded embeddings itself, and quantize_ does not compress them; "
    "for that, give its sharders a qcomm_codecs_registry"
)


class Audit:
    def __init__(self, modules: WeakSet[nn.Module]) -> None:
        self.modules, self.is_done = modules, False
        self._has_run_unsharded = False
        self._first: Any = None  # the module whose forward begins a step
        self._handles: list[Any] = []
        self._calls: dict[str, int] = {}
        self._in_context: set[str] = set()  # whose small messages may all have stayed exact
        self._split_over: dict[str, str] = {}  # a weight's name, by the name of its group

    def before_forward(self, module: nn.Module | None) -> None:
        """Notes a forward's start. The compiler cannot say which module it is running."""
        if switch.state.is_off:
            return
        if module is not None and not (self._has_run_unsharded or _is_sharded(module)):
            self._has_run_unsharded = True
            _warn_if_policy_is_rounded(module)
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if self.is_done or is_alone or not torch.is_grad_enabled():
            return
        if module is not None:
            self._first = self._first or ref(module)
            if self._first() is not module:
                return
        self._remove_hooks()  # the last forward had no backward
        trained = [p for m in self.modules for p in m.parameters(recurse=False) if p.requires_grad]
        configs = module_formats.configs_in(self._rows())
        is_sharded = any(map(_compat.is_managed_by_fsdp, self.modules))
        # FSDP2 may reduce in a wider type than its parameters have.
        dtypes = {torch.float32} if is_sharded or not trained else {p.dtype for p in trained}
        if problem := _traffic_out_of_reach(self.modules):
            self.finish(problem)
        elif not any(rounds_parameters(config, dtype) for config in configs for dtype in dtypes):
            has_deltas = any(config.weight_deltas for config in configs)
            self.finish(_DELTAS_ALONE if has_deltas and not is_sharded else None)
        elif any(map(_compat.has_python_reducer, trained)):
            problem = f"quantize_ cannot compress this model's gradients: {PYTHON_REDUCER}"
            self.finish(None if compressed_group_names() else problem)
        elif self._find_splits() or (trained and not self._has_our_comms()):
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
            self._in_context |= {group.group_name for group in ruled if _compat.is_listed(group)}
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
            self.finish(None if used or self._has_our_comms() else _NOTHING_COMPRESSED)

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _rows(self) -> list[module_formats.ModuleFormats]:
        return [row for module in self.modules if (row := module_formats.row_of(module))]

    def _has_our_comms(self) -> bool:
        return any(c.sharded or c.replicated or c.pipelined for c in self._rows())

    def _find_splits(self) -> bool:
        """Finds how chosen weights are split over groups other than FSDP2's."""
        self._split_over = {}
        if self._has_our_comms() and all(map(is_cautious, module_formats.configs_in(self._rows()))):
            return False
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
        shards = cache(lambda g: dict(zip(g.parameters, g.sharded_parameters, strict=True)))
        for module in self.modules:
            row = module_formats.row_of(module)
            for name, weight in module.named_parameters(recurse=False):
                if row is None or name not in row.weights:
                    continue
                group, described = shardings.group_of((module, name)) or (None, None)
                if isinstance(shard := shards(group)[described] if group else weight, DTensor):
                    yield (row.prefix or "") + name, (shard.device_mesh, shard.placements), group


def _ranks_of(group_name: str) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(_compat.group_named(group_name)))


def _calls_by_group() -> dict[str, int]:
    return {group.group_name: state.calls for group, state in list(states.items())}


def _traffic_out_of_reach(modules: Collection[nn.Module]) -> str | None:
    """Returns a warning if a framework sends some of this model's traffic. Call it in a forward.

    A module does not know its parent, and some wrappers leave nothing on it. So a wrapper is found
    by its code, which is either running or belongs to one of the modules.
    """
    parts = {part for module in modules for part in module.modules()}
    # Each of TorchRec's sharded modules has this dictionary. Its dense layers are under DDP.
    if any(getattr(part, "qcomm_codecs_registry", None) == {} for part in parts):
        return _SHARDED_EMBEDDINGS
    sources = {frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None)}
    sources |= {base.__module__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if DistributedDataParallel.__module__ in sources or any(map(_compat.is_managed_by_fsdp, parts)):
        return None  # the wrapper leaves the work to PyTorch
    for prefixes, words in _WRAPPERS.items():
        if any(source.startswith(prefixes) for source in sources):
            return _OWN_DATA_PARALLELISM.format(*words)
    return None


def _is_sharded(model: nn.Module) -> bool:
    return any(map(_compat.is_managed_by_fsdp, model.modules()))


@_compat.outside_modes()
def _warn_if_policy_is_rounded(model: nn.Module) -> None:
    """Warns if an unsharded model's weights equal those that FSDP2 rounds in another.

    DPO and GRPO would count the difference as the policy having moved from its reference. The
    values tell such a pair from a moving average. One weight is compared, and nothing is sent.
    """
    weight = next(_rounded_weights(model), None)
    if weight is None or hardware.is_capturing(weight.device):
        return
    if any(_are_equal(*pair) for pair in _shards_beside_parts_of(weight)):
        warnings.warn(
            f"this {type(model).__name__} has the weights of a model under fully_shard, but is not "
            "sharded itself, so only that model's weights are rounded and their outputs differ; if "
            "it is a reference model, as in DPO or GRPO, shard both alike, or give both the "
            '"lossless" recipe',
            stacklevel=2,
        )


def _is_rounded(owners: module_formats.Owners) -> bool:
    config = module_formats.weight_config(owners)
    return config is not None and weight_spec(config).format is not None


def _has_values(tensor: Tensor) -> bool:
    return not (_compat.has_own_dispatch(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor))


def _rounded_weights(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if _is_rounded([(module, name)]) and _has_values(local := _compat.local_tensor(weight)):
                yield local


def _shards_beside_parts_of(weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each rounded shard of a weight of this shape, and the part that it would hold."""
    for module in _compat.sharded_modules():
        for group in _compat.parameter_groups(module):
            if group.shard_process_group is None or group.shard_ranks == 1:
                continue
            for described, parameter in zip(
                group.parameters, group.sharded_parameters, strict=True
            ):
                shard, dim = _compat.local_tensor(parameter), described.shard_dim
                is_alike = described.shape == weight.shape and _is_rounded(described.owners)
                if is_alike and _has_values(shard) and shard.numel():
                    start = group.shard_process_group.rank() * described.padded_shard_shape[dim]
                    yield shard, weight.narrow(dim, start, shard.size(dim))


def _are_equal(shard: Tensor, part: Tensor) -> bool:
    """A reference is often a 16-bit copy of fp32 masters. Zeros are the same however they round."""
    return torch.equal(shard.to(part), part) and bool(part.any())
