"""Compares a set of kernels with the reference, bit for bit."""

import pytest
import torch
from hypothesis import strategies as st
from support import FLOATS, FP8, assert_equal

from float8comm.codec import reference
from float8comm.codec.layout import SKIP, Layout
from float8comm.codec.rounding import AmaxState, Rounding
from float8comm.codec.segment import Segment, code_bytes_of
from float8comm.format import MXFP8, NVFP4, for_tokens

CODE_TYPES = [*FP8, torch.int8, torch.int4]
MICRO_TYPES = [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]  # MXFP8 and NVFP4
ODDITIES = [0.0, -0.0, 1e-38, 1e-41, 6e4, 3e38, 3.4028234e38, torch.inf, -torch.inf, torch.nan]


@st.composite
def segments(draw, dtype):
    rows, row = draw(st.integers(0, 3)), draw(st.integers(1, 300) | st.sampled_from([256, 1024]))
    if (kind := draw(st.integers(0, 8))) == 7:
        return Segment.uncompressed(rows * row, dtype)
    if kind == 8:
        return Segment.compressed(rows * row, row, 128, torch.bfloat16)
    rotate = draw(st.integers(0, 2)) == 2
    groups = [128, 1, 2, 8, 32, 512] if rotate else [128, 1, 3, 16, 33, 64, 2000]
    segment = Segment.compressed(
        rows * row, row, draw(st.sampled_from(groups)), draw(st.sampled_from(CODE_TYPES)), rotate
    )
    return segment._replace(
        stochastic=draw(st.integers(0, 2)) == 2,
        key=draw(st.integers(0, 2)),
        offset=draw(st.sampled_from([0, 77, 2**32 - 5])),
    )


@st.composite
def cases(draw, segments=segments):
    """The arguments of ``check``."""
    dtype = draw(st.sampled_from(FLOATS))
    layout = Layout.packed(draw(st.lists(segments(dtype), min_size=1, max_size=3)))
    if layout.numel and draw(st.booleans()):
        shares = [slot.segment for slot in layout.slots]
        extents = [draw(st.just(3 * s.numel) | st.integers(1, 3 * s.numel)) for s in shares]
        layout = Layout.partitioned(shares, extents, 3)
    rows, numel = (1, layout.partitioned_numel) if layout.partitioned_numel else (3, layout.numel)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([1.0, 1e-3, 1e-37, 1e30, 0.0]))
    # Parts that are not aligned, and not next to each other.
    gap = draw(st.sampled_from([0, 1, 4, 16]))
    values = (torch.randn(rows, numel + gap, generator=generator) * size).to(dtype)[:, gap:]
    for oddity in draw(st.lists(st.sampled_from(ODDITIES), max_size=3)) if layout.numel else ():
        values[draw(st.integers(0, rows - 1)), draw(st.integers(0, numel - 1))] = torch.tensor(
            oddity
        )
    limit = draw(st.none() | st.just([0.0, size, 100 * size]))
    return layout, values, draw(st.integers(0, 2)), draw(st.integers(0, 2**32 - 1)), limit


def token_segment(shape, format):
    return Segment.of(shape, for_tokens(format), torch.float32, torch.device("cpu"))


