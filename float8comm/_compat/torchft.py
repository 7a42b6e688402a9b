"""torchft's process groups, which are recognised without importing it.

[Note: torchft's groups]
They have no backend. Each hands its calls to a group of PyTorch's, which it replaces at every
change of members. float8comm works on that inner group alone, so all that it keeps goes with it.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist

from float8comm._compat.patches import call_before


def is_torchft(group: object, kind: str = "ProcessGroup") -> bool:
    return isinstance(group, getattr(sys.modules.get("torchft.process_group"), kind, ()))


def innermost_wrapper(group: Any) -> Any:
    """Returns the torchft group that holds PyTorch's, which lasts through changes of members."""
    if not is_torchft(group, "ProcessGroupWrapper"):
        raise ValueError(
            f"torchft's {type(group).__name__} sends through no backend of this process, so it "
            "cannot be compressed; use its ProcessGroupGloo or ProcessGroupNCCL"
        )
    return innermost_wrapper(group._pg) if is_torchft(group._pg) else group


def wraps_group(wrapper: dist.ProcessGroup, group: dist.ProcessGroup) -> bool:
    return getattr(wrapper, "_pg", None) is group


def call_inner_group(wrapper: Any, start: Callable[[Any], Any], async_op: bool) -> dist.Work | None:
    """Starts a call on the inner group under torchft's timers, which abort NCCL for a lost peer."""
    if (holder := innermost_wrapper(wrapper)) is not wrapper:
        raise ValueError(
            f"float8comm's own calls would bypass what torchft's {type(wrapper).__name__} adds; "
            f"pass the {type(holder).__name__} inside it, or make PyTorch's call inside "
            "compress_collectives"
        )
    if wrapper._pg is None:
        raise RuntimeError(
            "this torchft group has no members, since it was aborted or is not yet configured; "
            "wait for a quorum first"
        )
    with wrapper._run_context():
        work = wrapper._wrap_work(start(wrapper._pg), None)
    if async_op or work is None:
        return work
    work.wait()
    return None


@cache
def before_local_sgd(check: Callable[[dist.ProcessGroup], None]) -> None:
    """Shows ``check`` the group of each ``LocalSGD`` that is about to average its weights."""
    from torchft.local_sgd import LocalSGD

    def check_group(local_sgd: Any) -> None:
        if is_torchft(group := local_sgd._manager._pg, "ProcessGroupWrapper"):
            check(group)

    call_before(LocalSGD, "sync", check_group, is_traced=lambda _: False)
