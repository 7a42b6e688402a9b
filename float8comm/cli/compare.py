"""Times a training script's own steps under stock PyTorch and under each recipe."""

# Each rank's command only supervises. For each run it starts a copy of itself, the worker, which
# runs the script. They all speak through the launcher's store.

import argparse
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from importlib.machinery import ModuleSpec
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from tqdm import tqdm

from float8comm import _compat, hardware
from float8comm.cli.check import count
from float8comm.cli.measure import Row, markdown
from float8comm.cli.run import Compressor, add_script_arguments, execute, find_script, rank_and_size
from float8comm.config import RECIPES
from float8comm.tracking import Traffic, track

STOCK = "stock"
WARM_UP = 5  # steps, in which kernels compile, DDP rebuilds its buckets and deltas get their copy
_LEAST_NOISE = 1.05  # two runs of one program differ by this much, however even their steps are
_MILDEST_FIRST = "lossless", "16bit", "accurate", "fp8", "4bit"
_JSON_KEYS = "step_seconds", "speedup", "bytes_between_nodes", "peak_memory"
_WORKER = "FLOAT8COMM_WORKER"  # holds a worker's run, and its pipe from the supervisor
_TIMEOUT = timedelta(minutes=10)
_CPU = torch.device("cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipes", default=",".join(RECIPES), metavar="A,B", help="default: all")
    parser.add_argument("--steps", type=count, default=10, metavar="N", help="to time in each run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="which rank 0 writes")
    add_script_arguments(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    worker, (rank, size) = os.environ.pop(_WORKER, None), rank_and_size()
    recipes = list(dict.fromkeys(name.strip() for name in args.recipes.split(",")))
    if unknown := [name for name in recipes if name not in RECIPES]:
        parser.error(f"unknown recipe {unknown[0]!r}; use some of {','.join(RECIPES)}")
    script = find_script(parser, args)
    if args.json and rank == 0 and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write to {args.json}")
    if not (rank < size and os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        parser.error(
            "start compare on each rank, with torchrun or with RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT set"
        )
    if worker:
        name, pipe = worker.split()
        _Worker(name, args, int(pipe)).run(script)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a wait in the store would put off Python's own
    try:
        sys.exit(_compare([STOCK, *recipes], args, rank, size))
    except dist.DistError as error:
        parser.error(f"lost touch with the other ranks: {str(error).splitlines()[0]}")


def _keys_of(name: str, store: dist.Store) -> dist.Store:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"float8comm/compare/{attempt}/{name}", store)


def _compare(names: list[str], args: argparse.Namespace, rank: int, size: int) -> int:
    """Returns the exit status, which is the same on all ranks."""

    def say(message: str) -> None:
        if rank == 0:
            print(f"float8comm: {message}", file=sys.stderr, flush=True)

    shared, _, _ = next(dist.rendezvous("env://", rank, size, timeout=_TIMEOUT))
    say(
        f"{args.script} will run {len(names)} times, for {WARM_UP + args.steps} steps each. "
        "Whatever it writes in those steps is written once for each run."
    )
    results, status = {}, 0
    for number, name in enumerate(names, 1):
        say(f"run {number} of {len(names)}: {name}")
        store = _keys_of(name, shared)
        store.set(f"ended/{rank}", _supervise(name, store, rank, size))
        if rank == 0:
            outcomes = store.multi_get([f"ended/{other}" for other in range(size)])
            result = results[name] = _combine([json.loads(text) for text in outcomes])
            if "error" in result:
                say(f"the {name} run failed: {result['error']}")
            is_fatal = "error" in result and (name == STOCK or result.get("is_interrupt"))
            if name == names[-1] and not is_fatal:
                _report(results, args.json)
            store.set("status", str(result["status"] if is_fatal else 0))
        if status := int(store.get("status")):
            break
    _meet(store, "left", size)
    if rank == 0:  # which may be the store's host
        _have_met(store, "left", seconds=60)
    return status


def _supervise(name: str, store: dist.Store, rank: int, size: int) -> str:
    """Runs this rank's worker until all finish or one fails, and returns its outcome."""
    (theirs, ours), interrupts = os.pipe(), []
    signals = signal.SIGINT, signal.SIGTERM
    for number in signals:
        signal.signal(number, lambda number, _: interrupts.append(number))
    worker = subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:]],
        env=os.environ | {_WORKER: f"{name} {theirs}"},
        pass_fds=[theirs],
        start_new_session=True,  # so that one signal also ends its data loaders
    )

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, number)

    try:
        while worker.poll() is None and not interrupts and not store.check(["over"]):
            with suppress(subprocess.TimeoutExpired):
                worker.wait(1)
        status = worker.poll()
        store.set("over", "")
        # All stop before any dies, or a lost connection would send the others into ``finally``.
        send(signal.SIGSTOP)
        _meet(store, "stopped", size)
        _have_met(store, "stopped", seconds=10)
    finally:
        send(signal.SIGKILL)
        worker.wait()
        os.close(theirs)
        os.close(ours)
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
    # The failure with the lowest order is the cause. A worker's own exceptions count from 1.
    if interrupts:
        error = {"error": "it was interrupted", "status": 128 + interrupts[0], "order": -1}
        return json.dumps(error | {"is_interrupt": True})
    if store.check([key := f"outcome/{rank}"]):
        return store.get(key).decode()
    if status is None:
        return json.dumps({"error": "another rank failed", "status": 1, "order": sys.maxsize})
    how = f"got signal {-status}" if status < 0 else f"exited with status {status}"
    status = 128 - status if status < 0 else status or 1
    return json.dumps({"error": f"rank {rank} {how}", "status": status, "order": 0})


