import inspect

import anyio
import once
import pytest

FUNCTIONS = [
    name
    for name, function in vars(once).items()
    if inspect.iscoroutinefunction(function) and not inspect.signature(function).parameters
    if name not in ("forever", "leaks_the_task_that_it_returns", "leaks_in_a_gather")
]
METHODS = [
    name
    for name, method in vars(once.Shop).items()
    if inspect.iscoroutinefunction(method) and len(inspect.signature(method).parameters) == 1
    if not name.startswith("_") and name not in ("starts", "leaks_the_permit_of_a_handle")
]


@pytest.mark.parametrize("name", FUNCTIONS)
async def test_function(name):
    await getattr(once, name)()


@pytest.mark.parametrize("name", METHODS)
async def test_method(name):
    await getattr(once.Shop(), name)()


async def test_handles():
    (await once.leaks_the_task_that_it_returns()).task.cancel()
    shop = once.Shop()
    await shop.leaks_the_permit_of_a_handle()
    shop.slots.release()
    (await shop.starts()).worker.cancel()


async def test_arguments():
    await once.runs_beside_another_thread([])
    await once.leaks_an_anyio_lock(anyio.Lock())
    await once.shares_permits(once.asyncio.Semaphore(1))
    await once.Shop().leaks_a_count_in_a_dict("ann")
    await once.Shop().leaks_a_nested_entry("news")


async def test_blocks():
    async with once.Shop() as shop, shop.leaks_before_its_yield():
        pass


@pytest.fixture
async def server():
    task = once.spawn(once.serves(stop := once.asyncio.Event()))
    yield
    stop.set()
    await once.asyncio.wait([task])


async def test_a_result_that_arrives_only_in_the_teardown(server):
    await once.asyncio.sleep(0)


async def test_outbox():
    await once.Outbox().buffers()
    await once.Outbox().leaks_in_its_second_pass()
