"""Runs a script, module or console script in this process, as the `python` command would."""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import shutil
import sys
import sysconfig
import zipfile
from types import CodeType, ModuleType, TracebackType

from leakguard._frontends.launch import hooks
from leakguard._model import InputError


class Launcher:
    """Make it before anything is watched. Raises `InputError` at once if there is no such script."""

    def __init__(self, command: list[str], *, is_module: bool) -> None:
        self._name, *self._arguments = command
        self._script = None if is_module else _find_script(self._name)
        # Frames are classified by their module's name, so this keeps the launcher's script from counting as the user's.
        sys.modules["__main__"].__name__ = "leakguard.__main__"

    def run(self) -> None:
        """Raises whatever the program does. Its module remains `__main__`, for its threads and `atexit` hooks."""
        main = _replace_main()
        if self._script is None:
            sys.argv = ["-m", *self._arguments]
            _set_first_path(os.getcwd())
            self._run_module(self._name)
            return
        sys.argv, path = [self._script, *self._arguments], os.path.join(os.getcwd(), self._script)
        if os.path.isdir(path) or zipfile.is_zipfile(path):
            _set_first_path(path, even_if_safe=True)
            self._run_module("__main__")
        else:
            _set_first_path(os.path.dirname(os.path.realpath(path)))
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(self._compile(path), vars(main))

    def _run_module(self, name: str) -> None:
        try:
            hooks.run_module(name, self._script is None)
        except SystemExit as request:
            if (cause := hooks.why_not_run(request)) is not None:
                raise CannotRun(f"cannot run {self._name}: {cause}") from None
            raise

    def _compile(self, path: str) -> CodeType:
        try:
            with io.open_code(path) as file:
                source = file.read()
        except OSError as error:
            raise CannotRun(f"cannot run {self._name}: {error.strerror}") from None
        return pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True)


class CannotRun(InputError):
    """Unlike any other `InputError` from `Launcher.run`, this one is not the program's own."""


def programs_part(trace: TracebackType | None) -> TracebackType | None:
    """A traceback without the outer frames that launched the program."""
    while trace is not None and str(trace.tb_frame.f_globals.get("__name__")).startswith("leakguard._"):
        trace = trace.tb_next
    return trace


def hide_launcher_from_next_traceback() -> None:
    """For an exception that is left to Python, which prints it and picks the exit status or signal."""
    hook = sys.excepthook

    def report(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook, ours = hook, trace
        while ours is not None and ours.tb_frame.f_code is not Launcher.run.__code__:
            ours = ours.tb_next
        trace = programs_part(ours or trace)
        hook(cls, error.with_traceback(trace), trace)

    sys.excepthook = report


def _replace_main() -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return main


def _set_first_path(path: str, *, even_if_safe: bool = False) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = path
    elif even_if_safe:
        sys.path.insert(0, path)


def _find_script(name: str) -> str:
    """A path, or else a console script: on PATH, or beside this Python."""
    is_folder = os.path.isdir(name)
    if os.path.exists(os.path.join(name, "__main__.py") if is_folder else name):
        return name
    found = [path for folders in (None, sysconfig.get_path("scripts")) if (path := shutil.which(name, path=folders))]
    if script := next(filter(_is_python, found), None):
        return script
    if found:
        raise InputError(f"{name}: {found[0]} is not a Python script; give the script's path, or -m and its module")
    raise InputError(f"{name}: {'the folder has no __main__.py' if is_folder else 'no such script, here or on PATH'}")


def _is_python(path: str) -> bool:
    """pip starts a script with two lines for `sh` if Python's path is long, and makes it a zip file on Windows."""
    try:
        with open(path, "rb") as file:
            first, second = file.readline(4096), file.readline(4096)
    except OSError:
        return False
    has_shebang = first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))
    return has_shebang or zipfile.is_zipfile(path)
