"""The search for paths, as the monitor calls it."""

import asyncio
import contextvars
import gc
import sys
import textwrap
import types
import weakref

import pytest

from leakguard._holders import causes, find_holder, measure, walk

PRELUDE = "import asyncio, collections, functools, queue, threading, types, weakref\nclass Request: pass\n"


def is_own(file):
    return file == "shop.py"


@pytest.fixture
def shop(monkeypatch):
    """Makes the module `shop` from its source."""

    def make(source, **given):
        module = types.ModuleType("shop")
        vars(module).update(given, __file__="shop.py")
        monkeypatch.setitem(sys.modules, "shop", module)
        exec(compile(PRELUDE + textwrap.dedent(source), "shop.py", "exec"), vars(module))
        return module

    return make


HOLDERS = {
    "shop.kept": "kept = {'a': lost}",
    "shop.kept[…].<locals>.request": "kept = [(lambda request: lambda: request)(lost)]",
    "shop.kept.app.app.app": """
        def layer(app): return type("Layer", (types.SimpleNamespace,), {})(app=app)
        kept = layer(layer(layer(lost)))
    """,
    "shop.app.state.jobs": "import fastapi; app = fastapi.FastAPI(); app.state.jobs = [lost]",
    "shop.app['shop.jobs']": """
        from aiohttp import web
        app = web.Application()
        app[web.AppKey("jobs", list)] = [lost]
    """,
    "shop.kept.__self__": "kept = types.MethodType(print, lost)",
    "shop.kept.args": "kept = functools.partial(print, lost)",
    "shop.kept.__defaults__": "def kept(request=lost): pass",
    "shop.Cart.kept": "class Cart: kept = collections.OrderedDict(a=lost)",
    "shop.cart.kept": "class Cart: __slots__ = ('kept', 'empty')\ncart = Cart(); cart.kept = lost",
    "shop.role[…]": "role = functools.cache(lambda request: 1); role(lost)",
    "shop.jobs.queue": "jobs = queue.Queue(); jobs.put(lost)",
    "shop.error.__traceback__.tb_next.tb_frame.<locals>.request": """
        def fail(request): raise ValueError
        try: fail(lost)
        except ValueError as caught: error = caught
    """,
}


@pytest.mark.parametrize("path", HOLDERS)
def test_the_path_reads_as_python(shop, path):
    module = shop(HOLDERS[path], lost=(lost := types.SimpleNamespace() if "role" not in path else asyncio.Event()))
    del module.lost
    if "t" in sys.abiflags and "tb_frame" in path:  # without the GIL it is not read, since a thread may be running it
        path = path.replace("request", "…")
    assert find_holder([lost], is_own) == (path, True)


async def test_it_goes_through_a_futures_callbacks_and_a_timers_context(shop):
    loop, variable = asyncio.get_running_loop(), contextvars.ContextVar("request")
    module = shop("", closing=loop.create_future())
    first, second = module.Request(), module.Request()
    module.closing.add_done_callback(types.MethodType(print, first))
    context = contextvars.Context()
    context.run(variable.set, second)
    module.timer = loop.call_later(60, print, context=context)
    assert find_holder([first], is_own).path == "shop.closing._callbacks.__self__"
    assert find_holder([second], is_own).path == "shop.timer._context[request]"
    module.timer.cancel()


def test_a_variable_of_a_coroutine_is_named(shop):
    module = shop("""
        async def main(request):
            done = [request]
            del request
            await types.coroutine(lambda: (yield))()
    """)
    main = module.main(request := module.Request())
    main.send(None)
    assert find_holder([request], is_own, [main]).path == "shop.main.<locals>.done"
    main.close()


def test_it_runs_no_code_of_the_users_and_keeps_nothing(shop):
    module = shop("""
        calls = []
        def trap(*args): calls.append(1); raise AssertionError
        traps = dict.fromkeys(
            "__len__ __repr__ __iter__ __reversed__ __eq__ __hash__ __bool__ __getattribute__ items".split(), trap
        )
        Meta = type("Meta", (type,), traps)
        members = traps | {"__dict__": property(trap), "__class__": property(trap), "size": property(trap)}
        kept = [Meta("Trap", (base,), members)() for base in (object, list, dict, set, tuple, Exception)]
        list.append(kept[1], Request())
    """)
    request = list.__getitem__(module.kept[1], 0)
    assert find_holder([request], is_own).path == "shop.kept[…]"
    assert measure(is_own).counts["shop.kept[…]"] == 6
    gc.disable()
    try:
        alive = weakref.ref(request)
        del request, module.kept[:]
        assert (alive(), module.calls) == (None, [])
    finally:
        gc.enable()


def test_causes_are_the_outermost_without_a_bound(shop):
    module = shop("""
        carts, carts_by_user, recent, head = [], {}, collections.deque(maxlen=9999), None
        jobs, notes, pinned = asyncio.Queue(9999), weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        def serve():
            global head
            carts.append([request := Request()]); recent.append([1]); jobs.put_nowait(1)
            carts_by_user.setdefault("ann", []).append(1)
            notes[request] = [request]
            other = Request(); pinned[other] = [other]
            head = types.SimpleNamespace(previous=head)
    """)
    for _ in range(4):
        module.serve()
    before = measure(is_own).counts
    module.serve()
    keys = causes(key for key, count in measure(is_own).counts.items() if count > before.get(key, 0))
    paths = measure(is_own, spell=keys).paths.values()
    assert sorted(paths) == ["shop.carts", "shop.carts_by_user[…]", "shop.head", "shop.pinned"]


def test_a_large_container_hides_nothing_and_the_cut_is_admitted(shop, monkeypatch):
    monkeypatch.setattr(walk, "_MOST_LEFTOVERS", 2000)
    shop("""
        large = [Request() for _ in range(20_000)]
        deep = types.SimpleNamespace(a=types.SimpleNamespace(b=[1, 2]))
    """)
    pauses = []
    sizes = measure(is_own, pause=lambda: pauses.append(1))
    assert (sizes.counts["shop.large[…]"], sizes.counts["shop.deep.a.b[…]"], sizes.is_whole) == (20_000, 2, False)
    assert 10 <= len(pauses) < 50
