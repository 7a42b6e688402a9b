"""DistributedDataParallel's all-reduce, compressed."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, switch
from float8comm.codec.segment import Segment
from float8comm.config import Float8CommConfig, config_or_default, gradient_spec
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import module_config
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.format import check_compressible
from float8comm.scaling.state import CommSpec, CompressionState, Contents, ParamInfo
from float8comm.tracking import TrafficMeter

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
        self._is_copy = False
        self._compression: CompressionState | None = None
        self._keys: dict[int, int] = {}  # by id of parameter
        self._buckets: dict[int, tuple[object, Contents]] = {}  # by index
        self._find_model()

    def __reduce__(self) -> Any:
        return (
            DDPHookState,
            (None, self.config),
            {"_follows_marks": self._follows_marks, "_is_copy": True},
        )

    def _find_model(self) -> None:
        """A hook is shown only buckets. The DDP that runs a forward with this state owns it."""
        handle = register_module_forward_pre_hook(_bind_to_running_ddp)
        self._end_search = finalize(self, handle.remove)

    @_compat.plain_modes()
    def _bind(self, ddp: DistributedDataParallel) -> CompressionState:
        group = self.process_group or ddp.process_group
        params = _params(ddp, group, self._config_of)
        self._ddp, self._buckets = ref(ddp), {}
        self.process_group, self._keys = group, {found: key for key, found in enumerate(params)}
        self._compression = CompressionState("replicate", list(params.values()), ddp.device)
        follow_optimizer([self._compression], [group])
        if not _compat.ddp_hook_name(ddp):  # a copy of DDP keeps the state but loses the hook
            ddp.register_comm_hook(self, ddp_hook)
        return self._compression

    def _config_of(self, owners: module_config.Owners) -> Float8CommConfig:
        if self._follows_marks or module_config.is_exact(owners):
            return module_config.gradient_config(owners, self.config)
        return self.config

    def _contents_of(self, index: int, parameters: list[Tensor], dtype: torch.dtype) -> Contents:
        assert self._compression is not None
        form = dtype, *map(id, parameters)  # DDP rebuilds its buckets after the first step
        if index not in self._buckets or self._buckets[index][0] != form:
            keys = {self._keys[id(parameter)]: parameter for parameter in parameters}
            pairs = [(key, _segment(self._compression, key, p, dtype)) for key, p in keys.items()]
            self._buckets[index] = form, Contents.of(pairs)
        return self._buckets[index][1]


def _params(
    ddp: DistributedDataParallel,
    group: dist.ProcessGroup,
    config_of: Callable[[module_config.Owners], Float8CommConfig],
) -> dict[int, ParamInfo]:
    """By id of parameter."""
    params: dict[int, ParamInfo] = {}
    for module, name, label, parameter in _parameters_of(ddp):
        spec = CommSpec() if label is None else gradient_spec(config_of([(module, name)]))
        if spec.format and parameter.requires_grad:
            _check_gradient(label or name, module, parameter)
        sizes = group.size(), parameter.numel()
        param = ParamInfo((module, name), label or name, spec, *sizes, partial(_same, parameter))
        params.setdefault(id(parameter), param)
    return params


def _same(parameter: nn.Parameter) -> nn.Parameter:
    return parameter


def _bind_to_running_ddp(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and isinstance(module, DistributedDataParallel):
        _bind_state_of(module)
    else:
        _bind_state_of_running_ddp()


@torch.compiler.assume_constant_result  # so the compiler runs it once, and breaks no graph
def _bind_state_of_running_ddp() -> None:
    if (ddp := _compat.running_ddp()) is not None:
        _bind_state_of(ddp)


def _bind_state_of(ddp: DistributedDataParallel) -> None:
    if (state := _own_state(ddp)) is not None and state._compression is None:
        if not state._follows_marks and not state._is_copy:  # the user has just asked for it
            for module in ddp.modules():
                module_config.unmark_exact(module)
        state._bind(ddp)


def _parameters_of(
    ddp: DistributedDataParallel,
) -> Iterator[tuple[nn.Module, str, str | None, nn.Parameter]]:
    """Each parameter's module, its name there and its full name, which is None if it is ignored."""
    model = _replica(ddp).model()
    names, ignored = module_config.names_under(model), ddp.parameters_to_ignore
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_ignored = f"{path}.{name}".lstrip(".") in ignored or f"{path}.{name}" in ignored
            yield module, name, None if is_ignored else names[module] + name, parameter


