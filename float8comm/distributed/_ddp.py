"""DistributedDataParallel's all-reduce, compressed."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, marks
from float8comm.config import Float8CommConfig, config_or_default, gradient_recipe
from float8comm.distributed import _algorithms
from float8comm.distributed._agreement import check_channel, check_same
from float8comm.distributed._arguments import parameter_rows
from float8comm.distributed._link import Link
from float8comm.distributed._steps import follow_optimizer
from float8comm.distributed._work import launch
from float8comm.format import check_compressible
from float8comm.layout import Segment
from float8comm.scaling.channel import Channel, Member
from float8comm.tracking import Meter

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
        self._channel: Channel | None = None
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

    def _bind(self, ddp: DistributedDataParallel) -> Channel:
        group = self.process_group or ddp.process_group
        members: dict[int, Member] = {}
        for module, prefix in marks.names_under(ddp.module).items():
            for name, parameter in module.named_parameters(recurse=False):
                config = self.config
                if self._follows_marks:
                    config = marks.gradient_config([(module, name)], config)
                recipe = gradient_recipe(config)
                if recipe.format and parameter.requires_grad:
                    _check_gradient(prefix + name, module, parameter)
                member = Member(
                    (module, name), prefix + name, recipe, group.size(), parameter.numel()
                )
                members.setdefault(id(parameter), member)
        self._search.remove()
        self._ddp = ref(ddp)
        self.process_group, self._keys = group, {found: key for key, found in enumerate(members)}
        self._channel = Channel("replicate", list(members.values()), ddp.device)
        follow_optimizer([self._channel], [group])
        if not _compat.ddp_hook_name(ddp):  # a copy of DDP keeps the state but loses the hook
            ddp.register_comm_hook(self, ddp_hook)
        return self._channel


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
    channel, group = state._channel, state.process_group
    if channel is None or group is None:
        raise RuntimeError("pass this DDPHookState to register_comm_hook before the first forward")
    if channel.scales and _compat.ddp_may_join(state._ddp()):
        raise ValueError(
            "a scaling policy needs every rank at every step, so it cannot work with DDP's join(); "
            "drop grad_scaling, or give all ranks the same number of batches"
        )
    check_channel(channel, group)
    values, ranks, parameters = bucket.buffer(), group.size(), bucket.parameters()
    keys = [state._keys[id(parameter)] for parameter in parameters]
    segments = tuple(
        _segment(channel, *pair, values) for pair in zip(keys, parameters, strict=True)
    )

    def reduce(link: Link) -> None:
        with channel.reducing(link.meter, keys, segments, values[None], values) as link.memory:
            _algorithms.all_reduce(link, segments, values, 1 / ranks)

    if ranks > 1 and any(segment.group for segment in segments):
        work = launch(_OPERATION, group, reduce, [], [values], async_op=True)
    else:
        Meter(_OPERATION).add(2 * values.nbytes * (ranks - 1) // ranks, 1.0)
        work = dist.all_reduce(values.div_(ranks), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _segment(channel: Channel, key: int, parameter: Tensor, bucket: Tensor) -> Segment:
    module, _ = channel.members[key].owner
    shape = parameter_rows(module, parameter.shape)
    # A channels-last gradient lies in another order, where rows of the last dimension are not.
    if not parameter.is_contiguous():
        shape = (parameter.size(0), parameter.numel() // parameter.size(0))
    return channel.segment(key, shape, bucket)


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


def take_up(ddp: DistributedDataParallel) -> None:
    """Acts on the marks in a model that DDP has wrapped, unless the user gave it our hook."""
    state = _own_state(ddp)
    if state is not None and not state._follows_marks:
        return
    edits, configs = _read.get(ddp, (None, []))
    if edits != marks.edits:
        found, before = marks.marks_under(ddp.module), configs
        configs = marks.configs_in(found)
        if configs != before and (state or any(config.grad_format for config in configs)):
            install_hook(ddp, marks.commonest_config(found), follows_marks=True)
        _read[ddp] = marks.edits, configs
    # A rank with no format installs no hook, so the hook's own check would wait for it. One rank
    # may evaluate alone, so this waits for training.
    if configs and ddp not in _compared and torch.is_grad_enabled():
        formats = sorted({str(config.grad_format) for config in configs})
        check_same(ddp.process_group, "ddp", {"grad_format": ", ".join(formats)})
        _compared.add(ddp)


def channels_of(ddp: DistributedDataParallel) -> list[Channel]:
    state = _own_state(ddp)
    return [] if state is None else [state._channel or state._bind(ddp)]


def _own_state(ddp: DistributedDataParallel) -> DDPHookState | None:
    states = _compat.ddp_hook_states(ddp)
    return next((state for state in states if isinstance(state, DDPHookState)), None)
