import os

import pytest
import torch

# On a GPU, transformers would download kernels and run them. The ranks inherit this.
os.environ.setdefault("USE_HUB_KERNELS", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
