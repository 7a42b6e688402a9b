"""DistributedDataParallel's all-reduce, compressed."""

from collections.abc import Callable, Iterator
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
from float8comm.distributed.transport.own_calls import sending_exact
from float8comm.format import check_compressible
from float8comm.scaling.state import CommSpec, CompressionState, Contents, ParamInfo

_OPERATION = "ddp all_reduce"
_models: WeakKeyDictionary[DistributedDataParallel, Callable[[], Any]] = WeakKeyDictionary()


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
        params = param_infos(ddp, group, self._config_of)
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


def param_infos(
    ddp: DistributedDataParallel,
    group: dist.ProcessGroup,
    config_of: Callable[[module_config.Owners], Float8CommConfig],
) -> dict[int, ParamInfo]:
    """By id of parameter."""
    params: dict[int, ParamInfo] = {}
    for module, name, label, parameter in parameters_of(ddp):
        spec = CommSpec() if label is None else gradient_spec(config_of([(module, name)]))
        if spec.format and parameter.requires_grad:
            check_gradient(label or name, module, parameter)
        sizes = group.size(), parameter.numel()
        param = ParamInfo((module, name), label or name, spec, *sizes, partial(_same, parameter))
        params.setdefault(id(parameter), param)
    return params


def _same(parameter: nn.Parameter) -> nn.Parameter:
    return parameter


def _bind_to_running_ddp(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and isinstance(module, DistributedDataParallel):
        bind_state_of(module)
    else:
        _bind_state_of_running_ddp()


@torch.compiler.assume_constant_result  # so the compiler runs it once, and breaks no graph
def _bind_state_of_running_ddp() -> None:
    if (ddp := _compat.running_ddp()) is not None:
        bind_state_of(ddp)


def bind_state_of(ddp: DistributedDataParallel) -> None:
    if (state := own_state(ddp)) is not None and state._compression is None:
        if not state._follows_marks and not state._is_copy:  # the user has just asked for it
            for module in ddp.modules():
                module_config.unmark_exact(module)
        state._bind(ddp)


def parameters_of(
    ddp: DistributedDataParallel,
) -> Iterator[tuple[nn.Module, str, str | None, nn.Parameter]]:
    """Each parameter's module, its name there and its full name, which is None if it is ignored."""
    model = model_of(ddp)
    names, ignored = module_config.names_under(model), ddp.parameters_to_ignore
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_ignored = f"{path}.{name}".lstrip(".") in ignored or f"{path}.{name}" in ignored
            yield module, name, None if is_ignored else names[module] + name, parameter


def check_gradient(name: str, module: nn.Module, parameter: Tensor) -> None:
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
            bind_state_of(ddp)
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
        with sending_exact(_OPERATION, 2 * nbytes * (ranks - 1) // ranks):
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


def own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)


def model_of(ddp: DistributedDataParallel) -> nn.Module:
    if ddp not in _models:
        _models[ddp] = ref(_compat.ddp_model(ddp))
    return _models[ddp]()
