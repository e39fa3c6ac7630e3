"""The awaits in source code: what tells one from another, and what lies around it."""

import ast
import builtins
import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from leakguard._cpython import names
from leakguard._cpython.peek import peek
from leakguard._cpython.real import Real

_AFTER_AEXIT = 2  # the argument of GET_AWAITABLE
_EMPTY = r"(?:\[\]|\{\}|(?:set|list|dict|deque)\(\))"
# `x.clear()`, `del x[:n]`, `x = []`, `batch, x = x, []`, or `while x:`
_EMPTIES = re.compile(rf"\b(\w+)(?:\.clear\(\)|\[:|\s*=\s*(?:[\w.]+,\s*)?{_EMPTY})|\bwhile (?:\w+\.)*(\w+):")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Await(NamedTuple):
    """A place where a coroutine can wait. It is the same in every process."""

    file: str
    line: int
    column: int
    is_exit: bool  # of an `async with`, whose entry has the same position
    is_again: bool = False  # a loop has come round to it, and may hold what its first pass took

    @classmethod
    def of(cls, frame: FrameType) -> "Await":
        return _await_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti)

    @property
    def is_cleanup(self) -> bool:
        return self.is_exit or is_in_handler(self.file, self.line)


@functools.lru_cache(maxsize=10_000)
def _await_at(code: CodeType, file: str, offset: int) -> Await:
    """Code objects compare equal across files, so the file is part of the key."""
    line, _, column, _ = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    is_exit = False
    for instruction in itertools.takewhile(lambda each: each.offset <= offset, dis.get_instructions(code)):
        if instruction.opname in ("GET_AWAITABLE", "GET_ANEXT"):
            is_exit = instruction.arg == _AFTER_AEXIT
    return Await(file, line or code.co_firstlineno, column or 0, is_exit)


@functools.lru_cache(maxsize=256)
def _source(file: str) -> bytes:
    try:
        with Real.file(file) as source:
            return source.readall()
    except OSError:
        return b""


@functools.lru_cache(maxsize=256)
def _tree(file: str) -> ast.AST:
    try:
        # On Python 3.11, a collection that lets another thread parse meanwhile makes this raise SystemError.
        return peek(compile, _source(file), file, "exec", ast.PyCF_ONLY_AST)  # type: ignore[no-any-return]
    except (ValueError, SyntaxError, Warning):
        return ast.Module([], [])


def _spans(statements: list[ast.stmt] | list[ast.ExceptHandler], line: int) -> bool:
    return bool(statements) and statements[0].lineno <= line <= (statements[-1].end_lineno or 0)


@functools.lru_cache(maxsize=10_000)
def _tries_around(file: str, line: int) -> list[ast.Try | ast.TryStar]:
    """Those in the line's own function, innermost first."""
    found: list[ast.Try | ast.TryStar] = []
    nodes = [_tree(file)]
    while nodes:
        if isinstance(node := nodes.pop(), _FUNCTIONS):
            found = []
        elif isinstance(node, ast.Try | ast.TryStar):
            found.insert(0, node)
        children = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))
        nodes += [each for each in children if getattr(each, "lineno", 0) <= line <= getattr(each, "end_lineno", line)]
    return found


def is_in_handler(file: str, line: int) -> bool:
    """Whether the line is in the body of a `finally` or an `except`."""
    bodies = (body for each in _tries_around(file, line) for body in (each.finalbody, *(h.body for h in each.handlers)))
    return any(_spans(body, line) for body in bodies)


def has_unguarded_yield(code: CodeType) -> bool:
    """Whether it is a context manager's generator, in which an exception from the block passes no `finally`."""
    lines = _text_of(code).splitlines()
    yields = (number for number, line in enumerate(lines, code.co_firstlineno) if re.match(r"\s*yield\b", line))
    is_manager = any(re.match(r"\s*@[\w.]*contextmanager", line) for line in lines)
    return is_manager and any(not any(each.finalbody for each in _tries_around(code.co_filename, n)) for n in yields)


@functools.lru_cache(maxsize=10_000)
def emptied_by(code: CodeType) -> frozenset[str]:
    """The names of the containers that the function empties, as a flush or a drain does."""
    return frozenset(cleared or drained for cleared, drained in _EMPTIES.findall(_text_of(code)))


@functools.lru_cache(maxsize=10_000)
def counts_attempts(code: CodeType, name: str) -> bool:
    """Whether the function counts this up and resets it, but never counts it down."""
    operations = set(re.findall(rf"\b{re.escape(name)}\s*(\+=|-=|=(?=\s*0\b))", _text_of(code)))
    return operations == {"+=", "="}


def _text_of(code: CodeType) -> str:
    last = max(filter(None, (line for _, _, line in code.co_lines())), default=0)
    return b"\n".join(_source(code.co_filename).splitlines()[code.co_firstlineno - 1 : last]).decode(errors="replace")


def errors_caught_at(frame: FrameType) -> Iterator[type[Exception]]:
    """The ordinary exceptions that the `except` clauses around the frame's await name, innermost first."""
    place = Await.of(frame)
    for statement in _tries_around(place.file, place.line):
        for handler in statement.handlers if _spans(statement.body, place.line) else ():
            named = handler.type.elts if isinstance(handler.type, ast.Tuple) else filter(None, [handler.type])
            for expression in named:
                first, *rest = ast.unparse(expression).split(".")
                found = functools.reduce(names.stored, rest, frame.f_globals.get(first, vars(builtins).get(first)))
                if isinstance(found, type) and issubclass(found, Exception):
                    yield found
