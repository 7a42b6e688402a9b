"""Point-to-point transfers in each data type, after FBGEMM's P2P benchmark.

Plain python starts two local ranks. Under torchrun it uses its ranks, on NCCL or gloo.
"""

import argparse
import itertools
import math
import sys

import harness
import torch
import torch.distributed as dist
from report import Plot, Table, report
from torch import Tensor

from float8comm import WireFormat, codec
from float8comm.cli.measure import Row, alternate, is_launched, join_ranks
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment
from float8comm.format import FP8_DTYPES

# isort: split
from trainer import positive

UNCOMPRESSED = {"fp16": torch.float16, "bf16": torch.bfloat16}
FORMATS = {str(dtype).split("_")[1]: WireFormat(dtype) for dtype in FP8_DTYPES}
FORMATS |= {"int8": WireFormat(torch.int8), "int4": WireFormat(torch.int4)}
ALIASES = {"fp8": "e4m3fn", "e4m3": "e4m3fn"}

Shape = tuple[int, ...]
Pairs = list[tuple[int, int]]
# Pooled embeddings are batch x tables x dimension; activations are batch x tokens x width.
SWEEP = [(128, 16, 64), (2048, 32, 128), (4096, 64, 256), (1, 512, 1024), (4, 2048, 4096)]


class Transfer:
    """Each source sends the same fp16 tensor to its destination."""

    def __init__(self, x: Tensor, data_type: str, pairs: Pairs) -> None:
        self.x, self.pairs = x, pairs
        format, like = FORMATS.get(data_type), x[:0].to(UNCOMPRESSED.get(data_type, x.dtype))
        self.layout = Layout.packed([Segment.of(x.shape, format, like.dtype, like.device)])
        self.is_fp16 = data_type == "fp16"
        self.message = x.view(torch.uint8) if self.is_fp16 else codec.encode(self.layout, x)
        sources = [source for source, to in pairs if to == dist.get_rank()]
        self.inbox = {source: torch.zeros_like(self.message) for source in sources}
        self.out = torch.zeros_like(x)

    def send(self) -> None:
        ops = [dist.P2POp(dist.irecv, buffer, source) for source, buffer in self.inbox.items()]
        ops += [
            dist.P2POp(dist.isend, self.message, to) for s, to in self.pairs if s == dist.get_rank()
        ]
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()

    def quantize_send_dequantize(self) -> None:
        if not self.is_fp16 and any(source == dist.get_rank() for source, _ in self.pairs):
            codec.encode(self.layout, self.x, self.message)
        self.send()
        for message in () if self.is_fp16 else self.inbox.values():
            codec.decode(self.layout, message, self.out)

    def error(self) -> float:
        """Of what arrived, on the worst receiver."""
        worst = self.x.new_zeros((), dtype=torch.float32)
        for message in self.inbox.values():
            if self.is_fp16:
                self.out = message.view(self.x.dtype)
            else:
                codec.decode(self.layout, message, self.out)
            exact = self.x.float()
            worst = worst.maximum((self.out - exact).norm() / exact.norm())
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.item()


def patterns(name: str) -> dict[str, Pairs]:
    ranks = range(dist.get_world_size())
    if name == "all-to-one":
        return {"all to 0": [(source, 0) for source in ranks[1:]]}
    pairs = itertools.permutations(ranks, 2) if name == "matrix" else [(0, ranks[-1])]
    return {f"{source} to {to}": [(source, to)] for source, to in pairs}


def measure(args: argparse.Namespace, device: torch.device) -> list[Row]:
    rows = []
    for shape, (label, pairs) in itertools.product(args.shape, patterns(args.pattern).items()):
        name = "x".join(map(str, shape))
        harness.progress(f"{name}, {label}")
        torch.manual_seed(0)
        x = torch.randn(1, math.prod(shape), dtype=torch.float16).to(device)
        transfers = {kind: Transfer(x, kind, pairs) for kind in ["fp16", *args.data_type]}
        calls = {
            kind: transfer.quantize_send_dequantize if args.include_quantization else transfer.send
            for kind, transfer in transfers.items()
        }
        times = alternate(calls, 5 if args.quick else 15, device)
        for kind in args.data_type:
            sent = transfers[kind].message.nbytes * len(pairs)
            rows.append(
                {
                    "shape": name,
                    "ranks": label,
                    "type": kind,
                    "bytes": sent,
                    "ms": times[kind] * 1e3,
                    "wire GB/s": sent / times[kind] / 1e9,
                    "effective GB/s": x.nbytes * len(pairs) / times[kind] / 1e9,
                    "speed-up": times["fp16"] / times[kind],
                    "error, %": 100 * transfers[kind].error(),
                }
            )
    return rows


def shape(text: str) -> Shape:
    return tuple(map(positive, text.split("x")))


def gbit(text: str) -> float:
    if not 0.001 <= float(text) <= 1000:
        raise ValueError
    return float(text)


def options() -> argparse.Namespace:
    parser = harness.options(__doc__)
    parser.add_argument(
        "--data-type",
        nargs="+",
        choices=[*UNCOMPRESSED, *FORMATS],
        type=lambda text: ALIASES.get(name := text.lower().removeprefix("float8_"), name),
        help="fp8 is e4m3fn (default: fp16 and e4m3fn)",
    )
    parser.add_argument("--shape", nargs="+", type=shape, help="such as 2048x32x128, the default")
    parser.add_argument("--pattern", choices=["pair", "all-to-one", "matrix"], default="pair")
    parser.add_argument(
        "--include-quantization",
        action="store_true",
        help="start from fp16, and time quantize, transfer and dequantize",
    )
    parser.add_argument("--sweep", action="store_true", help="every data type, several shapes")
    parser.add_argument("--gbit", type=gbit, help="limit the two local ranks' link (needs root)")
    args = parser.parse_args()
    sweep = [s for s in SWEEP if not args.quick or math.prod(s) <= 1 << 23]
    args.shape = args.shape or (sweep if args.sweep else SWEEP[1:2])
    args.data_type = args.data_type or (
        [*UNCOMPRESSED, *FORMATS] if args.sweep else ["fp16", "e4m3fn"]
    )
    if args.gbit and is_launched():
        parser.error("--gbit limits local ranks, so run it with plain python")
    return args


def main() -> None:
    args = options()
    if is_launched():
        device = join_ranks()
        if dist.get_world_size() < 2:
            sys.exit("a transfer needs two ranks; pass torchrun --nproc-per-node 2")
        rows, rank = measure(args, device), dist.get_rank()
        dist.destroy_process_group()
        if rank:
            return
    else:
        rows = harness.on_ranks(measure, args, torch.device("cpu"), gbit=args.gbit)
    title = "Quantize, transfer and dequantize" if args.include_quantization else "Transfer alone"
    plot = Plot("type", "speed-up", "ranks" if len(args.shape) == 1 else "shape")
    report(args, [Table("p2p", f"{title}, beside fp16", rows, plot)])


if __name__ == "__main__":
    main()
