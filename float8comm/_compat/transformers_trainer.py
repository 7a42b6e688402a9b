"""Private parts of transformers. Its callbacks are not told where a checkpoint is loaded from."""

from collections.abc import Callable
from typing import Any

from torch.distributed.device_mesh import DeviceMesh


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


def meshes_of(model: Any, names: tuple[str, ...]) -> list[DeviceMesh]:
    """Returns the named meshes of a model that was loaded with a ``DistributedConfig``."""
    manager = getattr(model, "_mesh_manager", None)
    return [] if manager is None else [manager.get_mesh(name) for name in names]
