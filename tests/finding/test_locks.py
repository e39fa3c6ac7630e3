"""The kind `lock`: what is reported, what is not, and who holds what."""

import textwrap

KEPT = {
    "asyncio_lock": ("asyncio.Lock()", "await self.lock.acquire()"),
    "asyncio_semaphore": ("asyncio.Semaphore(2)", "await self.lock.acquire()"),
    "asyncio_bounded": ("asyncio.BoundedSemaphore(2)", "await self.lock.acquire()"),
    "asyncio_condition": ("asyncio.Condition()", "await self.lock.acquire()"),
    "with_a_timeout": ("asyncio.Lock()", "await asyncio.wait_for(self.lock.acquire(), 5)"),
    "anyio_lock": ("anyio.Lock()", "await self.lock.acquire()"),
    "anyio_semaphore": ("anyio.Semaphore(2)", "self.lock.acquire_nowait()"),
    "anyio_condition": ("anyio.Condition()", "await self.lock.acquire()"),
    "threading_lock": ("threading.Lock()", "self.lock.acquire()"),
    "threading_try": ("threading.Lock()", "assert self.lock.acquire(timeout=5)"),
    "threading_offloaded": ("threading.Lock()", "await asyncio.to_thread(self.lock.acquire)"),
    "threading_rlock": ("threading.RLock()", "self.lock.acquire()"),
    "threading_condition": ("threading.Condition()", "self.lock.acquire()"),
    "threading_semaphore": ("threading.BoundedSemaphore(2)", "self.lock.acquire()"),
}
CLASS = """
class {name}:
    def __init__(self):
        self.lock = {make}

    async def refresh(self, early):
        {take}
        if early:
            return
        self.lock.release()
"""
APP = """\
import asyncio

lock = asyncio.Lock()

async def refresh(lock, early=True):
    await lock.acquire()
    if early:
        return
    lock.release()
"""


def source_at(project, frame):
    return (project.root / frame["file"]).read_text().splitlines()[frame["line"] - 1].strip()


def test_each_sort_of_lock_that_is_kept_on_an_early_return(project):
    classes = (CLASS.format(name=name, make=make, take=take) for name, (make, take) in KEPT.items())
    project.write("app.py", "import asyncio, threading, anyio\n" + "".join(classes))
    project.tests(f"""
        import app

        @pytest.mark.parametrize("name", {[*KEPT]})
        async def test_kept(name):
            await getattr(app, name)().refresh(early=True)

        @pytest.mark.parametrize("name", {[*KEPT]})
        async def test_released(name):
            await getattr(app, name)().refresh(early=False)

        @pytest.mark.parametrize("name", {[*KEPT]})
        async def test_tidied_by_the_test(name):
            await (store := getattr(app, name)()).refresh(early=True)
            store.lock.release()

        def test_no_profiler_is_left():
            assert sys.getprofile() is None

        def test_on_trio():
            async def main():
                await app.anyio_lock().refresh(early=True)
                await app.anyio_semaphore().refresh(early=False)
            app.anyio.run(main, backend="trio")
    """)
    result = project.run()
    expected = [(f"test_kept[{name}]", f"{name}.refresh") for name in KEPT] + [("test_on_trio", "anyio_lock.refresh")]
    assert (result.blamed, result.marked("failure"), result.report["run"]["faults"]) == (sorted(expected), [], [])
    for leak in result.leaks:
        assert (leak["kind"], leak["name"]) == ("lock", "self.lock")
        assert source_at(project, leak["origin"]) == KEPT[leak["function"].split(".")[1]][1]


def test_other_paths_that_keep_a_lock(project):
    project.write(
        "app.py",
        """
        import asyncio, contextlib

        async def raises(lock):
            await lock.acquire()
            1 / 0
            lock.release()

        async def cancelled(lock):
            await lock.acquire()
            await asyncio.Event().wait()
            lock.release()

        async def before_the_try(lock):
            await lock.acquire()
            if lock:
                return
            try:
                pass
            finally:
                lock.release()

        async def after_a_wait(condition):
            await condition.acquire()
            await condition.wait()
            if condition:
                return
            condition.release()

        @contextlib.asynccontextmanager
        async def guard(lock):
            await lock.acquire()
            yield
            lock.release()

        async def each(permits, items):
            for item in items:
                await permits.acquire()
                if not item:
                    continue
                permits.release()
        """,
    )
    project.tests("""
        import app

        async def test_raises():
            with pytest.raises(ZeroDivisionError):
                await app.raises(asyncio.Lock())

        async def test_cancelled():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(app.cancelled(asyncio.Lock()), 0.01)

        async def test_before_the_try():
            await app.before_the_try(asyncio.Lock())

        async def test_after_a_wait():
            task = asyncio.create_task(app.after_a_wait(condition := asyncio.Condition()))
            await asyncio.sleep(0)
            async with condition:
                condition.notify()
            await task

        async def test_guard():
            with pytest.raises(KeyError):
                async with app.guard(asyncio.Lock()):
                    raise KeyError

        async def test_each():
            await app.each(asyncio.Semaphore(9), [0, 1, 0, 1])
    """)
    result = project.run()
    functions = ["after_a_wait", "before_the_try", "cancelled", "each", "guard", "raises"]
    assert (result.blamed, result.marked("failure")) == ([(f"test_{name}", name) for name in functions], [])
    assert all(source_at(project, leak["origin"]).endswith(".acquire()") for leak in result.leaks)


