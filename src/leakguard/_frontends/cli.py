"""The `leakguard` command: report, prune, run and ps."""

import argparse
import functools
import os
import posixpath
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from leakguard import _values as values
from leakguard._exempt.file import DEFAULT_NAME, Exemptions, relative
from leakguard._exempt.merge import merge
from leakguard._frontends import launch, outputs
from leakguard._model import DEFAULT_KINDS, InputError, Options, Record, Rules, Verdict
from leakguard._report import github, json, markdown, terminal
from leakguard._report.words import plain

BAD_INPUT = 4


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(BAD_INPUT, f"{self.prog}: {message}\n")


def _parser() -> _Parser:
    parser = _Parser(prog="leakguard", epilog="exit status: 0 clean, 1 leaks, 4 bad input")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report = commands.add_parser("report", help="merge the JSON reports of a sharded run, and judge them as one")
    prune = commands.add_parser("prune", help="prune the exemption file from the JSON reports of a sharded run")
    run = commands.add_parser(
        "run",
        help="run a Python program, and report what it leaves running; or monitor it",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    for command, handler in ((report, _report), (prune, _prune), (run, _run)):
        command.set_defaults(handler=handler)
        command.add_argument("--exemptions", type=Path, metavar="PATH", help=f"default: {DEFAULT_NAME}, if it is there")
        command.add_argument("-v", "--verbose", action="store_true", help="show every group, with whole stacks")
    for command in (report, prune):
        command.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    report.add_argument("--strict", action="store_true", help="outdated exemptions and incomplete runs fail too")
    report.add_argument("--format", choices=("text", "markdown", "json"), default="text")
    run.add_argument("--json", type=Path, metavar="PATH", help="write the JSON report there")
    run.add_argument("--grace", metavar="SECONDS", help="the longest wait for suspects")
    run.add_argument("--kinds", metavar="LIST", help="default, all, or any kinds by name")
    run.add_argument("--blocking", metavar="SECONDS", help="how long a step may hold a loop")
    run.add_argument("--resources", default=(), metavar="LIST", help="more classes to watch, as module.qualname")
    run.add_argument("--monitor", action="store_true", help="only watch it as it runs, with no verdict at its end")
    run.add_argument("--interval", metavar="SECONDS", help="between the monitor's samples; default: 10")
    run.add_argument("--window", metavar="SAMPLES", help="over which the monitor judges growth; default: 30")
    run.add_argument("--metrics", metavar="[HOST:]PORT", help="serve the monitor's metrics; default host: 127.0.0.1")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="the module to run, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the file or console script to run, and its arguments")
    ps = commands.add_parser("ps", help="show a monitored process's sites and verdicts, or list such processes")
    ps.set_defaults(handler=_ps)
    ps.add_argument("pid", nargs="?", metavar="PID")
    ps.add_argument("--format", choices=("text", "json", "html"), default="text")
    ps.add_argument("-v", "--verbose", action="store_true", help="show every site, and whole stacks")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    try:
        # First, so that a refused run leaves no earlier report.
        if getattr(options, "json", None) and not options.monitor:
            outputs.claim_json(options.json.absolute(), options.exemptions or Path(DEFAULT_NAME))
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        outcome: int | Callable[[], int] = options.handler(options)
    except InputError as error:
        return _refuse(error)
    # A monitored program runs outside the `try`, since even an `InputError` that it raises is its own.
    return outcome() if callable(outcome) else outcome


def _refuse(error: InputError) -> int:
    _print([f"leakguard: {plain(str(error))}"], sys.stderr)
    return BAD_INPUT


def _merged(reports: list[Path]) -> Record:
    return merge([json.read(path, path.as_posix() if reports[1:] else None) for path in reports])


def _report(options: argparse.Namespace) -> int:
    record = _merged(options.reports)
    verdict = _exemptions(options.exemptions, record).decide(record, Rules(strict=options.strict))
    if options.format == "json":
        sys.stdout.write(json.dumps(verdict.record, verdict.standings))
    elif options.format == "markdown":
        _print([markdown.report(verdict)], sys.stdout)
    else:
        _print_text(verdict, options, Path.cwd(), sys.stdout)
    return int(verdict.failed)


def _prune(options: argparse.Namespace) -> int:
    record = _merged(options.reports)
    exemptions = _exemptions(options.exemptions, record, required=True)
    verdict, changes = exemptions.update("prune", exemptions.decide(record, Rules()))
    _print(map(plain, changes), sys.stdout)
    _print_text(verdict, options, Path.cwd(), sys.stdout)
    return int(verdict.failed)


