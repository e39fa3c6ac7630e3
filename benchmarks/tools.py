"""The tools that the benchmark compares, each in a virtual environment that holds no other."""

import re
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STACK = ["pytest", "pytest-asyncio", "anyio", "trio", "uvloop"]


class Tool(NamedTuple):
    name: str
    requirement: str | None = None
    options: tuple[str, ...] = ()
    preamble: str = ""  # goes at the top of the test file
    counts: str | None = None  # finds the numbers of leaks in its output

    def install(self) -> Path:
        """Returns its Python."""
        label = "leakguard" if self.name == "leakguard" else self.requirement or "plain"
        folder = ROOT / ".venv-benchmarks" / f"{sys.version_info.major}.{sys.version_info.minor}-{label}"
        python = folder / "bin" / "python"
        pip = [str(python), "-m", "pip", "install", "--quiet"]
        if not (folder / "installed").exists():
            venv.create(folder, with_pip=True, symlinks=True)
            subprocess.run([*pip, *STACK, *filter(None, [self.requirement])], check=True)
            (folder / "installed").touch()
        elif self.name == "leakguard":
            subprocess.run([*pip, "--force-reinstall", "--no-deps", str(ROOT)], check=True)
        return python

    def found(self, log: Path) -> int:
        """Reads line by line: a child's peak memory starts at ours, and a peer's log can be huge."""
        with log.open() as lines:
            numbers = [number for line in lines for number in re.findall(self.counts, line)] if self.counts else []
        return sum(int(number.replace(",", "")) for number in numbers)


def _pyleak(name: str, tracking: bool) -> Tool:
    # Tasks only: its thread check sleeps in every test, and its check for blocking is another job.
    marker = f"no_leaks(threads=False, blocking=False, enable_task_creation_tracking={tracking})"
    return Tool(
        name, "pyleak", (), f"pytestmark = pytest.mark.{marker}\n", r"^ *\| Detected (\d+) leaked asyncio tasks"
    )


PLAIN = Tool("plain pytest")
LEAKGUARD = Tool("leakguard", str(ROOT), counts=r"^leakguard: (?:no new leaks, )?([\d,]+) (?:leaks?$|exempt)")
PEERS = [
    _pyleak("pyleak", tracking=False),
    _pyleak("pyleak, tracking", tracking=True),
    Tool("pytest-threadleak", "pytest-threadleak", ("--threadleak",), counts=r"(\d+) failed"),
]
