"""What ``quantize_`` leaves on a module: how its parameters are to travel.

The parameters themselves stay ordinary tensors, so optimisers, checkpoints and everything else see
the model as it was. The config takes effect when FSDP2 or DDP first runs the module.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from torch import nn

from float8comm import _compat
from float8comm.config import Float8CommConfig
from float8comm.watch import Watch

Owners = Sequence[tuple[nn.Module, str]]  # the modules that hold a parameter, and its name in each

EXACT = Float8CommConfig(weight_format=None, grad_format=None)

_ATTRIBUTE = "_float8comm"
_EXACT_ATTRIBUTE = "_float8comm_exact"

configured: WeakSet[nn.Module] = WeakSet()  # only for a replicate() that hides its model


@dataclass(eq=False)
class ModuleCommConfig:
    config: Float8CommConfig | None = None  # for the parameters that are not among the weights
    weights: dict[str, Float8CommConfig] = field(default_factory=dict)
    prefix: str | None = None  # of its parameters' names, in the model that quantize_ was given
    sharded: bool = False  # whether FSDP2's comms have been installed for it
    replicated: bool = False  # likewise DDP's hook
    pipelined: bool = False  # whether it is in a Float8CommPipelineStage


def comm_config_of(module: nn.Module) -> ModuleCommConfig | None:
    return vars(module).get(_ATTRIBUTE)


def renew_comm_config(module: nn.Module) -> ModuleCommConfig:
    """Returns the module's config to be changed. It is a new object, which no wrapper has seen."""
    unmark_exact(module)
    configured.add(module)
    Watch.note_change()
    new = replace(comm_config_of(module) or ModuleCommConfig(), sharded=False)
    vars(module)[_ATTRIBUTE] = new
    return new


def remove_comm_config(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def mark_exact(modules: Iterable[nn.Module]) -> None:
    """Marks modules as exact.

    Without this, a part that has no config of its own follows the rest of its model.
    """
    mark = [time.time()]  # shared, and of a builtin type so that a pickle needs nothing of ours
    Watch.note_change()
    for module in modules:
        vars(module)[_EXACT_ATTRIBUTE] = mark


def unmark_exact(module: nn.Module, made_before: float = math.inf) -> None:
    """Removes a module's mark as exact.

    All that was marked with it is then as if it had never been through ``quantize_``.
    """
    if all(made < made_before for made in vars(module).get(_EXACT_ATTRIBUTE, ())):
        vars(module).pop(_EXACT_ATTRIBUTE, []).clear()


def is_exact(owners: Owners) -> bool:
    return any(vars(module).get(_EXACT_ATTRIBUTE) for module, _ in owners)


def comm_configs_under(root: nn.Module) -> list[ModuleCommConfig]:
    return [comm_config for module in root.modules() if (comm_config := comm_config_of(module))]


def prefixes(module: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Gives the prefix of each module's parameter names, as in a model that nothing has wrapped."""
    yield module, prefix
    for name, child in module.named_children():
        is_wrapper = name in _compat.WRAPPED_MODULE_NAMES or isinstance(
            module, nn.parallel.DistributedDataParallel
        )
        yield from prefixes(child, prefix if is_wrapper else f"{prefix}{name}.")


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside DDP's, the compiler's and checkpointing's wrappers."""
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    inner = [
        child
        for name, child in module.named_children()
        if is_ddp or name in _compat.WRAPPED_MODULE_NAMES
    ]
    return unwrapped(inner[0]) if inner else module


def names_under(root: nn.Module) -> dict[nn.Module, str]:
    """Prefixes that ``FqnToConfig`` would match, even where ``root`` is a part of the model."""
    return {m: getattr(comm_config_of(m), "prefix", None) or prefix for m, prefix in prefixes(root)}


def weight_config(owners: Owners) -> Float8CommConfig | None:
    """Returns the config of a parameter that was chosen as a weight."""
    for module, name in () if is_exact(owners) else owners:
        if (comm_config := comm_config_of(module)) and name in comm_config.weights:
            return comm_config.weights[name]
    return None


def gradient_config(owners: Owners, default: Float8CommConfig) -> Float8CommConfig:
    if is_exact(owners):
        return EXACT
    found = (comm_config_of(module) for module, _ in owners)
    return weight_config(owners) or next((m.config for m in found if m and m.config), default)


def configs_in(found: Iterable[ModuleCommConfig]) -> list[Float8CommConfig]:
    return [
        c for comm_config in found for c in (comm_config.config, *comm_config.weights.values()) if c
    ]


def commonest_config(found: Iterable[ModuleCommConfig]) -> Float8CommConfig:
    """Returns the config for parameters that no module's config covers."""
    configs = configs_in(found)
    texts = {key: repr(config) for key, config in {id(c): c for c in configs}.items()}
    counts = Counter(texts[id(config)] for config in configs)
    return max(configs, key=lambda config: counts[texts[id(config)]], default=EXACT)
