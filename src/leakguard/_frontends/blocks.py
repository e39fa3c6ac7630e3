"""`no_leaks` and `find_leaks`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast, overload

from leakguard import _values as values
from leakguard._core.session import import_kinds
from leakguard._exempt.libraries import library_entries
from leakguard._exempt.verdict import Tally
from leakguard._judge import waiting
from leakguard._judge.blocks import Block
from leakguard._model import DEFAULT_GRACE, DEFAULT_KINDS, KINDS, Leak, Record
from leakguard._report.terminal import OUR_FAULT, error_text

F = TypeVar("F", bound=Callable[..., Any])

# Now, since a block must import and read nothing where a test's mocks would see it.
import_kinds(KINDS)
library_entries()


class LeakError(AssertionError):
    """A `no_leaks` block left something running. `leaks` says what."""

    __module__ = "leakguard"

    def __init__(self, message: str = "", leaks: Sequence[Leak] = ()) -> None:
        super().__init__(message)
        self.leaks = list(leaks)


def leaks_in(record: Record) -> list[Leak]:
    if record.faults:
        raise RuntimeError("\n".join([OUR_FAULT, *sorted(record.faults)]))
    if record.blind:
        raise RuntimeError(f"leakguard: not watched: {'; '.join(sorted(record.unwatched))}")
    tally = Tally()  # with no entries, so only `allow` and the built-in list excuse anything
    return [leak for leak in record.leaks if not tally.count(leak)[1]]


class _Finder:
    """A context manager that can be entered again, also while it is open."""

    def __init__(self, grace: float, allow: Iterable[str], kinds: Iterable[str] | None) -> None:
        self._grace, self._allow = values.seconds("grace", grace), values.patterns("allow", allow)
        self._kinds = values.kinds("kinds", DEFAULT_KINDS if kinds is None else kinds)
        self._open: list[tuple[Block, list[Leak]]] = []

    def __enter__(self) -> list[Leak]:
        leaks: list[Leak] = []
        self._open.append((Block(self._kinds, self._grace, self._allow), leaks))
        return leaks

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        __tracebackhide__ = True
        block, leaks = self._leave()
        try:
            if self._waits(error):
                with block.session.contain:
                    waiting.judge(block.docket())
        finally:
            block.close()
        self._conclude(block.record(), leaks, error)

    async def __aenter__(self) -> list[Leak]:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        __tracebackhide__ = True
        block, leaks = self._leave()
        try:
            if self._waits(error):
                with block.session.contain:
                    await waiting.judge_async(block.docket())
        finally:
            block.close()
        self._conclude(block.record(), leaks, error)

    def _leave(self) -> tuple[Block, list[Leak]]:
        entered = next((each for each in reversed(self._open) if each[0].is_around_caller), self._open[-1])
        self._open.remove(entered)
        return entered

    def _waits(self, error: BaseException | None) -> bool:
        """A cancellation or Ctrl-C is not held up."""
        return error is None or isinstance(error, Exception)

    def _conclude(self, record: Record, leaks: list[Leak], error: BaseException | None) -> None:
        if error is None or not (record.faults or record.blind):
            leaks += leaks_in(record)


class _Guard(_Finder):
    def __call__(self, function: F) -> F:
        deferred = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if deferred or inspect.isclass(function) or not callable(function):
            raise TypeError(f"no_leaks decorates functions and coroutine functions; use `with` inside {function!r}")

        @functools.wraps(function)
        def guarded(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def guarded_async(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            async with self:
                return await function(*args, **kwargs)

        return cast(F, guarded_async if inspect.iscoroutinefunction(function) else guarded)

    def _waits(self, error: BaseException | None) -> bool:
        return error is None

    def _conclude(self, record: Record, leaks: list[Leak], error: BaseException | None) -> None:
        __tracebackhide__ = True
        super()._conclude(record, leaks, error)
        if leaks and error is None:
            raise LeakError(error_text(leaks, record.sources), leaks)


@overload
def no_leaks(function: F, /) -> F: ...
@overload
def no_leaks(*, grace: float = ..., allow: Iterable[str] = ..., kinds: Iterable[str] | None = ...) -> _Guard: ...
def no_leaks(
    function: F | None = None,
    /,
    *,
    grace: float = DEFAULT_GRACE,
    allow: Iterable[str] = (),
    kinds: Iterable[str] | None = None,
) -> F | _Guard:
    """Raise `LeakError` if the block leaves running something that it started.

    Use it with `with`, with `async with`, or as a decorator. `grace` is the longest wait, in seconds, for
    suspects to finish. `allow` holds patterns for functions that may leak, and `kinds` what to watch.
    An exception from the block is never replaced.
    """
    guard = _Guard(grace, allow, kinds)
    return guard if function is None else guard(function)


def find_leaks(
    *, grace: float = DEFAULT_GRACE, allow: Iterable[str] = (), kinds: Iterable[str] | None = None
) -> _Finder:
    """Like `no_leaks`, but it raises nothing: the list that it gives fills as the block ends."""
    return _Finder(grace, allow, kinds)
