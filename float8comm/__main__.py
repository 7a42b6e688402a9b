"""Checks float8comm on this machine. Under torchrun, also measures whether it pays."""

import argparse
import math
import sys
from typing import NoReturn

import torch
import torch.distributed as dist

from float8comm.cli import accuracy, launcher, links, machine
from float8comm.cli.measure import markdown
from float8comm.distributed.algorithms.cost_model import (
    DELTA_RECIPES,
    Cluster,
    compressed_seconds,
    delta_step_seconds,
    stock_seconds,
)

# What each kind of training sends in a step, in multiples of the model.
_STEPS = {"FSDP2": ["all_gather", "all_gather", "reduce_scatter"], "DDP": ["all_reduce"]}
_NVLINK, _GPU_CODEC = 370e9, 1500e9  # assumed, for a projection with nothing to measure


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"float8comm: {message}")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def count(text: str) -> int:
    return int(positive(str(int(text))))


def _options() -> argparse.Namespace:
    parser = _Parser(prog="python -m float8comm", description=__doc__)
    parser.epilog = "python -m float8comm accuracy MODEL says what each recipe costs a model."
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
    args = parser.parse_args()
    if not args.nodes and any(value for name, value in vars(args).items() if name != "quick"):
        parser.error("a projection needs --nodes")
    if args.nodes and args.nodes > 1 and not args.network and not launcher.is_launched():
        parser.error("a projection needs --network, or torchrun on two nodes to measure it")
    return args


def _say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def _check_machine(device: torch.device) -> None:
    _say(f"versions     {machine.versions()}")
    _say(f"device       {'CPU' if device.type == 'cpu' else torch.cuda.get_device_name(device)}")
    _say(f"FP8 weights  {machine.gate(device)}")
    try:
        _say(f"kernels      {machine.kernels_in_use(device)}")
    except (ValueError, RuntimeError) as error:
        sys.exit(f"float8comm: {error}")
    if failed := machine.self_test(device):
        sys.exit(f"self-test    FAILED for {', '.join(failed)}; set FLOAT8COMM_KERNELS=reference")
    _say("self-test    passed")


def _measure(device: torch.device, quick: bool) -> dict[str, float]:
    """Returns the rates that it could measure, by their names in ``Cluster``."""
    sizes = [1 << n for n in range(12, 23 if quick else 27 if device.type == "cpu" else 31, 2)]
    nodes = launcher.nodes(device)
    rates = {"codec": machine.codec_rate(device)} | links.link_rates(nodes, sizes[-1] // 4, device)
    _say(f"ranks        {dist.get_world_size()} on {len(nodes)} node(s), {dist.get_backend()}")
    for name, rate in rates.items():
        speed = f"{rate / 1e9:.3g} GB/s ({rate * 8 / 1e9:.3g} Gbit/s)"
        _say(
            f"{name.replace('_', ' '):<13}{f'{rate * 1e6:.0f} µs' if name == 'latency' else speed}"
        )
    rows = [links.verdict(*item) for item in links.survey(sizes, device).items()]
    _say(f"\nMeasured, beside torch.distributed in bf16:\n\n{markdown(rows)}")
    return rates | {"ranks_per_node": len(nodes[0])}


def _project(args: argparse.Namespace, measured: dict[str, float]) -> None:
    network = args.network * 1e9 / 8 if args.network else measured.get("network")
    if network is None and args.nodes > 1:
        sys.exit("float8comm: these ranks share one node, so a projection needs --network")
    cluster = Cluster(
        args.nodes,
        args.ranks_per_node or int(measured.get("ranks_per_node", 8)),
        network or math.inf,
        args.local * 1e9 if args.local else measured.get("local", _NVLINK),
        args.codec * 1e9 if args.codec else measured.get("codec", _GPU_CODEC),
        on_gloo=bool(measured) and dist.get_backend() == "gloo",
    )
    if latency := args.latency * 1e-6 if args.latency else measured.get("latency"):
        cluster = cluster._replace(latency=latency)
    if cluster.ranks == 1:
        sys.exit("float8comm: one rank sends nothing; project to more")
    parameters, layers, rows = args.parameters or 8e9, args.layers or 32, []
    for name, collectives in _STEPS.items():
        stock, ours = (
            layers * sum(seconds(cluster, each, 2 * parameters / layers) for each in collectives)
            for seconds in (stock_seconds, compressed_seconds)
        )
        row = {"step": name, "bf16 ms": stock * 1e3, "fp8 ms": ours * 1e3, "speed-up": stock / ours}
        for recipe in DELTA_RECIPES if name == "FSDP2" else ():
            taken = layers * delta_step_seconds(cluster, 2 * parameters / layers, recipe)
            row |= {f"{recipe} ms": taken * 1e3, f"{recipe} speed-up": stock / taken}
        rows.append(row | {"pays": "yes, if communication is exposed" if stock > ours else "no"})
    _say(
        f"\nProjection, not a measurement: the communication of one step, beside a bf16 ring.\n"
        f"{parameters:.3g} parameters in {layers} layers; "
        f"{cluster.nodes} nodes of {cluster.ranks_per_node} ranks; "
        f"network {cluster.network * 8 / 1e9:.4g} Gbit/s a node; {cluster.local / 1e9:.4g} GB/s "
        f"inside a node; codec {cluster.codec / 1e9:.4g} GB/s; "
        f"{cluster.latency * 1e6:.3g} µs a hop.\n\n{markdown(rows)}"
    )


def main() -> None:
    if sys.argv[1:2] == ["accuracy"]:
        accuracy.add_arguments(parser := _Parser(prog="python -m float8comm accuracy"))
        accuracy.run(parser, parser.parse_args(sys.argv[2:]))
        return
    args, measured = _options(), {}
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if launcher.is_launched():
        device = launcher.join()
    _check_machine(device)
    if dist.is_initialized() and dist.get_world_size() > 1:
        measured = _measure(device, args.quick)
    elif not args.nodes:
        _say("\nTo measure your links: torchrun --nproc-per-node 2 -m float8comm")
    if args.nodes:
        _project(args, measured)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
