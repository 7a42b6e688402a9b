"""Projects the time of a collective on a cluster, from its bytes and a few rates.

A collective takes its slowest resource's time, plus a share of the others' that its chunks cannot
hide. Latency is left out, so it is for large messages. Uncompressed, it is taken to be NCCL's ring.
"""

from typing import NamedTuple

FP8_SHARE = (1 + 4 / 128) / 2  # of bf16's bytes
_CHUNKS = 8  # in a typical message


class Cluster(NamedTuple):
    nodes: int
    ranks_per_node: int
    network: float  # bytes a second, out of one node
    local: float  # bytes a second, out of one rank to its node's others
    codec: float  # bytes of bf16 that one rank encodes, or decodes, a second
    one_way: float = 0.0  # as network, with nothing coming in; 0 if no faster
    on_gloo: bool = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


def plain_seconds(cluster: Cluster, collective: str, nbytes: float) -> float:
    """``nbytes`` is the larger of a rank's input and output, in bf16."""
    if collective == "all_reduce":
        return 2 * plain_seconds(cluster, "all_gather", nbytes)
    return max(_moving(cluster, collective, nbytes))


def compressed_seconds(cluster: Cluster, collective: str, nbytes: float) -> float:
    phases = ["reduce_scatter", "all_gather"] if collective == "all_reduce" else [collective]
    costs = [_compressed_phase(cluster, phase, nbytes) for phase in phases]
    totals = [sum(resource) for resource in zip(*costs, strict=True)]
    if cluster.on_gloo:
        # The cores that run the kernels also move the bytes, so little of that work overlaps.
        network, local, codec = totals
        return max(network, local) + min(network, local) / _CHUNKS + codec
    return max(totals) + (sum(totals) - max(totals)) / _CHUNKS


def _has_two_levels(cluster: Cluster) -> bool:
    return cluster.nodes > 1 and cluster.ranks_per_node > 1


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


def _compressed_phase(cluster: Cluster, collective: str, nbytes: float) -> tuple[float, ...]:
    """Seconds on the network, inside a node, and in the kernels."""
    nodes, ranks, per_node = cluster.nodes, cluster.ranks, cluster.ranks_per_node
    if collective == "reduce_scatter" and _has_two_levels(cluster):
        network = nbytes * (nodes - 1) / nodes * FP8_SHARE / cluster.network
        local = nbytes * (per_node - 1) / per_node / cluster.local
        # Packing and summing inside the node, then fp32 sums encoded, and summed across nodes.
        return network, local, nbytes * (2.0 + 4 / per_node) / cluster.codec
    coded = {"all_gather": 1 + 1 / ranks, "reduce_scatter": 2 - 1 / ranks}.get(collective, 2)
    network, local = _moving(cluster, collective, nbytes * FP8_SHARE)
    if collective == "all_gather" and cluster.on_gloo:  # no ring: a node is sent only what it lacks
        network = nbytes * (nodes - 1) / nodes * FP8_SHARE / cluster.network
    return network, local, nbytes * coded / cluster.codec
