"""Real clients against real servers. `nox -s clients` starts Redis and PostgreSQL, and runs this."""

import os
from pathlib import Path

import pytest

SUITE = Path(__file__).with_name("suite.py").read_text()
TRANSPORT = {"asyncio": "asyncio.selector_events._SelectorSocketTransport", "uvloop": "uvloop.loop.TCPTransport"}
REPORTED_AS = {
    "open_aiohttp": "aiohttp.client.ClientSession",
    "open_httpx": "httpx.AsyncClient",
    "open_websockets": None,
    "open_redis": "redis.asyncio.client.Redis",
    "open_redis_url": "redis.asyncio.connection.ConnectionPool",
    "open_asyncpg": None,
    "open_asyncpg_pool": "asyncpg.pool.Pool",
    "open_sqlalchemy": "sqlalchemy.engine.base.Engine",
    "open_grpc": "grpc.aio._channel.Channel",
}


def run(project, *arguments):
    project.write("test_it.py", SUITE)
    ports = {name: os.environ[name] for name in ("REDIS_PORT", "POSTGRES_PORT")}
    kinds = ["--leakguard-kinds=default,resource,timer", "--leakguard-resources=grpc.aio.Channel"]
    result = project.run(*kinds, "--leakguard-grace=0.2", *arguments, env=ports)
    assert result.marked("failure") == []
    return result


@pytest.mark.parametrize("test", ["test_kept", "test_dropped"])
def test_each_unclosed_client_gives_one_report_at_the_line_that_opened_it(project, test):
    result = run(project, "-k", test)
    first_lines = {name: SUITE.splitlines().index(f"async def {name}():") + 2 for name in REPORTED_AS}
    # grpc's polling thread begins with its server, and stays for as long as any channel exists.
    leaks = [leak for leak in result.leaks if (leak["kind"], leak["fixture"]) != ("thread", "servers")]
    found = [(leak["test"], leak["function"], leak["origin"]["line"]) for leak in leaks]
    assert sorted(found) == sorted(
        (f"test_it.py::{test}[{opener}-{loop}]", function or transport, first_lines[opener])
        for opener, function in REPORTED_AS.items()
        for loop, transport in TRANSPORT.items()
    )
    assert len([name for name in result.marked("error") if name.startswith(test)]) == len(found)


def test_a_closed_client_gives_none(project):
    result = run(project, "-k", "not test_kept and not test_dropped", "--leakguard-scope=test")
    assert (result.status, result.leaks, len(result.cases)) == (0, [], 3 * len(REPORTED_AS) + 1)
