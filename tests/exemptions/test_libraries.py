"""The built-in list of libraries' own threads."""

import collections
import datetime
import importlib.util
from pathlib import Path

import pytest

from leakguard._exempt.file import Exemptions
from leakguard._exempt.libraries import library_entries
from leakguard._exempt.verdict import Tally, decide
from leakguard._model import Entry, Leak, Record, Rules
from leakguard._report import terminal

TODAY = datetime.date(2027, 1, 1)
MONITOR = Leak(kind="thread", function="tqdm._monitor.TMonitor.run")
MOST = 4
# A thread whose stop is registered with atexit is excused already, so it would never reach the list.
NO_ATEXIT = "import atexit; atexit.register = lambda function, *arguments, **options: function\n"

# By library: an ordinary setup that sends nothing, and a word from each thread that it must leave.
SETUPS = {
    "tqdm": ("import tqdm; list(tqdm.tqdm(range(2)))", ["TMonitor"]),
    "loguru": ("from loguru import logger; logger.add(lambda line: None, enqueue=True)", ["_queued_writer"]),
    "pycares": ("import pycares; pycares.Channel(servers=['127.0.0.1']).close()", ["_run_safe_shutdown_loop"]),
    "asgiref": ("from asgiref.sync import sync_to_async; asyncio.run(sync_to_async(int)())", ["thread._worker"]),
    "fsspec": ("import fsspec.asyn; fsspec.asyn.get_loop()", ["run_forever"]),
    "grpc": (
        """
async def serve():
    import grpc.aio
    kept.append(server := grpc.aio.server())
    server.add_insecure_port("127.0.0.1:0")
    await server.start(), await server.stop(0)
asyncio.run(serve())
""",
        ["_poll_wrapper"],
    ),
    "zmq": (
        """
import zmq
with zmq.Context() as context, context.socket(zmq.PAIR) as one, context.socket(zmq.PAIR) as other:
    one.bind("inproc://pair"), other.connect("inproc://pair")
    one.send(bytes(100_000), copy=False), other.recv()
""",
        ["GarbageCollectorThread"],
    ),
    "opentelemetry.sdk": (
        """
from opentelemetry.sdk.metrics import MeterProvider, export as metrics
from opentelemetry.sdk.trace import TracerProvider, export as traces
TracerProvider().add_span_processor(traces.BatchSpanProcessor(traces.ConsoleSpanExporter()))
kept.append(MeterProvider([metrics.PeriodicExportingMetricReader(metrics.ConsoleMetricExporter())]))
""",
        ["Processor.worker", "_ticker"],
    ),
    "sentry_sdk": (
        """
import sentry_sdk, sentry_sdk.metrics, sentry_sdk.transport
class Nowhere(sentry_sdk.transport.HttpTransport):
    def _send_request(self, *arguments, **options): pass
sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere, release="1", default_integrations=False)
sentry_sdk.start_session(), sentry_sdk.end_session(), sentry_sdk.capture_message("hello")
sentry_sdk.metrics.count("orders", 1)
sentry_sdk.get_client().monitor.is_healthy()
""",
        ["BackgroundWorker", "SessionFlusher", "Monitor", "_flush_loop"],
    ),
}


def is_installed(name):
    return importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name)


def test_the_real_libraries_threads_are_exempt(project):
    setups = [SETUPS[name] for name in SETUPS if is_installed(name)]
    project.write("conftest.py", NO_ATEXIT)
    project.tests(f"@pytest.mark.parametrize('code', {[code for code, _ in setups]!r})\ndef test_it(code): exec(code)")
    result = project.run("--leakguard-strict", "--leakguard-baseline")
    assert (result.status, (project.root / "exemptions.toml").exists()) == (0, False)
    assert {(leak["exempt"], leak["exemption"]) for leak in result.leaks} == {(True, None)}
    functions = " ".join(leak["function"] for leak in result.leaks)
    assert [word for _, words in setups for word in words if word not in functions] == []
    assert f"{len(result.leaks)} exempt as libraries' own threads" in result.output


