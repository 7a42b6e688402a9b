"""Compiles, with no GPU, the very launches that the kernels would make on one."""

import re

import pytest
import torch
from kernel_cases import CODE_TYPES, MICRO_TYPES, token_segment
from parameterized import parameterized
from support import FLOATS, each, expand

from float8comm import MXFP8, NVFP4, codec
from float8comm.codec import deltas
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, AmaxState, Rounding
from float8comm.codec.segment import Segment

pytest.importorskip("triton")

import triton
from triton_driver import TARGETS, choosing_on, launching_on

pytestmark = pytest.mark.one_process

E4M3, BF16, CPU = torch.float8_e4m3fn, torch.bfloat16, torch.device("cpu")
AMD_CASES = [(name, dtype) for name in ("gfx942", "gfx950") for dtype in FLOATS]


def allowed_spill(found):
    """Triton 3.6's assembler chooses to spill a few bytes of two kernels on sm90."""
    if not triton.__version__.startswith("3.6.") or "cubin" not in found.kernel.asm:
        return 0
    if found.kernel.name == "encode_dense":
        return 32 if found.arguments["MANTISSA"] == 3 else 0
    is_decoder = found.kernel.name == "transcode" and found.variant.reads == "message"
    return 8 if is_decoder and found.variant.rotation >= 0 else 0


def segment(dtype, group=128, row=None, rotate=False, stochastic=False):
    row = row or group
    return Segment.compressed(4 * row, row, group, dtype, rotate)._replace(stochastic=stochastic)


def launch(segment, operations=None, dtype=BF16, limited=False):
    layout = Layout.packed([segment]).over([0, 1])
    values = torch.empty(2, layout.numel, dtype=dtype)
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
    launch(segment(BF16), operations, torch.float32)


def assert_no_fused_multiply_add(launch):
    """It would round a sum otherwise than the reference. PTX may fuse what has no rounding mode."""
    variant, ptx = launch.variant, launch.kernel.asm["ptx"]
    found = re.findall(r"\b(?:mul|add)\.f32\w*", ptx)
    # These encoders ask for some, whose products are exact.
    if variant.writes != "message" or (variant.rotation < 0 and variant.family != "NVFP4"):
        found += re.findall(r"\bfma\.rn\.f32\w*", ptx)
    assert not found, (set(found), launch)


@parameterized.expand(each(*(name for name in TARGETS if name != "sm90")))
@pytest.mark.slow
def test_compiles(name):
    with launching_on(name) as launches:
        # Summing and encoding has the code of the other three, but for the last store of values.
        variety(["sum and encode"])
        launch(segment(E4M3, 33))
    assert len(launches) == 18
    for each_launch in launches:
        assert each_launch.kernel.asm["cubin" if name.startswith("sm") else "hsaco"]
        if name.startswith("sm"):
            assert_no_fused_multiply_add(each_launch)


@parameterized.expand([(256, 1), (1024, 1), (4096, 2)])
def test_a_row_of_an_all_to_all_gets_a_tile_that_fits(numel, warps):
    layout = Layout.of_row(Segment.compressed(numel, numel, 128, E4M3), has_fixed_length=True)
    with launching_on("sm90") as launches:
        codec.encode(layout, torch.empty(64, numel, dtype=BF16))
    assert [found.kernel.metadata.num_warps for found in launches] == [warps]
    assert max(launches[0].accesses("st")) == 16


@expand(each("sm90"), slow=each(*(name for name in TARGETS if name != "sm90")))
def test_mxfp8_and_nvfp4_compile(name):
    with launching_on(name) as launches:
        for dtype in MICRO_TYPES:
            operations = ["sum and encode"] if name == "sm90" else None
            launch(Segment.compressed(8192, 8192, 0, dtype), operations)
        for format in () if name == "sm90" else (MXFP8, NVFP4):
            launch(token_segment((4, 576), format))
    for found in launches:
        assert found.kernel.asm["cubin" if name.startswith("sm") else "hsaco"]
        if name.startswith("sm"):
            assert not found.spilled_bytes, found
            assert max(found.accesses("ld")) >= 8 and max(found.accesses("st")) >= 8, found
            assert_no_fused_multiply_add(found)


def test_blocks_compile():
    blocked = Segment.blocked(256 * 1024, 1024, (128, 128), E4M3)
    with launching_on("sm90") as launches:
        layout = Layout.packed([blocked])
        values = torch.empty(2, layout.numel, dtype=BF16)
        codec.decode(layout, codec.encode(layout, values), values)
    assert len(launches) == 2
    for each_launch in launches:
        assert not each_launch.spilled_bytes, each_launch
        assert max(each_launch.accesses("ld")) == 16, each_launch
        assert_no_fused_multiply_add(each_launch)


