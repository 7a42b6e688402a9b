"""DistributedDataParallel's all-reduce, compressed."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats, switch
from float8comm.codec.segment import Segment
from float8comm.config import Float8CommConfig, config_or_default, gradient_spec
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.distributed.transport.launch import connect_early, sending_exact
from float8comm.distributed.transport.topology import check_same_nodes
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.module_formats import (
    FormatTable,
    GradientChoice,
    LazyInstaller,
    Owners,
    gradient_choices,
)
from float8comm.scaling.state import CommSpec, CompressionState, Contents, ParamInfo
from float8comm.tracking import all_reduce_bytes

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
        config: how gradients travel, or a recipe's name. ``None`` is ``"fp8"``.

    Raises:
        TypeError: ``config`` is neither a ``Float8CommConfig`` nor a name.
        ValueError: the recipe is unknown.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        config: Float8CommConfig | str | None = None,
    ) -> None:
        self.process_group = process_group
        self._choose(config_or_default(config))
        self._bound_to: object = None  # what _sources gave
        self._compression: CompressionState | None = None
        self._keys: dict[int, int] = {}  # by id of parameter
        self._replica_groups: list[dist.ProcessGroup] = []  # whose nodes are yet to be compared
        self._active_ranks = 0  # in this backward, where join() asks to divide by them
        self._last_index = sys.maxsize  # of the last bucket that was divided so
        self._buckets: dict[int, tuple[object, Contents]] = {}  # by index
        # Keeps the patches installed that bind this state to its DDP.
        self._patches: object = installer.hold()

    def __reduce__(self) -> Any:
        # The key is the one that released pickles have.
        return DDPHookState, (None, self.config), {"_follows_marks": self not in gradient_choices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_follows_marks"]:
            del gradient_choices[self]

    def _choose(self, config: Float8CommConfig) -> None:
        self.config = config
        gradient_choices[self] = GradientChoice(CommSpec(), gradient_spec(config))

    @_compat.outside_modes()
    def _bind(self, ddp: DistributedDataParallel) -> None:
        check_has_its_parameters(ddp)
        model, group = _model_of(ddp), self.process_group or ddp.process_group
        # DDP cannot give up a hook, so after dequantize_ ours stays, and follows the modules.
        owners = ([(m, "")] for m in model.modules() if module_formats.has_parameters(m))
        module_formats.drop_choice_if_dequantized(self, owners)
        spec_of = partial(FormatTable(model).gradient_spec, wrapper=self, reduction="replicate")
        params = _param_infos(ddp, group, spec_of)
        self._ddp, self._bound_to, self._buckets = ref(ddp), self._sources(model), {}
        self.process_group = group
        self._keys = {id(param.parameter()): key for key, param in enumerate(params)}
        self._compression = CompressionState("replicate", params, ddp.device, is_ddp=True)
        self._replica_groups = _compat.ddp_replica_process_groups(p.parameter() for p in params)
        self._patches = installer.hold() if any(param.spec.format for param in params) else None
        follow_optimizer([self._compression], [group])

    def _sources(self, model: nn.Module) -> object:
        """Returns what the formats depend on. While it stays equal, so do scales and residuals."""
        exact = [m for m in model.modules() if module_formats.is_dequantized([(m, "")])]
        return type(model), exact, gradient_choices.get(self) or module_formats.rows_under(model)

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
        while state._replica_groups:
            check_same_nodes(group, state._replica_groups[0], values.device)
            del state._replica_groups[0]
        is_running_sum = compression.prepare_running_sum(contents.keys)
        if is_running_sum and compression.updater is None:
            follow_optimizer([compression], [group])
        work = all_reduce_gradients(
            *(_OPERATION, compression, contents, values, group, 1 / divisor),
            async_op=True,
            is_running_sum=is_running_sum,
        )
    else:
        with sending_exact(_OPERATION, group, values.device, _exact_bytes(values, ranks)):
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
    with sending_exact(_OPERATION, group, device, all_reduce_bytes(count.nbytes, group.size())):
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
    """Makes the hook match the table, and registers it if there is a gradient to compress."""
    if _compat.ddp_uses_python_reducer(ddp):
        return [ddp]
    state, rows = _own_state(ddp), module_formats.rows_under(model := _model_of(ddp))
    has_hook = bool(_compat.ddp_hook_name(ddp))
    if state is None and any(config.grad_format for config in module_formats.configs_in(rows)):
        check_can_compress(ddp)
        state = DDPHookState()
        del gradient_choices[state]  # it is to follow the modules
    if state is None:
        if rows and not has_hook and not any(row.replicated for row in rows):
            _compare_in_first_backward(ddp)
    elif not has_hook:  # a copy of DDP keeps the state but loses the hook
        state._bind(ddp)
        ddp.register_comm_hook(state, ddp_hook)
    elif state._compression is None:
        _accept(ddp, state, state.config)
    elif state._bound_to != state._sources(model):
        state._bind(ddp)
    for row in rows:
        row.replicated = True
    return [ddp]


def _accept(ddp: DistributedDataParallel, state: DDPHookState, config: Float8CommConfig) -> None:
    """Binds a state to the user's own choice, which overrules an earlier ``dequantize_``."""
    check_has_its_parameters(ddp)
    module_formats.forget_dequantized(_model_of(ddp).modules())
    state._choose(config)
    state._bind(ddp)


