"""anyio 4.14.1 notes each loop's root task in a weak dictionary, and that task keeps its loop, the key, alive."""

import asyncio

import anyio.to_thread


def total(numbers):
    return asyncio.run(anyio.to_thread.run_sync(sum, numbers))
