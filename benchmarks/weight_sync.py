"""WeightSender and WeightReceiver beside two other ways to reach an engine. It needs root."""

import io
import socket
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

import fsspec
import harness
import network
import torch
import torch.distributed as dist
import zstandard
from fsspec.implementations.local import LocalFileSystem
from report import Row, Table, report
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from float8comm import PerBlock, WireFormat
from float8comm.distributed import WeightReceiver, WeightSender

MIB = 1 << 20
BLOCKS = WireFormat(granularity=PerBlock([128, 128]))
BASELINE = "gather and send"


class Link:
    """A connection from the trainer's node to the engine's, which counts what it carries."""

    def __init__(self, nodes: list[int]) -> None:
        self._trainer, self._queue, self.nbytes = ThreadPoolExecutor(1), ThreadPoolExecutor(1), 0
        self._trainer.submit(network.enter, nodes[0]).result()
        self._queue.submit(network.enter, nodes[1]).result()
        with self._queue.submit(socket.create_server, ("10.0.0.2", 0)).result() as server:
            self._out = self._trainer.submit(
                socket.create_connection, server.getsockname()
            ).result()
            self._in, _ = server.accept()
        self._out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def carry(self, data: Any) -> memoryview:
        return self._queue.submit(self._carry, memoryview(data).cast("B")).result()

    def _carry(self, data: memoryview) -> memoryview:
        self._trainer.submit(self._out.sendall, data)
        arrived = torch.empty(len(data), dtype=torch.uint8).numpy().data
        self._in.recv_into(arrived, len(data), socket.MSG_WAITALL)
        self.nbytes += len(data)
        return arrived


class AcrossLink(LocalFileSystem):
    """The trainer's disk as the engine sees it."""

    protocol, link = "across", None

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix("across://")

    def _open(self, path: str, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(self.link.carry(Path(path).read_bytes()))


def sharded(layers: int) -> nn.Module:
    """Returns fp32 masters of deviation 0.02."""
    model = fully_shard(nn.Sequential(*(nn.Linear(2048, 3072, bias=False) for _ in range(layers))))
    torch.manual_seed(dist.get_rank())
    for shard in shards_of(model):
        shard.normal_(0, 0.02)
    return model


def shards_of(model: nn.Module) -> list[Tensor]:
    return [parameter.detach().to_local() for parameter in model.parameters()]


def gather_and_send(model: nn.Module, link: Link | None) -> None:
    for weight in model.state_dict().values():
        whole = weight.bfloat16().full_tensor()
        if link:
            link.carry(whole.view(torch.uint8).numpy())


def xor_with_zstd(model: nn.Module, link: Link | None, folder: Path) -> Callable[[], None]:
    """Each rank writes its shards' XOR with their last bits. The engine keeps whole tensors."""
    last = [shard.bfloat16().view(torch.int16) for shard in shards_of(model)]
    held = [p.detach().bfloat16().full_tensor().view(torch.int16) for p in model.parameters()]
    compressor, decompressor = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()

    def sync() -> None:
        for index, shard in enumerate(shards_of(model)):
            old, last[index] = last[index], shard.bfloat16().view(torch.int16)
            data = compressor.compress(old.bitwise_xor_(last[index]).numpy().data)
            (folder / f"{index}-{dist.get_rank()}").write_bytes(data)
        dist.barrier()
        for index, whole in enumerate(held if link else []):
            for rank, part in enumerate(whole.chunk(dist.get_world_size())):
                data = link.carry((folder / f"{index}-{rank}").read_bytes())
                change = torch.empty_like(part)
                decompressor.stream_reader(data).readinto(change.numpy().data.cast("B"))
                part ^= change

    return sync


def ours(model: nn.Module, link: Link | None, folder: Path, **options: Any) -> Callable[[], None]:
    sender, receiver = WeightSender(model, folder, **options), WeightReceiver(f"across://{folder}")

    def sync() -> None:
        sender.send()
        if link:
            deque(receiver.updates(), maxlen=0)

    sync()
    return sync


def speed(folder: Path, nodes: list[int], change: str, layers: int, repeats: int) -> list[Row]:
    harness.keep_freed_memory()
    fsspec.register_implementation("across", AcrossLink)
    AcrossLink.link = link = Link(nodes) if dist.get_rank() == 1 else None
    model = sharded(layers)
    shards = shards_of(model)
    before = [shard.clone() for shard in shards]
    after = [shard + float(change) * torch.randn_like(shard) for shard in shards]
    sides = {
        BASELINE: lambda: gather_and_send(model, link),
        "XOR and zstd": xor_with_zstd(model, link, folder),
        "WeightSender": ours(model, link, folder / "bf16"),
        "WeightSender, FP8": ours(model, link, folder / "fp8", format=BLOCKS),
    }
    times, nbytes = {side: [] for side in sides}, {}
    for _, state in zip(range(repeats + 1), cycle([after, before]), strict=False):
        torch._foreach_copy_(shards, state)
        for side, sync in sides.items():
            start = link.nbytes if link else 0
            times[side].append(harness.seconds(sync))
            nbytes.setdefault(side, []).append(link.nbytes - start if link else 1)
    ms = {side: 1e3 * statistics.median(found[1:]) for side, found in times.items()}
    return [
        {"change": change, "side": side, "ms": ms[side], "speed-up": ms[BASELINE] / ms[side]}
        | {"share of bf16's bytes": f"{statistics.median(nbytes[side]) / nbytes[BASELINE][0]:.4f}"}
        for side in sides
    ]


def memory(folder: Path, layers: int) -> Row:
    def extra(call: Callable[[], object]) -> float:
        before = harness.resident_bytes()
        return (harness.peak_resident_bytes(call) - before) / MIB

    def send_twice(model: nn.Module, folder: Path) -> None:
        sender = WeightSender(model, folder)
        for _ in range(2):
            torch._foreach_mul_(shards_of(model), 1.0001)
            sender.send()

    def receive(folder: Path) -> None:
        deque(WeightReceiver(folder).updates(), maxlen=0)

    harness.resident_bytes()  # or the heap that building the model frees would hold later tensors
    send_twice(sharded(1), folder / "warm"), receive(folder / "warm")
    model = sharded(layers)
    size = sum(2 * parameter.numel() for parameter in model.parameters()) / MIB
    return {"model, MiB": size, "shard, MiB": size / dist.get_world_size()} | {
        "sender, MiB": extra(lambda: send_twice(model, folder / "sync")),
        "receiver, MiB": extra(lambda: receive(folder / "sync")),
    }


def on_ranks_with_a_folder(job: Callable[..., Any], *args: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return harness.on_ranks(job, Path(folder), *args)


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "speed" in only:
        rows, sizes = [], (4, 3) if quick else (16, 7)
        with network.two_nodes(1) as nodes:
            for change in "2e-7", "4e-6":
                rows += on_ranks_with_a_folder(speed, nodes, change, *sizes)
        yield Table("sync", "From 2 ranks to an engine, 1 Gbit/s", rows)
    if "memory" in only:
        rows = [on_ranks_with_a_folder(memory, layers) for layers in (8, 80)]
        yield Table("sync-memory", "Peak memory beyond the model", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "speed", "memory").parse_args()
    report(args, tables(args.only, args.quick))
