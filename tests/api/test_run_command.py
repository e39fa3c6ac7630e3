"""`leakguard run`: any program as the test binary."""

import signal
import sys
import urllib.request

import pytest


@pytest.mark.parametrize(("cleanup", "status"), [("pass", 1), ("self.addAsyncCleanup(pump.stop)", 0)])
def test_a_unittest_suite(project, cleanup, status):
    project.write(
        "test_pump.py",
        f"""
        import unittest
        from workers import Pump

        class PumpTest(unittest.IsolatedAsyncioTestCase):
            async def test_start(self):
                pump = Pump().start()
                {cleanup}
    """,
    )
    result = project.cli("run", "--json", "report.json", "-m", "unittest", "-v")
    assert "test_start (test_pump.PumpTest.test_start) ... ok" in result.output
    assert (result.status, result.blamed) == (status, [("", "Pump.drain")] * status)


@pytest.mark.parametrize(("cleanup", "status"), [("pass", 1), ("await pump.stop()", 0)])
def test_an_aiohttp_server_that_gets_sigterm(project, cleanup, status):
    project.write(
        "server.py",
        f"""
        import socket
        from aiohttp import web
        from workers import Pump

        async def lifetime(app):
            pump = Pump().start()
            yield
            {cleanup}

        async def hello(request):
            return web.Response(text="hello")

        app = web.Application()
        app.cleanup_ctx.append(lifetime)
        app.router.add_get("/", hello)
        listener = socket.create_server(("127.0.0.1", 0))
        web.run_app(app, sock=listener, print=lambda _: print(listener.getsockname()[1], flush=True))
    """,
    )
    child = project.start("-m", "leakguard", "run", "--json", "report.json", "server.py")
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{int(child.stdout.readline())}/") as reply:
            assert reply.read() == b"hello"
    finally:
        child.send_signal(signal.SIGTERM)
        result = project.finish(child)
    assert (result.status, result.blamed) == (status, [("", "Pump.drain")] * status)


def test_with_no_handler_sigterm_unwinds_the_program_before_the_verdict(project):
    project.write(
        "service.py",
        """
        import asyncio
        from workers import Pump

        async def main():
            stopped = Pump().start("stopped")
            Pump().start("forgotten")
            try:
                asyncio.get_running_loop().call_soon(lambda: print("up", flush=True))
                await asyncio.Event().wait()
            finally:
                await stopped.stop()

        asyncio.run(main())
    """,
    )
    child = project.start("-m", "leakguard", "run", "--json", "report.json", "service.py")
    child.stdout.readline()
    child.send_signal(signal.SIGTERM)
    result = project.finish(child)
    assert (result.status, [leak["name"] for leak in result.leaks]) == (143, ["forgotten"])


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("sys.exit(7)", 7, "1 leak"),
        ("sys.exit('bad day')", 1, "bad day"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("", 1, "1 leak"),
    ],
)
def test_the_program_keeps_its_arguments_and_its_failure(project, ending, status, text):
    project.write(
        "job.py", f"import sys, workers\nprint(sys.argv[1:])\nworkers.Spooler().start(daemon=False)\n{ending}"
    )
    result = project.cli("run", "job.py", "--json", "-m", "x")
    assert (result.status, text in result.output) == (status, True)
    assert "['--json', '-m', 'x']" in result.output
    assert "runpy" not in result.output


def test_exemptions_apply(project):
    project.write("job.py", "import workers\nworkers.Spooler().start(daemon=False)")
    project.write("known.toml", "[[exemption]]\nfunction = '*.spool'\nreason = 'Known.'")
    assert project.cli("run", "--exemptions", "known.toml", "job.py").status == 0


@pytest.mark.parametrize("arguments", [["gone.py"], ["-m", "gone"], []])
def test_a_missing_program_is_bad_input(project, arguments):
    result = project.cli("run", *arguments)
    assert result.status == 4
    assert ("gone" if arguments else "needs a script") in result.output


