"""`leakguard run --monitor` and `leakguard ps`, on real processes."""

import contextlib
import html.parser
import json
import os
import re
import socket
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from leakguard._monitor import endpoint, ps

NASTY = "<script>alert(1)</script>\x1b[2J\n::error::\"'\udc80"
PROVES = not sysconfig.get_config_var("Py_GIL_DISABLED")
LEAKS = """
import asyncio, multiprocessing, os, sys, time

tasks = []

async def poll():
    await asyncio.sleep(1000)

async def read():
    await asyncio.Queue().get()

async def leak(*functions):
    for _ in range(80):
        tasks.extend(asyncio.create_task(function()) for function in functions)
        await asyncio.sleep(0.005)

async def serve(*functions):
    await leak(*functions)
    os.write(1, b"%d\\n" % os.getpid())
    os.read(inbox, 1)  # blocks the loop
    os._exit(0)

def work():
    asyncio.run(serve(poll))

inbox = os.dup(0)
"""


@contextlib.contextmanager
def running(project, *arguments):
    child = project.start(*arguments)
    try:
        yield child
    finally:
        child.result = project.finish(child)


def monitored(project, source, interval="0.005"):
    project.write("service.py", LEAKS + source)
    options = ["--interval", interval, "--blocking", "1000"]  # these services block their loops to wait
    return running(project, "-m", "leakguard", "run", "--monitor", *options, "service.py")


def alive(pid):
    return {site.function.rpartition(".")[2]: site.alive for site in ps.read(pid).sites}


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not PROVES, reason="nothing is proved without the GIL")
def test_every_format_while_the_loop_is_blocked(project):
    with monitored(project, f"read.__qualname__ = {NASTY!a}\nasyncio.run(serve(poll, read))") as child:
        while not (line := child.stdout.readline()).strip().isdecimal():
            assert line
        text, data, page = (project.cli("ps", child.pid, "--format", form) for form in ("text", "json", "html"))
        listing = project.cli("ps")
    assert text.status == data.status == page.status == listing.status == 1
    document = json.loads(data.output)
    first = document["sites"][0]
    assert (document["version"], first["function"]) == (1, f"__main__.{NASTY}")
    assert (first["verdict"], first["stuck"], first["created_by"]["file"]) == ("stuck", 80, "service.py")
    assert first["history"][0][1] < first["history"][-1][1] == 80
    assert text.output.startswith("stuck: 80 tasks of __main__.<script>alert(1)</script>\\x1b[2J\\n::error::")
    assert "await asyncio.Queue().get()" in text.output
    assert f"process {child.pid} on {socket.gethostname()}," in text.last_line
    assert re.search(r"^memory +[\d.]+ MiB now, .* ago.*\ndescriptors +\d+ now, \d+ .* ago", text.output, re.MULTILINE)
    parsed = Page(page.output)
    assert "script" not in parsed.tags
    assert parsed.tags.count("polyline") > len(document["sites"])
    assert parsed.text.index("<script>alert(1)</script>") < parsed.text.index("All sites")
    assert re.search(rf"^ *{child.pid} +161 +[12] +\S*service.py$", listing.output, re.MULTILINE)
    assert "\x1b" not in text.output + page.output + child.result.output


def test_a_clean_service_and_its_end(project, tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    project.write("service.py", "print(flush=True)\ninput()")
    child = project.start("-m", "leakguard", "run", "--monitor", "service.py", env={"TMPDIR": str(folder)})
    child.stdout.readline()
    result, connections = project.cli("ps", child.pid), psutil.net_connections("inet")
    ended = project.finish(child, "\n")
    assert (result.status, ended.status) == (0, 0)
    unwatched = "" if PROVES else " not all was watched;"
    assert result.last_line.endswith(f"no verdict;{unwatched} growth is judged after 30 samples")
    assert [each for each in connections if each.pid == child.pid] == []
    assert ended.output == ""
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ps", os.getppid()], "is not monitored"),
        (["ps", 10**30], "no such process"),
        (["ps", "web"], "PID: 'web' is not a whole number"),
        (["ps", "--format", "html"], "needs a PID"),
        (["run", "--interval", "1", "workers.py"], "--interval needs --monitor"),
        (["run", "--monitor", "--interval", "0", "workers.py"], "--interval: '0' is not"),
        (["run", "--monitor", "--json", "report.json", "workers.py"], "--monitor does not give"),
        (["run", "--monitor", "--metrics", "70000", "workers.py"], "--metrics: '70000' is not"),
    ],
    ids=["unmonitored", "absent", "no pid", "page", "interval alone", "no interval", "json", "no port"],
)
def test_bad_input(project, arguments, cause):
    result = project.cli(*arguments)
    assert result.status == 4
    assert cause in result.output


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_worker_has_its_own_monitor(project, method):
    source = f"""
if __name__ == "__main__":
    workers = [multiprocessing.get_context({method!r}).Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    input()
    for worker in workers:
        worker.kill()
        worker.join()
else:
    inbox, _ = os.pipe()
"""
    with monitored(project, source, interval="10") as child:
        lines = iter(child.stdout.readline, "")
        workers = [int(next(line for line in lines if line.strip().isdecimal())) for _ in range(2)]
        assert [alive(pid)["poll"] for pid in workers] == [80, 80]
        assert alive(child.pid) == {"work": 2}
        child.stdin.write("\n")
        child.stdin.flush()


