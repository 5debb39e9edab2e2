"""Starts the benchmark programs on each library and collects seconds per message."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .rows import PERFTEST, RANKS, Row
from .states import Sample

# For each row, the samples of each library and floor, one a round.
Samples = dict[Row, dict[str, list[Sample]]]


class BenchmarkError(Exception):
    """A program failed, hung, or ran on the wrong library."""


def cores() -> list[int]:
    """One usable logical CPU on each physical core."""
    first: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first.values())


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            # SIGTERM first, so that mpirun takes its ranks with it.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def output_of(process: subprocess.Popen[str], command: list[str], limit: float) -> str:
    try:
        output, errors = process.communicate(timeout=limit)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"no result after {limit:.0f} s from {shlex.join(command)}") from None
    if process.returncode:
        raise BenchmarkError(
            f"status {process.returncode} from {shlex.join(command)}\n{output}{errors}"
        )
    return output


@dataclass
class Runner:
    """Where the programs and libraries are, and how long to measure each case."""

    ucr: Path
    ucx: Path
    mpi: Path | None
    programs: Path
    seconds: float
    verbose: bool

    def on_library(self, library: str, path: str) -> list[str]:
        """The start of a command. Settings are the defaults, except to stay on loopback."""
        settings = ["UCX_NET_DEVICES=lo"]
        if path.endswith("tcp"):
            settings.append("UCX_TLS=tcp,self" + (",cuda_copy" if path == "gputcp" else ""))
        if path.startswith("gpu"):
            folders = [str(self.ucx / "lib"), os.environ.get("LD_LIBRARY_PATH")]
            settings.append("LD_LIBRARY_PATH=" + ":".join(filter(None, folders)))
        return ["env", *settings, *([str(self.ucr / "bin/ucr"), "run"] * (library == "UCR"))]

    def mpirun(self, library: str, path: str, ranks: int) -> list[str]:
        assert self.mpi
        if library == "ob1":
            choices = {"pml": "ob1", "btl": "self,tcp" if path == "tcp" else "self,sm"}
            choices |= {"btl_tcp_if_include": "lo", "osc": "^ucx"}
        else:
            choices = {"pml": "ucx", "osc": "ucx", "btl": "self"}
            choices |= {"opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any"}
        if path.startswith("gpu"):
            choices["opal_cuda_support"] = "1"
        if library == "UCC":
            choices |= {"coll_ucc_enable": "1", "coll_ucc_priority": "100"}
        command = [str(self.mpi / "bin/mpirun"), "--allow-run-as-root", "-n", str(ranks)]
        if ranks <= len(cores()):
            command += ["--map-by", "core", "--bind-to", "core"]
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
        command += ["--prtemca", "if_include", "lo"]
        return command + [word for choice in choices.items() for word in ("--mca", *choice)]

    def announce(self, command: list[str]) -> list[str]:
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        return command

    def time_cases(
        self, launcher: list[str], program: str, memory: str, cases: list[str], library: str = ""
    ) -> list[Sample]:
        # Two ranks on one core would pass the line once in a time slice.
        times_line = memory == "host" and "--oversubscribe" not in launcher
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as line:
            line.truncate(64)
            command = ["env", *[f"UCR_TEST_LINE={line.name}"] * times_line, *launcher]
            command += [str(self.programs / program), memory, str(self.seconds), *cases]
            with started(self.announce(command)) as process:
                lines = output_of(process, command, 60 + len(cases) * (20 + 3 * self.seconds))
        folders = {"UCR": self.ucr / "lib/ucr", "UCX": self.ucx / "lib", "UCC": self.ucx / "lib"}
        if expected := folders.get(library):
            mapped = [it[8:] for it in lines.splitlines() if it.startswith("library ")]
            if {Path(file).parent for file in mapped} != {expected.resolve()}:
                raise BenchmarkError(f"{library} is in {expected}, but the run mapped {mapped}")
        figures = [it.split()[2:] for it in lines.splitlines() if it.startswith("time ")]
        times = [Sample(*map(float, words)) for words in figures]
        if len(times) != len(cases):
            raise BenchmarkError(f"unexpected output from {shlex.join(command)}\n{lines}")
        return times

    def time_line(self) -> float:
        quick = replace(self, seconds=0.001)
        return quick.time_cases(pinned(), "line", "host", ["pingpong:8"])[0].least_line

    def sample_perftest(self, library: str, row: Row) -> Sample:
        before, seconds = self.time_line(), self.time_perftest(library, row)
        after = self.time_line()
        return Sample(seconds, min(before, after), max(before, after))

    def time_perftest(self, library: str, row: Row) -> float:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # About what a message takes, which only sets the length of the run.
        short = 4e-6 if row.path.endswith("tcp") else 2e-7 if "lat" in row.pattern else 5e-8
        count = max(100, int(self.seconds / (short + row.size / 5e9)))
        threads = "multi" if row.pattern == "multi" else "single"
        base = [*self.on_library(library, row.path), str(self.ucx / "bin/ucx_perftest")]
        server = [*base, "-p", str(port), "-c", str(cores()[1])]
        client = [*base, "127.0.0.1", "-p", str(port), "-c", str(cores()[0]), "-M", threads]
        client += ["-t", PERFTEST[row.pattern], "-s", str(row.size), "-n", str(count)]
        client += ["-w", str(count // 10), "-f", "-v"]
        with started(self.announce(server)) as serving:
            deadline = time.monotonic() + 30
            while f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                if serving.poll() is not None or time.monotonic() > deadline:
                    output_of(serving, server, 1)
                    raise BenchmarkError("ucx_perftest's server did not listen")
                time.sleep(0.01)
            with started(self.announce(client)) as sending:
                table = output_of(sending, client, 120)
            output_of(serving, server, 30)
        # The last column counts both directions of a latency test.
        return 1 / float(table.split(",")[-1])

    def time_rows(self, library: str, rows: list[Row]) -> list[Sample]:
        """Times rows that share a path and a program."""
        path, program, memory = rows[0].path, rows[0].program, rows[0].memory
        if program == "ucx_perftest":
            return [self.sample_perftest(library, row) for row in rows]
        launcher = self.on_library(library, path)
        if program == "ucp":
            launcher += pinned()
        else:
            ranks = RANKS.get(path, len(cores()) if program == "collectives" else 2)
            launcher += self.mpirun(library, path, ranks)
        cases = [f"{row.pattern}:{row.size}" for row in rows]
        return self.time_cases(launcher, program, memory, cases, library)

    def run(
        self, rows: list[Row], libraries: list[str], rounds: int, floors: bool, once: list[Row]
    ) -> Samples:
        """Samples each row in every round, or only in the first if it is among `once`."""
        samples: Samples = {row: defaultdict(list) for row in rows}
        jobs = defaultdict(list)
        for row in rows:
            jobs[row.path, row.program].append(row)
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            # Rotating the order keeps drift from favouring one library.
            turn = number % len(libraries)
            for whole in jobs.values():
                job = [row for row in whole if number == 0 or row not in once]
                for library in libraries[turn:] + libraries[:turn]:
                    if part := [row for row in job if row.suits(library)]:
                        for row, sample in zip(part, self.time_rows(library, part), strict=True):
                            samples[row][library].append(sample)
                for row in job if floors else []:
                    for floor in row.floors:
                        case = [f"{floor.pattern}:{row.size}"]
                        times = self.time_cases(pinned(), floor.program, floor.memory, case)
                        samples[row][floor.title] += times
        return samples


def pinned() -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores()[:2]))]
