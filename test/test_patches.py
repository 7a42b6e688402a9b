"""_compat/patches.py lists every override that the package makes, and nothing that has gone."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from torch import nn

import float8comm
from float8comm._compat import patches

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]

ENTRIES = re.findall(r"^- (.*?):", patches.__doc__, re.MULTILINE)
LISTED = set(re.findall(r"``(\w+)``", " ".join(ENTRIES)))
HELPERS = {"override", "call_before"}
METHODS = {name for name, _ in inspect.getmembers(nn.Module, inspect.isfunction)}
METHODS |= {"__prepare_scriptable__", "__class__"}
PROCESS_WIDE_HOOK = re.compile(r"register_(module|optimizer)_\w+_hook")


def is_override(node, foreign, functions):
    """``foreign`` are the names that other packages gave, and ``functions`` the file's own."""
    if isinstance(node, ast.Name):
        return bool(PROCESS_WIDE_HOOK.fullmatch(node.id)) or node.id in HELPERS & foreign
    if isinstance(node, ast.Call):
        called, text = ast.unparse(node.func), ast.unparse(node)
        if called in ("patch", "patch.object") or re.search(r"Library\(.*'IMPL'\)$", text):
            return True
        if called == "setattr":
            return ast.unparse(node.args[0]).split(".")[0] in foreign or names_a_method(node)
        if re.fullmatch(r"vars\(\w+\)\.(update|setdefault)", called):
            return names_a_method(node)
        return called.removeprefix("_compat.").removeprefix("patches.") in HELPERS
    if isinstance(node, ast.Assign):
        values = getattr(node.value, "elts", [node.value])
        is_function = any(isinstance(v, ast.Lambda) or ast.unparse(v) in functions for v in values)
        for target in (part for whole in node.targets for part in getattr(whole, "elts", [whole])):
            root = re.match(r"\w*", ast.unparse(target))[0]
            if root == "vars" and names_a_method(target):
                return True
            is_anothers = isinstance(target, ast.Attribute) and root not in ("self", "ctx")
            if is_anothers and (root in foreign or is_function or target.attr in METHODS):
                return True
    return False


def names_a_method(node):
    keys = (getattr(part, "arg", None) or getattr(part, "value", None) for part in ast.walk(node))
    return any(key in METHODS for key in keys if isinstance(key, str))


def overriding_scopes(source):
    """Yields the names of the classes and functions around each override."""
    nodes = list(ast.walk(tree := ast.parse(source)))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    foreign = {
        (alias.asname or alias.name).split(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if "float8comm" not in ast.unparse(node) or alias.name in HELPERS
    }

    def visit(node, scopes):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            scopes = *scopes, node.name
        if is_override(node, foreign, functions):
            yield scopes
        for child in ast.iter_child_nodes(node):
            yield from visit(child, scopes)

    return visit(tree, ())


def test_the_list_is_whole_and_current():
    sources = {path: path.read_text() for path in Path(float8comm.__file__).parent.rglob("*.py")}
    unlisted = {
        f"{path.name}: {'.'.join(scopes)}"
        for path, source in sources.items()
        for scopes in overriding_scopes(source)
        if (LISTED | HELPERS).isdisjoint(scopes)
    }
    assert not unlisted
    assert not LISTED - set(re.findall(r"(?:def|class) (\w+)", "".join(sources.values())))


@pytest.mark.parametrize(
    "statement",
    [
        "_compat.override(nn.Module, 'to', new)",
        "partial(call_before, nn.Module)",
        "nn.Linear.reset_parameters = other",
        "setattr(nn.Linear, name, other)",
        "group.unshard = new",
        "group.unshard, group.x = lambda: None, 1",
        "module.forward = other",
        "module.__class__ = other",
        "vars(module)['forward'] = other",
        "vars(module).update(extra_repr=other)",
        "patch.object(nn, 'Linear', other)",
        "torch.library.Library('aten', 'IMPL')",
        "register_module_forward_hook(new)",
    ],
)
def test_each_way_to_override_is_found(statement):
    imports = "from torch import nn\nfrom float8comm._compat.patches import call_before"
    assert set(overriding_scopes(f"{imports}\ndef new():\n    {statement}")) == {("new",)}
