"""Compiles, with no GPU, the very launches that the kernels would make on one."""

import re

import pytest
import torch
from kernel_cases import CODE_TYPES, MICRO_TYPES
from parameterized import parameterized
from support import each, expand

from float8comm import PerRow, WireFormat, codec
from float8comm.codec import deltas
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, AmaxState, Rounding
from float8comm.codec.segment import Segment, ceil_div
from float8comm.distributed.algorithms import plans
from float8comm.distributed.transport.base import Geometry
from float8comm.distributed.transport.nccl import NcclTransport
from float8comm.distributed.transport.topology import Topology

pytest.importorskip("triton")

from triton_driver import TARGETS, launching_on

pytestmark = pytest.mark.one_process

E4M3, BF16, CPU = torch.float8_e4m3fn, torch.bfloat16, torch.device("cpu")


def segment(dtype, group=128, row=None, rotate=False, stochastic=False):
    row = row or group
    return Segment.compressed(4 * row, row, group, dtype, rotate)._replace(stochastic=stochastic)


def launch(segment, operations=None, dtype=BF16, limited=False, gap=0):
    layout = Layout.packed([segment]).over([0, 1])
    values = torch.empty(2, layout.numel + gap, dtype=dtype)[:, gap:]
    messages = torch.empty(3, 2, layout.nbytes, dtype=torch.uint8)
    limits = AmaxState(torch.ones(1), torch.ones(1), torch.ones(1, dtype=torch.int64))
    rounding = Rounding(1, limits) if limited else DEFAULT_ROUNDING
    terms = layout, messages, values, 0, 0.5
    calls = {
        "encode": lambda: codec.encode(layout, values, rounding=rounding),
        "decode": lambda: codec.decode(layout, messages[0], values),
        "sum": lambda: codec.decode_sum(*terms, torch.empty_like(values)),
        "sum and encode": lambda: codec.decode_sum_encode(*terms, messages[0], rounding),
    }
    for operation in operations or calls:
        calls[operation]()


def variety(operations=None):
    """Every type, and every branch of the kernel."""
    for dtype in CODE_TYPES:
        launch(segment(dtype), operations)
    launch(segment(torch.int8, rotate=True), operations)
    launch(segment(torch.int4, row=208, stochastic=True), operations, torch.half)
    launch(segment(E4M3, 4096), operations, torch.float32, limited=True)
    launch(segment(E4M3, 14336), operations)
    launch(segment(E4M3, 1 << 16), operations)
    launch(Segment.uncompressed(4096, BF16), operations)


def assert_no_fused_multiply_add(launch):
    """It would round a sum otherwise than the reference. PTX may fuse what has no rounding mode."""
    found = re.findall(r"\bfma\.rn\.f32\w*|\b(?:mul|add)\.f32\w*", launch.kernel.asm["ptx"])
    assert not found, (set(found), launch)


@parameterized.expand(each(*(name for name in TARGETS if name != "sm90")))
@pytest.mark.slow
def test_compiles(name):
    with launching_on(name) as launches:
        # Summing and encoding has the code of the other three, but for the last store of values.
        variety(["sum and encode"])
        launch(segment(E4M3, 33))
        launch(segment(E4M3), ["encode", "decode"], gap=1)
    assert len(launches) == 19
    for each_launch in launches:
        assert each_launch.kernel.asm["cubin" if name.startswith("sm") else "hsaco"]
        if name.startswith("sm"):
            assert_no_fused_multiply_add(each_launch)


def test_the_default_format_compiles_for_amd():
    with launching_on("gfx942") as launches:
        launch(segment(torch.float8_e4m3fnuz), ["sum and encode"])
    assert [bool(found.kernel.asm["hsaco"]) for found in launches] == [True]


