"""Checks float8comm on this machine. Under torchrun, also measures whether it pays."""

import argparse
import math
import sys
from functools import partial
from importlib import metadata
from itertools import takewhile
from typing import Any, NamedTuple, TextIO

import torch
import torch.distributed as dist
from torchao.quantization import PerRow, PerTensor

from float8comm import _compat, codec, hardware
from float8comm.cli.measure import (
    COLLECTIVES,
    Row,
    alternate,
    collective,
    is_launched,
    join_ranks,
    markdown,
    ranks_by_node,
)
from float8comm.codec import reference
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING
from float8comm.codec.segment import Segment
from float8comm.config import RECIPES, Float8CommConfig
from float8comm.distributed.algorithms.cost_model import Cluster, step_seconds
from float8comm.distributed.transport import Signature, Steps
from float8comm.distributed.transport.launch import Call, launch
from float8comm.format import MXFP8, NVFP4, WIRE_DTYPES, WireFormat, describe
from float8comm.tracking import track

# For a projection with nothing to measure: nodes of GPUs with NVLink.
_ASSUMED = {"ranks_per_node": 8, "network": math.inf, "local": 370e9, "codec": 1500e9}
_UNITS = {"ranks_per_node": 1, "network": 1e9 / 8, "local": 1e9, "codec": 1e9, "latency": 1e-6}
_WIN = 1.05  # less than this is noise


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def count(text: str) -> int:
    return int(positive(str(int(text))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="measure only up to 4 MiB")
    cluster = parser.add_argument_group("projection", "What you leave out is measured or assumed.")
    cluster.add_argument("--nodes", type=count, help="project to this many nodes")
    cluster.add_argument("--ranks-per-node", type=count)
    cluster.add_argument("--network", type=positive, metavar="GBIT", help="Gbit/s out of a node")
    cluster.add_argument("--local", type=positive, metavar="GB", help="GB/s a rank, inside a node")
    cluster.add_argument("--codec", type=positive, metavar="GB", help="GB/s of bf16 encoded")
    cluster.add_argument("--parameters", type=positive, metavar="N", help="model size (8e9)")
    cluster.add_argument("--layers", type=count, help="collectives that share the model (32)")
    cluster.add_argument("--latency", type=positive, metavar="US", help="µs a hop between nodes")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not args.nodes and any(value for name, value in vars(args).items() if name != "quick"):
        parser.error("a projection needs --nodes")
    if args.nodes and args.nodes > 1 and not args.network and not is_launched():
        parser.error("a projection needs --network, or torchrun on two nodes to measure it")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if is_launched():
        device = join_ranks()
    _check_machine(parser, device)
    measured = {}
    if dist.is_initialized() and dist.get_world_size() > 1:
        measured = _measure(device, args.quick)
    elif not args.nodes:
        _say("\nTo measure your links: torchrun --nproc-per-node 2 -m float8comm")
    if args.nodes:
        _project(_cluster(parser, args, measured), args.parameters or 8e9, args.layers or 32)
    if dist.is_initialized():
        dist.destroy_process_group()


def _say(text: str, file: TextIO | None = None) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, file=file, flush=True)


def _check_machine(parser: argparse.ArgumentParser, device: torch.device) -> None:
    _say(f"versions     {', '.join(map(_version, ['float8comm', 'torch', 'torchao', 'triton']))}")
    _say(f"device       {'CPU' if device.type == 'cpu' else torch.cuda.get_device_name(device)}")
    _say(f"FP8 weights  {_gate(device)}")
    try:
        _say(f"kernels      {_kernels_in_use(device)}")
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if failed := self_test(device):
        sys.exit(f"self-test    FAILED for {', '.join(failed)}; set FLOAT8COMM_KERNELS=reference")
    _say("self-test    passed")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _gate(device: torch.device) -> str:
    answers = []
    for name, granularity in ("per tensor", PerTensor()), ("per row or group", PerRow()):
        try:
            hardware.check_weight_format(WireFormat(None, granularity), device)
            answers.append(f"{name}: yes")
        except hardware.UnsupportedHardwareError:
            answers.append(f"{name}: only with emulate=True")
    return "; ".join(answers)


def _kernels_in_use(device: torch.device) -> str:
    chosen = codec.select(torch.empty(0, device=device))
    name = chosen.__name__.rpartition(".")[2]
    if name == "native":
        return f"native ({chosen.INSTRUCTION_SETS[chosen.instruction_set]})"
    return f"{name} (slow)" if chosen is reference else name


