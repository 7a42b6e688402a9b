"""``compress_collectives``: PyTorch's own collectives travel compressed, whoever calls them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from float8comm import _compat, switch
from float8comm._compat import c10d_operators, module_calls
from float8comm._compat.c10d_operators import Request, Start
from float8comm.distributed.collectives import exclusion, requests
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.requests import Rule
from float8comm.distributed.transport.agreement import check_same, is_debugging
from float8comm.format import WireFormat, check_format
from float8comm.tracking import TrafficMeter

MIN_BYTES = 1 << 20

Groups = dist.ProcessGroup | DeviceMesh | Sequence[dist.ProcessGroup | DeviceMesh] | None
_Rules = dict[dist.ProcessGroup, Rule | None]


class _Contexts:
    """Those that are open. Process-wide, not per thread: backward runs on autograd's threads."""

    def __init__(self) -> None:
        self.rules: _Rules = {}  # of the innermost context that names each group
        self._open: dict[object, _Rules] = {}
        self._lock = threading.Lock()
        self._stop_intercepting: Callable[[], None] | None = None

    @contextmanager
    def holding(self, rules: _Rules) -> Iterator[None]:
        try:
            with self._lock:
                self._open[token := object()] = rules
                self._update()
            yield
        finally:
            with self._lock:
                del self._open[token]
                self._update()

    def _update(self) -> None:
        self.rules = {group: rule for rules in self._open.values() for group, rule in rules.items()}
        if self._open and self._stop_intercepting is None:
            self._stop_intercepting = c10d_operators.intercept(_handle, requests.JoinedWork)
        elif not self._open and self._stop_intercepting is not None:
            self._stop_intercepting()
            self._stop_intercepting = None


_contexts = _Contexts()


def compress_collectives(
    group: Groups,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
    min_bytes: int = MIN_BYTES,
    exclude: Iterable[nn.Module] = (),
) -> AbstractContextManager[None]:
    """Inside it, PyTorch's all-reduce, all-gather, reduce-scatter and all-to-all are compressed.

    That holds whoever calls them: plain, functional, DTensor or compiled, on any thread. Enter it
    alike on every rank, around both forward and backward, and save checkpoints outside it.

    These stay exact, and ``track()`` lists them so: other groups, tensors that are not fp32, bf16
    or fp16, rows of fewer than 64 elements, reductions other than SUM and AVG, and broadcasts.
    Sends, receives and float8comm's own calls are left alone.

    Args:
        group: a process group, a mesh for all its groups, or a list of those. ``None`` is the
            default group. Where contexts nest, the innermost that names a group decides for it.
        format: how the tensors travel. ``None`` keeps these groups exact inside an outer context.
        min_bytes: a collective whose whole tensor is smaller stays exact. An all-to-all with split
            sizes or lists is compressed at any size, since no rank knows the others' sizes.
        exclude: modules whose forward and backward stay exact, on every group. Each breaks the
            graph of a compiled model.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: there is no group, ``min_bytes`` is negative, or the format is ``PerBlock``.

    Example::

        with compress_collectives(mesh["tp"], exclude=[model.lm_head]):
            model(batch).loss.backward()
    """
    check_options("format", format, min_bytes)
    rule = None if format is None else Rule(format, min_bytes)
    return _compressing(dict.fromkeys(_groups_in(group), rule), _modules_in(exclude))


def check_options(format_name: str, format: WireFormat | None, min_bytes: int) -> None:
    check_format(format_name, format)
    if type(min_bytes) is not int:
        raise TypeError(f"min_bytes={min_bytes!r} must be an integer")
    if min_bytes < 0:
        raise ValueError(f"min_bytes={min_bytes} must not be negative")


def compressed_group_names() -> set[str]:
    """Of the groups to which an open ``compress_collectives`` gives a format."""
    return {group.group_name for group, rule in _contexts.rules.items() if rule is not None}


@contextmanager
def _compressing(rules: _Rules, excluded: list[nn.Module]) -> Iterator[None]:
    if is_debugging():
        for group, rule in rules.items():
            facts = {"format and min_bytes": rule, "exclude": [type(m).__name__ for m in excluded]}
            check_same(group, "compress_collectives", facts)  # type: ignore[arg-type]
    with exclusion.excluding(excluded), _contexts.holding(rules):
        yield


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


def _handle(request: Request) -> list[Start | None] | None:
    rule = _contexts.rules.get(request.group)
    starts: list[Start | None] = []
    exact_bytes = 0
    for transfer in request.transfers:
        if (
            rule is not None
            and requests.is_eligible(request, transfer, rule.min_bytes)
            and not exclusion.is_excluded()
            and not _is_switched_off()
            and not c10d_operators.is_in_backend_group(request)
        ):
            starts += [requests.prepare(request, transfer, rule.format)]
        else:
            starts += [None]
            exact_bytes += requests.exact_bytes(request, transfer)
    if None in starts:
        TrafficMeter(f"{request.kind} (exact)").add(exact_bytes, 1.0)
    return starts if any(starts) else None


def _is_switched_off() -> bool:
    """A forward that activation checkpointing repeats must give what it gave the first time."""
    is_off, was_off = switch.state.is_off, switch.was_off_in_forward()
    return was_off if was_off != is_off and module_calls.is_recomputing() else is_off
