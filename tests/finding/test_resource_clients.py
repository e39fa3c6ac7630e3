"""The kind `resource` with real libraries that need no server. `tests/clients` has those that do."""

APP = """
    import asyncio, httpx, sqlalchemy, sqlalchemy.ext.asyncio, sqlalchemy.orm

    ONE = sqlalchemy.text("select 1")

    async def connection(engine):
        return await (await engine.connect()).scalar(ONE)

    async def session(engine):
        return await sqlalchemy.ext.asyncio.AsyncSession(engine).scalar(ONE)

    def sync_session(engine):
        session = sqlalchemy.orm.Session(engine)
        return session.scalar(ONE)

    async def poll(engine, started):
        async with engine.connect():
            started.set()
            await asyncio.Future()

    def client(transport):
        return httpx.AsyncClient(transport=transport)
"""


def found(result):
    """Each leak's test, its class without the module, the function that opened it, and its next step."""
    assert result.marked("failure") == []
    return sorted(
        (
            (leak["test"] or "").rpartition("::")[2],
            leak["function"].rpartition(".")[2],
            leak["origin"]["function"].partition(".")[2],
            leak["likely_fix"],
        )
        for leak in result.leaks
    )


def test_sqlalchemy_gives_one_finding_for_each_bug(project):
    project.write("app.py", APP)
    project.tests("""
        import app, sqlalchemy
        from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

        @pytest.fixture(scope="module")
        def engine(tmp_path_factory):
            yield (engine := create_async_engine(f"sqlite+aiosqlite:///{tmp_path_factory.mktemp('db')}/db", echo=False))
            asyncio.run(engine.dispose())

        @pytest.fixture(scope="module")
        def shared(engine):
            yield (session := AsyncSession(engine))
            asyncio.run(session.close())

        async def test_returned(engine):
            async with engine.connect() as connection, AsyncSession(engine) as session:
                await connection.scalar(app.ONE), await session.scalar(app.ONE)

        async def test_a_wider_fixtures_session(shared): await shared.scalar(app.ONE)

        async def test_committed(engine):
            kept.append(session := AsyncSession(engine))
            await session.scalar(app.ONE), await session.commit()

        async def test_connection(engine): await app.connection(engine)

        async def test_session(engine): await app.session(engine)

        def test_sync_session(): app.sync_session(sqlalchemy.create_engine("sqlite://", echo=False))

        async def test_held_by_a_leaked_task(engine):
            kept.append(asyncio.create_task(app.poll(engine, started := asyncio.Event())))
            await started.wait()

        async def test_engine():
            kept.append(engine := create_async_engine("sqlite+aiosqlite://"))
            async with engine.connect():
                pass
    """)
    result = project.run("--leakguard-scope=test", "--leakguard-grace=0.1")
    gives_back = "session.close(), to give back the connection taken at app.py"
    assert found(result) == [
        ("test_connection", "Connection", "connection", "await connection.close()"),
        ("test_engine", "Engine", "test_engine", "await engine.dispose()"),
        ("test_held_by_a_leaked_task", "poll", "test_held_by_a_leaked_task", None),
        ("test_session", "AsyncSession", "session", f"await {gives_back}:10"),
        ("test_sync_session", "Session", "sync_session", f"{gives_back}:14"),
    ]


def test_clients_and_responses_over_a_mock(project):
    project.write("app.py", APP)
    project.tests("""
        import app, httpx

        async def chunks(): yield b"scan"

        MOCK = httpx.MockTransport(lambda request: httpx.Response(200, content=chunks()))
        REQUEST = httpx.Request("GET", "http://shop.test/")

        async def test_used(): await app.client(MOCK).send(REQUEST)

        async def test_used_and_streaming():
            kept.append(client := app.client(MOCK))
            kept.append(await client.send(REQUEST, stream=True))

        async def test_unused(): app.client(MOCK)

        async def test_the_tests_own(): await httpx.AsyncClient(transport=MOCK).send(REQUEST)

        def test_closed_on_a_later_loop():
            asyncio.run((client := app.client(MOCK)).send(REQUEST))
            asyncio.run(client.aclose())

        async def test_streams():
            async with app.client(MOCK) as client:
                await (await client.send(REQUEST, stream=True)).aread()
                async with client.stream("GET", REQUEST.url):
                    pass
                await client.send(REQUEST, stream=True)

        def test_sync_stream():
            transport = httpx.MockTransport(lambda request: httpx.Response(200, content=iter([b"scan"])))
            with httpx.Client(transport=transport) as client:
                client.send(REQUEST, stream=True).close()
                client.send(REQUEST, stream=True)
    """)
    assert found(project.run("--leakguard-grace=0")) == [
        ("test_streams", "Response", "test_streams", "await response.aclose()"),
        ("test_sync_stream", "Response", "test_sync_stream", "response.close()"),
        ("test_used", "AsyncClient", "client", "await client.aclose()"),
        ("test_used_and_streaming", "AsyncClient", "client", "await client.aclose()"),
    ]


