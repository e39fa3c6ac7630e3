"""A new Python or library can break leakguard only in `_cpython` or in a feature's `hooks`.

`lint-imports` checks the order of the layers.
"""

import ast
from pathlib import Path

import pytest

import leakguard
from leakguard._model import KINDS

SOURCE = Path(leakguard.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
OUTSIDE = {path: tree for path, tree in TREES.items() if {"_cpython", "hooks"}.isdisjoint(path.with_suffix("").parts)}
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and name.isidentifier() and not name.endswith("_")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


OURS = {name for tree in OUTSIDE.values() for name in defined(tree)} | NAMED_TUPLES | {"_Service__life"}
OURS |= {part for path in TREES for part in path.with_suffix("").parts}


def foreign(tree):
    """Private names that we do not define, in attributes, strings and imports, and checks of Python's version."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
            if node.attr == "version_info":
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not node.value.startswith("leakguard"):
            names = node.value.split(".") if " " not in node.value else []
        elif isinstance(node, ast.Import | ast.ImportFrom) and "leakguard" not in ast.unparse(node):
            yield from filter(is_private, ast.unparse(node).replace(".", " ").replace(",", " ").split())
        yield from (name for name in names if is_private(name) and name not in OURS)


def test_other_projects_private_names_stay_in_hooks():
    assert {str(path): found for path, tree in OUTSIDE.items() if (found := sorted(foreign(tree)))} == {}


@pytest.mark.parametrize(
    "code",
    ["task._fut_waiter", "getattr(loop, '_selector')", "import _thread", "from a._b import c", "sys.version_info"],
)
def test_that_check_notices(code):
    assert list(foreign(ast.parse(code)))


def test_the_judge_names_no_kind():
    judge = [node for path, tree in TREES.items() if path.parts[0] == "_judge" for node in ast.walk(tree)]
    assert not {node.value for node in judge if isinstance(node, ast.Constant)} & KINDS.keys()
