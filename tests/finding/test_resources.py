"""The kind `resource`: what is open, who holds it, and when it is judged."""

import asyncio
import json
import socket
import ssl
import tomllib

import pytest
import uvloop

import leakguard

KINDS = "--leakguard-kinds=default,timer"
LOOPS = """
    import socket, uvloop

    each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
    here = asyncio.get_running_loop

    @pytest.fixture
    def address():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            yield listener.getsockname()
"""


def found(result):
    """Each leak's test, and its class without the module."""
    assert result.marked("failure") == []
    return [((leak["test"] or "").rpartition("::")[2], leak["function"].rpartition(".")[2]) for leak in result.leaks]


def test_each_sort_of_transport_and_server_is_found_unless_it_is_closed(project):
    project.tests(
        LOOPS
        + """
    async def tcp(address):
        return (await here().create_connection(asyncio.Protocol, *address))[0]

    async def udp(address):
        return (await here().create_datagram_endpoint(asyncio.Protocol, local_addr=("127.0.0.1", 0)))[0]

    async def unix(address):
        kept.extend(pair := socket.socketpair())
        return (await asyncio.open_unix_connection(sock=pair[0]))[1]

    async def pipe(address):
        return (await here().connect_read_pipe(asyncio.Protocol, open(os.pipe()[0], "rb")))[0]

    async def server(address):
        return await here().create_server(asyncio.Protocol, "127.0.0.1", 0, start_serving=False)

    @each_loop
    @pytest.mark.parametrize("opener", [tcp, udp, unix, pipe, server])
    @pytest.mark.parametrize("fate", ["kept", "closed"])
    def test_it(fate, opener, run, address):
        async def main():
            kept.append(await opener(address))
            if fate == "closed":
                kept[-1].close()
        run(main())

    @each_loop
    def test_a_subprocess_is_no_resource(run):
        async def main():
            await (await asyncio.create_subprocess_exec("true", stdout=-1, stdin=-1)).wait()
        run(main())
    """
    )
    result = project.run(KINDS, "--leakguard-grace=0")
    openers = ["tcp", "udp", "unix", "pipe", "server"]
    tests = [f"test_it[kept-{opener}-{loop}]" for opener in openers for loop in ("asyncio", "uvloop")]
    assert [test for test, _ in found(result)] == tests
    assert result.marked("error") == sorted(tests)
    assert [leak["origin"]["function"] for leak in result.leaks[::2]] == [f"test_it.{each}" for each in openers]
    assert {leak["judged"] for leak in result.leaks} == {"when its event loop closed"}


def test_what_is_collected_unclosed_is_found(project):
    project.tests(
        LOOPS
        + """
    @each_loop
    def test_paused(run, address):
        async def main():
            transport, _ = await here().create_connection(asyncio.Protocol, *address)
            transport.pause_reading()
            del transport
            await asyncio.sleep(0)
            gc.collect()
        run(main())

    @each_loop
    def test_writer(run, address):
        async def main():
            await asyncio.open_connection(*address)
            await asyncio.sleep(0)
        run(main())

    async def test_closed_by_any_finaliser(address):
        class Client:
            def __del__(self):
                self.transport.close()
        Client().transport, _ = await here().create_connection(asyncio.Protocol, *address)

    @pytest.mark.parametrize("module", [asyncio, uvloop])
    def test_loop(module):
        module.new_event_loop().close()
        module.new_event_loop().run_until_complete(asyncio.sleep(0))
        gc.collect()
    """
    )
    result = project.run(KINDS)
    assert [test for test, _ in found(result)] == [
        *(f"test_{name}[{loop}]" for name in ("paused", "writer") for loop in ("asyncio", "uvloop")),
        "test_closed_by_any_finaliser",
        *("test_loop[asyncio]", "test_loop[uvloop]"),
    ]
    assert len(result.marked("error")) == 7


def test_a_server_counts_for_what_it_accepted_until_it_is_closed(project):
    project.tests(
        LOOPS
        + """
    @each_loop
    @pytest.mark.parametrize("left", ["server+accepted", "accepted", "accepted+client", "nothing"])
    def test_it(left, run):
        async def main():
            accepted = here().create_future()
            server = await asyncio.start_server(lambda reader, writer: accepted.set_result(writer), "127.0.0.1", 0)
            _, client = await asyncio.open_connection(*server.sockets[0].getsockname())
            for name, thing in {"accepted": await accepted, "client": client, "server": server}.items():
                kept.append(thing) if name in left else thing.close()
        run(main())
    """
    )
    result = project.run(KINDS, "--leakguard-grace=0")
    assert found(result) == [
        ("test_it[server+accepted-asyncio]", "Server"),
        ("test_it[server+accepted-uvloop]", "Server"),
        ("test_it[accepted-asyncio]", "_SelectorSocketTransport"),
        ("test_it[accepted-uvloop]", "TCPTransport"),
        ("test_it[accepted+client-asyncio]", "_SelectorSocketTransport"),
        ("test_it[accepted+client-uvloop]", "TCPTransport"),
    ]
    assert result.leaks[2]["origin"] == result.leaks[0]["origin"]


