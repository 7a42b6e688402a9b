"""Importing this makes torchao's ``moe_training`` importable, which torchtitan needs it to be.

On a GPU, torchao 0.18 autotunes a kernel on an argument that the kernel lacks. Triton 3.9 refuses
that, where earlier versions passed over the name. A later torchao would replace this file.
"""

from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch


def _import_with_known_keys() -> None:
    import triton

    stock = triton.autotune

    def autotune(configs: Any, key: list[str], **options: Any) -> Any:
        return lambda kernel: stock(
            configs, [name for name in key if name in kernel.arg_names], **options
        )(kernel)

    with patch.object(triton, "autotune", autotune):
        import torchao.prototype.moe_training  # noqa: F401


if torch.cuda.is_available():
    with suppress(ImportError):  # as torchtitan does
        _import_with_known_keys()
