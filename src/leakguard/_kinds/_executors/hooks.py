"""What the executors of `concurrent.futures` keep private."""

from types import CodeType, FrameType
from typing import Any

from leakguard._cpython import names, tracers
from leakguard._cpython.loops import COMPILED, Loop
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import PLUMBING, module_of, role_of, variables
from leakguard._cpython.real import get_ident, getframe, running_loop

THREADS, PROCESSES = "concurrent.futures.thread", "concurrent.futures.process"


def hook_jobs(patches: Patches, module: Any, submitted: Function) -> None:
    """A job exists before any worker can see it, which is not so of the future that `submit` returns."""
    patches.after(module._WorkItem, "__init__", lambda _, args, __: submitted(args[0]))


def hook_running(patches: Patches, module: Any, running: dict[int, Any]) -> None:
    """Keep in `running` the job that each thread is in."""

    def make(original: Function) -> Function:
        def run(job: object, /, *args: object) -> object:
            running[get_ident()] = job
            try:
                return original(job, *args)
            finally:
                running.pop(get_ident(), None)
                del job  # the job's traceback can reach this frame

        return run

    patches.wrap(module._WorkItem, "run", make)


def job_in(frames: list[FrameType]) -> Any:
    """The job that a worker is in, for one that began before `hook_running`."""
    for frame in frames:
        if frame.f_code.co_qualname == "_WorkItem.run" and module_of(frame) == THREADS:
            return variables(frame).get("self")
    return None


def target_of(job: Any, noted: list[CodeType]) -> names.Target:
    function, args = job.task[:2] if hasattr(job, "task") else (job.fn, job.args)  # `task` from Python 3.14
    return tracers.target_behind(function, args, [*noted, *tracers.installed()])


def peek_error(job: Any) -> BaseException | None:
    error: BaseException | None = job.future._exception
    return error


def calling_executor() -> object:
    """The executor that is making a job or starting a worker on this stack, if one is."""
    frame: FrameType | None = getframe(1)
    for _ in range(12):  # past our own frames, and those of other libraries that wrap `start`
        if frame is None:
            break
        named = frame.f_code.co_name in ("submit", "_adjust_thread_count", "_spawn_process")
        if named and role_of(frame) == PLUMBING and module_of(frame) in (THREADS, PROCESSES):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def loop_making(executor: object, caller: FrameType) -> Loop | None:
    """The loop that is making its default executor from `caller`, if that is what happens."""
    if module_of(caller) == "asyncio.base_events":
        return caller.f_locals.get("self")
    return running_loop() if names.stored(executor, "_thread_name_prefix") in COMPILED else None


def is_default(executor: object) -> bool:
    """For an executor whose making nobody saw."""
    prefix = names.stored(executor, "_thread_name_prefix")
    return prefix in ("asyncio", *COMPILED) or names.stored(running_loop(), "_default_executor") is executor


def is_default_worker(name: str) -> bool:
    """The same, from the name of one of its threads."""
    return name.rpartition("_")[0] in ("asyncio", *COMPILED)


def is_shut_down(executor: Any) -> bool:
    return bool(executor._shutdown)
