"""How Python runs a module as `__main__`. The public `runpy.run_module` puts the old `__main__` back afterwards."""

import runpy
from collections.abc import Callable

run_module: Callable[[str, bool], object] = vars(runpy)["_run_module_as_main"]  # the name, and whether to set argv[0]


def why_not_run(request: SystemExit) -> BaseException | None:
    """The cause, if `run_module` exits because it found nothing to run."""
    return request.__context__ if type(request.__context__) is vars(runpy)["_Error"] else None
