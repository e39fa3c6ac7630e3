"""Measures leakguard and its peers against plain pytest, and prints Markdown tables. It needs POSIX."""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import Case, Sample
from tools import LEAKGUARD, PEERS, PLAIN
from workloads import COMPARED, GROUPS, Workload


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ratio(samples: list[Sample], plain: list[Sample], field: str) -> str:
    """Each run over the plain run of the same round: the median, then the middle half."""
    ratios = [getattr(ours, field) / getattr(theirs, field) for ours, theirs in zip(samples, plain, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive") if ratios[1:] else ratios * 3
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def time_workload(workload: Workload, cases: list[Case], rounds: int, limit: float) -> None:
    samples: dict[Case, list[Sample]] = {case: [] for case in cases}
    for number in range(rounds):
        for case in cases if number % 2 else reversed(cases):  # interleaved, so that drift hits all alike
            if case in samples:
                if (sample := case.time(limit if case.tool in PEERS else 3600)) is None:
                    del samples[case]
                else:
                    samples[case].append(sample)
    plain = samples[cases[0]]
    seconds, memory = (statistics.median(getattr(each, field) for each in plain) for field in ("wall", "memory"))
    row(workload.name, PLAIN.name, f"{seconds:.2f} s", "", f"{memory / 1024:.0f} MiB", "")
    for case in cases[1:]:
        if case not in samples:
            row("", case.tool.name, f"cut off at {limit:g} s", "", "", "")
            continue
        found = "/".join(f"{number:,}" for number in sorted({sample.found for sample in samples[case]}))
        ratios = (ratio(samples[case], plain, field) for field in ("wall", "cpu", "memory"))
        row("", case.tool.name, *ratios, f"{found} of {workload.leaks:,}")


def count_workload(workload: Workload, cases: list[Case]) -> None:
    with ThreadPoolExecutor(2) as pool:
        plain, ours = pool.map(Case.count_instructions, cases)
    row(workload.name, f"{plain / 1e6:,.0f}", f"{ours / 1e6:,.0f}", f"{ours / plain:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", nargs="?", choices=GROUPS, default="usual")
    parser.add_argument("-k", default="", help="only workloads whose name contains this")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--limit", type=float, default=20, help="seconds after which a peer is cut off")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--instructions", action="store_true", help="count with valgrind instead of timing")
    options = parser.parse_args()
    with_peers = options.group == "usual" and not (options.no_peers or options.instructions)
    pythons = {tool: tool.install() for tool in [PLAIN, LEAKGUARD, *(PEERS if with_peers else ())]}
    heads = ["tool", "wall", "CPU", "peak memory", "leaks found"]
    heads = ["workload", *(["plain, millions", "leakguard, millions", "ratio"] if options.instructions else heads)]
    row(*heads)
    row(*["---"] * len(heads))
    for workload in [each for each in GROUPS[options.group] if options.k in each.name]:
        with tempfile.TemporaryDirectory() as folder:
            tools = list(pythons) if workload in COMPARED else [PLAIN, LEAKGUARD]
            cases = [Case(tool, pythons[tool], workload, Path(folder, str(n))) for n, tool in enumerate(tools)]
            if options.instructions:
                count_workload(workload, cases)
            else:
                time_workload(workload, cases, options.rounds, options.limit)


if __name__ == "__main__":
    main()
