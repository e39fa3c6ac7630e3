import asyncio
import os
import threading

import pytest

from leakguard.samples import UserGroupCache

pytestmark = pytest.mark.timeout(60)


class Directory:
    def __init__(self, held=False):
        self.asked = []
        self.answering = asyncio.Event()
        if not held:
            self.answering.set()

    async def __call__(self, user):
        self.asked.append(user)
        await self.answering.wait()
        return {"ada": ["dev", "ops"], "odd": "dev"}[user]


async def test_hit_lasts_300_seconds(clock):
    directory = Directory()
    async with UserGroupCache(directory, clock=clock) as cache:
        for seconds, asked in [(0, 1), (299, 1), (1, 2)]:
            await clock.advance(seconds)
            assert (await cache.groups("ada"), len(directory.asked)) == (("dev", "ops"), asked)


async def test_failure_lasts_30_seconds(clock):
    directory = Directory()
    async with UserGroupCache(directory, clock=clock) as cache:
        for seconds, asked in [(0, 1), (29, 1), (1, 2)]:
            await clock.advance(seconds)
            with pytest.raises(LookupError, match="groups of 'nobody'") as caught:
                await cache.groups("nobody")
            assert (type(caught.value.__cause__), len(directory.asked)) == (KeyError, asked)


async def test_cleaner_removes_only_expired_entries_every_60_seconds(clock):
    async with UserGroupCache(Directory(), clock=clock) as cache:
        await asyncio.gather(cache.groups("ada"), cache.groups("nobody"), return_exceptions=True)
        for seconds, size in [(59, 2), (1, 1), (240, 0)]:
            await clock.advance(seconds)
            assert cache.size == size


async def test_concurrent_lookups_share_a_resolution_that_outlives_the_first(settle):
    directory = Directory(held=True)
    async with UserGroupCache(directory) as cache:
        first, *others = (asyncio.create_task(cache.groups("ada")) for _ in range(3))
        await settle()
        first.cancel()
        await settle()
        directory.answering.set()
        assert (await asyncio.gather(*others), directory.asked) == ([("dev", "ops")] * 2, ["ada"])


async def test_hanging_resolver_is_a_failure(clock):
    async with UserGroupCache(Directory(held=True), clock=clock) as cache:
        lookup = asyncio.create_task(cache.groups("ada"))
        await clock.advance(10)
        with pytest.raises(LookupError, match="TimeoutError"):
            await lookup


async def test_one_string_is_not_a_list_of_groups():
    async with UserGroupCache(Directory()) as cache:
        with pytest.raises(LookupError, match="not the string"):
            await cache.groups("odd")


async def test_stop_fails_lookups_under_way_and_later_ones(settle):
    async with UserGroupCache(Directory(held=True)) as cache:
        lookup = asyncio.create_task(cache.groups("ada"))
        await settle()
    with pytest.raises(RuntimeError, match="stopped while it was resolving 'ada'"):
        await lookup
    with pytest.raises(RuntimeError, match="start it first"):
        await cache.groups("ada")


async def test_stop_empties_the_cache():
    async with UserGroupCache(Directory()) as cache:
        await cache.groups("ada")
    assert cache.size == 0


async def test_stopping_the_shared_instance_resets_it_and_stopping_another_does_not():
    async with UserGroupCache.shared() as shared:
        async with UserGroupCache():
            pass
        assert UserGroupCache.shared() is shared
    assert UserGroupCache.shared() is not shared


async def test_system_resolver_runs_off_the_loop(monkeypatch):
    pwd, grp = pytest.importorskip("pwd"), pytest.importorskip("grp")
    account = pwd.getpwuid(0)
    threads = []
    getgrouplist = os.getgrouplist

    def spy(user, gid):
        threads.append(threading.current_thread())
        return [*getgrouplist(user, gid), 1_999_999_999]

    monkeypatch.setattr(os, "getgrouplist", spy)
    async with UserGroupCache() as cache:
        groups = await cache.groups(account.pw_name)
        with pytest.raises(LookupError, match="no-such-user"):
            await cache.groups("no-such-user")
    assert (groups[0], groups[-1]) == (grp.getgrgid(account.pw_gid).gr_name, "1999999999")
    assert threads != [threading.current_thread()]
