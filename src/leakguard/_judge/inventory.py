"""Describes everything that is alive now, whether or not a watch saw it start."""

import threading
import weakref
from collections.abc import Iterator

from leakguard._judge.records import blame_fields
from leakguard._judge.suspects import leak_fields
from leakguard._model import DEFAULT_KINDS, Leak
from leakguard._observe import names, watcher
from leakguard._observe.kinds import processes, tasks, threads
from leakguard._observe.kinds.base import Sighting
from leakguard._observe.ledger import Origin, Watch
from leakguard._observe.lineage import current_task, running_loop
from leakguard._observe.system import working_folder

Identity = weakref.ref[object] | int  # a pid for a process. An object has one plain weak reference at a time.
Found = tuple[str, Identity, Origin | None, Sighting | None]


def inventory() -> list[tuple[Identity, Leak | None]]:
    """None stands for machinery, and for the caller's own task and thread."""
    watch = Watch(frozenset(DEFAULT_KINDS), working_folder(), whole_run=False)
    seen = watcher.current()
    items: list[tuple[Identity, Leak | None]] = []
    for kind, identity, origin, sighting in (*_tasks(seen), *_threads(seen), *_processes(seen)):
        leak = None
        if sighting is not None:
            blames = [blame for blame in (origin and origin.tag) or () if blame.watch.whole_run]
            leak = Leak(**leak_fields(kind, sighting, origin, watch), **(blame_fields(blames[0]) if blames else {}))  # type: ignore[arg-type]
        items.append((identity, leak))
    return items


def _is_machinery(origin: Origin | None) -> bool:
    return origin is not None and origin.tag is None


def _tasks(seen: watcher.Watcher | None) -> Iterator[Found]:
    own = None if (loop := running_loop()) is None else current_task(loop)
    for task in tasks.everywhere():
        if tasks.is_pending(task) and not task.get_loop().is_closed():
            origin = seen.tasks.table.of(task) if seen else None
            hidden = task is own or _is_machinery(origin)
            yield "task", weakref.ref(task), origin, None if hidden else tasks.describe(task)


def _threads(seen: watcher.Watcher | None) -> Iterator[Found]:
    for thread in threads.everywhere():
        origin = seen.threads.table.of(thread) if seen else None
        sighting = None
        if thread is not threading.main_thread() and thread is not threading.current_thread():
            job = threads.job_in(threads.frames_of(thread))
            if job is not None and not job.future.done():
                origin = seen.thread_jobs.table.of(job) if seen else None
                sighting = threads.describe(thread, threads.job_target(job))
            elif not _is_helper(thread, origin):
                sighting = threads.describe(thread)
        yield "thread", weakref.ref(thread), origin, sighting


def _is_helper(thread: threading.Thread, origin: Origin | None) -> bool:
    function = threads.target_of(thread).function
    if function in (threads.ANYIO_WORKER, threads.TRIO_WORKER):
        return not threads.is_busy_cache_worker(thread, function)
    if function == threads.POOL_WORKER:
        pool = origin and origin.detail.pool
        return bool(pool.is_default) if pool else str(names.stored(thread, "_name")).startswith(("asyncio_", "uvloop_"))
    return function in threads.HELPERS or type(thread).__name__ == "_DummyThread" or _is_machinery(origin)


def _processes(seen: watcher.Watcher | None) -> Iterator[Found]:
    children = processes.children()
    if children is None:
        children = seen.processes.running() if seen else []
    for child in children:
        origin = seen.processes.table.origins.get(child.pid) if seen else None
        known = (origin and origin()) or child
        yield "process", child.pid, origin, None if _is_machinery(origin) else processes.describe(known)
