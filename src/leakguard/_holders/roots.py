"""The names that a walk starts from, and the modules whose holdings are nobody's leak."""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from leakguard._cpython.names import code_of, is_a, is_coroutine, module_of_file
from leakguard._cpython.places import USER, role, spell
from leakguard._holders import hooks


class Root(NamedTuple):
    name: str
    thing: object


def _package(module: str) -> str:
    return module.partition(".")[0]


def is_tooling(module: str) -> bool:
    return _package(module) in hooks.TOOLS


def is_ours(module: str) -> bool:
    return _package(module) == "leakguard" and not module.startswith(("leakguard.samples", "leakguard.service"))


def loaded_modules(wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's name and namespace, in the order in which their imports ended.

    So an object that several modules import is met first in the module that made it.
    """
    for name, module in sys.modules.copy().items():
        if type(name) is str and wanted(name) and is_a(module, types.ModuleType):
            yield name, hooks.namespace_of(module)


def modules_in(holds: Callable[[str], bool]) -> frozenset[str]:
    """The names of the loaded modules for whose file `holds` is true. Python may be installed inside the project."""
    files = ((name, namespace.get("__file__")) for name, namespace in loaded_modules())
    return frozenset(name for name, file in files if type(file) is str and holds(file) and not _is_standard(name, file))


def _is_standard(module: str, file: str) -> bool:
    return _package(module) in sys.stdlib_module_names and role(file, module) != USER


def module_roots(wanted: Callable[[str], bool]) -> Iterator[Root]:
    """The global variables of the modules whose names are `wanted`."""
    for module, namespace in loaded_modules(wanted):
        if not is_ours(module):
            for name, thing in namespace.copy().items():
                # pytest's rewritten asserts keep their values under names that begin with `@`.
                if id(type(thing)) not in hooks.ATOMS and type(name) is str and not name.startswith(("__", "@")):
                    yield Root(f"{module}.{name}", thing)


def unset_globals(wanted: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The global variables that are None, each as its full name, its module's namespace and its key there."""
    for module, namespace in loaded_modules(wanted):
        unset = (name for name, thing in namespace.copy().items() if thing is None and type(name) is str)
        yield from ((f"{module}.{name}", namespace, name) for name in unset if not name.startswith(("__", "@")))


def is_library(module: str) -> bool:
    """For a module that is not own code: whether what it holds can be a leak."""
    package = _package(module)
    is_exempt = package in hooks.BOOKKEEPING or package in hooks.SCHEDULERS
    return not (is_exempt or is_tooling(module) or package.startswith("pytest_"))


def coroutine_roots(coroutines: Iterable[object]) -> Iterator[Root]:
    """Each is named after its function, so a variable of one reads as `app.main.<locals>.service`."""
    for coroutine in filter(is_coroutine, coroutines):
        code = code_of(coroutine)
        yield Root(spell(module_of_file(code.co_filename), code.co_qualname), coroutine)
