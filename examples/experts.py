"""A mixture of experts, each rank holding some of them."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

AllToAll = Callable[[Tensor, list[int], list[int], dist.ProcessGroup], Tensor]


class Experts(nn.Module):
    def __init__(self, count: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, hidden, dim) * dim**-0.5)
        self.down = nn.Parameter(torch.randn(count, dim, hidden) * hidden**-0.5 / 2)

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        """``counts`` has the rows for each expert from the first rank, then from the next."""
        experts = zip(self.up.unbind() * len(counts), self.down.unbind() * len(counts), strict=True)
        pairs = zip(x.split(counts), experts, strict=False)
        return torch.cat([F.linear(F.silu(F.linear(rows, up)), down) for rows, (up, down) in pairs])


class MixtureOfExperts(nn.Module):
    """Each token goes to two of four experts."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(dim, 4, bias=False), Experts(4, dim, hidden // 2)

    def spread_over(self, mesh: DeviceMesh, all_to_all: AllToAll) -> None:
        self.group, self.all_to_all = mesh.get_group(), all_to_all
        for name, stack in list(self.experts.named_parameters()):
            own = stack.detach().chunk(mesh.size())[mesh.get_local_rank()]
            setattr(self.experts, name, nn.Parameter(own.clone()))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        asked = chosen.flatten().bincount(minlength=4)
        dist.all_to_all_single(counts := torch.empty_like(asked), asked, group=self.group)
        sent, received = (n.view(self.group.size(), -1).sum(1).tolist() for n in (asked, counts))

        rows = self.all_to_all(tokens[order // 2], received, sent, self.group)  # dispatch
        rows = self.experts(rows, counts.tolist())
        rows = self.all_to_all(rows, sent, received, self.group)  # combine
        return (rows[order.argsort()].unflatten(0, (-1, 2)) * weights[..., None]).sum(1).view_as(x)
