"""Jobs with many ranks, or with computing between messages: test/mpi/full_host.c."""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from . import report
from .rows import MIB, digits
from .runner import Runner, output_of, started

PROGRAM = "full_host"


@dataclass(frozen=True)
class Job:
    title: str
    ranks: int
    arguments: str
    figures: tuple[str, ...] = ("round", "memory")


JOBS = [
    Job("8 B round trip after 3 ms of work", 2, "computing 3000", ("round", "wake-ups")),
    Job("A million sends of 8 B before any receive", 2, "sends-first 8 1000000", ("round",)),
    Job("100,000 sends of 1 KB before any receive", 2, "sends-first 1000 100000", ("round",)),
    Job("8 B all-to-all", 64, "all-to-all 8 50", ("round", "first", "memory")),
    Job("4 KiB all-to-all", 64, "all-to-all 4096 70"),
    Job("64 KiB all-to-all", 128, "all-to-all 65536 3"),
    Job("8 B all-to-all", 256, "all-to-all 8 3"),
]
TITLES = {"round": "time", "first": "first round", "memory": "the job's memory"}


def text(figure: str, value: float) -> str:
    if figure == "memory":
        return f"{value / MIB:,.0f} MiB"
    if figure == "wake-ups":
        return f"{value:.0f} a second"
    return f"{digits(value * 1e6)} µs" if value < 1e-3 else f"{digits(value * 1e3)} ms"


def figures_of(runner: Runner, library: str, job: Job) -> dict[str, float]:
    command = runner.on_library(library, "shm") + runner.mpirun(library, "shm", job.ranks)
    command += [str(runner.programs / PROGRAM), *job.arguments.split()]
    with started(runner.announce(command)) as process:
        lines = [line.split() for line in output_of(process, command, 600).splitlines()]
    return {words[1]: float(words[2]) for words in lines if words[:1] == ["figure"]}


def markdown(runner: Runner, libraries: list[str], rounds: int) -> str:
    lines = []
    for job in JOBS:
        print(f"{job.title}, {job.ranks} ranks", file=sys.stderr)
        runs = defaultdict(list)
        for number in range(rounds):
            turn = number % len(libraries)
            for library in libraries[turn:] + libraries[:turn]:
                runs[library].append(figures_of(runner, library, job))
        for figure in job.figures:
            values = {library: [run[figure] for run in runs[library]] for library in libraries}
            line = {"Case": job.title, "Ranks": str(job.ranks)}
            line["Figure"] = TITLES.get(figure, figure)
            line |= {library: text(figure, median(values[library])) for library in libraries}
            for peer in report.PEERS if figure != "wake-ups" else ():
                line[f"{peer} ÷ UCR"] = report.spread(report.ratios(values, peer))
            lines.append(line)
    return report.table(lines)
