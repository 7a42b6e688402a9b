"""gather_weights against full_tensor(), and save_fp8's memory. Its speed needs root."""

import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterator

import harness
import torch
import torch.distributed as dist
from report import Row, Table, report
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from float8comm.distributed import gather_weights
from float8comm.integrations.transformers import save_fp8

MIB = 1 << 20
# 2,944 rows are 23 blocks, so two ranks share the middle one.
ROWS = {"whole blocks": 3072, "split blocks": 2944}


def sharded(rows: int, count: int) -> nn.Module:
    layers = (nn.Linear(2048, rows, bias=False, dtype=torch.bfloat16) for _ in range(count))
    return fully_shard(nn.Sequential(*layers))


def sides(model: nn.Module) -> dict[str, Callable[[], object]]:
    """Each drops a tensor when it gets the next, as a sender to an inference engine would."""
    return {
        "full_tensor": lambda: deque((t.full_tensor() for t in model.state_dict().values()), 0),
        "gather_weights": lambda: deque(gather_weights(model), 0),
    }


def speed(repeats: int) -> list[Row]:
    harness.keep_freed_memory()
    rows = []
    for label, count in ROWS.items():
        calls = sides(sharded(count, 12))
        plain_bytes, our_bytes = map(harness.bytes_out_of, calls.values())
        times = [[harness.seconds(call) for call in calls.values()] for _ in range(repeats)]
        plain, ours = map(statistics.median, zip(*times, strict=True))
        rows.append(
            {
                "shards hold": label,
                "full_tensor, ms": 1e3 * plain,
                "gather_weights, ms": 1e3 * ours,
                "speed-up": plain / ours,
                "share of the bytes": our_bytes / plain_bytes,
            }
        )
    return rows


def memory() -> list[Row]:
    rows = []
    sides(sharded(ROWS["split blocks"], 1))["gather_weights"]()
    for scale, count in (1, 4), (1, 32), (3, 4):
        model = sharded(scale * ROWS["split blocks"], count)
        largest, before = model[0].weight.nbytes, harness.resident_bytes()
        extra = torch.tensor(harness.peak_resident_bytes(sides(model)["gather_weights"]) - before)
        dist.all_reduce(extra, dist.ReduceOp.MAX)
        rows.append(
            {
                "model, MiB": count * largest / MIB,
                "largest weight, MiB": largest / MIB,
                "extra memory, MiB": extra.item() / MIB,
            }
        )
    return rows


def saving_memory(layers: int) -> Row:
    """Returns the peak of the rank that writes, with files of 20 MB."""

    def llama(layers: int) -> nn.Module:
        config = LlamaConfig(
            vocab_size=1024, hidden_size=1024, intermediate_size=3072, num_hidden_layers=layers
        )
        return fully_shard(LlamaForCausalLM(config).bfloat16())

    harness.resident_bytes()  # or the heap that building the model frees would hold later tensors
    with tempfile.TemporaryDirectory() as folder:
        save_fp8(llama(1), folder)
        model, before = llama(layers), harness.resident_bytes()
        peak = harness.peak_resident_bytes(lambda: save_fp8(model, folder, max_shard_size="20MB"))
    dist.broadcast(extra := torch.tensor(peak - before), 0)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return {"model, MiB": size / MIB, "extra memory, MiB": extra.item() / MIB}


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "speed" in only:
        rows = harness.on_ranks(speed, 3 if quick else 7, gbit=1)
        yield Table("export", "12 weights of about 12 MiB, 2 ranks, 1 Gbit/s", rows)
    if "memory" in only:
        yield Table("export-memory", "Peak memory beyond the shards", harness.on_ranks(memory))
        rows = [harness.on_ranks(saving_memory, layers) for layers in (4, 40)]
        yield Table("save-memory", "Peak memory of save_fp8 beyond the shards", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "speed", "memory").parse_args()
    report(args, tables(args.only, args.quick))
