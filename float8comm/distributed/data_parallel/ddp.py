"""DistributedDataParallel's all-reduce, compressed."""

import sys
import time
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats, switch
from float8comm.codec.segment import Segment
from float8comm.config import Float8CommConfig, config_or_default
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel.ddp_parameters import (
    check_has_its_parameters,
    model_of,
    param_infos,
    parameters_of,
)
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.distributed.transport.launch import connect_early
from float8comm.distributed.transport.state import sending_exact
from float8comm.distributed.transport.topology import check_same_nodes
from float8comm.scaling.state import CompressionState, Contents
from float8comm.tracking import all_reduce_bytes
from float8comm.watch import Watch

_OPERATION = "ddp all_reduce"
PYTHON_REDUCER = (
    "DDP's Python reducer has no buckets to compress; run forward and backward inside "
    "float8comm.distributed.compress_collectives(group), or give "
    "torch._dynamo.config.optimize_ddp another value"
)


class DDPHookState:
    """The state of ``ddp_hook``.

    Args:
        process_group: the group that DDP was given, which is also the default.
        config: how gradients travel; ``Float8CommConfig()`` if ``None``.

    Raises:
        TypeError: ``config`` is not a ``Float8CommConfig``.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        config: Float8CommConfig | None = None,
    ) -> None:
        self.process_group = process_group
        self.config = config_or_default(config)
        self._follows_marks = False  # the modules' own configs; pickles hold this name
        self._is_copy, self._asked_at = False, time.time()
        self._bound_to: object = None  # what _sources gave
        self._compression: CompressionState | None = None
        self._keys: dict[int, int] = {}  # by id of parameter
        self._twins: list[dist.ProcessGroup] = []  # whose nodes are yet to be compared
        self._active_ranks = 0  # in this backward, where join() asks to divide by them
        self._last_index = sys.maxsize  # of the last bucket that was divided so
        self._buckets: dict[int, tuple[object, Contents]] = {}  # by index
        self._hold: object = watch.hold()  # a hook is shown only buckets, so this finds its DDP
        Watch.note_change()

    def __reduce__(self) -> Any:
        state = {"_follows_marks": self._follows_marks, "_is_copy": True}
        return DDPHookState, (None, self.config), state

    @_compat.outside_modes()
    def _bind(self, ddp: DistributedDataParallel) -> None:
        check_has_its_parameters(ddp)
        model, group = model_of(ddp), self.process_group or ddp.process_group
        if not (self._compression or self._follows_marks or self._is_copy):
            for module in model.modules():  # the user's hook overrules an earlier dequantize_
                module_formats.unmark_exact(module, made_before=self._asked_at)
        owners = ([(module, name)] for module, name, _, _ in parameters_of(ddp))
        # DDP cannot give up a hook, so after dequantize_ ours stays, and follows the modules.
        if self._follows_marks or all(map(module_formats.is_exact, owners)):
            found = module_formats.comm_configs_under(model)
            self.config, self._follows_marks = module_formats.commonest_config(found), True
        params = param_infos(ddp, group, self._config_of)
        self._ddp, self._bound_to, self._buckets = ref(ddp), self._sources(model), {}
        self.process_group, self._keys = group, {found: key for key, found in enumerate(params)}
        self._compression = CompressionState(
            "replicate", list(params.values()), ddp.device, is_ddp=True
        )
        self._twins = _compat.ddp_replica_process_groups(p.parameter() for p in params.values())
        self._hold = watch.hold() if any(p.spec.format for p in params.values()) else None
        follow_optimizer([self._compression], [group])

    def _sources(self, model: nn.Module) -> object:
        """Returns what the formats depend on. While it stays equal, so do scales and residuals."""
        exact = [module for module in model.modules() if module_formats.is_exact([(module, "")])]
        return type(model), exact, self._follows_marks and module_formats.comm_configs_under(model)

    def _config_of(self, owners: module_formats.Owners) -> Float8CommConfig:
        if self._follows_marks or module_formats.is_exact(owners):
            return module_formats.gradient_config(owners, self.config)
        return self.config

    def _contents_of(self, index: int, parameters: list[Tensor], dtype: torch.dtype) -> Contents:
        assert self._compression is not None
        form = dtype, *map(id, parameters)  # DDP rebuilds its buckets after the first step
        if index not in self._buckets or self._buckets[index][0] != form:
            keys = {self._keys[id(parameter)]: parameter for parameter in parameters}
            pairs = [(key, _segment(self._compression, key, p, dtype)) for key, p in keys.items()]
            self._buckets[index] = form, Contents.of(pairs)
        return self._buckets[index][1]


def ddp_hook(state: DDPHookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients in compressed form, as DDP's communication hook.

    Args:
        state: as given to ``register_comm_hook``.
        bucket: passed by DDP.

    Raises:
        RuntimeError: the state was not given to ``register_comm_hook``.
        ValueError: ranks have different configs, a scaling policy meets ``join()``, or the
            groups of tensor-parallel ranks lie differently on nodes.

    Example::

        model.register_comm_hook(DDPHookState(), ddp_hook)
    """
    compression, group = state._compression, state.process_group
    if compression is None or group is None:
        raise RuntimeError("pass this DDPHookState to register_comm_hook, with ddp_hook")
    values, ranks, contents = bucket.buffer(), group.size(), None
    divisor = ranks
    if _compat.ddp_divides_by_active_ranks(state._ddp()):
        if bucket.index() <= state._last_index:  # a new backward, which may skip its first buckets
            state._active_ranks = _count_active_ranks(group, values.device)
        divisor, state._last_index = state._active_ranks, bucket.index()
    if not switch.state.is_off:
        if compression.scales and _compat.ddp_may_join(state._ddp()):
            raise ValueError(
                "a scaling policy needs every rank at every step, so it cannot work with DDP's "
                "join(); drop grad_scaling, or give all ranks the same number of batches"
            )
        check_same_config(compression, group)
        if not values.is_sparse:
            contents = state._contents_of(bucket.index(), bucket.parameters(), values.dtype)
    if ranks > 1 and contents and contents.is_compressed:
        while state._twins:
            check_same_nodes(group, state._twins[0], values.device)
            del state._twins[0]
        is_running_sum = compression.prepare_running_sum(contents.keys)
        if is_running_sum and compression.updater is None:
            follow_optimizer([compression], [group])
        work = all_reduce_gradients(
            *(_OPERATION, compression, contents, values, group, 1 / divisor),
            async_op=True,
            is_running_sum=is_running_sum,
        )
    else:
        with sending_exact(_OPERATION, _exact_bytes(values, ranks)):
            # DDP's own division, to the bit.
            shares = values.div_(divisor) if values.is_sparse else values.mul_(1 / divisor)
            work = dist.all_reduce(shares, group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _exact_bytes(values: Tensor, ranks: int) -> int:
    if values.is_sparse:  # each rank sends its distinct rows and their indices to every other
        rows = values.coalesce()
        return (rows.indices().nbytes + rows.values().nbytes) * (ranks - 1)
    return all_reduce_bytes(values.nbytes, ranks)


def _count_active_ranks(group: dist.ProcessGroup, device: torch.device) -> int:
    """Counts the ranks that have not joined. The others call the hook outside any backward."""
    count = torch.tensor(int(_compat.is_in_backward()), device=device)
    with sending_exact(_OPERATION, all_reduce_bytes(count.nbytes, group.size())):
        dist.all_reduce(count, group=group)
    return int(count)


def _segment(
    compression: CompressionState, key: int, parameter: Tensor, dtype: torch.dtype
) -> Segment:
    module, _ = compression.params[key].owner
    shape = parameter_rows(module, parameter.shape)
    # A channels-last gradient lies in another order, where rows of the last dimension are not.
    if not parameter.is_contiguous():
        shape = (parameter.size(0), parameter.numel() // parameter.size(0))
    return compression.segment(key, shape, dtype)


def _own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)


def _install(ddp: DistributedDataParallel) -> list[DistributedDataParallel]:
    """Follows the configs of the modules that DDP has wrapped, unless the user gave it our hook."""
    if _compat.ddp_uses_python_reducer(ddp):
        return [ddp]
    state, found = _own_state(ddp), module_formats.comm_configs_under(model := model_of(ddp))
    if state is None and any(config.grad_format for config in module_formats.configs_in(found)):
        _refuse_other_hook(ddp)
        state = DDPHookState()
        state._follows_marks = True
    if state is not None:
        if state._bound_to != state._sources(model) or not _compat.ddp_hook_name(ddp):
            _register(ddp, state)
    elif found and not any(c.replicated for c in found) and not _compat.ddp_hook_name(ddp):
        _compare_in_first_backward(ddp)
    for comm_config in found:
        comm_config.replicated = True
    return [ddp]


def _register(ddp: DistributedDataParallel, state: DDPHookState) -> None:
    state._bind(ddp)
    if not _compat.ddp_hook_name(ddp):  # a copy of DDP keeps the state but loses the hook
        ddp.register_comm_hook(state, ddp_hook)


def _before_hook(ddp: DistributedDataParallel, state: object = None, hook: object = None) -> None:
    """Binds a state that is being registered.

    A state that starts the watch in that very call is missed here, and met at the forward.
    """
    if isinstance(state, DDPHookState) and not (state._compression or _compat.ddp_hook_name(ddp)):
        state._is_copy, state._asked_at, watch.met[ddp] = False, time.time(), None
        state._bind(ddp)


watch: Watch[DistributedDataParallel] = Watch(
    _install, lambda: _compat.watch_ddps(watch.update, _before_hook)
)


def replicas_under(model: nn.Module, *, start: bool = True) -> list[DistributedDataParallel]:
    """Returns the DDPs in a model.

    With ``start``, a ``replicate()`` that has not run makes its DDP now.
    """
    found = (_compat.ddp_behind(module, start=start) for module in model.modules())
    return [ddp for ddp in found if ddp is not None]


def compression_states(model: nn.Module) -> list[CompressionState]:
    replicas = replicas_under(model)
    for ddp in replicas:
        watch.update(ddp)
    return [s._compression for s in map(_own_state, replicas) if s and s._compression]


def check_can_compress(ddp: DistributedDataParallel) -> None:
    if _own_state(ddp) is None:
        _refuse_other_hook(ddp)


def _refuse_other_hook(ddp: DistributedDataParallel) -> None:
    if registered := _compat.ddp_hook_name(ddp):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )


def compress_gradients(ddp: DistributedDataParallel, config: Float8CommConfig) -> None:
    if _compat.ddp_uses_python_reducer(ddp):
        raise ValueError(f"cannot compress these gradients: {PYTHON_REDUCER}")
    check_has_its_parameters(ddp)
    if (state := _own_state(ddp)) is None:
        _refuse_other_hook(ddp)
        state = DDPHookState()
    state.config, state._follows_marks = config, False
    _register(ddp, state)
    connect(ddp, ddp.module, config.grad_format is not None)


def connect(ddp: DistributedDataParallel, model: nn.Module, will_reduce: bool) -> None:
    """Takes NCCL's memory before training does. Two ranks only gather, which needs no more."""
    ignored = _compat.ddp_ignored_names(model)  # which may be on another device
    parameter = next((p for name, p in model.named_parameters() if name not in ignored), None)
    if parameter is not None and ddp.process_group.size() > 2:
        connect_early(ddp.process_group, parameter.device, will_reduce)


def hooked_around(model: nn.Module) -> list[DistributedDataParallel]:
    """Returns the DDPs that have our hook and hold any part of this model."""
    parts, known = set(model.modules()), [*replicas_under(model, start=False), *watch.met]
    return [
        ddp
        for ddp in dict.fromkeys(known)
        if _own_state(ddp) and not parts.isdisjoint(model_of(ddp).modules())
    ]


def _compare_in_first_backward(ddp: DistributedDataParallel) -> None:
    """Compares configs on a rank with no format, and so no hook.

    One that has a format would wait for it.
    """
    weak = ref(ddp)

    def compare(_: Tensor) -> None:
        ddp = weak()
        if not handles or switch.state.is_off or not getattr(ddp, "require_backward_grad_sync", 1):
            return
        while handles:
            _compat.after_backward(handles.pop().remove)
        # Under join(), a rank may never run a backward.
        if ddp is not None and not _compat.ddp_hook_name(ddp) and not _compat.ddp_may_join(ddp):
            params = param_infos(ddp, ddp.process_group, lambda _: module_formats.EXACT).values()
            compression = CompressionState("replicate", list(params), ddp.device)
            check_same_config(compression, ddp.process_group)

    handles = [
        p.register_post_accumulate_grad_hook(compare) for p in ddp.parameters() if p.requires_grad
    ]
