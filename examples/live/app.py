"""A small ASGI service that leaks in two ways. `fixed.py` is the same service without the leaks."""

import asyncio

background = set()  # asyncio holds tasks only weakly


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


async def quote():
    prices = []
    spawn(poll_prices(prices))  # the first leak: nobody stops the poller
    await asyncio.sleep(0.005)
    return 200, f"{prices[-1]}"


async def order(item):
    events = asyncio.Queue()
    spawn(write_audit_log(events))
    events.put_nowait(f"order {item}")
    if item == "unknown":
        return 404, "no such item"  # the second leak: the writer is never told to end
    events.put_nowait(None)
    return 200, "ordered"


def service(quote, order):
    async def app(scope, receive, send):
        _, action, *item = scope["path"].split("/")
        status, text = await (order("/".join(item)) if action == "order" else quote())
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": text.encode()})

    return app


app = service(quote, order)
