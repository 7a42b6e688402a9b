"""Lightning: ``Trainer(callbacks=[Float8CommCallback(config)])``."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import fsspec
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn

from float8comm.config import Float8CommConfig
from float8comm.format import WireFormat
from float8comm.integrations.settings import ACROSS_NODES, FilterFn, Settings
from float8comm.integrations.steps import StepTracker

__all__ = ["Float8CommCallback"]


class Float8CommCallback(Callback):
    """Compresses traffic under ``DDPStrategy``, and ``ModelParallelStrategy``'s FSDP2 and TP.

    It covers every model in the ``LightningModule``, so a reference model is rounded as the policy
    is. Output heads' activations stay exact. A config that has a ``CommState`` saves it beside each
    checkpoint, in a folder whose name ends in ``.float8comm``.

    Args:
        config: for weights and gradients; or a recipe's name, or ``None`` for the defaults.
        filter_fn: chooses the weights, as for ``quantize_``.
        activation_format: replaces the config's. By default it is ``WireFormat()``, except among
            GPUs that share a node and under ``"lossless"`` or ``"16bit"``. ``None`` leaves
            activations exact.
        min_bytes: replaces the config's ``activation_min_bytes``.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: the recipe is unknown; or, at set-up, the strategy is DeepSpeed or FSDP.
    """

    def __init__(
        self,
        config: Float8CommConfig | str | None = None,
        *,
        filter_fn: FilterFn | None = None,
        activation_format: WireFormat | None = ACROSS_NODES,
        min_bytes: int | None = None,
    ) -> None:
        self._settings = Settings(config, filter_fn, activation_format, min_bytes)
        self._quantized: nn.Module | None = None
        self._steps = StepTracker()
        self._wrapped_strategy: object = None
        self._batch = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy: Any = trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy | FSDPStrategy):
            raise ValueError(
                f"float8comm cannot work with {type(strategy).__name__}; "
                "use DDPStrategy, or ModelParallelStrategy with fully_shard"
            )
        # Storing comes before sharding. Otherwise, wait for the modules that configure_model makes.
        if self._settings.config.store_frozen and list(pl_module.parameters()):
            self._quantize(trainer, pl_module)
        if strategy is not self._wrapped_strategy:
            # A callback is not told a checkpoint's path, and only rank 0's state would be kept.
            self._wrapped_strategy = strategy
            strategy.save_checkpoint = partial(self._save, trainer, strategy.save_checkpoint)
            strategy.remove_checkpoint = partial(self._remove, trainer, strategy.remove_checkpoint)

    def _quantize(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module is not self._quantized:
            strategy: Any = trainer.strategy
            is_sharded = isinstance(strategy, ModelParallelStrategy)
            is_split = is_sharded and strategy.device_mesh["tensor_parallel"].size() > 1
            self._settings.quantize_(pl_module, is_sharded=is_sharded, has_activations=is_split)
            self._quantized = pl_module

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _quantize

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert trainer.model is not None
        self._steps.bind(trainer.model)
        if trainer.ckpt_path is not None:
            self._steps.load(_folder_beside(trainer.ckpt_path))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._batch.enter_context(self._steps.step(scaler))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._batch.close()
        if (entry := self._steps.take_logs()) and trainer.loggers:
            pl_module.log_dict(entry)

    def _end(self, *_: Any, **__: Any) -> None:
        self._batch.close()

    on_train_epoch_end = on_exception = teardown = _end

    def _save(
        self, trainer: Trainer, save: Any, checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        can_resume = "optimizer_states" in checkpoint
        save(checkpoint, filepath, **options)
        if can_resume and self._steps.state is not None:
            self._steps.save(trainer.strategy.broadcast(_folder_beside(filepath)))

    def _remove(self, trainer: Trainer, remove: Any, filepath: Any) -> None:
        files, folder = fsspec.core.url_to_fs(f"{filepath}.float8comm")
        remove(filepath)
        if trainer.is_global_zero and files.exists(folder):
            files.rm(folder, recursive=True)


def _folder_beside(checkpoint: Any) -> str:
    # ``last.ckpt`` may be a link to another checkpoint.
    path = os.path.realpath(checkpoint) if os.path.islink(checkpoint) else checkpoint
    return f"{path}.float8comm"
