"""How a group's ranks lie on nodes and rails."""

from collections.abc import Hashable, Sequence


class Topology:
    """A group's ranks by node. A rail joins the ranks that have the same place in every node.

    There are as many rails as the largest node has ranks. In a smaller node, ranks stand in on the
    rails that it lacks: they carry its traffic there, but own no part of the result.
    """

    def __init__(self, labels: Sequence[Hashable], compress_intra_node: bool = False) -> None:
        by_label: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            by_label.setdefault(label, []).append(rank)
        self.nodes = list(by_label.values())
        self.node_of = {rank: index for index, node in enumerate(self.nodes) for rank in node}
        self.rail_count = max(map(len, self.nodes))
        self.has_two_levels = 1 < len(self.nodes) < len(labels)
        self.compress_intra_node = compress_intra_node
        # Whether the nodes are of one size, and each holds consecutive ranks.
        self.is_regular = len(self.nodes) * self.rail_count == len(labels) and all(
            node[-1] - node[0] < self.rail_count for node in self.nodes
        )

    def neighbours(self, rank: int) -> list[int]:
        """Returns the ranks on this rank's node, itself included."""
        return self.nodes[self.node_of[rank]]

    def rails_of(self, rank: int) -> range:
        """Returns the rank's own rail, and then any on which it stands in."""
        node = self.neighbours(rank)
        return range(node.index(rank), self.rail_count, len(node))

    def rail(self, index: int) -> list[int]:
        """Returns each node's rank on this rail."""
        return [node[index % len(node)] for node in self.nodes]

    def owners(self, index: int) -> list[int | None]:
        """Returns the rail without its stand-ins."""
        return [node[index] if index < len(node) else None for node in self.nodes]
