"""Small facts that ranks settle or compare through the group's store, which involves no GPU.

There are three ways. In ``agree_via_store`` all ranks meet. With ``tell`` and ``expect``, one rank
checks what another has said, and the teller waits for nobody. In a ``roll_call`` no rank waits.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import ref

import torch.distributed as dist

from float8comm import _compat, hardware
from float8comm.distributed.transport.state import state_of
from float8comm.scaling.state import CompressionState

_ADVICE = "make it the same on every rank"
_SILENCE = (
    "some ranks never told this one their {}; check that all are running, and that all make the "
    "same float8comm calls"
)


def publish(group: dist.ProcessGroup, key: str, value: Any) -> None:
    """Leaves a JSON value for other ranks to ``read``."""
    _client(group).set(f"float8comm/{key}", json.dumps(value))


def read(
    group: dist.ProcessGroup, keys: list[str], complaint: str, client: dist.Store | None = None
) -> list[Any]:
    """Waits for the values of these keys. After the group's time-out it raises the complaint."""
    client, keys = client or _client(group), [f"float8comm/{key}" for key in keys]
    try:
        client.wait(keys, _compat.store_timeout_of(group))
    except dist.DistStoreError as error:
        raise RuntimeError(complaint) from error
    return [json.loads(text) for text in client.multi_get(keys)]


def _delete(group: dist.ProcessGroup, key: str) -> None:
    _client(group).delete_key(f"float8comm/{key}")


def _client(group: dist.ProcessGroup) -> dist.Store:
    state = state_of(group)
    if not state.worker.is_current_thread:
        return group.get_group_store()
    # A client serves one thread at a time, and this wait may outlast another group's.
    state.worker_store = state.worker_store or group.get_group_store().clone()  # type: ignore[attr-defined]
    return state.worker_store


def has_shared_store(group: dist.ProcessGroup) -> bool:
    is_real = (
        group.size() > 1 and group.get_group_store() is not None and not _compat.is_fake(group)
    )
    return is_real and not _compat.is_reconfigurable(group)


def is_debugging() -> bool:
    return os.environ.get("FLOAT8COMM_DEBUG", "0") not in ("", "0")


def agree_via_store(
    group: dist.ProcessGroup, topic: str, value: Any, decide: Callable[[list[Any]], Any]
) -> Any:
    """Returns ``decide`` of every rank's value, once all have made as many calls on this topic.

    The first rank alone reads the values and decides, so the store sees two reads for each rank.
    """
    rank, size, complaint = group.rank(), group.size(), _SILENCE.format(topic)
    if size == 1 or _compat.is_fake(group):
        return decide([value] * size)
    call = next(state_of(group).store_calls[topic])
    publish(group, f"{topic}/{call}/{rank}", value)
    if rank == 0:
        answer = decide(read(group, [f"{topic}/{call}/{r}" for r in range(size)], complaint))
        publish(group, f"{topic}/{call}/answer", answer)
    else:
        (answer,) = read(group, [f"{topic}/{call}/answer"], complaint)
    if call:  # every rank has reached this call, so none still reads the last
        for name in [rank] if rank else ["answer", rank]:
            _delete(group, f"{topic}/{call - 1}/{name}")
    return answer


def roll_call(
    group: dist.ProcessGroup, topic: str, label: str
) -> Callable[[], tuple[set[int], bool]]:
    """Gives this rank's label, once for each topic.

    The result tells which ranks have given the same label so far, and whether all have given one.
    The store may have ended with the rank that served it, which is no reason to fail a transfer.
    """
    store, size = group.get_group_store(), group.size()
    count_key, label_key = f"float8comm/{topic}/count", f"float8comm/{topic}/ranks/{label}"
    with suppress(dist.DistError):
        store.append(label_key, f"{group.rank()} ")  # type: ignore[attr-defined]
        store.add(count_key, 1)

    def ranks_alike() -> tuple[set[int], bool]:
        try:
            is_complete = store.add(count_key, 0) >= size
            ranks = map(int, store.get(label_key).split())
        except dist.DistError:
            return set(), True
        return {rank for rank in ranks if rank < size}, is_complete  # the store may be reused

    return ranks_alike


def check_same(
    group: dist.ProcessGroup, topic: str, facts: Mapping[str, object], advice: str = _ADVICE
) -> None:
    """Raises on every rank unless all have the same facts."""
    texts = {name: str(value) for name, value in facts.items()}
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    if agree_via_store(group, topic, digest, lambda digests: len(set(digests)) == 1):
        return
    ranks = dist.get_process_group_ranks(group) if _compat.is_listed(group) else range(group.size())

    def difference(every: list[dict[str, str]]) -> str | None:
        for rank, other in zip(ranks, every, strict=True):
            for name in texts | other:
                if (ours := texts.get(name, "none")) != (theirs := other.get(name, "none")):
                    return f"{name}: rank {ranks[0]} has {ours} and rank {rank} has {theirs}"
        return None

    if found := agree_via_store(group, topic, texts, difference):
        raise ValueError(f"ranks disagree on {found}; {advice}")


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


def tell(group: dist.ProcessGroup, peer: int, topic: str, description: str) -> None:
    publish(group, _next_key(group, topic, group.rank(), peer), description)


def expect(
    group: dist.ProcessGroup,
    peer: int,
    topic: str,
    description: str,
    *,
    on_any_thread: bool = False,
) -> Callable[[], None]:
    """Returns a check that waits for the peer's next ``tell``, and raises unless that matches."""
    rank = group.rank()
    key = _next_key(group, topic, peer, rank)
    weak_group: Callable[[], Any] = ref(group)  # the group's state may hold the check

    def check() -> None:
        # Any other thread may need the shared client while this one waits.
        client = weak_group().get_group_store().clone() if on_any_thread else None
        (told,) = read(weak_group(), [key], _SILENCE.format(f"view on {topic}"), client)
        _delete(weak_group(), key)
        if told != description:
            raise ValueError(
                f"ranks disagree on {topic}: rank {rank} of the group has {description} and rank "
                f"{peer} has {told}; {_ADVICE}"
            )

    return check


def _next_key(group: dist.ProcessGroup, topic: str, source: int, to: int) -> str:
    edge = f"{topic}/{source}/{to}"
    return f"{edge}/{next(state_of(group).store_calls[edge])}"


def announce(group: dist.ProcessGroup, rule: str) -> None:
    """Publishes a rule that a collective is about to follow, and waits for nobody.

    The next compressed call, at which ranks meet anyway, compares it with the following rank's. If
    some ranks would compress and others not, one that would is followed by one that would not.
    """
    state, rank, size = state_of(group), group.rank(), group.size()
    if rule not in state.announced and has_shared_store(group):
        state.announced.add(rule)
        topic = "how to compress PyTorch's collectives"
        tell(group, (rank - 1) % size, topic, rule)
        state.due_checks.append(expect(group, (rank + 1) % size, topic, rule))