@parameterized.expand([(name, dtype) for name in ("sm89", "gfx942") for dtype in FLOATS[:2]])
@pytest.mark.slow
def test_the_largest_blocks_fit_in_shared_memory(name, dtype):
    blocked = Segment.blocked(512 * 1024, 1024, (256, 256), TARGETS[name][1][0])
    with launching_on(name) as launches:
        launch(blocked, ["encode", "decode"], dtype)
    assert [found.kernel.metadata.shared <= 1 << 16 for found in launches] == [True] * 2


@expand(
    [("sm90", BF16)],
    slow=[
        ("sm90", torch.float32),
        ("sm90", E4M3),
        *AMD_CASES,
        *((t, BF16) for t in ("sm80", "sm89", "sm100")),
    ],
)
def test_deltas_compile_without_spills(name, dtype):
    values, base = torch.zeros(2, 3 * 4096).to(dtype)
    with launching_on(name) as launches:
        message, _ = deltas.encode(values, base)
        deltas.apply_(message[None], base[None])
        deltas.checksum(base)
    assert [found.grid[0] for found in launches[:4]] == [3] * 4 and len(launches) == 5
    assert [found.spilled_bytes > allowed_spill(found) for found in launches] == [False] * 5
    # The others touch only the code, and the elements that have changed.
    reading_all = launches[0], launches[4]
    assert [max(found.accesses("ld")) for found in reading_all] == [16, 16]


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
        loads = each_launch.accesses("ld")
        assert each_launch.spilled_bytes <= allowed_spill(each_launch), each_launch
        assert max(loads) >= 8 and min(loads) >= 4, (loads, each_launch)
        assert_no_fused_multiply_add(each_launch)


def assert_wide_and_unspilled(launches):
    for found in launches:
        assert not found.spilled_bytes, found
        # Scales and the table are narrower, as are a run's four-bit codes.
        for kind, side in ("ld", found.variant.reads), ("st", found.variant.writes):
            of_codes = side == "message" and found.variant.code_bits == 4
            if side != "maxima":
                assert max(found.accesses(kind)) >= (8 if of_codes else 16), (kind, found)
        assert 2 not in found.accesses("ld"), found


@expand([("gfx942", torch.float32)], slow=AMD_CASES[1:])
def test_amd_moves_16_bytes_at_once(name, dtype):
    with launching_on(name) as launches:
        launch(segment(TARGETS[name][1][0]), ["encode", "decode"], dtype)
    assert len(launches) == 2
    assert_wide_and_unspilled(launches)
    # A lane has 16 elements. Only the table is read a word at a time.
    loads, stores = launches[0].accesses("ld"), launches[1].accesses("st")
    assert loads.count(16) >= dtype.itemsize and loads.count(4) < 8
    assert stores.count(16) == dtype.itemsize


@parameterized.expand(AMD_CASES)
@pytest.mark.slow
def test_amd_has_no_spills_at_common_sizes(name, dtype):
    e4m3 = TARGETS[name][1][0]
    with launching_on(name) as launches:
        launch(segment(e4m3), ["sum", "sum and encode"], dtype)
        launch(segment(torch.int8, rotate=True), None, dtype)
        launch(Segment.uncompressed(4096, dtype), ["encode", "decode", "sum"], dtype)
        for micro in MICRO_TYPES:
            launch(Segment.compressed(8192, 8192, 0, micro), None, dtype)
        for weight in (
            segment(e4m3, 4096),
            segment(e4m3, 14336),
            Segment.blocked(256 * 1024, 1024, (128, 128), e4m3),
        ):
            launch(weight, ["encode", "decode"], dtype)
    assert len(launches) == 23
    assert_wide_and_unspilled(launches)


def test_a_tensor_over_2_gib_gets_64_bit_offsets_on_amd():
    """Triton gives a kernel 32-bit offsets if it may assume that a storage is under 2 GiB."""
    layout = Layout.of_row(Segment.compressed(7168, 7168, 128, torch.float8_e4m3fnuz))
    with launching_on("gfx942") as launches:
        for rows in 1024, 80_000:
            codec.encode(layout, torch.empty(rows, 7168))  # never touched
    small, large = launches
    assert large.arguments["values"].nbytes > 2**31
    assert large.kernel is small.kernel
    assert "pointer_range" not in large.kernel.asm["ttir"]
    # What takes 32-bit offsets starts from a tile's own address, never from a tensor's.
    code = large.kernel.asm["ttgir"]
    bases = set(re.findall(r"\.buffer_(?:load|store) [^\[]*(%[\w#]+)\[", code))
    assert bases and bases <= set(re.findall(r"(%\w+) = tt\.int_to_ptr", code))


def test_triton_chooses_the_kernel_at_every_launch(monkeypatch):
    layout, values = Layout.packed([segment(E4M3)]), torch.empty(1, 512)
    with choosing_on("gfx942") as keys:
        codec.encode(layout, values), codec.encode(layout, values)
        monkeypatch.setattr(triton.knobs.runtime, "debug", True)
        codec.encode(layout, values)
    first, again, debugging = keys
    assert first == again != debugging
