"""Product code for the suites in this folder. Tests find its lines by their comments."""

import asyncio
import threading

import anyio


class Bank:
    def __init__(self, make_lock=asyncio.Lock):
        self.savings, self.current = make_lock(), make_lock()

    async def save(self):
        async with self.current:  # save takes
            await anyio.sleep(0.01)
            async with self.savings:  # save waits
                pass

    async def spend(self):
        async with self.savings:  # spend takes
            await anyio.sleep(0.01)
            async with self.current:  # spend waits
                pass

    async def both(self):
        async with anyio.create_task_group() as group:
            group.start_soon(self.save)
            group.start_soon(self.spend)

    async def audit(self):
        while self.savings is not None:
            await anyio.sleep(0.02)


async def cross(first, second):
    await first.acquire()  # cross takes
    try:
        await asyncio.sleep(0.01)
        await second.acquire()  # cross waits
        second.release()
    finally:
        first.release()


async def update(pool):
    async with pool:  # update takes
        await asyncio.sleep(0)
        async with pool:  # update waits
            pass


async def relay(inbox, outbox):
    outbox.put_nowait(await inbox.get())  # relay waits


async def wait_for(event):
    await event.wait()  # event waits


async def deliver(event):
    {}["address"]  # deliver raises
    event.set()


async def notified(condition):
    async with condition:
        await condition.wait()  # condition waits


async def hold(lock):
    with lock:  # hold takes
        await asyncio.sleep(0.01)


def transfer(first, second, together):
    with first:  # transfer takes
        together.wait()
        with second:  # transfer waits
            pass


def start_transfers():
    a, b, together = threading.Lock(), threading.RLock(), threading.Barrier(2)
    threads = [threading.Thread(target=transfer, args=(*pair, together), daemon=True) for pair in ((a, b), (b, a))]
    for thread in threads:
        thread.start()
    return threads


def spin(until):
    while not until.is_set(): pass  # spins  # fmt: skip  # noqa: E701


async def nest(engine):
    async with engine.connect():  # nest takes  # noqa: SIM117
        async with engine.connect():  # nest waits
            pass


async def forget(lock):
    await lock.acquire()  # forget takes
