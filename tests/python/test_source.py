"""Only regroup/torch/_compat.py may rely on PyTorch's private names, and nothing on stack frames."""

import ast
import re

from jobs import ROOT

PACKAGE = ROOT / "python/regroup"
COMPAT = PACKAGE / "torch/_compat.py"
FRAME_ACCESS = {"_getframe", "currentframe", "f_back", "f_locals", "f_globals", "tb_frame"}


def is_self(node):
    return getattr(node, "id", None) == "self"


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and is_self(node.value):
                yield node.attr


def references(tree):
    """Each name that is imported or looked up on an object, and whether that object is `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr, is_self(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            if not paths[0].startswith("regroup"):
                yield from ((part, False) for path in paths for part in path.split("."))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg, False
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            yield str(node.slice.value), False
        elif isinstance(node, ast.Call) and re.search("(attr|get)", ast.unparse(node.func)[-10:]):
            constants = (each for each in node.args if isinstance(each, ast.Constant))
            yield from ((str(each.value), False) for each in constants)


TREES = {
    path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py*") if path.suffix != ".pyc"
}
ALLOWED = {"_exit"} | {name for tree in TREES.values() for name in definitions(tree)}  # os._exit
PYTORCHS = {name for name, _ in references(TREES[COMPAT])}


def foreign_private_names(tree):
    """Our classes share a few names with PyTorch's, such as `_buffers`. Those must be on `self`."""
    return {
        name
        for name, on_self in references(tree)
        if re.fullmatch(r"_(?!_|regroup_)\w+", name)
        and (name not in ALLOWED or (name in PYTORCHS and not on_self))
    }


def adapts_another_library(path):
    """Such a module needs that library's private names, and checks them when it is installed."""
    return path.parent.name == "trainers" or path.name in ("_accelerate.py", "_deepspeed.py")


def test_private_names_of_pytorch_are_in_one_file():
    others = {path: tree for path, tree in TREES.items() if path != COMPAT}
    found = {
        f"{path.name}: {name}"
        for path, tree in others.items()
        for name in foreign_private_names(tree)
        if not adapts_another_library(path)
    }
    assert not found


def test_nothing_inspects_a_callers_frame():
    assert not FRAME_ACCESS & {name for tree in TREES.values() for name, _ in references(tree)}


def test_the_scan_finds_each_way_to_name_something():
    code = """
from torch.utils._pytree import tree_map
module._buffers, torch._C, getattr(module, "_secret"), vars(loader)["_hidden"], self._buffers
"""
    wanted = {"_pytree", "_buffers", "_C", "_secret", "_hidden"}
    assert foreign_private_names(ast.parse(code)) == wanted
