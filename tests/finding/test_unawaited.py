"""The `unawaited` kind: a coroutine that was dropped without ever running."""

import asyncio
import gc
import sys
import warnings
import weakref
from unittest import mock

import pytest

import leakguard
from leakguard._cpython.real import FREE_THREADED
from leakguard._kinds.unawaited import hooks as coroutines

ON = "--leakguard-kinds=default,unawaited"
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def save(payload=None):
    pass


def line_of(leak):
    with open(leak.created_by.file) as file:
        return file.readlines()[leak.created_by.line - 1].strip()


def find():
    return leakguard.find_leaks(kinds=["unawaited"])


@pytest.mark.parametrize("filters", [["-W", "ignore"], ["-W", "error"], ["-p", "no:warnings"]], ids=" ".join)
def test_whatever_the_filters_are(project, filters):
    project.tests("""
        import unittest, warnings

        async def save():
            pass

        async def test_forgets():
            save()

        def test_expects_the_warning():
            with pytest.warns(RuntimeWarning, match="^coroutine 'save' was never awaited$"):
                save()

        def test_expects_it_as_unittest_does():
            with unittest.TestCase().assertWarns(RuntimeWarning):
                save()

        def test_expects_another_warning():
            with pytest.warns(RuntimeWarning, match="overflow"):
                warnings.warn("overflow", RuntimeWarning)
                with warnings.catch_warnings(action="ignore"):
                    save()

        async def test_clean():
            save().close()
            asyncio.create_task(save()).cancel()
            kept.append(save())

        async def test_awaits_it_later():
            await kept.pop()
    """)
    result = project.run(ON, "-o", "asyncio_default_fixture_loop_scope=function", *filters)
    assert result.blamed == [("test_expects_another_warning", "save"), ("test_forgets", "save")]
    assert result.marked("failure") == (["test_forgets"] if "error" in filters else [])


def test_a_late_collection_blames_the_test_that_made_it(project):
    project.tests("""
        async def save():
            pass

        class Cart:
            def check_out(self):
                self.me, self.saving = self, save()

        def test_young():
            Cart().check_out()

        def test_old():
            (cart := Cart()).check_out()
            gc.collect()

        def test_stores():
            kept.append(save())

        def test_innocent():
            kept.clear()
            gc.collect()

        def test_last():
            Cart().check_out()
    """)
    result = project.run(ON)
    assert len(result.leaks) == 4
    assert {leak["created_by"]["function"] for leak in result.leaks} == {
        "test_it.Cart.check_out",
        "test_it.test_stores",
    }
    if not FREE_THREADED:  # whose collector has no young objects to look among
        assert result.blamed == [(f"test_{name}", "save") for name in ("last", "old", "stores", "young")]
        assert "test_innocent" not in result.marked("error")


@pytest.mark.skipif(FREE_THREADED, reason="its collector has no young objects to look among")
@pytest.mark.parametrize("off", ["gc.disable()", "gc.set_threshold(0)"])
def test_with_the_collector_off_each_test_is_not_charged_for_all_before_it(project, off):
    project.tests(f"""
        {off}
        finalised = []

        class Cycle:
            def __del__(self):
                finalised.append(True)

        async def save():
            pass

        def test_fills_the_heap():
            kept.append([[] for _ in range(50_000)])
            cycle = Cycle()
            cycle.itself = cycle

        def test_forgets():
            assert len(gc.get_objects(0)) < 20_000 and not finalised
            cycle = [save(), [[] for _ in range(50_000)]]
            cycle.append(cycle)

        def test_freezes():
            gc.freeze()
            kept.append([[] for _ in range(50_000)])

        def test_that_it_is_still_frozen():
            assert gc.get_freeze_count() > 50_000
    """)
    result = project.run(ON)
    assert (result.marked("failure"), result.blamed) == ([], [("test_forgets", "save")])


