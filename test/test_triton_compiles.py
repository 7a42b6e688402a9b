"""Compiles, with no GPU, the very launches that the kernels would make on one."""

import re
import subprocess

import pytest
import torch
from kernel_cases import CODE_TYPES
from parameterized import parameterized
from support import each

from float8comm.codec.layout import Layout, Segment
from float8comm.codec.rounding import PLAIN, AmaxState, Rounding

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("float8comm.codec.triton")

E4M3 = torch.float8_e4m3fn
STANDARD, FNUZ = CODE_TYPES[:2], CODE_TYPES[2:4]
TARGETS = {
    "sm80": (("cuda", 80, 32), []),
    "sm89": (("cuda", 89, 32), STANDARD),
    "sm90": (("cuda", 90, 32), STANDARD),
    "sm100": (("cuda", 100, 32), STANDARD),
    "gfx942": (("hip", "gfx942", 64), FNUZ),
    "gfx950": (("hip", "gfx950", 64), STANDARD),
}
POINTERS = {
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
}


def segment(dtype, group=128, row=None, rotate=False, stochastic=False):
    row = row or group
    return Segment.compressed(4 * row, row, group, dtype, rotate)._replace(stochastic=stochastic)


def launches(segment, native_types, operations, dtype=torch.bfloat16, limited=False):
    layout, found = Layout.packed([segment]), []
    values = torch.empty(2, layout.numel, dtype=dtype)
    messages = torch.empty(2, layout.nbytes, dtype=torch.uint8)
    limits = AmaxState(torch.ones(1), torch.ones(1), torch.ones(1, dtype=torch.int64))
    rounding = Rounding(1, limits) if limited else PLAIN
    terms = layout, messages[:, None], values[:1], 0, 0.5
    calls = {
        "encode": lambda: kernels.encode(layout, values, messages, messages, None, rounding),
        "decode": lambda: kernels.decode(layout, messages, messages, values),
        "sum": lambda: kernels.decode_sum(*terms, values[:1]),
        "sum and encode": lambda: kernels.decode_sum_encode(*terms, messages[:1], rounding),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_start", lambda _, given: found.append(given | {"HARDWARE": True}))
        patch.setattr(kernels, "_hardware_converts", lambda _, dtype: dtype in native_types)
        for operation in operations or calls:
            calls[operation]()
    return found


def compiled(arguments, target):
    signature, constants, divisible = {}, {}, {}
    for index, parameter in enumerate(kernels.transcode.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = (
            POINTERS[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_tensor or (
            type(value) is int and value % 16 == 0 and not parameter.do_not_specialize
        ):
            divisible[index,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernels.transcode, signature, constants, divisible)
    options = {
        "num_warps": arguments["num_warps"],
        **kernels._compiler_options(arguments, target[0]),
    }
    return triton.compile(source, triton.backends.compiler.GPUTarget(*target), options)


def variety(native, operations):
    """Every type, and every branch of the kernel."""
    for dtype in CODE_TYPES:
        yield from launches(segment(dtype), native, operations)
    yield from launches(segment(torch.int8, rotate=True), native, operations)
    yield from launches(
        segment(torch.int4, row=208, stochastic=True), native, operations, torch.half
    )
    yield from launches(segment(E4M3, 4096), native, operations, torch.float32, limited=True)
    yield from launches(segment(E4M3, 14336), native, operations)
    yield from launches(segment(E4M3, 1 << 16), native, operations)
    yield from launches(Segment.uncompressed(4096, torch.bfloat16), native, operations)


@parameterized.expand(each(*(name for name in TARGETS if name != "sm90")))
def test_compiles(name):
    target, native = TARGETS[name]
    # Summing and encoding has the code of the other three, but for the last store of values.
    every = [*variety(native, ["sum and encode"]), *launches(segment(E4M3, 33), native, None)]
    for arguments in every:
        assert compiled(arguments, target).asm["cubin" if target[0] == "cuda" else "hsaco"]


def test_sm90_has_wide_loads_and_no_spills(tmp_path):
    target, native = TARGETS["sm90"]
    for arguments in variety(native, None):
        kernel = compiled(arguments, target)
        described = {name: value for name, value in arguments.items() if name.isupper()}
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), (usage, described)
        loads = set(re.findall(r"ld\.global[.\w]*", kernel.asm["ptx"]))
        assert any(re.search(r"v[24]\.b(32|64)", load) for load in loads), (loads, described)
        assert not any(re.search(r"\.[bus](8|16)$", load) for load in loads), (loads, described)
        assert "fma.rn.f32" not in kernel.asm["ptx"], described
