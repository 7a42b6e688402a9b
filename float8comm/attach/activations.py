"""``activation_format``: marks the blocks of a model, whose collectives travel compressed.

A mark's hooks lie on the block's outermost wrapper, so they run outside its compiled code.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from float8comm import _compat, structure
from float8comm.config import Float8CommConfig
from float8comm.distributed.interception import engine, regions
from float8comm.distributed.interception.payloads import BlockCall, model_memory
from float8comm.distributed.interception.rules import Rule
from float8comm.module_formats import unwrapped

_KEY = "_float8comm_activations"  # of a module's mark, and of its hooks
_REASON = (
    "activation_format marks a model's blocks between graphs; compile the blocks one by one, or "
    "allow graph breaks"
)


@dataclass
class _Mark:
    # A model has no hooks. A dequantized module lies inside a block, and stays exact.
    kind: Literal["model", "block", "dequantized"]
    rule: Rule | None = None
    widths: frozenset[int] = frozenset()
    last_rule: Rule | None = None  # of a block's last forward, which checkpointing may repeat
    on_copy: _compat.OnCopy | None = None


def attach(model: nn.Module, config: Float8CommConfig, *, spares_fast_links: bool = False) -> None:
    """Replaces whatever an earlier config did to this model's activations."""
    earlier = {module: mark for module in model.modules() if (mark := unmark(module))}
    if config.activation_format:
        engine.install()
        rule = Rule(config.activation_format, config.activation_min_bytes, spares_fast_links)
        _mark_model(unwrapped(model), rule)
        for module, old in earlier.items():
            if mark := _mark_of(module):
                mark.last_rule = old.last_rule


def keep_exact(part: nn.Module) -> None:
    """Keeps an unmarked module exact, even if it lies inside a block."""
    for module in list(model_memory.modules):
        if _block_among([module]) and part in module.modules():
            if unwrapped(module) is unwrapped(part):
                unmark(module)
            else:
                for called in structure.called_modules(part):
                    _mark(called, _Mark("dequantized"))


def follow(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Marks a module that is about to wrap a block, take the place of blocks, or join them."""
    if not model_memory.modules or _mark_of(new):
        return
    old, bare = _compat.child_named(parent, name), unwrapped(new)
    peers = [] if old is None else [old]
    if structure.is_container(parent):
        peers += [module for module in new.modules() if unwrapped(module) is bare]
        if old is None:
            peers += [m for m in parent.children() if type(unwrapped(m)) is type(bare)]
    if mark := _block_among(peers):
        for module in new.modules():
            if _block_among([module]):
                unmark(module)
        widths = mark.widths | structure.input_widths(new)
        _mark(new, _Mark("block", mark.rule, widths, mark.last_rule))
    elif old is not None and (mark := _block_among(old.modules())):
        for block in structure.nested_blocks(new):
            if block not in old.modules() and not _block_among(block.modules()):
                _mark(block, _Mark("block", mark.rule, structure.input_widths(block)))


def restore_role(module: nn.Module, kind: Any, rule: Any, heads: int = 0) -> None:
    """Marks a module of a pickle from 0.2.0. A model's parts are loaded before it.

    There a model is a "holder", and a part of one that was compressed is a "body".
    """
    rule = rule and Rule(*rule)
    if kind == "holder":
        for part in module.modules():
            if _block_among([part]):
                unmark(part)
        _mark_model(module, rule)
    elif kind == "body":
        _mark(module, _Mark("block", rule, structure.input_widths(module)))
    elif kind == "dequantized":
        _mark(module, _Mark(kind))


def unmark(module: nn.Module) -> _Mark | None:
    if mark := vars(module).pop(_KEY, None):
        _compat.remove_call_hooks(module, _KEY)
        model_memory.modules.discard(module)
    return mark


def _mark_model(model: nn.Module, rule: Rule) -> None:
    kept_exact = {
        inner
        for module in model.modules()
        if (mark := _mark_of(module)) and mark.kind == "dequantized"
        for inner in module.modules()
    }
    _mark(model, _Mark("model"))
    for block, widths in structure.compressed_modules(model).items():
        if block not in kept_exact:
            _mark(block, _Mark("block", rule, widths))


def _mark(module: nn.Module, mark: _Mark) -> None:
    unmark(module)
    vars(module)[_KEY], mark.on_copy = mark, _compat.OnCopy(module, _mark_copy)
    model_memory.add(module)
    if mark.kind != "model":
        _compat.add_call_hooks(module, _KEY, _before, _after)


def _mark_copy(module: nn.Module) -> None:
    if mark := _mark_of(module):
        _mark(module, mark)


def _mark_of(module: nn.Module) -> _Mark | None:
    return vars(module).get(_KEY)


def _block_among(modules: Iterable[nn.Module]) -> _Mark | None:
    return next((mark for mark in map(_mark_of, modules) if mark and mark.kind == "block"), None)


@torch.compiler.disable(reason=_REASON)
def _before(module: nn.Module, args: Any) -> None:
    mark = vars(module)[_KEY]
    _compat.keep_hook_last(module, _KEY)  # a parallel style's output hook may be newer
    if not _compat.is_in_backward():
        mark.last_rule = mark.rule
        model_memory.note_forward(module)
    engine.install()  # in a process that has only loaded the model
    regions.enter(module, mark.last_rule, block=BlockCall.of(module, args, mark.widths))


@torch.compiler.disable(reason=_REASON)
def _after(module: nn.Module, args: Any, outputs: Any) -> None:
    regions.leave(module, outputs)
