"""Seeded random programs of DTensor calls, run on the subclass and on its dequantized values.

Every rank draws the same program. Each step runs on plain shards first, and then on the subclass,
and after each the ranks compare their outcomes on a group of their own.
"""

import math
import random
import zlib
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import wiretap
from ranks import DEVICE
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import float8comm.distributed as dist8
from float8comm import (
    MXFP8,
    Float8CommTensor,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    WireFormat,
    track,
)
from float8comm.distributed.transport.state import own_calls

PATIENCE = timedelta(seconds=30 if DEVICE == "cpu" else 300)  # GPUs compile their kernels
# Its DTensor drops a dimension from a shard that has one row, and a gather then aborts gloo.
SQUEEZES_SHARDS = torch.__version__ < "2.12"
FORMATS = [
    *(WireFormat(None, g) for g in (PerTensor(), PerRow(), PerGroup(16), PerBlock([2, 16]))),
    WireFormat(torch.float8_e5m2, PerRow()),
    MXFP8,
]
# The manual's refusals, by a part of their messages. Any other error fails the test.
REFUSALS = {
    "does not hold its scales alone": "a write to a view that shares scales",
    "a compiled collective cannot change it": "a compiled collective on grids that differ",
}


class Step(NamedTuple):
    name: str
    call: Callable  # of the latest tensor, and then of another one if it has a shape for that
    kind: str = "moves"  # or "pointwise", "sums" or "writes"
    other: tuple[int, ...] | None = None


class Ended(Exception):
    """A program stopped on every rank alike, with this outcome."""


