"""Recognises the threads and processes that pytest's plugins start for themselves."""

from types import FrameType

from leakguard._cpython.places import RUNNER, USER, module_of, role_of

# A plugin that implements one of these runs the user's tests and fixtures from inside it.
_HOOKS_AROUND_USERS_CODE = ("pytest_fixture_setup", "pytest_pyfunc_call", "pytest_runtest_call")


def is_plugins_own(creator: FrameType) -> bool:
    """Whether the stack, from `creator` out to the hook that pytest called, is a plugin's and not the suite's."""
    modules, adds_cleanup = set(), False
    hook: FrameType | None = None
    frame: FrameType | None = creator
    while frame is not None and module_of(frame).partition(".")[0] != "pluggy":
        if frame.f_code.co_name == "<module>":
            return False  # an import
        if role_of(frame) == USER:
            modules.add(module_of(frame))
            adds_cleanup = adds_cleanup or "add_cleanup" in frame.f_code.co_names
        hook, frame = frame, frame.f_back
    if frame is None or hook is None:
        return False
    name = hook.f_code.co_name
    if role_of(hook) == RUNNER or name in _HOOKS_AROUND_USERS_CODE:  # a test or a fixture
        return all(module.startswith("pytest_") for module in modules) and _is_installed(creator)
    if module_of(hook).rpartition(".")[2] == "conftest":
        # What stops it runs after the verdict, so the pair cannot be judged.
        return not name.startswith("pytest_runtest_") and (adds_cleanup or "pytest_unconfigure" in hook.f_globals)
    return name.startswith("pytest_") or _is_installed(hook)


def _is_installed(frame: FrameType) -> bool:
    return "-packages" in frame.f_code.co_filename
