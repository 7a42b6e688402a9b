"""``compress_collectives``: PyTorch's own collectives travel compressed, whoever calls them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from float8comm import _compat, hardware
from float8comm.config import MIN_BYTES, check_min_bytes
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.interception import regions
from float8comm.distributed.interception.engine import Rules, described, engine
from float8comm.distributed.interception.requests import Rule
from float8comm.distributed.transport.agreement import check_same, is_debugging
from float8comm.format import WireFormat, check_format

Groups = dist.ProcessGroup | DeviceMesh | Sequence[dist.ProcessGroup | DeviceMesh] | None


class _Context(ContextDecorator):
    """Like ``torch.autocast``, it can be entered again, even while it is open."""

    def __init__(self, rules: Rules, excluded: list[nn.Module]) -> None:
        self._rules, self._excluded, self._entries = rules, excluded, list[ExitStack]()

    def __enter__(self) -> None:
        if is_debugging():
            kinds = [type(module).__name__ for module in self._excluded]
            for group, rule in self._rules.items():
                text = described(rule, hardware.likely_device())
                facts: dict[str, object] = {"format and min_bytes": text, "exclude": kinds}
                check_same(group, "compress_collectives", facts)
        with ExitStack() as entry:
            entry.enter_context(regions.excluding(self._excluded))
            entry.enter_context(engine.following(self._rules))
            self._entries.append(entry.pop_all())

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()


def compress_collectives(
    group: Groups,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    min_bytes: int = MIN_BYTES,
    exclude: Iterable[nn.Module] = (),
) -> AbstractContextManager[None]:
    """Compresses PyTorch's all-reduce, all-gather, reduce-scatter and all-to-all inside it.

    That holds for every kind: in-place, functional, DTensor or compiled, on any thread. Enter it
    alike on every rank, around both forward and backward. For a model's own activations,
    ``Float8CommConfig(activation_format=...)`` is simpler, and also leaves its head exact.

    These stay exact, and ``track()`` lists them so: other groups, tensors that are not fp32, bf16
    or fp16, rows of fewer than 64 elements, reductions other than SUM and AVG, and broadcasts.
    So do ``full_tensor()``, checkpoints, and FSDP's and DDP's own traffic. Sends, receives and
    float8comm's own calls are left alone.

    Args:
        group: a process group, a mesh for all its groups, or a list of those. ``None`` is the
            default group. Where contexts nest, the innermost that names a group decides for it.
        format: how the tensors travel. ``None`` keeps these groups exact inside an outer context.
        min_bytes: a collective whose whole tensor is smaller stays exact. In an all-to-all with
            split sizes or lists, no rank knows the others' sizes. So wide rows are compressed at
            any size, and flat or narrow ones where the run between two ranks has this many bytes.
        exclude: modules whose forward and backward stay exact, on every group. Each breaks the
            graph of a compiled model.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: there is no group, ``min_bytes`` is negative, or the format is ``PerBlock``.

    Example::

        with compress_collectives(mesh["tp"], exclude=[model.lm_head]):
            model(batch).loss.backward()
    """
    check_format("format", format)
    check_min_bytes("min_bytes", min_bytes)
    rule = None if format is None else Rule(format, min_bytes)
    return _Context(dict.fromkeys(_groups_in(group), rule), _modules_in(exclude))


def _groups_in(given: object) -> list[dist.ProcessGroup]:
    if isinstance(given, list | tuple):
        if not given:
            raise ValueError("group is an empty list, so nothing would be compressed")
        return [group for entry in given for group in _groups_in(entry)]
    if given is None:
        return [_compat.default_group()]
    if isinstance(given, DeviceMesh):
        return [] if given.get_coordinate() is None else given.get_all_groups()
    if isinstance(given, dist.ProcessGroup):
        return [given]
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        return []
    raise TypeError(
        f"group must be a ProcessGroup, a DeviceMesh or a list of them, got {type(given).__name__}"
    )


def _modules_in(exclude: object) -> list[nn.Module]:
    if isinstance(exclude, nn.Module | str) or not isinstance(exclude, Iterable):
        raise TypeError(
            f"exclude must be a list of modules, as in [model.head], got {type(exclude).__name__}"
        )
    modules = []
    for entry in exclude:
        if not isinstance(entry, nn.Module):
            raise TypeError(f"exclude must hold modules, got {entry!r}")
        is_never_called = isinstance(entry, nn.ModuleList | nn.ModuleDict)
        modules += _modules_in(entry.children()) if is_never_called else [entry]
    return modules
