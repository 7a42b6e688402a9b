"""torchtitan 0.4: end a recipe with ``return enable(recipe, config)``.

As in torchtitan's own experiments, the recipe then builds a subclass of its trainer and engine.
"""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchtitan.config.override import derive
from torchtitan.distributed.cuda_graph import cuda_graphs_supported
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from float8comm.config import MIN_BYTES, Float8CommConfig
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.format import WireFormat
from float8comm.integrations import saved_state
from float8comm.integrations.settings import Settings, output_heads

__all__ = ["enable"]

# These move activations with kernels of their own, and call no collective of PyTorch's.
_OUT_OF_REACH = ("AsyncColumnParallel", "AsyncRowParallel", "DeepEP", "HybridEP", "DistMoe")


def enable(
    recipe: Trainer.Config,
    config: Float8CommConfig | str | None = None,
    *,
    activation_format: WireFormat | None = DEFAULT_FORMAT,
    min_bytes: int = MIN_BYTES,
) -> Trainer.Config:
    """A recipe whose FSDP2, HSDP, tensor-parallel and expert-parallel traffic is compressed.

    Args:
        recipe: a ``Trainer.Config``, which is left as it is.
        config: for weights and gradients; or a name such as ``"fp8"``, or ``None`` for that one.
        activation_format: for tensor and expert parallelism. ``None`` leaves those exact.
        min_bytes: as for ``compress_collectives``.

    Raises:
        TypeError: an argument has the wrong type, or the recipe is for another trainer.
        ValueError: the name is unknown; or, when the trainer is built, CUDA graphs are on and an
            option changes from step to step.
    """
    if type(recipe) is not Trainer.Config:
        raise TypeError(
            f"recipe must be torchtitan's own Trainer.Config, got {type(recipe).__qualname__}; "
            "in another trainer, call quantize_ and compress_collectives yourself"
        )
    settings = Settings.checked(config, activation_format, min_bytes)
    return derive(recipe, _Trainer.Config, float8comm=_SettingsField(settings))


@dataclass(frozen=True)
class _SettingsField:
    settings: Settings

    def to_dict(self) -> dict[str, str]:
        """For torchtitan's logs, which are JSON."""
        return {name: repr(value) for name, value in vars(self.settings).items()}


class _Engine(TrainingEngine):
    def __init__(self, config: Any, **options: Any) -> None:
        self._settings: Settings = config.float8comm.settings
        if not config.training.disable_cuda_graphs and cuda_graphs_supported():
            _check_can_be_replayed(self._settings)
        super().__init__(config, **options)

    def _initialize_model(self, **options: Any) -> None:
        super()._initialize_model(**options)
        meshes = map(self.parallelism_context.get_optional_mesh, ("tp", "ep"))
        self._groups = [mesh.get_group() for mesh in meshes if mesh is not None]
        self._heads = [head for part in self.model_parts for head in output_heads(part)]
        # Under sequence parallelism, the last norm gathers the head's input for it.
        norms = (getattr(part, "norm", None) for part in self.model_parts)
        self._heads += [norm for norm in norms if norm is not None]
        if options.get("create_seed_checkpoint"):
            return
        for part in self.model_parts:
            self._settings.quantize_(part, is_sharded=True)
        if self._settings.activation_format:
            _warn_of_own_kernels(self.model_parts)

    def _initialize_checkpointer(self, *, extra_states: Any, **options: Any) -> None:
        parts = self.model_parts
        if state := saved_state.comm_state_of(
            parts[0] if len(parts) == 1 else nn.ModuleList(parts)
        ):
            extra_states = {**(extra_states or {}), "float8comm": state}
        super()._initialize_checkpointer(extra_states=extra_states, **options)

    def compressing(self) -> AbstractContextManager[None]:
        return self._settings.compressing(self._groups, self._heads)

    def forward_backward(self, **batch: Any) -> Any:
        with self.compressing():
            return super().forward_backward(**batch)


class _Trainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        float8comm: _SettingsField

    engine_cls = _Engine

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.validator is None:
            return
        validate = self.validator.validate

        def validate_compressed(*args: Any, **kwargs: Any) -> Any:
            with self.engine.compressing():
                return validate(*args, **kwargs)

        self.validator.validate = validate_compressed


def _check_can_be_replayed(settings: Settings) -> None:
    config = settings.config
    options = ("weight_scaling", "grad_scaling", "error_feedback", "weight_deltas")
    changing = [option for option in options if getattr(config, option)]
    formats = config.weight_format, config.grad_format, settings.activation_format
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
            "the plain parallel layers and the all-to-all token dispatcher to compress it",
            stacklevel=2,
        )
