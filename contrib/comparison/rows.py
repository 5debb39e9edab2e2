"""What is measured: rows, their names and their floors."""

from __future__ import annotations

import fnmatch
import re
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
UNITS = {"": 1, "kb": 1000, "mb": 1000_000, "k": KIB, "kib": KIB, "m": MIB, "mib": MIB, "b": 1}
LARGEST = 1024 * MIB

PATHS = {"shm": "shm", "tcp": "TCP", "gpu": "GPU to GPU", "gputcp": "GPU over TCP", "api": "API"}
PATHS["apitcp"] = "API over TCP"
# Paths for collectives alone, which have so many ranks however many cores there are.
RANKS = {"shm8": 8, "gpu2": 2, "gpu4": 4}
PATHS |= {"shm8": "8 ranks", "gpu2": "2 ranks on one GPU", "gpu4": "4 ranks on one GPU"}
PATTERNS = {
    "pingpong": "{} ping-pong",
    "kernels": "{} ping-pong, with a kernel after each receive",
    "stream": "{} stream",
    "touch": "{} stream, every byte written and read",
    "halo": "{} halo exchange",
    "reverse": "16,384 posted receives of {} matched in reverse",
    "barrier": "barrier",
    "dup": "`MPI_Comm_dup` and `MPI_Comm_free`",
    "allreduce": "{} all-reduce",
    "iallreduce": "{} non-blocking all-reduce",
    "reduce": "{} reduce",
    "reducescatter": "reduce-scatter, {} each",
    "alltoall": "{} all-to-all",
    "single": "shm {} rate (`ucx_perftest -t tag_bw`)",
    "multi": "shm {} rate, thread-safe worker (`-M multi`)",
}
# Both ranks do these to each other at once.
FEATURES = {
    "winput": "{} `MPI_Put` and flush",
    "winget": "{} `MPI_Get` and flush",
    "winadd": "{} `MPI_Accumulate` and flush",
    "winfetch": "{} `MPI_Get_accumulate` and flush",
    "winfence": "{} `MPI_Put` and fence",
    "wincreate": "{} window made, written and freed",
    "strided": "{} strided exchange",
    "persistent": "{} persistent exchange",
    "synchronous": "{} `MPI_Ssend`",
    "probed": "{} `MPI_Mprobe` and `MPI_Mrecv`",
}
PATTERNS |= FEATURES
MPI_PROGRAMS = ("mpi", "collectives", "features")
REDUCTIONS = ("allreduce", "iallreduce", "reduce", "reducescatter")
COLLECTIVES = ("barrier", "dup", "alltoall", *REDUCTIONS)
# ucx_perftest's test for each pattern of the api paths.
PERFTEST = {"single": "tag_bw", "multi": "tag_bw"}
for pattern, test, title in [
    ("putlat", "ucp_put_lat", "put latency"),
    ("put", "ucp_put_bw", "puts"),
    ("get", "ucp_get", "gets"),
    ("add", "ucp_add", "atomic adds"),
    ("fadd", "ucp_fadd", "fetch-and-add"),
    ("amlat", "ucp_am_lat", "active message latency"),
    ("am", "ucp_am_bw", "active messages"),
]:
    PERFTEST[pattern], PATTERNS[pattern] = test, f"{{}} {title} (`{test}`)"
FLOWS = ("stream", "touch", "single", "multi", "put", "get", "add", "am")


@dataclass(frozen=True)
class Floor:
    """A program of test/bench that moves the row's buffers with no library in between."""

    title: str
    program: str
    pattern: str
    memory: str = "host"


