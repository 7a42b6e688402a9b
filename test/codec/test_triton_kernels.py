"""On a GPU, or else in Triton's interpreter (TRITON_INTERPRET=1)."""

import os
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from delta_cases import applied, check_round_trip, damaged, of_every_density, pairs
from kernel_cases import (
    CODE_TYPES,
    MICRO_TYPES,
    block_cases,
    cases,
    check,
    check_blocks,
    check_every_value_and_code,
    check_narrowing,
    check_other_types_bytes,
    micro_cases,
    token_segment,
)
from parameterized import parameterized
from support import assert_equal, each, expand, for_examples, randn

from float8comm import MXFP8, NVFP4
from float8comm.codec import deltas, reference
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

kernels = pytest.importorskip("float8comm.codec.triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
pytestmark = [
    pytest.mark.kernels,
    pytest.mark.one_process,
    pytest.mark.skipif(not IS_INTERPRETED and not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


@pytest.fixture(autouse=True, scope="module")
def quick_calls():
    """The interpreter would patch all of Triton's language again at each call within a kernel.

    It would also check each sum and product for an overflow, and then ignore what it found.
    """
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import InterpretedFunction

    first_call, modules = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn.__module__ in modules:
            return function.rewrite()(*arguments, **options)
        modules.add(function.fn.__module__)
        return first_call(function, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "__call__", call)
        if IS_INTERPRETED:
            patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_reductions():
    """The interpreter would make a Python call for each element of these reductions."""
    from triton.runtime.interpreter import ReduceOps

    def reduce(op, tensors):
        assert op.combine_fn.fn.__name__ == "_xor_combine"
        found = np.bitwise_xor.reduce(tensors[0].handle.data, op.axis, keepdims=op.keep_dims)
        return op.to_tensor(found, tensors[0].dtype)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReduceOps, "generic_reduce", reduce)
        yield


def counts(quick, whole, on_gpu):
    """On a GPU each example compiles several kernels."""
    return expand(each(quick if IS_INTERPRETED else on_gpu), slow=each(whole) * IS_INTERPRETED)


@counts(25, 80, on_gpu=12)
def test_matches_the_reference(examples):
    for_examples(examples, lambda case: check(kernels, *case, device=DEVICE), cases())


@counts(2, 5, on_gpu=8)
def test_blocks(examples):
    for_examples(examples, lambda case: check_blocks(kernels, *case, device=DEVICE), block_cases())


@counts(6, 60, on_gpu=12)
def test_mxfp8_and_nvfp4(examples):
    for_examples(examples, lambda case: check(kernels, *case, device=DEVICE), micro_cases())


@expand([(NVFP4, 80), (MXFP8, 80)], slow=list(product([MXFP8, NVFP4], [32, 33, 64, 576, 2880])))
def test_mxfp8_and_nvfp4_by_tokens(format, width):
    layout = Layout.packed([token_segment((2100 // width + 2, width), format)])
    check(kernels, layout, randn(3, layout.numel, seed=0, dtype=torch.bfloat16), device=DEVICE)


@counts(20, 150, on_gpu=60)
def test_deltas_match_the_reference(examples):
    for_examples(examples, lambda pair: check_round_trip(kernels, *pair, DEVICE), pairs())


@expand(
    [(torch.bfloat16, 64)],
    slow=[(torch.bfloat16, 32), *product((torch.float32, torch.float8_e4m3fn), (32, 64))],
)
def test_deltas_of_every_density_on_warps_of_32_and_64(dtype, lanes):
    with mock.patch.object(kernels.deltas, "warp_width", lambda: lanes):
        check_round_trip(kernels, *of_every_density(dtype), DEVICE)


@counts(10, 150, on_gpu=60)
def test_a_damaged_delta_stays_in_its_row(examples):
    def check(case):
        message, base = case
        if len(message) >= deltas.message_bytes(len(base), 0):
            applied(kernels, message.to(DEVICE), base.to(DEVICE))  # which checks the guards

    for_examples(examples, check, damaged())


def test_uncompressed_segments_keep_their_bits():
    check_other_types_bytes(kernels, DEVICE)


def test_narrowing_to_bf16_keeps_finite_values_finite():
    check_narrowing(kernels, DEVICE)


@parameterized.expand(each(*CODE_TYPES, *MICRO_TYPES))
@pytest.mark.slow
def test_every_value_and_code(code_type):
    check_every_value_and_code(kernels, code_type, DEVICE, stride=7 if IS_INTERPRETED else 1)


@parameterized.expand(each(torch.float8_e4m3fn, torch.int4))
@pytest.mark.slow
def test_groups_wider_than_a_tile(code_type):
    shapes = [(16_400, 16_400, 16_400), (34_002, 17_001, 16_999), (6000, 3000, 3000)]
    layout = Layout.packed([Segment.compressed(*shape, code_type) for shape in shapes])
    values = randn(3, layout.numel, seed=0, dtype=torch.bfloat16)
    values[0, 20_000] = torch.nan
    check(
        kernels,
        layout,
        values,
        limit=None if code_type == torch.int4 else [2.0, 0, 0],
        device=DEVICE,
    )


@parameterized.expand(each(torch.float8_e4m3fn, torch.int4))
def test_aligned_rows_with_a_short_last_group(code_type):
    segments = [
        Segment.compressed(3 * 208, 208, 128, code_type, rotate) for rotate in (False, True)
    ]
    check(kernels, Layout.packed(segments), randn(3, 6 * 208, seed=0), device=DEVICE)


@expand(each(torch.bfloat16), slow=each(torch.float32, torch.float16))
def test_values_at_every_misalignment(dtype):
    shapes = [(1600, 1600, 128), (3200, 1600, 1600), (3 * 208, 208, 128), (4112, 4112, 4112)]
    segments = [Segment.compressed(*shape, torch.float8_e4m3fn) for shape in shapes]
    layout = Layout.packed([*segments, Segment.uncompressed(2064, dtype)])
    # Each of the three rows, and each of their copies in `check`, starts at another offset.
    for gap in 1, 3, 5:
        values = randn(3, layout.numel + gap, seed=gap, dtype=dtype)[:, gap:]
        check(kernels, layout, values, own_at=gap % 3, device=DEVICE)


def test_one_launch_serves_every_part_and_parameter(monkeypatch):
    layout = Layout.packed(
        [Segment.compressed(n, n, 128, torch.float8_e4m3fn) for n in (4096, 512, 12_288)]
    )
    values = torch.ones(64, layout.numel, device=DEVICE)
    out = values.new_empty((64, layout.nbytes), dtype=torch.uint8)
    grids = []
    monkeypatch.setattr(kernels.transcode, "run", lambda *_, grid, **__: grids.append(grid))
    kernels.encode(layout.over(range(64)), values, out, out, kernels.DEFAULT_ROUNDING)
    assert grids == [(9 * 64,)]


@expand([(256, 128), (131, 131)], slow=[(20_000, 20_000)])
def test_rows_that_carry_their_scales_share_a_launch(numel, group):
    layout = Layout.of_row(Segment.compressed(numel, numel, group, torch.float8_e4m3fn))
    sizes = []
    for rows in 3, 2, 4:
        values, results = randn(rows, numel, seed=rows).to(DEVICE), []
        for chosen in kernels, reference:
            messages = values.new_zeros((rows, layout.nbytes), dtype=torch.uint8)
            chosen.encode(layout, values, messages, messages, kernels.DEFAULT_ROUNDING)
            chosen.decode(layout, messages, messages, out := torch.empty_like(values))
            results.append((messages, out))
        assert_equal(*results)
        sizes.append(len(layout.launches))
    assert len(set(sizes)) == 1
