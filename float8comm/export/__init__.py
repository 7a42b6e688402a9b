"""Takes a sharded model's weights out of training, under the names that a checkpoint gives them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def on_every_rank(step: Callable[[], T]) -> list[T]:
    """Returns each rank's result. If one raises, they all do, so that none is left waiting."""
    if not dist.is_initialized():
        return [step()]
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = step()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"))
        raise
    dist.all_gather_object(outcomes, (result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise RuntimeError(f"rank {rank} failed with {failure}")
    return [result for result, _ in outcomes]


def on_first_rank(step: Callable[[], T]) -> T:
    """Runs a step on rank 0, and gives its result or its failure to every rank."""
    return on_every_rank(lambda: None if own_rank() else step())[0]  # type: ignore[return-value]


@contextmanager
def drained(stream: Iterator[T]) -> Iterator[Iterator[T]]:
    """Runs a stream to its end however the block is left, since other ranks wait for its calls."""
    try:
        yield stream
    finally:
        deque(stream, maxlen=0)
