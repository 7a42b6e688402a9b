"""Imports point one way, private PyTorch names stay in _compat, and public names are documented."""

import ast
import inspect
import re
import shutil
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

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
    dispatch stored_weights attach quantize checkpoint released_names accuracy integrations cli
    __main__
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}
PYTORCHS_NAMES = {*dir(torch.nn.Module()), *dir(DTensor), *dir(torch.distributed.ProcessGroup)}
# What takes an attribute's name as a string.
BY_NAME = r"(get|has|set|del)attr|attrgetter|patch\.object|(vars\(.*\)|.*\.__dict__)(\.\w+)?"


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


def attributes_defined_in(tree):
    """What its classes define: in their bodies, or by assigning to ``self`` or ``cls``."""
    names = set()
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        names |= defined_by(cls.body)
        names |= {
            node.attr
            for node in ast.walk(cls)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) in ("self", "cls")
        }
    return names


def defined_by(statements):
    names = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
            names |= {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return names


def attributes_used_in(tree):
    """Each one's object and name, whether written after a dot, as a string, or as a constant."""
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    constants = {ast.unparse(node.targets[0]): node.value for node in assignments}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node.value), node.attr
            continue
        if isinstance(node, ast.Call):
            accessor, keys = ast.unparse(node.func), node.args
        elif isinstance(node, ast.Subscript):
            accessor, keys = ast.unparse(node.value), [node.slice]
        else:
            continue
        if re.fullmatch(BY_NAME, accessor):
            for key in keys[:2]:
                name = getattr(constants.get(ast.unparse(key), key), "value", None)
                if isinstance(name, str):
                    yield from (("", part) for part in name.split("."))


def private_names_of_others(tree):
    """The private names that a module uses, unless they are plainly this package's.

    No types are known here. So an object other than ``self`` may show only what a class of the same
    module or the subclass defines, and nothing that a module or a tensor has.
    """
    here = attributes_defined_in(tree)
    own_modules = {name.rpartition(".")[2]: MODULES[name] for name in own_imports(tree)}
    inherited = set().union(*map(attributes_defined_in, own_modules.values()))
    shared = here | attributes_defined_in(MODULES["tensor"]) | {"_replace", "_asdict", "_fields"}
    foreign = (name for name in imports(tree) if not name.startswith("float8comm."))
    found = {part for name in foreign for part in name.split(".")}
    for owner, name in attributes_used_in(tree):
        if owner in ("self", "cls"):
            is_ours = name in shared or name in inherited - PYTORCHS_NAMES
        elif owner == "super()":
            is_ours = name in inherited - PYTORCHS_NAMES
        else:
            is_ours = name in shared - PYTORCHS_NAMES or name.startswith("_float8comm")
            is_ours |= owner in own_modules and name in defined_by(own_modules[owner].body)
        if not is_ours:
            found.add(name)
    return set(filter(is_private, found))


def test_private_names_are_in_compat():
    found = {module: private_names_of_others(tree) for module, tree in MODULES.items()}
    assert not {m: names for m, names in found.items() if names and not m.startswith("_compat")}
    assert "_get_backend" in found["_compat.groups"]


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("module._modules", "_modules"),
        ("module._is_marked = True", "_is_marked"),
        ("self._forward_hooks", "_forward_hooks"),
        ("super()._step()", "_step"),
        ("getattr(x, '_spec', None)", "_spec"),
        ("hasattr(x, KEY)", "_stage"),
        ("setattr(x, '_spec', 1)", "_spec"),
        ("attrgetter('grad._version')", "_version"),
        ("vars(x)['_spec']", "_spec"),
        ("x.__dict__.get('_spec')", "_spec"),
        ("from torch._C import Node", "_C"),
    ],
)
def test_each_way_to_reach_a_private_name_is_found(statement, name):
    source = f"""
KEY = "_stage"
class Ours:
    def _step(self):
        self._modules = other._step
        {statement}
"""
    assert private_names_of_others(ast.parse(source)) == {name}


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
