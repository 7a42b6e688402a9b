"""Checks that ranks are about to do the same thing, since messages carry no sizes or formats."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist

from float8comm.distributed.transport.store import share
from float8comm.scaling.state import CompressionState

_agreed: WeakKeyDictionary[CompressionState, WeakSet[dist.ProcessGroup]] = WeakKeyDictionary()


def is_debugging() -> bool:
    return os.environ.get("FLOAT8COMM_DEBUG", "0") not in ("", "0")


def check_same(group: dist.ProcessGroup, topic: str, facts: dict[str, object]) -> None:
    """Raises on every rank unless all have the same facts."""
    text = json.dumps({name: str(value) for name, value in facts.items()})
    if len(set(share(group, topic, hashlib.sha256(text.encode()).hexdigest()))) == 1:
        return
    first, *others = map(json.loads, share(group, topic, text))
    ranks = dist.get_process_group_ranks(group)
    for rank, other in zip(ranks[1:], others, strict=True):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"ranks disagree on {name}: rank {ranks[0]} has {first.get(name, 'none')} and "
                    f"rank {rank} has {other.get(name, 'none')}; make it the same on every rank"
                )


def check_same_config(compression: CompressionState, group: dist.ProcessGroup) -> None:
    """The first time that a group carries a channel."""
    agreed = _agreed.setdefault(compression, WeakSet())
    if group in agreed:
        return
    prefix = "weight_" if compression.name == "weights" else "grad_"
    facts: dict[str, object] = {}
    for param in compression.params:
        for field, value in param.spec._asdict().items():
            option = prefix + field if field in ("format", "scaling") else field
            facts[f"{option} for {param.name}"] = value
    check_same(group, "config", facts)
    agreed.add(group)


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
        sent = store.get(key).decode()
        store.delete_key(key)
        if sent != description:
            raise ValueError(
                f"ranks disagree on a transfer: rank {peer} of the group sends {sent}, but rank "
                f"{group.rank()} expects {description}"
            )

    return check


def check_splits(group: dist.ProcessGroup, sent: Sequence[int], received: Sequence[int]) -> None:
    """For an all-to-all: the elements that this rank sends to, and expects from, each."""
    every = [json.loads(text) for text in share(group, "splits", json.dumps([sent, received]))]
    for source, (sends, _) in enumerate(every):
        for to, (_, expects) in enumerate(every):
            if sends[to] != expects[source]:
                raise ValueError(
                    f"ranks disagree on the splits: rank {source} of the group sends {sends[to]} "
                    f"elements to rank {to}, which expects {expects[source]}"
                )
