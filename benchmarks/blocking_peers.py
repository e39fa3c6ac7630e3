"""Runs leakguard, pyleak and blockbuster on the same blocked and unblocked loops, and prints a Markdown table.

Each case runs in a process of its own, as one task on asyncio and on uvloop, with a limit of 0.1 s. A tool names the
line if its report holds the number of the line marked `# here`. It needs POSIX.
"""

import argparse
import re
import subprocess
import tempfile
import textwrap
from pathlib import Path

from measure import ENVIRONMENT
from run import row
from tools import LEAKGUARD, Tool

BLOCKS = {
    "`time.sleep`": "time.sleep(0.3)  # here",
    "a synchronous socket read": """
        ours, theirs = socket.socketpair()
        threading.Timer(0.3, theirs.send, [b"x"]).start()
        ours.recv(1)  # here
    """,
    "`subprocess.run`": "subprocess.run(['sleep', '0.3'])  # here",
    "a loop in Python": "while time.thread_time() < START + 0.3: sum(range(10_000))  # here",
    "a C call that releases the GIL": "hashlib.pbkdf2_hmac('sha256', b'a', b'b', 2_000_000)  # here",
    "a C call that holds the GIL": "re.match('(a+)+b', 'a' * 23)  # here",
    "work that logs every millisecond": """
        with open(os.devnull, "w", buffering=1) as log:
            while time.thread_time() < START + 0.3: print(sum(range(50_000)), file=log)  # here
    """,
    "many short SQLite queries": """
        database = sqlite3.connect(":memory:")
        while time.thread_time() < START + 0.3: database.execute("select 1").fetchall()  # here
    """,
    "a loop around `uuid.uuid4`": "while time.thread_time() < START + 0.3: uuid.uuid4()  # here",
}
NO_BLOCKS = {
    "a sleep in a thread": "await asyncio.to_thread(time.sleep, 0.3)",
    "a read of a small file": "open(__file__).read()",
    "300 tasks that each work for 1 ms": "await asyncio.gather(*[work(0.001) for _ in range(300)])",
    "a slow import": "import slow",
    "a long garbage collection": "gc.collect()",
    "a stopped process": """
        child = await asyncio.create_subprocess_shell(f"kill -STOP {os.getpid()}; sleep 0.3; kill -CONT {os.getpid()}")
        await child.wait()
    """,
}
CHECKS = {
    LEAKGUARD: "with leakguard.no_leaks(kinds=['blocking'])",
    Tool("pyleak", "pyleak"): "async with pyleak.no_event_loop_blocking(action='raise', threshold=0.1)",
    Tool("blockbuster", "blockbuster"): "with blockbuster.blockbuster_ctx()",
}
PROGRAM = """\
import asyncio, gc, hashlib, os, re, socket, sqlite3, subprocess, threading, time, traceback, uuid
import uvloop, {tool}

async def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

async def case():
    START = time.thread_time()
{case}

async def main():
    {check}:
        await asyncio.sleep(0.1)
        await asyncio.create_task(case())
        await asyncio.sleep(0.1)

heap = [[] for _ in range({heap})]
try:
    {loop}.run(main())
except Exception as error:
    if not type(error).__module__.startswith("{tool}"):
        raise
    print("REPORTED", *traceback.format_exception(error), flush=True)
os._exit(0)  # Python can crash as it shuts down after blockbuster
"""


def outcome(tool: Tool, python: Path, case: str, loop: str) -> str:
    """One of `silent`, `reported` and `named`."""
    body = textwrap.indent(textwrap.dedent(case).strip(), "    ")
    heap = 5_000_000 if "gc." in case else 0
    program = PROGRAM.format(tool=tool.name, check=CHECKS[tool], case=body, loop=loop, heap=heap)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.py").write_text(program)
        Path(folder, "slow.py").write_text("import time\ntime.sleep(0.3)\n")
        done = subprocess.run([python, "case.py"], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool.name} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    if "REPORTED" not in done.stdout:
        return "silent"
    line = program.partition("# here")[0].count("\n") + 1
    return "named" if re.search(rf'case\.py(?::|", line ){line}\b', done.stdout) else "reported"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="runs of each case on each loop")
    loops = ["asyncio", "uvloop"] * parser.parse_args().rounds
    pythons = {tool: tool.install() for tool in CHECKS}
    for title, cases in (("blocks: reported (with the line)", BLOCKS), ("no blocks: reported", NO_BLOCKS)):
        row(f"{title}, of {len(loops)} runs", *(tool.name for tool in CHECKS))
        row(*["---"] * (1 + len(CHECKS)))
        for name, case in cases.items():
            cells = []
            for tool, python in pythons.items():
                outcomes = [outcome(tool, python, case, loop) for loop in loops]
                reported = len(loops) - outcomes.count("silent")
                cells.append(f"{reported} ({outcomes.count('named')})" if cases is BLOCKS else str(reported))
            row(name, *cells)
        print()


if __name__ == "__main__":
    main()
