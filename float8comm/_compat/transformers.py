"""Private parts of transformers: what its loader does with a checkpoint, and a trainer's saves."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import FineGrainedFP8Config
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

# Gives a model's tensors under the names, and in the shapes, of its own checkpoints.
as_saved = revert_weight_conversion
# Gives the model's tensor that a checkpoint's name is loaded into, or None.
Target = Callable[[str], str | None]


def skeleton_of(model: Any, dtype: torch.dtype) -> Any:
    """Returns the model as ``from_pretrained`` would first build it, on the meta device."""
    kind = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    config = copy.copy(model.config)
    for name in "distributed_config", "quantization_config":
        vars(config).pop(name, None)
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        skeleton = kind._from_config(copy.deepcopy(config), dtype=dtype)
    skeleton.config.architectures = [kind.__name__]
    return skeleton


def saved_dtypes(skeleton: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Returns each tensor that a checkpoint holds, with the type that the loader gives it."""
    plan, ignored = skeleton._get_dtype_plan(dtype), skeleton._keys_to_ignore_on_save or ()
    in_fp32 = build_glob_alternation(list(plan))[0] if plan else None
    return {
        name: torch.float32 if in_fp32 and in_fp32.search(name) else tensor.dtype
        for name, tensor in skeleton.state_dict().items()
        if name not in ignored
    }


def loaded(skeleton: Any, config: FineGrainedFP8Config) -> tuple[dict[str, Tensor], Target]:
    """Returns the state dict that a loader with this config fills, and how it finds a place."""
    model = copy.deepcopy(skeleton)
    quantizer = FineGrainedFP8HfQuantizer(copy.deepcopy(config), pre_quantized=True)
    try:
        with torch.device("meta"):
            quantizer.preprocess_model(model)
        mapping = get_model_conversion_mapping(model, None, quantizer)
    except (AttributeError, TypeError, ValueError) as error:
        kind = type(model).__name__
        raise ValueError(f"transformers cannot load an FP8 checkpoint of a {kind}") from error
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]

    def target(name: str) -> str | None:
        renamed, _ = rename_source_key(name, renamings, converters, prefix, state)
        return next((key for key in (renamed, name) if key in state), None)

    return state, target


def with_optimizer_state(
    trainer: Any, save: Callable[[str], None], load: Callable[[str], None]
) -> None:
    """Calls these with a checkpoint's folder, on every rank, once the model has been wrapped."""
    save_optimizer = trainer._save_optimizer_and_scheduler
    load_optimizer = trainer._load_optimizer_and_scheduler

    def save_both(output_dir: str) -> None:
        save_optimizer(output_dir)
        save(output_dir)

    def load_both(checkpoint: str | None) -> None:
        load_optimizer(checkpoint)
        if checkpoint is not None:
            load(checkpoint)

    trainer._save_optimizer_and_scheduler = save_both
    trainer._load_optimizer_and_scheduler = load_both


def replace_weight_transfer(generation: Any, send_weights: Callable[[], None]) -> None:
    """Makes TRL's ``VLLMGeneration`` call this on every rank, in place of its NCCL broadcast."""
    generation._weight_transfer_engine = SimpleNamespace(send_weights=send_weights)


def meshes_of(model: Any, names: tuple[str, ...]) -> list[DeviceMesh]:
    """Returns the named meshes of a model that was loaded with a ``DistributedConfig``."""
    manager = getattr(model, "_mesh_manager", None)
    return [] if manager is None else [manager.get_mesh(name) for name in names]
