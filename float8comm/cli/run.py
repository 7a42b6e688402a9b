"""Runs an unchanged training script with a recipe."""

import argparse
import builtins
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats
from float8comm.config import RECIPES, Float8CommConfig
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.distributed.transport.state import GroupState, state_of
from float8comm.distributed.transport.topology import set_topology
from float8comm.quantize import dequantize_, quantize_

# Where torchrun, srun, Open MPI and other MPIs put a process's rank, and the number of ranks.
_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}
_OWN_RANKS = (
    "only the processes that a launcher starts get the recipe, and not those of mp.spawn or of the "
    "script's own launcher; use torchrun --nproc-per-node N -m float8comm"
)
_NO_TRAFFIC = (
    "the model sent nothing that this recipe compresses, as under DDP with weight deltas alone or "
    "16-bit gradients, DDP's Python reducer, or a data-parallel group of one rank"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", choices=RECIPES)
    add_script_arguments(parser)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="allow GPUs that have no FP8")
    parser.add_argument(
        "--compress-intra-node", action="store_true", help="for slow links in a node, such as PCIe"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    parser.add_argument("script", help="all that follows it goes to the script")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    script, compressor = find_script(parser, args), Compressor(args.recipe, args)
    execute(script, args.script_arguments)
    if reason := compressor.why_nothing_is_compressed():
        compressor.say(f'"{args.recipe}" compressed nothing, since {reason}')


def rank_and_size() -> tuple[int, int]:
    """Returns what the launcher says, which a script may overwrite. With none, there is no rank."""
    for rank, size in _LAUNCHERS.items():
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 0


def find_script(parser: argparse.ArgumentParser, args: argparse.Namespace) -> ModuleSpec:
    if not args.is_module:
        if not (os.path.isfile(args.script) and os.access(args.script, os.R_OK)):
            parser.error(f"cannot read the script {args.script}")
        loader = SourceFileLoader("__main__", os.path.abspath(args.script))
        return ModuleSpec("__main__", loader, origin=args.script)
    try:
        spec = find_spec(args.script)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = find_spec(f"{args.script}.__main__")
    except (ImportError, ValueError) as error:
        parser.error(f"cannot run the module {args.script}: {error}")
    if spec is None:
        parser.error(f"there is no module {args.script} to run")
    return spec


def execute(script: ModuleSpec, arguments: list[str]) -> None:
    """Runs a script as Python itself would, and returns if it succeeds.

    ``runpy`` would lend it another ``__main__``, where exit handlers and the results of spawned
    workers could not find its classes.
    """
    loader: Any = script.loader
    path, is_file = loader.get_filename(script.name), script.name == "__main__"
    if is_file and sys.path[0] == os.getcwd():  # which ``-m float8comm`` has put there
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.argv = [str(script.origin), *arguments]
    names = vars(sys.modules["__main__"])
    names.clear()
    names.update(vars(ModuleType("__main__")), __builtins__=builtins, __loader__=loader)
    names.update(__file__=path, __cached__=script.cached)
    if not is_file:
        names.update(__spec__=script, __package__=script.parent)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), names)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise


class Compressor:
    """Gives a recipe to each model in this process, just before it first communicates.

    A trainer gets its integration, which also knows of activations and reference models.
    ``guard`` surrounds ``quantize_``, and so sees a refusal before the script does.
    """

    def __init__(
        self,
        recipe: str,
        args: argparse.Namespace,
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._guard = guard
        self._recipe, self._compresses_intra_node = recipe, args.compress_intra_node
        self._config = replace(Float8CommConfig.from_recipe_name(recipe), emulate=args.emulate)
        self._rank, self._size = rank_and_size()
        self._seen: WeakSet[Any] = WeakSet()  # DDPs, and FSDP2's groups
        self._taken: WeakSet[nn.Module] = WeakSet()
        self._models_taken = 0
        self._reason: str | None = None  # why the last model was not taken
        self._holds = fsdp.installer.hold(), ddp.installer.hold()
        fsdp.installer.before_update, ddp.installer.before_update = self._on_fsdp, self._on_ddp
        _compat.after_import("transformers.trainer", self._watch_transformers)
        _compat.after_import("lightning.pytorch.strategies.model_parallel", self._watch_lightning)
        _compat.after_import("torchtitan.trainer", self._watch_torchtitan)

    def say(self, message: str) -> None:
        if self._rank == 0:
            print(f"float8comm: {message}", file=sys.stderr, flush=True)

    def why_nothing_is_compressed(self) -> str | None:
        if self._size == 0:
            return _OWN_RANKS
        if self._models_taken and self._size == 1:
            return "one rank sends nothing"
        if self._models_taken:
            return None if GroupState.any_was_called else _NO_TRAFFIC
        return self._reason or (
            "no model ran under fully_shard or DistributedDataParallel in this process; DeepSpeed, "
            "Megatron and the first FSDP send their own traffic, and the processes that a script "
            "starts, as with mp.spawn, do not get the recipe"
        )

    def _on_fsdp(self, stock_group: Any) -> None:
        if stock_group not in self._seen:
            module = _compat.ParameterGroup(stock_group).module
            groups = fsdp.groups_under(root := fsdp.Shardings().root_of(module) or module)
            self._seen.update(group.stock for group in groups)
            self._quantize(root, has_comm=any(comm for group in groups for comm in group.comms))

    def _on_ddp(self, replica: DistributedDataParallel) -> None:
        # A script may evaluate first, and register its hook after that.
        if replica not in self._seen and torch.is_grad_enabled():
            self._seen.add(replica)
            model, hook = _compat.ddp_model(replica), _compat.ddp_hook_name(replica)
            if model in self._taken and hook not in ("", ddp.ddp_hook.__name__):
                dequantize_(model)  # a trainer wraps its model only after ``enable``
                self._taken.difference_update(model.modules())
                self._models_taken -= 1
            self._quantize(model, has_comm=bool(hook))

    def _quantize(self, model: nn.Module, has_comm: bool) -> None:
        self._set_topology()
        is_taken = not self._taken.isdisjoint(
            filter(module_formats.has_parameters, model.modules())
        )
        if not is_taken and self._may_take(model, has_comm):
            with self._guard():
                quantize_(model, self._config)
            self._note_taken(model)

    def _may_take(self, model: nn.Module, has_comm: bool = False) -> bool:
        others = [module for module in model.modules() if module not in self._taken]
        if dist.is_initialized() and dist.get_world_size() > max(self._size, 1):
            reason = _OWN_RANKS  # those ranks would not answer a compressed call
        elif has_comm:
            reason = "the model keeps the comm hook that the script gave it"
        elif any(
            module_formats.row_of(m) or module_formats.is_dequantized([(m, "")]) for m in others
        ):
            reason = "the model keeps the script's own quantize_"
        else:
            return True
        self.say(f'{type(model).__name__} does not get "{self._recipe}", since {reason}')
        self._reason = reason
        return False

    def _note_taken(self, *models: nn.Module) -> None:
        for model in models:
            self._taken.update(model.modules())
            self._models_taken += 1
            self.say(f'{type(model).__name__} gets "{self._recipe}"')

    def _set_topology(self) -> None:
        if self._compresses_intra_node and dist.is_initialized():
            own = state_of(_compat.default_group()).override
            if not (own and own.compress_intra_node):
                set_topology(nodes=own.labels if own else None, compress_intra_node=True)

    def _watch_transformers(self, module: Any) -> None:
        def before_training(trainer: Any, /, *_: Any, **__: Any) -> None:
            from float8comm.integrations.transformers import check_supported, enable

            try:
                check_supported(trainer)
            except ValueError as error:  # under model_init, FSDP2 or DDP will yet show the model
                self._reason = str(error)
                return
            if self._may_take(trainer.model):
                self._set_topology()
                enable(trainer, self._config)
                self._note_taken(trainer.model)
                if (reference := getattr(trainer, "ref_model", None)) is not None:
                    self._taken.update(reference.modules())

        _compat.call_before(module.Trainer, "train", before_training, is_traced=lambda _: False)

    def _watch_lightning(self, module: Any) -> None:
        def before_setup(strategy: Any, trainer: Any) -> None:
            from float8comm.integrations.lightning import Float8CommCallback

            has_own = any(isinstance(other, Float8CommCallback) for other in trainer.callbacks)
            model = trainer.lightning_module
            if not has_own and model not in self._taken and self._may_take(model):
                self._set_topology()
                Float8CommCallback(self._config).on_fit_start(trainer, model)
                self._note_taken(model)

        strategy = module.ModelParallelStrategy
        _compat.call_before(strategy, "setup", before_setup, is_traced=lambda _: False)

    def _watch_torchtitan(self, module: Any) -> None:
        kind, stock = module.Trainer.Config, module.Trainer.Config.build

        def build(recipe: Any, **options: Any) -> Any:
            if type(recipe) is not kind:  # another trainer's, or one that is enabled already
                return stock(recipe, **options)
            from float8comm.integrations.torchtitan import enable

            trainer = stock(enable(recipe, self._config), **options)
            self._note_taken(*trainer.engine.model_parts)
            return trainer

        _compat.override(kind, "build", build)