def _check_gradient(name: str, module: nn.Module, parameter: Tensor) -> None:
    check_compressible(name, parameter)
    if getattr(module, "sparse", False):
        raise ValueError(
            f"{name} has sparse gradients, which cannot be compressed; "
            "construct it with sparse=False"
        )


def ddp_hook(state: DDPHookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook that averages each bucket of gradients in compressed form.

    Args:
        state: as given to ``register_comm_hook``.
        bucket: passed by DDP.

    Raises:
        RuntimeError: the state was not given to ``register_comm_hook``.
        ValueError: ranks have different configs, or a scaling policy meets ``join()``.

    Example::

        model.register_comm_hook(DDPHookState(), ddp_hook)
    """
    if state._compression is None:  # this rank has run no forward, or none that was seen
        for ddp in _compat.every_ddp():
            _bind_state_of(ddp)
    state._end_search()  # not when it is found: the compiler may be guarding on the global hook
    compression, group = state._compression, state.process_group
    if compression is None or group is None:
        raise RuntimeError("pass this DDPHookState to register_comm_hook, with ddp_hook")
    values, ranks, contents = bucket.buffer(), group.size(), None
    if not switch.state.is_off:
        if compression.scales and _compat.ddp_may_join(state._ddp()):
            raise ValueError(
                "a scaling policy needs every rank at every step, so it cannot work with DDP's "
                "join(); drop grad_scaling, or give all ranks the same number of batches"
            )
        check_same_config(compression, group)
        contents = state._contents_of(bucket.index(), bucket.parameters(), values.dtype)
    if ranks > 1 and contents and contents.is_compressed:
        work = all_reduce_gradients(
            _OPERATION, compression, contents, values, group, 1 / ranks, True, is_ddp=True
        )
    else:
        nbytes = 0 if values.is_sparse else values.nbytes
        TrafficMeter(_OPERATION).add(2 * nbytes * (ranks - 1) // ranks, 1.0)
        # DDP's own division, to the bit.
        work = dist.all_reduce(values.mul_(1 / ranks), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _segment(
    compression: CompressionState, key: int, parameter: Tensor, dtype: torch.dtype
) -> Segment:
    module, _ = compression.params[key].owner
    shape = parameter_rows(module, parameter.shape)
    # A channels-last gradient lies in another order, where rows of the last dimension are not.
    if not parameter.is_contiguous():
        shape = (parameter.size(0), parameter.numel() // parameter.size(0))
    return compression.segment(key, shape, dtype)


@dataclass
class _Replica:
    """What is known of a DDP that has met float8comm."""

    model: Callable[[], Any]  # a weak reference
    configs: list[Float8CommConfig] = field(default_factory=list)
    is_current: bool = False


_replicas: WeakKeyDictionary[DistributedDataParallel, _Replica] = WeakKeyDictionary()


def _replica(ddp: DistributedDataParallel) -> _Replica:
    if ddp not in _replicas:
        _replicas[ddp] = _Replica(ref(_compat.ddp_model(ddp)))
    return _replicas[ddp]


def replicas_under(model: nn.Module) -> list[DistributedDataParallel]:
    found = (_compat.ddp_behind(module, start=True) for module in model.modules())
    return [ddp for ddp in found if ddp is not None]


def replicas_touching(model: nn.Module) -> list[DistributedDataParallel]:
    """The DDPs that are in the model, or else those that it is in."""
    if inside := [d for d in map(_compat.ddp_behind, model.modules()) if d is not None]:
        return inside
    # A DDP holds each of its parameters, so this spares most calls the search.
    held = next((p for p in model.parameters() if p.requires_grad), None)
    if held is None or not dist.is_initialized() or not _compat.is_in_use(held):
        return []
    return [ddp for ddp in _compat.every_ddp() if any(p is held for p in ddp.parameters())]


def reread_configs() -> None:
    """After a module's config has changed. A module does not know which DDP holds it."""
    for ddp, replica in _replicas.items():
        replica.is_current = ddp._float8comm_has_looked = False  # type: ignore[assignment]


def check_can_compress(ddp: DistributedDataParallel, modules: Container[nn.Module]) -> None:
    if (state := _own_state(ddp)) is None:
        _refuse_other_hook(ddp)
    if state is None or state._follows_marks:
        for module, _, label, parameter in _parameters_of(ddp):
            if label and module in modules and parameter.requires_grad:
                _check_gradient(label, module, parameter)


def _refuse_other_hook(ddp: DistributedDataParallel) -> None:
    if registered := _compat.ddp_hook_name(ddp):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )


