"""anyio's plugin runs all tests and fixtures in one task, which must survive a deadlock."""

import pathlib

import anyio
import bank
import pytest

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", params=["asyncio", "uvloop", "trio"])
def anyio_backend(request):
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


@pytest.fixture(scope="module")
async def poller(anyio_backend):
    async with anyio.create_task_group() as group:
        group.start_soon(bank.Bank(anyio.Lock).audit)
        yield
        group.cancel_scope.cancel()
    with pathlib.Path("torn-down").open("a") as file:
        file.write("x")


async def test_locks(poller):
    await bank.Bank(anyio.Lock).both()


async def test_afterwards(poller):
    await bank.Bank(anyio.Lock).save()
