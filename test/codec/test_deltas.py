import os

import pytest
import torch
from delta_cases import applied, bits, check_round_trip, damaged, message_of, pairs, stepped
from kernel_cases import on_each_instruction_set
from parameterized import parameterized
from support import assert_between, each, for_examples

from float8comm.codec import deltas, native, reference

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", 150))


def test_the_reference_gives_back_every_bit():
    for_examples(EXAMPLES // 3, lambda pair: check_round_trip(reference, *pair), pairs())


def test_c_matches_the_reference():
    def check(pair):
        on_each_instruction_set(lambda: check_round_trip(native, *pair))

    for_examples(EXAMPLES, check, pairs())


@parameterized.expand(each(*deltas.DTYPES))
def test_every_pattern_becomes_every_kind_of_other(dtype):
    """NaN, the infinities and -0 among them, each so far from the next that it is listed."""
    every = torch.arange(1 << 16).repeat_interleave(4)
    every = every << 16 | every if dtype.itemsize == 4 else every
    base = every.to(bits(torch.empty(0, dtype=dtype)).dtype)
    sign = torch.iinfo(base.dtype).min
    for other in base + 1, base - 1, base ^ sign, ~base, base.roll(1028), 0 * base:
        values = base.clone()
        values[::4] = other[::4]
        message = message_of(native, values.view(dtype), base.view(dtype))
        assert message.nbytes < 0.8 * base.nbytes
        assert torch.equal(applied(native, message, base.view(dtype)), values)


def test_a_damaged_message_is_refused_or_read_as_the_reference_reads_it():
    refusals = []

    def outcome(kernels, message, base):
        try:
            return applied(kernels, message, base).tolist()
        except ValueError as error:
            return str(error)

    def check(case):
        expected = outcome(reference, *case)
        refusals.append(isinstance(expected, str))
        found = []
        on_each_instruction_set(lambda: found.append(outcome(native, *case) == expected))
        assert all(found)

    for_examples(EXAMPLES, check, damaged())
    assert_between(sum(refusals) / len(refusals), 0.2, 0.9)


@parameterized.expand(
    [
        (torch.bfloat16, 6e-5, 0.18),
        (torch.bfloat16, 4e-6, 0.048),
        (torch.bfloat16, 2e-7, 0.0075),
        (torch.bfloat16, 0, 0.0005),
        (torch.bfloat16, 1, 1.0005),
        (torch.float32, 6e-5, 0.61),
        (torch.float8_e4m3fn, 2e-7, 0.0045),
    ]
)
def test_sizes(dtype, change, share):
    values, base = stepped(1 << 19, change, dtype)
    assert_between(message_of(native, values, base).nbytes / base.nbytes, 0.85 * share, share)


def test_threads_give_the_same_bytes():
    values, base = stepped(300_001, 6e-5)
    values[50_000:120_000], values[200_000:230_000] = base[50_000:120_000], 1
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(7)
        check_round_trip(native, values, base)
    finally:
        torch.set_num_threads(threads)


def test_a_checksum_notices_a_flipped_bit_and_a_swap():
    words = stepped(10_000, 0)[0].view(torch.int32)
    flipped, swapped = words.clone(), words.clone()
    flipped[77] ^= 1
    swapped[[3, 4000]] = words[[4000, 3]]
    assert len({int(deltas.checksum(x)) for x in (words, flipped, swapped, words.clone())}) == 3


def test_arrays_that_do_not_fit_are_refused():
    x = torch.zeros(8)
    for values, base in (x[:7], x), (x.half(), x), (x.double(), x.double()), (x[::2], x[:4]):
        with pytest.raises(ValueError, match=r"expected .* with contiguous parts"):
            deltas.encode(values, base)
    with pytest.raises(ValueError, match="not a delta for an array of this size"):
        deltas.apply_(torch.zeros(1, 4, dtype=torch.uint8), torch.zeros(1, 5000))
