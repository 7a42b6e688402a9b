"""Small facts that ranks settle through the group's store, which involves no GPU."""

import json
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from float8comm import _compat
from float8comm.distributed.transport.state import state_of


def agree_via_store(
    group: dist.ProcessGroup, topic: str, value: Any, decide: Callable[[list[Any]], Any]
) -> Any:
    """Returns ``decide`` of every rank's value, once all have made as many calls on this topic.

    The first rank alone reads the values and decides, so the store sees two reads for each rank.
    Values and the answer are JSON.
    """
    rank, size, state = group.rank(), group.size(), state_of(group)
    if size == 1 or dist.get_backend(group) == "fake":
        return decide([value] * size)
    store = _client(group)
    call = state.store_calls[topic]
    state.store_calls[topic] += 1

    def key(call: int, name: object) -> str:
        return f"float8comm/{topic}/{call}/{name}"

    store.set(key(call, rank), json.dumps(value))
    keys = [key(call, "answer")] if rank else [key(call, other) for other in range(size)]
    found = [json.loads(text) for text in read(group, topic, keys)]
    if rank == 0:
        found = [decide(found)]
        store.set(key(call, "answer"), json.dumps(found[0]))
        if call:  # every rank has reached this call, so none still reads the last
            store.delete_key(key(call - 1, "answer"))
    if call:
        store.delete_key(key(call - 1, rank))
    return found[0]


def has_shared_store(group: dist.ProcessGroup) -> bool:
    is_real = group.size() > 1 and _compat.is_listed(group) and dist.get_backend(group) != "fake"
    return is_real and not _compat.is_reconfigurable(group)


def read(group: dist.ProcessGroup, topic: str, keys: list[str]) -> list[str]:
    """Waits for other ranks to set these keys."""
    store = _client(group)
    try:
        store.wait(keys, _compat.timeout_of(group))
    except dist.DistStoreError as error:
        raise RuntimeError(
            f"some ranks never told this one their {topic}; check that all are running, and that "
            "all make the same float8comm calls"
        ) from error
    return [text.decode() for text in store.multi_get(keys)]


def _client(group: dist.ProcessGroup) -> dist.Store:
    state = state_of(group)
    if not state.worker.is_current_thread:
        return group.get_group_store()
    # A client serves one thread at a time, and this wait may outlast another group's.
    state.worker_store = state.worker_store or group.get_group_store().clone()  # type: ignore[attr-defined]
    return state.worker_store
