"""`no_leaks`, `find_leaks` and `snapshot`."""

import asyncio
import pickle
import subprocess
import threading

import pytest
import trio

import leakguard


@pytest.fixture
async def spawn():
    """Starts tasks that last until the test is over."""
    tasks = []

    def spawn(coroutine=None):
        tasks.append(asyncio.create_task(coroutine or idle()))
        return tasks[-1]

    yield spawn
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def start_thread():
    release, threads = threading.Event(), []

    def start_thread():
        threads.append(threading.Thread(target=release.wait))
        threads[-1].start()

    yield start_thread
    release.set()
    for thread in threads:
        thread.join()


async def idle():
    await asyncio.Event().wait()


def names(leaks):
    return [leak.function.rpartition(".")[2] for leak in leaks]


async def test_no_leaks_raises_an_assertion_error_that_holds_the_leaks(spawn, request):
    with pytest.raises(AssertionError, match=r"^leakguard: 1 leaked task") as caught:
        async with leakguard.no_leaks():
            spawn()
    (leak,) = pickle.loads(pickle.dumps(caught.value)).leaks
    assert isinstance(caught.value, leakguard.LeakError)
    assert (leak.waiting_on, leak.test) == ("asyncio.Event.wait", request.node.nodeid)
    assert leak.created_by.function.endswith("spawn")


async def test_the_grace_lets_the_loop_run(spawn):
    async with leakguard.find_leaks(grace=30) as leaks:
        spawn(asyncio.sleep(0.01))
        spawn().cancel()
    assert leaks == []


async def test_a_block_answers_for_its_descendants_and_not_for_bystanders(spawn):
    go, done = asyncio.Event(), asyncio.Event()

    async def bystander():
        await go.wait()
        spawn()
        asyncio.get_running_loop().call_soon(spawn)
        done.set()

    async def child():
        asyncio.get_running_loop().call_soon(lambda: spawn(asyncio.sleep(99)))

    spawn(bystander())
    async with leakguard.find_leaks() as leaks:
        go.set()
        await done.wait()
        await spawn(child())
        await asyncio.sleep(0)
    assert names(leaks) == ["sleep"]


def test_a_block_does_not_answer_for_other_threads(start_thread):
    go = threading.Event()
    bystander = threading.Thread(target=lambda: go.wait() and start_thread())
    bystander.start()
    with leakguard.find_leaks() as leaks:
        go.set()
        bystander.join()
    assert leaks == []


async def test_blocks_nest(spawn, start_thread):
    async with leakguard.find_leaks() as outer:
        start_thread()
        async with leakguard.find_leaks() as inner:
            spawn()
    assert (names(outer), names(inner)) == (["wait", "idle"], ["idle"])


async def test_allow_and_kinds(spawn, start_thread):
    async with leakguard.find_leaks(allow=["*.idle"], kinds=["task", "timer"]) as leaks:
        spawn()
        start_thread()
        timer = asyncio.get_running_loop().call_later(99, print)
    timer.cancel()
    assert [leak.kind for leak in leaks] == ["timer"]


@pytest.mark.leakguard(allow="*.idle")
def test_a_sync_block_sees_what_a_runner_would_hide():
    async def main():
        asyncio.create_task(idle())

    # With a factory, the runner leaves alone the thread's current loop, which older pytest-asyncio keeps open.
    with leakguard.find_leaks() as leaks, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(main())
    assert names(leaks) == ["idle"]


async def test_a_plain_with_inside_a_loop_gives_its_tasks_no_grace(spawn):
    with leakguard.find_leaks(grace=3600) as leaks:
        spawn(asyncio.sleep(0))
    assert names(leaks) == ["sleep"]


async def test_an_exception_is_never_replaced(spawn):
    @leakguard.no_leaks()
    async def fails():
        spawn()
        raise KeyError

    with pytest.raises(KeyError):
        await fails()


async def test_a_decorated_function_can_run_twice_at_once(spawn):
    @leakguard.no_leaks
    async def work(leak):
        await asyncio.sleep(0)
        return spawn() if leak else "tidy"

    leaky, tidy = await asyncio.gather(work(True), work(False), return_exceptions=True)
    assert (type(leaky), tidy) == (leakguard.LeakError, "tidy")


def test_decorating_a_plain_function(start_thread):
    assert leakguard.no_leaks()(len)("abc") == 3
    with pytest.raises(leakguard.LeakError):
        leakguard.no_leaks()(start_thread)()
    with pytest.raises(TypeError, match="use `with`"):
        leakguard.no_leaks()(lambda: (yield))


def test_under_trio_threads_are_checked(start_thread):
    async def main():
        async with leakguard.find_leaks(grace=0.05) as leaks:
            await trio.to_thread.run_sync(int)
            start_thread()
        return leaks

    assert names(trio.run(main)) == ["wait"]


@pytest.mark.parametrize("options", [{"grace": -1}, {"kinds": ["fiber"]}, {"allow": [len]}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        leakguard.no_leaks(**options)


async def test_snapshots_subtract(spawn, start_thread):
    old = spawn()
    before = leakguard.snapshot()
    old.cancel()
    await asyncio.to_thread(int)
    spawn(asyncio.sleep(99))
    start_thread()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        new = leakguard.snapshot() - before
    assert names(new) == ["sleep", "wait", "cat"]
    assert all(leak.created_by and leak.test for leak in new)
    assert before - before == []


def test_outside_pytest_nothing_is_patched_except_inside_a_block(project):
    project.write(
        "script.py",
        """
        import asyncio, sys, threading
        import leakguard

        assert not {"pytest", "psutil", "tomlkit", "anyio", "leakguard._core"} & sys.modules.keys()
        classes = [threading.Thread, asyncio.BaseEventLoop, asyncio.AbstractEventLoop, asyncio.runners]
        pristine = [dict(vars(each)) for each in classes]

        async def main():
            await asyncio.to_thread(int)
            before = leakguard.snapshot()
            task = asyncio.create_task(asyncio.sleep(99))
            (leak,) = leakguard.snapshot() - before
            assert (leak.function, leak.created_by, leak.test) == ("asyncio.tasks.sleep", None, None)

            async with leakguard.find_leaks() as leaks:
                await asyncio.gather(*(asyncio.to_thread(threading.Event().wait, 0.01) for _ in range(3)))
                other = asyncio.create_task(asyncio.Event().wait())
            assert [leak.created_by.function for leak in leaks] == ["__main__.main"]

        asyncio.run(main())
        assert pristine == [dict(vars(each)) for each in classes]
        assert "pytest" not in sys.modules
    """,
    )
    assert project.python("script.py").status == 0
