"""A small Llama over bytes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_SIZE = 32


class Attention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(dim, dim, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.wo(self.attend(self.wq(x), self.wk(x), self.wv(x)))

    def attend(self, *inputs: Tensor) -> Tensor:
        q, k, v = (torch.unflatten(x, -1, (-1, HEAD_SIZE)).transpose(1, 2) for x in inputs)
        mixed = F.scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


def _rotated(x: Tensor) -> Tensor:
    rates = 1000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device=x.device)
    angles = torch.arange(x.size(-2), device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(dim, hidden, bias=False), nn.Linear(dim, hidden, bias=False)
        self.w2 = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, dim: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(dim), Attention(dim)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(dim), feed_forward

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    """``Llama(512, 4)`` has 13 million parameters."""

    def __init__(
        self,
        dim: int = 128,
        layers: int = 2,
        feed_forward: Callable[[int, int], nn.Module] = FeedForward,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, dim)
        blocks = (Block(dim, feed_forward(dim, dim * 11 // 4)) for _ in range(layers))
        self.layers = nn.Sequential(*blocks)
        self.norm, self.output = nn.RMSNorm(dim), nn.Linear(dim, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.norm(self.layers(self.embedding(tokens))))

    def stage(self, index: int, count: int) -> nn.Module:
        """One of ``count`` pipeline stages, which shares this model's parameters."""
        share = len(self.layers) // count
        modules = list(self.layers[index * share : (index + 1) * share])
        first = [self.embedding] if index == 0 else []
        last = [self.norm, self.output] if index == count - 1 else []
        return nn.Sequential(*first, *modules, *last)


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
