"""`check_service`: puts a service through every awkward order of start and stop."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from leakguard import _values as values
from leakguard._frontends.blocks import LeakError, leaks_in
from leakguard._judge import waiting
from leakguard._judge.blocks import Block
from leakguard._model import BASIC_KINDS, DEFAULT_GRACE
from leakguard._report.terminal import error_text
from leakguard.testing._calls import Caller, Hung
from leakguard.testing._workers import Workers

S = TypeVar("S")

# Calls within one step, which spaces separate, are made at once. The first sequence sets the number of workers.
_SEQUENCES = {
    "start and stop": ["start", "stop"],
    "stop before start": ["stop", "start", "stop"],
    "double start": ["start", "start", "stop"],
    "double stop": ["start", "stop", "stop"],
    "restart": ["start", "stop", "start", "stop"],
    "concurrent starts": ["start start start", "stop"],
    "concurrent stops": ["start", "stop stop stop"],
    "concurrent start and stop": ["start stop", "stop", "start", "stop"],
    "concurrent stop and start": ["start", "stop start", "stop", "start", "stop"],
}


async def check_service(
    factory: Callable[[], S],
    exercise: Callable[[S], object] | None = None,
    refusals: Iterable[type[BaseException]] | type[BaseException] = (),
    timeout: float = 5.0,
) -> None:
    """Prove that `start()` and `stop()` of what `factory` makes, sync or async, are safe to call at any time.

    Raises `AssertionError`, naming the sequence, if one leaks, hangs, raises or leaves a different number of
    workers than one start does. `exercise(service)` runs after each start. `refusals` are exception types with
    which the service rejects a needless call on purpose. `timeout` is in seconds, for each call.
    """
    __tracebackhide__ = True
    if not callable(factory):
        raise TypeError(f"factory must be a class or function that makes a service, not {factory!r}")
    refused = (refusals,) if isinstance(refusals, type) else tuple(refusals)
    check = _Check(factory, exercise, refused, values.seconds("timeout", timeout))
    for name, steps in _SEQUENCES.items():
        try:
            await check.run(steps)
        except SequenceFailure as failure:
            raise AssertionError(f"leakguard: sequence '{name}': {failure}") from failure.__cause__
        except LeakError as error:
            raise LeakError(f"leakguard: sequence '{name}' leaked\n{error}", error.leaks) from None


class SequenceFailure(Exception):
    pass


class _Check:
    def __init__(
        self,
        factory: Callable[[], Any],
        exercise: Callable[[Any], object] | None,
        refusals: tuple[type[BaseException], ...],
        timeout: float,
    ) -> None:
        self._factory, self._exercise, self._refusals, self._timeout = factory, exercise, refusals, timeout
        self._expected: int | None = None
        self._uses_tasks = False

    async def run(self, steps: list[str]) -> None:
        """One sequence, on a fresh service."""
        block, caller = Block(frozenset(BASIC_KINDS), DEFAULT_GRACE), Caller(self._timeout)
        workers = Workers(block, caller.tasks)
        try:
            await caller.supervise(self._drive(steps, caller, workers))
            await waiting.judge_async(block.docket())
            if leaks := leaks_in(record := block.record()):
                raise LeakError(error_text(leaks, record.sources), leaks)
        except Hung as hung:
            raise SequenceFailure(f"{hung} hangs: it did not return within {self._timeout:g} s") from None
        finally:
            block.close()
            await workers.cancel_tasks()

    async def _drive(self, steps: list[str], caller: Caller, workers: Workers) -> None:
        """All in one task, as a real owner would be: anyio's cancel scopes insist on it."""
        service = await caller.call("the factory", self._factory)
        for method in ("start", "stop"):
            if not callable(getattr(service, method, None)):
                raise TypeError(f"the factory made a {type(service).__name__}, which has no {method}()")
        running: bool | None = False  # None after a start and a stop have raced
        try:
            for step in steps:
                calls = step.split()
                needless = len(calls) > 1 or running in (None, step == "start")
                await self._step(service, calls, caller, needless)
                running = {"start": True, "stop": False}[calls[0]] if len(set(calls)) == 1 else None
                if running:
                    await self._check_running(service, caller, workers)
        except SequenceFailure:
            with contextlib.suppress(Exception, Hung):  # so that one fault does not litter the caller's run
                await caller.call("stop()", service.stop)
            raise

    async def _step(self, service: object, calls: list[str], caller: Caller, needless: bool) -> None:
        methods = [getattr(service, call) for call in calls]
        label = " beside ".join(f"{call}()" for call in dict.fromkeys(calls))
        # Plain methods that make tasks belong to the loop's thread, where they cannot interleave.
        errors = await caller.together(label, methods, on_threads=not self._uses_tasks)
        for call, error in zip(calls, errors, strict=True):
            if error is not None and not (needless and isinstance(error, self._refusals)):
                raise SequenceFailure(f"{call}() raised {type(error).__name__}: {error}") from error

    async def _check_running(self, service: object, caller: Caller, workers: Workers) -> None:
        if (exercise := self._exercise) is not None:
            (error,) = await caller.together("exercise()", [lambda: exercise(service)], on_threads=False)
            if error is not None:
                raise SequenceFailure(f"exercise() raised {type(error).__name__}: {error}") from error
        found = await workers.settled(self._expected)
        if self._expected is None:
            self._expected, self._uses_tasks = len(found), any(kind == "task" for kind, _ in found)
        elif len(found) != self._expected:
            functions = ", ".join(sorted({function for _, function in found})) or "none"
            raise SequenceFailure(
                f"the number of workers is {len(found)} ({functions}), but one start leaves {self._expected}"
            )
