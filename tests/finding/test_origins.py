"""Reports lead to the user's own line, whatever libraries and tracers lie between."""

import re

import pytest

LIBRARY = """
    import asyncio, concurrent.futures, threading

    class Client:
        async def connect(self):
            await asyncio.create_task(self._greet())

        async def _greet(self):
            self.task = asyncio.create_task(self._ping())

        async def _ping(self):
            await asyncio.sleep(60)

        def close(self): ...

    shared = concurrent.futures.ThreadPoolExecutor(1)
"""


def functions(leak, *fields):
    return [leak[field] and leak[field]["function"] for field in fields]


@pytest.fixture
def installed(project):
    project.write("pytest.ini", "[pytest]\nasyncio_mode = auto\npythonpath = . venv/site-packages\n")
    project.write("venv/site-packages/lib.py", LIBRARY)
    return project


def test_a_shared_helper_shows_who_called_it(project):
    project.tests("""
        def spawn(coroutine):
            kept.append(asyncio.create_task(coroutine))

        def open_feed():
            spawn(asyncio.sleep(60))

        @pytest.fixture
        async def feed():
            open_feed()

        async def test_it(feed):
            [spawn(asyncio.sleep(60)) for _ in range(2)]
    """)
    result = project.run()
    assert [functions(leak, "origin", "test_line") for leak in result.leaks] == [
        ["test_it.spawn", "test_it.feed"],
        *[["test_it.spawn", "test_it.test_it"]] * 2,
    ]
    assert [frame["function"] for frame in result.leaks[0]["callers"]] == ["test_it.open_feed", "test_it.feed"]


def test_a_librarys_task_passes_its_origin_on_and_gets_no_risky_fix(installed):
    installed.tests("""
        import lib

        async def test_it():
            kept.append(client := lib.Client())
            await client.connect()
            lib.shared.submit(int).result()
    """)
    task, thread = installed.run().leaks
    assert functions(task, "created_by", "origin") == ["lib.Client._greet", "test_it.test_it"]
    assert (task["likely_fix"], thread["likely_fix"]) == (None, None)


def test_a_python_that_is_installed_under_the_root_is_not_own_code(project):
    project.write("app.py", "import weakref\nseen = weakref.WeakKeyDictionary()\ndef see(key): seen[key] = [key]")
    project.tests("""
        import app, leakguard.testing

        async def test_it():
            with pytest.raises(leakguard.LeakError) as caught:
                await leakguard.testing.check_growth(lambda: app.see(asyncio.Event()))
            assert [leak.origin.function for leak in caught.value.leaks] == ["app.see"]
    """)
    assert project.run("--rootdir=/", "-p", "no:cacheprovider").status == 0


def test_the_projects_installed_distribution_is_own_code(installed):
    installed.write("pyproject.toml", "[project]\nname = 'my-lib'\n")
    installed.write("venv/site-packages/my_lib-1.dist-info/METADATA", "Name: my-lib\nVersion: 1\n")
    installed.write("venv/site-packages/my_lib-1.dist-info/RECORD", "lib.py,,\n")
    installed.tests("import lib\nasync def test_it():\n    kept.append(lib.Client())\n    await kept[0].connect()")
    (leak,) = installed.run(env={"PYTHONPATH": "venv/site-packages"}).leaks
    assert (leak["origin"]["function"], leak["likely_fix"]) == ("lib.Client._greet", "lib.Client.close")


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_the_inlined_path_for_tasks_agrees_with_the_general_one(project, library):
    """While a block is open, every task takes the general path."""
    project.tests(f"""
        import contextlib, leakguard, {library}
        from leakguard._core.origins import Origins

        traced = []

        def helper():
            kept.append(asyncio.create_task(asyncio.sleep(60)))

        async def main():
            for around in [leakguard.find_leaks(grace=0), contextlib.nullcontext(), contextlib.nullcontext()]:
                async with around:
                    traced.clear()
                    helper()
                    kept.append(asyncio.create_task(asyncio.sleep(60)))
                    kept.append(asyncio.get_running_loop().create_task(asyncio.sleep(60)))
                    kept.append(asyncio.Task(asyncio.sleep(60)))
                    kept.append(asyncio.gather(asyncio.sleep(60)))
                    print("general path:", len(traced))
                await asyncio.sleep(0)

        def test_it(monkeypatch):
            monkeypatch.setattr(Origins, "_who", lambda *args, who=Origins._who: traced.append(1) or who(*args))
            loop = {library}.new_event_loop()
            loop.run_until_complete(main())
            loop.close()
    """)
    result = project.run("-s")
    assert re.findall(r"general path: (\d)", result.output) == ["5", "0", "0"]
    leaks = [leak | {"name": "", "sequence": 0} for leak in result.leaks]
    assert leaks == leaks[:5] * 3
    assert [leak["created_by"]["line"] - leaks[1]["created_by"]["line"] for leak in leaks[:5]] == [-7, 0, 1, 2, 3]


