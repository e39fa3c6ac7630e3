"""`--leakguard-repeat`. Each run holds many cases, since a trial process is slow to start."""

import pytest

# A limit of 200 rounds is tested through `check_growth`. Here a lower one saves most of the time.
FEWER_ROUNDS = """
    from leakguard._holders import rounds
    rounds._CHECKS, rounds._SLOW_PACE, rounds._QUICK_PACE = (8, 20), 0.02, 0
"""
LIBRARY = """
    import collections
    topics, actors, seen, lazy = collections.defaultdict(list), [], [], None

    def subscribe(listener):
        topics["news"].append(listener)

    def note(thing):
        seen.append(thing)

    def audit(who, what):
        actors.append(who)
        seen.append(what)

    def register(thing):
        global lazy
        lazy = lazy or {}
        lazy[len(lazy)] = thing
"""
APP = """
    import asyncio, functools, socket, threading
    import library

    listeners, open_requests, poked, orders, handlers = [], [], [], [], {}

    class Request:
        @functools.cache
        def role(self): ...

    class Handler:
        def __init_subclass__(cls):
            handlers[cls] = True

    def subscribe():
        request = Request()
        listeners.append(lambda: request)
        open_requests.append(request)

    def make_handler():
        class Made(Handler): ...

    def audit():
        library.audit(object(), object())

    def follow():
        library.subscribe(Request())

    def register():
        library.register("plain")

    def order():
        orders.append({"total": 1})

    def mail():
        mailer.send("hello")

    async def poll():
        await asyncio.sleep(3600)

    def start_polling():
        asyncio.create_task(poll())

    class Site:
        def __init__(self):
            self.background, self.history, self.brief, self.jobs = set(), [], set(), []
            self.callbacks, self.sockets, self.pages, self.closing = [], [], [], threading.Event()

        async def search(self):
            self.background.add(asyncio.create_task(self.watch()))

        async def watch(self):
            await asyncio.sleep(3600)

        async def record(self):
            self.history.append(task := asyncio.create_task(asyncio.sleep(0)))
            await task

        async def notify(self):
            self.brief.add(task := asyncio.create_task(asyncio.sleep(0.05)))
            task.add_done_callback(self.brief.discard)

        def listen(self):
            self.callbacks.append(self.watch)

        def connect(self):
            self.sockets.extend(socket.socketpair())

        def remind(self):
            asyncio.get_running_loop().call_later(3600, self.listen)

        def schedule(self):
            self.pages.append(asyncio.get_running_loop().call_later(3600, Request().role))

        def offload(self):
            threading.Thread(target=self.closing.wait).start()

        def spawn(self, job):
            self.jobs.append(asyncio.create_task(job))

        def on(self, callback):
            self.callbacks.append(callback)

        def add(self, page):
            self.pages.append({"page": page})

        async def close(self):
            self.closing.set()
            for each in self.sockets:
                each.close()
            for task in (*self.background, *self.brief, *self.jobs):
                task.cancel()
"""
FIXTURES = """
    import app, library, unittest

    @pytest.fixture
    async def site():
        yield (site := app.Site())
        await site.close()
"""


@pytest.fixture
def shop(project):
    project.write("pytest.ini", "[pytest]\nasyncio_mode = auto\npythonpath = . site-packages\n")
    project.write("conftest.py", FEWER_ROUNDS)
    project.write("site-packages/library.py", LIBRARY)
    project.write("app.py", APP)
    return project


def holders(result):
    return {leak["held_by"]: leak["test"].rpartition("::")[2] for leak in result.leaks if leak["kind"] == "growth"}


