"""Reads from a file's source which `acquire` calls their own function is meant to release, and which lines hold a lock.

The source is used and not the bytecode, which changes with every Python. A file that cannot be read yields nothing.
"""

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from leakguard._cpython.places import Place
from leakguard._cpython.real import Real

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
_ACQUIRES = ("acquire", "acquire_nowait")
# An invalid escape makes the parser warn, and the user's test would see that. The text of strings does not matter here.
_ESCAPES = re.compile(rb"\\\\|\\(?=[^\r\n'\"{}])")


class Pairing(NamedTuple):
    """An `acquire` in a coroutine that also calls `release` on the same lock, further down."""

    lock: str  # the expression, such as `self.lock`
    is_async: bool  # if not, the lock may be one of threading's
    is_offloaded: bool  # `acquire` is passed to another call, such as `to_thread`
    may_fail: bool  # it has arguments, so it may return without the lock
    only_on_error: bool  # every `release` is in an `except` clause


class LockedLines(NamedTuple):
    """Lines that run while the value of `lock` is held, if that is a lock."""

    lock: str
    taken_at: int
    lines: range


@functools.lru_cache(maxsize=4096)
def pairings(file: str) -> Mapping[int, Pairing]:
    """By line, those that some path can leave unreleased, and that are not handed on for other code to release."""
    text = _read(file)
    if not all(word in text for word in (b".acquire", b".release", b"async ")):
        return {}
    tree = _SyntaxTree(text)
    found: dict[int, Pairing] = {}
    for acquire in tree.mentions(*_ACQUIRES):
        if (pairing := _pairing(tree, acquire)) is not None:
            found |= dict.fromkeys(_lines(tree.nearest(acquire, ast.Await) or tree.parents[acquire]), pairing)
    return found


@functools.lru_cache(maxsize=1024)
def pairing_at(place: Place) -> Pairing | None:
    lines = (line for start, end, line in place.code.co_lines() if start <= place.offset < end)
    return pairings(place.code.co_filename).get(next(lines, None) or 0)


@functools.lru_cache(maxsize=1024)
def regions(file: str) -> Mapping[int, list[LockedLines]]:
    """By the first line of their function's code: each `with` block, and the lines from `acquire()` to `release()`."""
    tree = _SyntaxTree(_read(file))
    found: dict[int, list[LockedLines]] = {}
    for node, region in _regions(tree):
        if isinstance(function := tree.scope(node), _Function) and all(map(str.isidentifier, region.lock.split("."))):
            first_line = min(each.lineno for each in (function, *function.decorator_list))
            found.setdefault(first_line, []).append(region)
    return found


def _read(file: str) -> bytes:
    try:
        with Real.file(file) as source:
            return source.readall()
    except (OSError, ValueError):
        return b""


