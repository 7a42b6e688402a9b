"""What every integration is given, and does with it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from float8comm.attach import activations
from float8comm.config import Float8CommConfig, config_or_default, is_cautious
from float8comm.distributed.interception.rules import is_spared
from float8comm.format import WireFormat
from float8comm.quantize import quantize_

FilterFn = Callable[[nn.Module, str], bool]

# The default activation_format, told from one that was passed by its identity. It leaves a group of
# GPUs inside one node exact, since over NVLink compression would only add error and time.
ACROSS_NODES = WireFormat()


class Settings:
    def __init__(
        self,
        config: Float8CommConfig | str | None,
        filter_fn: FilterFn | None,
        activation_format: WireFormat | None,
        min_bytes: int | None,
    ) -> None:
        if filter_fn is not None and not callable(filter_fn):
            raise TypeError(f"filter_fn={filter_fn!r} must be a function of a module and its name")
        config = config_or_default(config)
        is_default = activation_format is ACROSS_NODES and not config.activation_format
        if is_default and is_cautious(config):
            is_default, activation_format = False, None
        if is_default or activation_format is not ACROSS_NODES:
            config = replace(config, activation_format=activation_format)
        if min_bytes is not None:
            config = replace(config, activation_min_bytes=min_bytes)
        self.config, self.filter_fn, self.spares_fast_links = config, filter_fn, is_default

    def format_on(self, group: dist.ProcessGroup, device: torch.device) -> WireFormat | None:
        """Returns the format in which a group's activations travel."""
        format = self.config.activation_format
        return None if format and self.spares_fast_links and is_spared(group, device) else format

    def quantize_(
        self,
        model: nn.Module,
        *,
        is_sharded: bool,
        has_activations: bool,
        extra_layers: Iterable[nn.Module] = (),
    ) -> None:
        """Quantizes a model.

        Without ``has_activations``, a model that sends none is spared their hooks.
        ``extra_layers`` lie outside the blocks, but are known to send only activations.
        """
        # Frozen weights that FSDP2 does not send need no hardware that has FP8.
        config = replace(self.config, emulate=self.config.emulate or not is_sharded)
        if self.spares_fast_links and not has_activations:
            config.activation_format = None
        quantize_(model, config, self.filter_fn)
        if self.spares_fast_links:
            activations.attach(model, config, spares_fast_links=True)
        for layer in extra_layers:
            activations.attach(layer, config, spares_fast_links=self.spares_fast_links)
