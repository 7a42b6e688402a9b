"""Counts the bytes that this rank sends."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_lock = threading.Lock()
# Process-wide, not per thread: backward runs on autograd's own threads.
_active: tuple["Traffic", ...] = ()


@dataclass
class OperationTraffic:
    calls: int = 0
    bytes_sent: int = 0
    bytes_uncompressed: int = 0


class Traffic:
    """What this rank sent inside a ``track()`` block. Prints as a table by operation."""

    def __init__(self) -> None:
        self.operations: dict[str, OperationTraffic] = {}

    @property
    def bytes_sent(self) -> int:
        """Bytes sent to other ranks, scales and padding included."""
        return sum(row.bytes_sent for row in self.operations.values())

    @property
    def bytes_uncompressed(self) -> int:
        """What the same transfers would have sent in the tensors' own dtypes."""
        return sum(row.bytes_uncompressed for row in self.operations.values())

    def __repr__(self) -> str:
        calls = sum(row.calls for row in self.operations.values())
        total = OperationTraffic(calls, self.bytes_sent, self.bytes_uncompressed)
        lines = [f"{'operation':<24}{'calls':>8}{'sent':>18}{'uncompressed':>18}{'ratio':>8}"]
        for name, row in [*sorted(self.operations.items()), ("total", total)]:
            plain = row.bytes_uncompressed
            ratio = f"{row.bytes_sent / plain:.3f}" if plain else "-"
            lines.append(f"{name:<24}{row.calls:>8}{row.bytes_sent:>18,}{plain:>18,}{ratio:>8}")
        return "\n".join(lines)


@contextmanager
def track() -> Iterator[Traffic]:
    """Counts the bytes that float8comm sends from this rank.

    An asynchronous call counts toward the block that started it, in full once it has finished.
    Traffic that does not pass through float8comm is not counted.
    """
    global _active
    traffic = Traffic()
    with _lock:
        _active = (*_active, traffic)
    try:
        yield traffic
    finally:
        with _lock:
            _active = tuple(other for other in _active if other is not traffic)


class Meter:
    """Reports one call to the blocks that were open when it started."""

    def __init__(self, operation: str) -> None:
        self.inflation = 1.0  # for input that is already compressed: how much larger it was
        with _lock:
            self._rows = [t.operations.setdefault(operation, OperationTraffic()) for t in _active]
            for row in self._rows:
                row.calls += 1

    def add(self, sent: int, inflation: float) -> None:
        """``inflation`` is how many times larger the bytes would be uncompressed."""
        with _lock:
            for row in self._rows:
                row.bytes_sent += sent
                row.bytes_uncompressed += round(sent * inflation * self.inflation)