def test_a_forked_worker_of_a_program_with_its_own_monitor(project):
    source = """
import leakguard, subprocess, uvloop

def check():
    if len(os.listdir("/proc/self/task")) > 1:
        os._exit(1)

async def run_a_command():
    assert await (await asyncio.create_subprocess_exec("true", preexec_fn=check)).wait() == 0

with leakguard.Monitor() as monitor:
    subprocess.run(["true"], preexec_fn=check, check=True)
    uvloop.run(run_a_command())
    if os.fork() == 0:
        work()
    os.wait()
"""
    project.write("service.py", LEAKS + source)
    with running(project, "-W", "ignore", "service.py") as child:
        assert alive(int(child.stdout.readline()))["poll"] == 80
        assert "poll" not in alive(child.pid)


def test_uvicorn_with_two_workers(project):
    application = """
async def app(scope, receive, send):
    await leak(poll)
    await receive()
    os.write(1, b"%d\\n" % os.getpid())
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await send({"type": "lifespan.shutdown.complete"})
"""
    project.write("service.py", LEAKS + application)
    server = ["uvicorn", "service:app", "--workers", "2", "--port", "0", "--log-level", "error"]
    with running(project, "-m", "leakguard", "run", "--monitor", "-m", *server) as child:
        try:
            workers = {int(child.stdout.readline()) for _ in range(2)}
            assert [alive(pid)["poll"] for pid in workers] == [80, 80]
        finally:
            child.terminate()


@pytest.fixture(params=[True, False] if sys.platform == "linux" else [False], ids=lambda each: f"abstract={each}")
def served(request, monkeypatch):
    """The address of an endpoint whose answer is too long for a socket's buffer."""
    monkeypatch.setattr(endpoint, "_ABSTRACT", request.param)
    faults = []
    server = endpoint.Endpoint(lambda request, thread: b"x" * 5_000_000 + b"\n", faults.append)
    server.thread.start()
    address = endpoint.addresses(os.getpid())[0]
    yield address
    server.close()
    assert (endpoint.read(os.getpid(), endpoint.FRESH, 60), faults) == ([], [])
    assert request.param or not Path(address).parent.exists()


def test_clients_that_stall_leave_or_send_rubbish_are_dropped(served):
    with contextlib.ExitStack() as stack:
        for number in range(3):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(served)
            if number == 1:
                client.sendall(b"\x80\x04rubbish" * 100)
            elif number == 2:
                client.close()
        assert [*map(len, endpoint.read(os.getpid(), endpoint.FRESH, 60))] == [5_000_001]


def test_another_user_gets_nothing(served, monkeypatch):
    if not served.startswith("\0"):
        assert Path(served).parent.stat().st_mode & 0o777 == 0o700
        return
    monkeypatch.setattr(endpoint, "_peer", lambda end: (os.getpid(), os.geteuid() + 1))
    monkeypatch.setattr(endpoint.service, "members", list)
    with pytest.raises(PermissionError):
        endpoint.read(os.getpid(), endpoint.FRESH, 60)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can drop privileges")
def test_root_and_its_new_user_can_read_a_worker_that_has_dropped_its_privileges(project):
    source = """
from leakguard._monitor import ps

def as_user(user, function):
    if (pid := os.fork()) == 0:
        os.setuid(user)
        function()
    return pid

def read_as(user, pid):
    def read():
        os.setsid()  # so it is no worker of the service
        try:
            print(user, max(site.alive for site in ps.read(pid).sites), flush=True)
        except ValueError as error:
            print(user, error, flush=True)
        os._exit(0)

    os.waitpid(as_user(user, read), 0)

inbox, _ = os.pipe()
worker = as_user(65534, work)
input()
read_as(65534, worker)
read_as(65533, worker)
os.kill(worker, 9)
"""
    with monitored(project, source, interval="10") as child:
        worker = int(child.stdout.readline())
        assert alive(worker)["poll"] == 80
        child.stdin.write("\n")
        child.stdin.flush()
    assert f"65534 80\n65533 process {worker} is another user's" in child.result.output


@pytest.mark.skipif(not PROVES, reason="nothing is proved without the GIL")
def test_the_example_finds_its_faults_and_then_none(project):
    demo = Path(__file__).parents[2] / "examples/live/demo.py"
    result = project.python(demo, "--interval", "0.1", "--page", "page.html")
    assert result.status == 0
    assert re.findall(r"^(\w+): \d+ \w+ of (\S+)", result.output, re.MULTILINE) == [
        ("blocked", "app.report"),
        ("stuck", "app.write_audit_log"),
        ("growing", "app.poll_prices"),
        ("died", "app.send_receipts"),
    ]
    assert "the first leak" in (project.root / "page.html").read_text()
    assert result.last_line.endswith("no verdict")