def test_what_is_held_on_purpose_is_no_leak(project):
    project.write(
        "app.py",
        r"""
        import asyncio, contextlib, threading

        async def spend(budget):
            await budget.acquire()

        async def refund(credit):
            await credit.acquire()
            try:
                await asyncio.sleep(0)
            except OSError:
                credit.release()
                raise

        async def throttle(rate, late=True):
            await rate.acquire()
            if late:
                asyncio.get_running_loop().call_later(60, rate.release)
            else:
                rate.release()

        async def lease(slot):
            await slot.acquire()
            try:
                return object()
            except OSError:
                slot.release()
                raise

        class Transaction:
            def __init__(self):
                self.open = asyncio.Lock()

            async def begin(self, valid=True):
                await self.open.acquire()
                if not valid:
                    self.open.release()

            def commit(self):
                self.open.release()

        @contextlib.asynccontextmanager
        async def guard(lock):
            await lock.acquire()
            try:
                yield
            finally:
                lock.release()

        async def refresh(lock, early=True):
            await lock.acquire()
            if early:
                return
            lock.release()

        async def if_free(lock):
            if not lock.acquire(blocking=False):
                return
            await asyncio.sleep(0)
            lock.release()

        async def serve(lock):
            await lock.acquire()
            await asyncio.Event().wait()
            lock.release()
        """,
    )
    project.tests("""
        from unittest import mock
        import app

        async def test_limits_and_hand_overs():
            await app.spend(asyncio.Semaphore())
            await app.refund(asyncio.Semaphore())
            await app.throttle(asyncio.Semaphore())
            await app.lease(asyncio.Lock())
            await app.Transaction().begin()
            kept.append(guard := app.guard(asyncio.Lock()))
            await guard.__aenter__()

        async def test_the_tests_own():
            await (lock := asyncio.Lock()).acquire()
            if lock:
                return
            lock.release()

        async def test_a_failed_attempt():
            (lock := threading.Lock()).acquire()
            await app.if_free(lock)

        async def test_a_mocked_release():
            with mock.patch.object(lock := asyncio.Lock(), "release"):
                await app.refresh(lock, early=False)

        async def test_another_task_releases():
            await (permits := asyncio.Semaphore(2)).acquire()
            await asyncio.create_task(app.refresh(permits))
            async def give_back():
                permits.release()
            await asyncio.create_task(give_back())

        @pytest.fixture
        def unlocked_afterwards():
            yield (lock := asyncio.Lock())
            lock.release()

        async def test_a_teardown_releases(unlocked_afterwards):
            await app.refresh(unlocked_afterwards)

        async def test_a_leaked_task_is_one_leak():
            kept.append(asyncio.create_task(app.serve(asyncio.Lock())))
            await asyncio.sleep(0)
    """)
    result = project.run()
    assert (result.blamed, result.marked("failure")) == ([("test_a_leaked_task_is_one_leak", "serve")], [])
    assert result.leaks[0]["kind"] == "task"


def test_blocks_programs_and_exemptions(project):
    project.write("app.py", APP)
    project.write("main.py", "import asyncio, app\nasyncio.run(app.refresh(app.lock))")
    result = project.cli("run", "main.py")
    assert result.status == 1
    assert "1 lock that nobody released" in result.output
    assert "app.py:6" in result.output

    project.tests("""
        import app, leakguard

        async def test_it():
            with pytest.raises(leakguard.LeakError) as caught:
                async with leakguard.no_leaks():
                    await app.refresh(app.lock)
            assert [(leak.kind, leak.function) for leak in caught.value.leaks] == [("lock", "app.refresh")]
    """)
    assert project.python("-m", "pytest", "-p", "asyncio").status == 0
    assert project.run().blamed == [("test_it", "refresh")]
    project.run("--leakguard-exemptions=known.toml", "--leakguard-baseline")
    result = project.run("--leakguard-exemptions=known.toml")
    assert (result.status, result.statuses) == (0, ["live"])


