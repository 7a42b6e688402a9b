"""DistributedDataParallel's all-reduce, compressed."""

from functools import partial
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, marks
from float8comm.config import Float8CommConfig, config_or_default
from float8comm.distributed import _algorithms
from float8comm.distributed._arguments import parameter_rows
from float8comm.distributed._work import launch
from float8comm.format import WireFormat, check_compressible
from float8comm.layout import Segment
from float8comm.tracking import Meter

_OPERATION = "ddp all_reduce"


class DDPHookState:
    """The state of ``ddp_hook``.

    Args:
        process_group: the group that DDP was given; the default group if ``None``.
        config: its ``grad_format`` is used; ``Float8CommConfig()`` if ``None``.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        config: Float8CommConfig | None = None,
    ) -> None:
        self.process_group = process_group
        self.config = config_or_default(config)
        # By id of parameter, where the model is known: its format, and its shape for scaling.
        self._parameters: dict[int, tuple[WireFormat | None, tuple[int, ...]]] = {}

    def _segment(self, parameter: Tensor, bucket: Tensor) -> Segment:
        default = self.config.grad_format, parameter.shape
        format, shape = self._parameters.get(id(parameter), default)
        # A channels-last gradient lies in another order, where rows of the last dimension are not.
        if not parameter.is_contiguous():
            shape = (parameter.size(0), parameter.numel() // parameter.size(0))
        return Segment.of(shape, format, bucket)


def ddp_hook(state: DDPHookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook that averages each bucket of gradients in compressed form.

    Example::

        model.register_comm_hook(DDPHookState(), ddp_hook)
    """
    group = _compat.default_group() if state.process_group is None else state.process_group
    values, ranks = bucket.buffer(), group.size()
    segments = tuple(state._segment(parameter, values) for parameter in bucket.parameters())
    if ranks > 1 and any(segment.group for segment in segments):
        check_compressible("the gradient", values)
        reduce = partial(_algorithms.all_reduce, segments=segments, values=values, factor=1 / ranks)
        work = launch(_OPERATION, group, reduce, [], [values], async_op=True)
    else:
        Meter(_OPERATION).add(2 * values.nbytes * (ranks - 1) // ranks, 1.0)
        work = dist.all_reduce(values.div_(ranks), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


_seen: WeakSet[DistributedDataParallel] = WeakSet()


def install_hook(
    ddp: DistributedDataParallel, default: Float8CommConfig, *, follow_marks: bool
) -> None:
    if registered := _compat.ddp_hook_name(ddp):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )
    state = DDPHookState(ddp.process_group, default)
    for path, module in ddp.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            config = marks.gradient_config([(module, name)], default) if follow_marks else default
            if config.grad_format and parameter.requires_grad:
                check_compressible(f"{path}.{name}".lstrip("."), parameter)
                if getattr(module, "sparse", False):
                    raise ValueError(
                        f"{path} has sparse gradients, which cannot be compressed; "
                        "construct it with sparse=False"
                    )
            rows = parameter_rows(module, parameter.shape)
            state._parameters[id(parameter)] = config.grad_format, rows
    ddp.register_comm_hook(state, ddp_hook)
    _seen.add(ddp)


def take_up(ddp: DistributedDataParallel) -> None:
    """Acts on the marks in a model that DDP has wrapped."""
    if ddp in _seen:
        return
    found = marks.marks_under(ddp.module)
    configs = [c for mark in found for c in (mark.config, *mark.weights.values()) if c]
    if any(config.grad_format for config in configs) and _compat.ddp_hook_name(ddp) != "ddp_hook":
        install_hook(ddp, marks.commonest_config(found), follow_marks=True)
    _seen.add(ddp)
