"""Random DTensor programs give stock's values, or one of the manual's refusals on every rank."""

import pytest
import torch.distributed as dist
from dtensor_programs import run_programs
from ranks import on_ranks
from support import expand

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]


def check(first, count, *, compiled):
    """Each world size has seeds of its own. ``pytest -s`` shows the outcomes."""
    start = 100_000 * dist.get_world_size() + first
    outcomes = run_programs(range(start, start + count), compiled=compiled)
    if dist.get_rank() == 0:
        print(f"seeds from {start}: {dict(outcomes)}", flush=True)
    assert outcomes["the same"] >= int(0.7 * count), outcomes


@expand([(0, 15)], slow=[(first, 300) for first in range(1000, 3100, 300)])
@on_ranks(2, 3, 4)
def test_eager(first, count):
    check(first, count, compiled=False)


@on_ranks(2)
def test_a_few_compiled():
    check(5000, 2, compiled=True)


@pytest.mark.slow
@on_ranks(2, 3, 4)
def test_compiled():
    check(6000, 50, compiled=True)