PICKLES_AT_EXIT = """
import atexit, pickle

class State:
    pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(State())))))
"""
ORDINARY = {
    "pickles_at_exit": PICKLES_AT_EXIT,
    "looks_at_itself": """
        import os, resource, signal, subprocess, sys, threading
        print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
        print(sys.modules["__main__"].__dict__ is globals(), type(__loader__).__name__, type(__builtins__))
        print([thread.name for thread in threading.enumerate()], sorted(os.environ))
        print([signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        # These tests' own leakguard gives each of their children another limit on locks.
        limits = "[resource.getrlimit(number) for number in range(11 if sys.platform == 'linux' else 8)]"
        childs = subprocess.check_output([sys.executable, "-c", f"import resource, sys; print({limits})"], text=True)
        print(eval(limits)[:8], eval(childs) == eval(limits))
    """,
    "leaves_work": """
        import threading, time

        def work(name):
            threading.main_thread().join()
            time.sleep(0.7)  # longer than a grace
            print(name)

        threading.Thread(target=work, args=["thread"]).start()
    """,
    "leaves_a_job": """
        import concurrent.futures, time
        concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.7), print("job")))
    """,
    "waits_for_a_signal": """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        print(signal.sigwait([signal.SIGTERM]))
    """,
    "drains_on_sigterm": """
        import asyncio, os, signal

        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            sleeper = asyncio.create_task(asyncio.sleep(1000))
            os.kill(os.getpid(), signal.SIGTERM)
            await stop.wait()
            print("drained")

        asyncio.run(main())
    """,
    "dies_of_sigterm": "import signal; signal.raise_signal(signal.SIGTERM)",
    "interrupted": "raise KeyboardInterrupt",
    "raises": "import leakguard; leakguard.Monitor(window=0)",
    "bad_syntax": "def (",
    "exits_with_words": "raise SystemExit('bad day')",
    "forks": """
        import multiprocessing, os, sys

        def square(number):
            return number * number

        if __name__ == "__main__":
            if os.fork() == 0:
                sys.exit(3)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [2]))
                pool.join()
            sys.exit(7)
    """,
}


@pytest.mark.parametrize(
    "command",
    [*([f"{name}.py", "-v"] for name in ORDINARY), ["-m", "looks_at_itself", "x"], ["-m", "raises"], ["folder"]],
    ids=" ".join,
)
def test_under_the_monitor_a_program_does_what_it_does_alone(project, command):
    for name, source in ORDINARY.items():
        project.write(f"{name}.py", source)
    project.write("folder/__main__.py", ORDINARY["looks_at_itself"])
    children = (
        project.start(*command),
        project.start("-m", "leakguard", "run", "--monitor", "--interval=0.01", *command),
    )
    alone, monitored = map(project.finish, children)
    assert (monitored.status, monitored.output) == (alone.status, alone.output)


def test_an_exit_hook_can_pickle_the_programs_state(project):
    project.write("job.py", PICKLES_AT_EXIT)
    result = project.cli("run", "job.py")
    assert (result.status, result.last_line) == (0, "<class '__main__.State'>")


@pytest.mark.parametrize("options", [[], ["--monitor", "--window", "5"]])
def test_a_console_script_on_the_path(project, options):
    project.write("bin/serve", f"#!{sys.executable}\nimport sys\nprint(sys.argv)").chmod(0o755)
    project.write("bin/shell", "#!/bin/sh\necho hello").chmod(0o755)
    env = {"PATH": str(project.root / "bin")}
    result, refused = (project.cli("run", *options, name, "--window", env=env) for name in ("serve", "shell"))
    assert (result.status, result.last_line) == (0, str([f"{project.root}/bin/serve", "--window"]))
    assert (refused.status, "is not a Python script" in refused.output) == (4, True)


def test_the_launchers_script_is_nobodys_line(project):
    project.write("launcher.py", "import sys\nfrom leakguard._frontends.cli import main\nsys.exit(main())")
    project.write("job.py", "import workers\nworkers.Spooler().start(daemon=True)")
    result = project.python("launcher.py", "run", "--json", "report.json", "job.py")
    assert [frame["file"] for frame in result.leaks[0]["callers"]] == ["job.py"]


def test_an_option_for_a_kind_turns_it_on(project):
    project.write(
        "job.py",
        """
        import asyncio, time

        async def main():
            time.sleep(0.3)

        asyncio.run(main())
        """,
    )
    result = project.cli("run", "--json", "report.json", "--kinds", "task", "--blocking", "0.1", "job.py")
    assert [leak["kind"] for leak in result.leaks] == ["blocking"]
