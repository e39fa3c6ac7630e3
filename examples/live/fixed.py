"""The service of `app.py`, with each task tied to its request, a worker that survives, and no blocking call."""

import asyncio

from app import PRICES, poll_prices, receipts, render_report, service, write_audit_log


async def send_receipts():
    while True:
        item = await receipts.get()
        await asyncio.sleep(0.001, f"{item}: {PRICES.get(item, 'not sold')}")


async def report():
    return 200, await asyncio.to_thread(render_report)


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
            await receipts.put(item)
            return (404, "no such item") if item == "unknown" else (200, "ordered")
        finally:
            events.put_nowait(None)


app = service(quote, order, report, send_receipts)
