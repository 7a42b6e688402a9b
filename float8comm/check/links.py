"""Measures each collective on the real links, with and without compression."""

import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

from float8comm.check.measure import COLLECTIVES, Row, alternate, collective
from float8comm.format import WireFormat

_WIN = 1.05  # less than this is noise


class Timing(NamedTuple):
    nbytes: int
    plain: float
    compressed: float

    @property
    def speed_up(self) -> float:
        return self.plain / self.compressed


def time_collective(name: str, nbytes: int, device: torch.device, repeats: int) -> Timing:
    ranks = dist.get_world_size()
    whole = torch.randn(max(nbytes // 2 // ranks, 1) * ranks, device=device).bfloat16()
    formats = {"plain": None, "compressed": WireFormat()}
    calls = {side: collective(name, whole.clone(), format) for side, format in formats.items()}
    return Timing(nbytes, **alternate(calls, repeats, device))


def survey(sizes: list[int], device: torch.device) -> dict[str, list[Timing]]:
    timings = {}
    for name in COLLECTIVES:
        if dist.get_rank() == 0:
            print(f"... timing {name}", file=sys.stderr, flush=True)
        timings[name] = [time_collective(name, n, device, 9 if n < 1 << 22 else 3) for n in sizes]
    return timings


def verdict(name: str, timings: list[Timing]) -> Row:
    """Compression wins from the size after which it never stops winning."""
    winning = next((i for i in range(len(timings)) if _always_wins(timings[i:])), None)
    largest = timings[-1]
    return {
        "collective": name,
        "compression wins": "never" if winning is None else f"from {size(timings[winning].nbytes)}",
        f"bf16 ms at {size(largest.nbytes)}": largest.plain * 1e3,
        "fp8 ms": largest.compressed * 1e3,
        "speed-up": largest.speed_up,
    }


def _always_wins(timings: list[Timing]) -> bool:
    return all(timing.speed_up >= _WIN for timing in timings)


def size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= 1 << 20 else f"{nbytes >> 10} KiB"


def link_rates(nodes: list[list[int]], nbytes: int, device: torch.device) -> dict[str, float]:
    """``Cluster``'s rates, for the links that these nodes have. All ranks send at once."""
    rates = {}
    if len(nodes[0]) > 1:
        pairs = [pair for node in nodes for pair in zip(node[::2], node[1::2], strict=False)]
        rates["local"] = _rate(pairs + [(b, a) for a, b in pairs], nbytes, device)
    if len(nodes) > 1:
        pairs = list(zip(nodes[0], nodes[1], strict=False))
        rates["network"] = len(pairs) * _rate(pairs + [(b, a) for a, b in pairs], nbytes, device)
        rates["one_way"] = len(pairs) * _rate(pairs, nbytes, device)
    return rates


def _rate(transfers: list[tuple[int, int]], nbytes: int, device: torch.device) -> float:
    sent, received = torch.zeros(2, nbytes, dtype=torch.uint8, device=device)
    rank = dist.get_rank()
    ops = [dist.P2POp(dist.irecv, received, source) for source, to in transfers if to == rank]
    ops += [dist.P2POp(dist.isend, sent, to) for source, to in transfers if source == rank]

    def transfer() -> None:
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()

    return nbytes / alternate({"transfer": transfer}, 9, device)["transfer"]