@dataclass(frozen=True, order=True)
class Row:
    """One case, named PATH-PATTERN-SIZE."""

    path: str
    pattern: str
    size: int

    @property
    def name(self) -> str:
        size = size_text(self.size).lower().replace(" ", "").replace("ib", "").replace(",", "")
        return f"{self.path}-{self.pattern}-{size.removesuffix('b') if self.size < KIB else size}"

    @property
    def title(self) -> str:
        pattern = "{} rate, window 64" if self.is_rate and self.pattern == "stream" else None
        case = (pattern or PATTERNS[self.pattern]).format(size_text(self.size))
        return f"{PATHS[self.path]}, {case}"

    @property
    def is_rate(self) -> bool:
        return self.pattern in FLOWS and self.size < KIB

    @property
    def memory(self) -> str:
        return "gpu" if self.path.startswith("gpu") else "host"

    @property
    def program(self) -> str:
        if self.pattern in PERFTEST:
            return "ucx_perftest"
        if self.pattern in COLLECTIVES:
            return "collectives"
        if self.pattern in FEATURES:
            return "features"
        return "ucp" if self.memory == "gpu" else "mpi"

    def suits(self, library: str) -> bool:
        if library == "UCC":
            # Its all-to-all hangs among ranks that share a GPU.
            hangs = (self.memory, self.pattern) == ("gpu", "alltoall")
            return self.program == "collectives" and not hangs
        if library == "ob1":
            # It searches a list to match, so that one step of `reverse` takes it seconds.
            is_mpi = self.program in MPI_PROGRAMS
            return is_mpi and self.memory == "host" and self.pattern != "reverse"
        # Open MPI's own non-blocking reductions crash on GPU memory.
        return (library, self.memory, self.pattern) != ("UCX", "gpu", "iallreduce")

    @property
    def floors(self) -> list[Floor]:
        if self.pattern not in ("pingpong", "stream") or self.size == 0:
            return []
        if self.path == "gpu":
            return [Floor("device copy", "ring", "copy", "gpu")]
        if self.path.endswith("tcp"):
            return [Floor("bare socket", "socket", self.pattern)]
        if self.pattern == "pingpong":
            return [Floor("cache line", "line", "pingpong")] if self.size == 8 else []
        if self.size < 32 * KIB:
            return []
        return [Floor("pipelined copy", "ring", "stream"), Floor("memcpy", "ring", "copy")]

    def figure(self, seconds: float) -> str:
        """The time of one message, in the unit that is usual for this row."""
        if self.is_rate:
            return f"{digits(1e-6 / seconds)} M/s"
        if self.pattern in FLOWS:
            return f"{digits(self.size / seconds / 1e9)} GB/s"
        return f"{digits(seconds * 1e6)} µs"


def digits(value: float) -> str:
    """Three significant digits, and never an exponent for a large value."""
    return f"{value:#.3g}" if value < 99.95 else f"{value:,.0f}"


def size_text(size: int) -> str:
    for unit, factor in (("MiB", MIB), ("KiB", KIB), ("KB", 1000)):
        if size >= KIB and size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size:,} B"


def parse(name: str) -> Row | None:
    match = re.fullmatch(r"(\w+)-(\w+)-(\d+)([a-z]*)", name)
    if not match or match[1] not in PATHS or match[2] not in PATTERNS or match[4] not in UNITS:
        return None
    row = Row(match[1], match[2], int(match[3]) * UNITS[match[4]])
    if row.path.startswith("api") != (row.pattern in PERFTEST):
        raise ValueError(f"{name}: the api paths, and only they, have {', '.join(PERFTEST)}")
    if row.pattern in COLLECTIVES and (row.path in ("gpu", "gputcp") or row.size % 8):
        raise ValueError(f"{name}: a collective takes whole doubles, and gpu2 or gpu4 on a GPU")
    if row.pattern in FEATURES and (row.path not in ("shm", "tcp") or row.size % 8 or not row.size):
        raise ValueError(f"{name}: {row.pattern} takes whole words of 8 B, on shm or tcp")
    if row.pattern == "kernels" and row.memory != "gpu":
        raise ValueError(f"{name}: kernels is for the paths gpu and gputcp")
    if row.path in RANKS and row.pattern not in COLLECTIVES:
        raise ValueError(f"{name}: {row.path} is for collectives")
    if row.size > (largest := 64 * KIB if row.pattern == "reverse" else LARGEST):
        raise ValueError(f"{name}: the largest size is {size_text(largest)}")
    return row


