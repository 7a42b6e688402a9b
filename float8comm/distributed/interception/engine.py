"""Runs PyTorch's own collectives compressed, whoever calls them.

``compress_collectives`` gives groups a rule, and ``activation_format`` gives modules one. Where
both apply, the context decides.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from float8comm import _compat, hardware, switch
from float8comm._compat import c10d_operators, callers
from float8comm.config import MIN_BYTES, check_min_bytes
from float8comm.distributed.collectives import drop_in
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.request import Request, prepare
from float8comm.distributed.interception import ordering, regions, rules
from float8comm.distributed.interception.payloads import is_framework_traffic, model_memory
from float8comm.distributed.interception.rules import Rule
from float8comm.distributed.transport.agreement import announce, check_same, is_debugging
from float8comm.distributed.transport.launch import launch, meter_for
from float8comm.distributed.transport.state import own_calls, state_of
from float8comm.format import WireFormat, check_format

Groups = dist.ProcessGroup | DeviceMesh | Sequence[dist.ProcessGroup | DeviceMesh] | None
_Rules = dict[dist.ProcessGroup, Rule | None]

# Process-wide, not per thread, since backward runs on autograd's threads.
_contexts: dict[object, _Rules] = {}
_rules: _Rules = {}  # of the innermost context that names each group
_lock = threading.Lock()
_is_installed = False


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
    float8comm's own calls are left alone. A group of torchft's stays compressed through changes of
    members, gradient buckets included.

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
        ValueError: there is no group, ``min_bytes`` is negative, or the format is ``PerBlock``; or
            a group of torchft's, such as a "Baby" one, has no backend in this process.

    Example::

        with compress_collectives(mesh["tp"], exclude=[model.lm_head]):
            model(batch).loss.backward()
    """
    check_format("format", format)
    check_min_bytes("min_bytes", min_bytes)
    rule = None if format is None else Rule(format, min_bytes)
    named: _Rules = dict.fromkeys(_groups_in(group), rule)
    for wrapper in filter(_compat.is_torchft, named):
        named[wrapper] = rule and rule._replace(takes_buckets=True)
        _compat.before_local_sgd(_refuse_to_round_weights)
    return _Context(named, _modules_in(exclude))


def _refuse_to_round_weights(group: dist.ProcessGroup) -> None:
    if _rules and _rules.get(_compat.innermost_wrapper(group)) and not switch.state.is_off:
        raise ValueError(
            "torchft's LocalSGD averages the weights, so compress_collectives would round them; "
            "use its DiLoCo with an outer SGD(lr=1), which averages the changes to the same effect"
        )


def _groups_in(given: object) -> list[dist.ProcessGroup]:
    if isinstance(given, list | tuple):
        if not given:
            raise ValueError("group is an empty list, so nothing would be compressed")
        return [group for entry in given for group in _groups_in(entry)]
    if given is None:
        return [_compat.default_group()]
    if isinstance(given, DeviceMesh):
        groups = [] if given.get_coordinate() is None else given.get_all_groups()
        return [group for entry in groups for group in _groups_in(entry)]
    if isinstance(given, dist.ProcessGroup):
        return [_compat.innermost_wrapper(given) if _compat.is_torchft(given) else given]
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


class _Context(ContextDecorator):
    """Like ``torch.autocast``, it can be entered again, even while it is open."""

    def __init__(self, rules: _Rules, excluded: list[nn.Module]) -> None:
        self._rules, self._excluded, self._entries = rules, excluded, list[ExitStack]()

    def __enter__(self) -> None:
        if is_debugging():
            kinds = [type(module).__name__ for module in self._excluded]
            for group, rule in self._rules.items():
                text = _described(rule, hardware.likely_device())
                facts: dict[str, object] = {"format and min_bytes": text, "exclude": kinds}
                if not _compat.is_torchft(group):  # whose members enter at different times
                    check_same(group, "compress_collectives", facts)
        install()
        self._entries.append(entry := ExitStack())
        entry.enter_context(regions.excluding(self._excluded))
        _set_rules(entry, self._rules)

    def __exit__(self, *_: object) -> None:
        with self._entries.pop() as entry:
            _set_rules(entry, None)
        if ordering.unfinished and not hardware.is_capturing(torch.device("cuda")):
            ordering.forget_finished()


def _set_rules(entry: object, added: _Rules | None) -> None:
    global _rules
    with _lock:
        if added is None:
            del _contexts[entry]
        else:
            _contexts[entry] = added
        _rules = {group: rule for each in _contexts.values() for group, rule in each.items()}


