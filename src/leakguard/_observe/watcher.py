"""The one piece of global state: the patches, the ledger and the open watches.

The first watch patches and the last restores, so blocks and in-process pytest runs nest.
"""

import os
import threading
from collections.abc import Callable

from leakguard._observe import stacks
from leakguard._observe.kinds.base import Kind
from leakguard._observe.kinds.jobs import Jobs
from leakguard._observe.kinds.optional import OPTIONAL
from leakguard._observe.kinds.pools import Pools
from leakguard._observe.kinds.processes import Processes
from leakguard._observe.kinds.task_hooks import TaskHooks
from leakguard._observe.kinds.tasks import Tasks
from leakguard._observe.kinds.threads import Threads
from leakguard._observe.ledger import Blame, Tag, Watch
from leakguard._observe.lineage import Lineage
from leakguard._observe.loops import Judge, Loops
from leakguard._observe.patches import Patches

_lock = threading.RLock()
_watcher: "Watcher | None" = None


class Watcher:
    def __init__(self, make_judge: "Callable[[Watcher], Judge]") -> None:
        self.watches: list[Watch] = []
        self.contain = self.patches = Patches(self._blame_ourselves)
        self.lineage = lineage = Lineage()
        self._outer_runs: list[tuple[Tag, Callable[..., bool] | None]] = []
        # Threads that the threading module did not start, such as xdist's channel, and that predate us.
        self.foreign_threads = stacks.of_other_threads().keys() - {
            thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"
        }
        judge = make_judge(self)
        self.loops = Loops(self.patches, lineage, judge)
        self.pools = Pools(self.patches, lineage, self.loops)
        self.tasks = Tasks(lineage.tasks)
        self.task_hooks = TaskHooks(self.patches, lineage, self.loops, judge)
        self.threads = Threads(self.patches, lineage, self.pools)
        self.processes = Processes(self.patches, lineage, self.pools)
        self.thread_jobs = Jobs(self.pools.thread_jobs, self.threads)
        # Jobs come before workers, because a busy worker is reported as its job.
        self.kinds: list[Kind] = [
            self.tasks,
            self.thread_jobs,
            Jobs(self.pools.process_jobs, self.processes),
            self.threads,
            self.processes,
        ]
        self._counted: list[Kind] = [self.threads]

    def switch(self, blame: Blame) -> None:
        """Make `blame` the test or fixture that is running."""
        self.take_census(self.lineage.ambient)
        bind = blame.shared is not None or (blame.test is not None and self.loops.any_shared(blame))
        self.lineage.switch((blame,) if blame.enabled else (), bind=bind)

    def take_census(self, tag: Tag) -> None:
        """Put down to `tag` whatever has appeared without passing a patch."""
        if self.processes.unplaced is not None:
            self.processes.place(self.processes.unplaced)
        if self.threads.cache_workers or len(self._counted) > 1:
            for kind in self._counted:
                kind.census(tag)

    def _add(self, watch: Watch) -> None:
        for name in sorted(watch.kinds - {kind.name for kind in self.kinds}):
            self.kinds.append(OPTIONAL[name](self.patches, self.lineage, self.loops))
            self._counted.append(self.kinds[-1])
        self.take_census(self.lineage.with_blocks(self.lineage.ambient))
        self.watches.append(watch)
        self.lineage.callers = max(each.callers for each in self.watches)
        if watch.whole_run:
            self._outer_runs.append((self.lineage.ambient, self.lineage.is_machinery))
            self.lineage.is_machinery = watch.is_machinery
            self.processes.adopt_unseen(None)
        else:
            self.lineage.blocks_open += 1

    def _remove(self, watch: Watch) -> None:
        self.watches.remove(watch)
        if watch.whole_run:
            ambient, self.lineage.is_machinery = self._outer_runs.pop()
            self.lineage.switch(ambient, bind=False)
        else:
            self.lineage.blocks_open -= 1

    def _blame_ourselves(self, traceback: str) -> None:
        for watch in self.watches:
            watch.faults.add(traceback)


def current() -> Watcher | None:
    return _watcher


def open_watch(watch: Watch, make_judge: Callable[[Watcher], Judge]) -> Watcher:
    global _watcher
    with _lock:
        if _watcher is None:
            _watcher = Watcher(make_judge)
        _watcher._add(watch)
        return _watcher


def close_watch(watch: Watch) -> None:
    global _watcher
    with _lock:
        if not watch.open or _watcher is None:
            return
        watch.open = False
        _watcher._remove(watch)
        if not _watcher.watches:
            _watcher.task_hooks.release()
            _watcher.patches.undo()
            _watcher = None


def _forked_child() -> None:
    """A forked child reports nothing, and starts empty."""
    global _lock, _watcher
    _lock = threading.RLock()
    if _watcher is not None:
        for watch in _watcher.watches:
            watch.open = False
        _watcher.patches.undo()
        _watcher = None


def _forked_parent() -> None:
    if (watcher := _watcher) is not None:
        with watcher.contain:
            watcher.processes.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked_child, after_in_parent=_forked_parent)
