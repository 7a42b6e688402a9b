"""``python -m float8comm compare``. Its speed-ups are checked in ``slow/test_limited_link.py``."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from commands import ROOT, output_of, results_in, run

from float8comm.cli import compare
from float8comm.config import RECIPES

pytestmark = pytest.mark.off_route

COMPARE, SCRIPT = ("-m", "float8comm", "compare"), ROOT / "test" / "stock_script.py"


@contextmanager
def two_nodes(*arguments):
    """Starts two ranks as ``srun`` would: no agent holds the store, or ends a rank that is left."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, (*COMPARE, *arguments))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = [os.environ | shared | {"RANK": rank, "GROUP_RANK": rank} for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=own, **pipes) for own in variables]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def finish(ranks):
    """Returns the exit codes, rank 0's output, and both ranks' errors."""
    (out, first), (_, second) = (rank.communicate(timeout=300) for rank in ranks)
    return [rank.returncode for rank in ranks], out, first + second


def processes_left(folder):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    started = [path.stem for path in folder.glob("*.pid")]
    assert len(started) >= 4  # each rank's worker, and its data loader
    return list(filter(is_running, started))


def test_a_recipe_that_fails_gets_a_row_and_the_others_go_on(tmp_path):
    options = "--recipes", "fp8,lossless", "--steps", 3, "--json", tmp_path / "out.json"
    script = SCRIPT, "fsdp2", "--steps", 8, "--folder", tmp_path, "--no-fp8"
    with two_nodes(*options, *script) as ranks:
        codes, out, err = finish(ranks)
    assert codes == [0, 0], err
    assert "written once for each run" in err and "run 3 of 3: lossless" in err
    assert (
        "failed: UnsupportedHardwareError: FP8 weights" in out and "learning rate of 0.0001" in out
    )
    assert out.splitlines()[-1].startswith(("Choose", "No recipe pays"))
    stock, fp8, lossless = json.loads((tmp_path / "out.json").read_text()).values()
    assert fp8["step_seconds"] is None and "emulate=True" in fp8["error"]
    assert lossless["speedup"] == stock["step_seconds"] / lossless["step_seconds"]
    # Two gathers and a reduction, in each of which a rank sends half of the fp32 model.
    assert stock["bytes_between_nodes"] == pytest.approx(3 * 4 * 129 * 128 * 2, rel=0.02)
    # Gloo's own reduction sends twice that, and the deltas are about half of one gather.
    assert 2.3 < 3 * lossless["bytes_between_nodes"] / stock["bytes_between_nodes"] < 2.8
    assert stock["speedup"] == 1 and stock["peak_memory"] > 1e8
    assert not (tmp_path / "saved").exists() and not processes_left(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_under_torchrun_nothing_is_saved_after_the_last_step(tmp_path, ranks):
    script = SCRIPT, "ddp", "--steps", 7, "--folder", tmp_path
    done = run(*COMPARE, "--recipes", "lossless", "--steps", 2, *script, ranks=ranks)
    assert done.returncode == 0, done.stderr
    assert ("one rank sends nothing" if ranks == 1 else "the model sent nothing") in done.stdout
    assert done.stdout.endswith("No recipe pays here, since none compressed anything.\n")
    assert not (tmp_path / "saved").exists() and not processes_left(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("1 / 0", 1, "in train\n    exec(args.fault)"),
        ("sys.exit(3)", 3, "the stock run failed: rank 1 called sys.exit(3)"),
        ("os.kill(os.getpid(), 9)", 137, "the stock run failed: rank 1 got signal 9"),
        ("pass", 1, "the script ended after 4 optimiser steps, and needs 15"),
    ],
)
def test_a_scripts_own_failure_ends_every_rank(tmp_path, fault, code, words):
    with two_nodes(SCRIPT, "ddp", "--steps", 4, "--folder", tmp_path, "--fault", fault) as ranks:
        codes, _, err = finish(ranks)
    assert codes == [code, code] and words in err and "run 2 of" not in err, err
    assert not processes_left(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGINT, 0), (signal.SIGTERM, 1), (signal.SIGKILL, 0)]
)
def test_a_signal_to_one_rank_ends_them_all(tmp_path, number, rank):
    fault = "(args.folder / 'stuck').touch(); time.sleep(600)"
    with two_nodes(SCRIPT, "ddp", "--folder", tmp_path, "--fault", fault) as ranks:
        while not (tmp_path / "stuck").exists():
            assert ranks[0].poll() is None
            time.sleep(0.1)
        ranks[rank].send_signal(number)
        codes, _, err = finish(ranks)
    assert codes == ([-number, 1] if number == signal.SIGKILL else [128 + number] * 2), err
    assert not (tmp_path / "saved").exists() and not processes_left(tmp_path)


