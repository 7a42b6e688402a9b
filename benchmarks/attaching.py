"""How the time to set a model up grows with its number of weights."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

import harness
import numpy as np
import torch
import torchao.quantization
from host import fake_cluster
from report import Table, report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from float8comm import AutoScaling, CommState, DelayedScaling, Float8CommConfig, quantize_

_POLICIES = {"weight_scaling": DelayedScaling(history_len=4), "grad_scaling": AutoScaling()}
# The call, its options, the wrapper, and whether the wrapper comes first.
CASES = {
    "default": (quantize_, {}, "fsdp", False),
    "fp8_matmul": (quantize_, {"fp8_matmul": True}, "fsdp", False),
    "store_frozen": (quantize_, {"store_frozen": True}, "fsdp", False),
    "scaling policies, error feedback": (
        quantize_,
        _POLICIES | {"error_feedback": True},
        "fsdp",
        False,
    ),
    "torchao's quantize_": (torchao.quantization.quantize_, {}, "fsdp", False),
    "late, fp8_matmul": (quantize_, {"fp8_matmul": True}, "fsdp", True),
    "late, torchao's quantize_": (torchao.quantization.quantize_, {}, "fsdp", True),
    "DDP, scaling policies": (quantize_, _POLICIES, "ddp", False),
}


def seconds(
    weights: int, quantize: Callable[..., None], options: dict, kind: str, is_late: bool
) -> float:
    """Returns the processor's time for ``quantize_``, the comms and a ``CommState``."""
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(weights)))
    model.requires_grad_("store_frozen" not in options)
    wrap = fully_shard if kind == "fsdp" else partial(DistributedDataParallel, init_sync=False)
    model = wrap(model) if is_late else model
    first = timed(lambda: quantize(model, Float8CommConfig(**options)))
    model = model if is_late else wrap(model)
    return first + timed(lambda: CommState(model).state_dict())


def timed(call: Callable[[], object]) -> float:
    gc.collect()  # what PyTorch's wrapping has left for it
    started = time.process_time()
    call()
    return time.process_time() - started


def tables(sizes: tuple[int, int], repeats: int) -> Iterator[Table]:
    rows = []
    with fake_cluster(2):
        for name, case in CASES.items():
            runs = [[seconds(size, *case) for size in sizes] for _ in range(repeats)]
            few, many = np.median(runs, 0).tolist()
            times = {f"{size:,} weights, s": t for size, t in zip(sizes, (few, many), strict=True)}
            rows.append({"case": name} | times | {"ratio": many / few})
    yield Table("attaching", "Set-up time; the target is a ratio of at most 14", rows)


if __name__ == "__main__":
    args = harness.options(__doc__).parse_args()
    torch.set_num_threads(1)
    report(args, tables((100, 1000) if args.quick else (1000, 10_000), 3))
