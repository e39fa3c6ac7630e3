"""Watches the calls that this thread makes, for the first that could reach outside the interpreter."""

import builtins
import dis
import functools
import sys
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import module_of
from leakguard._cpython.real import get_ident, getframe

# Compiled modules whose functions and classes see only their arguments.
_CLOSED = {"builtins", "_abc", "_asyncio", "_bisect", "_collections", "_contextvars", "_heapq", "_operator", "_random"}
_CLOSED |= {"_weakref", "collections", "itertools", "math", "sys", "types", "weakref"}
# Built-ins that read the system, or call another with no word to us.
_OPEN = {"__import__", "breakpoint", "filter", "input", "iter", "map", "open", "starmap"}
# All that these call is asyncio's own bookkeeping, or a callback that is watched in its turn.
_TRUSTED = {f"asyncio.{name}" for name in ("events", "futures", "locks", "queues", "tasks", "timeouts")}
_TRUSTED |= {"linecache", "selectors", "traceback"}  # the outer two serve debug mode
_TRUSTED_IN_LOOP = {"_call_soon", "_run_once", "_check_thread", "call_at", "call_later", "call_soon", "create_future"}
_TRUSTED_IN_LOOP |= {"run_forever", "_run_forever_setup", "_run_forever_cleanup", "_set_coroutine_origin_tracking"}
_BUDGET = 20_000  # events in one turn. Watching slows heavy work, so we give up on that.
_CALLS = {dis.opmap["CALL"]: 10, dis.opmap["CALL_FUNCTION_EX"]: 2}  # with their sizes in Python 3.11
_AWAIT = [dis.opmap[name] for name in ("GET_AWAITABLE", "LOAD_CONST", "SEND")]
_trusted: dict[int, CodeType] = {}  # by id
_monitoring: Any = getattr(sys, "monitoring", None)  # new in Python 3.12
_TOOL = 4  # one of the two ids that Python has not assigned


def is_closed(callee: Any) -> bool:
    """Whether calling it can show nothing of the outside. What Python code goes on to call is watched in its turn."""
    try:
        return _is_closed(callee)
    except Exception:  # from an odd metaclass, and it would surface in the user's call
        return False


def _is_closed(callee: Any) -> bool:
    while type(callee) in (MethodType, functools.partial):
        callee = callee.__func__ if type(callee) is MethodType else callee.func
    if type(callee) in (classmethod, staticmethod):
        callee = callee.__func__
    if type(callee) is FunctionType or callee is get_ident:
        return True
    if type(callee) is BuiltinFunctionType:
        if callee.__module__ is not None:
            return callee.__module__ in _CLOSED and callee.__name__ not in _OPEN
        owner = callee.__self__
        callee = owner if issubclass(type(owner), type) else type(owner)
    elif type(callee) in (MethodDescriptorType, WrapperDescriptorType):
        callee = callee.__objclass__
    if not issubclass(type(callee), type):
        return type(vars(type(callee)).get("__call__")) is FunctionType
    compiled = [cls for cls in callee.__mro__ if cls.__flags__ & 1 << 8]  # Py_TPFLAGS_IMMUTABLETYPE
    return all(cls.__module__ in _CLOSED and cls.__name__ not in _OPEN for cls in compiled)


def _is_trusted(frame: FrameType) -> bool:
    module = module_of(frame)
    in_loop = module == "asyncio.base_events" and frame.f_code.co_name in _TRUSTED_IN_LOOP
    if in_loop or module in _TRUSTED or module.startswith("leakguard._"):
        _trusted[id(frame.f_code)] = frame.f_code
    return id(frame.f_code) in _trusted