def self_test(device: torch.device) -> list[str]:
    """Returns the formats in which the kernels differ from the reference."""
    values = torch.randn(2, 5008, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[0, :128], values[1, 300] = 0, torch.inf
    formats = [*map(WireFormat, WIRE_DTYPES), WireFormat(torch.int8, rotate=True), MXFP8, NVFP4]
    failed = []
    for format in *formats, WireFormat(torch.bfloat16):
        values = values.float() * 1.1 if format.dtype == torch.bfloat16 else values
        layout = Layout.packed([Segment.of(values.shape[1:], format, values.dtype, values.device)])
        results: list[torch.Tensor] = []
        for x in values.to(device), values:
            chosen = reference if results else codec.select(x)
            messages, out = x.new_zeros((2, layout.nbytes), dtype=torch.uint8), torch.zeros_like(x)
            chosen.encode(layout, x, messages, messages, DEFAULT_ROUNDING)
            chosen.decode(layout, messages[:1], messages[:1], out[:1])
            chosen.decode_sum(layout, messages[:, None], x[:1], 1, 0.5, out[1:])
            results.append(torch.cat([messages, out.float().nan_to_num(-1)], 1).cpu())
        if not torch.equal(*results):
            failed.append(describe(format))
    return failed


def _measure(device: torch.device, quick: bool) -> dict[str, float]:
    """Returns the rates that it could measure, by their names in ``Cluster``."""
    sizes = [1 << n for n in range(12, 23 if quick else 27 if device.type == "cpu" else 31, 2)]
    nodes = ranks_by_node(device)
    rates = {"codec": codec_rate(device)} | link_rates(nodes, sizes[-1] // 4, device)
    _say(f"ranks        {dist.get_world_size()} on {len(nodes)} node(s), {dist.get_backend()}")
    for name, rate in rates.items():
        speed = f"{rate / 1e9:.3g} GB/s ({rate * 8 / 1e9:.3g} Gbit/s)"
        _say(
            f"{name.replace('_', ' '):<13}{f'{rate * 1e6:.0f} µs' if name == 'latency' else speed}"
        )
    rows = []
    for name in COLLECTIVES:
        _say(f"... timing {name}", sys.stderr)
        timings = [time_collective(name, n, device, 9 if n < 1 << 22 else 3) for n in sizes]
        rows.append(verdict(name, timings))
    _say(f"\nMeasured, beside torch.distributed in bf16:\n\n{markdown(rows)}")
    return rates | {"ranks_per_node": len(nodes[0])}


def codec_rate(device: torch.device) -> float:
    """Bytes of bf16 a second, in one direction."""
    x = torch.randn(1, 1 << (23 if device.type == "cpu" else 26), device=device).bfloat16()
    layout = Layout.packed([Segment.of(x.shape, WireFormat(), x.dtype, x.device)])
    message = codec.encode(layout, x)
    calls = {"both": lambda: codec.decode(layout, codec.encode(layout, x, message), x)}
    return 2 * x.nbytes / alternate(calls, 7, device)["both"]


class Timing(NamedTuple):
    nbytes: int
    stock: float
    compressed: float

    @property
    def speed_up(self) -> float:
        return self.stock / self.compressed


def time_collective(name: str, nbytes: int, device: torch.device, repeats: int) -> Timing:
    ranks = dist.get_world_size()
    whole = torch.randn(max(nbytes // 2 // ranks, 1) * ranks, device=device).bfloat16()
    formats = {"stock": None, "compressed": WireFormat()}
    calls = {side: collective(name, whole.clone(), format) for side, format in formats.items()}
    return Timing(nbytes, **alternate(calls, repeats, device))


def verdict(name: str, timings: list[Timing]) -> Row:
    """Says whether compression wins, which is from the size after which it never stops winning."""
    wins = list(takewhile(lambda timing: timing.speed_up >= _WIN, reversed(timings)))
    largest = timings[-1]
    return {
        "collective": name,
        "compression wins": f"from {_size(wins[-1].nbytes)}" if wins else "never",
        f"bf16 ms at {_size(largest.nbytes)}": largest.stock * 1e3,
        "fp8 ms": largest.compressed * 1e3,
        "speed-up": largest.speed_up,
    }


def _size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= 1 << 20 else f"{nbytes >> 10} KiB"


def link_rates(nodes: list[list[int]], nbytes: int, device: torch.device) -> dict[str, float]:
    """Measures ``Cluster``'s rates, for the links that these nodes have. All ranks send at once."""
    rates = {"local": _local_rate(nbytes, device)} if len(nodes[0]) > 1 else {}
    if len(nodes) > 1:
        pairs = list(zip(nodes[0], nodes[1], strict=False))
        rates["network"] = len(pairs) * _rate(pairs + [(b, a) for a, b in pairs], nbytes, device)
        rates["one_way"] = len(pairs) * _rate(pairs, nbytes, device)
        if device.type == "cpu":  # on a GPU this would time the launch, and NCCL's figure stands
            rates["latency"] = 16 / _rate(pairs, 16, device)
    return rates


def _local_rate(nbytes: int, device: torch.device) -> float:
    """Measures the rate inside a node, on the node's own communicator.

    On the whole group's, NCCL would use one or two channels.
    """
    boxes = torch.zeros(2, nbytes, dtype=torch.uint8, device=device)

    def exchange(call: Call) -> None:
        transport = call.transport
        has_two_levels = transport.geometry.topology.has_two_levels
        node = transport.levels.node if has_two_levels else transport.everyone

        def steps() -> Steps[None]:
            rows = boxes[:, : nbytes // (4 * node.size) * 4 * node.size]
            if transport.tuning.backend_sums_in_node:  # an all-to-all would take memory for good
                sums, terms = rows.view(torch.float32)[:, None]
                yield node.reduce_scatter(sums[:, : terms.numel() // node.size], terms, call.meter)
            else:
                inbox, outbox = rows.unflatten(1, (node.size, -1))
                yield node.all_to_all(inbox, outbox, call.meter, 1.0)

        transport.run(Signature("a test of the links", nbytes, nbytes), [steps()])

    run = partial(launch, "links", _compat.default_group(), exchange, [], [boxes])
    with track() as traffic:
        run()
    return traffic.bytes_sent / alternate({"exchange": run}, 9, device)["exchange"]


def _rate(transfers: list[tuple[int, int]], nbytes: int, device: torch.device) -> float:
    sent, received = torch.zeros(2, nbytes, dtype=torch.uint8, device=device)
    rank = dist.get_rank()
    ops = [dist.P2POp(dist.irecv, received, source) for source, to in transfers if to == rank]
    ops += [dist.P2POp(dist.isend, sent, to) for source, to in transfers if source == rank]

    def transfer() -> None:
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()

    return nbytes / alternate({"transfer": transfer}, 9, device)["transfer"]


def _cluster(
    parser: argparse.ArgumentParser, args: argparse.Namespace, measured: dict[str, float]
) -> Cluster:
    """Takes each figure from the options, or else as it was measured, or else as it is assumed."""
    options = vars(args)
    given = {name: options[name] * unit for name, unit in _UNITS.items() if options[name]}
    if args.nodes > 1 and "network" not in measured | given:
        parser.error("these ranks share one node, so a projection needs --network")
    on_gloo = bool(measured) and dist.get_backend() == "gloo"
    figures: dict[str, Any] = _ASSUMED | measured | given
    cluster = Cluster(args.nodes, on_gloo=on_gloo, **figures)
    if cluster.ranks == 1:
        parser.error("one rank sends nothing; project to more")
    return cluster


def _project(cluster: Cluster, parameters: float, layers: int) -> None:
    rows = []
    for wrapper in "FSDP2", "DDP":
        layer = partial(step_seconds, cluster, wrapper, 2 * parameters / layers)
        for recipe in RECIPES:
            dtype = torch.float32 if recipe == "16bit" else torch.bfloat16
            stock = layers * layer(None, dtype) * 1e3
            ours = layers * layer(Float8CommConfig.from_recipe_name(recipe), dtype) * 1e3
            row: Row = {"step": wrapper, "recipe": recipe, "stock ms": stock, "ms": ours}
            pays = "yes, if communication is exposed" if stock / ours >= _WIN else "no"
            rows.append(row | {"speed-up": stock / ours, "pays": pays})
    _say(
        f"\nProjection, not a measurement: the communication of one step, beside a bf16 ring.\n"
        'The rows of "16bit" reduce fp32 gradients, and so does their stock.\n'
        f"{parameters:.3g} parameters in {layers} layers; "
        f"{cluster.nodes} nodes of {cluster.ranks_per_node} ranks; "
        f"network {cluster.network * 8 / 1e9:.4g} Gbit/s a node; {cluster.local / 1e9:.4g} GB/s "
        f"inside a node; codec {cluster.codec / 1e9:.4g} GB/s; "
        f"{cluster.latency * 1e6:.3g} µs a hop.\n\n{markdown(rows)}"
    )