def test_the_hooks_do_not_show(project):
    project.write("app.py", APP + textwrap.dedent(r"""
        PATTERN = "\d"

        async def guarded(lock):
            if not lock.acquire(timeout=1):
                return
            try:
                return __import__("sys").getprofile()
            finally:
                lock.release()
    """))  # fmt: skip
    project.tests("""
        import _thread, inspect, pickle, traceback, weakref
        from unittest import mock
        import app

        async def test_it(recwarn):
            assert type(threading.Lock()) is _thread.LockType
            assert await app.guarded(threading.Lock()) is None
            assert inspect.iscoroutinefunction(asyncio.Lock().acquire)
            assert isinstance(mock.MagicMock(spec=asyncio.Semaphore).acquire, mock.AsyncMock)
            assert [*inspect.signature(threading.Semaphore().acquire).parameters] == ["blocking", "timeout"]
            for method in (asyncio.Lock.acquire, threading.Semaphore.__enter__, threading.BoundedSemaphore.release):
                assert pickle.loads(pickle.dumps(method)).__qualname__ == method.__qualname__
            await app.refresh(lock := asyncio.Lock(), early=False)
            assert not recwarn

            with pytest.raises(RuntimeError) as released:
                lock.release()
            await lock.acquire()
            with pytest.raises(TimeoutError) as timed_out:
                async with asyncio.timeout(0), lock:
                    pass
            for error in (released.value, timed_out.value.__cause__):
                assert {each.filename for each in traceback.extract_tb(error.__traceback__)} == {
                    __file__, asyncio.locks.__file__
                }

        async def test_a_held_lock_is_not_kept_alive():
            await (lock := asyncio.Lock()).acquire()
            lock = weakref.ref(lock)
            assert lock() is None
    """)
    assert project.run().status == 0


def test_loans_name_the_holder_and_the_line(project):
    project.tests("""
        import anyio, linecache
        from leakguard._core.frames import Frames
        from leakguard._core.session import current

        def held(lock):
            loans = [loan for lender in current().lenders for loan in lender.loans() if loan.source is lock]
            lines = [Frames("/").of(loan.lines[0]).line for loan in loans]
            return [(loan.holder, linecache.getline(__file__, line).strip()) for loan, line in zip(loans, lines)]

        async def hold(lock, done):
            async with lock:
                await done.wait()

        async def hold_compiled(lock, done):
            with lock:
                await done.wait()

        async def hold_in_time(lock, done):
            await asyncio.wait_for(lock.acquire(), 5)
            await done.wait()
            lock.release()

        @pytest.mark.parametrize("make, holder, line, count", [
            (asyncio.Lock, hold, "async with lock:", 1),
            (anyio.Lock, hold, "async with lock:", 1),
            (lambda: asyncio.Semaphore(2), hold, "async with lock:", 2),
            (lambda: anyio.Semaphore(2), hold, "async with lock:", 2),
            (lambda: asyncio.Semaphore(2), hold_in_time, "await asyncio.wait_for(lock.acquire(), 5)", 2),
            (threading.RLock, hold_compiled, "with lock:", 3),
        ])
        async def test_tasks(make, holder, line, count):
            lock, done = make(), asyncio.Event()
            tasks = [asyncio.create_task(holder(lock, done)) for _ in range(3)]
            for _ in range(5):
                await asyncio.sleep(0)
            assert held(lock) == [(task, line) for task in tasks[:count]]
            done.set()
            await asyncio.gather(*tasks)
            assert held(lock) == []

        async def test_a_cancelled_anyio_acquire_ends_no_other_hold():
            await (lock := anyio.Semaphore(2)).acquire()
            task = asyncio.create_task(lock.acquire())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert [holder for holder, _ in held(lock)] == [asyncio.current_task()]

        @pytest.mark.parametrize("make", [threading.Lock, threading.Semaphore])
        def test_threads(make):
            if make is threading.Lock and "t" in sys.abiflags:
                pytest.skip("without the GIL, another thread's variables are not read")
            lock, taken, done = make(), threading.Event(), threading.Event()
            def work():
                with lock:
                    taken.set()
                    done.wait()
            (thread := threading.Thread(target=work)).start()
            taken.wait()
            found = held(lock)
            done.set()
            thread.join()
            assert (found, held(lock)) == ([(thread, "with lock:")], [])
            lock.acquire()
            assert held(lock) == [(threading.current_thread(), "lock.acquire()")]

        def test_a_waiter_does_not_hold_its_condition():
            condition, waiting = threading.Condition(lock := threading.Lock()), threading.Event()
            def work():
                with condition:
                    waiting.set()
                    condition.wait()
            (thread := threading.Thread(target=work)).start()
            waiting.wait()
            with condition:
                found = held(lock)
                condition.notify()
            thread.join()
            assert found == [(threading.current_thread(), "with condition:")]

        async def test_the_record_is_bounded():
            budget = asyncio.Semaphore(10**6)
            for _ in range(5000):
                await budget.acquire()
            assert 0 < len(held(budget)) <= 100
    """)
    assert project.run().status == 0


def test_a_monitor_sets_no_profile_function(project):
    make, take = KEPT["threading_lock"]
    project.write("app.py", "import threading\n" + CLASS.format(name="Store", make=make, take=take))
    project.write(
        "main.py",
        """
        import asyncio, sys, app

        async def main():
            await app.Store().refresh(early=False)
            print("profiled:", sys.getprofile() is not None)

        asyncio.run(main())
        """,
    )
    assert "profiled: True" in project.cli("run", "main.py").output
    assert "profiled: False" in project.cli("run", "--monitor", "main.py").output