def test_functions_that_start_tasks_at_the_same_offset_keep_their_own_lines(project):
    project.tests("""
        def first():
            kept.append(asyncio.create_task(asyncio.sleep(60)))

        def second():
            kept.append(asyncio.create_task(asyncio.sleep(60)))

        async def test_it():
            for start in [first, second] * 3:
                start()
    """)
    assert [leak["created_by"]["function"] for leak in project.run().leaks] == ["test_it.first", "test_it.second"] * 3


def test_the_same_leak_in_several_tests_has_each_ones_blame_and_class(project):
    """A crowd is described once for the whole run."""
    project.tests("""
        class Service:
            def start(self):
                kept.append(asyncio.create_task(self.run()))

            async def run(self):
                await asyncio.sleep(60)

            def stop(self): ...

        @pytest.mark.parametrize("name", "AAB")
        async def test_it(name):
            type(name, (Service,), {})().start()
            await asyncio.sleep(0)
            gc.collect()
    """)
    assert [(leak["test"][-3:-1], leak["likely_fix"]) for leak in project.run().leaks] == [
        ("A0", "test_it.A.stop"),
        ("A1", "test_it.A.stop"),
        ("[B", "test_it.B.stop"),
    ]


SENTRY = """
    import sentry_sdk
    from sentry_sdk.integrations import asyncio as a, stdlib as s, threading as t

    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope): ...

    sentry_sdk.init(
        "http://key@127.0.0.1:9/1", transport=Nowhere, default_integrations=False, auto_session_tracking=False,
        integrations=[a.AsyncioIntegration(), s.StdlibIntegration(), t.ThreadingIntegration()],
    )
"""
OPENTELEMETRY = """
    from opentelemetry.instrumentation.asyncio import AsyncioInstrumentor
    from opentelemetry.instrumentation.threading import ThreadingInstrumentor

    ThreadingInstrumentor().instrument()
    AsyncioInstrumentor().instrument()
"""
HOME_MADE = """
    import asyncio, concurrent.futures, threading
    create_task, start = asyncio.create_task, threading.Thread.start
    submit = concurrent.futures.ThreadPoolExecutor.submit

    async def spanned(coroutine):
        return await coroutine

    def call(function, *args):
        return function(*args)

    def traced_start(thread):
        run = thread.run
        thread.run = lambda: run()
        start(thread)

    asyncio.create_task = lambda coroutine, **options: create_task(spanned(coroutine), **options)
    threading.Thread.start = traced_start
    concurrent.futures.ThreadPoolExecutor.submit = lambda pool, function, *args: submit(pool, call, function, *args)
"""


@pytest.mark.parametrize(
    "tracers",
    [[SENTRY], [OPENTELEMETRY], [SENTRY, OPENTELEMETRY], [OPENTELEMETRY, SENTRY], [HOME_MADE]],
    ids=["sentry", "opentelemetry", "both", "both-reversed", "home-made"],
)
def test_tracers_change_neither_function_nor_creator(project, tracers):
    project.write("tracing.py", "".join(tracers))
    project.tests("""
        busy = threading.Event()

        async def follow():
            await asyncio.sleep(60)

        def upload():
            busy.set()
            threading.Event().wait()

        async def test_it():
            import tracing
            kept.append(asyncio.create_task(follow()))
            kept.append(asyncio.gather(follow()))
            Spooler().start()
            kept.append(pool := concurrent.futures.ThreadPoolExecutor(1))
            pool.submit(upload)
            busy.wait()
            kept.append(subprocess.Popen(["sleep", "60"]))
    """)
    leaks = [leak for leak in project.run("--leakguard-grace=0").leaks if not leak["exempt"]]
    assert [(leak["function"], leak["created_by"]["function"]) for leak in leaks] == [
        *[("test_it.follow", "test_it.test_it")] * 2,
        ("workers.Spooler.spool", "workers.Spooler.start"),
        ("test_it.upload", "test_it.test_it"),
        ("sleep", "test_it.test_it"),
    ]
    assert leaks[0]["stack"][0]["function"] == "test_it.follow"
