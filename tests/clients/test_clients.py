"""Real clients against real servers. `nox -s clients` starts Redis and PostgreSQL, and runs this."""

import os
from pathlib import Path

import pytest

SUITE = Path(__file__).with_name("suite.py").read_text()
POOLS = Path(__file__).with_name("pools.py").read_text()
TRANSPORT = {"asyncio": "asyncio.selector_events._SelectorSocketTransport", "uvloop": "uvloop.loop.TCPTransport"}
REPORTED_AS = {
    "open_aiohttp": ("aiohttp.client.ClientSession", "await session.close()"),
    "open_httpx": ("httpx.AsyncClient", "await client.aclose()"),
    "open_httpx2": ("httpx2.AsyncClient", "await client.aclose()"),
    "open_websockets": ("websockets.asyncio.client.ClientConnection", "await websocket.close()"),
    "open_redis": ("redis.asyncio.client.Redis", "await client.aclose()"),
    "open_redis_url": ("redis.asyncio.connection.ConnectionPool", "await client.aclose()"),
    "open_asyncpg": (None, "await connection.close()"),
    "open_asyncpg_pool": ("asyncpg.pool.Pool", "await pool.close()"),
    "open_sqlalchemy": ("sqlalchemy.engine.base.Engine", "await engine.dispose()"),
    "open_sqlalchemy_psycopg": ("sqlalchemy.engine.base.Engine", "await engine.dispose()"),
    "open_psycopg_pool": ("psycopg_pool.pool_async.AsyncConnectionPool", "await pool.close()"),
    "open_psycopg_sync_pool": ("psycopg_pool.pool.ConnectionPool", "pool.close()"),
    "open_grpc": ("grpc.aio._channel.Channel", "await channel.close()"),
}


def run(project, *arguments, suite=SUITE):
    project.write("test_it.py", suite)
    ports = {name: os.environ[name] for name in ("REDIS_PORT", "POSTGRES_PORT")}
    result = project.run("--leakguard-grace=0.2", "--leakguard-scope=test", *arguments, env=ports)
    assert result.marked("failure") == []
    return result


@pytest.mark.parametrize("test", ["test_kept", "test_dropped"])
def test_each_unclosed_client_gives_one_report_at_the_line_that_opened_it(project, test):
    result = run(project, "-k", test)
    first_lines = {name: SUITE.splitlines().index(f"async def {name}():") + 2 for name in REPORTED_AS}
    # grpc's polling thread begins with its server, and stays for as long as any channel exists.
    leaks = [leak for leak in result.leaks if (leak["kind"], leak["fixture"]) != ("thread", "servers")]
    found = [
        (each["test"], each["function"], each["origin"]["line"], str(each["likely_fix"]).split(",")[0])
        for each in leaks
    ]
    assert sorted(found) == sorted(
        (f"test_it.py::{test}[{opener}-{loop}]", function or transport, first_lines[opener], fix)
        for opener, (function, fix) in REPORTED_AS.items()
        for loop, transport in TRANSPORT.items()
    )
    assert len([name for name in result.marked("error") if name.startswith(test)]) == len(found)


def test_a_closed_client_gives_none(project):
    result = run(
        project, "-k", "not test_kept and not test_dropped and not abandoned", "--leakguard-kinds=default,timer"
    )
    assert (result.status, result.leaks, len(result.cases)) == (0, [], 3 * len(REPORTED_AS) + 4)


def test_a_websocket_is_a_leak_even_if_its_server_closes_first(project):
    assert [leak["likely_fix"] for leak in run(project, "-k", "abandoned").leaks] == ["await websocket.close()"]


@pytest.mark.parametrize("scope", ["test", "session"])
def test_each_connection_that_is_never_given_back_gives_one_report_at_the_line_that_took_it(project, scope):
    result = run(project, f"--leakguard-scope={scope}", suite=POOLS)
    fixes = {
        "take_sqlalchemy_sync": "connection.close()",
        "take_sqlalchemy_session": "session.close()",
        "take_sqlalchemy_async": "await connection.close()",
        "take_sqlalchemy_async_session": "await session.close()",
        "take_asyncpg": "await pool.release(connection)",
        "take_psycopg_sync": "pool.putconn(connection)",
        "take_psycopg_async": "await pool.putconn(connection)",
    }
    lines = {name: POOLS.splitlines().index(f"async def {name}(pool):") + 2 for name in fixes}
    found = [(leak["test"], leak["origin"]["line"], leak["likely_fix"].split(",")[0]) for leak in result.leaks]
    assert sorted(found) == sorted(
        (f"test_it.py::test_fate[{name}-{fate}]", lines[name], fix)
        for name, fix in fixes.items()
        for fate in ("kept", "dropped")
    )
