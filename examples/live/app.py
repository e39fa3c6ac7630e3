"""A small ASGI service with two leaks, a worker that dies and a handler that blocks. `fixed.py` has none of them."""

import asyncio
import time

background = set()  # asyncio holds tasks only weakly
receipts = asyncio.Queue(maxsize=100)
PRICES = {"tea": 3, "milk": 1}


def spawn(coroutine):
    task = asyncio.create_task(coroutine)
    background.add(task)
    task.add_done_callback(background.discard)
    return task


async def poll_prices(prices):
    while True:
        prices.append(100 + len(prices) % 7)
        await asyncio.sleep(5)


async def write_audit_log(events):
    while (event := await events.get()) is not None:
        await asyncio.sleep(0.001, event)  # stands for a write


async def send_receipts():
    while True:
        item = await receipts.get()
        await asyncio.sleep(0.001, f"{item}: {PRICES[item]}")  # the dead worker: one unknown item ends it


def render_report():
    time.sleep(1.3)  # stands for a slow library call
    return "all is well"


async def report():
    return 200, render_report()  # the blocked loop: no other request is served meanwhile


async def quote():
    prices = []
    spawn(poll_prices(prices))  # the first leak: nobody stops the poller
    await asyncio.sleep(0.005)
    return 200, f"{prices[-1]}"


async def order(item):
    events = asyncio.Queue()
    spawn(write_audit_log(events))
    events.put_nowait(f"order {item}")
    if not receipts.full():
        receipts.put_nowait(item)
    if item == "unknown":
        return 404, "no such item"  # the second leak: the writer is never told to end
    events.put_nowait(None)
    return 200, "ordered"


def service(quote, order, report, worker):
    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            spawn(worker())
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
            return
        _, action, *item = scope["path"].split("/")
        handler = {"order": order, "report": report}.get(action, quote)
        status, text = await handler(*item)
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": text.encode()})

    return app


app = service(quote, order, report, send_receipts)