@st.composite
def micro_cases(draw):
    """The arguments of ``check``, for MXFP8 and NVFP4."""
    numels = st.integers(0, 100) | st.integers(2000, 4200) | st.sampled_from([2048, 4096, 4160])

    def micro(_):
        kinds = st.tuples(numels, st.sampled_from(MICRO_TYPES))
        flat = kinds.map(lambda kind: Segment.compressed(kind[0], kind[0], 0, kind[1]))
        widths = st.integers(9, 300) | st.sampled_from([32, 64, 80, 512, 576])
        shapes = st.tuples(st.sampled_from([1, 2, 3, 33]), widths)
        return flat | st.builds(token_segment, shapes, st.sampled_from([MXFP8, NVFP4]))

    layout, values, *rest = draw(cases(micro))
    # Groups that differ widely in size reach the small scales.
    spread = 2.0 ** -(torch.arange(values.size(1)) // 48 % draw(st.sampled_from([1, 25])))
    return layout, values.mul_(spread), *rest


@st.composite
def block_cases(draw):
    """The arguments of ``check_blocks``."""
    dtype = draw(st.sampled_from(FLOATS))
    rows, row = draw(st.integers(2, 20)), draw(st.integers(1, 35) | st.sampled_from([48, 144]))
    block = draw(st.sampled_from([(16, 16), (3, 5), (8, 32), (128, 128)]))
    blocked = Segment.blocked(rows * row, row, block, draw(st.sampled_from(CODE_TYPES[:5])))
    layout = Layout.packed(draw(st.permutations([blocked, draw(segments(dtype))])))
    gap, size = draw(st.sampled_from([0, 1, 16])), draw(st.sampled_from([1.0, 1e-3, 2e4]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = (torch.randn(2, layout.numel + gap, generator=generator) * size).to(dtype)[:, gap:]
    for oddity in draw(st.lists(st.sampled_from(ODDITIES), max_size=2)):
        values[draw(st.integers(0, 1)), draw(st.integers(0, layout.numel - 1))] = torch.tensor(
            oddity
        )
    return layout, values


def check_blocks(kernels, layout, values, device="cpu"):
    """Only weights have blocks, so these are never summed. The values have two rows."""

    def results(chosen, place):
        x = moved(values, place)
        messages = x.new_full((2, layout.nbytes), 0x55, dtype=torch.uint8)
        chosen.encode(layout, x, messages, messages, Rounding(3))
        chosen.decode(layout.over([1, 0]), messages, messages, out := moved(x, place))
        return {"messages": messages, "decoded": out}

    found = results(kernels, device)
    for name, expected in results(reference, "cpu").items():
        try:
            same_bits(found[name], expected)
        except AssertionError as error:
            raise AssertionError(f"{name} differs for {layout}: {error}") from None


def on_each_instruction_set(call):
    from float8comm.codec import native  # which a machine without a C compiler lacks

    with pytest.MonkeyPatch.context() as patch:
        for index in range(len(native.INSTRUCTION_SETS)):
            patch.setattr(native, "instruction_set", index)
            call()


def check_other_types_bytes(kernels, device="cpu"):
    """FSDP2 puts stored weights' codes and scales beside bf16, and some of those spell NaN."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)[::31][
        None, :2112
    ].clone()
    for dtype in FLOATS:
        for start in 0, 1:
            values = bits.view(dtype)[:, start : -16 + start]
            layout = Layout.packed([Segment.uncompressed(values.numel(), dtype)])
            message = bits.new_empty((1, layout.nbytes), dtype=torch.uint8)
            kernels.encode(layout, values, message, message, Rounding())
            out = torch.zeros_like(bits).view(dtype)[:, start : -16 + start]
            kernels.decode(layout, message, message, out)
            assert torch.equal(out[0].view(torch.int16), values[0].view(torch.int16))


def check_narrowing(kernels, device="cpu"):
    """Ties, their neighbours, and the fp32 values that a plain cast would make Inf."""
    high = torch.tensor([0, 1, 0x7F, 0x3F80, 0x3F81, 0x7F7E, 0x7F7F, 0x7F80, 0x7FFF]) << 16
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    flat = (high[:, None] | low).int().view(torch.float32).flatten()
    flat = torch.cat([flat, -flat, flat[:7]])
    layout = Layout.packed([Segment.compressed(len(flat), len(flat), 128, torch.bfloat16)])
    assert layout.nbytes == 240
    check(kernels, layout, torch.stack([flat, flat.flip(0), flat]), device=device)
    x, most = flat[None].to(device), torch.finfo(torch.bfloat16).max
    expected = torch.where(flat.isfinite(), flat.bfloat16().clamp(-most, most), flat.bfloat16())
    encoded, summed = x.new_zeros((2, 1, layout.nbytes), dtype=torch.uint8)
    kernels.encode(layout, x, encoded, encoded, Rounding())
    kernels.decode_sum_encode(layout, encoded[None], x, 0, 1.0, summed, Rounding())
    for message in encoded, summed:
        same_bits(message.view(torch.bfloat16)[0, : len(flat)], expected)


def same_bits(actual, expected):
    actual = actual.cpu()
    assert_equal(actual, expected)
    if expected.is_floating_point():
        assert_equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~expected.isnan())


def moved(tensor, device):
    """A copy with the same strides and alignment."""
    storage = tensor.new_empty(0).set_(tensor.untyped_storage())
    copy = storage.to(device, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def check(kernels, layout, values, own_at=1, seed=5, limit=None, device="cpu"):
    """``values`` has three rows, unless the layout partitions them into three."""
    found, expected = (
        _results(chosen, layout, moved(values, place), own_at, seed, limit)
        for chosen, place in ((kernels, device), (reference, "cpu"))
    )
    for name, result in expected.items():
        try:
            same_bits(found[name], result)
        except AssertionError as error:
            raise AssertionError(f"{name} differs for {layout}: {error}") from None


def _results(kernels, layout, values, own_at, seed, limit):
    rounding = Rounding(seed)
    if limit is not None:
        counts = values.new_zeros(3, dtype=torch.int64)
        rounding = Rounding(
            seed, AmaxState(counts + torch.tensor(limit).to(values.device), counts.float(), counts)
        )
    others = layout.over([SKIP if part == own_at else (part + 1) % 3 for part in range(3)])
    own = layout.over([(own_at + 1) % 3])
    # Padding and skipped parts are never written, so they show any write that strays.
    messages = values.new_full((3, layout.nbytes), 0x55, dtype=torch.uint8)
    again = messages[:1].clone()
    kernels.encode(others, values, messages, messages, rounding)
    every = messages.clone()
    missing = every[own_at, None]
    kernels.encode(layout if layout.rows is None else own, values[:1], missing, missing, rounding)
    decoded = values.new_ones(len(values), values.size(1) + 3)
    kernels.decode(others, messages, messages, decoded[:, 1:-2])
    terms = own, messages[:, None], values, own_at, 1 / 3
    total = values.new_ones(2, layout.numel + 3)
    kernels.decode_sum(*terms, total[:1, :-3])
    kernels.decode_sum(own, every[:, None], None, -1, 1 / 3, total[1:, :-3])
    wide = values.new_empty((1, layout.numel), dtype=torch.float32)
    kernels.decode_sum(*terms, wide)
    kernels.decode_sum_encode(*terms, again, rounding)
    results = {"decoded": decoded, "total": total, "wide": wide}
    for name, data in ("messages", messages), ("every part", every), ("sum's message", again):
        results[name] = _with_one_nan(layout, data)
    return results | (rounding.limits._asdict() if rounding.limits else {})


def _with_one_nan(layout, messages):
    """Segments with no scales may hold any NaN."""
    messages = messages.cpu().clone()
    for segment, _, at, *_ in layout.slots:
        if not segment.has_scales:
            plain = messages[:, at : at + segment.code_bytes].view(segment.dtype)
            plain[plain.isnan()] = torch.nan
    return messages


def check_every_value_and_code(kernels, code_type, device="cpu", stride=1):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)[::stride][: 2**16 // stride // 64 * 64]
    for dtype in torch.bfloat16, torch.float16:
        values = every.view(dtype)
        # Beside the largest code the scale is 1, so each value is rounded as it is, ties included.
        largest = reference.largest_code(code_type)
        beside = values.nan_to_num().clamp(-largest, largest).view(-1, 64).repeat(1, 2)
        beside[:, -1] = largest
        for flat in values, beside.flatten():
            layout = Layout.packed([Segment.compressed(len(flat), len(flat), 128, code_type)])
            check(kernels, layout, torch.stack([flat, flat.flip(0), flat]), device=device)
    codes, scales = torch.arange(256).byte(), torch.full((4,), 0.37).view(torch.uint8)
    if code_type == MICRO_TYPES[0]:  # each code under each scale
        codes, scales = codes.repeat(256), codes.repeat_interleave(8)
    elif code_type == MICRO_TYPES[1]:
        scales = torch.cat([scales[:4], codes[:128], scales[:4], codes[128:], codes[:8]])
        codes = codes.repeat(8)
    count = len(codes) * 2 // code_bytes_of(code_type, 2)
    layout = Layout.packed([Segment.compressed(count, count, count, code_type)])
    message = torch.cat([codes, scales])[None]
    for dtype in FLOATS:
        expected = torch.empty(1, count, dtype=dtype)
        found, data = expected.to(device, copy=True), message.to(device)
        reference.decode(layout, message, message, expected)
        kernels.decode(layout, data, data, found)
        same_bits(found, expected)
