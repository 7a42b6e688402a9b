"""The table that says how each parameter travels, and how FSDP2 and DDP learn of a change to it.

``quantize_`` gives each module a row, which lies on the module and so follows it into copies. The
parameters stay ordinary tensors, so optimisers and checkpoints see the model as it was. A
gradient's format is the first of these that applies:

1. Exact, if ``dequantize_`` has taken its module.
2. What ``compress_gradients`` or ``ddp_hook`` chose for its wrapper.
3. That of its weight's config, and then of its module's.
4. The model's default, which is its first config.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat
from float8comm.config import Float8CommConfig, gradient_spec
from float8comm.scaling.state import CommSpec, Owner

Owners = Sequence[Owner]  # more than one if the parameter is tied
Reduction = Literal["shard", "replicate"]
Wrapper = TypeVar("Wrapper")

_ROW = "_float8comm"
_DEQUANTIZED = "_float8comm_exact"


@dataclass(eq=False)
class ModuleFormats:
    """A module's row. A change makes a new one, which no wrapper has seen."""

    config: Float8CommConfig | None = None  # for the parameters that are not among the weights
    weights: dict[str, Float8CommConfig] = field(default_factory=dict)
    prefix: str | None = None  # of its parameters' names, in the model that quantize_ was given
    sharded: bool = False  # whether FSDP2's comms have been installed for it
    replicated: bool = False  # likewise DDP's hook
    pipelined: bool = False  # whether it is in a Float8CommPipelineStage

    def __getstate__(self) -> dict[str, Any]:
        return {"config": self.config, "weights": self.weights, "prefix": self.prefix}


@dataclass(eq=False)
class GradientChoice:
    shard: CommSpec
    replicate: CommSpec


configured: WeakSet[nn.Module] = WeakSet()  # only for a replicate() that hides its model
gradient_choices: WeakKeyDictionary[object, GradientChoice] = WeakKeyDictionary()  # by wrapper
_version = 0


def row_of(module: nn.Module) -> ModuleFormats | None:
    return vars(module).get(_ROW)


def rows_under(root: nn.Module) -> list[ModuleFormats]:
    return [row for module in root.modules() if (row := row_of(module))]


def configs_in(rows: Sequence[ModuleFormats]) -> list[Float8CommConfig]:
    """Returns the modules' configs, and then the weights'."""
    of_weights = [config for row in rows for config in row.weights.values()]
    return [row.config for row in rows if row.config] + of_weights


def set_row(module: nn.Module, row: ModuleFormats) -> None:
    global _version
    _version += 1
    forget_dequantized([module])
    configured.add(module)
    vars(module)[_ROW] = row


def set_dequantized(modules: Iterable[nn.Module]) -> None:
    """Removes the modules' rows, and keeps them from following the rest of their model."""
    global _version
    _version += 1
    flag = [True]  # shared, and of a builtin type so that a pickle needs nothing of ours
    for module in modules:
        vars(module).pop(_ROW, None)
        if has_parameters(module):
            vars(module)[_DEQUANTIZED] = flag


def forget_dequantized(modules: Iterable[nn.Module]) -> None:
    """Leaves these, and all that was dequantized with them, as if never quantized."""
    for module in modules:
        vars(module).pop(_DEQUANTIZED, []).clear()


def is_dequantized(owners: Owners) -> bool:
    return any(vars(module).get(_DEQUANTIZED) for module, _ in owners)


def drop_choice_if_dequantized(wrapper: object, parameters: Iterable[Owners]) -> None:
    if all(map(is_dequantized, parameters)):
        gradient_choices.pop(wrapper, None)


def weight_config(owners: Owners) -> Float8CommConfig | None:
    """Returns the config of a parameter that was chosen as a weight."""
    for module, name in () if is_dequantized(owners) else owners:
        if (row := row_of(module)) and name in row.weights:
            return row.weights[name]
    return None


class FormatTable:
    """The rows of one model, as they are now."""

    def __init__(self, root: nn.Module) -> None:
        self.rows, self._prefixes = rows_under(root), dict(prefixes(root))
        self._default = next(iter(configs_in(self.rows)), None)

    def name(self, module: nn.Module, name: str) -> str:
        """Returns the name that ``FqnToConfig`` would match, even if the root is only a part."""
        row = row_of(module)
        return ((row and row.prefix) or self._prefixes.get(module, "")) + name

    def gradient_spec(self, owners: Owners, wrapper: object, reduction: Reduction) -> CommSpec:
        if is_dequantized(owners):
            return CommSpec()
        if choice := gradient_choices.get(wrapper):
            return getattr(choice, reduction)
        of_modules = (row.config for module, _ in owners if (row := row_of(module)) and row.config)
        config = weight_config(owners) or next(of_modules, self._default)
        return gradient_spec(config) if config else CommSpec()


class LazyInstaller(Generic[Wrapper]):
    """Brings FSDP2's groups, or DDPs, up to date with the table just before they communicate.

    [Note: one path to a wrapper]
    A module does not know which wrapper holds it, and ``quantize_`` may come before the wrapper or
    after. A hook on the module runs too late: FSDP2 gathers first, ``unshard()`` runs no hook, and
    a rank that has joined DDP runs no forward at all. So while any model has a row, we override the
    methods that start each wrapper's traffic.

    Args:
        install: updates a wrapper, and returns all that it has thereby dealt with.
        patches: makes every such wrapper call ``update``. They last while ``hold()`` is kept.
    """

    def __init__(
        self,
        install: Callable[[Wrapper], Iterable[Wrapper]],
        patches: Callable[[], Iterable[_compat.Undo]],
    ) -> None:
        self._install, self.hold = install, _compat.while_held(patches)
        self.installed_version: WeakKeyDictionary[Wrapper, int | None] = WeakKeyDictionary()
        self.before_update: Callable[[Wrapper], None] | None = None  # it may change the table

    def update(self, wrapper: Wrapper) -> None:
        if self.before_update:
            self.before_update(wrapper)
        # Backward, and a forward that it repeats, must see what the first forward saw.
        if self.installed_version.get(wrapper) != _version and not _compat.is_in_backward():
            self.installed_version.update(dict.fromkeys(self._install(wrapper), _version))

    def invalidate(self, wrapper: Wrapper) -> None:
        self.installed_version[wrapper] = None


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def prefixes(module: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Gives the prefix of each module's parameter names, as in a model that nothing has wrapped."""
    yield module, prefix
    for name, child in module.named_children():
        yield from prefixes(child, prefix if _wraps(module, name) else f"{prefix}{name}.")


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside DDP's, the compiler's and checkpointing's wrappers."""
    inner = [child for name, child in module.named_children() if _wraps(module, name)]
    return unwrapped(inner[0]) if inner else module


def _wraps(module: nn.Module, child: str) -> bool:
    return child in _compat.WRAPPED_MODULE_NAMES or isinstance(module, DistributedDataParallel)
