"""What the suites that our tests write and run can import."""

import asyncio
import inspect
import threading

import pytest
import pytest_asyncio

HAS_LOOP_SCOPE = "loop_scope" in inspect.signature(pytest_asyncio.fixture).parameters
kept = []


def on_loop(scope):
    return pytest.mark.asyncio(**{"loop_scope" if HAS_LOOP_SCOPE else "scope": scope})


def async_fixture(scope):
    return pytest_asyncio.fixture(scope=scope, **({"loop_scope": scope} if HAS_LOOP_SCOPE else {}))


class Pump:
    """A task that waits for ever."""

    def start(self, name=None):
        self.inbox = asyncio.Queue()
        self.task = asyncio.create_task(self.drain(), name=name)
        kept.append(self.task)
        return self

    async def drain(self):
        while True:
            await self.inbox.get()

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])


class Spooler:
    """A thread that waits for ever."""

    def start(self, name=None, daemon=True):
        self.closing, ready = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self.spool, args=[ready], name=name, daemon=daemon)
        self.thread.start()
        ready.wait()
        return self

    def spool(self, ready):
        ready.set()
        self.closing.wait()

    def close(self):
        self.closing.set()
        self.thread.join()