@pytest.mark.skipif(FREE_THREADED, reason="its collector has no young objects to look among")
def test_a_busy_test_is_looked_at_less_and_blamed_as_well(project):
    project.tests("""
        import sys
        from leakguard._kinds.unawaited import hooks as coroutines

        async def save():
            pass

        def churn():
            for _ in range(sys.getallocatedblocks() // 5000):
                lists = [[] for _ in range(10_000)]

        def in_a_cycle():
            cycle = [save()]
            cycle.append(cycle)
            return cycle

        def test_stores_early():
            kept.append(save())

        def test_collects():
            churn()
            looks, unstarted = [], coroutines.unstarted
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(coroutines, "unstarted", lambda **how: looks.append(how) or unstarted(**how))
                cycle = in_a_cycle()
                churn()
            assert not looks
            del cycle
            gc.collect()

        def test_leaves_garbage():
            churn()
            cycle = in_a_cycle()
            churn()

        def test_stores():
            churn()
            kept.append(save())
            churn()

        def test_innocent():
            churn()
            kept.clear()
            gc.collect()
    """)
    result = project.run(ON)
    assert result.marked("failure") == []
    names = ("collects", "leaves_garbage", "stores", "stores_early")
    assert result.blamed == [(f"test_{name}", "save") for name in names]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("debug", [False, True])
def test_the_line_that_forgot(loop, debug):
    def relay():
        return save()

    def stores():
        result = save()
        return bool(result)

    async def main():
        save()
        assert save()
        relay()
        stores()
        mock.AsyncMock()()
        stored = mock.AsyncMock()()  # noqa: F841
        asyncio.sleep(1)

    with find() as leaks:
        pytest.importorskip(loop).run(main(), debug=debug)
    lines = ["save()", "assert save()", "relay()", "result = save()", "mock.AsyncMock()()", "asyncio.sleep(1)"]
    assert [line_of(leak) for leak in leaks] == [*lines, "stored = mock.AsyncMock()()  # noqa: F841"]
    assert (leaks[0].function, leaks[-2].function) == (f"{__name__}.save", "asyncio.tasks.sleep")


def test_on_another_threads_loop():
    async def forgets():
        result = save()
        await asyncio.sleep(0)
        del result

    async def main():
        await asyncio.to_thread(lambda: asyncio.run(forgets()))

    with find() as leaks:
        asyncio.run(main())
    assert [line_of(leak) for leak in leaks] == ["result = save()"]


@pytest.mark.parametrize("debug", [False, True])
def test_pythons_warning_is_unchanged(debug):
    async def main():
        save()

    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            asyncio.run(main(), debug=debug)
        return [(str(each.message).splitlines()[:2], each.category, each.filename, each.lineno) for each in caught]

    plain, depth = warned(), sys.get_coroutine_origin_tracking_depth()
    with find() as leaks:
        assert warned() == plain != []
    assert (len(leaks), sys.get_coroutine_origin_tracking_depth()) == (1, depth)


def test_collections_in_the_middle_of_making_and_dropping_coroutines(project):
    project.tests("""
        async def save():
            pass

        async def test_it():
            gc.set_threshold(1, 1000, 1000)
            await asyncio.gather(*[save() for _ in range(200)])
            for _ in range(20):
                save()
    """)
    assert project.run(ON, "-W", "ignore", env={"PYTHONMALLOC": "debug"}).blamed == [("test_it", "save")] * 20


def test_nothing_is_kept_alive():
    class Payload:
        pass

    with find() as leaks:
        alive = weakref.ref(payload := Payload())
        coroutine = save(payload)
        gc.collect()
        del coroutine, payload
        assert alive() is None
    assert len(leaks) == 1


def test_a_block_answers_for_its_own_also_in_a_cycle():
    def tangle():
        cycle = [save()]
        cycle.append(cycle)

    older = save()
    tangle()
    with find() as leaks:
        del older
        gc.collect()
        tangle()
    assert [line_of(leak) for leak in leaks] == ["cycle = [save()]"]


@pytest.mark.skipif(FREE_THREADED, reason="its collector has no young objects to look among")
def test_each_block_looks_afresh_at_what_is_older():
    async def main():
        older = [save()]
        with find():
            pass
        with find() as leaks:
            older.clear()
        return list(leaks)

    with leakguard.find_leaks(kinds=["task"]):
        gc.collect()
        assert asyncio.run(main(), debug=True) == []  # in debug mode, it has an origin like the block's own


@pytest.mark.skipif(FREE_THREADED, reason="its collector has no young objects to look among")
def test_a_look_stops_at_the_bookmark_and_asks_no_object_anything():
    class Touchy(type):
        def __eq__(cls, other):
            raise AssertionError("compared")

    class Proxy(metaclass=Touchy):
        __class__ = property(lambda self: pytest.fail("unwrapped"))
        __eq__ = Touchy.__eq__

    gc.collect()  # so that none falls among these few
    before, coroutine, after, proxy = [], save(), [], Proxy()  # noqa: F841
    found = [coroutines.any_newer_than(bookmark) for bookmark in (before, after, None)]
    coroutine.close()
    assert found == [True, False, True]
