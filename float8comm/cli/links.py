"""Measures each collective on the real links, with and without compression."""

import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from float8comm import _compat
from float8comm.cli.measure import COLLECTIVES, Row, alternate, collective
from float8comm.distributed.transport import Signature, Steps
from float8comm.distributed.transport.launch import Call, launch
from float8comm.format import WireFormat
from float8comm.tracking import track

_WIN = 1.05  # less than this is noise


class Timing(NamedTuple):
    nbytes: int
    stock: float
    compressed: float

    @property
    def speed_up(self) -> float:
        return self.stock / self.compressed


def time_collective(name: str, nbytes: int, device: torch.device, repeats: int) -> Timing:
    ranks = dist.get_world_size()
    whole = torch.randn(max(nbytes // 2 // ranks, 1) * ranks, device=device).bfloat16()
    formats = {"stock": None, "compressed": WireFormat()}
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
    """Says whether and from what size compression wins.

    Compression wins from the size after which it never stops winning.
    """
    winning = next((i for i in range(len(timings)) if _always_wins(timings[i:])), None)
    largest = timings[-1]
    return {
        "collective": name,
        "compression wins": "never" if winning is None else f"from {size(timings[winning].nbytes)}",
        f"bf16 ms at {size(largest.nbytes)}": largest.stock * 1e3,
        "fp8 ms": largest.compressed * 1e3,
        "speed-up": largest.speed_up,
    }


def _always_wins(timings: list[Timing]) -> bool:
    return all(timing.speed_up >= _WIN for timing in timings)


def size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= 1 << 20 else f"{nbytes >> 10} KiB"


def link_rates(nodes: list[list[int]], nbytes: int, device: torch.device) -> dict[str, float]:
    """Measures ``Cluster``'s rates, for the links that these nodes have. All ranks send at once."""
    rates = {"local": _local_rate(nbytes, device)} if len(nodes[0]) > 1 else {}
    if len(nodes) > 1:
        pairs = list(zip(nodes[0], nodes[1], strict=False))
        rates["network"] = len(pairs) * _rate(pairs + [(b, a) for a, b in pairs], nbytes, device)
        rates["one_way"] = len(pairs) * _rate(pairs, nbytes, device)
        if device.type == "cpu":  # on a GPU this would time the launch, and NCCL's figure stands
            rates["latency"] = 16 / _rate(pairs, 16, device)
    return rates


def _local_rate(nbytes: int, device: torch.device) -> float:
    """Measures the rate inside a node, on the node's own communicator.

    On the whole group's, NCCL would use one or two channels.
    """
    boxes = torch.zeros(2, nbytes, dtype=torch.uint8, device=device)

    def exchange(call: Call) -> None:
        transport = call.transport
        has_two_levels = transport.geometry.topology.has_two_levels
        node = transport.levels.node if has_two_levels else transport.everyone

        def steps() -> Steps[None]:
            rows = boxes[:, : nbytes // (4 * node.size) * 4 * node.size]
            if transport.tuning.backend_sums_in_node:  # an all-to-all would take memory for good
                sums, terms = rows.view(torch.float32)[:, None]
                yield node.reduce_scatter(sums[:, : terms.numel() // node.size], terms, call.meter)
            else:
                inbox, outbox = rows.unflatten(1, (node.size, -1))
                yield node.all_to_all(inbox, outbox, call.meter, 1.0)

        transport.run(Signature("a test of the links", nbytes, nbytes), [steps()])

    run = partial(launch, "links", _compat.default_group(), exchange, [], [boxes])
    with track() as traffic:
        run()
    return traffic.bytes_sent / alternate({"exchange": run}, 9, device)["exchange"]


def _rate(transfers: list[tuple[int, int]], nbytes: int, device: torch.device) -> float:
    sent, received = torch.zeros(2, nbytes, dtype=torch.uint8, device=device)
    rank = dist.get_rank()
    ops = [dist.P2POp(dist.irecv, received, source) for source, to in transfers if to == rank]
    ops += [dist.P2POp(dist.isend, sent, to) for source, to in transfers if source == rank]

    def transfer() -> None:
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()

    return nbytes / alternate({"transfer": transfer}, 9, device)["transfer"]
