"""Runs the faulty service under the monitor, loads it, and shows `leakguard ps`. Then the same for the fixed one.

python demo.py [--interval SECONDS] [--page FILE.html]
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from load import load

LEAKGUARD = [sys.executable, "-m", "leakguard"]


def ps(pid, *options):
    return subprocess.run([*LEAKGUARD, "ps", str(pid), *options], stdout=subprocess.PIPE, text=True, check=False).stdout


def watch(app, interval, page=None):
    """The verdicts on `app` after a little more than one window of samples under load."""
    command = ["run", "--monitor", "--interval", str(interval), "-m", "uvicorn", app]
    print(f"\n$ leakguard {' '.join(command)}", flush=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, fd = listener.getsockname()[1], listener.fileno()
        server = subprocess.Popen(
            [*LEAKGUARD, *command, "--fd", str(fd), "--log-level", "warning"],
            cwd=Path(__file__).parent,
            pass_fds=[fd],
            stderr=subprocess.DEVNULL,  # it logs what `ps` shows below
        )
    try:
        load(port, 0)  # returns once the service is up
        seen = json.loads(ps(server.pid, "--format", "json"))
        samples, end = seen["samples"] + 40, time.monotonic() + 60
        with subprocess.Popen([sys.executable, Path(__file__).with_name("load.py"), str(port), "60"]) as client:
            try:
                while seen["samples"] < samples and time.monotonic() < end:
                    time.sleep((samples - seen["samples"]) * interval + 0.5)
                    seen = json.loads(ps(server.pid, "--format", "json"))
                load(port, 0, ["/report"])
                report = ps(server.pid)
                print(f"$ leakguard ps {server.pid}\n{report}", end="", flush=True)
                if page:
                    page.write_text(ps(server.pid, "--format", "html"))
                    print(f"The same as a page: {page}")
            finally:
                client.terminate()
    finally:
        server.terminate()
        server.wait()
    return re.findall(r"^(\w+): \d+ \w+ of ", report, re.MULTILINE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", type=float, default=0.2, help="seconds between samples")
    parser.add_argument("--page", type=Path, help="write the faulty service's page there")
    options = parser.parse_args()
    found = watch("app:app", options.interval, options.page), watch("fixed:app", options.interval)
    expected = ["blocked", "stuck", "growing", "died"], []
    sys.exit(0 if found == expected else f"expected {expected}, but got {found}")
