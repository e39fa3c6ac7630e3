"""The service of `app.py`, with each task tied to the request that needs it."""

import asyncio

from app import poll_prices, service, write_audit_log


async def quote():
    prices = []
    async with asyncio.TaskGroup() as tasks:
        poller = tasks.create_task(poll_prices(prices))
        await asyncio.sleep(0.005)
        poller.cancel()
    return 200, f"{prices[-1]}"


async def order(item):
    events = asyncio.Queue()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(write_audit_log(events))
        try:
            events.put_nowait(f"order {item}")
            return (404, "no such item") if item == "unknown" else (200, "ordered")
        finally:
            events.put_nowait(None)


app = service(quote, order)
