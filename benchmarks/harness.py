"""What all benchmarks share: options, ranks, timing and memory."""

import argparse
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import network
import torch
import torch.distributed as dist
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples"))  # for their models and training loop

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def options(description: str | None, *parts: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.error = lambda message: sys.exit(f"{parser.prog}: {message}")
    if parts:
        parser.add_argument(
            "--only", nargs="+", choices=parts, default=parts, help="tables to make"
        )
    parser.add_argument("--quick", action="store_true", help="fewer and smaller runs")
    parser.add_argument("--csv", type=_writable, metavar="FILE")
    parser.add_argument("--json", type=_writable, metavar="FILE")
    parser.add_argument("--plot", type=_image, metavar="FILE")
    parser.add_argument("--docs", action="store_true", help="rewrite the tables and plots in docs/")
    return parser


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    return path


def _image(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return _writable(text)


def progress(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"... {message}", file=sys.stderr, flush=True)


def on_ranks(job: Callable[..., Any], *args: Any, ranks: int = 2, gbit: float | None = None) -> Any:
    """Runs ``job`` on gloo ranks of one thread each, and returns the last rank's result.

    With ``gbit``, the ranks are shared between two nodes with a link of that speed.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "float8comm"])
    link = nullcontext([None, None]) if gbit is None else network.two_nodes(gbit)
    with link as nodes, tempfile.TemporaryDirectory() as directory:
        workers = []
        for rank in range(ranks):
            place = rank, ranks, nodes[2 * rank // ranks], directory
            workers.append(context.Process(target=_serve, args=(*place, job, args), daemon=True))
            workers[-1].start()
        try:
            running = [worker.sentinel for worker in workers]
            while running and not any(worker.exitcode for worker in workers):
                running = list(set(running) - set(multiprocessing.connection.wait(running)))
            if any(worker.exitcode for worker in workers):
                sys.exit("a rank failed")
        finally:
            for worker in workers:
                worker.kill()
        return torch.load(f"{directory}/result", weights_only=False)


def _serve(
    rank: int, ranks: int, node: int | None, directory: str, job: Callable[..., Any], args: Any
) -> None:
    if node is not None:
        network.enter(node)
        multiply_bf16_in_fp32_if_slow()
        os.environ["GROUP_RANK"] = str(node)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ["GLOO_SOCKET_IFNAME"] = loopback if node is None else network.INTERFACE
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=ranks)
    result = job(*args)
    if rank == ranks - 1:
        torch.save(result, f"{directory}/result")
    dist.barrier()
    dist.destroy_process_group()


def choose_gpu(rank: int, ranks: int) -> torch.device:
    """For ranks on one host, before they join NCCL. They share GPUs if there are too few."""
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    if torch.version.hip is None:  # on RCCL it makes each collective wait for the last to finish
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if ranks > torch.cuda.device_count():
        # NCCL allows that if it takes them for different hosts. They talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0")
    return device


def multiply_bf16_in_fp32_if_slow() -> None:
    """Without AVX-512, bf16 products are so slow that no step would depend on the network."""

    def forward(self: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(x.float(), self.weight.float(), bias).to(x.dtype)

    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        nn.Linear.forward = forward


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def seconds(call: Callable[[], object]) -> float:
    """Returns how long a call takes until every rank has finished it."""
    dist.barrier()
    started = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - started


def bytes_out_of(call: Callable[[], object]) -> int:
    """What leaves the busier node."""
    dist.barrier()
    before = network.bytes_out()
    dist.barrier()
    call()
    dist.barrier()
    dist.all_reduce(sent := torch.tensor(network.bytes_out() - before), dist.ReduceOp.MAX)
    return int(sent)


def keep_freed_memory() -> None:
    """Stops glibc from returning memory to the system, so that neither side pays page faults."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def resident_bytes() -> int:
    """From the first call on, freed tensors leave it at once."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_resident_bytes(call: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    call()
    return _status("VmHWM")


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
