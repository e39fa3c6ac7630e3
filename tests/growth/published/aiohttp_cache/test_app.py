from aiohttp.test_utils import TestClient, TestServer
from app import make_app


async def test_an_unknown_page_is_not_found():
    async with TestClient(TestServer(make_app())) as client:
        assert (await client.get("/missing")).status == 404
