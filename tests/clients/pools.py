"""A suite that takes a connection from each pool in each way. `test_clients.py` runs it, and reads the report."""

import asyncio
import contextlib
import gc
import inspect
import os

import asyncpg
import psycopg_pool
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

from leakguard._core import session

POSTGRES = f"://postgres@127.0.0.1:{os.environ['POSTGRES_PORT']}/postgres"
ONE = sqlalchemy.text("select 1")
kept = []


@contextlib.asynccontextmanager
async def sync_engine():
    yield (engine := sqlalchemy.create_engine(f"postgresql+psycopg{POSTGRES}?client_encoding=utf8", echo=False))
    engine.dispose()


@contextlib.asynccontextmanager
async def async_engine():
    yield (engine := sqlalchemy.ext.asyncio.create_async_engine(f"postgresql+asyncpg{POSTGRES}", echo=False))
    await engine.dispose()


@contextlib.asynccontextmanager
async def asyncpg_pool():
    yield (pool := await asyncpg.create_pool(f"postgresql{POSTGRES}", min_size=1))
    pool.terminate()  # `close` would wait for the connection


@contextlib.asynccontextmanager
async def psycopg_sync_pool():
    with psycopg_pool.ConnectionPool(f"postgresql{POSTGRES}", min_size=1) as pool:
        yield pool


def psycopg_async_pool():
    return psycopg_pool.AsyncConnectionPool(f"postgresql{POSTGRES}", min_size=1, open=False)


# Each takes a connection on its first line, and returns how to give it back.


async def take_sqlalchemy_sync(pool):
    return pool.connect().close


async def take_sqlalchemy_session(pool):
    session = sqlalchemy.orm.sessionmaker(pool)()
    session.execute(ONE)
    return session.close


async def take_sqlalchemy_async(pool):
    return (await pool.connect()).close


async def take_sqlalchemy_async_session(pool):
    session = sqlalchemy.ext.asyncio.async_sessionmaker(pool)()
    await session.execute(ONE)
    return session.commit


async def take_asyncpg(pool):
    connection = await pool.acquire(timeout=60)
    return lambda: pool.release(connection)


async def take_psycopg_sync(pool):
    connection = pool.getconn()
    return lambda: pool.putconn(connection)


async def take_psycopg_async(pool):
    connection = await pool.getconn()
    return lambda: pool.putconn(conn=connection)


POOLS = {
    take_sqlalchemy_sync: sync_engine,
    take_sqlalchemy_session: sync_engine,
    take_sqlalchemy_async: async_engine,
    take_sqlalchemy_async_session: async_engine,
    take_asyncpg: asyncpg_pool,
    take_psycopg_sync: psycopg_sync_pool,
    take_psycopg_async: psycopg_async_pool,
}


@pytest.fixture(params=POOLS)
def take(request):
    return request.param


@pytest.fixture
async def pool(take):
    async with POOLS[take]() as pool:
        yield pool


async def call(function):
    if inspect.isawaitable(result := function()):
        await result


@pytest.mark.parametrize("fate", ["returned", "kept", "dropped"])
async def test_fate(take, pool, fate):
    await call(await take(pool))  # so that the pool lends a connection for the second time
    give_back = await take(pool)
    if fate == "returned":
        await call(give_back)
    elif fate == "kept":
        kept.append(give_back)
    del give_back
    await asyncio.sleep(0)
    gc.collect()


async def test_loans_name_the_pool_the_task_and_the_line(take, pool):
    def loans():
        lent = (loan for lender in session.current().lenders for loan in lender.loans())
        return [loan for loan in lent if loan.source is getattr(pool, "pool", pool)]

    give_back = await take(pool)
    (loan,) = loans()
    assert (loan.noun, loan.holder) == ("connection", asyncio.current_task())
    assert take.__code__ in [line.code for line in loan.lines]
    await call(give_back)
    assert loans() == []


async def test_a_release_after_terminate_counts():
    pool = await asyncpg.create_pool(f"postgresql{POSTGRES}", min_size=1)
    async with pool.acquire():
        pool.terminate()


@pytest.fixture(scope="module")
def shared_session():
    with sqlalchemy.orm.Session(
        engine := sqlalchemy.create_engine(f"postgresql+psycopg{POSTGRES}?client_encoding=utf8")
    ) as session:
        yield session
    engine.dispose()


def test_a_wider_fixtures_session_answers_for_its_connection(shared_session):
    shared_session.execute(ONE)
