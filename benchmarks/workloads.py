"""The suites that the benchmark runs."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    source: str
    leaks: int = 0
    options: tuple[str, ...] = ()  # for leakguard alone; with none of them, it is installed but off
    exemptions: str | None = None


ON = ("-p", "leakguard")


def trivial(tests: int) -> str:
    return "".join(f"async def test_{number}():\n    await asyncio.sleep(0)\n" for number in range(tests))


def short_tasks(tasks: int) -> str:
    return f"""
async def step():
    await asyncio.sleep(0)

async def test_it():
    for _ in range({tasks // 1000}):
        await asyncio.gather(*[asyncio.create_task(step()) for _ in range(1000)])
"""


def leaking(tests: int, tasks: int = 1, waits: str = "asyncio.Event().wait(), asyncio.sleep(3600)") -> str:
    return f"""
kept = []

async def worker(number):
    while True:
        await [{", ".join(f"lambda: {wait}" for wait in waits.split(", "))}][number % {waits.count(", ") + 1}]()

@pytest.mark.parametrize("number", range({tests}))
async def test_it(number):
    kept.extend([asyncio.create_task(worker(number + each)) for each in range({tasks})])
    await asyncio.sleep(0)
"""


def held_by_fixture(tests: int, tasks: int) -> str:
    return f"""
import pytest_asyncio

@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def crowd():
    tasks = [asyncio.create_task(asyncio.Event().wait()) for _ in range({tasks})]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)

@pytest.mark.asyncio(loop_scope="session")
@pytest.mark.parametrize("number", range({tests}))
async def test_it(crowd, number):
    await asyncio.sleep(0)
"""


def beside_cached_workers(tests: int) -> str:
    """leakguard looks at the workers that trio and anyio keep whenever a test or a fixture begins or ends."""
    return f"""
import trio

@pytest.fixture
def worker():
    trio.run(trio.to_thread.run_sync, int)

@pytest.mark.parametrize("number", range({tests}))
def test_it(worker, monkeypatch, number):
    pass
"""


def on_uvloop(tests: int) -> str:
    return f"""
import uvloop

async def main():
    asyncio.create_task(asyncio.sleep(3600))

@pytest.mark.parametrize("number", range({tests}))
def test_it(number):
    uvloop.run(main())
"""


def exemptions(entries: int) -> str:
    """Only the last one matches, so every leak is compared with them all."""
    functions = [f"service_{number}.*.run" for number in range(entries - 1)] + ["*.worker"]
    return "".join(f'[[exemption]]\nfunction = "{function}"\nreason = "Known."\n' for function in functions)


ALL = (*ON, "--leakguard-kinds=all")
PER_TEST = (*ON, "--leakguard-scope=test")
COMPARED = [
    Workload("2,000 trivial async tests", trivial(2_000), 0, ON),
    Workload("200,000 short tasks", short_tasks(200_000), 0, ON),
    Workload("200 tests that each leak a task", leaking(200), 200, ON),
    Workload("one test that leaks 10,000 tasks", leaking(1, 10_000), 10_000, ON),
]
ALONE = [
    Workload("40 tests that each leak a 10 ms poller", leaking(40, waits="asyncio.sleep(0.01)"), 40, ON),
    Workload("40 tests that each leak a task on uvloop", on_uvloop(40), 40, ON),
    Workload("2,000 trivial tests, all kinds", trivial(2_000), 0, ALL),
    Workload("200,000 short tasks, all kinds", short_tasks(200_000), 0, ALL),
    Workload("2,000 trivial tests, installed but off", trivial(2_000)),
]
SCALE = [
    Workload("20,000 trivial async tests", trivial(20_000), 0, ON),
    Workload("2,000,000 short tasks", short_tasks(2_000_000), 0, ON),
    Workload("2,000 tests that each leak a task", leaking(2_000), 2_000, ON),
    Workload("one test that leaks 100,000 tasks", leaking(1, 100_000), 100_000, ON),
    Workload("2,000 leaking tests, 1,000 exemptions", leaking(2_000), 2_000, ON, exemptions(1_000)),
    Workload("2,000 tests beside 10,000 held tasks, test scope", held_by_fixture(2_000, 10_000), 0, PER_TEST),
    Workload("2,000 tests with fixtures that use trio's threads", beside_cached_workers(2_000), 0, ON),
]
GROUPS = {"usual": [*COMPARED, *ALONE], "scale": SCALE}