def test_aiohttp_responses_and_websockets(project):
    project.tests("""
        import aiohttp, aiohttp.test_utils, aiohttp.web

        @pytest.fixture
        async def server():
            async def stall(request):
                length = request.query.get("length")
                await aiohttp.web.StreamResponse(headers=length and {"Content-Length": length}).prepare(request)
                await asyncio.Future()

            async def hang_up(request):
                await (websocket := aiohttp.web.WebSocketResponse(timeout=0)).prepare(request)
                return websocket

            app = aiohttp.web.Application()
            app.add_routes([aiohttp.web.get("/", stall), aiohttp.web.get("/ws", hang_up)])
            async with aiohttp.test_utils.TestServer(app) as server:
                yield server.make_url

        @pytest.fixture
        async def session(server):
            async with aiohttp.ClientSession() as session:
                yield session

        async def test_released(server, session):
            async with session.get(server("/")):
                pass

        async def test_streamed(server, session): await session.get(server("/"))

        async def test_a_short_body_in_flight(server, session): await session.get(server("/?length=5"))

        async def test_websocket(server, session): await session.ws_connect(server("/ws"))

        async def test_websocket_read_to_its_end(server, session):
            async for _ in await session.ws_connect(server("/ws")):
                pass

        async def test_with_its_session(server):
            kept.append(session := aiohttp.ClientSession())
            kept.append(await session.ws_connect(server("/ws")))
    """)
    assert [leak[:2] for leak in found(project.run("--leakguard-grace=0.1"))] == [
        ("test_streamed", "ClientResponse"),
        ("test_websocket", "ClientWebSocketResponse"),
        ("test_with_its_session", "ClientSession"),
    ]


def test_patches_do_not_show(project):
    """The same program prints the same, alone and inside a block."""
    program = """
        import asyncio, copy, inspect, pickle, sys, warnings
        from unittest import mock
        import aiohttp, httpx, sqlalchemy, sqlalchemy.orm

        class Store:
            def __init__(self, size: int = 1, *, name="store"):
                "Makes one."
                warnings.warn("made", stacklevel=2)

            async def aclose(self):
                warnings.warn("closed", stacklevel=2)

        async def use():
            await Store().aclose()
            await aiohttp.ClientSession(read_timeout=1).close()
            class Session(aiohttp.ClientSession): pass

        def test_it():
            with warnings.catch_warnings(record=True, action="always") as caught:
                asyncio.run(use())
            print("@", [(each.filename, each.lineno) for each in caught])
            print("@", sqlalchemy.create_engine("sqlite://", echo=False, hide_parameters=True).hide_parameters)
            for cls in (Store, httpx.AsyncClient, sqlalchemy.Engine, sqlalchemy.orm.Session):
                init = vars(cls)["__init__"]
                print("@", list(inspect.signature(cls).parameters), inspect.getfullargspec(cls.__init__).args)
                print("@", init.__code__.co_varnames, init.__qualname__, init.__module__, repr(init.__doc__)[:30])
                print("@", inspect.isfunction(init), pickle.loads(pickle.dumps(init)) is init is copy.deepcopy(init))
                print("@", inspect.getsourcelines(init)[1], list(init.__annotations__))
            with mock.patch.object(Store, "__init__", autospec=True, return_value=None), pytest.raises(TypeError):
                Store(colour="red")
    """
    project.tests(program)
    plain = project.python("-m", "pytest", "-s", "-q")
    watched = project.run("-s", "-q", "--leakguard-resources=test_it.Store")
    assert (plain.status, watched.status) == (0, 0)
    printed = [[line for line in each.output.splitlines() if line.startswith("@")] for each in (plain, watched)]
    assert printed[1] == printed[0]
    assert len(printed[0]) == 18
