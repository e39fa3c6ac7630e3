"""Recognises the threads and processes that pytest's plugins start for themselves."""

from types import CodeType, FrameType, FunctionType
from typing import Any

from leakguard._cpython.places import RUNNER, USER, module_of, role_of

# A plugin that implements one of these runs the user's tests and fixtures from inside it.
_HOOKS_AROUND_USERS_CODE = ("pytest_fixture_setup", "pytest_pyfunc_call", "pytest_runtest_call")


def is_plugins_own(creator: FrameType) -> bool:
    """Whether the stack, from `creator` out to the hook that pytest called, is a plugin's and not the suite's."""
    modules = set()
    hook: FrameType | None = None
    frame: FrameType | None = creator
    while frame is not None and module_of(frame).partition(".")[0] != "pluggy":
        if frame.f_code.co_name == "<module>":
            return False  # an import
        if role_of(frame) == USER:
            modules.add(module_of(frame))
        hook, frame = frame, frame.f_back
    if frame is None or hook is None:
        return False
    name = hook.f_code.co_name
    if role_of(hook) == RUNNER or name in _HOOKS_AROUND_USERS_CODE:  # a test or a fixture
        return all(module.startswith("pytest_") for module in modules) and _is_installed(creator)
    if module_of(hook).rpartition(".")[2] == "conftest":
        # What stops it runs after the verdict, so the pair cannot be judged.
        return not name.startswith("pytest_runtest_") and _is_undone_at_the_end(hook)
    return name.startswith("pytest_") or _is_installed(hook)


def _is_undone_at_the_end(hook: FrameType) -> bool:
    """Whether a conftest's hook adds a cleanup, or has a `pytest_unconfigure` that uses one of the same names."""
    used, counterpart = _names_used(hook.f_code, hook.f_globals), hook.f_globals.get("pytest_unconfigure")
    if type(counterpart) is not FunctionType:
        return "add_cleanup" in used
    undone = _names_used(counterpart.__code__, hook.f_globals)
    return hook.f_code.co_name == "pytest_configure" or not used.isdisjoint({"add_cleanup", *undone})


def _names_used(code: CodeType, module: dict[str, Any]) -> set[str]:
    """In the code, and in the functions that it calls by name."""
    helpers = [each.__code__ for each in map(module.get, code.co_names) if type(each) is FunctionType]
    return {name for each in (code, *helpers) for name in each.co_names}


def _is_installed(frame: FrameType) -> bool:
    return "-packages" in frame.f_code.co_filename
