import pytest

from leakguard.samples import UserGroupCache


async def test_groups_are_resolved_once():
    asked = []

    async def resolver(user):
        asked.append(user)
        return ["dev"]

    async with UserGroupCache(resolver) as cache:
        assert await cache.groups("ada") == await cache.groups("ada") == ("dev",)
    assert asked == ["ada"]


async def test_shared_cache_rejects_an_unknown_user():
    cache = UserGroupCache.shared()
    await cache.start()
    with pytest.raises(LookupError):
        await cache.groups("no-such-user")
