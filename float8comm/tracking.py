"""Counts the bytes that this rank sends, and those of them that leave its node."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from enum import Enum, auto
from typing import NamedTuple

from tabulate import tabulate
from torch import Tensor

from float8comm.format import check_flags

_lock = threading.Lock()
# Process-wide, not per thread: backward runs on autograd's own threads.
_active: tuple["Traffic", ...] = ()
# See [Note: counting never waits for a rank].
_unplaced: deque["_Transfer"] = deque()
_MOST_UNPLACED = 256
_MOST_LOOK_UPS = 8


@dataclass
class OperationTraffic:
    calls: int = 0
    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    bytes_between_nodes: int = 0
    bytes_between_nodes_uncompressed: int = 0


class ParameterError(NamedTuple):
    name: str
    kind: str  # "weight" or "gradient"
    snr_db: float
    saturated: float  # the share of its elements that were beyond their scale
    underflowed: float  # the share that were not zero, and became zero


class Traffic:
    """What this rank sent inside a ``track()`` block. Prints as a table by operation."""

    def __init__(self, error: bool) -> None:
        self._operations: dict[str, OperationTraffic] = {}
        self._error_sums: dict[tuple[str, str], Tensor] | None = {} if error else None

    @property
    def operations(self) -> dict[str, OperationTraffic]:
        """The calls and bytes of each operation, by its name."""
        _place_transfers()
        return self._operations

    @property
    def errors(self) -> list[ParameterError]:
        """The cost of one rounding to each parameter on this rank, worst first.

        It needs ``error=True``.
        """
        found = []
        for (name, kind), sums in (self._error_sums or {}).items():
            signal, noise, count, saturated, underflowed = sums.tolist()
            snr = 10 * math.log10(signal / noise) if noise and signal else math.inf
            count = max(count, 1)
            found.append(ParameterError(name, kind, snr, saturated / count, underflowed / count))
        return sorted(found, key=lambda error: error.snr_db)

    @property
    def bytes_sent(self) -> int:
        """Bytes sent to other ranks, scales and padding included."""
        return sum(row.bytes_sent for row in self.operations.values())

    @property
    def bytes_uncompressed(self) -> int:
        """The bytes that the same transfers would have sent in the tensors' own dtypes."""
        return sum(row.bytes_uncompressed for row in self.operations.values())

    @property
    def bytes_between_nodes(self) -> int:
        """The bytes sent that left this rank's node."""
        return sum(row.bytes_between_nodes for row in self.operations.values())

    @property
    def bytes_between_nodes_uncompressed(self) -> int:
        """The bytes that would have left the node if the same calls were exact and two-level."""
        return sum(row.bytes_between_nodes_uncompressed for row in self.operations.values())

    def __repr__(self) -> str:
        headers = ["operation", "calls", "sent", "uncompressed", "ratio"]
        if spans_nodes := self.bytes_between_nodes_uncompressed > 0:
            headers[2:3] = "between nodes", "uncompressed", "ratio", "sent in all"
        total = OperationTraffic(
            *map(sum, zip(*map(astuple, self.operations.values()), strict=True))
        )
        rows = []
        for name, row in [*sorted(self.operations.items()), ("total", total)]:
            between = _with_ratio(row.bytes_between_nodes, row.bytes_between_nodes_uncompressed)
            in_all = _with_ratio(row.bytes_sent, row.bytes_uncompressed)
            rows.append((name, row.calls, *(between if spans_nodes else ()), *in_all))
        tables = [tabulate(rows, headers, "plain", intfmt=",", floatfmt=".3f", missingval="-")]
        if errors := [(f"{name} ({kind})", *rest) for name, kind, *rest in self.errors]:
            columns = "parameter", "SNR, dB", "saturated", "underflowed"
            tables.append(tabulate(errors, columns, "plain", floatfmt=("", ".1f", ".2%", ".2%")))
        return "\n\n".join(tables)


def _with_ratio(sent: int, uncompressed: int) -> tuple[int, int, float | None]:
    return sent, uncompressed, sent / uncompressed if uncompressed else None


@contextmanager
def track(*, error: bool = False) -> Iterator[Traffic]:
    """Counts the bytes that float8comm sends from this rank, in all and between nodes.

    An asynchronous call counts toward the block that started it, in full once it has finished.
    PyTorch's own collectives count only where ``compress_collectives`` or ``activation_format``
    covers them.

    Args:
        error: also measure the rounding error of each weight and gradient that FSDP2 or DDP
            sends. It rounds each a second time, so use it for a few steps.
    """
    global _active
    check_flags(error=error)
    traffic = Traffic(error)
    with _lock:
        _active = (*_active, traffic)
    try:
        yield traffic
    finally:
        with _lock:
            _active = tuple(other for other in _active if other is not traffic)
        _place_transfers()


def all_reduce_bytes(nbytes: int, ranks: int) -> int:
    """Returns what each rank of a ring sends to all-reduce a tensor of this size."""
    return 2 * nbytes * (ranks - 1) // ranks


class Route(Enum):
    """How a transfer's bytes are spread over the group."""

    IN_NODE = auto()
    BETWEEN_NODES = auto()
    EVEN = auto()  # an equal part straight to each peer
    RING = auto()  # the backend's own all-gather or all-reduce
    REDUCE_SCATTER = auto()  # the backend's own, which on gloo is a whole all-reduce
    BROADCAST = auto()  # the backend's own, which counts once, on its root


class Splits(NamedTuple):
    """An all-to-all's part for each rank, in any unit."""

    sent: Sequence[int]
    uncompressed: Sequence[int]


