"""Our tests use leakguard as people do: they write a small project, and run it in a process of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# A background job, as in CI, starts with SIGINT ignored, and the processes that our tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

HUNG_AFTER = 90
PRELUDE = """\
import asyncio, concurrent.futures, gc, multiprocessing, os, subprocess, sys, threading, time
import pytest
from workers import *
"""
# What Python needs in order to start. Others, such as CI and FORCE_COLOR, change what a run prints.
INHERITED = (
    *("PATH", "HOME", "TMPDIR", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"),
)


def plain_environment():
    return {name: os.environ[name] for name in INHERITED if name in os.environ} | {"COLUMNS": "80"}


class Result:
    def __init__(self, status, output, folder):
        self.status, self.output = status, output
        report, junit = folder / "report.json", folder / "junit.xml"
        self.report = json.loads(report.read_text()) if report.is_file() else None
        self.cases = list(ElementTree.parse(junit).iter("testcase")) if junit.is_file() else []

    def __repr__(self):
        return f"<exit status {self.status}>"

    @property
    def leaks(self):
        return self.report["leaks"]

    @property
    def blamed(self):
        """Each leak's test and function, without their modules."""
        return sorted(
            ((leak["test"] or "").rpartition("::")[2], leak["function"].partition(".")[2]) for leak in self.leaks
        )

    @property
    def statuses(self):
        return [entry["status"] for entry in self.report["exemptions"]]

    def marked(self, mark):
        return sorted(case.get("name") for case in self.cases if case.find(mark) is not None)

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]


class Project:
    def __init__(self, root):
        self.root = root
        shutil.copy(Path(__file__).parent / "support" / "workers.py", root)
        self.write("pytest.ini", "[pytest]\nasyncio_mode = auto\npythonpath = .\n")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Python would trust the bytecode of a file that changes within a second and keeps its size.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def tests(self, text, name="test_it.py"):
        return self.write(name, PRELUDE + textwrap.dedent(text))

    def start(self, *arguments, env=None, cwd="."):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.root / cwd,
            env={**plain_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def finish(self, child, typed=""):
        """Read to the end of the output, as `pytest | tail` does, and then end whatever the run leaked."""
        with child:
            try:
                output, _ = child.communicate(typed, timeout=HUNG_AFTER)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        print(output)  # pytest shows it if the test fails
        return Result(child.returncode, output, self.root)

    def python(self, *arguments, typed="", **options):
        for old in ("report.json", "junit.xml"):
            (self.root / old).unlink(missing_ok=True)
        return self.finish(self.start(*arguments, **options), typed)

    def pytest_arguments(self, *arguments):
        reports = [f"--leakguard-json={self.root}/report.json", f"--junitxml={self.root}/junit.xml"]
        xdist = ["-p", "xdist"] if "-n" in arguments else []
        return ["-m", "pytest", "-p", "leakguard", "-p", "asyncio", *xdist, *reports, *arguments]

    def run(self, *arguments, **options):
        result = self.python(*self.pytest_arguments(*arguments), **options)
        assert "INTERNALERROR" not in result.output, result
        return result

    def cli(self, *arguments, **options):
        return self.python("-m", "leakguard", *arguments, **options)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def environment():
    """For a process that a test starts without `project`."""
    return plain_environment()
