"""The `unawaited` kind: a coroutine that was dropped without ever running."""

import asyncio
import gc
import sys
import threading
import warnings
import weakref
from unittest import mock

import anyio
import pytest

import leakguard

pytestmark = [
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.leakguard(enabled=False),  # they forget awaits on purpose
]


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
    result = project.run("-o", "asyncio_default_fixture_loop_scope=function", *filters)
    assert result.blamed == [("test_expects_another_warning", "save"), ("test_forgets", "save")]
    assert result.marked("failure") == (["test_forgets"] if "error" in filters else [])


def test_a_late_drop_never_blames_an_innocent_test(project):
    project.tests("""
        gc.disable()

        async def save():
            pass

        class Cart:
            def check_out(self):
                self.me, self.saving = self, save()

        def test_calls():
            Cart().check_out()

        def test_tangles():
            cycle = [save()]
            cycle.append(cycle)

        def test_stores():
            kept.append(save())

        def test_innocent():
            kept.clear()
            gc.collect()

        @pytest.mark.leakguard(enabled=False)
        def test_is_not_watched():
            Cart().check_out()

        def test_last():
            cycle = [save()]
            cycle.append(cycle)
    """)
    result = project.run()
    found = {((leak["test"] or "").partition("::")[2], leak["created_by"]["function"]) for leak in result.leaks}
    tests = [(name, f"test_it.{name}") for name in ("test_tangles", "test_stores", "test_last")]
    assert (found, len(result.leaks)) == ({("", "test_it.Cart.check_out"), *tests}, 4)
    assert "test_innocent" not in result.marked("error")


def test_a_clean_suite_is_not_collected_after_each_test(project):
    project.tests("""
        async def save():
            pass

        import leakguard

        gc.disable()
        gc.callbacks.append(lambda phase, info: collections.append(phase))
        collections = []

        @pytest.mark.parametrize("number", range(3))
        async def test_keeps_one_for_the_next(number):
            kept.append(save())
            with leakguard.no_leaks():
                pass

        async def test_awaits_them():
            await asyncio.gather(*kept)
            assert collections == []
    """)
    assert project.run().status == 0


def test_what_is_not_the_codes_fault(project):
    project.tests("""
        import warnings
        from unittest import mock

        async def save():
            pass

        async def logged(*jobs):
            await asyncio.gather(*jobs)

        async def after_a_wait(job):
            await asyncio.Event().wait()
            await job

        async def crash_before(job):
            raise KeyError

        class Store:
            async def save(self):
                pass

        async def test_given_to_mocks():
            mock.Mock()(save(), key=[save()])
            await mock.create_autospec(logged)(save())
            mock.Mock(return_value=save())
            mock.Mock().return_value = save()

        async def test_given_to_stubs(monkeypatch):
            async def time_out(job, timeout):
                raise TimeoutError

            monkeypatch.setattr("asyncio.create_task", lambda job: None)
            asyncio.create_task(save())
            with mock.patch.object(asyncio, "wait_for", time_out), pytest.raises(TimeoutError):
                await asyncio.wait_for(
                    save(),
                    1,
                )

        async def test_beside_a_stub(monkeypatch):
            monkeypatch.setattr(asyncio, "create_task", lambda job: None)
            asyncio.create_task(None)
            bool(save())

        async def test_mocks_without_a_spec():
            mock.AsyncMock().release()
            store = mock.Mock(spec=Store)
            store.other = mock.AsyncMock()
            store.other()

        async def test_mocks_with_a_spec():
            mock.Mock(spec=Store).save()
            mock.create_autospec(Store)().save()

        async def test_cancelled_at_once():
            job = save()
            async def closure():
                await job
            for wrapper in (logged(save(), logged(save())), closure()):
                asyncio.create_task(wrapper).cancel()
            await asyncio.sleep(0)

        async def test_leaked():
            kept.append(asyncio.create_task(after_a_wait(save())))

        async def test_collected():
            asyncio.create_task(after_a_wait(save()))
            await asyncio.sleep(0)
            gc.collect()

        async def test_crashed():
            asyncio.create_task(crash_before(save()))
            await asyncio.sleep(0)

        def test_never_started():
            loop = asyncio.new_event_loop()
            loop.create_task(save())
            loop.close()

        def test_pops_it(recwarn):
            save()
            recwarn.pop(RuntimeWarning)

        def test_counts_it(recwarn):
            save()
            assert len(recwarn) == 1

        def test_takes_another(recwarn):
            warnings.warn("old", DeprecationWarning)
            save()
            recwarn.pop(DeprecationWarning)
    """)
    result = project.run()
    assert result.marked("failure") == []
    assert sorted((leak["test"].partition("::test_")[2], leak["kind"]) for leak in result.leaks) == [
        ("beside_a_stub", "unawaited"),
        ("collected", "task"),
        ("crashed", "exception"),
        ("leaked", "task"),
        *[("mocks_with_a_spec", "unawaited")] * 2,
        ("never_started", "task"),
        ("takes_another", "unawaited"),
    ]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_an_async_function_that_is_used_as_a_plain_one(loop):
    async def main():
        await asyncio.to_thread(save)
        await anyio.to_thread.run_sync(save)
        await anyio.to_thread.run_sync(int)  # its worker has let go of the last result
        asyncio.get_running_loop().call_soon(save)
        await asyncio.sleep(0)
        (thread := threading.Thread(target=save)).start()
        thread.join()

    with find() as leaks:
        pytest.importorskip(loop).run(main())
    assert sorted(map(line_of, leaks)) == [
        "(thread := threading.Thread(target=save)).start()",
        "asyncio.get_running_loop().call_soon(save)",
        "await anyio.to_thread.run_sync(save)",
        "await asyncio.to_thread(save)",
    ]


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
        mock.AsyncMock(save)()
        stored = mock.AsyncMock(save)()  # noqa: F841
        asyncio.sleep(1)

    with find() as leaks:
        pytest.importorskip(loop).run(main(), debug=debug)
    lines = ["save()", "assert save()", "relay()", "result = save()", "mock.AsyncMock(save)()", "asyncio.sleep(1)"]
    assert [line_of(leak) for leak in leaks] == [*lines, "stored = mock.AsyncMock(save)()  # noqa: F841"]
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
    assert project.run("-W", "ignore", env={"PYTHONMALLOC": "debug"}).blamed == [("test_it", "save")] * 20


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


def test_a_block_is_not_blamed_for_older_garbage():
    gc.collect()
    cycle = [save()]
    cycle.append(cycle)
    with find() as leaks:
        del cycle
        gc.collect()
    assert leaks == []


def test_a_mocks_arguments_are_asked_nothing():
    class Touchy(type):
        def __eq__(cls, other):
            raise AssertionError("compared")

    class Proxy(metaclass=Touchy):
        __class__ = property(lambda self: pytest.fail("unwrapped"))
        __eq__ = Touchy.__eq__

    with find() as leaks:
        mock.Mock()([Proxy()])
    assert leaks == []


def test_what_a_library_forgets_of_its_own_is_not_the_users(project):
    project.write("pytest.ini", "[pytest]\npythonpath = . site-packages\n")
    project.write("site-packages/library.py", "async def flush(): pass\ndef close(): flush()\ndef call(hook): hook()")
    project.tests("""
        import library

        async def on_close(): pass

        def test_the_librarys_slip(): library.close()
        def test_forgets_the_await(): library.flush()
        def test_gives_it_an_async_hook(): library.call(on_close)
    """)
    assert project.run().blamed == [("test_forgets_the_await", "flush"), ("test_gives_it_an_async_hook", "on_close")]