Destination = Route | Splits | int  # a number is one peer's rank in the group
LookUp = Callable[[], tuple[set[int], bool]]


class Placement:
    """Which of a group's ranks share this rank's node.

    [Note: counting never waits for a rank]
    Only some ranks may be tracking, and a send or an exact call is no place for all to meet. So
    each rank tells the store its node at its first call, tracked or not, and ``look_up`` returns
    the neighbours that have done so, and whether all ranks have. Until they have, a transfer is
    placed as late as can be, since its peers have made their call by the time that it ends. Some
    ranks may never make one, so the look-ups are limited. An unknown rank counts as remote.
    """

    def __init__(self, rank: int, size: int, look_up: LookUp, on_gloo: bool) -> None:
        self._rank, self._size, self._look_up, self._on_gloo = rank, size, look_up, on_gloo
        self._neighbours, self._is_complete = {rank}, False
        self._ring_exits = 1  # NCCL orders its rings by node, and gloo by rank
        self._look_ups = Counter[int | None]()  # for each peer, and for collectives

    def is_known(self, to: Destination) -> bool:
        return self._is_complete or self._look_ups[_peer_of(to)] >= _MOST_LOOK_UPS

    def look_up(self, to: Destination) -> None:
        if not self.is_known(to):
            found, is_complete = self._look_up()
            self._neighbours = near = self._neighbours | found
            if self._on_gloo:
                self._ring_exits = sum((rank + 1) % self._size not in near for rank in near)
            self._look_ups[_peer_of(to)] += 1
            self._is_complete |= is_complete

    def spans_nodes(self) -> bool:
        """Call it once all ranks have made a call."""
        self.look_up(Route.EVEN)
        return len(self._neighbours) < self._size

    def shares_leaving(self, to: Destination) -> tuple[float, float]:
        """Returns the share of a transfer that leaves the node, and that would in two levels."""
        local, remote = len(self._neighbours), self._size - len(self._neighbours)
        if to is Route.BETWEEN_NODES:
            return 1, 1
        if to is Route.IN_NODE or not remote:
            return 0, 0
        if isinstance(to, Splits):
            return self._share_leaving(to.sent), self._share_leaving(to.uncompressed)
        if to in (Route.RING, Route.REDUCE_SCATTER):  # a node's ranks share what leaves it
            laps = 2 if self._on_gloo and to is Route.REDUCE_SCATTER else 1
            return laps * self._ring_exits / local, remote / local / (self._size - 1)
        share = remote / (self._size - 1) if to is Route.EVEN else to not in self._neighbours
        return share, share

    def _share_leaving(self, parts: Sequence[int]) -> float:
        total, staying = sum(parts), sum(parts[rank] for rank in self._neighbours)
        return (total - staying) / (total - parts[self._rank] or 1)


def _peer_of(to: Destination) -> int | None:
    return to if isinstance(to, int) else None


class _Transfer(NamedTuple):
    rows: Sequence[OperationTraffic]
    placement: Placement
    to: Destination
    sent: int
    uncompressed: float

    def place(self) -> None:
        share, uncompressed_share = self.placement.shares_leaving(self.to)
        with _lock:
            for row in self.rows:
                row.bytes_between_nodes += round(self.sent * share)
                row.bytes_between_nodes_uncompressed += round(
                    self.uncompressed * uncompressed_share
                )


def _place_transfers() -> None:
    with _lock:
        transfers = [_unplaced.popleft() for _ in range(len(_unplaced))]
    for transfer in {(t.placement, _peer_of(t.to)): t for t in transfers}.values():
        transfer.placement.look_up(transfer.to)
    for transfer in transfers:
        transfer.place()


class TrafficMeter:
    """Reports one call to the blocks that were open when it started, if it has an operation."""

    is_counting = False
    input_ratio = 1.0  # for input that is already compressed: how much larger it was
    _rows: Sequence[OperationTraffic] = ()
    _error_sums: Sequence[dict[tuple[str, str], Tensor]] = ()

    def __init__(self, operation: str | None, placement: Placement) -> None:
        if not _active or operation is None:
            return
        if len(_unplaced) > _MOST_UNPLACED:  # here, since a worker must not use this store client
            _place_transfers()
        self.is_counting, self._placement = True, placement
        with _lock:
            self._error_sums = [t._error_sums for t in _active if t._error_sums is not None]
            self._rows = [t._operations.setdefault(operation, OperationTraffic()) for t in _active]
            for row in self._rows:
                row.calls += 1

    @property
    def wants_errors(self) -> bool:
        return bool(self._error_sums)

    def add_error(self, name: str, kind: str, sums: Tensor) -> None:
        sums = sums.cpu()  # they come from several streams
        with _lock:
            for table in self._error_sums:
                table[name, kind] = table.get((name, kind), 0) + sums

    def add(self, sent: int, compression_ratio: float, to: Destination) -> None:
        if self.is_counting and sent:
            self._count(sent, sent * compression_ratio * self.input_ratio, to)

    def add_uncompressed(self, nbytes: int) -> None:
        """Counts the uncompressed bytes of a gather whose messages have no fixed ratio to them."""
        if self.is_counting:
            self._count(0, nbytes, Route.RING)

    def _count(self, sent: int, uncompressed: float, to: Destination) -> None:
        with _lock:
            for row in self._rows:
                row.bytes_sent += sent
                row.bytes_uncompressed += round(uncompressed)
        transfer = _Transfer(self._rows, self._placement, to, sent, uncompressed)
        if self._placement.is_known(to):
            transfer.place()
        else:
            _unplaced.append(transfer)
