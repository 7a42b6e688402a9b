"""The backend "strict": gloo moves the bytes, and every call is held to NCCL's rules.

It is not named gloo, so float8comm takes its NCCL route. A call raises ``RuleBroken`` if it has a
tag or an empty message, if its sizes do not match its peers', or if ranks order their calls
differently, on one communicator or across several.
"""

import json
import time
import zlib
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import wiretap

NAME = "strict"
_PATIENCE = timedelta(seconds=0.5)  # before looking for a wrong order; waiting is no fault

_allows_empty = []
_joined = Counter()  # collectives so far, by group
_transfers = Counter()  # sends and receives so far, by group and direction


class RuleBroken(RuntimeError):
    pass


def register():
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        wiretap.listen(_check)


@contextmanager
def allowing_empty_messages():
    """For a stock run to compare with: PyTorch's own uneven all-to-all sends them."""
    _allows_empty.append(True)
    try:
        yield
    finally:
        _allows_empty.pop()


def _create(given, _):
    backend = dist.ProcessGroupGloo(given.store, given.group_rank, given.group_size, given.timeout)
    backend.options.global_ranks_in_group = given.global_ranks_in_group
    return backend


def _check(call):
    listed = dist.distributed_c10d._world.pg_backend_config.get(call.group)
    if listed is not None and NAME not in listed:
        return
    if call.tag:
        raise RuleBroken(f"{call.name} has tag {call.tag}, and NCCL has no tags")
    if not _allows_empty and 0 in (*call.sent.values(), *call.received.values(), *call.form[:1]):
        raise RuleBroken(f"{call.name} has an empty message")
    if call.name in ("send", "recv"):
        _match_transfer(call)
    elif call.group.size() > 1:
        _match_collective(call)


def _match_transfer(call):
    """Whichever end comes second sees the other's size."""
    ((peer, nbytes),), rank = (call.sent or call.received).items(), call.group.rank()
    edge = f"strict/{rank}/{peer}" if call.sent else f"strict/{peer}/{rank}"
    _transfers[call.group.group_name, edge] += 1
    key = f"{edge}/{_transfers[call.group.group_name, edge]}"
    if (other := int(call.group.get_group_store().compare_set(key, "", str(nbytes)))) != nbytes:
        raise RuleBroken(f"a {call.name} of {nbytes} bytes meets one of {other}")


def _match_collective(call):
    """Waits for every member, as a GPU that runs one NCCL kernel at a time would."""
    group, size = call.group, call.group.size()
    splits = [
        side.get(peer, 0) * bool(call.received)
        for side in (call.sent, call.received)
        for peer in range(size)
    ]
    own = torch.tensor(
        [zlib.crc32(call.name.encode()), *(call.form or (0, 0)), *splits], device="cpu"
    )
    every = [torch.empty_like(own) for _ in range(size)]
    _joined[group.group_name] += 1
    _wait_or_find_a_cycle(group, group._get_backend(torch.device("cpu")).allgather([every], [own]))
    every = torch.stack(every)
    if (every[:, 0] != own[0]).any():
        raise RuleBroken(f"wrong order: this rank's {call.name} meets another kind of call")
    if (every[:, 1:3] != own[1:3]).any():
        raise RuleBroken(f"{call.name}'s sizes and roots differ: {every[:, 1:3].tolist()}")
    if not torch.equal(sent := every[:, 3 : 3 + size], received := every[:, 3 + size :].T):
        raise RuleBroken(f"{call.name} sends {sent.tolist()} but expects {received.tolist()}")


def _wait_or_find_a_cycle(group, work):
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    while not work.is_completed():
        started = time.monotonic()
        try:
            work.wait(_PATIENCE)
        except RuntimeError:
            if time.monotonic() - started < _PATIENCE.total_seconds():
                raise
            own = {"in": group.group_name, "with": wiretap.global_ranks(group), "joined": _joined}
            store.set(f"strict/waiting/{rank}", json.dumps(own))
            if cycle := _cycle(store, [rank]):
                raise RuleBroken(f"wrong order across communicators: {cycle}") from None
    work.wait()


def _cycle(store, path):
    """Ranks that each made a call before one that the next made first. Old reports are true too."""

    def report(rank):
        key = f"strict/waiting/{rank}"
        return json.loads(store.get(key)) if store.check([key]) else None

    last = report(path[-1])
    for rank in last["with"]:
        other = report(rank)
        if other is None or other["joined"].get(last["in"], 0) >= last["joined"][last["in"]]:
            continue
        if rank in path:
            return ", ".join(
                f"rank {r} waits in {report(r)['in']}" for r in path[path.index(rank) :]
            )
        if found := _cycle(store, [*path, rank]):
            return found
    return None