def test_a_closed_client_is_not_blamed_when_it_is_collected_with_the_other_end(project):
    project.tests("""
        def test_it():
            async def main():
                accepted = asyncio.Queue()
                server = await asyncio.start_server(lambda reader, writer: accepted.put_nowait(writer), "127.0.0.1", 0)
                _, client = await asyncio.open_connection(*server.sockets[0].getsockname())
                cycle = [client, await accepted.get()]
                cycle.append(cycle)
                client.close(), server.close()
                return cycle
            kept.append(asyncio.run(main()))
            kept.pop()
            gc.collect()
    """)
    assert [leak["origin"]["line"] for leak in project.run("--leakguard-grace=0").leaks] == [8]


def test_both_ends_of_a_unix_connection_are_one_leak(project):
    project.tests("""
        async def test_it():
            accepted = asyncio.Queue()
            server = await asyncio.start_unix_server(lambda reader, writer: accepted.put_nowait(writer), "socket")
            kept.extend([await asyncio.open_unix_connection("socket"), await accepted.get()])
            server.close()
    """)
    assert [leak["origin"]["line"] for leak in project.run("--leakguard-grace=0").leaks] == [8]


def test_runners_loops_and_a_loop_in_a_thread_are_no_resources(project):
    project.tests("""
        import anyio.from_thread, unittest, warnings

        with warnings.catch_warnings(action="ignore"):
            if sys.version_info < (3, 14):
                asyncio.get_event_loop()

        @on_loop("module")
        async def test_pytest_asyncio(): pass

        def test_portal():
            with anyio.from_thread.start_blocking_portal() as portal:
                portal.call(asyncio.sleep, 0)

        class Case(unittest.IsolatedAsyncioTestCase):
            async def test_unittest(self): pass

        def test_thread():
            threading.Thread(target=asyncio.new_event_loop().run_forever, daemon=True).start()
    """)
    result = project.run(KINDS, "--leakguard-scope=test", "--leakguard-grace=0.2")
    assert [(leak["test"], leak["kind"]) for leak in result.leaks] == [("test_it.py::test_thread", "thread")]


def test_which_loops_are_findings(project):
    project.write("app.py", "import asyncio\nloop = asyncio.new_event_loop()")
    project.tests("""
        import tornado.ioloop

        def test_never_ran():
            kept.append(asyncio.new_event_loop())
            asyncio.new_event_loop()
            gc.collect()

        def test_kept_by_an_import():
            import app
            app.loop.run_until_complete(asyncio.sleep(0))

        def test_tornados_own():
            asyncio.set_event_loop(None)
            tornado.ioloop.IOLoop.current().run_sync(lambda: None)

        def test_made_only_if_the_thread_has_none():
            asyncio.set_event_loop(None)
            try:
                loop = asyncio.get_event_loop()
            except RuntimeError:
                asyncio.set_event_loop(loop := asyncio.new_event_loop())
            loop.run_until_complete(asyncio.sleep(0))

        async def test_made_in_a_task():
            kept.append(loop := asyncio.new_event_loop())
            asyncio.set_event_loop(loop)
            await asyncio.to_thread(loop.run_until_complete, asyncio.sleep(0))
            asyncio.set_event_loop(asyncio.get_running_loop())  # an old pytest-asyncio closes the one that is set
    """)
    (leak,) = project.run().leaks
    assert (leak["origin"]["function"], leak["likely_fix"]) == ("test_it.test_made_in_a_task", "loop.close()")


