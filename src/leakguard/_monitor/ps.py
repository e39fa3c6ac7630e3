"""`leakguard ps`: finds monitored processes, and reads them."""

import contextlib
import json
import os
from collections.abc import Iterable

import psutil

from leakguard._model import InputError
from leakguard._monitor import document, endpoint, page, text
from leakguard._monitor.site import Process
from leakguard._report.words import plain

_TIMEOUT = 20.0


def ps(pid: int | None, form: str, *, verbose: bool) -> tuple[Iterable[str], int]:
    """The lines to print, and the exit status."""
    if not endpoint.IS_SUPPORTED:
        raise InputError("ps needs Unix sockets, which this system lacks")
    if pid is None:
        return _list(form)
    if (process := read(pid)) is None:
        raise InputError(f"process {pid} is not monitored; start it with `leakguard run --monitor`, or use a Monitor")
    lines: Iterable[str]
    if form == "text":
        lines = text.report(process, verbose=verbose)
    else:
        lines = [page.page(process) if form == "html" else json.dumps(document.as_data(process), indent=2)]
    return lines, int(bool(process.findings))


def read(pid: int) -> Process | None:
    """None if it is not monitored. Of several monitors in it, the one with the most findings speaks."""
    try:
        answers = [endpoint.read(address, _TIMEOUT) for address in endpoint.addresses(psutil.Process(pid))]
        return max(map(document.parse, answers), key=lambda process: len(process.findings), default=None)
    except (psutil.NoSuchProcess, OverflowError):
        raise InputError(f"process {pid} is not monitored: there is no such process") from None
    except (psutil.AccessDenied, PermissionError):
        raise InputError(f"process {pid} is another user's; run ps as that user") from None
    except TimeoutError:
        cause = "it may be stopped, or in a call that holds the interpreter"
        raise InputError(f"process {pid} did not answer in {_TIMEOUT:.0f} s: {cause}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"process {pid} gave no answer that can be read: {error}") from None


def _list(form: str) -> tuple[Iterable[str], int]:
    if form == "html":
        raise InputError("--format html needs a PID; `leakguard ps` lists them")
    processes: list[Process] = []
    unread = []
    for pid in filter(_is_monitored, psutil.pids()):
        try:
            processes += filter(None, [read(pid)])
        except InputError as error:
            unread += [str(error)] if _is_monitored(pid) else []
    if form == "json":
        data = {"version": document.VERSION, "processes": [*map(document.as_data, processes)], "unread": unread}
        lines = [json.dumps(data, indent=2)]
    elif processes or unread:
        lines = [*text.listing(processes), *(f"leakguard: {plain(cause)}" for cause in unread)]
    else:
        lines = ["leakguard: this user has no monitored process"]
    return lines, int(any(process.findings for process in processes))


def _is_monitored(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.uids().effective == os.geteuid() and bool(endpoint.addresses(process))
    return False
