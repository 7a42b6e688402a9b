"""DistributedDataParallel's all-reduce, compressed."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat
from float8comm.codec.segment import Segment
from float8comm.config import Float8CommConfig, config_or_default, gradient_spec
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import module_config
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.transport.agreement import check_same, check_same_config
from float8comm.format import check_compressible
from float8comm.scaling.state import CompressionState, Contents, ParamInfo
from float8comm.tracking import TrafficMeter

_OPERATION = "ddp all_reduce"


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
        self._compression: CompressionState | None = None
        self._keys: dict[int, int] = {}  # by id of parameter
        self._buckets: dict[int, tuple[object, Contents]] = {}  # by index
        self._find_model()

    def __reduce__(self) -> Any:
        return DDPHookState, (None, self.config), {"_follows_marks": self._follows_marks}

    def _find_model(self) -> None:
        """A hook is shown only buckets. The DDP that runs a forward with this state owns it."""
        weak = ref(self)

        @torch.compiler.disable
        def look(module: torch.nn.Module, _: object) -> None:
            ddp = module if isinstance(module, DistributedDataParallel) else _compat.running_ddp()
            if (state := weak()) is None:
                handle.remove()
            elif ddp is not None and state is _own_state(ddp):
                state._bind(ddp)

        handle = self._search = register_module_forward_pre_hook(look)

    def _bind(self, ddp: DistributedDataParallel) -> CompressionState:
        group = self.process_group or ddp.process_group
        params: dict[int, ParamInfo] = {}
        for module, prefix in module_config.names_under(ddp.module).items():
            for name, parameter in module.named_parameters(recurse=False):
                config = self.config
                if self._follows_marks:
                    config = module_config.gradient_config([(module, name)], config)
                spec = gradient_spec(config)
                if spec.format and parameter.requires_grad:
                    _check_gradient(prefix + name, module, parameter)
                param = ParamInfo(
                    (module, name), prefix + name, spec, group.size(), parameter.numel()
                )
                params.setdefault(id(parameter), param)
        self._search.remove()
        self._ddp, self._buckets = ref(ddp), {}
        self.process_group, self._keys = group, {found: key for key, found in enumerate(params)}
        self._compression = CompressionState("replicate", list(params.values()), ddp.device)
        follow_optimizer([self._compression], [group])
        if not _compat.ddp_hook_name(ddp):  # a copy of DDP keeps the state but loses the hook
            ddp.register_comm_hook(self, ddp_hook)
        return self._compression

    def _contents_of(self, index: int, parameters: list[Tensor], dtype: torch.dtype) -> Contents:
        assert self._compression is not None
        form = dtype, *map(id, parameters)  # DDP rebuilds its buckets after the first step
        if index not in self._buckets or self._buckets[index][0] != form:
            keys = {self._keys[id(parameter)]: parameter for parameter in parameters}
            pairs = [(key, _segment(self._compression, key, p, dtype)) for key, p in keys.items()]
            self._buckets[index] = form, Contents.of(pairs)
        return self._buckets[index][1]


def _check_gradient(name: str, module: torch.nn.Module, parameter: Tensor) -> None:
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
        RuntimeError: the hook was registered after the forward.
        ValueError: ranks have different configs, or a scaling policy meets ``join()``.

    Example::

        model.register_comm_hook(DDPHookState(), ddp_hook)
    """
    compression, group = state._compression, state.process_group
    if compression is None or group is None:
        raise RuntimeError("pass this DDPHookState to register_comm_hook before the first forward")
    if compression.scales and _compat.ddp_may_join(state._ddp()):
        raise ValueError(
            "a scaling policy needs every rank at every step, so it cannot work with DDP's join(); "
            "drop grad_scaling, or give all ranks the same number of batches"
        )
    check_same_config(compression, group)
    values, ranks = bucket.buffer(), group.size()
    contents = state._contents_of(bucket.index(), bucket.parameters(), values.dtype)
    if ranks > 1 and contents.is_compressed:
        work = all_reduce_gradients(
            _OPERATION, compression, contents, values, group, 1 / ranks, True
        )
    else:
        TrafficMeter(_OPERATION).add(2 * values.nbytes * (ranks - 1) // ranks, 1.0)
        work = dist.all_reduce(values.div_(ranks), group=group, async_op=True)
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
    """What is known of a DDP that has run a module with a config."""

    configs: list[Float8CommConfig] = field(default_factory=list)
    is_current: bool = False
    is_compared: bool = False  # with the other ranks


_replicas: WeakKeyDictionary[DistributedDataParallel, _Replica] = WeakKeyDictionary()


def reread_configs() -> None:
    """After a module's config has changed. A module does not know which DDP holds it."""
    for replica in _replicas.values():
        replica.is_current = False


def install_hook(
    ddp: DistributedDataParallel, config: Float8CommConfig, *, follows_modules: bool = False
) -> None:
    state = _own_state(ddp)
    if state is None and (registered := _compat.ddp_hook_name(ddp)):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )
    state = state or DDPHookState()
    state.config, state._follows_marks = config, follows_modules
    state._bind(ddp)


def install_comms(ddp: DistributedDataParallel) -> None:
    """Follows the configs of the modules that DDP has wrapped, unless the user gave it our hook."""
    state = _own_state(ddp)
    if state is not None and not state._follows_marks:
        return
    replica = _replicas.get(ddp) or _replicas.setdefault(ddp, _Replica())
    if not replica.is_current:
        found = module_config.comm_configs_under(ddp.module)
        configs = module_config.configs_in(found)
        if configs != replica.configs and (state or any(config.grad_format for config in configs)):
            install_hook(ddp, module_config.commonest_config(found), follows_modules=True)
        replica.configs, replica.is_current = configs, True
    # A rank with no format installs no hook, so the hook's own check would wait for it. One rank
    # may evaluate alone, so this waits for training.
    if replica.configs and not replica.is_compared and torch.is_grad_enabled():
        formats = sorted({str(config.grad_format) for config in replica.configs})
        check_same(ddp.process_group, "ddp", {"grad_format": ", ".join(formats)})
        replica.is_compared = True


def compression_states(ddp: DistributedDataParallel) -> list[CompressionState]:
    state = _own_state(ddp)
    return [] if state is None else [state._compression or state._bind(ddp)]


def _own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)
