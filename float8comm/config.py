"""The options of ``quantize_``."""

from dataclasses import dataclass, replace

from torchao.core.config import ALLOWED_AO_MODULES, AOBaseConfig
from torchao.quantization import PerRow

from float8comm.format import Granularity, WireFormat, check_format

_DEFAULT_WEIGHT_FORMAT = WireFormat(granularity=PerRow())
_DEFAULT_GRAD_FORMAT = WireFormat()


@dataclass(kw_only=True)
class Float8CommConfig(AOBaseConfig):
    """How a model's weights and gradients travel between ranks.

    Args:
        weight_format: for FSDP2's all-gather of the chosen weights. ``None`` leaves them
            uncompressed. The default, e4m3 with a scale for each row, costs about one byte an
            element.
        grad_format: for the reduction of every parameter's gradient. ``None`` leaves them
            uncompressed. The default, e4m3 with a scale for each 128, costs 1.03 bytes an element.
        granularity: shorthand that replaces the granularity of ``weight_format``.
        emulate: allow FP8 weights on a GPU without FP8 hardware. The bytes are the same.
        store_frozen: replace each chosen weight that does not require a gradient by a
            ``Float8CommTensor``. It takes half the memory of bf16, and its exact value is lost.
    """

    weight_format: WireFormat | None = _DEFAULT_WEIGHT_FORMAT
    grad_format: WireFormat | None = _DEFAULT_GRAD_FORMAT
    granularity: Granularity | None = None
    emulate: bool = False
    store_frozen: bool = False

    def __post_init__(self) -> None:
        check_format("weight_format", self.weight_format)
        check_format("grad_format", self.grad_format)
        if self.store_frozen and self.weight_format is None:
            raise ValueError("store_frozen=True needs a weight_format to store the weights in")
        if self.granularity is not None:
            if self.weight_format is None:
                raise ValueError(
                    f"granularity={self.granularity!r} applies to weights, but weight_format is "
                    "None; for gradients pass grad_format=WireFormat(granularity=...)"
                )
            self.weight_format = replace(self.weight_format, granularity=self.granularity)


def config_or_default(config: object) -> Float8CommConfig:
    """A checked copy, which later edits of the caller's config do not reach."""
    if config is None:
        return Float8CommConfig()
    if not isinstance(config, Float8CommConfig):
        raise TypeError(f"config={config!r} is not a config; pass Float8CommConfig(...)")
    return replace(config)


ALLOWED_AO_MODULES.add("float8comm")  # where torchao's config_from_dict looks for classes
