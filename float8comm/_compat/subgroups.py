"""Process groups that only their members make, and that end with their parent.

``new_group`` needs every rank of the world, ``split_group`` a default group that is bound to a
device, and neither ties the result to a parent. A ``split_group`` that did would replace this file.
"""

import copy
import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from float8comm._compat.groups import (
    backend_name,
    backend_of,
    default_group,
    is_listed,
    is_reconfigurable,
    timeout_reader,
)

_FIRST_FREE_BACKEND_TYPE = 32


class Subgroup(NamedTuple):
    group: dist.ProcessGroup
    flight_recorder_hook: Any  # since 2.16; it records for as long as it lives


def can_make_subgroups(parent: dist.ProcessGroup, device: torch.device) -> bool:
    """Returns whether a group may have subgroups.

    A parent that adopted one could no longer be reconfigured.
    """
    return (
        is_listed(parent)
        and backend_name(parent, device) != "mpi"
        and not is_reconfigurable(parent)
    )


def new_subgroup(
    parent: dist.ProcessGroup,
    device: torch.device,
    ranks: list[int],
    purpose: str,
    number: int,
    max_ctas: int | None = None,
) -> Subgroup:
    """Makes a group of some of a parent's ranks.

    ``ranks`` are the parent's, and ``number`` counts the subgroups it has on this rank.
    """
    name, world, every = (
        backend_name(parent, device),
        default_group(),
        c10d.get_process_group_ranks(parent),
    )
    digest = hashlib.sha256(repr((device.type, ranks)).encode()).hexdigest()[:16]
    # Under a bound default group, PyTorch would split its communicator, which takes all its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(parent.rank()),
            [every[rank] for rank in ranks],
            name,
            parent.get_group_store(),
            f"{parent.group_name}_{purpose}_{digest}",
            backend_options=subgroup_options(backend_of(parent, device), max_ctas),
            timeout=timeout_reader(parent, device)(),
            device_id=device if device.type != "cpu" and torch.accelerator.is_available() else None,
            group_desc=f"float8comm_{purpose}",
        )
    finally:
        world.bound_device_id = bound
    # Some versions name later groups by how many are listed, which must not differ between ranks.
    hook = getattr(c10d._world, "pg_flight_recorder_hooks", {}).pop(group, None)
    c10d._cleanup_process_group_global_state(group)
    c10d._world.tags_to_pg[""] = [
        other for other in c10d._world.tags_to_pg[""] if other is not group
    ]
    _adopt(parent, group, device, number)
    return Subgroup(group, hook)


def subgroup_options(backend: Any, max_ctas: int | None) -> Any:
    """Returns a copy of NCCL's options, with at most ``max_ctas``. Other backends take none."""
    options: Any = getattr(backend, "options", None)
    if not hasattr(options, "split_from"):
        return None
    options = copy.copy(options)
    options.split_from, options.split_color = None, type(options)().split_color
    if max_ctas is not None:
        config = options.config  # a field that is not set is negative
        config.max_ctas = min(config.max_ctas, max_ctas) if config.max_ctas > 0 else max_ctas
        config.min_ctas = min(config.min_ctas, config.max_ctas)
    return options


def _adopt(
    parent: dist.ProcessGroup, child: dist.ProcessGroup, device: torch.device, number: int
) -> None:
    """Ties a subgroup's life to its parent's.

    A group shuts down, aborts and times out every backend that it has, even an unused one.
    """
    kinds, own = dist.ProcessGroup.BackendType, backend_of(parent, device)
    own_kind = dist.Backend.backend_type_map.get(backend_name(parent, device), kinds.CUSTOM)
    backend, bound = backend_of(child, device), parent.bound_device_id
    # Registering binds a backend to its new group's device, and this one has its own.
    parent.bound_device_id = child.bound_device_id
    try:
        parent._register_backend(device, kinds(_FIRST_FREE_BACKEND_TYPE + number), backend)
    finally:  # it also sends the device's calls to that backend
        parent.bound_device_id = bound
        parent._register_backend(device, own_kind, own)