HOST = [
    *(Row("shm", "pingpong", size) for size in (8, 3000, 100_000)),
    *(Row("shm", "stream", size) for size in (8, 64 * KIB, MIB, 48 * MIB)),
    Row("shm", "reverse", 8),
    Row("tcp", "pingpong", 8),
    *(Row("tcp", "stream", size) for size in (8, 64 * KIB, MIB)),
    *(Row("api", pattern, 8) for pattern in ("single", "multi")),
]
GPU = [
    *(Row("gpu", "pingpong", size) for size in (8, 64 * KIB, MIB)),
    *(Row("gpu", "kernels", size) for size in (8, MIB)),
    *(Row("gpu", "stream", size) for size in (8, 256 * MIB)),
    Row("gputcp", "stream", 16 * MIB),
]
APPLICATION = [
    Row("shm", pattern, size)
    for pattern in ("touch", "halo", "allreduce", "alltoall")
    for size in (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB)
]
OPERATIONS = [
    Row(path, pattern, size)
    for path in ("api", "apitcp")
    for pattern, size in [(name, 8) for name in list(PERFTEST)[2:]]
    + [(name, MIB) for name in ("put", "get", "am")]
]

SWEEP_SIZES = [0, 1, 8, 33, 64, 100, 256, 777, 2 * KIB, 4 * KIB + 1, 8 * KIB, 8 * KIB + 1, 12_345]
SWEEP_SIZES += [16 * KIB, 32 * KIB + 1, 64 * KIB, 100_000, 256 * KIB, 500_001, MIB, 4 * MIB - 1]
SWEEP_SIZES += [16 * MIB, 64 * MIB, 256 * MIB]
SWEEP = [
    Row(path, pattern, size)
    for path in ("shm", "tcp")
    for pattern in ("pingpong", "stream")
    for size in SWEEP_SIZES
]
GROUPS = {"host": HOST, "gpu": GPU, "application": APPLICATION, "operations": OPERATIONS}
GROUPS["collectives"] = [
    Row(path, pattern, size)
    for path in ("shm", "shm8")
    for pattern, size in [("dup", 0), ("barrier", 0)]
    + [("allreduce", size) for size in (8, 5000, 72_000, 1000_000, 24_000_000)]
]
GROUPS["features"] = [
    Row(path, pattern, size)
    for path in ("shm", "tcp")
    for pattern in FEATURES
    for size in (8, 12_000, 3000_000)
]
GROUPS["gpucollectives"] = [
    Row(path, "allreduce", size) for path in ("gpu2", "gpu4") for size in (8, MIB, 64 * MIB)
] + [Row("gpu4", "alltoall", size) for size in (8, MIB)]
GROUPS["reductions"] = [
    Row(path, pattern, size)
    for path in ("shm", "shm8", "tcp")
    for pattern in REDUCTIONS
    for size in (8, 104, 1000, 5000, 72_000, 1000_000, 24_000_000, 256 * MIB)
    # Those that are left out take Open MPI's own collectives seconds each.
    if size * (RANKS.get(path, 2) if pattern == "reducescatter" else 1) <= 48_000_000
    or path == "shm"
    or pattern == "allreduce"
]


def choose(words: list[str], sweep: bool) -> list[Row]:
    """Each word is a group, a row of any size, or a part or glob of known rows' names."""
    known = SWEEP if sweep else HOST
    chosen = [] if words else known
    for word in (word.lower() for text in words for word in text.replace(",", " ").split()):
        if word in GROUPS and not sweep:
            chosen += GROUPS[word]
        elif row := parse(word):
            chosen.append(row)
        else:
            for rows in (known, *GROUPS.values()):
                if matches := [row for row in rows if fnmatch.fnmatch(row.name, f"*{word}*")]:
                    chosen += matches
                    break
            else:
                raise ValueError(f"no row matches '{word}'; --list shows them")
    return list(dict.fromkeys(chosen))
