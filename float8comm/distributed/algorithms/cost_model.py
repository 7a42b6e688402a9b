"""Projects the time of a collective on a cluster, from its bytes, its hops and its launches.

Uncompressed, it is NCCL's ring. Compressed, it has the chunks of the real plan, and takes the time
of its slowest resource, plus what the chunks cannot hide of the others.
"""

from typing import NamedTuple

import torch

from float8comm.config import Float8CommConfig
from float8comm.distributed.transport.gloo import GlooTransport
from float8comm.distributed.transport.nccl import NcclTransport
from float8comm.format import NVFP4, WireFormat, narrows

FP8_SHARE = (1 + 4 / 128) / 2  # of bf16's bytes
NVFP4_SHARE = (1 / 2 + 1 / 16) / 2
DELTA_SHARE = 0.175  # for weights of deviation 0.02 that move by 6e-5, as under Adam at 3e-4
_PEER_RATE = 40e9  # bytes a second to one peer on another node: NCCL gives its sends two channels


class _Costs(NamedTuple):
    """The time of each kernel, over that of encoding as many elements as FP8."""

    encode_delta: float
    apply_delta: float
    checksum: float
    nvfp4: float  # the mean of encoding it and of adding it to a sum


def _on_a_gpu(instructions: float, nbytes: float) -> float:
    """Returns a kernel's cost, from its PTX instructions and memory traffic for each element.

    An H100 issues about 15 integer instructions while FP8's encoder moves an element's 3 bytes.
    """
    return max(instructions / 15, nbytes / 3)


# docs/performance.md has the counts. The CPU's costs are measured.
_GPU_COSTS = _Costs(_on_a_gpu(79, 5), _on_a_gpu(56, 4.4), _on_a_gpu(7, 2), _on_a_gpu(16, 2))
_CPU_COSTS = _Costs(6, 6, 1, 1)


class Cluster(NamedTuple):
    """The default latencies are NCCL's own estimates. The time of a launch is assumed."""

    nodes: int
    ranks_per_node: int
    network: float  # bytes a second, out of one node
    local: float  # bytes a second, out of one rank to its node's others
    codec: float  # bytes of bf16 that one rank encodes, or decodes, a second
    one_way: float = 0.0  # as network, with nothing coming in; 0 if no faster
    on_gloo: bool = False
    latency: float = 14e-6  # seconds for a hop between nodes
    local_latency: float = 3.4e-6
    launch: float = 30e-6  # seconds of host time for a kernel or a call to the backend

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def has_two_levels(self) -> bool:
        return self.nodes > 1 and self.ranks_per_node > 1


class _Phase(NamedTuple):
    """Seconds for all the bytes, and then what each chunk adds."""

    network: float
    local: float
    codec: float
    network_latency: float
    local_latency: float
    launches: float


def stock_seconds(cluster: Cluster, collective: str, nbytes: float) -> float:
    """Returns the projected time of an uncompressed collective.

    ``nbytes`` is the larger of a rank's input and output, in bf16.
    """
    laps = 2 if collective == "all_reduce" else 1
    lap = max(_moving(cluster, collective, nbytes)) + sum(_ring_latency(cluster, collective))
    return cluster.launch + laps * lap


def step_seconds(
    cluster: Cluster,
    wrapper: str,
    nbytes: float,
    config: Float8CommConfig | None = None,
    reduce_dtype: torch.dtype = torch.bfloat16,
) -> float:
    """Projects all that a layer sends in a step of ``"FSDP2"`` or ``"DDP"``, by default stock's."""
    weights, gradients = (config.weight_format, config.grad_format) if config else (None, None)
    if wrapper == "DDP":
        return _seconds_in(gradients, cluster, "all_reduce", nbytes, reduce_dtype)
    if config and config.weight_deltas and (cluster.nodes > 1 or cluster.on_gloo):
        gathers = _delta_seconds(cluster, nbytes)
    else:
        gathers = 2 * _seconds_in(weights, cluster, "all_gather", nbytes)
    return gathers + _seconds_in(gradients, cluster, "reduce_scatter", nbytes, reduce_dtype)


