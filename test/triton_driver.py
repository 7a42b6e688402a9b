"""Lets Triton specialise, compile and "launch" for a GPU that is not there. Nothing runs."""

import importlib
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import triton
from kernel_cases import CODE_TYPES

from float8comm import codec
from float8comm.codec import layout
from float8comm.codec import triton as kernels
from float8comm.distributed.algorithms import plans, reduce

_STANDARD, _FNUZ = CODE_TYPES[:2], CODE_TYPES[2:4]
# Triton's target, and the types that it converts in hardware.
TARGETS = {
    "sm80": (("cuda", 80, 32), []),
    "sm89": (("cuda", 89, 32), _STANDARD),
    "sm90": (("cuda", 90, 32), _STANDARD),
    "sm100": (("cuda", 100, 32), _STANDARD),
    "gfx942": (("hip", "gfx942", 64), _FNUZ),
    "gfx950": (("hip", "gfx950", 64), _STANDARD),
}


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    arguments: dict[str, Any]
    kernel: Any

    @property
    def variant(self):
        return self.arguments["V"]

    def __repr__(self):
        return repr({name: value for name, value in self.arguments.items() if name.isupper()})

    def cuobjdump(self, option):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "cubin")).write_bytes(self.kernel.asm["cubin"])
            command = triton.knobs.nvidia.cuobjdump.path, option, path
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def accesses(self, kind):
        """The bytes of each global "ld" or "st" in the code."""
        if "amdgcn" in self.kernel.asm:
            verb = {"ld": "load", "st": "store"}[kind]
            pattern = rf"\b(?:global|buffer)_{verb}_[su]?(byte|short|dword)(?:x(\d))?"
            found = re.findall(pattern, self.kernel.asm["amdgcn"])
            return [{"byte": 1, "short": 2, "dword": 4}[unit] * int(n or 1) for unit, n in found]
        found = re.findall(rf"\b{kind}\.global(?:\.v(\d))?\.[a-z](\d+)", self.kernel.asm["ptx"])
        return [int(count or 1) * int(bits) // 8 for count, bits in found]

    @property
    def spilled_bytes(self):
        if "amdgcn" in self.kernel.asm:
            return 4 * int(re.search(r"\.vgpr_spill_count: (\d+)", self.kernel.asm["amdgcn"])[1])
        usage = re.search(r"STACK:(\d+) .*LOCAL:(\d+) ", self.cuobjdump("-res-usage"))
        return sum(map(int, usage.groups()))


@contextmanager
def launching_on(name):
    """The codec takes its Triton route on CPU tensors. Yields what reaches the driver."""
    launches = []

    def launch(function, *given):
        compiled = function.device_caches[name][0].values()
        (kernel,) = (kernel for kernel in compiled if kernel.function is given[4])
        named = dict(zip(function.arg_names, given[-len(function.arg_names) :], strict=True))
        if given[0]:
            launches.append(Launch(given[:3], named, kernel))

    _receivers[name] = launch
    with _standing_in(name, device=name):
        yield launches


@contextmanager
def choosing_on(name):
    """Compiles and launches nothing. Yields Triton's key for each kernel that it wants."""
    keys = []
    with _standing_in(name, device=f"{name} with no kernels") as patch:
        patch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda key, **_: keys.append(key) or True
        )
        yield keys


@contextmanager
def _standing_in(name, device):
    target, native = TARGETS[name]
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*target),
        launcher_cls=lambda source, _: lambda *given: _receivers[name](source.fn, *given),
        utils=SimpleNamespace(
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
        ),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.compiler.CompiledKernel, "__del__", lambda _: None, raising=False)
        patch.setattr(torch.version, "hip", "7" if target[0] == "hip" else None)
        patch.setattr(kernels, "hardware", SimpleNamespace(native_dtypes=lambda _: native))
        patch.setattr(kernels, "converts_exactly", lambda _, dtype, __: dtype in native)
        patch.setattr(codec, "_load", lambda *_: kernels)
        _forget_plans()
        yield patch


def _forget_plans():
    """They hold the launches of the last GPU, and what was compiled for it ahead of need."""
    all_to_all = importlib.import_module("float8comm.distributed.algorithms.all_to_all")
    for module in codec, layout, all_to_all, plans, reduce:
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


_receivers = {}  # Triton keeps a kernel's launcher for good
