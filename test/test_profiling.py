"""A profile shows each collective and each kernel."""

import pytest
import torch
from llama import Llama
from ranks import on_ranks
from training import shard, step, twins

pytestmark = pytest.mark.off_route


@on_ranks(2)
def test_profiler_ranges():
    model = shard(twins(Llama(32, 1))[1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model)
    names = {event.name for event in profile.events()}
    steps = "fsdp all_gather", "fsdp reduce_scatter", "encode", "decode", "decode_sum"
    assert {f"float8comm::{name}" for name in steps} <= names