def compressed_group_names() -> set[str]:
    """Returns the names of the groups to which an open ``compress_collectives`` gives a format."""
    return {group.group_name for group, rule in _rules.items() if rule and _compat.is_listed(group)}


def install() -> None:
    global _is_installed
    with _lock:
        if not _is_installed:
            c10d_operators.watch_coalescing()
            c10d_operators.intercept(_kernel)
            c10d_operators.redirect_traced_calls(_exact_form)
            _compat.run_collectives_between_cuda_graphs()
            _is_installed = True


def _exact_form(name: str, tensors: list[Tensor], state: list[Tensor]) -> partial[Any] | None:
    """Returns an exact call to compile in place of one that a block must not round.

    An unmarked model gets it too, since it may share the graph with a marked one.
    """
    is_for_context = _contexts and not ((region := regions.current()) and region.block)
    call = getattr(drop_in, name.lstrip("_").replace("_base", "_single"), None)
    if call is None or is_for_context or not model_memory.modules:
        return None
    return partial(call, format=None) if is_framework_traffic(name, tensors, state) else None


@_compat.compiled_only_inline  # or the compiler would trace it, between a function's graphs
def _kernel(
    operator: c10d_operators.Operator, stock: Callable[..., Any], keys: Any, *args: Any
) -> Any:
    """Runs in place of each of PyTorch's operators. A coalesced one makes several requests."""
    region = None if own_calls.depth else regions.current()
    is_covered = _contexts or (region and region.block)
    if own_calls.depth or not (is_covered or ordering.unfinished):
        return stock(keys, *args)
    group, async_op, options = operator.read(args)
    requests = [
        Request(operator.kind, *tensors, group, async_op, is_listed=operator.is_listed, **options)
        for tensors in operator.tensors(*args[: operator.group_at])
    ]
    caller = callers.calling_frame()
    returns_to_python = async_op and c10d_operators.returns_to_python(caller)

    rule, block = (region.rule, region.block) if region else (None, None)
    named, key = _rules, group
    if group not in named:  # see [Note: torchft's groups]
        key = next((wrapper for wrapper in named if _compat.wraps_group(wrapper, group)), group)
    if is_named := key in named:
        rule, block = named[key], None
    if rule or is_named:
        _announce(group, requests, rule)
    # A call that is not coalesced takes several tensors for the terms or shards of further ranks.
    is_separable = operator.is_coalesced or len(requests) == 1
    may_compress = is_separable and not (region and region.is_excluded)
    ours, exact = [], []
    for index, request in enumerate(requests):
        if rule and may_compress and (chosen := rules.compressed(request, rule, block, caller)):
            ours.append((chosen, prepare(chosen)))
        else:
            exact.append(index)
    if exact and is_covered:
        meter = meter_for(f"{operator.kind} (exact)", group, requests[0].device)
        for index in exact if meter.is_counting else ():
            nbytes, to = requests[index].exact_transfer()
            meter.add(nbytes, 1.0, to)
    if ordering.unfinished:
        ordering.wait_for_conflicts(requests, has_compressed=bool(ours), has_exact=bool(exact))

    if not ours:
        result = stock(keys, *args)
        if is_covered and returns_to_python and (work := operator.work_in(result)) is not None:
            ordering.remember_exact(requests, work)
        return result
    started = [operator.work_in(stock(keys, *operator.selected(args, exact)))] if exact else []
    started += [launch(r.kind, group, run, r.inputs, r.outputs, async_op) for r, run in ours]
    if works := [work for work in started if work is not None]:
        boxed = ordering.boxed_work(requests, works, returns_to_python)
    else:
        boxed = _compat.boxed_finished_work(args[0])
    return (args[0], boxed) if operator.returns_outputs else boxed


def _announce(group: dist.ProcessGroup, requests: list[Request], rule: Rule | None) -> None:
    """Has the ranks compare a rule at its first use. A background save's bytes are no use of it."""
    state = state_of(group)
    if state.last_rule != rule and any(x.is_floating_point() for r in requests for x in r.inputs):
        state.last_rule = rule
        announce(group, _described(rule, requests[0].inputs[0].device))


def _described(rule: Rule | None, device: torch.device) -> str:
    """Returns what ranks must agree on."""
    if rule is None:
        return "format=None"
    return f"format={hardware.resolved(rule.format, device)}, min_bytes={rule.min_bytes}"
