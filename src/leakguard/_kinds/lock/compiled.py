"""`threading.Lock` and `RLock`, which are compiled and cannot be patched without changing what they are.

Who holds one is read from the stacks, when somebody asks. To see one being kept takes a profile function, which is
slow. So that is set only in a project whose source has a coroutine that could keep one, and only while a loop runs.
"""

import functools
import sys
from asyncio import BaseEventLoop
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from leakguard._core.kind import Loan
from leakguard._core.ledger import Watch
from leakguard._core.session import Session
from leakguard._cpython import names, stacks, tasks
from leakguard._cpython.peek import outwards
from leakguard._cpython.places import USER, Place, module_of, role_of, variables
from leakguard._cpython.real import get_ident
from leakguard._kinds.lock import hooks, source


class AcquireProfiler:
    """Tells the listener when a coroutine of product code takes a compiled lock that it may fail to release."""

    def __init__(self, session: Session, listener: hooks.LockListener, judging: Callable[[], list[Watch]]) -> None:
        self._session, self._listener, self._judging = session, listener, judging
        self._modules_read: object = None  # changes when there may be a new module
        self._files_read: set[str] = set()
        self._watched: dict[str, Mapping[int, source.Pairing]] = {}  # by file and line
        self._profile = self._make_profile()

    def install(self) -> None:
        before = self._session.patches.before
        self._session.loops.each_class(
            lambda cls: before(cls, hooks.BEFORE_RUN if cls is BaseEventLoop else "run_forever", self.start)
        )

    def start(self, loop: object) -> None:
        """For this thread, which is about to run `loop`."""
        if not (watches := self._judging()):
            return
        if (modules := (len(sys.modules), id(sys.modules.get("__main__")), watches[-1].own)) != self._modules_read:
            self._modules_read = modules
            self._read_new_modules()
        if self._watched and sys.getprofile() is None:
            sys.setprofile(self._profile)
        elif self._watched and sys.getprofile() is not self._profile:
            for watch in watches:
                watch.unwatched.add("threading's locks, while a profiler ran")

    def stop(self) -> None:
        if self._watched and sys.getprofile() is self._profile:
            sys.setprofile(None)

    def _read_new_modules(self) -> None:
        files = [vars(each).get("__file__") for each in sys.modules.copy().values() if type(each) is ModuleType]
        watches = self._judging()
        for file in {file for file in files if type(file) is str} - self._files_read:
            self._files_read.add(file)
            pairings = source.pairings(file) if any(watch.own.is_product(file) for watch in watches) else {}
            if found := {line: each for line, each in pairings.items() if not each.is_async}:
                self._watched[file] = found

    def _make_profile(self) -> Any:
        watched, patches = self._watched, self._session.patches

        def profile(frame: FrameType, event: str, callee: object) -> None:
            if not patches.active:
                sys.setprofile(None)
            elif frame.f_code.co_filename in watched:
                with patches:
                    self._event(frame, event, callee)
            elif event == "return" and frame.f_code.co_name == "wrap_future":
                with patches:
                    self._job_submitted(frame, callee)

        return profile

    def _job_submitted(self, frame: FrameType, future: Any) -> None:
        """Newer Pythons do not suspend a coroutine whose job has finished already. Treat it as resumed."""
        if hooks.is_done(future):
            caller = next((each for each in outwards(frame) if role_of(each) == USER), None)
            if caller is not None and caller.f_code.co_filename in self._watched:
                self._event(caller, "call", None)

    def _event(self, frame: FrameType, event: str, callee: Any) -> None:
        pairing = self._watched[frame.f_code.co_filename].get(frame.f_lineno)
        if type(callee) is BuiltinFunctionType and type(lock := callee.__self__) in hooks.COMPILED:
            if callee.__name__ == "release" and event == "c_return":
                self._listener.released(lock)
            if callee.__name__ != "acquire" or pairing is None:
                return
            # A profile function is not told the result, so a call that may fail counts only if the lock was free.
            if (event == "c_call" and hooks.is_free(lock)) if pairing.may_fail else event == "c_return":
                self._listener.taken(lock, "lock", frame)
        elif event == "call" and pairing is not None and pairing.is_offloaded and not pairing.may_fail:
            lock = _lock_in(frame, pairing.lock)
            if lock is not None:  # the coroutine resumes, so the other thread has taken the lock, or will
                self._listener.taken(lock, "lock", frame)


def loans(session: Session) -> Iterator[Loan]:
    """The compiled locks that own code holds on the stack of a thread or of a suspended task."""
    for ident in (get_ident(), *stacks.of_other_threads()):
        yield from _held_on(session, stacks.of_thread(ident), hooks.thread_of(ident))
    for origin in session.origins.tasks.everything():
        if (task := origin()) is not None and not getattr(coroutine := tasks.coroutine_of(task), "cr_running", True):
            yield from _held_on(session, stacks.of_coroutine(coroutine), task)


def _held_on(session: Session, frames: Sequence[FrameType], holder: object) -> Iterator[Loan]:
    """`frames` are outermost first."""
    waited_on = [variables(frame).get("self") for frame in frames[-2:] if hooks.is_in_wait(frame)]
    given_up = [hooks.compiled_lock(condition) for condition in waited_on]
    for depth, frame in enumerate(frames):
        code = frame.f_code
        if not any(watch.own.holds(code.co_filename) for watch in session.watches):
            continue
        for region in source.regions(code.co_filename).get(code.co_firstlineno, ()):
            lock = _lock_in(frame, region.lock) if (frame.f_lineno or 0) in region.lines else None
            if lock is not None and not hooks.is_free(lock) and lock not in given_up:
                offset = next((start for start, _, line in code.co_lines() if line == region.taken_at), frame.f_lasti)
                callers = [Place.of(each) for each in reversed(frames[:depth]) if role_of(each) == USER]
                yield Loan(lock, "lock", holder, (Place(code, offset, module_of(frame)), *callers))


def _lock_in(frame: FrameType, expression: str) -> object:
    """The compiled lock that a dotted name refers to in this frame, if any. It runs none of the user's code."""
    first, *attributes = expression.split(".")
    code = frame.f_code
    scope = variables(frame) if first in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) else frame.f_globals
    return hooks.compiled_lock(functools.reduce(names.stored, attributes, scope.get(first)))
