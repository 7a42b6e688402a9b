"""torchtitan 0.4: end a recipe with ``return enable(recipe, config)``.

As in torchtitan's own experiments, the recipe then builds a subclass of its trainer and engine.
Run as a module, this is ``torchtitan.train``.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import float8comm._compat.torchao_prototypes  # noqa: F401, and before torchtitan

# isort: split
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torchtitan.config.override import derive
from torchtitan.distributed import pipeline_parallel
from torchtitan.distributed.cuda_graph import cuda_graphs_supported
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from float8comm import _compat
from float8comm.config import Float8CommConfig
from float8comm.distributed.pipeline import Float8CommPipelineStage
from float8comm.format import WireFormat
from float8comm.integrations.settings import ACROSS_NODES, FilterFn, Settings
from float8comm.integrations.steps import StepTracker

__all__ = ["enable"]

# These move activations with kernels of their own, and call no collective of PyTorch's.
_OUT_OF_REACH = ("AsyncColumnParallel", "AsyncRowParallel", "DeepEP", "HybridEP", "DistMoe")


def enable(
    recipe: Trainer.Config,
    config: Float8CommConfig | str | None = None,
    *,
    filter_fn: FilterFn | None = None,
    activation_format: WireFormat | None = ACROSS_NODES,
    min_bytes: int | None = None,
) -> Trainer.Config:
    """Returns a recipe whose weights, gradients and activations travel compressed.

    Args:
        recipe: a ``Trainer.Config``, which is left as it is.
        config: for weights and gradients; or a name such as ``"fp8"``, or ``None`` for that one.
        filter_fn: chooses the weights, as for ``quantize_``.
        activation_format: replaces the config's. By default it is ``WireFormat()``, except among
            GPUs that share a node and under ``"lossless"`` or ``"16bit"``. ``None`` leaves
            activations exact.
        min_bytes: replaces the config's ``activation_min_bytes``.

    Raises:
        TypeError: an argument has the wrong type, or the recipe is for another trainer.
        ValueError: the name is unknown; or, when the trainer is built, CUDA graphs are on and an
            option changes from step to step.
    """
    if type(recipe) is not Trainer.Config:
        raise TypeError(
            f"recipe must be torchtitan's own Trainer.Config, got {type(recipe).__qualname__}; "
            "in another trainer, call quantize_ yourself"
        )
    settings = Settings(config, filter_fn, activation_format, min_bytes)
    return derive(recipe, _Trainer.Config, float8comm=_SettingsField(settings))


@dataclass(frozen=True)
class _SettingsField:
    settings: Settings

    def to_dict(self) -> dict[str, str]:
        """Returns the config for torchtitan's logs, which are JSON."""
        return {name: repr(value) for name, value in vars(self.settings).items()}


class _Engine(_compat.EngineSteps, TrainingEngine):
    def __init__(self, config: Any, **options: Any) -> None:
        self._settings: Settings = config.float8comm.settings
        self.step_tracker, self._compresses_stages = StepTracker(), False
        if not config.training.disable_cuda_graphs and cuda_graphs_supported():
            _check_can_be_replayed(self._settings.config)
        super().__init__(config, **options)

    def _around_model(self, initialize: Callable[..., None], **options: Any) -> None:
        # torchtitan names the class of its stages in this one place.
        with patch.object(pipeline_parallel, "PipelineStage", self._new_stage):
            initialize(**options)
        if options.get("create_seed_checkpoint"):
            return
        meshes = map(self.parallelism_context.get_optional_mesh, ("tp", "ep", "cp"))
        has_activations = any(mesh is not None for mesh in meshes)
        for part in self.model_parts:
            # Tensor parallelism splits the vocabulary, so an embedding sums a whole hidden state.
            tables = [layer for layer in part.children() if isinstance(layer, nn.Embedding)]
            self._settings.quantize_(
                part, is_sharded=True, has_activations=has_activations, extra_layers=tables
            )
        if self._settings.config.activation_format:
            _warn_of_own_kernels(self.model_parts)
        if self._compresses_stages:
            _warn_of_own_stages(_compat.stages_of(self.pp_schedule))

    def _new_stage(self, *args: Any, **options: Any) -> PipelineStage:
        if (format := self._settings.format_on(options["group"], self.device)) is None:
            return PipelineStage(*args, **options)
        self._compresses_stages = True
        return Float8CommPipelineStage(*args, format=format, grad_format=format, **options)

    def _around_checkpointer(
        self, initialize: Callable[..., None], *, extra_states: Any, **options: Any
    ) -> None:
        parts = self.model_parts
        self.step_tracker.bind(parts[0] if len(parts) == 1 else nn.ModuleList(parts))
        if state := self.step_tracker.state:
            extra_states = {**(extra_states or {}), "float8comm": state}
        initialize(extra_states=extra_states, **options)

    def forward_backward(self, **batch: Any) -> Any:
        with self.step_tracker.step():
            return super().forward_backward(**batch)


class _Trainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        float8comm: _SettingsField

    engine_cls = _Engine

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        log = self.metrics_processor.log

        def log_with_share(*args: Any, extra_metrics: Any = None, **kwargs: Any) -> None:
            extra_metrics = (extra_metrics or {}) | self.engine.step_tracker.take_logs()
            log(*args, extra_metrics=extra_metrics, **kwargs)

        self.metrics_processor.log = log_with_share


def _check_can_be_replayed(config: Float8CommConfig) -> None:
    options = ("weight_scaling", "grad_scaling", "error_feedback", "weight_deltas")
    changing = [option for option in options if getattr(config, option)]
    formats = config.weight_format, config.grad_format, config.activation_format
    if any(format and format.rounding == "stochastic" for format in formats):
        changing.append("stochastic rounding")
    if changing:
        raise ValueError(
            f"torchtitan's CUDA graphs replay one step, which rules out {' and '.join(changing)}; "
            "drop that, or set training.disable_cuda_graphs=True"
        )


def _warn_of_own_kernels(parts: list[nn.Module]) -> None:
    kinds = {type(module).__name__ for part in parts for module in part.modules()}
    if found := sorted(kind for kind in kinds if kind.startswith(_OUT_OF_REACH)):
        warnings.warn(
            f"{', '.join(found)} bypass PyTorch's collectives, so what they send stays exact; use "
            "the standard parallel layers and the all-to-all token dispatcher to compress it",
            stacklevel=2,
        )


def _warn_of_own_stages(stages: list[PipelineStage]) -> None:
    if others := [stage for stage in stages if not isinstance(stage, Float8CommPipelineStage)]:
        warnings.warn(
            f"this model replaces its pipeline stages with {type(others[0]).__name__}, so what "
            "they send stays exact",
            stacklevel=2,
        )


if __name__ == "__main__":
    from torchtitan.train import main

    main()