class Watcher:
    """Calls `reaching_out` once, just before the first call that is not closed."""

    def __init__(self, reaching_out: Callable[[], None]) -> None:
        self._reaching_out, self._thread = reaching_out, get_ident()
        self._left = _BUDGET  # 0 once we have given up
        self._resting = False

    def run(self, work: Callable[[], object]) -> bool:
        """False if calls cannot be watched, since a profiler or a debugger is in the way. Then `work` is not run."""
        tracer = sys.gettrace()
        is_coverage = tracer is None or type(getattr(tracer, "__self__", tracer)).__module__.startswith("coverage")
        if sys.getprofile() is not None or not is_coverage:
            return False
        if _monitoring is None:
            try:
                sys.settrace(self._tracer())
                work()
            finally:
                sys.setprofile(None)
                sys.settrace(tracer)
            return True
        if _monitoring.get_tool(_TOOL) is not None:
            return False
        _monitoring.use_tool_id(_TOOL, "leakguard")
        try:
            _monitoring.register_callback(_TOOL, _monitoring.events.CALL, self._calling)
            _monitoring.set_events(_TOOL, _monitoring.events.CALL)
            work()
        finally:
            _monitoring.set_events(_TOOL, 0)
            _monitoring.register_callback(_TOOL, _monitoring.events.CALL, None)
            _monitoring.free_tool_id(_TOOL)
        return True

    def rest(self) -> None:
        """Between two turns, where only our own code runs."""
        self._resting, self._left = True, self._left and _BUDGET

    def resume(self) -> None:
        self._resting = False

    def _heard(self, closed: bool) -> None:
        if self._left and not self._resting:
            self._left = self._left - 1 if closed else 0
            if not self._left:
                self._reaching_out()

    def _calling(self, code: CodeType, offset: int, callee: object, first: object) -> object:
        if _is_trusted(getframe(1)):
            return _monitoring.DISABLE
        if self._left and get_ident() == self._thread:
            self._heard(is_closed(callee))
        return None

    def _tracer(self) -> Callable[..., Any]:
        """Python 3.11 tells a profiler only of calls to plain built-ins.

        So each instruction of users' code is traced too, and a call that passes with no event is looked up by its
        name. If that fails, it counts as open.
        """
        unheard = 0  # the offset of a call of which no event has told yet

        def entered(frame: FrameType, event: str, argument: object) -> object:
            nonlocal unheard
            unheard = 0
            if id(frame.f_code) in _trusted or not self._left or self._resting or _is_trusted(frame):
                return None
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return stepped

        def profiled(frame: FrameType, event: str, callee: object) -> None:
            nonlocal unheard
            sys.setprofile(None)  # it is wanted for one call
            if event == "c_call" and unheard:
                unheard = 0
                self._heard(is_closed(callee))

        def stepped(frame: FrameType, event: str, argument: object) -> object:
            nonlocal unheard
            code, offset = frame.f_code.co_code, frame.f_lasti
            if unheard:
                if event == "opcode" and code[offset] in _AWAIT and code[unheard + _CALLS[code[unheard]]] == _AWAIT[0]:
                    return stepped  # a coroutine is first heard of as it is awaited
                called, unheard = unheard, 0
                self._heard(_is_closed_by_name(frame, called))
            if self._left > 1 and event != "return":
                self._left -= 1
                if event == "opcode" and code[offset] in _CALLS:
                    unheard = offset
                    sys.setprofile(profiled)
                return stepped
            self._heard(closed=True)
            frame.f_trace_lines, frame.f_trace_opcodes, frame.f_trace = True, False, None
            return None

        return entered


def _is_closed_by_name(frame: FrameType, offset: int) -> bool:
    """For a call that gave no event, as to a class or to a partial of a built-in."""
    first, *attributes = _callee_names(frame.f_code).get(offset) or [""]
    scopes = (frame.f_locals, frame.f_globals, vars(builtins))
    callee = next((scope[first] for scope in scopes if first in scope), None)
    callee = functools.reduce(names.stored, attributes, callee)
    return callee is not None and is_closed(callee)


@functools.lru_cache(maxsize=256)
def _callee_names(code: CodeType) -> dict[int, list[str]]:
    """For each call whose callee is spelled `a.b.c`, those names. Its loads start in the source where it does."""
    found: dict[int, list[str]] = {}
    spelled: dict[object, list[str]] = {}
    for step in dis.get_instructions(code):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME"):
            spelled[start] = [step.argval]
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and start in spelled:
            spelled[start].append(step.argval)
        elif step.opcode in _CALLS:
            found[step.offset] = spelled.pop(start, [])
        elif step.opname == "BINARY_SUBSCR":
            spelled.pop(start, None)
    return found
