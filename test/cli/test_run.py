"""``python -m float8comm run``."""

import json
import re
import sys

import pytest
from commands import ROOT, output_of, results_in, run

from float8comm import cli

pytestmark = pytest.mark.off_route

RUN, SCRIPT = ("-m", "float8comm", "run"), ROOT / "test" / "stock_script.py"
SELF_PORTRAIT = """
import atexit, json, multiprocessing, pickle, sys

class Point: ...

def new_point():
    return Point()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert type(pool.apply(new_point)) is Point
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point()))) is Point))
    names = [name for name in globals() if not name.startswith("__")]
    spec = __spec__ and __spec__.name
    print(json.dumps([sys.argv, sys.path[0], __file__, __package__, spec, names]))
    sys.exit(7)
"""


def test_each_model_gets_what_its_one_line_would_give():
    arguments = SCRIPT, "fsdp2", "ddp", "--frozen", "--report"
    by_line = results_in(output_of(*arguments, "--line", "fp8", ranks=2))
    done = run(*RUN, "--emulate", "fp8", *arguments, "--no-fp8", ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count('Sequential gets "fp8"') == 4 and "nothing" not in done.stderr
    for found, expected in zip(results_in(done.stdout), by_line, strict=True):
        assert found["bytes"] == expected["bytes"] > 0 and found["bits"] == expected["bits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "ranks"), [("accumulate", 2), ("fused", 2), ("pipeline", 4), ("accumulate", 1)]
)
def test_lossless_ends_with_stocks_bits(loop, ranks):
    arguments = SCRIPT, "fsdp2", "--loop", loop
    (stock,) = results_in(output_of(*arguments, ranks=ranks))
    (line,) = results_in(output_of(*arguments, "--report", "--line", "lossless", ranks=ranks))
    done = run(*RUN, "lossless", *arguments, "--report", ranks=ranks)
    (found,) = results_in(done.stdout)
    assert found["bits"] == stock["bits"] and found["bytes"] == line["bytes"]
    assert ("compressed nothing, since one rank sends nothing" in done.stderr) == (ranks == 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "words"),
    [(["--line", "4bit"], "keeps the script's own quantize_"), (["--hook"], "keeps the comm hook")],
)
def test_a_model_keeps_what_the_script_gave_it(own, words):
    arguments = SCRIPT, "ddp", "--report", *own
    (expected,) = results_in(output_of(*arguments, ranks=2))
    done = run(*RUN, "fp8", *arguments, ranks=2)
    (found,) = results_in(done.stdout)
    assert (found["bits"], found["bytes"]) == (expected["bits"], expected["bytes"])
    assert f'Sequential does not get "fp8", since the model {words}' in done.stderr


@pytest.mark.slow
def test_lossless_says_that_it_cannot_help_ddp():
    said = run(*RUN, "lossless", SCRIPT, "ddp", ranks=2).stderr
    assert "have nothing to compress" in said and '"lossless" compressed nothing, since' in said


@pytest.mark.slow
def test_ranks_that_the_script_starts_stay_exact_and_it_says_why(tmp_path):
    """Lightning does this: the first process is rank 0, and starts the others as plain Python."""
    (script := tmp_path / "launcher.py").write_text(f"""
import os, runpy, subprocess, sys
import torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), WORLD_SIZE="2", RANK="0")
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
sys.argv = [{str(SCRIPT)!r}, "ddp", "--report"]
with subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {{"RANK": "1"}}):
    runpy.run_path(sys.argv[0])
""")
    done = run(*RUN, "fp8", script, timeout=120)
    assert done.returncode == 0 and results_in(done.stdout)[0]["bytes"] == 0
    assert re.search("compressed nothing, since .* mp.spawn .* use torchrun", done.stderr)


@pytest.mark.slow
def test_compress_intra_node_keeps_the_scripts_own_nodes(tmp_path):
    (script := tmp_path / "nodes.py").write_text("""
import torch, torch.distributed as dist
from float8comm import track
from float8comm.distributed import set_topology
dist.init_process_group("gloo")
set_topology(nodes=[0, 0, 1, 1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
with track() as traffic:
    model(torch.ones(512)).sum().backward()
if dist.get_rank() == 0:
    print(traffic.bytes_sent, traffic.bytes_between_nodes)
dist.destroy_process_group()
""")
    plain, flagged = (
        [*map(int, output_of(*RUN, "fp8", *flags, script, ranks=4).split())]
        for flags in ([], ["--compress-intra-node"])
    )
    assert flagged[0] < 0.6 * plain[0] and flagged[1] == plain[1] > 0


@pytest.mark.same_on_any_torch
@pytest.mark.parametrize(
    "script",
    [["inner/portrait.py"], pytest.param(["-m", "inner.portrait"], marks=pytest.mark.slow)],
)
def test_a_script_sees_what_python_would_show_it(tmp_path, script):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "portrait.py").write_text(SELF_PORTRAIT)
    words = *script, "--emulate", "--e", "-m", "x", "--", "-h", "fp8"
    expected = run(*words, cwd=tmp_path)
    found = run(*RUN, "fp8", "--emulate", *words, cwd=tmp_path)
    assert (found.returncode, found.stdout) == (7, expected.stdout)
    portrait, can_pickle_at_exit = found.stdout.splitlines()
    assert (
        json.loads(portrait)[0][1:] == list(words[len(script) :]) and can_pickle_at_exit == "True"
    )


@pytest.mark.slow
def test_a_failure_keeps_its_traceback(tmp_path):
    (script := tmp_path / "fails.py").write_text("{}['key']")
    done = run(*RUN, "fp8", script)
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 'key'\n")
    assert f'File "{script}", line 1' in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "fp7", SCRIPT], "fp7.*lossless"),
        (["run", SCRIPT], "invalid choice"),
        (["run", "fp8"], "required: script"),
        (["run", "fp8", "missing.py"], "cannot read the script missing.py"),
        (["run", "fp8", ROOT], "cannot read the script"),
        (["run", "fp8", "-m", "missing"], "no module missing"),
        (["run", "fp8", "-m", "missing.train"], "No module named 'missing'"),
        (["run", "fp8", "-m", "json.missing"], "no module json.missing"),
        (["run", "--lr=1", "fp8", SCRIPT], "unrecognized arguments: --lr"),
        (["compare", "missing.py"], "cannot read the script"),
        (["compare", "--recipes", "fp8,fp7", SCRIPT], "unknown recipe 'fp7'"),
        (["compare", "--steps", "0", SCRIPT], "--steps"),
        (["compare", "--json", "/no/such/folder/out.json", SCRIPT], "cannot write"),
        (["compare", SCRIPT, "--steps", "0"], "with torchrun"),
    ],
)
def test_bad_input_gets_one_line(monkeypatch, words, message):
    monkeypatch.setattr(sys, "argv", ["float8comm", *map(str, words)])
    with pytest.raises(SystemExit, match=message) as exit:
        cli.main()
    assert "\n" not in exit.value.code
