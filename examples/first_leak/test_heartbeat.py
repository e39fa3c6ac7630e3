import asyncio


async def heartbeat():
    while True:
        await asyncio.sleep(30)


async def connect():
    return asyncio.create_task(heartbeat())


def test_connect():
    assert asyncio.run(connect())
