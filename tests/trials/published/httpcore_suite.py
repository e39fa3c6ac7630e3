import asyncio

import httpcore
import pytest


@pytest.fixture
async def url():
    async def answer(reader, writer):
        try:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
            await reader.read()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"


@pytest.fixture
async def pool(url):
    async with httpcore.AsyncConnectionPool() as pool:
        yield pool


async def test_gets_a_page(pool, url):
    assert (await pool.request("GET", url)).content == b"ok"
