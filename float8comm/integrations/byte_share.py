"""The share of its bytes that a run has sent, for a trainer's own logs."""

from collections.abc import Iterator
from contextlib import contextmanager

from float8comm.tracking import track

LOG_NAME = "float8comm/bytes_share"


class ByteShare:
    def __init__(self) -> None:
        self._sent = self._uncompressed = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        with track() as traffic:
            yield
        self._sent += traffic.bytes_sent
        self._uncompressed += traffic.bytes_uncompressed

    def take(self) -> dict[str, float]:
        """Returns the entry for the steps since the last call, or none if they sent nothing."""
        entry = {LOG_NAME: self._sent / self._uncompressed} if self._uncompressed else {}
        self._sent = self._uncompressed = 0
        return entry
