"""Imports point one way, private PyTorch names stay in _compat, and public names are documented."""

import ast
import inspect
import re
import shutil
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import float8comm
import float8comm.distributed as dist8

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]

ROOT = Path(float8comm.__file__).parent
# A module may import from its own layer and from earlier ones.
LAYERS = """
    _compat format hardware switch tracking codec blocks tensor scaling config
    module_formats structure selection distributed.transport distributed.algorithms
    distributed.collectives distributed.interception distributed.functional
    distributed.data_parallel distributed.tensor_parallel distributed.pipeline export distributed
    dispatch stored_weights attach quantize checkpoint released_names accuracy cli integrations
    __main__
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}


def layer_of(module):
    """The package's own ``__init__`` comes last. A module that is in no layer fails."""
    if module == "__init__":
        return len(LAYERS)
    inside = [name for name in LAYERS if module.startswith(f"{name}.") and name != "distributed"]
    return LAYERS.index(inside[0] if inside else module)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imports(tree):
        if name.startswith("float8comm."):
            name = name.removeprefix("float8comm.")
            yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


def test_imports_point_one_way():
    wrong = [
        f"{module} imports {other}"
        for module, tree in MODULES.items()
        for other in own_imports(tree)
        if layer_of(other) > layer_of(module)
    ]
    assert not wrong
    assert layer_of("codec.layout") < layer_of("distributed.transport.gloo") < layer_of("quantize")


def test_c_files_include_one_another_in_one_direction():
    includes = {}
    for path in (ROOT / "codec" / "csrc").iterdir():
        text = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        includes[path.name] = re.findall(r'#include "(.*)"', text)
        # A header that came after some code might use it.
        before = text.rpartition('#include "')[0].split("\n")
        assert all(line.startswith("#") for line in before if line.strip()), path.name
    order = list(TopologicalSorter(includes).static_order())  # which raises on a cycle
    assert order.index("codec.h") < order.index("loops.h") < order.index("loops_avx2.c")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_each_c_header_includes_what_it_uses():
    flags = "-fsyntax-only -std=gnu11 -DLANES=4 -DTARGET= -Werror=implicit-function-declaration"
    headers = (ROOT / "codec" / "csrc").glob("*.h")
    compiled = subprocess.run(["cc", *flags.split(), *headers], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names_of_others(trees):
    """Private attributes that are used or overridden here, but that are PyTorch's or torchao's."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    own = defined | {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    imported = (name for tree in trees for name in imports(tree) if name.startswith("torch"))
    used |= {part for name in imported for part in name.split(".")}
    return set(filter(is_private, used)) - own - {"_replace", "_asdict", "_fields"}


def test_private_names_are_in_compat():
    compat = [tree for module, tree in MODULES.items() if module.startswith("_compat")]
    assert not private_names_of_others([tree for tree in MODULES.values() if tree not in compat])
    assert "_get_backend" in private_names_of_others(compat)


def test_public_names_document_their_arguments_and_errors():
    for module in float8comm, dist8, dist8.functional:
        for name in module.__all__:
            found = getattr(module, name)
            is_ours = getattr(found, "__module__", "").startswith("float8comm")
            if not (is_ours and callable(found)) or name in (
                "Float8CommTensor",
                "UnsupportedHardwareError",
            ):
                continue  # those two are not made by their users
            text = inspect.getdoc(found)
            assert "Raises:" in text or name in ("track", "disabled"), name
            for parameter in inspect.signature(found).parameters.values():
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    assert f" {parameter.name}: " in text, (name, parameter.name)


def test_every_file_with_ranks_takes_the_nccl_route_or_says_that_it_does_not():
    tests = Path(__file__).parent
    parts = re.search(r"ROUTE_PARTS := .*,(.*)\)", (tests.parent / "Makefile").read_text())[1]
    markers = [f'mark.route(part="{part}")' for part in parts.split()] + ["mark.off_route"]
    for path in set(tests.rglob("test_*.py")) - set(tests.glob("slow/**/*")):
        if re.search(r"\bon_ranks\(", text := path.read_text()):
            marks = re.search(r"^pytestmark = (\[.*?\]|.*?)$", text, re.MULTILINE | re.DOTALL)
            assert marks and any(marker in marks[1] for marker in markers), (
                f"give {path.name} a pytestmark with one of {markers}"
            )


def test_no_code_reads_another_functions_locals():
    assert not [module for module, tree in MODULES.items() if "f_locals" in ast.unparse(tree)]
