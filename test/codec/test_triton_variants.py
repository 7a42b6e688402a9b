"""After a run's first step, no batch compiles a kernel. This asks Triton which it would compile."""

import pytest
import torch
from host import fake_cluster
from parameterized import parameterized
from ranks import in_new_process
from support import expand
from torchao.quantization import PerBlock, PerGroup, PerRow, PerTensor

import float8comm.distributed as dist8
from float8comm import MXFP8, NVFP4, Float8CommTensor, WireFormat
from float8comm.format import for_tokens

pytest.importorskip("triton")

pytestmark = pytest.mark.one_process

FORMATS = {
    "e4m3": WireFormat(),
    "rows": WireFormat(granularity=PerRow()),
    "tensor": WireFormat(granularity=PerTensor()),
    "rotated": WireFormat(torch.int8, rotate=True),
    "int4": WireFormat(torch.int4, PerGroup(32), rounding="stochastic"),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
}
FORMATS |= {f"{name} by tokens": for_tokens(FORMATS[name]) for name in FORMATS if name != "tensor"}


def all_reduce(x, ranks, format):
    dist8.all_reduce(x, format=format)


def reduce_scatter(x, ranks, format):
    dist8.reduce_scatter_tensor(x, x.new_empty(ranks * len(x), x.size(1)), format=format)


def all_gather(x, ranks, format):
    dist8.all_gather_into_tensor(x.new_empty(ranks * len(x), x.size(1)), x, format=format)


def broadcast(x, ranks, format):
    dist8.broadcast(x, 1, format=format)


def send_and_receive(x, ranks, format):
    dist8.send(x, 0, format=format)
    dist8.recv(x, 0, format=format)


def all_to_all_of_tokens(x, ranks, format):
    sent = [len(x), *[0] * (ranks - 1)]
    received = [len(x) // 3, *[0] * (ranks - 1)]
    dist8.all_to_all_single(x[: len(x) // 3].clone(), x, received, sent, format=format)


def all_to_all_of_sequences(x, ranks, format):
    x = x.new_empty(ranks, *x.shape)
    dist8.all_to_all_single(torch.empty_like(x), x, format=format)


CALLS = [all_reduce, reduce_scatter, all_gather, broadcast, send_and_receive]
CALLS += [all_to_all_of_tokens, all_to_all_of_sequences]


def late_kernels(ranks, per_node, names, widths, dtype, batches):
    """Lists each batch that wants a kernel which the first batch did not."""
    from triton_driver import choosing_on

    late = []
    with fake_cluster(ranks, per_node):
        for name in names:
            for width in widths:
                for call in CALLS:
                    known = None
                    with choosing_on("gfx942") as keys:
                        # A rank may get no token in an all-to-all, even in the first step.
                        for tokens in [0] * (call is all_to_all_of_tokens) + batches:
                            x = torch.empty(tokens * width + 1, dtype=dtype)
                            x = x[tokens % 2 :][: tokens * width].view(tokens, width)
                            call(x, ranks, FORMATS[name])
                            known = set(keys) if known is None else known
                            if set(keys) - known or not known:
                                late.append((name, width, call.__name__, tokens))
                                known |= set(keys)
    return late


def check_one_token():
    from triton_driver import choosing_on

    def round_trip(x, granularity):
        Float8CommTensor.from_hp(x, WireFormat(None, granularity)).dequantize()

    def exchange(x, granularity):
        with fake_cluster(8, 8):
            rows = x.new_empty(8, 2 * x.numel())
            dist8.all_to_all_single(rows.clone(), rows, format=WireFormat(None, granularity))

    for call, granularity in (
        (round_trip, PerGroup(128)),
        (round_trip, PerBlock([128, 128])),
        (exchange, PerGroup(128)),
    ):
        with choosing_on("gfx942") as keys:
            call(torch.empty(71, 64), granularity)
            known = set(keys)
            call(torch.empty(1, 64), granularity)
        assert set(keys) == known and known, (call.__name__, granularity)


def test_one_token_takes_the_kernels_of_many():
    in_new_process(check_one_token)


@expand([(8, 8)], slow=[(2, 2), (3, 3), (16, 8), (64, 8), (512, 8)])
def test_no_batch_compiles_a_kernel(ranks, per_node):
    arguments = ranks, per_node, ["e4m3", "rotated"], [896, 100], torch.bfloat16
    assert in_new_process(late_kernels, *arguments, [64, 71, 1, 0, 2]) == []


@expand([(8, 8)], slow=[(3, 3), (64, 8)])
def test_no_batch_of_tokens_compiles_a_kernel(ranks, per_node):
    arguments = ranks, per_node, ["e4m3 by tokens", "NVFP4 by tokens"], [80, 576], torch.bfloat16
    assert in_new_process(late_kernels, *arguments, [64, 71, 1, 0]) == []


@parameterized.expand(
    [
        (8, 8, torch.bfloat16, [1, 64, 71, 0, 2, 3, 16, 37, 1000]),
        (8, 8, torch.float16, [1000, 1, 2, 71]),
        (3, 3, torch.float32, [64, 1, 2, 5, 71, 0]),
        (32, 8, torch.bfloat16, [64, 1, 2, 71, 1000]),
    ]
)
@pytest.mark.slow
def test_no_batch_compiles_a_kernel_in_any_format(ranks, per_node, dtype, batches):
    for name in FORMATS:
        arguments = ranks, per_node, [name], [896, 576, 4096, 64, 33], dtype, batches
        assert in_new_process(late_kernels, *arguments) == []