def _meet(store: dist.Store, place: str, size: int) -> None:
    if store.add(f"{place}/ranks", 1) == size:
        store.set(place, "")


def _have_met(store: dist.Store, place: str, seconds: float) -> bool:
    try:
        store.wait([place], timedelta(seconds=seconds))
    except dist.DistStoreError:
        return False
    return True


class _Worker:
    """Runs the script, times its steps, and halts after the last."""

    def __init__(self, name: str, args: argparse.Namespace, pipe: int) -> None:
        threading.Thread(target=_end_with_supervisor, args=(pipe,), daemon=True).start()
        self._args, (self._rank, self._size) = args, rank_and_size()
        server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self._store = _keys_of(name, server)
        self._compressor = (
            None if name == STOCK else Compressor(name, args, self._ending_on_failure)
        )
        self._first: Optimizer | None = None
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._depth = 0  # a subclass's step may call its parent's, and both run the hooks
        self._marks: list[Any] = []  # when each step ended
        self._needed, self._peak_memory = WARM_UP + args.steps, 0
        self._tracking, self._traffic = ExitStack(), Traffic(error=False)
        self._progress = tqdm(desc=name, total=self._needed, unit="step", disable=self._rank > 0)
        _compat.override(distributed_c10d, "rendezvous", self._rendezvous)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _rendezvous(self, url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
        """Keeps this run from reading the addresses that an earlier one left in the store."""
        store = dist.PrefixStore("script", self._store.clone())  # type: ignore[attr-defined]
        yield store, self._rank if rank < 0 else rank, self._size if size < 0 else size

    def run(self, script: ModuleSpec) -> NoReturn:
        with self._ending_on_failure():
            execute(script, self._args.script_arguments)
        self._fail(
            f"the script ended after {len(self._marks)} optimiser steps, and needs "
            f"{self._needed}: {WARM_UP} to warm up, and --steps {self._args.steps}"
            + "; only the first optimiser's steps count"
            * (len(self._optimizers) > 1)
        )

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except SystemExit as exit:
            status = exit.code if isinstance(exit.code, int) else 1
            self._fail(f"rank {self._rank} called sys.exit({exit.code!r})", status)
        except BaseException as exception:
            traceback.print_exc()
            self._fail(f"{type(exception).__name__}: {exception}".splitlines()[0])

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._first is None:
            self._first = optimizer
        self._optimizers.add(optimizer)
        self._depth += optimizer is self._first

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is not self._first:
            return
        self._depth -= 1
        device = next((p.device for g in optimizer.param_groups for p in g["params"]), _CPU)
        if self._depth or hardware.is_capturing(device):
            return
        self._marks.append(_mark(device))
        self._peak_memory = max(self._peak_memory, _peak_memory(device))  # a script may reset it
        self._progress.update()
        if len(self._marks) == WARM_UP:
            self._traffic = self._tracking.enter_context(track())
        if len(self._marks) == self._needed:
            self._tracking.close()
            self._publish(self._outcome())
            self._flush()
            _meet(self._store, "over", self._size)
        if len(self._marks) >= self._needed:
            # A rank that still needs this one, as in a pipeline's backward, gets another step.
            patience = 30 + 5 * max(_seconds_between(self._marks[WARM_UP - 1 :]))
            if _have_met(self._store, "over", patience):
                _wait_to_be_killed()

    def _outcome(self) -> Row:
        seconds = sorted(_seconds_between(self._marks[WARM_UP - 1 :]))
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        traffic, steps = self._traffic, len(seconds)
        return {
            "step_seconds": statistics.median(seconds),
            "quartiles": [seconds[steps // 4], seconds[-1 - steps // 4]],
            "bytes_between_nodes": traffic.bytes_between_nodes / steps,
            "uncompressed": traffic.bytes_between_nodes_uncompressed / steps,
            "is_tracked": traffic.bytes_uncompressed > 0,
            "saves_bytes": traffic.bytes_sent < traffic.bytes_uncompressed,
            "peak_memory": self._peak_memory,
            "learning_rate": max((float(group.get("lr") or 0) for group in groups), default=0.0),
            "why_exact": self._compressor and self._compressor.why_nothing_is_compressed(),
        }

    def _publish(self, outcome: Row) -> None:
        self._store.compare_set(f"outcome/{self._rank}", "", json.dumps(outcome))

    def _fail(self, error: str, status: int = 1) -> NoReturn:
        self._flush()
        self._publish({"error": error, "status": status, "order": self._store.add("failures", 1)})
        self._store.set("over", "")
        _wait_to_be_killed()

    def _flush(self) -> None:
        self._progress.close()
        with suppress(OSError, ValueError):  # the script may have closed them
            sys.stdout.flush()
            sys.stderr.flush()


def _wait_to_be_killed() -> NoReturn:
    """Neither unwinds nor hangs up, so that no rank's ``finally`` saves a half-trained model."""
    while True:
        signal.pause()


def _end_with_supervisor(pipe: int) -> None:
    os.read(pipe, 1)  # which returns once the supervisor has gone, even by SIGKILL
    os.killpg(0, signal.SIGKILL)


def _mark(device: torch.device) -> Any:
    """On a GPU it is an event, since waiting would keep the host from running ahead."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


def _seconds_between(marks: list[Any]) -> list[float]:
    if isinstance(marks[-1], float):
        return [end - start for start, end in pairwise(marks)]
    marks[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]


def _peak_memory(device: torch.device) -> int:
    if torch.cuda.is_initialized():  # under CPU offload, the optimiser's device is not the GPU
        return torch.cuda.max_memory_allocated(device if device.type == "cuda" else None)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _combine(outcomes: list[Row]) -> Row:
    """Makes a run's result of its ranks'."""
    if failures := [outcome for outcome in outcomes if "error" in outcome]:
        return min(failures, key=lambda failure: failure["order"])
    result = dict(max(outcomes, key=lambda outcome: outcome["step_seconds"]))
    for key in "bytes_between_nodes", "uncompressed":
        result[key] = round(statistics.mean(outcome[key] for outcome in outcomes))
    for key in "peak_memory", "is_tracked", "saves_bytes", "learning_rate":
        result[key] = max(outcome[key] for outcome in outcomes)
    if not all(outcome["why_exact"] for outcome in outcomes):
        result["why_exact"] = None if result["saves_bytes"] else "it saves no bytes in this job"
    return result


def _report(results: dict[str, Row], path: Path | None) -> None:
    timed = {name: result for name, result in results.items() if "error" not in result}
    tracked = [r["uncompressed"] for name, r in timed.items() if name != STOCK and r["is_tracked"]]
    exact_bytes = None if timed[STOCK]["saves_bytes"] else max(tracked, default=None)
    for name, result in timed.items():
        result["speedup"] = timed[STOCK]["step_seconds"] / result["step_seconds"]
        if name == STOCK or not result["is_tracked"]:  # ``track()`` sees none of stock's calls
            result["bytes_between_nodes"] = exact_bytes
    rows = [_row(name, result, timed[STOCK]) for name, result in results.items()]
    print(f"\n{markdown(rows)}\n\n{verdict(timed)}", flush=True)
    if path:
        entries = {
            name: {key: result.get(key) for key in (*_JSON_KEYS, "error")}
            for name, result in results.items()
        }
        path.write_text(json.dumps(entries, indent=2) + "\n")


def _row(name: str, result: Row, stock: Row) -> Row:
    if "error" in result:
        return {"recipe": name, "note": f"failed: {result['error']}"}
    notes = ["the script compresses by itself"] if name == STOCK and result["saves_bytes"] else []
    if name != STOCK and result["why_exact"]:
        notes.append(f"compressed nothing, since {result['why_exact']}")
    elif name != STOCK and RECIPES[name].get("weight_deltas"):
        notes.append(f"at a learning rate of {result['learning_rate']:.2g}")
    if name != STOCK and not (_is_faster(result, stock) or _is_faster(stock, result)):
        notes.insert(0, "inside the noise")
    sent = result["bytes_between_nodes"]
    return {
        "recipe": name,
        "step, ms": result["step_seconds"] * 1000,
        "speed-up": result["speedup"],
        "between nodes, MB": None if sent is None else sent / 1e6,
        "peak memory, GB": result["peak_memory"] / 1e9,
        "note": "; ".join(notes),
    }


def _is_faster(one: Row, other: Row) -> bool:
    """Returns whether the difference is beyond the noise: the middle halves do not overlap."""
    is_clear = one["step_seconds"] * _LEAST_NOISE < other["step_seconds"]
    return is_clear and one["quartiles"][1] < other["quartiles"][0]


def verdict(timed: dict[str, Row]) -> str:
    """Chooses the recipe that changes the numbers least, of those that no other clearly beats."""
    working = [name for name in _MILDEST_FIRST if name in timed and not timed[name]["why_exact"]]
    paying = [name for name in working if _is_faster(timed[name], timed[STOCK])]

    def best(names: list[str]) -> str:
        name = next(n for n in names if not any(_is_faster(timed[o], timed[n]) for o in names))
        return f'"{name}", at {timed[name]["speedup"]:.2f} times stock\'s speed'

    if len(timed) == 1:
        return "Nothing was compared, since every recipe failed."
    if not working and timed[STOCK]["saves_bytes"]:
        return "Nothing was compared, since the script compresses by itself in every run."
    if not working:
        return "No recipe pays here, since none compressed anything."
    if not paying:
        return "No recipe pays here: none is faster than stock PyTorch by more than the noise."
    if not (choice := best(paying)).startswith('"4bit"'):
        return f"Choose {choice}."
    otherwise = f", and otherwise {best(paying[:-1])}" if paying[:-1] else ""
    return f"Choose {choice}, if your loss bears 4-bit gradients{otherwise}."