@pytest.mark.parametrize(
    ("seconds", "spread", "sentence"),
    [
        (
            {"fp8": 0.5, "accurate": 0.6},
            0,
            'Choose "fp8", at 2.00 times stock\'s speed.',
        ),
        ({"fp8": 0.5, "accurate": 0.51}, 0, 'Choose "accurate", at 1.96'),
        ({"fp8": 0.5, "lossless": 0.6}, 0.1, 'Choose "lossless", at 1.67'),
        ({"4bit": 0.2, "fp8": 0.5}, 0, 'gradients, and otherwise "fp8", at 2.00'),
        ({"4bit": 0.2, "fp8": 1.0}, 0, "if your loss bears 4-bit gradients."),
        ({"fp8": 0.97}, 0, "No recipe pays"),
        ({"fp8": 0.8}, 0.15, "No recipe pays"),
        ({"fp8": 1.5}, 0, "No recipe pays"),
    ],
)
def test_the_verdict(seconds, spread, sentence):
    timed = {
        name: {"step_seconds": s, "speedup": 1 / s, "quartiles": [s - spread, s + spread]}
        | {"why_exact": None}
        for name, s in {"stock": 1.0, **seconds}.items()
    }
    assert sentence in compare.verdict(timed)


@pytest.mark.parametrize(
    ("stock", "recipe", "words"),
    [
        ({}, {"error": "it broke"}, "every recipe failed"),
        ({}, {"why_exact": "of DDP"}, "none compressed anything"),
        ({"is_tracked": True, "saves_bytes": True}, {"why_exact": "of its own"}, "by itself"),
    ],
)
def test_what_was_not_measured_is_left_blank(tmp_path, capsys, stock, recipe, words):
    run = {"step_seconds": 1.0, "quartiles": [1.0, 1.0], "peak_memory": 1, "why_exact": None}
    run |= {"bytes_between_nodes": 0, "uncompressed": 0, "is_tracked": False, "saves_bytes": False}
    compare._report({"stock": run | stock, "fp8": run | recipe}, path := tmp_path / "out.json")
    assert words in capsys.readouterr().out
    assert json.loads(path.read_text())["stock"]["bytes_between_nodes"] is None


def test_the_verdict_knows_every_recipe():
    assert set(RECIPES) <= set(compare._MILDEST_FIRST)


@pytest.mark.gpu
def test_both_commands_run_on_gpus(tmp_path):
    size = min(torch.cuda.device_count(), 2)
    options = "--emulate", "--recipes", "fp8", "--steps", 1, "--json", tmp_path / "out.json"
    output_of(*COMPARE, *options, SCRIPT, "fsdp2", "--steps", 6, "--width", 32, ranks=size)
    for entry in json.loads((tmp_path / "out.json").read_text()).values():
        assert entry["step_seconds"] > 0 and 0 < entry["peak_memory"] < 2e8, entry
    script = SCRIPT, "fsdp2", "ddp", "--width", 32, "--report"
    out = output_of("-m", "float8comm", "run", "--emulate", "fp8", *script, ranks=size)
    assert [result["bytes"] > 0 for result in results_in(out)] == [size > 1] * 2
