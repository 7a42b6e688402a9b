"""On gloo, each call first tells every peer what it is, so that sizes that differ raise an error.

That costs no round trip, since the data does not wait for it. A small call's data even travels in
the same message.
"""

import ctypes
import zlib
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.distributed.transport.base import Signature

Transfers = list[tuple[int, Tensor]]  # peers, by rank in the group, and their contiguous bytes

_TAG = 0x0F8C0000
_HEADER = 24  # bytes: elements sent, elements expected, and a checksum
_ROOM = 5 << 17  # for data behind it, shared among the peers; a copy costs less than a message


class Exchange(NamedTuple):
    sends: Transfers
    receives: Transfers


class _Envelope:
    def __init__(self, room: int) -> None:
        self.bytes = bytearray(_HEADER + room)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self.payload = self.tensor.data_ptr() + _HEADER


class Signatures:
    """One call at a time: ``expect``, ``send``, wait for the works it returns, then ``check``."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._room = room = _ROOM // max(size - 1, 1)
        self._envelopes = {p: (_Envelope(room), _Envelope(room)) for p in range(size) if p != rank}
        self._enclosed: dict[int, Tensor] = {}
        self._expected: list[dist.Work] = []

    def expect(self, group: dist.ProcessGroup) -> None:
        """Starts to receive the peers' headers.

        A receive cannot be withdrawn, so a call that fails early leaves it to the next.
        """
        if not self._expected:
            inboxes = self._envelopes.items()
            self._expected = [group.recv([inbox.tensor], p, _TAG) for p, (inbox, _) in inboxes]

    def send(
        self, group: dist.ProcessGroup, signature: Signature, first: Exchange
    ) -> list[dist.Work]:
        """Takes each peer's first transfer out of ``first``, if it is small enough to enclose."""
        self._enclosed = _take_small(first.receives, self._room)
        payloads = _take_small(first.sends, self._room)
        works, self._expected = self._expected, []
        for peer, (_, outbox) in self._envelopes.items():
            outbox.bytes[:_HEADER], nbytes = self._headers(signature)[peer][0], 0
            if (payload := payloads.get(peer)) is not None:
                ctypes.memmove(outbox.payload, payload.data_ptr(), nbytes := payload.nbytes)
            works.append(group.send([outbox.tensor[: _HEADER + nbytes]], peer, _TAG))
        return works

    def check(self, signature: Signature) -> None:
        for peer, (inbox, _) in self._envelopes.items():
            if (found := inbox.bytes[:_HEADER]) != (expected := self._headers(signature)[peer][1]):
                raise ValueError(self._mismatch(signature.operation, peer, expected, found))
        while self._enclosed:
            peer, message = self._enclosed.popitem()
            ctypes.memmove(message.data_ptr(), self._envelopes[peer][0].payload, message.nbytes)

    def _headers(self, signature: Signature) -> list[tuple[bytes, bytes]]:
        """Gives, for each peer, what this rank tells it and what it should tell this one."""
        if not signature.headers:
            table = np.empty((self._size, 3), np.int64)
            table[:, 0], table[:, 1] = signature.sent, signature.received
            table[:, 2] = zlib.crc32(signature.operation.encode(), signature.checksum)
            signature.headers += [(row.tobytes(), row[[1, 0, 2]].tobytes()) for row in table]
        return signature.headers

    def _mismatch(self, operation: str, peer: int, expected: bytes, found: bytearray) -> str:
        for ours, theirs in np.frombuffer(expected + found, np.int64).reshape(2, 3).T[:2]:
            if ours != theirs:
                return (
                    f"ranks disagree on the size of {operation}: rank {self._rank} of the group "
                    f"has {ours} elements where rank {peer} has {theirs}"
                )
        return (
            f"ranks disagree on {operation}: rank {peer} of the group made another call than rank "
            f"{self._rank}, or gave it another format or shape; set FLOAT8COMM_DEBUG=1 to see which"
        )


def _take_small(transfers: Transfers, room: int) -> dict[int, Tensor]:
    firsts = dict(reversed(transfers))
    taken = {peer: message for peer, message in firsts.items() if message.nbytes <= room}
    for peer in taken:
        del transfers[[other for other, _ in transfers].index(peer)]
    return taken
