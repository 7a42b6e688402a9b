"""PyTorch's own samples of each operator, on the subclass and on its dequantized values."""

import itertools
import warnings
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch
from ranks import in_new_process
from support import expand
from torch.utils._pytree import tree_leaves, tree_map_only

from float8comm import MXFP8, Float8CommTensor, PerBlock, PerGroup, PerRow, PerTensor, WireFormat

pytestmark = pytest.mark.one_process

# The samples are small, so the groups are too.
FORMATS = [
    *(WireFormat(None, g) for g in (PerTensor(), PerRow(), PerGroup(4), PerBlock([2, 4]))),
    MXFP8,
]
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# Rounding makes ties, and PyTorch 2.16 breaks them in another way on any subclass.
PICK_AMONG_TIES = {"quantile", "nanquantile"}
RANDOM_FILLS = {"cauchy", "exponential", "geometric", "log_normal", "normal", "uniform"}
WRITE_TO_AN_ARGUMENT = RANDOM_FILLS | {
    "resize_",
    "resize_as_",
    "_batch_norm_with_update",  # to their running statistics
    "_native_batch_norm_legit",
    "native_batch_norm",
    "nn.functional.batch_norm",
    "nn.functional.embedding",  # with max_norm
    "nn.functional.embedding_bag",
    "nn.functional.gaussian_nll_loss",  # to a clone of the variance
}
# A part of each refusal's message, and the operators that may get it outside their in-place forms.
REFUSALS = {
    "cannot change a Float8CommTensor in place": WRITE_TO_AN_ARGUMENT,
    "cannot make this view": {"view_as_complex"},
}


def is_float(x):
    return x.dtype == torch.float32 and x.layout == torch.strided


def plain(x):
    return x.dequantize() if isinstance(x, Float8CommTensor) else x


def forward(op, arguments):
    x, args, kwargs = arguments
    return op(x, *args, **kwargs)


def backward(op, arguments):
    inputs = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    outputs = [y for y in tree_leaves(forward(op, arguments)) if getattr(y, "requires_grad", False)]
    grads = [torch.randn(y.shape, dtype=y.dtype) for y in outputs]
    grads = torch.autograd.grad(outputs, inputs, grads, allow_unused=True)
    if op.name in PICK_AMONG_TIES:  # so equal values share what any of them got
        values = plain(inputs[0].detach()).flatten()
        return outputs, (values[:, None] == values).float() @ plain(grads[0]).flatten()
    return outputs, grads


def in_place(op, arguments):
    return forward(op.inplace_variant, arguments)


def into_plain(op, arguments):
    """Is ``in_place``, where only the other arguments are stored."""
    return in_place(op, arguments)


def outcome(form, op, sample, format):
    """Runs a sample both ways. A wrong result, or an error that is no known refusal, raises."""

    def stored(x):
        if not is_float(x):
            return x.clone()
        return Float8CommTensor.from_hp(x.detach(), format).requires_grad_(x.requires_grad)

    def dequantized(x):
        return plain(x.detach()).clone().requires_grad_(x.requires_grad)

    def run(arguments):
        torch.default_generator.manual_seed(0)
        return tree_leaves(form(op, arguments))

    ours = tree_map_only(torch.Tensor, stored, (sample.input, sample.args, sample.kwargs))
    ours = (plain(ours[0]), *ours[1:]) if form is into_plain else ours
    if not any(isinstance(x, Float8CommTensor) for x in tree_leaves(ours)):
        return None
    stocks, before = (tree_map_only(torch.Tensor, dequantized, ours) for _ in range(2))
    try:
        expected = run(stocks)
    except Exception:
        return "fails on the dequantized values too"
    try:
        found = run(ours)
    except NotImplementedError as error:
        for cause, operators in REFUSALS.items():
            if cause in str(error) and (form is in_place or op.name in operators):
                return f"refused: {cause}"
        raise
    if form is in_place or op.name in UNINITIALIZED:
        assert found[0].shape == expected[0].shape
        found, expected = [], []
    for x, stock, old in zip(*map(tree_leaves, (ours, stocks, before)), strict=True):
        if isinstance(x, Float8CommTensor):  # it is as it was, or has taken a write and rounded it
            found.append(x)
            expected.append(old if stock.allclose(old, 0, 0, True) else plain(stored(stock)))
    return compared([*map(plain, found)], expected)


def compared(found, expected):
    pairs = list(zip(found, expected, strict=True))
    assert all(a == b for a, b in pairs if not isinstance(b, torch.Tensor | float))
    numbers = zip(
        *(pair for pair in pairs if isinstance(pair[1], torch.Tensor | float)), strict=True
    )
    compare = partial(torch.testing.assert_close, *numbers, equal_nan=True)
    try:
        compare(rtol=0, atol=0)
    except AssertionError:  # PyTorch has other formulas for some operators on a subclass
        compare(rtol=1e-4, atol=1e-4)
        return "equal within fp32's rounding"
    return "equal"


def calls(op, samples, in_every_format):
    """Yields a form, a sample and a format. Later samples take the formats in turn."""
    forms = {False: [forward, *([in_place, into_plain] if op.inplace_variant else [])]}
    if op.supports_autograd:
        forms[True] = [backward]
    for needs_grad, chosen in forms.items():
        inputs = op.sample_inputs("cpu", torch.float32, requires_grad=needs_grad)
        for index, sample in enumerate(itertools.islice(inputs, samples)):
            in_turn = [FORMATS[(index + len(op.name)) % len(FORMATS)]]
            yield from itertools.product(
                chosen, [sample], FORMATS if index < in_every_format else in_turn
            )


def check_operators(samples, in_every_format):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_utils import set_rng_seed

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    set_rng_seed(0)
    counts, faults = Counter(), defaultdict(list)
    for op in op_db:
        if torch.float32 not in op.supported_dtypes("cpu"):
            continue
        for form, sample, format in calls(op, samples, in_every_format):
            try:
                if what := outcome(form, op, sample, format):
                    counts[form.__name__, what] += 1
            except Exception as error:
                faults[op.full_name, form.__name__].append(f"{format}: {error!r}")
    print(
        *(f"{count:7} {form}: {what}" for (form, what), count in sorted(counts.items())), sep="\n"
    )
    assert not faults, "\n".join(f"{key}, {len(of)} times: {of[0]}" for key, of in faults.items())
    assert min(counts["forward", "equal"], counts["backward", "equal"]) > 1000


@expand([(3, 0)], slow=[(None, 12)])
def test_every_operator(samples, in_every_format):
    in_new_process(check_operators, samples, in_every_format)  # importing op_db changes settings
