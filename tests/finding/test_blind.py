"""What cannot be watched is said, and never passes for clean."""

import os
import sys

import pytest

from leakguard._kinds.process.hooks import program

ALL_CLEAR = "leakguard: no leaks"


def test_tasks_built_directly_are_seen_beside_threads_that_allocate(project):
    project.tests("""
        def churn(stop):
            while not stop.is_set():
                [[] for _ in range(500)]
                asyncio.run(asyncio.sleep(0))

        async def handle():
            await asyncio.Event().wait()

        async def test_it():
            stop = threading.Event()
            sys.setswitchinterval(1e-6)
            others = [threading.Thread(target=churn, args=[stop]) for _ in range(2)]
            [other.start() for other in others]
            for _ in range(300):
                kept.append(asyncio.Task(handle(), loop=asyncio.get_running_loop()))
            stop.set()
            [other.join() for other in others]
    """)
    result = project.run()
    assert result.report["run"]["faults"] == []
    assert [leak["created_by"]["function"] for leak in result.leaks] == ["test_it.test_it"] * 300


def test_forked_tests_are_not_called_clean(project):
    project.tests("def test_it():\n    Spooler().start()")
    result = project.run("-p", "pytest_forked", "--forked")
    assert ("not watched" in result.output, ALL_CLEAR in result.output) == (True, False)


@pytest.mark.parametrize(
    ("start", "watched"),
    [
        ("p = multiprocessing.get_context('spawn').Process(target=int); p.start(); p.join()", False),
        ("os.waitpid(os.fork() or os._exit(0), 0)", False),
        ("subprocess.run(['true'])", True),
    ],
)
def test_a_programs_workers_are_not_called_clean(project, start, watched):
    project.write("main.py", f"import multiprocessing, os, subprocess\nif __name__ == '__main__':\n    {start}")
    result = project.cli("run", "main.py")
    assert (result.status, ALL_CLEAR in result.output, "not watched" in result.output) == (0, watched, not watched)


@pytest.mark.parametrize(
    "name", ["asyncio.runners._cancel_all_tasks", "asyncio.tasks._GatheringFuture", "subprocess.Popen._execute_child"]
)
def test_a_missing_hook_point_is_named(project, name):
    project.write("early.py", f"import asyncio, subprocess\ndel {name}")
    project.tests("def test_it(): pass")
    result = project.run("-p", "early")
    assert (result.status, result.cases, "Traceback" in result.output) == (4, [], False)
    assert name.rpartition(".")[2] in result.output
    warned = project.run("-p", "early", "--leakguard-mode=warn")
    assert (warned.status, "not watched" in warned.output, ALL_CLEAR in warned.output) == (0, True, False)


@pytest.mark.parametrize(
    ("bypass", "named"),
    [
        ("threading.Thread.start = threading.Thread.start.__wrapped__; Spooler().start()", "threading.Thread.start"),
        ("asyncio.runners._cancel_all_tasks = lambda loop: None; asyncio.run(asyncio.sleep(0))", "_cancel_all_tasks"),
        pytest.param(
            "del next(v for k, v in vars(asyncio.tasks).items() if k in ('_all_tasks', '_scheduled_tasks')).add",
            "tasks, since the hook",
            marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="the hook point is another"),
        ),
    ],
)
def test_a_bypassed_hook_is_named(project, bypass, named):
    project.tests(f"def test_it():\n    {bypass}")
    result = project.run()
    assert (result.status, named in " ".join(result.output.split()), ALL_CLEAR in result.output) == (4, True, False)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the hook point is another")
def test_a_task_that_passed_no_hook_is_noticed_though_the_hook_is_back(project):
    project.tests("""
        registry = next(v for k, v in vars(asyncio.tasks).items() if k in ("_all_tasks", "_scheduled_tasks"))

        async def main():
            with pytest.MonkeyPatch.context() as patch:
                patch.delitem(vars(registry), "add")
                kept.append(asyncio.create_task(asyncio.sleep(60)))

        def test_it():
            asyncio.run(main())  # its sweep shows the task, and old releases of pytest-asyncio have none
    """)
    result = project.run()
    assert (result.status, "without passing the hook" in " ".join(result.output.split())) == (4, True)


def test_a_renamed_private_name_never_surfaces_in_the_users_call(project):
    project.write(
        "early.py",
        """
        import asyncio, importlib.machinery as machinery, re

        def renaming(loader, name):
            return compile(re.sub(r"\\bmain_task\\b", "first", loader.get_source(name)), name, "exec")

        Loader, original = machinery.SourceFileLoader, machinery.SourceFileLoader.get_code
        Loader.get_code = lambda self, name: (renaming if name == "trio._core._run" else original)(self, name)
        asyncio.futures._wake = vars(asyncio.futures).pop("_set_result_unless_cancelled")
        del asyncio.tasks._PyTask
    """,
    )
    project.tests("""
        import trio

        def test_it():
            assert trio.run(trio.sleep, 0) is None
    """)
    result = project.run("-p", "early", "--leakguard-mode=warn")
    assert ("1 passed" in result.last_line, "not watched" in result.output, ALL_CLEAR in result.output) == (
        True,
        True,
        False,
    )