def test_what_a_closed_server_accepted_is_found_on_a_proactor_loop(project):
    """Windows' loop and transports are the real ones. Only the system's completion port is simulated."""
    project.tests("""
        import asyncio.proactor_events, select, socket

        class Proactor:
            def __init__(self): self.waiting = {}
            def set_loop(self, loop): self.loop = loop
            def accept(self, sock): return self.when_readable(sock, sock.accept)
            def recv(self, sock, size): return self.when_readable(sock, lambda: sock.recv(size))
            def recv_into(self, sock, buffer): return self.when_readable(sock, lambda: sock.recv_into(buffer))
            def _stop_serving(self, sock): pass
            def close(self): pass

            def when_readable(self, sock, call):
                self.waiting[sock] = self.loop.create_future(), call
                return self.waiting[sock][0]

            def select(self, timeout):
                self.waiting = {sock: each for sock, each in self.waiting.items() if not each[0].done()}
                for sock in select.select(list(self.waiting), [], [], timeout)[0]:
                    future, call = self.waiting.pop(sock)
                    future.set_result(call())
                return []

        @pytest.mark.parametrize("fate", ["kept", "closed"])
        def test_it(fate):
            async def main():
                accepted = asyncio.get_running_loop().create_future()
                listener = socket.create_server(("127.0.0.1", 0))
                server = await asyncio.start_server(lambda reader, writer: accepted.set_result(writer), sock=listener)
                kept.extend([socket.create_connection(listener.getsockname()), await accepted])
                server.close()
                if fate == "closed":
                    kept[-1].close()

            loop = asyncio.proactor_events.BaseProactorEventLoop(Proactor())
            kept.append(loop)
            loop.run_until_complete(main())
            loop.close()
    """)
    assert found(project.run("--leakguard-grace=0")) == [("test_it[kept]", "_ProactorSocketTransport")]


def test_a_client_counts_once_and_answers_for_its_connections(project):
    project.tests("""
        import aiohttp, aiohttp.test_utils, aiohttp.web, httpx, socket
        pytestmark = on_loop("module")

        @async_fixture("module")
        async def url():
            async with aiohttp.test_utils.TestServer(aiohttp.web.Application()) as server:
                yield str(server.make_url("/"))

        @async_fixture("module")
        async def shared():
            async with aiohttp.ClientSession() as session, httpx.AsyncClient(trust_env=False, verify=False) as client:
                yield session, client

        async def test_connects_through_a_wider_fixture(url, shared):
            for client in shared:
                await client.get(url)

        async def test_aiohttp(url):
            kept.append(session := aiohttp.ClientSession(connector=aiohttp.TCPConnector()))
            await asyncio.gather(session.get(url), session.get(url))

        async def test_only_its_connector(url):
            kept.append(connector := aiohttp.TCPConnector())
            async with aiohttp.ClientSession(connector=connector, connector_owner=False) as session:
                await session.get(url)

        async def test_httpx(url):
            kept.append(client := httpx.AsyncClient(trust_env=False, verify=False))
            await asyncio.gather(client.get(url), client.get(url))

        async def test_an_app_in_process(url):
            async def app(scope, receive, send):
                kept.append(await asyncio.open_connection("127.0.0.1", httpx.URL(url).port))
                await send({"type": "http.response.start", "status": 204})
                await send({"type": "http.response.body"})
            await httpx.AsyncClient(transport=httpx.ASGITransport(app)).get(url)
    """)
    assert found(project.run(KINDS, "--leakguard-scope=test", "--leakguard-grace=0")) == [
        ("test_aiohttp", "ClientSession"),
        ("test_only_its_connector", "TCPConnector"),
        ("test_httpx", "AsyncClient"),
        ("test_an_app_in_process", "_SelectorSocketTransport"),
    ]


STORE = """
    import asyncio

    class Store:
        def __init__(self, fails=False):
            if fails:
                raise ValueError

        async def connect(self, address):
            self.streams = await asyncio.open_connection(*address)

        async def aclose(self):
            pass

    class Slotted:
        __slots__ = ()

        def __new__(cls, size):
            return super().__new__(cls)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass
"""


def test_named_classes(project):
    project.write("shop/db.py", STORE)
    project.tests(
        LOOPS
        + """
    import dataclasses, inspect
    from shop.db import Slotted, Store

    class Replica(Store):
        def __init__(self): pass
        def stop(self): pass

    @dataclasses.dataclass
    class Shard(Store):
        number: int

    async def test_closed():
        await Store().aclose()
        Replica().stop()
        with Slotted(1):
            pass
        with pytest.raises(ValueError):
            Store(fails=True)
        assert inspect.iscoroutinefunction(Store.aclose) and "fails" in inspect.signature(Store).parameters

    def test_closed_after_its_loop():
        async def make():
            return Slotted(1)
        with asyncio.run(make()):
            pass

    async def test_close_is_not_awaited():
        Store().aclose().close()

    def test_subclass(): kept.append((Replica(), Shard(1)))

    def test_slots(): Slotted(1)

    async def test_with_its_connection(address):
        kept.append(store := Store())
        await store.connect(address)

    async def test_closed_but_for_its_connection(address):
        kept.append(store := Store())
        await store.connect(address)
        await store.aclose()
    """
    )
    result = project.run(KINDS, "--leakguard-resources=shop.db.Store,shop.db.Slotted", "--leakguard-grace=0")
    assert found(result) == [
        ("test_close_is_not_awaited", "Store"),
        ("test_subclass", "Replica"),
        ("test_subclass", "Shard"),
        ("test_slots", "Slotted"),
        ("test_with_its_connection", "Store"),
        ("test_closed_but_for_its_connection", "_SelectorSocketTransport"),
    ]


