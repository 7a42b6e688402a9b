"""The old names that released pickles use, and where each lives now."""

import importlib
import sys
from types import ModuleType
from typing import Any

_DATA_PARALLEL = "float8comm.distributed.data_parallel"
_MOVED = {
    "float8comm._compat.data_parallel": {
        "_WatchedHooks": "float8comm._compat.fsdp._FSDPInitWatcher"
    },
    "float8comm.distributed._ddp": {
        "DDPHookState": f"{_DATA_PARALLEL}.ddp.DDPHookState",
        "ddp_hook": f"{_DATA_PARALLEL}.ddp.ddp_hook",
    },
    "float8comm.distributed._fsdp_setup": {"take_up": f"{_DATA_PARALLEL}.fsdp.install_comms"},
    "float8comm.distributed._tensor_parallel": {
        name: f"float8comm.distributed.tensor_parallel.{name}"
        for name in (
            "Float8CommColwiseParallel",
            "Float8CommRowwiseParallel",
            "Float8CommPrepareModuleInput",
        )
    },
    "float8comm.marks": {"Mark": f"{_DATA_PARALLEL}.module_config.ModuleCommConfig"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = _MOVED[self.__name__][name].rpartition(".")
        return getattr(importlib.import_module(module), attribute)


sys.modules.update({name: _MovedModule(name) for name in _MOVED})