@parameterized.expand([(256, 1), (1024, 2), (4096, 4)])
def test_a_row_of_an_all_to_all_gets_a_tile_that_fits(numel, warps):
    layout = Layout.of_row(Segment.compressed(numel, numel, 128, E4M3))
    with launching_on("sm90") as launches:
        codec.encode(layout, torch.empty(64, numel, dtype=BF16))
    assert [found.kernel.metadata.num_warps for found in launches] == [warps]
    assert numel < 512 or max(launches[0].accesses("st")) == 16


@expand(each("sm90"), slow=each(*(name for name in TARGETS if name != "sm90")))
def test_mxfp8_and_nvfp4_compile(name):
    with launching_on(name) as launches:
        for dtype in MICRO_TYPES:
            operations = ["sum and encode"] if name == "sm90" else None
            launch(Segment.compressed(8192, 8192, 0, dtype), operations)
    for found in launches:
        assert found.kernel.asm["cubin" if name.startswith("sm") else "hsaco"]
        if name.startswith("sm"):
            assert re.search(r"STACK:0 .*LOCAL:0 ", found.cuobjdump("-res-usage")), found
            assert max(found.accesses("ld")) >= 8 and max(found.accesses("st")) >= 4, found
            assert_no_fused_multiply_add(found)


def test_blocks_compile():
    blocked = Segment.blocked(256 * 1024, 1024, (128, 128), E4M3)
    with launching_on("sm90") as launches:
        layout = Layout.packed([blocked])
        values = torch.empty(2, layout.numel, dtype=BF16)
        codec.decode(layout, codec.encode(layout, values), values)
    assert len(launches) == 2
    for each_launch in launches:
        assert re.search(r"STACK:0 .*LOCAL:0 ", each_launch.cuobjdump("-res-usage")), each_launch
        assert max(each_launch.accesses("ld")) >= 8, each_launch
        assert_no_fused_multiply_add(each_launch)


@expand(
    [("sm90", BF16)],
    slow=[("sm90", torch.float32), ("sm90", E4M3), *((t, BF16) for t in TARGETS if t != "sm90")],
)
def test_deltas_compile_without_spills(name, dtype):
    values, base = torch.zeros(2, 3 * 4096).to(dtype)
    with launching_on(name) as launches:
        message, _ = deltas.encode(values, base)
        deltas.apply_(message[None], base[None])
        deltas.checksum(base)
    assert [found.grid[0] for found in launches[:4]] == [3] * 4 and len(launches) == 5
    for found in launches:
        if name.startswith("sm"):
            assert re.search(r"STACK:0 .*LOCAL:0 ", found.cuobjdump("-res-usage")), found
        else:
            assert ".vgpr_spill_count: 0" in found.kernel.asm["amdgcn"], found


@pytest.mark.slow
def test_sm100_fuses_nothing_in_a_sum():
    """Its assembler may do so whatever the PTX says."""
    with launching_on("sm100") as launches:
        for summed in (
            segment(E4M3),
            segment(torch.int8, rotate=True),
            Segment.uncompressed(4096, BF16),
        ):
            launch(summed, ["sum"])
    assert [bool(re.search(r"\bFFMA", one.cuobjdump("-sass"))) for one in launches] == [False] * 3


@expand(each(lambda: launch(segment(E4M3))), slow=each(variety))
def test_sm90_has_wide_loads_and_no_spills(launch_kernels):
    with launching_on("sm90") as launches:
        launch_kernels()
    for each_launch in launches:
        usage, loads = each_launch.cuobjdump("-res-usage"), each_launch.accesses("ld")
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), (usage, each_launch)
        assert max(loads) >= 8 and min(loads) >= 4, (loads, each_launch)
        assert_no_fused_multiply_add(each_launch)


def test_a_repeated_call_hands_the_driver_what_triton_did():
    layout = Layout.packed([segment(E4M3, 1 << 16)]).over([1, 0])
    with launching_on("sm90") as launches:
        for seed in 1, 2**32 - 1:
            values = torch.empty(2, layout.numel, dtype=BF16)
            messages = codec.encode(layout, values, rounding=Rounding(seed))
    assert [found.arguments["WRITES"] for found in launches] == ["maxima", "codes"] * 2
    for through_triton, replayed in zip(launches[:2], launches[2:], strict=True):
        assert replayed.kernel is through_triton.kernel and replayed.grid == through_triton.grid
        changed = {"values": values, "out": messages, "out_scales": messages, "seed": -1}
        expected = through_triton.arguments | changed | {"maxima": launches[2].arguments["maxima"]}
        for name, value in replayed.arguments.items():
            assert value is expected[name] or value == expected[name], name


