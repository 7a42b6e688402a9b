"""Which releases of PyTorch the private names in this package have been tested with."""

import warnings

import torch
from torch.torch_version import TorchVersion

NEWEST_TESTED = 2, 16  # as in requirements/newest.txt


def warn_if_untested(version: str = torch.__version__) -> None:
    major, minor = NEWEST_TESTED
    if TorchVersion(version) >= f"{major}.{minor + 1}.0.dev0":
        warnings.warn(
            f"float8comm uses private parts of PyTorch, and is tested up to {major}.{minor}, not "
            f"with {version}; upgrade float8comm, or compare a short run with an uncompressed one",
            stacklevel=2,
        )
