"""`leakguard.explain()` needs no test run, and works from any thread."""

import re

PROGRAM = """
    import asyncio, threading
    import anyio, trio, uvloop
    import bank, leakguard

    async def main(ask):
        its = bank.Bank(anyio.Lock)
        async with anyio.create_task_group() as group:
            group.start_soon(its.both)
            await anyio.sleep(0.05)
            await anyio.wait_all_tasks_blocked()
            print(await ask(), end="\\n\\n")
            group.cancel_scope.cancel()

    async def here():
        return leakguard.explain()

    async def elsewhere():
        return await anyio.to_thread.run_sync(leakguard.explain)

    for ask in (here, elsewhere):
        asyncio.run(main(ask))
        uvloop.run(main(ask))
        trio.run(main, ask)

    from starlette.applications import Starlette
    from starlette.testclient import TestClient

    with TestClient(Starlette()) as client:
        future = client.portal.start_task_soon(bank.Bank().both)
        client.portal.call(anyio.sleep, 0.05)
        client.portal.call(anyio.wait_all_tasks_blocked)
        print(leakguard.explain())
        future.cancel()
"""


def test_on_each_loop_and_from_each_thread(project, line):
    result = project.python(project.write("program.py", PROGRAM))
    reports = re.sub(" +", " ", result.output).split("leakguard: who waits for whom\n")[1:]
    row = f" Bank.save waits at {line('save waits')} for the lock that Bank.spend took at {line('spend takes')}\n"
    assert (result.status, [row in report for report in reports]) == (0, [True] * 7)
    assert all(" main runs at program.py:" in report for report in reports[:3])
