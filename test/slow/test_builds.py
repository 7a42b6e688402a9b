"""The C kernels under sanitizers and on Arm, and each way to install the package."""

import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from commands import ROOT, output_of, run
from parameterized import parameterized
from support import each

SOURCES = ROOT / "float8comm" / "codec" / "csrc"
FLAGS = ["-std=gnu11", "-ffp-contract=off"]
pytestmark = pytest.mark.timeout(1800)


def call(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_under_sanitizers(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    for folder in "float8comm", "test":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fopenmp", "-O1"
    library, include = (
        tmp_path / "float8comm/codec/_native.abi3.so",
        sysconfig.get_path("include"),
    )
    call(
        "gcc",
        *FLAGS,
        *sanitizers,
        "-shared",
        "-fPIC",
        f"-I{include}",
        "-o",
        library,
        *SOURCES.glob("*.c"),
    )
    runtimes = [
        call("gcc", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")
    ]
    options = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "cwd": tmp_path}
    found = output_of("-c", "import float8comm.codec._native as n; print(n.__file__)", **options)
    assert found.strip() == str(library)
    tests = "test/codec/test_kernels.py", "test/codec/test_deltas.py"
    output_of("-m", "pytest", "-s", *tests, KERNEL_EXAMPLES="2000", **options)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_gives_the_same_bytes(tmp_path):
    sources = (
        Path(__file__).with_name("digest.c"),
        SOURCES / "codec.c",
        SOURCES / "deltas.c",
        SOURCES / "loops_baseline.c",
    )
    outputs = []
    for compiler, runner in ("gcc", []), ("aarch64-linux-gnu-gcc", ["qemu-aarch64"]):
        call(
            compiler, *FLAGS, "-O2", "-static", f"-I{SOURCES}", *sources, "-o", tmp_path / "digest"
        )
        outputs.append(call(*runner, tmp_path / "digest").splitlines())
    assert outputs[1][0] == "neon" and len(set(outputs[0])) == 1 + 3 * (6 * 3 + 2 + 1)
    assert outputs[1][1:] == outputs[0][1:]


@parameterized.expand(each("wheel", "sdist", "git", "no compiler"))
def test_installs_and_runs_the_readme(way):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call("git", "clone", "--quiet", ROOT, clone := folder / "clone")
        target = f"git+file://{clone}"
        if way in ("wheel", "sdist"):
            output_of("-m", "build", f"--{way}", "--outdir", folder / "dist", clone)
            (target,) = (folder / "dist").iterdir()
        call(sys.executable, "-m", "venv", folder / "venv")
        options = {"python": folder / "venv/bin/python", "cwd": folder}
        compiler = {"CC": "false"} if way == "no compiler" else {}
        output_of("-m", "pip", "install", "--no-deps", target, **options, **compiler)
        shutil.rmtree(clone)
        # Borrows PyTorch. A folder named in a .pth file does not bring its editable installs.
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        [installed] = distributions(name="float8comm", path=[str(packages)])
        [plugin] = installed.entry_points.select(group="vllm.general_plugins")
        light = f"import sys, {plugin.module}; assert 'torch' not in sys.modules"
        output_of("-I", "-c", light, **options)
        assert (packages / f"{plugin.module}.py").exists()
        snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
        (folder / "snippet.py").write_text(snippet)
        assert "fsdp reduce_scatter" in output_of("snippet.py", ranks=2, **options)
        checked = run("-m", "float8comm", **options)
        assert ("reference (slow)" if compiler else "kernels      native") in checked.stdout
        assert checked.stderr.count("many times slower") == len(compiler)