def attention(width, keys):
    return [(width, width), (keys, width), (keys, width), (width, width)]


# Each parameter's shape, in order. GPT-2's Conv1D has its weight transposed.
GPT2_XL = [(1600,), (1600,), (1600, 4800), (4800,), (1600, 1600), (1600,), (1600,), (1600,)]
GPT2_XL += [(1600, 6400), (6400,), (6400, 1600), (1600,)]
QWEN3_8B = [*attention(4096, 1024), (128,), (128,), (12288, 4096), (12288, 4096), (4096, 12288)]
QWEN3_8B += [(4096,), (4096,)]
LLAMA_8B_ROOT = [(128256, 4096), (4096,), (128256, 4096)]


@parameterized.expand([(GPT2_XL, 8), (GPT2_XL, 64), (QWEN3_8B, 64), (LLAMA_8B_ROOT, 512)])
@pytest.mark.slow
def test_real_shards_stay_vectorised(shapes, ranks):
    """Small parameters leave the large ones at addresses that are not multiples of 16."""
    shards = [(ceil_div(rows, ranks), *rest) for rows, *rest in shapes]
    per_row = WireFormat(granularity=PerRow()) if shapes is not LLAMA_8B_ROOT else None
    weights = [Segment.of(s, per_row if len(s) > 1 else None, BF16, CPU) for s in shards]
    gradients = [Segment.of(shard, WireFormat(), BF16, CPU) for shard in shards]
    geometry = Geometry(1, ranks, Topology([r // 8 for r in range(ranks)]), NcclTransport.tuning)
    parts = torch.empty(
        ranks, sum(segment.numel for segment in weights), dtype=BF16
    )  # never touched

    def messages(layout, *terms):
        return torch.empty(*terms, layout.parts, layout.nbytes, dtype=torch.uint8)

    with launching_on("sm90") as launches:
        for chunk in plans.by_parts("gather", geometry, tuple(weights), ranks).chunks:
            codec.encode(chunk.dense, parts[1:2, chunk.span])
            codec.decode(chunk.everyone, messages(chunk.everyone), parts[:, chunk.span])
        for chunk in plans.for_reduce_scatter(geometry, tuple(gradients)).chunks:
            values, (sent, kept) = parts[:, chunk.span], chunk.terms
            if chunk.has_two_levels:
                packed = torch.empty(ranks, chunk.dense.numel, dtype=BF16)
                codec.pack(chunk.packing, values, 1.0, packed)
                values = packed[: sent.parts]
            codec.encode(sent, values)
            out = torch.empty(1, parts.size(1), dtype=BF16)[:, chunk.span]
            codec.decode_sum(kept, messages(kept, sent.parts), values, 0, 1.0, out)

    large = [found for found in launches if found.arguments["tiles"] > 12]  # not only biases
    tiles = [sum(found.grid[0] for found in some) for some in (large, launches)]
    assert tiles[0] > 0.95 * tiles[1]
    for found in {id(found.kernel): found for found in large}.values():
        loads, stores = found.accesses("ld"), found.accesses("st")
        # Narrow accesses are for a group's scale and its two ends, not for each element.
        assert max(loads) >= 8 and sum(size < 4 for size in loads) <= 1, (loads, found)
        if found.arguments["WRITES"] in ("codes", "values"):
            assert max(stores) >= 8 and sum(size < 4 for size in stores) <= 1, (stores, found)
        code = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S", found.cuobjdump("-sass"))
        threads = 32 * found.kernel.metadata.num_warps
        assert len(code) * threads / found.elements <= 45, (len(code), found)
