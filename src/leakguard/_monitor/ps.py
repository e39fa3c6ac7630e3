"""`leakguard ps`: finds monitored processes, and reads them."""

import json
from collections.abc import Iterable

import psutil

from leakguard._model import InputError
from leakguard._monitor import document, endpoint, page, text
from leakguard._monitor.site import Overview
from leakguard._report.words import plain

_TIMEOUT = 20.0


def ps(pid: int | None, form: str, *, verbose: bool) -> tuple[Iterable[str], int]:
    """The lines to print, and the exit status."""
    if not endpoint.IS_SUPPORTED:
        raise InputError("ps needs Unix sockets, which this system lacks")
    if pid is None:
        return _list(form)
    if (overview := read(pid)) is None:
        raise InputError(f"process {pid} is not monitored; start it with `leakguard run --monitor`, or use a Monitor")
    lines: Iterable[str]
    if form == "text":
        lines = text.report(overview, verbose=verbose)
    else:
        lines = [page.page(overview) if form == "html" else json.dumps(document.as_data(overview), indent=2)]
    return lines, int(bool(overview.findings))


class _NotOurs(InputError):
    """The process has ended or is another user's, so the list of processes leaves it out in silence."""


def read(pid: int) -> Overview | None:
    """None if it is not monitored. Of several monitors in it, the one with the most findings is shown."""
    try:
        psutil.Process(pid)
        answers = endpoint.read(pid, endpoint.FRESH, _TIMEOUT)
        return max(map(document.parse, answers), key=lambda overview: len(overview.findings), default=None)
    except (psutil.NoSuchProcess, OverflowError):
        raise _NotOurs(f"process {pid} is not monitored: there is no such process") from None
    except (psutil.AccessDenied, PermissionError):
        raise _NotOurs(f"process {pid} is another user's; run ps as that user, or as root") from None
    except TimeoutError:
        cause = "it may be stopped, or in a compiled call that holds the GIL"
        raise InputError(f"process {pid} did not answer in {_TIMEOUT:.0f} s: {cause}") from None
    except (OSError, ValueError) as error:
        refusal = InputError if psutil.pid_exists(pid) else _NotOurs
        raise refusal(f"process {pid} gave no answer that can be read: {error}") from None


def _list(form: str) -> tuple[Iterable[str], int]:
    if form == "html":
        raise InputError("--format html needs a PID; `leakguard ps` lists them")
    overviews: list[Overview] = []
    unread = []
    for pid in psutil.pids():
        try:
            overviews += filter(None, [read(pid)])
        except _NotOurs:
            continue
        except InputError as error:
            unread.append(str(error))
    if form == "json":
        data = {"version": document.VERSION, "processes": [*map(document.as_data, overviews)], "unread": unread}
        lines = [json.dumps(data, indent=2)]
    elif overviews or unread:
        lines = [*text.listing(overviews), *(f"leakguard: {plain(cause)}" for cause in unread)]
    else:
        lines = ["leakguard: this user has no monitored process"]
    return lines, int(any(overview.findings for overview in overviews))