def _run(options: argparse.Namespace) -> int | Callable[[], int]:
    command = [*(options.module or ()), *options.script]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise InputError("run needs a script, or -m and a module")
    for name in ("json", "grace", "kinds") if options.monitor else ():
        if getattr(options, name) is not None:
            raise InputError(f"--{name} is for the verdict at the program's end, which --monitor does not give")
    for name in () if options.monitor else ("interval", "window", "metrics"):
        if getattr(options, name) is not None:
            raise InputError(f"--{name} needs --monitor")
    launcher = launch.Launcher(command, is_module=options.module is not None)
    if not options.monitor:
        return _judge(launcher, options)
    _start_monitor(options)
    return functools.partial(_run_unjudged, launcher)


def _judge(launcher: launch.Launcher, options: argparse.Namespace) -> int:
    from leakguard._frontends.program import Program

    kinds = values.kinds("--kinds", DEFAULT_KINDS if options.kinds is None else options.kinds)
    grace = None if options.grace is None else values.seconds("--grace", options.grace)
    watching = Options(resources=values.classes("--resources", options.resources))
    if options.blocking is not None:
        watching = watching._replace(blocking=values.threshold("--blocking", options.blocking))
        kinds |= {"blocking"}
    if watching.resources:
        kinds |= {"resource"}
    # The program may change the working folder and the streams.
    root, stream, report = Path.cwd(), sys.stderr, options.json and options.json.absolute()
    exemptions = _exemptions(options.exemptions, Record())
    program = Program(launcher, kinds=kinds, grace=grace, options=watching)
    verdict = exemptions.decide(merge([program.record]), Rules())
    _print_text(verdict, options, root, stream)
    if report:
        outputs.write_json(report, verdict)
    return BAD_INPUT if program.record.blind else program.status or int(verdict.failed)


def _start_monitor(options: argparse.Namespace) -> None:
    from leakguard._monitor.monitor import ProgramsMonitor

    checks = {"interval": values.threshold, "blocking": values.threshold, "window": values.whole_number}
    given = {name: value for name in checks if (value := getattr(options, name)) is not None}
    settings: dict[str, Any] = {name: checks[name](f"--{name}", value) for name, value in given.items()}
    address = None if options.metrics is None else _address("--metrics", options.metrics)
    resources = values.classes("--resources", options.resources)
    monitor = ProgramsMonitor(**settings, resources=resources, exemptions=options.exemptions)
    monitor.start()
    try:
        if address is not None:
            monitor.serve_metrics(address)
    except (OSError, TypeError) as error:  # the second is for a host that cannot be encoded
        monitor.stop()
        raise InputError(f"--metrics: cannot listen on {options.metrics}: {error}") from None


def _address(name: str, value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise InputError(f"{name}: {value!r} is not PORT or HOST:PORT, with a port from 1 to 65535")
    return host.removeprefix("[").removesuffix("]") or "127.0.0.1", int(port)


def _run_unjudged(launcher: launch.Launcher) -> int:
    """Python itself deals with the program's exception or exit request, and waits for its threads."""
    try:
        launcher.run()
    except launch.CannotRun as error:
        return _refuse(error)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            launch.hide_launcher_from_next_traceback()
        raise
    return 0


def _ps(options: argparse.Namespace) -> int:
    from leakguard._monitor.ps import ps

    pid = None if options.pid is None else values.whole_number("PID", options.pid)
    lines, status = ps(pid, options.format, verbose=options.verbose)
    _print(lines, sys.stdout)
    return status


def _exemptions(named: Path | None, record: Record, *, required: bool = False) -> Exemptions:
    """Entries' paths start from the file and tests' from pytest's rootdir, so work out how the two lie."""
    used = record.exemptions_file
    path = named or Path(used if used is not None and os.path.exists(used) else DEFAULT_NAME)
    if used is not None and used != DEFAULT_NAME and path.name == posixpath.basename(used):
        folder = posixpath.dirname(used)
    else:
        # Either the working folder is the rootdir, or the file lies in it. The tests' files tell which.
        is_root = any(os.path.exists(file) for file in record.files)
        folder = relative(path.absolute().parent, Path.cwd()) if is_root else "."
    inside = not folder.startswith("..") or folder == posixpath.dirname(used or "")
    return Exemptions(path, folder if folder and inside else ".", required=required or named is not None)


def _print_text(verdict: Verdict, options: argparse.Namespace, root: Path, stream: TextIO) -> None:
    colour = stream.isatty() and not os.environ.get("NO_COLOR")
    report = terminal.report(verdict, verbose=options.verbose, with_hangs=True)
    lines = [line.coloured if colour else line.text for line in report]
    _print([*lines, *github.annotations(verdict, root, os.environ)], stream)


def _print(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write("".join(f"{line}\n" for line in lines).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
