"""``activation_format``: marks the parts of a model whose collectives travel compressed.

[Note: which parts]
The root, and any module with an output head somewhere inside it, is a *holder*. Its own code stays
exact, since that is where logits are masked and losses summed. Each other child of a holder is a
*body*, whose forward and backward are compressed, unless it is a loss or the head's norm, or runs
only after the head. Bodies are the outermost such modules, so their hooks run outside compiled
blocks. A holder looks for new children at each forward, since blocks may be wrapped or replaced
after ``quantize_``.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from float8comm import _compat
from float8comm._compat import module_calls
from float8comm.config import Float8CommConfig
from float8comm.distributed.collectives import regions
from float8comm.distributed.collectives.interception import engine
from float8comm.distributed.collectives.requests import Rule
from float8comm.distributed.data_parallel import module_config, selection

_KEY = "_float8comm_activations"  # of a module's role, and of its hooks
_LOSS = re.compile("loss|criterion|entropy", re.IGNORECASE)
_REASON = (
    "activation_format marks a model's blocks between graphs; compile the blocks one by one, or "
    "allow graph breaks"
)


@dataclass
class _Role:
    kind: Literal["holder", "body", "head", "exact", "dequantized"]
    rule: Rule | None = None
    heads: int = 0  # inside a holder
    last_rule: Rule | None = None  # of a body's last forward, which checkpointing may repeat
    bodies_before_traced_head: set[nn.Module] | None = None  # of a holder


@dataclass
class _HolderCall:
    holder: nn.Module
    is_past_head: bool = False
    bodies_before_head: set[nn.Module] = field(default_factory=set)


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[_HolderCall] = []


_running = _Running()


def attach(model: nn.Module, config: Float8CommConfig, *, spares_fast_links: bool = False) -> None:
    """Replaces whatever an earlier config did to this model's activations."""
    earlier = {module: role for module in model.modules() if (role := _role_of(module))}
    for module in earlier:
        take_role(module)
    if config.activation_format:
        engine.watch_modules()
        rule = Rule(config.activation_format, config.activation_min_bytes, spares_fast_links)
        root = module_config.unwrapped(model)
        heads = selection.output_heads(root, lambda _: True)
        # A bare layer has only its own code, so that is what is meant.
        _give(root, _Role("holder" if list(root.children()) else "body", rule, len(heads)))
        _assign_parts(root, rule, heads)
        for module, old in earlier.items():
            if role := _role_of(module):
                role.last_rule = old.last_rule


@contextmanager
def as_if_called(root: nn.Module) -> Iterator[None]:
    """Treats a block as a call of the root, since a trainer's step is not its ``forward``.

    Such code may also call a child's other methods, so the children's own parts become bodies too.
    """
    if (role := _role_of(root)) is None or role.kind != "holder":
        yield
        return
    _enter_holder(root, role)
    for _, part in _parts(root):
        if module_config.unwrapped(part) is part and vars(part)[_KEY].kind == "body":
            for _, inner in _parts(part):
                if _role_of(inner) is None:
                    _give(inner, _Role("body", role.rule))
    try:
        yield
    finally:
        _running.calls = [call for call in _running.calls if call.holder is not root]


def is_part_of_marked_model(module: nn.Module) -> bool:
    """Returns whether the module is or lies in a body, whose hooks would go on compressing it."""
    if role := _role_of(module_config.unwrapped(module)):
        return role.kind != "holder"
    configs = module_config.configs_in(module_config.comm_configs_under(module))
    return any(config.activation_format for config in configs)


def mark_dequantized(module: nn.Module) -> None:
    for part in _called_modules(module):
        _give(part, _Role("dequantized"))


def describe_role(module: nn.Module) -> dict[str, Any] | None:
    """Returns what a pickle keeps of the module's role, for ``restore_role``."""
    if (role := _role_of(module)) is None:
        return None
    return {"kind": role.kind, "rule": role.rule and (*role.rule,), "heads": role.heads}


def restore_role(module: nn.Module, kind: Any, rule: Any, heads: int) -> None:
    _give(module, _Role(kind, rule and Rule(*rule), heads))


def _role_of(module: nn.Module) -> _Role | None:
    return vars(module).get(_KEY)


def take_role(module: nn.Module) -> None:
    if vars(module).pop(_KEY, None):
        module_calls.remove_outer_hooks(module, _KEY)


