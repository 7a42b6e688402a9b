"""Sees every call that reaches a backend, on any thread, and counts the bytes that NCCL sends."""

import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from float8comm._compat import c10d_operators
from float8comm.distributed.interception import engine


class Form(NamedTuple):
    """What all ranks must agree on."""

    nbytes: int
    root: int = -1
    op: int = -1
    tensors: int = 1  # of a coalesced call


class BackendCall(NamedTuple):
    name: str
    group: dist.ProcessGroup
    sent: dict[int, int]  # bytes, by rank in the group. Rings send everything to the next rank.
    received: dict[int, int]  # only where the call names its senders
    form: Form | None = None  # of a call that has no splits
    tag: int = 0


def global_ranks(group):
    """Of float8comm's own subgroups too, which torch.distributed does not list."""
    if group in dist.distributed_c10d._world.pg_group_ranks:
        return dist.get_process_group_ranks(group)
    return list(group._get_backend(group._device_types[0]).options.global_ranks_in_group)


def _ring(name, group, tensors, laps=1, root=-1, op=None, coalesced=False):
    following, size, nbytes = (group.rank() + 1) % group.size(), group.size(), _nbytes(tensors)
    sent = {following: laps * nbytes * (size - 1) // size if root < 0 else nbytes}
    form = Form(nbytes, root, -1 if op is None else op.op(), len(tensors) if coalesced else 1)
    return BackendCall(name, group, {} if following in (root, group.rank()) else sent, {}, form)


def _star(name, group, part, root, op=None):
    """A call in which the root sends each rank a part, or each rank sends it one."""
    peers = range(group.size() * (group.rank() == root)) if name == "scatter" else [root]
    form = Form(_nbytes(part), root, -1 if op is None else op.op())
    return BackendCall(name, group, dict.fromkeys(peers, form.nbytes), {}, form)


def _all_to_all(group, out, x, received, sent):
    sides = [
        dict(
            enumerate(
                t.nbytes for t in (whole.split(rows) if rows else whole.tensor_split(group.size()))
            )
        )
        for whole, rows in ((x, sent), (out, received))
    ]
    return BackendCall("all_to_all", group, *sides)


def _nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


# For each operator: where its group is, and the call that its arguments describe.
_OPERATORS = {
    "allreduce_": (1, lambda g, a: _ring("all_reduce", g, a[0], 2, op=a[2])),
    "allreduce_coalesced_": (1, lambda g, a: _ring("all_reduce", g, a[0], 2, -1, a[2], True)),
    "allgather_": (2, lambda g, a: _ring("all_gather", g, a[0][0])),
    "_allgather_base_": (2, lambda g, a: _ring("all_gather", g, [a[0]])),
    "allgather_into_tensor_coalesced_": (
        2,
        lambda g, a: _ring("all_gather", g, a[0], coalesced=True),
    ),
    "reduce_scatter_": (2, lambda g, a: _ring("reduce_scatter", g, a[1][0], op=a[3])),
    "_reduce_scatter_base_": (2, lambda g, a: _ring("reduce_scatter", g, [a[1]], op=a[3])),
    "reduce_scatter_tensor_coalesced_": (
        2,
        lambda g, a: _ring("reduce_scatter", g, a[1], op=a[3], coalesced=True),
    ),
    "broadcast_": (1, lambda g, a: _ring("broadcast", g, a[0], root=a[2])),
    "gather_": (2, lambda g, a: _star("gather", g, a[1], a[3])),
    "scatter_": (2, lambda g, a: _star("scatter", g, a[0], a[3])),
    "reduce_": (1, lambda g, a: _star("reduce", g, a[0], a[3], a[2])),
    "barrier": (1, lambda g, a: BackendCall("barrier", g, {}, {})),
    "alltoall_base_": (2, lambda g, a: _all_to_all(g, a[0], a[1], a[3], a[4])),
    "alltoall_": (
        2,
        lambda g, a: BackendCall(
            "all_to_all", g, *({i: t.nbytes for i, t in enumerate(side)} for side in (a[1], a[0]))
        ),
    ),
    "send": (1, lambda g, a: BackendCall("send", g, {a[2]: _nbytes(a[0])}, {}, tag=a[3])),
    "recv_": (1, lambda g, a: BackendCall("recv", g, {}, {a[2]: _nbytes(a[0])}, tag=a[3])),
}

_listeners = []


def _key(name):
    """An operator has one kernel for each key, and float8comm takes a barrier's usual one."""
    return torch.DispatchKey.AutogradCPU if name == "barrier" else torch.DispatchKey.BackendSelect


def listen(listener):
    _install()
    _listeners.append(listener)


@cache
def _install():
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in _OPERATORS:
            kernel = partial(_kernel, name)
            library.impl(name, kernel, _key(name).name, with_keyset=True, allow_override=True)
        if engine._is_installed:  # it belongs in front, so that only what it lets through is seen
            c10d_operators.intercept(engine._kernel)
    return library


def _kernel(name, keys, *args):
    position, describe = _OPERATORS[name]
    for listener in list(_listeners):
        listener(describe(dist.ProcessGroup.unbox(args[position]), args))
    return getattr(torch.ops.c10d, name).default.redispatch(keys.remove(_key(name)), *args)


@contextmanager
def recording():
    calls = []
    listen(calls.append)
    try:
        yield calls
    finally:
        _listeners.remove(calls.append)


def bytes_by_destination(calls):
    """By global rank, without what this rank sends itself."""
    total = Counter()
    for call in calls:
        ranks = global_ranks(call.group)
        total.update({ranks[peer]: n for peer, n in call.sent.items() if peer != call.group.rank()})
    return total


def bytes_leaving_node(calls, nodes):
    """From all the ranks of this rank's node. Every rank must call it."""
    own = nodes[dist.get_rank()]
    leaving = sum(n for peer, n in bytes_by_destination(calls).items() if nodes[peer] != own)
    dist.all_gather_object(every := [None] * len(nodes), leaving)
    return sum(n for node, n in zip(nodes, every, strict=True) if node == own)
