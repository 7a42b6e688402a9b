import re

import beside_nccl
import gpu
import torch
import wiretap
from commands import output_of
from parameterized import parameterized
from ranks import in_new_process, on_ranks


@parameterized.expand(
    [
        ("data_parallel", 2),
        ("hybrid_sharded", 4),
        ("tensor_parallel", 2),
        ("context_parallel", 2),
        ("pipeline_parallel", 2),
        ("expert_parallel", 4),
        ("three_dimensions", 8),
    ]
)
def test_each_kind_of_parallelism(name, ranks):
    out = output_of(f"examples/{name}.py", "--steps", 5, ranks=ranks)
    change, share = re.search(r"Loss (\S+)%, with (\S+) of the bytes", out).groups()
    assert abs(float(change)) < 1 and float(share) < 0.35


@parameterized.expand(
    [
        ("with_hugging_face", []),
        ("with_hugging_face", ["--fsdp-size", 2]),
        ("with_hugging_face", ["--tp-size", 2]),
        ("with_lightning", []),
        ("with_accelerate", []),
        ("with_fabric", []),
    ]
)
def test_recipes(name, options):
    out = output_of(f"examples/{name}.py", "--steps", 5, *options, ranks=2)
    assert 0.25 < float(re.search(r"^total .* (\S+)$", out, re.MULTILINE)[1]) < 0.4


def test_the_gpu_benchmark_as_far_as_a_cpu_goes():
    rows = gpu.measure(torch.randn(64, 256).bfloat16(), 1)
    assert sum("target" in row for row in rows) == 10
    rows = in_new_process(gpu.host_costs, torch.device("cpu"), 1)
    assert [row["NCCL calls"] for row in rows] == [1, 1, 2, 1, 1, 2, 2, 4, 1, 1]


@on_ranks(4, backend="strict")
def test_the_nccl_benchmark_as_far_as_a_cpu_goes():
    whole = torch.randn(1 << 20).bfloat16()
    with wiretap.recording() as calls:

        def groups_used():
            """As if each took 1 MB."""
            return len({call.group for call in calls}) * 1e6

        found, split = beside_nccl.memory(whole, groups_used)
    assert (found["PyTorch, MB"], found["float8comm, MB"]) == (1, 2)  # with one for exchanges
    assert (split["nodes"], split["PyTorch, MB"], split["float8comm, MB"]) == ("2, simulated", 1, 2)
    rows = beside_nccl.times(whole, 1)
    assert len(rows) == 7 and all(row["speed-up"] > 0 for row in rows)


def test_the_demo_on_two_nodes():
    assert "On strict" in output_of(
        "test/two_node_demo.py", ranks=4, PYTHONPATH="examples:benchmarks"
    )


def test_the_subclass_goes_through_dtensor_and_fsdp2():
    out = output_of("examples/fp8_tensor.py", ranks=2)
    assert "fsdp all_gather" in out
    assert float(re.search(r"^total .* (\S+)$", out, re.MULTILINE)[1]) < 0.26
