"""DistributedDataParallel's all-reduce, compressed."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat
from float8comm.codec.layout import Segment
from float8comm.config import Float8CommConfig, config_or_default, gradient_spec
from float8comm.distributed.algorithms import flat
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import module_config
from float8comm.distributed.data_parallel.scale_updater import follow_optimizer
from float8comm.distributed.transport.agreement import check_same, check_same_config
from float8comm.distributed.transport.base import Link
from float8comm.distributed.transport.work import launch
from float8comm.format import check_compressible
from float8comm.scaling.state import CompressionState, ParamInfo
from float8comm.tracking import TrafficMeter

_OPERATION = "ddp all_reduce"


class DDPHookState:
    """The state of ``ddp_hook``.

    Args:
        process_group: the group that DDP was given, which is also the default.
        config: how gradients travel; ``Float8CommConfig()`` if ``None``.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        config: Float8CommConfig | None = None,
    ) -> None:
        self.process_group = process_group
        self.config = config_or_default(config)
        self._follows_marks = False
        self._compression: CompressionState | None = None
        self._keys: dict[int, int] = {}  # by id of parameter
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
        self._ddp = ref(ddp)
        self.process_group, self._keys = group, {found: key for key, found in enumerate(params)}
        self._compression = CompressionState("replicate", list(params.values()), ddp.device)
        follow_optimizer([self._compression], [group])
        if not _compat.ddp_hook_name(ddp):  # a copy of DDP keeps the state but loses the hook
            ddp.register_comm_hook(self, ddp_hook)
        return self._compression


def _check_gradient(name: str, module: torch.nn.Module, parameter: Tensor) -> None:
    check_compressible(name, parameter)
    if getattr(module, "sparse", False):
        raise ValueError(
            f"{name} has sparse gradients, which cannot be compressed; "
            "construct it with sparse=False"
        )


def ddp_hook(state: DDPHookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook that averages each bucket of gradients in compressed form.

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
    values, ranks, parameters = bucket.buffer(), group.size(), bucket.parameters()
    keys = [state._keys[id(parameter)] for parameter in parameters]
    segments = tuple(
        _segment(compression, *pair, values) for pair in zip(keys, parameters, strict=True)
    )

    def reduce(link: Link) -> None:
        with compression.reducing(link.meter, keys, segments, values[None], values) as link.context:
            flat.all_reduce(link, segments, values, 1 / ranks)

    if ranks > 1 and any(segment.group for segment in segments):
        work = launch(_OPERATION, group, reduce, [], [values], async_op=True)
    else:
        TrafficMeter(_OPERATION).add(2 * values.nbytes * (ranks - 1) // ranks, 1.0)
        work = dist.all_reduce(values.div_(ranks), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _segment(compression: CompressionState, key: int, parameter: Tensor, bucket: Tensor) -> Segment:
    module, _ = compression.params[key].owner
    shape = parameter_rows(module, parameter.shape)
    # A channels-last gradient lies in another order, where rows of the last dimension are not.
    if not parameter.is_contiguous():
        shape = (parameter.size(0), parameter.numel() // parameter.size(0))
    return compression.segment(key, shape, bucket)


_read: WeakKeyDictionary[DistributedDataParallel, tuple[int, list[Float8CommConfig]]]
_read = WeakKeyDictionary()
_compared: WeakSet[DistributedDataParallel] = WeakSet()


def install_hook(
    ddp: DistributedDataParallel, config: Float8CommConfig, *, follows_marks: bool = False
) -> None:
    state = _own_state(ddp)
    if state is None and (registered := _compat.ddp_hook_name(ddp)):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )
    state = state or DDPHookState()
    state.config, state._follows_marks = config, follows_marks
    state._bind(ddp)


def install_comms(ddp: DistributedDataParallel) -> None:
    """Acts on the marks in a model that DDP has wrapped, unless the user gave it our hook."""
    state = _own_state(ddp)
    if state is not None and not state._follows_marks:
        return
    edits, configs = _read.get(ddp, (None, []))
    if edits != module_config.edits:
        found, before = module_config.comm_configs_under(ddp.module), configs
        configs = module_config.configs_in(found)
        if configs != before and (state or any(config.grad_format for config in configs)):
            install_hook(ddp, module_config.commonest_config(found), follows_marks=True)
        _read[ddp] = module_config.edits, configs
    # A rank with no format installs no hook, so the hook's own check would wait for it. One rank
    # may evaluate alone, so this waits for training.
    if configs and ddp not in _compared and torch.is_grad_enabled():
        formats = sorted({str(config.grad_format) for config in configs})
        check_same(ddp.process_group, "ddp", {"grad_format": ", ".join(formats)})
        _compared.add(ddp)


def compression_states(ddp: DistributedDataParallel) -> list[CompressionState]:
    state = _own_state(ddp)
    return [] if state is None else [state._compression or state._bind(ddp)]


def _own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)
