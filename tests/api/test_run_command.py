"""`leakguard run`: any program as the test binary."""

import signal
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