def _seconds_in(
    format: WireFormat | None,
    cluster: Cluster,
    collective: str,
    nbytes: float,
    dtype: torch.dtype = torch.bfloat16,
) -> float:
    """Every format of 8 bits is charged as FP8."""
    width = dtype.itemsize / 2
    if not narrows(format, dtype):
        return stock_seconds(cluster, collective, nbytes * width)
    costs = _CPU_COSTS if cluster.on_gloo else _GPU_COSTS
    share, cost = (NVFP4_SHARE, costs.nvfp4) if format == NVFP4 else (FP8_SHARE, 1)
    share = 1 if format.dtype == torch.bfloat16 else share
    return compressed_seconds(cluster, collective, nbytes * width, share / width, cost)


def compressed_seconds(
    cluster: Cluster, collective: str, nbytes: float, share: float = FP8_SHARE, cost: float = 1
) -> float:
    chunks = _chunk_count(cluster, collective, nbytes)
    if collective == "reduce_scatter":
        return _reduce_scatter_seconds(cluster, nbytes, chunks, share, cost)
    if collective != "all_reduce":
        return _overlapped(cluster, _phase(cluster, collective, nbytes, share), chunks, 1)
    packs = packing_pays(cluster.nodes, cluster.ranks_per_node, nbytes / chunks, 1)
    phases = [
        _phase(cluster, name, nbytes, share, packs, cost)
        for name in ("reduce_scatter", "all_gather")
    ]
    return _overlapped(cluster, _Phase(*map(sum, zip(*phases, strict=True))), chunks, 2)


def packing_pays(nodes: int, ranks_per_node: int, nbytes: float, chunks: int) -> bool:
    """Returns whether a reduce-scatter is faster in so many packed chunks than summed in place.

    Packing copies the input, but lets one chunk cross the network while the next is summed, and
    takes one call of NCCL's instead of one for each node. All ranks must decide alike, so this
    assumes H100s with 400 Gbit/s each, and PyTorch's new NCCL backend, which runs a coalesced call
    as a loop. A slower network would only favour packing.
    """
    cluster = Cluster(nodes, ranks_per_node, 50e9 * ranks_per_node, local=370e9, codec=1500e9)
    packed, in_place = (_phase(cluster, "reduce_scatter", nbytes, packs=p) for p in (True, False))
    return _overlapped(cluster, packed, chunks, 1) < _overlapped(cluster, in_place, 1, 1)


def _reduce_scatter_seconds(
    cluster: Cluster, nbytes: float, chunks: int, share: float, cost: float
) -> float:
    packs = packing_pays(cluster.nodes, cluster.ranks_per_node, nbytes, chunks)
    if cluster.has_two_levels and not cluster.on_gloo and not packs:
        chunks = 1
    phase = _phase(cluster, "reduce_scatter", nbytes, share, packs, cost)
    return _overlapped(cluster, phase, chunks, 1)


def _delta_seconds(cluster: Cluster, nbytes: float) -> float:
    """Projects a layer's two gathers under ``weight_deltas``."""
    costs = _CPU_COSTS if cluster.on_gloo else _GPU_COSTS
    chunks = _chunk_count(cluster, "all_gather", nbytes)
    sharers = cluster.ranks_per_node if cluster.has_two_levels else 1
    # The sizes, the deltas and the node's gather follow one another. Only the last has chunks.
    deltas = _phase(cluster, "all_gather", nbytes, DELTA_SHARE)
    hops = 2 * deltas.network_latency + deltas.local_latency * (2 if sharers == 1 else 1)
    coded = costs.encode_delta / cluster.ranks + (costs.apply_delta + costs.checksum) / sharers
    update = deltas.network + deltas.local * (sharers == 1) + hops
    update += nbytes * coded / cluster.codec + 14 * cluster.launch
    inside, copying = nbytes * (sharers - 1) / sharers / cluster.local, nbytes / cluster.codec
    if sharers > 1:
        sharing = _Phase(0, inside, copying * (1 + 1 / sharers), 0, deltas.local_latency, 3)
    else:
        sharing = _Phase(0, 0, copying, 0, 0, 1)
    return update + 2 * _overlapped(cluster, sharing, chunks if sharers > 1 else 1, 1)


