"""The names that released pickles use, and what stands for each now."""

import sys
from collections import OrderedDict
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats, stored_weights
from float8comm.attach import activations, attachment
from float8comm.distributed import tensor_parallel
from float8comm.distributed.data_parallel import ddp


class _Mark(module_formats.ModuleFormats):
    """The first release's modules had no owner, so their configs hold the process-wide hooks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, attachment=attachment.Attachment())


def _owner_of(module: nn.Module, owner: attachment.Attachment) -> attachment.Attachment:
    """Returns the owner behind the ``module_hooks._Watch`` that a pickled module holds."""
    owner.modules.add(module)
    return owner


def _rebuild(make: Any, args: Any, owner: Any, configs: Any, role: Any) -> nn.Module:
    """Makes a module that was pickled without its hooks. Its parts are loaded before it."""

    def attach(module: nn.Module) -> None:
        if configs:
            owner.configure(module, **configs)
        if owner:
            owner.add(module)
        stored_weights.add_load_hook(module)
        if role:
            activations.restore_role(module, **role)

    _compat.after_load(module := make(*args), attach)
    return module


_NAMES: dict[str, dict[str, Any]] = {
    "_compat.data_parallel": {"_WatchedHooks": OrderedDict},
    "_compat.fsdp": {"_FSDPInitWatcher": OrderedDict},
    "_compat.weak_methods": {"WeakMethod": _compat.WeakMethod},
    "attach.attachment": {"rebuild": _rebuild},
    "distributed._ddp": {"DDPHookState": ddp.DDPHookState, "ddp_hook": ddp.ddp_hook},
    "distributed._fsdp_setup": {"take_up": id},  # a callback that nothing calls any more
    "distributed._tensor_parallel": {
        "Float8CommColwiseParallel": tensor_parallel.Float8CommColwiseParallel,
        "Float8CommRowwiseParallel": tensor_parallel.Float8CommRowwiseParallel,
        "Float8CommPrepareModuleInput": tensor_parallel.Float8CommPrepareModuleInput,
    },
    "distributed.data_parallel.audit": {"Audit": attachment.Attachment},
    "distributed.data_parallel.ddp_setup": {
        "_before_forward": attachment._before_forward,
        "_join_hook": DistributedDataParallel.join_hook,
    },
    "distributed.data_parallel.fsdp": {"install_comms": id},  # likewise
    "distributed.data_parallel.module_config": {"ModuleCommConfig": module_formats.ModuleFormats},
    "marks": {"Mark": _Mark},
    "module_hooks": {
        "_Watch": _owner_of,
        "_before_forward": attachment._before_forward,
        "_extra_repr": attachment._extra_repr,
        "_refuse_script": attachment._refuse_script,
    },
    "quantize": {"_before_forward": attachment._before_forward},
}


def register() -> None:
    """Makes the old names importable.

    Call it once the package is imported, since some of these modules still exist.
    """
    for path, names in _NAMES.items():
        name = f"float8comm.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
