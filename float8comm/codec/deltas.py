"""The exact difference between two arrays of floating-point bits. See [Note: the delta code].

No function here makes the host wait for a GPU, unless it has only the reference kernels.
"""

import torch
from torch import Tensor

from float8comm.codec import check_tensor, select
from float8comm.codec.delta_reference import BLOCK, MALFORMED, MANTISSA_BITS
from float8comm.codec.segment import ceil_div

DTYPES = tuple(MANTISSA_BITS)
_LARGEST = 1 << 33  # bytes, so that a message's words can be counted in an int32


def encode(values: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a buffer that starts with the message that turns ``base`` into ``values``.

    Beside it comes a single int32 on the device: the words of the blocks' codes, which is 0 if
    nothing has changed. ``message_bytes`` turns that into the message's size.
    """
    numel = base.numel()
    check_tensor("a base", base, (numel,), DTYPES)
    check_tensor("values", values, (numel,), (base.dtype,))
    if base.nbytes >= _LARGEST:
        raise ValueError(f"a delta can cover less than 8 GiB, not {base.nbytes} bytes")
    out = base.new_empty(message_bytes(numel, ceil_div(base.nbytes, 4)), dtype=torch.uint8)
    if not numel:
        return out, base.new_zeros(1, dtype=torch.int32)
    select(values, base).encode_delta(values, base, out)
    directory = message_bytes(numel, 0)
    return out, out[directory - 4 : directory].view(torch.int32)


def message_bytes(numel: int, words: int) -> int:
    return 4 * (ceil_div(numel, BLOCK) + words)


def apply_(messages: Tensor, bases: Tensor) -> None:
    """Applies each row of ``messages`` to that row of ``bases``. Anything may follow a message.

    A message of zeros changes nothing. A malformed one reads and writes only its own two rows, and
    leaves its base undefined. It raises ``ValueError``, except on a GPU.
    """
    rows, numel = len(bases), bases.shape[-1]
    check_tensor("bases", bases, (rows, numel), DTYPES)
    check_tensor("messages", messages, (rows, messages.shape[-1]), (torch.uint8,))
    if messages.shape[1] < message_bytes(numel, 0) or messages.shape[1] % 4:
        raise ValueError(MALFORMED)
    if bases.numel():
        select(messages, bases).apply_deltas(messages.view(torch.int32), bases)


def checksum(data: Tensor) -> Tensor:
    """Returns a single int32 for a contiguous tensor of whole words, on its device."""
    words = data.view(-1).view(torch.int32)
    return select(words).checksum(words)
