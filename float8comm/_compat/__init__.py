"""Every use of a private PyTorch or torchao name, and every difference between their versions."""

import warnings

import torch
from torch.torch_version import TorchVersion

from float8comm._compat.autograd import *  # noqa: F403
from float8comm._compat.ddp import *  # noqa: F403
from float8comm._compat.fsdp import *  # noqa: F403
from float8comm._compat.groups import *  # noqa: F403
from float8comm._compat.model_parallel import *  # noqa: F403
from float8comm._compat.modules import *  # noqa: F403
from float8comm._compat.patches import *  # noqa: F403
from float8comm._compat.tensors import *  # noqa: F403
from float8comm._compat.torchft import *  # noqa: F403

NEWEST_TESTED = 2, 16  # as in requirements/newest.txt


def warn_if_untested(version: str = torch.__version__) -> None:
    major, minor = NEWEST_TESTED
    if TorchVersion(version) >= f"{major}.{minor + 1}.0.dev0":
        warnings.warn(
            f"float8comm uses private parts of PyTorch, and is tested up to {major}.{minor}, not "
            f"with {version}; upgrade float8comm, or compare a short run with an uncompressed one",
            stacklevel=2,
        )