class _SyntaxTree:
    """A syntax tree that can be walked upwards."""

    def __init__(self, text: bytes) -> None:
        try:
            root = ast.parse(_ESCAPES.sub(b"_", text))
        except (SyntaxError, ValueError, RecursionError):
            root = ast.parse("")
        self.parents = {child: node for node in ast.walk(root) for child in ast.iter_child_nodes(node)}
        self._attributes = [node for node in self.parents if isinstance(node, ast.Attribute)]

    def mentions(self, *methods: str) -> list[ast.Attribute]:
        return [node for node in self._attributes if node.attr in methods]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Out to its function, class or module."""
        while True:
            yield (node := self.parents[node])
            if isinstance(node, _SCOPES):
                return

    def scope(self, node: ast.AST) -> ast.AST:
        return [*self.ancestors(node)][-1]

    def nearest(self, node: ast.AST, cls: type[ast.AST]) -> ast.AST | None:
        return next((each for each in self.ancestors(node) if isinstance(each, cls)), None)

    def class_of(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, ast.ClassDef | ast.Module):
            node = self.parents[node]
        return node

    def call_of(self, method: ast.Attribute) -> ast.Call | None:
        call = self.parents[method]
        return call if isinstance(call, ast.Call) and call.func is method else None

    def releases_after(self, acquire: ast.Attribute) -> list[ast.Attribute]:
        """In the same function, on the same expression."""
        scope, lock = self.scope(acquire), ast.dump(acquire.value)
        later = [each for each in self.mentions("release") if each.lineno > acquire.lineno]
        return [each for each in later if self.scope(each) is scope and ast.dump(each.value) == lock]


def _lines(node: ast.AST) -> range:
    return range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]


def _pairing(tree: _SyntaxTree, acquire: ast.Attribute) -> Pairing | None:
    function, releases = tree.scope(acquire), tree.releases_after(acquire)
    if not isinstance(function, ast.AsyncFunctionDef) or not releases:
        return None
    if _is_guarded(tree, acquire, releases) or _is_handed_on(tree, acquire):
        return None
    only_on_error = all(tree.nearest(each, ast.ExceptHandler) for each in releases)
    if only_on_error and any(isinstance(each, ast.Return) and each.value for each in ast.walk(function)):
        return None  # on success, the lock goes to the caller with the result
    call, parent = tree.call_of(acquire), tree.parents[acquire]
    if call is not None:
        is_async = acquire.attr == "acquire_nowait" or tree.nearest(call, ast.Await) is not None
        return Pairing(ast.unparse(acquire.value), is_async, False, bool(call.args or call.keywords), only_on_error)
    if isinstance(parent, ast.Call) and isinstance(tree.parents[parent], ast.Await) and parent.args[-1:] == [acquire]:
        return Pairing(ast.unparse(acquire.value), False, True, bool(parent.keywords), only_on_error)
    return None


def _is_guarded(tree: _SyntaxTree, acquire: ast.Attribute, releases: list[ast.Attribute]) -> bool:
    """Whether a `try` whose `finally` releases the lock is around the `acquire`, or is what runs next."""
    around = {ancestor for release in releases for ancestor in tree.ancestors(release)}
    guards = {node for node in around if isinstance(node, ast.Try | ast.TryStar) and around & {*node.finalbody}}
    statement = tree.nearest(acquire, ast.stmt)
    assert statement is not None
    blocks = [block for _, block in ast.iter_fields(tree.parents[statement]) if isinstance(block, list)]
    rest = next(block[block.index(statement) + 1 :] for block in blocks if statement in block)
    if isinstance(statement, ast.Assign) and rest and isinstance(rest[0], ast.If):  # `got = acquire(); if not got:`
        result = ast.unparse(statement.targets[0])
        if ast.unparse(rest[0].test) in (result, f"not {result}"):
            statement, *rest = rest
    following = [*rest[:1], *(statement.body[:1] if isinstance(statement, ast.If) else ())]
    return not guards.isdisjoint([*tree.ancestors(acquire), *following])


def _is_handed_on(tree: _SyntaxTree, acquire: ast.Attribute) -> bool:
    """Whether the file passes the lock's `release` as a callback, or has a function that only releases it."""
    takers = {tree.scope(each) for each in tree.mentions(*_ACQUIRES) if _may_be_same(tree, each, acquire)}
    releases = [each for each in tree.mentions("release") if _may_be_same(tree, each, acquire)]
    return any(tree.call_of(each) is None or tree.scope(each) not in takers for each in releases)


def _may_be_same(tree: _SyntaxTree, one: ast.Attribute, other: ast.Attribute) -> bool:
    """Whether two methods may belong to the same lock, going by its last name. `self.lock` differs between classes."""
    first, second = (ast.unparse(each.value).partition("[")[0].rpartition(".") for each in (one, other))
    return first[2] == second[2] and not (
        first[0] == second[0] == "self" and tree.class_of(one) != tree.class_of(other)
    )


def _regions(tree: _SyntaxTree) -> Iterator[tuple[ast.AST, LockedLines]]:
    for node in tree.parents:
        if isinstance(node, ast.With):
            body = range(max(node.body[0].lineno, node.lineno + 1), _lines(node).stop)
            for item in node.items:
                yield node, LockedLines(ast.unparse(item.context_expr), item.context_expr.lineno, body)
    for acquire in tree.mentions("acquire"):
        call, function = tree.call_of(acquire), tree.scope(acquire)
        if call is not None and not (call.args or call.keywords) and isinstance(function, _Function):
            end = min((each.lineno for each in tree.releases_after(acquire)), default=_lines(function).stop)
            yield acquire, LockedLines(ast.unparse(acquire.value), acquire.lineno, range(_lines(call).stop, end))