def _overlapped(cluster: Cluster, total: _Phase, chunks: int, steps: int) -> float:
    if cluster.on_gloo:
        # Chunks hide each other's latency, but the cores that run the kernels also move the bytes.
        slower, faster = max(total.network, total.local), min(total.network, total.local)
        return slower + faster / chunks + total.codec + steps * cluster.latency
    network = total.network + chunks * total.network_latency
    local = total.local + chunks * total.local_latency
    in_turn = network + local + total.codec
    # Two streams take turns with the chunks, and neither can use a resource that the other has.
    slowest = max(network, local, total.codec, in_turn / min(chunks, 2))
    device = slowest + (in_turn - slowest) / chunks
    host = total.launches * cluster.launch
    return max(2 * cluster.launch + device, chunks * host + device / chunks)


def _chunk_count(cluster: Cluster, collective: str, nbytes: float) -> int:
    tuning = (GlooTransport if cluster.on_gloo else NcclTransport).tuning
    if tuning.in_lockstep and collective in ("all_to_all", "send/recv"):
        return 1
    parts = 1 if collective in ("broadcast", "send/recv") else cluster.ranks
    hops = max(cluster.nodes, cluster.ranks_per_node) if parts > 1 else cluster.ranks
    numel = max(int(nbytes) // 2 // parts, 1)
    return len(tuning.chunk_sizes(numel, parts, hops))


def _ring_latency(cluster: Cluster, collective: str) -> tuple[float, float]:
    """Seconds on the network and inside nodes. An all-to-all's sends go side by side."""
    crossing, inside = cluster.nodes - 1, cluster.ranks - cluster.nodes
    if collective in ("all_to_all", "send/recv"):
        crossing, inside = min(crossing, 1), int(not crossing)
    return crossing * cluster.latency, inside * cluster.local_latency


def _moving(cluster: Cluster, collective: str, nbytes: float) -> tuple[float, float]:
    """Seconds on the network and inside a node."""
    nodes, ranks, per_node = cluster.nodes, cluster.ranks, cluster.ranks_per_node
    network = cluster.network
    leaving = inside = nbytes * (ranks - 1) / ranks  # a ring crosses every link with all of this
    if collective == "all_to_all":
        leaving, inside = nbytes * per_node * (nodes - 1) / nodes, nbytes * (per_node - 1) / ranks
    elif collective in ("broadcast", "send/recv"):
        leaving = inside = nbytes
        network = cluster.one_way or network
    return (nodes > 1) * leaving / network, (per_node > 1) * inside / cluster.local


def _phase(
    cluster: Cluster,
    collective: str,
    nbytes: float,
    share: float = FP8_SHARE,
    packs: bool = True,
    cost: float = 1,
) -> _Phase:
    nodes, ranks, per_node = cluster.nodes, cluster.ranks, cluster.ranks_per_node
    if collective not in ("all_gather", "reduce_scatter"):
        moving = _moving(cluster, collective, nbytes * share)
        return _Phase(*moving, 2 * nbytes / cluster.codec, *_ring_latency(cluster, collective), 3)
    leaving, inside = nbytes * share * (nodes - 1) / nodes, nbytes * (per_node - 1) / per_node
    network = cluster.network
    calls_in_node = 1
    if collective == "all_gather":
        inside, coded, launches = inside * share, 1 + 1 / ranks, 3 + cluster.has_two_levels
    elif cluster.has_two_levels and cluster.on_gloo:
        # Packing and summing inside the node; then fp32 sums encoded, and summed across nodes.
        coded, launches = 2.0 + 4 / per_node, 6
    elif cluster.has_two_levels:
        # A copy moves 4 bytes for each element, where encoding it moves 3.
        coded = 4 / 3 * packs + cost * (2 - 1 / nodes) / per_node
        calls_in_node = 1 if packs else nodes
        launches = 3 + packs + calls_in_node
    else:
        inside, coded, launches = inside * share, cost * (2 - 1 / ranks), 3
    if collective == "reduce_scatter" and not cluster.on_gloo:
        network = min(network, max(nodes - 1, 1) * per_node * _PEER_RATE)
    # Each level is charged a hop for each peer, which overstates an all-to-all's.
    latencies = (
        (nodes - 1) * cluster.latency,
        calls_in_node * (per_node - 1) * cluster.local_latency,
    )
    return _Phase(
        leaving / network,
        inside / cluster.local,
        nbytes * coded / cluster.codec,
        *latencies,
        launches,
    )