def test_twisteds_reactor_pool_is_exempt_and_a_pool_of_ones_own_is_not(project):
    pytest.importorskip("twisted")
    project.tests("""
        from twisted.internet import reactor
        from twisted.python.threadpool import ThreadPool

        def test_it():
            for pool in (reactor.getThreadPool(), ThreadPool(name="mine")):
                pool.threadFactory = lambda **options: threading.Thread(**options, daemon=True)
                pool.adjustPoolsize(minthreads=6)
                pool.start()
    """)
    leaks = project.run("--leakguard-grace=0").leaks
    assert collections.Counter((leak["name"].split("-")[1], leak["exempt"]) for leak in leaks) == {
        ("twisted.internet.reactor", True): 6,
        ("mine", False): 6,
    }


def test_a_connections_thread_stays_a_leak(project):
    pytest.importorskip("aiosqlite")
    project.tests("import aiosqlite\nasync def test_it(): kept.append(await aiosqlite.connect(':memory:'))")
    result = project.run()
    assert (result.status, [leak["exempt"] for leak in result.leaks]) == (1, [False])


def test_blocks_use_it_even_where_files_cannot_be_read(project):
    project.write(
        "app.py",
        """
        import asyncio, blockbuster, leakguard, os, tqdm
        from pyfakefs.fake_filesystem_unittest import Patcher

        async def main():
            with blockbuster.blockbuster_ctx():
                async with leakguard.no_leaks(grace=0):
                    await asyncio.to_thread(tqdm.TMonitor, tqdm.tqdm, 99)

        tqdm.tqdm.get_lock()
        with Patcher():
            asyncio.run(main())
        os._exit(0)  # blockbuster's patches can crash the interpreter as it finalises
        """,
    )
    assert project.python("app.py").status == 0


def test_programs_use_it(project):
    project.write("app.py", NO_ATEXIT + SETUPS["tqdm"][0])
    result = project.cli("run", "--grace=0", "app.py")
    assert (result.status, "1 exempt as libraries' own" in result.output) == (0, True)


def test_each_entry_has_a_small_max_for_each_process():
    counted = [entry for entry in library_entries() if "twisted" not in entry.title]
    assert {(entry.per_process, 1 <= entry.max <= MOST) for entry in counted} == {(True, True)}
    assert max(collections.Counter(entry.title for entry in library_entries()).values()) == 1


def test_a_library_that_is_set_up_again_and_again_fails_and_can_be_baselined(tmp_path):
    exemptions = Exemptions(Path(tmp_path, "exemptions.toml"), ".", required=False)
    verdict = exemptions.decide(Record(leaks=(MONITOR,) * (MOST + 1)), Rules())
    assert len(verdict.offending) == 1
    text = "\n".join(line.text for line in terminal.report(verdict, verbose=True))
    assert (f"excuses {MOST} in a process" in text, f"max = {MOST + 1}" in text) == (True, True)
    assert not exemptions.update("baseline", verdict)[0].failed


def test_the_users_entries_come_first():
    entry = Entry({"function": "tqdm.*"}, "r", max=0)
    (leak,) = decide(Record(leaks=(MONITOR,)), [entry], TODAY, Rules()).record.leaks
    assert (leak.exempt, leak.exemption) == (False, 0)


def test_how_many_may_be_alive():
    def allows(leak, alive):
        return Tally(entries, TODAY).count(leak, alive)[1]

    entries = [Entry({"function": "app.run"}, "r", max=2)]
    assert [allows(Leak(kind="task", function="app.run"), alive) for alive in (2, 3)] == [True, False]
    assert [allows(MONITOR, alive) for alive in (MOST, MOST + 1)] == [True, False]
    assert not allows(Leak(kind="thread", function="app.poll"), 1)
