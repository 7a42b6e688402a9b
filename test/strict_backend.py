"""The backend "strict": gloo moves the bytes, and every call is held to NCCL's rules.

It is not named gloo, so float8comm takes its NCCL route. A call raises ``RuleBroken`` if it has a
tag, if it is empty and not an all-to-all, if its sizes or its op do not match its peers', or if
ranks order their calls differently, on one communicator or across several.

Each call waits for its peers, as on a GPU that runs one NCCL kernel at a time. The transfers of one
``batch_isend_irecv`` count as one call.
"""

import json
import time
import zlib
from collections import Counter
from datetime import timedelta
from functools import cache, wraps

import torch
import torch.distributed as dist
import wiretap

NAME = "strict"
_PATIENCE = 0.5  # seconds before looking for a wrong order; waiting is no fault

_made = Counter()  # this rank's calls so far: collectives by group, transfers by edge and end
_batches = []  # the transfers so far of a batch that is being posted


class RuleBroken(RuntimeError):
    pass


def register():
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        wiretap.listen(_check)
        dist.batch_isend_irecv = _matching_together(dist.batch_isend_irecv)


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
    if call.name in ("send", "recv"):
        transfer = _Transfer(call)
        _batches[-1].append(transfer) if _batches else _match_transfers([transfer])
    elif call.form and not call.form.nbytes:
        raise RuleBroken(f"{call.name} has an empty message")
    elif call.group.size() > 1:
        _match_collective(call)


class _Transfer:
    """One end of a transfer, which leaves its size in the store for the other."""

    def __init__(self, call):
        ((peer, self.nbytes),), group = (call.sent or call.received).items(), call.group
        if not self.nbytes:
            raise RuleBroken(f"{call.name} has an empty message")
        self.name, self.store = call.name, group.get_group_store()
        own, self.peer = dist.get_rank(), wiretap.global_ranks(group)[peer]
        source, to, other = (own, self.peer, "recv") if call.sent else (self.peer, own, "send")
        end, self.other_end = (
            f"{n} {source}>{to} on {group.group_name}" for n in (self.name, other)
        )
        _made[end] += 1
        self.store.set(f"strict/{end}/{_made[end]}", str(self.nbytes))
        self.number, self.other_key = _made[end], f"strict/{self.other_end}/{_made[end]}"

    def is_matched(self):
        if not self.store.check([self.other_key]):
            return False
        if (other := int(self.store.get(self.other_key))) != self.nbytes:
            raise RuleBroken(f"a {self.name} of {self.nbytes} bytes meets one of {other}")
        return True


def _matching_together(batch_isend_irecv):
    @wraps(batch_isend_irecv)
    def post_then_match(operations):
        _batches.append(transfers := [])
        try:
            works = batch_isend_irecv(operations)
        finally:
            _batches.pop()
        _match_transfers(transfers)
        return works

    return post_then_match


def _match_transfers(transfers):
    needs = [(each.peer, each.other_end, each.number) for each in transfers]
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    started = looked = time.monotonic()
    while transfers := [each for each in transfers if not each.is_matched()]:
        time.sleep(0.001)
        if time.monotonic() - started > timeout:
            raise RuntimeError(f"timed out waiting for {transfers[0].other_end}")
        if time.monotonic() - looked > _PATIENCE:
            _look_for_a_cycle(needs)
            looked = time.monotonic()


def _match_collective(call):
    group, size = call.group, call.group.size()
    splits = [
        side.get(peer, 0) * bool(call.received)
        for side in (call.sent, call.received)
        for peer in range(size)
    ]
    form = call.form or wiretap.Form(0)
    own = torch.tensor([zlib.crc32(call.name.encode()), *form, *splits], device="cpu")
    every = [torch.empty_like(own) for _ in range(size)]
    _made[kind := f"a collective on {group.group_name}"] += 1
    work = group._get_backend(torch.device("cpu")).allgather([every], [own])
    _wait(work, [(rank, kind, _made[kind]) for rank in wiretap.global_ranks(group)])
    names, forms, sent, received = torch.stack(every).split([1, len(form), size, size], 1)
    if (names != own[0]).any():
        raise RuleBroken(f"wrong order: this rank's {call.name} meets another kind of call")
    if (forms != forms[0]).any():
        found = [wiretap.Form(*row) for row in forms.tolist()]
        raise RuleBroken(f"{call.name}'s sizes, roots or ops differ: {found}")
    if not torch.equal(sent, received.T):
        raise RuleBroken(f"{call.name} sends {sent.tolist()} but expects {received.T.tolist()}")


def _wait(work, needs):
    while not work.is_completed():
        started = time.monotonic()
        try:
            work.wait(timedelta(seconds=_PATIENCE))
        except RuntimeError:
            if time.monotonic() - started < _PATIENCE:
                raise
            _look_for_a_cycle(needs)
    work.wait()


def _look_for_a_cycle(needs):
    """``needs`` says what this rank waits for: a rank, a kind of call, and how many of those."""
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    store.set(f"strict/waiting/{rank}", json.dumps({"needs": needs, "made": _made}))

    @cache  # so that what a rank needs and what it has made come from one moment
    def report(rank):
        key = f"strict/waiting/{rank}"
        return json.loads(store.get(key)) if store.check([key]) else None

    if cycle := _cycle(report, {}, rank):
        raise RuleBroken(f"wrong order across communicators: {cycle}") from None


def _cycle(report, path, rank):
    """Ranks that each made a call before one that the next made first. Old reports are true too."""
    if rank in path:
        return ", ".join(list(path.values())[list(path).index(rank) :])
    for peer, kind, count in report(rank)["needs"]:
        if (other := report(peer)) and other["made"].get(kind, 0) < count:
            step = f"rank {rank} waits for rank {peer} to make {kind}"
            if found := _cycle(report, path | {rank: step}, peer):
                return found
    return None
