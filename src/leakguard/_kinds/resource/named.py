"""The classes that the user names in `leakguard_resources`."""

import functools
import importlib.util
import inspect
import re
import sys
import weakref
from pathlib import Path

from leakguard._core.ledger import Watch
from leakguard._cpython.real import running_loop
from leakguard._kinds.resource.classes import has_method, is_compiled
from leakguard._kinds.resource.registry import Registry
from leakguard._kinds.resource.resources import Resource

_CLOSERS = ("aclose", "close", "stop", "shutdown", "__aexit__", "__exit__")


class NamedClasses:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._found: dict[str, bool] = {}  # by name: whether an imported module has it
        self._fresh: list[weakref.ref[type]] = []

    def add(self, name: str) -> None:
        if name not in self._found:
            self._found[name] = False
            self._registry.classes.when_defined(name, functools.partial(self._watch, name), _modules_in(name))

    def check(self, name: str, watch: Watch) -> None:
        if not self._found[name] and not _may_be_imported_later(name, watch.own.root):
            watch.blind.add(f"the resource {name}, since no module that can be imported has such a class")

    def revisit(self) -> None:
        """Patch new subclasses again, since a decorator such as `dataclass` may have added methods to them."""
        while self._fresh:
            if (cls := self._fresh.pop()()) is not None:
                self._registry.watch_member(cls)
                self._watch_closers(cls)

    def _watch(self, name: str, cls: type) -> None:
        self._found[name], blind = True, self._registry.session.patches.blind
        if is_compiled(cls):
            blind(f"the resource {name}, since it is compiled; name a class that wraps it")
        elif not _closers_of(cls):
            blind(f"the resource {name}, since it has none of {', '.join(_CLOSERS)}")
        else:
            self._registry.watch(cls, Resource, _resource)
            self._registry.classes.with_subclasses(cls, self._defined)

    def _defined(self, cls: type) -> None:
        self._watch_closers(cls)
        self._fresh.append(weakref.ref(cls))

    def _watch_closers(self, cls: type) -> None:
        for closer in _closers_of(cls):
            self._registry.classes.on_call(cls, closer, self._registry.closing)


def _closers_of(cls: type) -> dict[str, bool]:
    """Each with whether it is async."""
    present = (name for name in _CLOSERS if has_method(cls, name))
    return {name: inspect.iscoroutinefunction(inspect.getattr_static(cls, name)) for name in present}


def _resource(instance: object) -> Resource:
    closers = _closers_of(cls := type(instance))
    variable = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).strip("_").lower()
    calls = (f"{'await ' * is_async}{variable}.{name}()" for name, is_async in closers.items() if name[0] != "_")
    resource = Resource(instance, next(calls, None))
    if all(closers.values()):  # one that can be closed with no loop may outlive the loop that it was made on
        resource.on_loop(running_loop())
    return resource


def _modules_in(name: str) -> list[str]:
    """Where the module ends in `module.qualname` cannot be told from its spelling, so these are the candidates."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count("."), 0, -1)]


def _may_be_imported_later(name: str, root: str) -> bool:
    """Whether the class could be in a module that exists, and that nobody has imported. It imports nothing."""
    missing = next((module for module in _modules_in(name) if module not in sys.modules), None)
    try:
        if missing is None or importlib.util.find_spec(missing) is not None:
            return missing is not None
    except ImportError:  # what comes before it is no package
        return False
    # pytest puts a folder on the path only as it collects it, which xdist's controller and a partial run do not.
    return "." not in missing and any(path.stem == missing for path in Path(root).rglob(f"{missing}*"))