def _before_hook(ddp: DistributedDataParallel, state: object = None, hook: object = None) -> None:
    """Binds a state that is being registered.

    A state that installs the patches in that very call is missed here, and left to ``_install``.
    """
    if isinstance(state, DDPHookState) and not (state._compression or _compat.ddp_hook_name(ddp)):
        _accept(ddp, state, state.config)


installer: LazyInstaller[DistributedDataParallel] = LazyInstaller(
    _install, lambda: _compat.watch_ddps(installer.update, _before_hook, installer.invalidate)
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
        installer.update(ddp)
    return [s._compression for s in map(_own_state, replicas) if s and s._compression]


def check_can_compress(ddp: DistributedDataParallel) -> None:
    if _own_state(ddp) is None and (registered := _compat.ddp_hook_name(ddp)):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )


def compress_gradients(ddp: DistributedDataParallel, config: Float8CommConfig) -> None:
    if _compat.ddp_uses_python_reducer(ddp):
        raise ValueError(f"cannot compress these gradients: {PYTHON_REDUCER}")
    check_can_compress(ddp)
    _accept(ddp, state := _own_state(ddp) or DDPHookState(), config)
    if not _compat.ddp_hook_name(ddp):
        ddp.register_comm_hook(state, ddp_hook)
    connect(ddp, ddp.module, config.grad_format is not None)


def connect(ddp: DistributedDataParallel, model: nn.Module, will_reduce: bool) -> None:
    """Takes NCCL's memory before training does. Two ranks only gather, which needs no more."""
    ignored = _compat.ddp_ignored_names(model)  # which may be on another device
    parameter = next((p for name, p in model.named_parameters() if name not in ignored), None)
    if parameter is not None and ddp.process_group.size() > 2:
        connect_early(ddp.process_group, parameter.device, will_reduce)


def hooked_around(model: nn.Module) -> list[DistributedDataParallel]:
    """Returns the DDPs that have our hook and hold any part of this model."""
    parts = set(model.modules())
    known = [*replicas_under(model, start=False), *installer.installed_version]
    return [
        ddp
        for ddp in dict.fromkeys(known)
        if _own_state(ddp) and not parts.isdisjoint(_model_of(ddp).modules())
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
            params = _param_infos(ddp, ddp.process_group, lambda _: CommSpec())
            check_same_config(CompressionState("replicate", params, ddp.device), ddp.process_group)

    handles = [
        p.register_post_accumulate_grad_hook(compare) for p in ddp.parameters() if p.requires_grad
    ]


def _model_of(ddp: DistributedDataParallel) -> nn.Module:
    """Returns the model, or where ``replicate()`` hides it, its parts that have a row."""
    if type(model := _compat.ddp_model(ddp)) is not nn.ParameterList:
        return model
    owners = {p: m for m in module_formats.configured for p in m.parameters(recurse=False)}
    return nn.ModuleList([*dict.fromkeys(owners[p] for p in model if p in owners), model])


def _param_infos(
    ddp: DistributedDataParallel, group: dist.ProcessGroup, spec_of: Callable[[Owners], CommSpec]
) -> list[ParamInfo]:
    """Describes each parameter, as the first module that has it."""
    table, ignored = FormatTable(model := _model_of(ddp)), ddp.parameters_to_ignore
    params: dict[Tensor, ParamInfo] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_ignored = f"{path}.{name}".lstrip(".") in ignored or f"{path}.{name}" in ignored
            is_exact = is_ignored or parameter.dtype not in HIGH_PRECISION_DTYPES
            spec = CommSpec() if is_exact else spec_of([(module, name)])
            label = name if is_ignored else table.name(module, name)
            sizes, get = (group.size(), parameter.numel()), partial(lambda same: same, parameter)
            params.setdefault(parameter, ParamInfo((module, name), label, spec, *sizes, get))
    return list(params.values())


def check_has_its_parameters(ddp: DistributedDataParallel) -> None:
    """Refuses a change to a DDP whose modules no longer show which parameters are theirs."""
    hidden = set(_compat.ddp_localized_parameters(ddp)) - set(ddp.module.parameters())
    if hidden:
        raise ValueError(
            "under tensor parallelism, DDP's first forward takes the parameters out of their "
            "modules, so compression cannot be changed after it; choose it before that forward, "
            "and use disabled() to turn it off"
        )
