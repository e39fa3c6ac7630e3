"""Tests fake the file system, or forbid blocking calls. leakguard's own looks must get past both."""

import pytest

GUARDS = """
    import contextlib, gc, leakguard, uvloop
    from unittest import mock
    from blockbuster import blockbuster_ctx
    from pyfakefs.fake_filesystem_unittest import Patcher

    @contextlib.contextmanager
    def mocked():
        with mock.patch("builtins.open") as opened, mock.patch("os.stat") as stat, mock.patch("os.listdir") as listed:
            yield
        assert not (opened.called or stat.called or listed.called)

    @contextlib.contextmanager
    def no_folder():
        os.mkdir("gone")
        with contextlib.chdir("gone"):
            os.rmdir("../gone")
            yield

    guard = {guard}
"""
each_guard = pytest.mark.parametrize("guard", ["blockbuster_ctx", "Patcher", "mocked", "no_folder"])


@each_guard
def test_a_leak_is_described_with_its_source(project, guard):
    project.tests(
        GUARDS.format(guard=guard)
        + """
    async def lost():
        await asyncio.Future()

    async def main():
        with guard():
            asyncio.create_task(lost())
            await asyncio.sleep(0)
            with mock.patch.object(asyncio.get_running_loop(), "default_exception_handler"):
                gc.collect()

    def test_it():
        asyncio.run(main())
    """
    )
    result = project.run("--leakguard-mode=warn")
    assert (result.status, result.blamed) == (0, [("test_it", "lost")])
    assert "asyncio.create_task(lost())" in result.report["run"]["sources"].values()


@each_guard
def test_blocks_and_snapshots_work(project, guard):
    project.tests(
        GUARDS.format(guard=guard)
        + """
    async def poll():
        while True:
            await asyncio.sleep(0.005)

    async def main():
        with guard():
            async with leakguard.find_leaks(grace=0.02) as leaks:
                task = asyncio.create_task(poll())
            seen = leakguard.snapshot()
        task.cancel()
        assert [leak.function.rpartition(".")[2] for leak in leaks] == ["poll"]
        assert sorted(leak.kind for leak in seen) == ["process", "task"]

    def test_it():
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
            try:
                asyncio.run(main())
            finally:
                child.kill()
    """
    )
    result = project.run()
    assert (result.status, result.leaks) == (0, [])


@each_guard
def test_a_fork_keeps_its_blame(project, guard):
    project.tests(
        GUARDS.format(guard=guard)
        + """
    import posix, signal

    async def main():
        with guard():
            if posix.fork() == 0:
                signal.pause()

    def test_it():
        asyncio.run(main())

    def test_next():
        pass
    """
    )
    result = project.run()
    (leak,) = result.leaks
    assert (leak["test"], leak["created_by"]["function"]) == ("test_it.py::test_it", "test_it.main")
    assert result.report["run"]["faults"] == []


@each_guard
def test_the_optional_kinds_raise_no_alarm(project, guard):
    project.tests(
        GUARDS.format(guard=guard)
        + """
    @pytest.fixture
    def later():
        pass

    async def main():
        async with leakguard.no_leaks(kinds=["socket", "native-thread"]):
            pass

    def test_it(request):
        with guard():
            request.getfixturevalue("later")
            asyncio.run(main())
    """
    )
    result = project.run("--leakguard-kinds=socket,native-thread")
    assert (result.status, result.leaks) == (0, [])


def test_check_service_may_call_from_threads_where_blocking_is_forbidden(project):
    project.tests("""
        from blockbuster import blockbuster_ctx
        from leakguard.testing import check_service

        class Idle:
            def start(self): pass
            def stop(self): pass

        def test_it():
            with blockbuster_ctx():
                asyncio.run(check_service(Idle))
    """)
    assert project.run().status == 0


def test_other_mocks_are_neither_called_nor_believed(project):
    project.tests("""
        import psutil
        from leakguard import find_leaks, snapshot
        from unittest import mock

        @pytest.mark.parametrize(
            "name", "os.path.join os.path.basename os.getpid psutil.Process re.sub threading.enumerate".split()
        )
        def test_it(name):
            stop = threading.Event()
            thread = threading.Thread(target=stop.wait)
            with mock.patch(name) as fake:
                with find_leaks(grace=0, kinds=["thread", "process", "native-thread"]) as leaks:
                    thread.start()
                    child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
                seen = snapshot()
            stop.set()
            thread.join()
            child.communicate(b"stop")
            assert [leak.kind for leak in leaks] == [leak.kind for leak in seen] == ["thread", "process"]
            assert not fake.mock_calls
    """)
    result = project.run()
    assert (result.status, result.leaks) == (0, [])
