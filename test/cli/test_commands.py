"""``python -m float8comm``, the cost model, the first example and the benchmarks."""

import csv
import json
import re
import sys

import p2p
import pytest
import torch
from commands import output_of, run
from parameterized import parameterized
from ranks import on_ranks
from support import assert_between

from float8comm import cli
from float8comm.cli import check
from float8comm.codec import native
from float8comm.config import RECIPES
from float8comm.distributed.algorithms.cost_model import (
    FP8_SHARE,
    Cluster,
    compressed_seconds,
    stock_seconds,
)

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]


@pytest.mark.slow
def test_the_check_command_measures_and_projects():
    out = output_of("-m", "float8comm", "--quick", "--nodes", 4, "--network", 1, ranks=2)
    assert "self-test    passed" in out and "kernels      native" in out
    assert len(re.findall(r"\| (never|from \d+ [KM]iB)", out)) == 6
    assert "Projection, not a measurement" in out and "4 nodes of 2 ranks" in out


def test_a_projection_has_a_verdict_for_each_recipe(monkeypatch, capsys):
    cluster = "--nodes 4 --ranks-per-node 8 --network 25 --latency 20000"
    monkeypatch.setattr(sys, "argv", ["program", *cluster.split()])
    cli.main()
    lines = re.findall(r"^\| ((?:FSDP2|DDP) .*) \|$", capsys.readouterr().out, re.MULTILINE)
    rows = [[cell.strip() for cell in line.split("|")] for line in lines]
    pays = {(step, recipe): verdict.startswith("yes") for step, recipe, *_, verdict in rows}
    assert set(pays) == {(step, recipe) for step in ("FSDP2", "DDP") for recipe in RECIPES}
    assert list(pays.values()) == [float(row[-2]) >= 1.05 for row in rows]
    assert pays["FSDP2", "lossless"] and not pays["FSDP2", "fp8"] and not pays["DDP", "lossless"]


def test_the_self_test_can_fail(monkeypatch):
    monkeypatch.setattr(native, "decode", lambda *_: None)
    assert len(check.self_test(torch.device("cpu"))) == 10


def test_compression_wins_from_where_it_keeps_winning():
    def verdict(*speed_ups):
        timings = [check.Timing(4096 << 4 * i, s, 1.0) for i, s in enumerate(speed_ups)]
        return check.verdict("all_reduce", timings)["compression wins"]

    assert verdict(1.5, 0.9, 1.8) == "from 1 MiB"
    assert verdict(1.5, 1.5, 1.0) == "never"


def test_the_cost_model():
    def speed_up(network):
        case = Cluster(8, 8, network, local=370e9, codec=1500e9), "reduce_scatter", 1e9
        return stock_seconds(*case) / compressed_seconds(*case)

    pair = Cluster(2, 1, network=1e8, local=1e12, codec=1e18, latency=0, launch=0)
    assert stock_seconds(pair, "all_reduce", 1e8) == pytest.approx(1)
    assert compressed_seconds(pair, "all_reduce", 1e8) == pytest.approx(FP8_SHARE)
    assert speed_up(1e9) > 1.9 and speed_up(400e9) < 1


def test_small_messages_cost_hops_and_launches():
    instant = Cluster(64, 8, 1e18, 1e18, 1e18, latency=0, local_latency=0, launch=0)
    slow_hops, slow_host = (
        instant._replace(latency=1, local_latency=0.1),
        instant._replace(launch=1),
    )
    assert stock_seconds(slow_hops, "all_gather", 1e6) == pytest.approx(63 + 44.8)
    assert compressed_seconds(slow_hops, "all_gather", 1e6) == pytest.approx(63 + 0.7)
    assert stock_seconds(slow_host, "all_reduce", 1e6) == pytest.approx(1)
    assert compressed_seconds(slow_host, "all_reduce", 1e6) == pytest.approx(9)


@parameterized.expand(
    [
        (cli, ["--nodes", "0"], {}, "--nodes"),
        (cli, ["--network", "100"], {}, "needs --nodes"),
        (cli, ["--nodes", "2"], {}, "needs --network"),
        (cli, [], {"RANK": "0"}, "WORLD_SIZE is not set"),
        (p2p, ["--data-type", "fp7"], {}, "fp7"),
        (p2p, ["--shape", "3x0"], {}, "3x0"),
        (p2p, ["--csv", "/no/such/folder/out.csv"], {}, "cannot write"),
        (p2p, [], {"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
    ]
)
def test_bad_options_get_one_line(program, arguments, variables, message):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=message) as exit:
        patch.setattr(sys, "argv", ["program", *arguments])
        for name, value in variables.items():
            patch.setenv(name, value)
        program.main()
    assert "\n" not in exit.value.code


@pytest.mark.slow
def test_p2p_starts_its_own_ranks_and_writes_results(tmp_path):
    files = [
        (f"--{kind}", tmp_path / f"out.{end}")
        for kind, end in [("csv",) * 2, ("json",) * 2, ("plot", "png")]
    ]
    arguments = "--sweep", "--quick", "--include-quantization", "--shape", "64x8x128"
    output_of("benchmarks/p2p.py", *arguments, *(word for pair in files for word in pair))
    rows = {row["type"]: row for row in json.loads((tmp_path / "out.json").read_text())}
    assert len(rows) == len(list(csv.DictReader((tmp_path / "out.csv").open()))) == 8
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert rows["int4"]["bytes"] / rows["fp16"]["bytes"] == 0.265625
    assert rows["fp16"]["error, %"] == 0
    assert_between(rows["e4m3fn"]["error, %"], 2, 3)
    assert_between(rows["int4"]["error, %"], 10, 13)


@on_ranks(3)
def test_p2p_patterns():
    for pattern, count, senders in ("pair", 1, 1), ("all-to-one", 1, 2), ("matrix", 6, 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                sys, "argv", ["p2p", "--pattern", pattern, "--data-type", "int8", "--shape", "1024"]
            )
            rows = p2p.measure(p2p.options(), torch.device("cpu"))
        assert [row["bytes"] for row in rows] == [1056 * senders] * count
        assert all(0.3 < row["error, %"] < 1 for row in rows)


def test_the_limiter_asks_for_root(monkeypatch):
    import network

    monkeypatch.setattr(network.os, "geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="needs root"), network.two_nodes(1):
        pass


@pytest.mark.slow
def test_the_first_example():
    out = output_of("examples/train_fsdp2.py", "--steps", 10, ranks=2)
    change, share = re.search(r"Loss (\S+)%, with (\S+) of the bytes", out).groups()
    assert abs(float(change)) < 0.5 and float(share) < 0.3
    alone = run("examples/train_fsdp2.py")
    assert alone.returncode == 1 and "Traceback" not in alone.stderr
    assert "torchrun" in alone.stderr.splitlines()[-1]
