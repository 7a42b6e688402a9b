"""Checks that ranks are about to do the same thing, by comparing through the store."""

import hashlib
import json
import os
from collections.abc import Callable
from weakref import ref

import torch
import torch.distributed as dist

from float8comm import hardware
from float8comm.distributed.transport.nodes import topology_of
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.store import agree_via_store, has_shared_store, read
from float8comm.scaling.state import CompressionState


def is_debugging() -> bool:
    return os.environ.get("FLOAT8COMM_DEBUG", "0") not in ("", "0")


def check_same(group: dist.ProcessGroup, topic: str, facts: dict[str, object]) -> None:
    """Raises on every rank unless all have the same facts."""
    texts = {name: str(value) for name, value in facts.items()}
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    if agree_via_store(group, topic, digest, lambda digests: len(set(digests)) == 1):
        return
    ranks = dist.get_process_group_ranks(group)

    def difference(every: list[dict[str, str]]) -> str | None:
        first, *others = every
        for rank, other in zip(ranks[1:], others, strict=True):
            for name in first | other:
                if first.get(name) != other.get(name):
                    return (
                        f"{name}: rank {ranks[0]} has {first.get(name, 'none')} and "
                        f"rank {rank} has {other.get(name, 'none')}"
                    )
        return None

    if found := agree_via_store(group, topic, texts, difference):
        raise ValueError(f"ranks disagree on {found}; make it the same on every rank")


def check_same_config(compression: CompressionState, group: dist.ProcessGroup) -> None:
    """Compares the ranks' configs, the first time that a group carries this traffic."""
    if group in compression.checked_groups:
        return
    prefix = "weight_" if compression.name == "weights" else "grad_"
    facts: dict[str, object] = {}
    for param in compression.params:
        format = hardware.resolved(param.spec.format or param.gathered_as, compression.device)
        for field, value in param.spec._replace(format=format)._asdict().items():
            option = prefix + field if field in ("format", "scaling") else field
            facts[f"{option} for {param.name}"] = value
    check_same(group, "config", facts)
    compression.checked_groups.add(group)


def check_same_nodes(
    group: dist.ProcessGroup, twins: dist.ProcessGroup, device: torch.device
) -> None:
    """Raises unless the ranks of ``twins``, which each have their own ``group``, round alike."""
    if not has_shared_store(twins):
        return
    topology = topology_of(group, device)
    own = f"{topology.nodes}{' compressed' * topology.compress_intra_node}"
    layouts = agree_via_store(
        twins, "layout", own if topology.has_two_levels else "flat", _distinct
    )
    if len(layouts) > 1:
        raise ValueError(
            f"ranks {dist.get_process_group_ranks(twins)} hold replicas of a parameter, but their "
            f"data-parallel groups lie differently on nodes ({' and '.join(layouts[:2])}), so the "
            "replicas would drift apart; use a mesh whose inner dimensions divide a node's ranks, "
            "or call set_topology with nodes that make the groups alike"
        )


def _distinct(values: list[str]) -> list[str]:
    return list(dict.fromkeys(values))


def announce(group: dist.ProcessGroup, rule: str) -> None:
    """Publishes a rule that a collective is about to follow, and waits for nobody.

    The next compressed call, at which ranks meet anyway, compares it with the following rank's. If
    some ranks would compress and others not, one that would is followed by one that would not.
    """
    state, rank, size = state_of(group), group.rank(), group.size()
    if rule in state.announced or not has_shared_store(group):
        return
    state.announced.append(rule)
    prefix, peer, weak = f"float8comm/rule/{len(state.announced)}", (rank + 1) % size, ref(group)
    group.get_group_store().set(f"{prefix}/{rank}", rule)

    def check() -> None:
        (other,) = read(weak(), "format and min_bytes", [f"{prefix}/{peer}"])  # type: ignore[arg-type]
        if other != rule:
            raise ValueError(
                f"ranks disagree on how to compress PyTorch's collectives: rank {rank} of the "
                f"group has {rule} and rank {peer} has {other}; make it the same on every rank"
            )

    state.due_checks.append(check)


def announce_send(group: dist.ProcessGroup, peer: int, tag: int, description: str) -> None:
    store, edge = group.get_group_store(), f"float8comm/p2p/{group.rank()}/{peer}/{tag}"
    store.set(f"{edge}/{store.add(f'{edge}/sent', 1)}", description)


def expect_send(
    group: dist.ProcessGroup, peer: int, tag: int, description: str
) -> Callable[[], None]:
    """Returns the check, which waits until the peer has made its call."""
    store, edge = group.get_group_store(), f"float8comm/p2p/{peer}/{group.rank()}/{tag}"
    key = f"{edge}/{store.add(f'{edge}/received', 1)}"

    def check() -> None:
        # On a client of its own, since this may be another thread, and may wait long.
        sent = store.clone().get(key).decode()  # type: ignore[attr-defined]
        store.delete_key(key)
        if sent != description:
            raise ValueError(
                f"ranks disagree on a transfer: rank {peer} of the group sends {sent}, but rank "
                f"{group.rank()} expects {description}"
            )

    return check


def check_splits(group: dist.ProcessGroup, sent: object, received: object) -> None:
    """Compares the elements that each rank of an all-to-all sends with those that are expected."""

    def difference(every: list[list[list[int]]]) -> str | None:
        for source, (sends, _) in enumerate(every):
            for to, (_, expects) in enumerate(every):
                if sends[to] != expects[source]:
                    return (
                        f"rank {source} of the group sends {sends[to]} elements to rank {to}, "
                        f"which expects {expects[source]}"
                    )
        return None

    if found := agree_via_store(group, "splits", [sent, received], difference):
        raise ValueError(f"ranks disagree on the splits: {found}")
