"""Product code for trials that cancel the cleanup too. A function is a finding only if its name has `leaks` in it."""

import asyncio

import anyio

leases = set()


async def release(name):
    await asyncio.sleep(0.001)
    leases.discard(name)


async def leaks_in_its_cleanup():
    leases.add("bare")
    try:
        await asyncio.sleep(0.001)
    finally:
        await release("bare")


async def shields_with_asyncio():
    leases.add("asyncio")
    try:
        await asyncio.sleep(0.001)
    finally:
        await asyncio.shield(release("asyncio"))


async def shields_with_anyio():
    leases.add("anyio")
    try:
        await asyncio.sleep(0.001)
    finally:
        with anyio.CancelScope(shield=True):
            await release("anyio")


async def gives_back_first():
    leases.add("first")
    try:
        await asyncio.sleep(0.001)
    finally:
        leases.discard("first")
        await asyncio.sleep(0.001)
