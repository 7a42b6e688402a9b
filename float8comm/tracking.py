"""Counts the bytes that this rank sends."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import NamedTuple

from tabulate import tabulate
from torch import Tensor

from float8comm.format import check_flags

_lock = threading.Lock()
# Process-wide, not per thread: backward runs on autograd's own threads.
_active: tuple["Traffic", ...] = ()


@dataclass
class OperationTraffic:
    calls: int = 0
    bytes_sent: int = 0
    bytes_uncompressed: int = 0


class ParameterError(NamedTuple):
    name: str
    kind: str  # "weight" or "gradient"
    snr_db: float
    saturated: float  # the share of its elements that were beyond their scale
    underflowed: float  # the share that were not zero, and became zero


class Traffic:
    """What this rank sent inside a ``track()`` block. Prints as a table by operation."""

    def __init__(self, error: bool) -> None:
        self.operations: dict[str, OperationTraffic] = {}
        self._error_sums: dict[tuple[str, str], Tensor] | None = {} if error else None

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

    def __repr__(self) -> str:
        calls = sum(row.calls for row in self.operations.values())
        total = OperationTraffic(calls, self.bytes_sent, self.bytes_uncompressed)
        rows = [
            (
                name,
                *astuple(row),
                row.bytes_sent / row.bytes_uncompressed if row.bytes_uncompressed else None,
            )
            for name, row in [*sorted(self.operations.items()), ("total", total)]
        ]
        headers = "operation", "calls", "sent", "uncompressed", "ratio"
        tables = [tabulate(rows, headers, "plain", intfmt=",", floatfmt=".3f", missingval="-")]
        if errors := [(f"{name} ({kind})", *rest) for name, kind, *rest in self.errors]:
            columns = "parameter", "SNR, dB", "saturated", "underflowed"
            tables.append(tabulate(errors, columns, "plain", floatfmt=("", ".1f", ".2%", ".2%")))
        return "\n\n".join(tables)


@contextmanager
def track(*, error: bool = False) -> Iterator[Traffic]:
    """Counts the bytes that float8comm sends from this rank.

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


def all_reduce_bytes(nbytes: int, ranks: int) -> int:
    """Returns what each rank of a ring sends to all-reduce a tensor of this size."""
    return 2 * nbytes * (ranks - 1) // ranks


class TrafficMeter:
    """Reports one call to the blocks that were open when it started, if it has an operation."""

    input_ratio = 1.0  # for input that is already compressed: how much larger it was
    _rows: Sequence[OperationTraffic] = ()
    _error_sums: Sequence[dict[tuple[str, str], Tensor]] = ()

    def __init__(self, operation: str | None) -> None:
        if not _active or operation is None:
            return
        with _lock:
            self._error_sums = [t._error_sums for t in _active if t._error_sums is not None]
            self._rows = [t.operations.setdefault(operation, OperationTraffic()) for t in _active]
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

    def add(self, sent: int, compression_ratio: float) -> None:
        for row in self._rows:
            with _lock:
                row.bytes_sent += sent
                row.bytes_uncompressed += round(sent * compression_ratio * self.input_ratio)

    def add_uncompressed(self, nbytes: int) -> None:
        """Counts the uncompressed bytes of a call whose messages have no fixed ratio to them."""
        for row in self._rows:
            with _lock:
                row.bytes_uncompressed += nbytes
