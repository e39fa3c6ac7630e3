"""What the monitor costs a service. Each figure comes from a process of its own.

python benchmarks/monitor.py [cpu] [start] [stall] [finished] [live] [--rounds N] [--requests N]
"""

import argparse
import asyncio
import contextlib
import gc
import json
import logging
import operator
import os
import random
import socket
import statistics
import subprocess
import sys
import time
import tracemalloc
import weakref

import psutil

import leakguard

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
# Else glibc may or may not map fresh pages for each read's 256 KiB buffer, which costs more than the monitor does.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "4000000", "MALLOC_TRIM_THRESHOLD_": "64000000"}


def monitor(on, **settings):
    return leakguard.Monitor(**settings) if on else contextlib.nullcontext()


async def waits(event):
    await event.wait()


async def reads():
    await asyncio.Queue().get()


async def nothing():
    pass


async def idle_tasks(count, stuck=False):
    event = asyncio.Event()
    tasks = [asyncio.create_task(reads() if stuck else waits(event)) for _ in range(count)]
    await asyncio.sleep(0)
    return event, tasks


def note_the_least(loop):
    """The floor for any monitor written in Python: a weak reference, the starting line and the time of each task."""
    create_task, notes = loop.create_task, {}

    def noting(coroutine, **options):
        task, frame = create_task(coroutine, **options), sys._getframe(1)
        notes[id(task)] = weakref.ref(task), frame.f_code, frame.f_lasti, time.monotonic()
        return task

    loop.create_task = noting


async def serve(sort):
    """A server with the cheapest possible handler. It prints its port, and runs until its input closes."""
    from aiohttp import web

    async def hello(request):
        return web.json_response({"hello": "world"})

    app = web.Application()
    app.router.add_get("/", hello)
    if sort == "floor":
        note_the_least(asyncio.get_running_loop())
    with monitor(sort == "monitored"):
        _held = await idle_tasks(5000)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


def cpu(options):
    """The servers take turns of 500 requests, so that all meet the same noise."""
    ratios, floors, order = [], [], random.Random(0)
    for _ in range(options.rounds):
        with contextlib.ExitStack() as stack:
            servers = []
            for sort in ("plain", "floor", "monitored"):
                child = stack.enter_context(start("serve", sort, stdin=subprocess.PIPE))
                address = "127.0.0.1", int(child.stdout.readline())
                connections = [stack.enter_context(socket.create_connection(address)) for _ in range(20)]
                servers.append((psutil.Process(child.pid), connections))
            before = [sum(process.cpu_times()[:2]) for process, _ in servers]
            for _ in range(options.requests // 500):
                for _, connections in order.sample(servers, len(servers)):
                    for _ in range(25):
                        for connection in connections:
                            connection.sendall(REQUEST)
                        for connection in connections:
                            while not connection.recv(4096).endswith(b"}"):
                                pass
            after = [sum(process.cpu_times()[:2]) for process, _ in servers]
        plain, floor, watched = map(operator.sub, after, before)
        floors.append(floor / plain)
        ratios.append(watched / plain)
        print(f"  {plain / options.requests * 1e6:.1f} us a request, {watched / options.requests * 1e6:.1f} monitored")
    return f"CPU of a busy aiohttp server: {spread(ratios, '.3f')} times unmonitored; floor {spread(floors, '.3f')}"


async def per_start(on):
    with monitor(on):
        times = []
        for _ in range(40):
            began = time.process_time()
            for _ in range(2000):
                await asyncio.create_task(nothing())
            times.append((time.process_time() - began) / 2000)
        return min(times) * 1e6


async def per_sample():
    _held = await idle_tasks(5000)
    with leakguard.Monitor(interval=1):
        await asyncio.sleep(1.5)
        began = time.process_time()
        await asyncio.sleep(20)
        return (time.process_time() - began) / 20 * 1000


async def longest_stall(sort):
    """A coroutine notes each gap between two turns of the loop, while another thread samples or only sleeps."""
    logging.disable()
    with leakguard.Monitor(interval=None) as watching:
        _held = await idle_tasks(100_000, stuck=sort == "stuck")
        gc.collect()
        work = (lambda: time.sleep(1)) if sort == "none" else watching.sample
        sampled, longest = asyncio.get_running_loop().run_in_executor(None, work), 0.0
        last = time.perf_counter()
        while not sampled.done():
            await asyncio.sleep(0.001)
            longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
        assert sort == "none" or sum(site.stuck for site in sampled.result()) == (100_000 if sort == "stuck" else 0)
        return longest * 1000


async def after_finished():
    with leakguard.Monitor() as watching:
        sizes = []
        for batches in (50, 2450, 2500):
            for _ in range(batches):
                await asyncio.wait([asyncio.create_task(nothing()) for _ in range(1000)])
            watching.sample()
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        return sizes


async def per_live_task(on):
    with monitor(on, interval=None) as watching:
        if on:
            watching.sample()
        tracemalloc.start()
        _held = await idle_tasks(100_000)
        if on:
            watching.sample()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / 100_000


def start(function, *arguments, **options):
    command = [sys.executable, __file__, "--child", function, json.dumps(arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | STEADY_MALLOC, **options)


def measure(function, *arguments):
    with start(function, *arguments) as child:
        return json.loads(child.stdout.read())


def spread(numbers, form):
    return f"{statistics.median(numbers):{form}} ({min(numbers):{form}} to {max(numbers):{form}})"


def starting(options):
    plain, watched = (min(measure("per_start", on) for _ in range(options.rounds)) for on in (False, True))
    sample = f"a background sample of 5,000 idle tasks: {measure('per_sample'):.0f} ms of CPU"
    return f"a task that does nothing: {plain:.1f} us, {watched:.1f} us monitored\n{sample}"


def stall(options):
    sorts = {"idle": "100,000 idle tasks", "stuck": "100,000 stuck tasks", "none": "no sample"}
    stalls = {sort: [measure("longest_stall", sort) for _ in range(options.rounds)] for sort in sorts}
    return "\n".join(f"longest stall, {sorts[sort]}: {spread(stalls[sort], '.1f')} ms" for sort in sorts)


def finished(options):
    return "MiB after 50,000, 2,500,000 and 5,000,000 tasks: {:.1f}, {:.1f}, {:.1f}".format(*measure("after_finished"))


def live(options):
    return f"memory for each live task: {measure('per_live_task', True) - measure('per_live_task', False):.0f} bytes"


async def child(function, arguments):
    print(json.dumps(await globals()[function](*json.loads(arguments))), flush=True)
    os._exit(0)  # spares cancelling the idle tasks


if __name__ == "__main__":
    figures = {"cpu": cpu, "start": starting, "stall": stall, "finished": finished, "live": live}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", metavar="|".join(figures), default=figures)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=100_000, help="for each server in each round")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        asyncio.run(child(*options.child))
    for name in options.figures:
        print(figures[name](options), flush=True)
