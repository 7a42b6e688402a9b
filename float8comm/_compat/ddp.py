"""DistributedDataParallel."""

from typing import Any

from torch import nn

_DDP_ATTRIBUTES = vars(nn.parallel.DistributedDataParallel)  # 2.11 guards on this, not on the class


def running_ddp() -> Any:
    """The ``DistributedDataParallel`` whose forward is running, if any."""
    return _DDP_ATTRIBUTES["_active_ddp_module"]


def ddp_may_join(ddp: Any) -> bool:
    return ddp._join_config.enable


def ddp_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def ddp_hook_name(ddp: Any) -> str:
    """The name of the communication hook that is registered, or an empty string."""
    return ddp._get_ddp_logging_data().get("comm_hook", "")
