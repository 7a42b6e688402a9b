"""``compare``'s speed-ups are those of separate whole runs, between two nodes at 100 Mbit/s."""

import json
import os
import subprocess
import sys

import network
import pytest
from commands import ROOT, results_in

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make network namespaces")


def output_on(nodes, size, *arguments):
    """Neighbouring ranks lie on different nodes, so a pipeline's data parallelism uses the link."""
    shared = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(size)}
    shared |= {"GLOO_SOCKET_IFNAME": network.INTERFACE, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [
                "nsenter",
                "--net",
                f"--target={nodes[rank % 2]}",
                sys.executable,
                *map(str, arguments),
            ],
            cwd=ROOT,
            env=os.environ | shared | {"RANK": str(rank), "GROUP_RANK": str(rank % 2)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # as under torchrun; Linux shares busy cores out by session
        )
        for rank in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=400)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size
    return outputs[0]


@pytest.mark.parametrize(
    ("wrapper", "loop", "recipes"),
    [
        ("fsdp2", None, "fp8,accurate,lossless,4bit"),
        ("ddp", None, "fp8,lossless,4bit"),
        ("ddp", "accumulate", "fp8"),
        ("fsdp2", "accumulate", "lossless"),
        ("ddp", "scaler", "fp8"),
        ("fsdp2", "scaler", "fp8"),
        ("fsdp2", "fused", "fp8"),
        ("fsdp2", "pipeline", "fp8"),
    ],
)
def test_each_speed_up_is_that_of_whole_runs(tmp_path, wrapper, loop, recipes):
    script = "test/stock_script.py", wrapper, "--width", 768, "--steps", 20
    script += ("--loop", loop) if loop else ()
    size, path = 4 if loop == "pipeline" else 2, tmp_path / "out.json"

    def whole_run(*line):
        return results_in(output_on(nodes, size, *script, *line))[0]["seconds"]

    with network.two_nodes(0.1) as nodes:
        stock = whole_run()
        compare = "-m", "float8comm", "compare", "--recipes", recipes, "--json", path
        print(out := output_on(nodes, size, *compare, *script))
        expected = {name: stock / whole_run("--line", name) for name in recipes.split(",")}
    found = {name: json.loads(path.read_text())[name]["speedup"] for name in expected}
    print(f"{wrapper}, {loop}: compare gave {found}, and whole runs {expected} of {stock} s")
    assert found == pytest.approx(expected, rel=0.15)
    assert out.splitlines()[-1].startswith("Choose")
