"""What every integration is given, and does with it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch import nn

from float8comm.config import Float8CommConfig, check_min_bytes, config_or_default
from float8comm.distributed.collectives.context import compress_collectives
from float8comm.distributed.data_parallel import selection
from float8comm.format import WireFormat, check_format
from float8comm.quantize import quantize_


@dataclass(frozen=True)
class Settings:
    config: Float8CommConfig
    activation_format: WireFormat | None
    min_bytes: int

    @staticmethod
    def checked(
        config: Float8CommConfig | str | None, activation_format: WireFormat | None, min_bytes: int
    ) -> "Settings":
        if isinstance(config, str):
            config = Float8CommConfig.from_recipe_name(config)
        check_format("activation_format", activation_format)
        check_min_bytes("min_bytes", min_bytes)
        return Settings(config_or_default(config), activation_format, min_bytes)

    def quantize_(self, model: nn.Module, *, is_sharded: bool) -> None:
        # Only FSDP2 sends weights, so nothing else needs hardware that has FP8.
        quantize_(model, self.config if is_sharded else replace(self.config, emulate=True))

    def compressing(
        self, groups: list[dist.ProcessGroup], exclude: Iterable[nn.Module] = ()
    ) -> AbstractContextManager[None]:
        if not groups:
            return nullcontext()
        format, min_bytes = self.activation_format, self.min_bytes
        return compress_collectives(groups, format=format, min_bytes=min_bytes, exclude=exclude)


def output_heads(model: nn.Module) -> list[nn.Module]:
    """The linear layers outside a model's blocks whose weights ``quantize_`` leaves exact."""
    taken = {module for module, _ in selection.default_weights(model)}
    return [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module not in taken
        and not any(part.isdigit() for part in path.split("."))
    ]