def test_it_names_each_holder_once(shop):
    shop.tests(
        FIXTURES
        + """
    @pytest.fixture
    async def sweep():
        yield
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    def test_listens(): app.subscribe()
    def test_listens_again(): app.subscribe()
    def test_caches(): app.Request().role()
    def test_follows(): app.follow()
    def test_makes_a_class(): app.make_handler()
    def test_audits(): app.audit()
    async def test_schedules(site): site.schedule()
    def test_registers(): app.register()
    async def test_searches(site): await site.search()
    async def test_searches_again(site): await site.search()
    async def test_records(site): await site.record()
    async def test_calls_back(site): site.listen()
    async def test_connects(site): site.connect()
    async def test_offloads(site): site.offload()
    async def test_polls(sweep): app.start_polling()

    class TestAsync(unittest.IsolatedAsyncioTestCase):
        async def asyncSetUp(self): self.site = app.Site()
        async def test_async_case(self): await self.site.record()

    class TestSync(unittest.TestCase):
        def setUp(self): self.site = app.Site()
        def test_sync_case(self): self.site.listen()
    """
    )
    result = shop.run("--leakguard-repeat")
    assert (result.status, "17 passed" in result.last_line) == (1, True)
    assert holders(result) == {
        "app.listeners": "test_listens",
        "app.Request.role": "test_caches",
        "library.topics[…]": "test_follows",
        "library.lazy": "test_registers",
        "app.handlers": "test_makes_a_class",
        "library.seen": "test_audits",
        "site.pages": "test_schedules",
        "site.background": "test_searches",
        "site.history": "test_records",
        "site.callbacks": "test_calls_back",
        "site.sockets": "test_connects",
        "self.site.history": "test_async_case",
        "self.site.callbacks": "test_sync_case",
        "threading._active": "test_offloads",
        "asyncio.get_running_loop()._scheduled": "test_polls",
    }
    leaks = {leak["test"].rpartition("::test_")[2]: leak for leak in result.leaks}
    assert leaks["listens"]["left"].endswith(
        "app.listeners[…].<locals>.request → Request, also held by app.open_requests"
    )
    assert leaks["connects"]["left"] == "each round adds 2 socket objects: site.sockets[…] → socket"
    origins = [leaks[test]["origin"]["function"] for test in ("follows", "searches", "offloads", "polls")]
    assert origins == ["app.follow", "app.Site.search", "app.Site.offload", "app.start_polling"]


def test_what_the_test_itself_piles_up_is_no_finding(shop):
    shop.tests(
        FIXTURES
        + """
    CALLS = []

    @pytest.fixture
    async def make_site():
        sites = []
        yield lambda: sites.append(app.Site()) or sites[-1]
        for site in sites:
            await site.close()

    @pytest.fixture
    def reset():
        yield
        app.orders.clear()

    @pytest.fixture(scope="module")
    def fake_mailer():
        class Fake:
            def __init__(self): self.sent = []
            def send(self, text): self.sent.append(text)
        app.mailer = Fake()

    def test_fake(fake_mailer): app.mail()
    async def test_own_listener(site): site.on(site.watch)
    async def test_plain_data(site): site.add("home")
    async def test_work_in_flight(site): await site.notify()
    async def test_own_job(site): site.spawn(asyncio.Event().wait())
    async def test_factory(make_site): await make_site().search()
    async def test_leaks_plainly(): app.start_polling()
    def test_store_that_is_reset(reset): app.order()
    def test_own_list(): CALLS.append(app.Request())
    def test_pokes(): app.poked.append(1)
    def test_feeds_a_library(): library.note("plain")
    def test_subclass():
        class Mine(app.Handler): pass
    def test_only_once():
        CALLS.append("once")
        assert CALLS.count("once") == 1
    async def test_first_page(site):
        site.add("home")
        assert len(site.pages) == 1
    """
    )
    result = shop.run("--leakguard-repeat", "-v")
    assert [leak["kind"] for leak in result.leaks] == ["task"]
    assert "1 test not tried: it passes only once in a process\n  test_it.py::test_only_once" in result.output
    assert "was compared\n  test_it.py::test_first_page" in result.output
    assert result.output.count("not tried:") == 2


def test_a_timer_that_a_fixture_sets_again_and_again_is_found(shop):
    shop.tests(FIXTURES + "\n    async def test_reminds(site): site.remind()")
    (leak,) = shop.run("--leakguard-repeat").leaks
    assert (leak["held_by"], leak["origin"]["function"]) == ("asyncio.get_running_loop()._scheduled", "app.Site.remind")


def test_a_finding_is_replayed_excused_and_pruned(shop):
    shop.tests("import app\ndef test_listens(): app.subscribe()")
    assert shop.run("--leakguard-repeat", "--leakguard-baseline").status == 0
    assert 'function = "app.listeners"' in (shop.root / "exemptions.toml").read_text()
    replayed = shop.run("test_it.py::test_listens", "--leakguard-replay=growth")
    assert (replayed.status, [leak["exempt"] for leak in replayed.leaks]) == (0, [True])
    shop.write("app.py", "def subscribe(): pass")
    assert shop.run("--leakguard-repeat", "--leakguard-prune").status == 0
    assert "app.listeners" not in (shop.root / "exemptions.toml").read_text()