def run_programs(seeds, *, compiled=False):
    """Returns how many programs had each outcome, and fails at the first that has a fault."""
    outcomes = Counter()
    for seed in seeds:
        program = Program(seed, compiled)
        try:
            with strict_only_with_our_calls():
                program.run()
            outcomes["the same"] += 1
        except Ended as ended:
            outcomes[str(ended)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {'; '.join(program.log)}") from error
    return outcomes


def strict_only_with_our_calls():
    """DTensor's own collectives can be empty, which the strict backend would refuse."""
    listeners = [
        lambda call, listener=listener: own_calls.depth and listener(call)
        for listener in wiretap._listeners
    ]
    return mock.patch.object(wiretap, "_listeners", listeners)


@cache
def mesh_and_judges():
    """Groups whose time-outs are short, so that a rank that waits in vain soon fails."""
    if (world := dist.get_world_size()) == 4:
        groups = [
            dist.new_subgroups_by_enumeration(ranks, timeout=PATIENCE)[0]
            for ranks in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
        ]
        mesh = DeviceMesh.from_group(groups, DEVICE, [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
    else:
        mesh = DeviceMesh.from_group(dist.new_group(range(world), timeout=PATIENCE), DEVICE)
    return mesh, dist.new_group(backend="gloo", timeout=PATIENCE)


def is_unanimous(outcome):
    code = zlib.crc32(outcome.encode())
    bounds = torch.tensor([code, -code], device="cpu")
    dist.all_reduce(bounds, dist.ReduceOp.MAX, mesh_and_judges()[1])
    return bounds.tolist() == [code, -code]


def is_fp8(x):
    return isinstance(x._local_tensor, Float8CommTensor)


def values(x):
    local = x.to_local()
    return local.dequantize() if isinstance(local, Float8CommTensor) else local + 0


class Program:
    def __init__(self, seed, compiled):
        self.random, self.is_compiled = random.Random(seed), compiled
        self.mesh, self.log = mesh_and_judges()[0], []
        self.format = self.random.choice(FORMATS)
        self.dtype = self.random.choice([torch.float32, torch.bfloat16])
        self.pairs = []  # of every tensor so far: the plain one, and ours

    def run(self):
        rows = [self.random.choice([0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 12]) for _ in range(2)]
        width = self.random.choice([1, 2, 5, 16, 33, 40, 64, 96])
        self.log.append(f"{self.format} {self.dtype}")
        latest = self.source((*rows[: self.random.choice([0, 1, 1, 1, 2])], width))
        for _ in range(self.random.randint(1, 2 if self.is_compiled else 6)):
            step = self.draw(latest[0])
            if self.is_compiled:
                step = self.joined_and_compiled(step, latest[0])
            latest = self.apply(step, latest, *([self.source(step.other)] if step.other else []))
        self.apply(Step("full_tensor", self.full_tensor), latest)

    def source(self, shape):
        mesh, seed = self.mesh, self.random.getrandbits(30)
        how = self.random.choice(["scattered", "cut", "from_local", "from_local"])
        placements = self.placements(len(shape), partial=how == "from_local")
        if how == "from_local":
            terms = zip(mesh.get_coordinate(), placements, strict=True)
            seed += sum(place << 2 * dim for dim, (place, p) in enumerate(terms) if p.is_partial())
            whole = self.positive(shape, seed)
            cuts = [Replicate() if p.is_partial() else p for p in placements]
            local = distribute_tensor(whole, mesh, cuts, src_data_rank=None).to_local()

            def make(x):
                return DTensor.from_local(x, mesh, placements, shape=shape, stride=whole.stride())
        else:
            root = 0 if how == "scattered" else None
            local = self.positive(shape, seed + dist.get_rank() * (how == "scattered"))

            def make(x):
                return distribute_tensor(x, mesh, placements, src_data_rank=root)

        ours = Float8CommTensor.from_hp(local, self.format)
        return self.apply(Step(f"{how} {shape} {placements}", make), (ours.dequantize(), ours))

    def positive(self, shape, seed):
        """No sum of these cancels, so each element has a bound. Rows and columns differ in size."""
        options = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        exponents = torch.rand(shape, **options) + 4 * torch.rand((*shape[:-1], 1), **options)
        return (exponents + 3 * torch.rand(shape[-1], **options) - 4).exp2().to(DEVICE, self.dtype)

    def placements(self, ndim, partial=False):
        choices = [*map(Shard, range(ndim)), Replicate(), *[Partial()] * partial]
        return self.random.choices(choices, k=self.mesh.ndim)

    def full_tensor(self, x):
        return DTensor.from_local(x.full_tensor(), self.mesh, [Replicate()] * self.mesh.ndim)

    def draw(self, x):
        """Returns a step that suits this tensor's shape."""
        draw, shape, mesh = self.random, tuple(x.shape), self.mesh
        to = self.placements(x.ndim)

        def with_all_to_all(x):  # DTensor's own has none on a CPU
            if not is_fp8(x):
                return x.redistribute(mesh, to)
            return dist8.functional.redistribute(x, mesh, to)

        steps = [Step(f"redistribute {to}", lambda x: x.redistribute(mesh, to))] * 5
        # It takes no strided shards, and its result is contiguous.
        if x.is_contiguous() and {type(p) for p in x.placements} <= {Shard, Replicate, Partial}:
            steps += [Step(f"functional.redistribute {to}", with_all_to_all)] * 2
        steps += [
            Step("full_tensor", self.full_tensor),
            Step("clone", torch.clone),
            Step("contiguous", lambda x: x.contiguous()),
            Step("float", lambda x: x.float().to(self.dtype)),
            Step("x * 2", lambda x: x * 2, "pointwise"),
            Step("x / 2", lambda x: x / 2, "pointwise"),
            Step("zero_", lambda x: x.zero_(), "writes"),
        ]
        if not shape:
            return draw.choice([*steps, Step("unsqueeze", lambda x: x.unsqueeze(0))])
        dim, other = draw.randrange(x.ndim), draw.randrange(x.ndim)
        size, before = shape[dim], (slice(None),) * dim
        start, stop = sorted(draw.choices(range(size + 1), k=2))
        cut = (*before, slice(start * draw.randrange(2), stop, draw.choice([1, 1, 1, 2])))
        parts = draw.choice([n for n in (1, 2, 3, 4, 16) if size % n == 0])
        count, piece = draw.randint(2, 3), draw.choice([0, -1])
        longer = (*shape[:dim], draw.randint(1, 5), *shape[dim + 1 :])
        first, last = sorted([dim, other])
        steps += [Step(f"transpose {dim} {other}", lambda x: x.transpose(dim, other))] * 2
        steps += [Step(f"x[{cut}]", lambda x: x[cut])] * 2
        steps += [
            Step(f"unsqueeze {dim}", lambda x: x.unsqueeze(dim)),
            Step("expand", lambda x: x.expand(2, *shape)),
            Step(f"chunk {count} {dim} [{piece}]", lambda x: x.chunk(count, dim)[piece]),
            Step(f"cat {dim}", lambda x, y: torch.cat([x, y], dim), other=longer),
            Step(f"stack {dim}", lambda x, y: torch.stack([x, y], dim), other=shape),
            Step("x + y", torch.add, "pointwise", shape),
            Step("x * y", torch.mul, "pointwise", shape[-1:]),
            Step(f"sum {dim}", lambda x: x.sum(dim), "sums"),
            Step("copy_", lambda x, y: x.copy_(y), "writes", shape),
        ]
        if 0 not in shape:  # DTensor misplaces an empty tensor's reshape, or never finishes it
            index = draw.randrange(size)
            steps += [
                Step(f"select {dim} {index}", lambda x: x.select(dim, index)),
                Step(f"flatten {first} {last}", lambda x: x.flatten(first, last)),
                Step(f"squeeze {dim}", lambda x: x.squeeze(dim)),
                Step("reshape -1", lambda x: x.reshape(math.prod(shape))),
                Step(
                    f"unflatten {dim} {parts}", lambda x: x.unflatten(dim, (parts, size // parts))
                ),
                Step("x @ y", torch.matmul, "sums", (shape[-1], draw.choice([1, 3, 32]))),
            ]
        step = draw.choice(steps)
        if step.name.startswith("squeeze") and Shard(dim) in x.placements and SQUEEZES_SHARDS:
            return self.draw(x)
        # Stock refuses a write to an expanded shard only on the ranks where that has elements.
        return self.draw(x) if step.kind == "writes" and 0 in x.stride() else step

    def joined_and_compiled(self, step, x):
        """Puts the step in one graph with the next, if it only moves bytes."""
        if step.kind == "moves" and not step.other and Partial() not in x.placements:

            def first(x, call=step.call):
                return call(x.clone())  # DTensor cannot return a view of a view of an input

            then = self.draw(self.on_stock(first, x))
            name = f"{step.name}, {then.name}"
            step = then._replace(name=name, call=lambda x, *rest: then.call(first(x), *rest))
        return step._replace(name=f"compiled({step.name})")

    def on_stock(self, call, *inputs):
        try:
            result = call(*inputs)
        except Exception:
            result = None
        if not is_unanimous(str(result is None)) or result is None:
            raise Ended("stock fails")
        return result

    def apply(self, step, *inputs):
        self.log.append(step.name)
        plain, ours = zip(*inputs, strict=True)
        call = step.call
        if step.name.startswith("compiled"):
            torch.compiler.reset()
            call = torch.compile(call, backend="aot_eager", fullgraph=True)
        expected = self.on_stock(call, *plain)
        try:
            with track() as traffic:
                found = call(*ours)
                shard = values(found)
            outcome = "FP8" if is_fp8(found) else "plain"
        except Exception as error:
            outcome = next((cause for text, cause in REFUSALS.items() if text in str(error)), None)
            if outcome is None:
                raise
        assert is_unanimous(outcome), f"only some ranks have this outcome: {outcome}"
        if outcome in REFUSALS.values():
            raise Ended(f"refused: {outcome}")

        assert (found.shape, found.placements) == (expected.shape, expected.placements)
        has_fp8_sum = bool({"all_reduce", "reduce_scatter"} & set(traffic.operations))
        limit = self.limit(step, has_fp8_sum, [*plain, expected])
        torch.testing.assert_close(shard, values(expected), rtol=limit, atol=0)
        if limit:  # so that later steps can be compared exactly
            kept = tuple(slice(None if stride else 1) for stride in expected.to_local().stride())
            expected.to_local()[kept] = shard[kept]
        self.pairs.append((expected, found))
        for stock, own in self.pairs if step.kind == "writes" else ():
            torch.testing.assert_close(values(own), values(stock), rtol=0, atol=0)
        return expected, found

    def limit(self, step, has_fp8_sum, tensors):
        """Returns the relative error that each element may have."""
        one_rounding = 1 / 8 if self.format.dtype == torch.float8_e5m2 else 1 / 16
        roundings = 2 * self.mesh.ndim * has_fp8_sum + (step.kind == "writes")
        if roundings:
            return (1 + one_rounding) ** roundings - 1 + torch.finfo(self.dtype).eps
        # To turn a replica into a term of a sum, DTensor divides it.
        terms = {tuple(p.is_partial() for p in x.placements) for x in tensors if type(x) is DTensor}
        is_divided = len(terms) > 1
        return 8 * torch.finfo(self.dtype).eps if step.kind == "sums" or is_divided else 0
