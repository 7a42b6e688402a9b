"""Runs the project's commands as a user would."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*arguments, ranks=None, python=sys.executable, cwd=ROOT, timeout=400, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [python, *(launcher if ranks else []), *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # which torchrun passes on to its ranks
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def output_of(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def results_in(out):
    """Returns what a test's script has printed after the word "result"."""
    return [json.loads(text) for text in re.findall(r"result (\{.*\})$", out, re.MULTILINE)]