def _give(module: nn.Module, role: _Role) -> None:
    vars(module)[_KEY] = role
    if role.kind == "head":
        module_calls.add_outer_hooks(module, _KEY, _reach_head, _reach_head)
    elif role.kind != "exact":
        module_calls.add_outer_hooks(module, _KEY, _before, _after)


def _called_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module, or the members of a container, which is never called itself."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for member in module.children():
            yield from _called_modules(member)
    else:
        yield module


def _parts(holder: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in holder.named_children():
        yield from ((name, part) for part in _called_modules(child))


def _assign_parts(holder: nn.Module, rule: Rule, heads: set[nn.Module]) -> None:
    parts = list(_parts(holder))
    siblings = {part for _, part in parts}  # one may also lie inside another
    for name, part in parts:
        if (role := _role_of(part)) and role.kind == "dequantized":
            continue
        for inner in part.modules():
            is_own = inner is part or inner not in siblings
            if is_own and (role := _role_of(inner)) and role.kind != "dequantized":
                take_role(inner)
        inside, bare = heads.intersection(part.modules()), module_config.unwrapped(part)
        if part in heads or bare in heads:
            _give(part, _Role("head"))
        elif inside:
            _give(part, _Role("holder", rule, len(inside)))
            _assign_parts(part, rule, inside)
        elif _LOSS.search(name + type(bare).__name__) or (heads and name.endswith("norm")):
            _give(part, _Role("exact"))
        else:
            _give(part, _Role("body", rule))
            if hasattr(type(part), "base_model_prefix") and "decoder" in dict(
                part.named_children()
            ):
                _give(part.get_submodule("decoder"), _Role("body", rule))  # OPT calls only this


@torch.compiler.disable(reason=_REASON)
def _before(module: nn.Module, args: Any) -> None:
    role = vars(module)[_KEY]
    module_calls.keep_hook_last(module, _KEY)  # a parallel style's output hook may be newer
    if role.kind == "holder":
        _enter_holder(module, role)
    else:
        if not _compat.is_in_backward():
            is_compressed = not _running.calls or _is_before_head(module, _running.calls[-1])
            role.last_rule = role.rule if is_compressed else None
        engine.watch_modules()  # in a process that has only loaded the model
        regions.enter(module, role.last_rule)


def _reach_head(*_: Any) -> None:
    """Notes that forward has reached the head.

    It breaks no graph, since trainers compile a head together with its loss.
    """
    if torch.compiler.is_compiling():
        _reach_traced_head()
    else:
        _pass_head()


@torch.compiler.assume_constant_result
def _reach_traced_head() -> None:
    """Notes that tracing has reached the head.

    The compiler runs this once, as it traces, so the holders remember what came before.
    """
    _pass_head()
    for call in _running.calls:
        if call.is_past_head:
            vars(call.holder)[_KEY].bodies_before_traced_head = set(call.bodies_before_head)


def _pass_head() -> None:
    for call in _running.calls:
        # Beyond a holder of two models, as a policy and its reference, the second is yet to come.
        call.is_past_head |= call is _running.calls[-1] or vars(call.holder)[_KEY].heads == 1


def _enter_holder(holder: nn.Module, role: _Role) -> None:
    assert role.rule is not None
    parts = [part for _, part in _parts(holder)]
    # No hook runs after a KeyboardInterrupt, so an earlier call may seem to be running still.
    regions.forget(parts)
    earlier = [index for index, call in enumerate(_running.calls) if call.holder is holder]
    del _running.calls[earlier[0] if earlier else len(_running.calls) :]
    if not all(map(_role_of, parts)) and not _compat.is_in_backward():
        _assign_parts(holder, role.rule, selection.output_heads(holder, lambda _: True))
    _running.calls.append(_HolderCall(holder))


def _is_before_head(body: nn.Module, call: _HolderCall) -> bool:
    """Returns whether a call counts as coming before the head.

    A holder that generates tokens runs the same bodies again after its head.
    """
    if (known := vars(call.holder)[_KEY].bodies_before_traced_head) is not None:
        return body in known
    if not call.is_past_head:
        call.bodies_before_head.add(body)
    return body in call.bodies_before_head


@torch.compiler.disable(reason=_REASON)
def _after(module: nn.Module, args: Any, outputs: Any) -> None:
    if _running.calls and _running.calls[-1].holder is module:
        _running.calls.pop()
    regions.leave(module, outputs)
