"""The package stands alone and has no import circle, counting imports that only a type checker makes."""

import ast
import graphlib
from pathlib import Path

import leakguard.service


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_modules_import_only_one_another_and_in_one_direction():
    graph = {
        f"leakguard.service.{path.stem}": {name for name in imports(path) if name.startswith(("leakguard", "."))}
        for path in Path(leakguard.service.__file__).parent.glob("*.py")
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
