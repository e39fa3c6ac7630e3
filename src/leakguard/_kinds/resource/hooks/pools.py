"""Connections that are taken from the pools of SQLAlchemy, asyncpg and psycopg."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.real import get_ident, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds.resource.classes import RAISED, CallEnded, CallHook, has_method
from leakguard._kinds.resource.hooks import callers
from leakguard._kinds.resource.hooks.clients import follow
from leakguard._kinds.resource.registry import Registry
from leakguard._kinds.resource.resources import Checkout, OrmSession, PoolSlot, Queried
from leakguard._kinds.thread import hooks as threads


def install(registry: Registry) -> None:
    for name, hook in {
        "sqlalchemy.pool.base.Pool": _watch_sqlalchemy_pool,
        "sqlalchemy.pool.base._ConnectionRecord": _watch_sqlalchemy_slot,
        "sqlalchemy.orm.session.Session": _watch_sqlalchemy_session,
        "asyncpg.pool.Pool": _watch_asyncpg_pool,
        "asyncpg.pool.PoolConnectionHolder": _watch_asyncpg_slot,
        "psycopg_pool.ConnectionPool": _watch_psycopg_pool,
        "psycopg_pool.AsyncConnectionPool": _watch_psycopg_pool,
    }.items():
        registry.classes.when_defined(name, functools.partial(hook, registry))


def _on_result(hook: Callable[[Any, Any], None]) -> CallHook:
    """Calls `hook(instance, result)` after each call that returns."""
    return lambda instance, *_: lambda result: None if result is RAISED else hook(instance, result)


def _lend(registry: Registry, connection: object, checkout: Checkout, slot: object = None) -> None:
    if (previous := registry.of(connection)) is not None:
        previous.closed = True  # pools lend the same object again
    task = None if (loop := running_loop()) is None else current_task(loop)
    if (borrower := threads.with_ident(get_ident()) if task is None else task) is not None:
        checkout.borrower = weakref.ref(borrower)
    registry.watch_collection(type(connection))
    registry.note(connection, checkout)
    if type(known := registry.of(slot)) is PoolSlot:
        checkout.take(known)


# SQLAlchemy. Only a driver with a transport is tied to its loop: aiosqlite's connections can be closed on any.


def _watch_sqlalchemy_pool(registry: Registry, cls: type) -> None:
    def is_out(proxy: Any) -> bool:
        return proxy._connection_record is not None

    def connected(pool: object, proxy: Any) -> None:
        # SingletonThreadPool gives a thread the same proxy again. A test's mock may return anything.
        if type(proxy).__name__ == "_ConnectionFairy" and registry.of(proxy) is None:
            fix = "connection.close()" if callers.outside_greenlet() is None else "await connection.close()"
            checkout = Checkout(proxy, fix, is_out, "sqlalchemy.engine.base.Connection")
            checkout.pool = weakref.ref(pool)
            _lend(registry, proxy, checkout, proxy._connection_record)

    hook = _on_result(connected)
    registry.classes.with_subclasses(cls, lambda each: registry.classes.on_call(each, "connect", hook))


def _watch_sqlalchemy_slot(registry: Registry, cls: type) -> None:
    def has_async_connection(record: object) -> bool:
        """A sync driver's connection closes when it is collected, so its engine need not be disposed of."""
        return type(follow(record, "dbapi_connection")).__name__.startswith("AsyncAdapt")

    registry.watch(cls, PoolSlot, lambda record: PoolSlot(record, "await engine.dispose()", has_async_connection))
    if has_method(cls, reconnect := "_ConnectionRecord__connect"):
        registry.classes.on_call(cls, reconnect, registry.starting_parts)


def _watch_sqlalchemy_session(registry: Registry, cls: type) -> None:
    def make(session: object) -> OrmSession:
        if callers.is_called_by("sqlalchemy.ext.asyncio.session"):
            return OrmSession(session, "await session.close()", function="sqlalchemy.ext.asyncio.session.AsyncSession")
        return OrmSession(session, "session.close()")

    registry.watch(cls, OrmSession, make)


# asyncpg.


def _watch_asyncpg_slot(registry: Registry, cls: type) -> None:
    registry.watch(cls, PoolSlot, lambda holder: PoolSlot(holder, "await pool.close()"))


def _watch_asyncpg_pool(registry: Registry, cls: type) -> None:
    stranded: dict[int, Checkout] = {}  # by the id of the slot

    def acquired(pool: object, proxy: object) -> None:
        if (connection := follow(proxy, "_con")) is not None:
            checkout = Checkout(connection, "await pool.release(connection)", lambda each: each._proxy is not None)
            reference = weakref.ref(connection)  # the pool itself has no weak references
            checkout.pool = lambda: follow(reference(), "_proxy", "_holder", "_pool")
            checkout.on_loop(running_loop())
            _lend(registry, connection, checkout, follow(proxy, "_holder"))

    def terminating(pool: object, *_: object) -> None:
        """`close` waits for ever for a connection that is kept, so fixtures call this, which would hide it."""
        slots = {id(slot): registry.of(follow(slot, "_con")) for slot in follow(pool, "_holders") or ()}
        lent = {key: each for key, each in slots.items() if type(each) is Checkout and each.is_open()}
        if lent and not registry.is_from_product():
            for checkout in lent.values():
                checkout.stranded = True
                registry.remove(checkout.thing())
            stranded.update(lent)

    def releasing(pool: object, args: tuple[Any, ...], kwargs: Any) -> None:
        if stranded and (checkout := stranded.pop(id(follow(next(iter(args), None), "_holder")), None)):
            checkout.closed = True

    registry.classes.on_call(cls, "_acquire", _on_result(acquired))
    registry.classes.on_call(cls, "terminate", terminating)
    registry.classes.on_call(cls, "release", releasing)


# psycopg.


def _watch_psycopg_pool(registry: Registry, cls: type) -> None:
    is_async = inspect.iscoroutinefunction(names.stored(cls, "getconn"))
    prefix = "await " if is_async else ""

    def opening(pool: object, *_: object) -> CallEnded | None:
        """A pool is often made at import and opened later, and only opening it starts its workers."""
        if registry.of(pool) is None:  # unless the user has named its class
            registry.note(pool, resource := Queried(pool, f"{prefix}pool.close()", lambda pool: not pool.closed))
            resource.on_loop(running_loop() if is_async else None)
        return registry.starting_parts(pool)

    def taken(pool: object, connection: object) -> None:
        if follow(connection, "_pool") is pool:
            checkout = Checkout(connection, f"{prefix}pool.putconn(connection)", lambda connection: True)
            checkout.pool = weakref.ref(pool)
            checkout.on_loop(running_loop() if is_async else None)
            _lend(registry, connection, checkout)

    def returning(pool: object, args: tuple[Any, ...], kwargs: Any) -> None:
        registry.closing(args[0] if args else kwargs.get("conn"))

    def watch(each: type) -> None:
        registry.classes.on_call(each, "_start_workers", opening)
        registry.classes.on_call(each, "getconn", on_taken)
        registry.classes.on_call(each, "putconn", returning)
        registry.watch_collection(each)

    on_taken = _on_result(taken)
    registry.classes.with_subclasses(cls, watch)