def install_hook(
    ddp: DistributedDataParallel, config: Float8CommConfig, *, follows_modules: bool = False
) -> None:
    if _compat.ddp_uses_python_reducer(ddp):
        raise ValueError(f"cannot compress these gradients: {PYTHON_REDUCER}")
    if (state := _own_state(ddp)) is None:
        _refuse_other_hook(ddp)
    state = state or DDPHookState()
    state._end_search()
    state.config, state._follows_marks = config, follows_modules
    state._bind(ddp)


def install_comms(ddp: DistributedDataParallel) -> None:
    """Follows the configs of the modules that DDP has wrapped, unless the user gave it our hook."""
    if (replica := _replica(ddp)).is_current or _compat.ddp_uses_python_reducer(ddp):
        return
    state, found = _own_state(ddp), module_config.comm_configs_under(replica.model())
    configs = module_config.configs_in(found)
    is_wanted = state._follows_marks if state else any(config.grad_format for config in configs)
    if is_wanted and configs != replica.configs:
        install_hook(ddp, module_config.commonest_config(found), follows_modules=True)
    elif configs and not replica.configs and not _compat.ddp_hook_name(ddp):
        _compare_in_first_backward(ddp)
    replica.configs, replica.is_current = configs, True
    for comm_config in found:
        comm_config.replicated = True


def _compare_in_first_backward(ddp: DistributedDataParallel) -> None:
    """For a rank with no format, and so no hook. One that has a format would wait for it."""
    weak = ref(ddp)

    def compare(_: Tensor) -> None:
        ddp = weak()
        if not handles or switch.state.is_off or not getattr(ddp, "require_backward_grad_sync", 1):
            return
        _compat.after_backward(partial(_remove, handles.copy()))
        handles.clear()
        # Under join(), a rank may never run a backward.
        if ddp is not None and not _compat.ddp_hook_name(ddp) and not _compat.ddp_may_join(ddp):
            params = _params(ddp, ddp.process_group, lambda _: module_config.EXACT).values()
            compression = CompressionState("replicate", list(params), ddp.device)
            check_same_config(compression, ddp.process_group)

    handles = [
        p.register_post_accumulate_grad_hook(compare) for p in ddp.parameters() if p.requires_grad
    ]


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def install_when_needed(ddp: DistributedDataParallel) -> None:
    """Not yet, since the user may register a hook. But before any rank's first all-reduce.

    A rank's first batch may run no module that has a config, and under ``join()`` it may have none.
    """
    vars(ddp)["join_hook"] = _compat.WeakMethod(_join_hook, ddp)
    if not _compat.has_forward_pre_hook(ddp, _before_forward):
        ddp.register_forward_pre_hook(_before_forward)


def _before_forward(ddp: DistributedDataParallel, _: object) -> None:
    if not torch.compiler.is_compiling():
        install_comms(ddp)


def _join_hook(ddp: DistributedDataParallel, **options: Any) -> Any:
    hook = type(ddp).join_hook(ddp, **options)
    install_comms(ddp)
    return hook


def undo(ddp: DistributedDataParallel) -> None:
    """After ``dequantize_``. DDP cannot give up a hook, so ours stays and sends exact."""
    replica = _replica(ddp)
    found = module_config.comm_configs_under(replica.model())
    replica.configs = module_config.configs_in(found)
    if not found:
        vars(ddp).pop("join_hook", None)
        _compat.remove_forward_pre_hook(ddp, _before_forward)
    if (state := _own_state(ddp)) is None:
        return
    owners = ([(module, name)] for module, name, _, _ in _parameters_of(ddp))
    if state._follows_marks or all(map(module_config.is_exact, owners)):
        state.config, state._follows_marks = module_config.commonest_config(found), True
    state._bind(ddp)


def compression_states(ddp: DistributedDataParallel) -> list[CompressionState]:
    _bind_state_of(ddp)
    state = _own_state(ddp)
    return [state._compression] if state and state._compression else []


def _own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)
