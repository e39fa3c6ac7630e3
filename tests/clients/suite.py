"""A suite that uses each client in each way. `test_clients.py` runs it, and reads the report."""

import asyncio
import gc
import os
import threading
import types

import aiohttp
import aiohttp.web
import asyncpg
import grpc
import httpx
import httpx2
import psycopg_pool
import pytest
import redis.asyncio
import sqlalchemy
import sqlalchemy.ext.asyncio
import uvloop
import websockets.asyncio.client
import websockets.asyncio.server

REDIS = f"redis://127.0.0.1:{os.environ['REDIS_PORT']}"
POSTGRES = f"://postgres@127.0.0.1:{os.environ['POSTGRES_PORT']}/postgres"
ports = types.SimpleNamespace()
kept = []


async def greet(peer):
    if peer.request.path == "/once":
        await peer.send("hello")
    else:
        await peer.wait_closed()


async def serve(ready, stop):
    runner = aiohttp.web.AppRunner(aiohttp.web.Application(), shutdown_timeout=0.1)
    await runner.setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
    rpc = grpc.aio.server()
    ports.http, ports.grpc = runner.addresses[0][1], rpc.add_insecure_port("127.0.0.1:0")
    await rpc.start()
    async with websockets.asyncio.server.serve(greet, "127.0.0.1", 0, close_timeout=0.1) as ws:
        ports.ws = ws.sockets[0].getsockname()[1]
        ready.set()
        await asyncio.to_thread(stop.wait)
    await rpc.stop(None)
    await runner.cleanup()


@pytest.fixture(scope="session", autouse=True)
def servers():
    ready, stop = threading.Event(), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[serve(ready, stop)])
    thread.start()
    ready.wait()
    yield
    stop.set()
    thread.join()


async def thrice(call):
    """At once, so that a pool opens several connections."""
    await asyncio.gather(call(), call(), call())


# Each opens a client on its first line, and returns how to use it and how to close it.


async def open_aiohttp():
    session = aiohttp.ClientSession()

    async def get():
        async with session.get(f"http://127.0.0.1:{ports.http}") as reply:
            await reply.read()

    return get, session.close


async def open_httpx():
    client = httpx.AsyncClient(trust_env=False, verify=False)
    return lambda: client.get(f"http://127.0.0.1:{ports.http}"), client.aclose


async def open_httpx2():
    client = httpx2.AsyncClient(trust_env=False, verify=False)
    return lambda: client.get(f"http://127.0.0.1:{ports.http}"), client.aclose


async def open_websockets():
    connection = await websockets.asyncio.client.connect(f"ws://127.0.0.1:{ports.ws}", proxy=None)
    return lambda: connection.send("hello"), connection.close


async def open_redis():
    client = redis.asyncio.Redis(host="127.0.0.1", port=int(os.environ["REDIS_PORT"]))
    return client.ping, client.aclose


async def open_redis_url():
    client = redis.asyncio.from_url(REDIS)
    return client.ping, client.aclose


async def open_asyncpg():
    connection = await asyncpg.connect(f"postgresql{POSTGRES}")
    lock = asyncio.Lock()

    async def select():
        async with lock:
            await connection.fetchval("select 1")

    return select, connection.close


async def open_asyncpg_pool():
    pool = await asyncpg.create_pool(f"postgresql{POSTGRES}", min_size=2, max_size=3)
    return lambda: pool.fetchval("select 1"), pool.close


async def open_sqlalchemy():
    engine = sqlalchemy.ext.asyncio.create_async_engine(f"postgresql+asyncpg{POSTGRES}")

    async def select():
        async with sqlalchemy.ext.asyncio.AsyncSession(engine) as session:
            await session.execute(sqlalchemy.text("select 1"))

    return select, engine.dispose


async def open_sqlalchemy_psycopg():
    engine = sqlalchemy.ext.asyncio.create_async_engine(f"postgresql+psycopg{POSTGRES}?client_encoding=utf8")

    async def select():
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            await connection.execute(sqlalchemy.text("select 1"))

    return select, engine.dispose


async def open_psycopg_pool():
    await (pool := psycopg_pool.AsyncConnectionPool(f"postgresql{POSTGRES}", min_size=2, open=False)).open(wait=True)

    async def select():
        async with pool.connection() as connection:
            await connection.execute("select 1")

    return select, pool.close


async def open_psycopg_sync_pool():
    pool = psycopg_pool.ConnectionPool(f"postgresql{POSTGRES}", min_size=2, open=True)

    async def select():
        with pool.connection() as connection:
            connection.execute("select 1")

    return select, lambda: asyncio.to_thread(pool.close)


async def open_grpc():
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{ports.grpc}")
    return channel.channel_ready, channel.close


OPENERS = [function for name, function in globals().copy().items() if name.startswith("open_")]
each_client = pytest.mark.parametrize("opener", OPENERS)
each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


async def used(opener):
    use, close = await opener()
    await thrice(use)
    return close


@each_loop
@each_client
def test_closed(opener, run):
    async def main():
        await (await used(opener))()

    run(main())


@each_loop
@each_client
def test_kept(opener, run):
    kept.append(run(used(opener)))


@each_loop
@each_client
def test_dropped(opener, run):
    async def main():
        await used(opener)
        await asyncio.sleep(0)  # the loop lets go of the last results
        gc.collect()

    run(main())


@pytest.fixture(scope="module", params=OPENERS)
def shared(request):
    with asyncio.Runner() as runner:
        use, close = runner.run(request.param())
        yield lambda: runner.run(thrice(use))
        runner.run(close())


def test_connects_through_a_wider_fixture(shared):
    shared()


async def test_closes_its_client_of_a_shared_pool():
    pool = redis.asyncio.ConnectionPool.from_url(REDIS)
    await redis.asyncio.Redis(connection_pool=pool).ping()
    gc.collect()
    await pool.aclose()


@pytest.mark.parametrize("fate", ["abandoned", "closed", "read_to_its_end"])
async def test_server_closes_first(fate):
    websocket = await websockets.asyncio.client.connect(f"ws://127.0.0.1:{ports.ws}/once", proxy=None)
    assert await websocket.recv() == "hello"
    await websocket.connection_lost_waiter
    if fate == "closed":
        await websocket.close()
    elif fate == "read_to_its_end":
        assert [message async for message in websocket] == []


async def test_a_refused_handshake():
    with pytest.raises(websockets.InvalidStatus):
        await websockets.asyncio.client.connect(f"ws://127.0.0.1:{ports.http}", proxy=None)
