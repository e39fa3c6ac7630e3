"""Runs one tool on one workload, and measures the process."""

import os
import re
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tools import LEAKGUARD, Tool
from workloads import Workload

# Bytecode is cached, as on a developer's machine. A fixed hash seed makes instruction counts repeat.
ENVIRONMENT = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}


class Sample(NamedTuple):
    wall: float
    cpu: float
    memory: int
    found: int


class Case:
    def __init__(self, tool: Tool, python: Path, workload: Workload, folder: Path) -> None:
        self.tool, self._folder = tool, folder
        options = workload.options if tool is LEAKGUARD else tool.options
        self._command = [str(python), "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
        folder.mkdir()
        ini = "[pytest]\nasyncio_mode = auto\nasyncio_default_fixture_loop_scope = function\nmarkers = no_leaks\n"
        (folder / "pytest.ini").write_text(ini)
        (folder / "test_it.py").write_text(f"import asyncio, pytest\n{tool.preamble}{workload.source}")
        if workload.exemptions:
            (folder / "exemptions.toml").write_text(workload.exemptions)
        subprocess.run([*self._command, "--collect-only"], cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)

    def time(self, limit: float) -> Sample | None:
        """None if it was cut off."""
        log = self._folder / "output.txt"
        with log.open("w") as output:
            start = time.perf_counter()
            child = subprocess.Popen(self._command, cwd=self._folder, env=ENVIRONMENT, stdout=output, stderr=output)
            cut_off = threading.Timer(limit, child.kill)
            cut_off.start()
            _, status, usage = os.wait4(child.pid, 0)
            wall = time.perf_counter() - start
            cut_off.cancel()
        child.returncode = os.waitstatus_to_exitcode(status)
        if wall >= limit:
            return None
        if child.returncode not in (0, 1):
            raise RuntimeError(f"{self.tool.name} exited with {child.returncode}:\n{log.read_text()[-2000:]}")
        return Sample(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, self.tool.found(log))

    def count_instructions(self) -> int:
        command = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null", *self._command]
        done = subprocess.run(command, cwd=self._folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        return int(re.findall(r"I +refs: +([\d,]+)", done.stderr)[-1].replace(",", ""))
