"""Small facts that ranks tell each other through the group's store, which involves no GPU."""

from collections import Counter
from weakref import WeakKeyDictionary

import torch.distributed as dist

_calls: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()


def share(group: dist.ProcessGroup, topic: str, value: str) -> list[str]:
    """Returns every rank's value, once all have made the same number of calls on this topic."""
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return [value] * group.size()
    calls = _calls.setdefault(group, Counter())
    call, store = calls[topic], group.get_group_store()
    calls[topic] += 1

    def key(call: int, rank: int) -> str:
        return f"float8comm/{topic}/{call}/{rank}"

    store.set(key(call, group.rank()), value)
    try:
        values = store.multi_get([key(call, rank) for rank in range(group.size())])
    except dist.DistStoreError as error:
        raise RuntimeError(
            f"some ranks never told this one their {topic}; check that all are running, and that "
            "all make the same float8comm calls"
        ) from error
    if call:  # every rank has reached this call, so none still reads the last
        store.delete_key(key(call - 1, group.rank()))
    return [found.decode() for found in values]