def test_a_block_leaves_a_stragglers_exception_for_asyncio_to_log(project):
    project.tests("""
        import leakguard

        async def crash():
            await asyncio.sleep(0)
            raise ValueError("lost mail")

        async def test_it(caplog):
            async with leakguard.no_leaks(kinds=["task"]):
                asyncio.create_task(crash())
            gc.collect()
            assert "never retrieved" in caplog.text and "lost mail" in caplog.text
    """)
    assert project.run("--leakguard-kinds=task").status == 0


REFUSES = """
    import psutil

    def refuse(*args, **kwargs):
        raise psutil.AccessDenied(1)

    def test_it():
        {spoil} = refuse
        kept.append(subprocess.Popen(["sleep", "60"]))
        {then}
"""


@pytest.mark.parametrize(("then", "leaks"), [("pass", 1), ("kept[0].kill(); kept[0].wait()", 0)])
def test_other_users_processes_may_be_hidden(project, then, leaks):
    project.tests(REFUSES.format(spoil="psutil.Process.children", then=then))
    result = project.run("--leakguard-grace=0")
    assert (result.status, len(result.leaks), result.report["run"]["faults"]) == (leaks, leaks, [])


def test_a_process_table_that_cannot_be_read_is_said(project):
    project.tests(REFUSES.format(spoil="psutil.Process.cmdline", then="pass"))
    result = project.run("--leakguard-grace=0")
    assert (len(result.leaks), "process table" in result.output) == (1, True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_verdict_can_judge(project):
    project.tests(
        """
        import leakguard, warnings
        from asyncio import Task

        class Slow(Task):
            def get_name(self):  # the verdict asks for it
                judging.set()
                forked.wait()
                return "slow"

        async def leak():
            async with leakguard.find_leaks(grace=0):
                kept.append(Slow(asyncio.sleep(60)))

        warnings.simplefilter("ignore")
        judging, forked = threading.Event(), threading.Event()
        threading.Thread(target=asyncio.run, args=[leak()]).start()
        judging.wait()
        if (pid := os.fork()) == 0:
            with leakguard.find_leaks(grace=0) as leaks:
                Spooler().start()
            os._exit(len(leaks))
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        """,
        "program.py",
    )
    assert project.python("program.py").last_line == "1"


def test_a_snapshot_names_a_process_by_its_target(project):
    project.tests(
        """
        import leakguard

        def serve():
            time.sleep(60)

        if __name__ == "__main__":
            start, before = multiprocessing.process.BaseProcess.start, leakguard.snapshot()
            multiprocessing.Process(target=serve, daemon=True).start()
            functions = [leak.function for leak in leakguard.snapshot() - before]
            del before
            print(functions, multiprocessing.process.BaseProcess.start is start)
        """,
        "program.py",
    )
    assert project.python("program.py").last_line == "['__main__.serve'] True"


def test_code_that_exec_runs_in_two_modules_keeps_both_names(project):
    project.tests("""
        SOURCE = "def start():\\n    kept.append(asyncio.create_task(asyncio.sleep(60)))"

        async def test_it():
            for name in ("first", "second"):
                exec(SOURCE, space := {**globals(), "__name__": name})
                space["start"]()
    """)
    assert [leak["created_by"]["function"] for leak in project.run().leaks] == ["first.start", "second.start"]


def test_a_package_named_like_plumbing_is_still_the_users(project):
    project.tests("def start():\n    kept.append(asyncio.create_task(asyncio.sleep(60)))", "outcome/__init__.py")
    project.tests("import outcome\nasync def test_it():\n    outcome.start()")
    assert [leak["created_by"]["function"] for leak in project.run().leaks] == ["outcome.start"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (r'"C:\Program Files\Redis\redis-server.exe" --dir C:\data', "redis-server"),
        (r"C:\tools\ffmpeg.EXE -i in/a.mp4", "ffmpeg"),
        ([r"C:\Python311\python3.11.exe", "-m", "http.server"], "python"),
    ],
)
def test_programs_have_the_same_names_on_windows(command, name):
    assert program(command, windows=True).function == name


def test_a_loops_own_sockets_are_no_leak_where_they_are_made_as_on_windows(project):
    project.tests("""
        import socket

        SOURCE = '''
        def _fallback_socketpair():
            with socket() as listener:
                listener.bind(("127.0.0.1", 0))
                listener.listen()
                client = socket()
                client.connect(listener.getsockname())
                return listener.accept()[0], client
        '''

        def test_it():
            exec(compile(SOURCE, socket.__file__, "exec"), vars(socket))
            socket.socketpair = socket._fallback_socketpair
            kept.append(asyncio.new_event_loop())
    """)
    assert project.run("--leakguard-kinds=socket").leaks == []