def test_a_class_that_cannot_be_watched_is_named(project):
    project.write("db.py", STORE)
    project.write("not/collected/unused.py", STORE)
    project.tests("import db, sqlite3\ndef test_it(): pass")
    classes = ["db.Stor", "bd.Store", "sqlite3.Connection", "fractions.Fraction", "unused.Store"]
    project.write("conftest.py", "import fractions")
    result = project.run(KINDS, f"--leakguard-resources={','.join(classes)}")
    assert result.status == 4
    assert [name for name in classes if f"the resource {name}," not in " ".join(result.output.split())] == [classes[-1]]


def test_the_grace_is_short_only_if_nothing_can_close_it(project):
    """The run would count as hung if it waited out the grace for `test_abandoned`."""
    project.tests(
        LOOPS
        + """
    class HangsUp(asyncio.Protocol):
        def connection_made(self, transport): self.transport = transport
        def data_received(self, data): self.transport.close()

    @each_loop
    def test_abandoned(run, address):
        kept.append(run(asyncio.open_connection(*address)))

    @each_loop
    def test_closed_by_a_timer(run):
        async def main():
            here().call_later(0.1, (await asyncio.start_server(print, "127.0.0.1", 0)).close)
        run(main())

    @each_loop
    def test_closed_on_a_message(run):
        async def main():
            kept.extend(pair := socket.socketpair())
            await here().create_connection(HangsUp, sock=pair[0])
            threading.Timer(0.1, pair[1].send, [b"bye"]).start()
        run(main())
    """
    )
    result = project.run("--leakguard-kinds=resource", "--leakguard-grace=999")
    assert [test for test, _ in found(result)] == ["test_abandoned[asyncio]", "test_abandoned[uvloop]"]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("upgraded", [False, True], ids=["at once", "start_tls"])
def test_in_a_block_tls_is_closed_before_its_peer_answers(run, upgraded):
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in contexts:  # an anonymous cipher needs no certificate
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("aNULL:@SECLEVEL=0")

    async def connect(ours):
        loop, tls = asyncio.get_running_loop(), {} if upgraded else {"ssl": contexts[1], "server_hostname": ""}
        transport, protocol = await loop.create_connection(asyncio.Protocol, sock=ours, **tls)
        return await loop.start_tls(transport, protocol, contexts[1]) if upgraded else transport

    async def count_leaks(closes):
        ours, theirs = socket.socketpair()
        peer = asyncio.ensure_future(asyncio.to_thread(contexts[0].wrap_socket, theirs, server_side=True))
        async with leakguard.find_leaks(kinds=["resource"], grace=0) as leaks:
            transport = await connect(ours)
            if closes:
                transport.close()
        if not closes:
            transport.close()
        (await peer).close()
        while ours.fileno() != -1:
            await asyncio.sleep(0)
        return len(leaks)

    assert [run(count_leaks(closes)) for closes in (True, False)] == [0, 1]


async def test_a_block_raises():
    with pytest.raises(leakguard.LeakError, match=r"1 resource that nobody closed: asyncio\.base_events\.Server"):
        async with leakguard.no_leaks(kinds=["resource"]):
            server = await asyncio.start_server(print, "127.0.0.1", 0)
    server.close()


def test_baseline_shards_formats_and_prune(project):
    leak = "def test_{}(): asyncio.new_event_loop().run_until_complete(asyncio.sleep(0))\n".format
    project.tests(leak("old"))
    assert project.run(KINDS, "--leakguard-baseline").status == 0
    (entry,) = tomllib.loads((project.root / "exemptions.toml").read_text())["exemption"]
    assert (entry["kind"], entry["created_by"], entry["max"]) == ("resource", "test_it.test_old", 1)

    project.tests(leak("old") + leak("new"))
    for name, status in [("old", 0), ("new", 1)]:
        assert project.run(KINDS, "-k", name, f"--leakguard-json={name}.json").status == status
    text, markdown, merged = (
        project.cli("report", "old.json", "new.json", "--format", each).output for each in ("text", "markdown", "json")
    )
    assert all("nobody closed" in each and "test_new" in each for each in (text, markdown))
    assert sorted(leak["exempt"] for leak in json.loads(merged)["leaks"]) == [False, True]

    project.tests("def test_old(): asyncio.new_event_loop().close()")
    assert project.run(KINDS, "--leakguard-prune").status == 0
    assert "test_old" not in (project.root / "exemptions.toml").read_text()
