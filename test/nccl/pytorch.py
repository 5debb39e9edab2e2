#!/usr/bin/env python3
"""Runs PyTorch on an installed NCCL plugin, and beside NCCL's own sockets. It needs a real GPU.

The two ranks pass for two hosts, so that NCCL uses its network between them. They have a GPU each
if there are two. A check is named NETWORK/CASE, and gets a line as from test/nccl/run.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

RANK = Path(__file__).with_name("pytorch_rank.py")
UCR = {"NCCL_NET_PLUGIN": "ucr", "NCCL_NET": "UCR", "UCX_NET_DEVICES": "lo"}
GPU_POINTERS = {"NCCL_NET_GDR_LEVEL": "SYS"}
# Each network's environment, and the transport and protocol that must carry most of its bytes.
NETWORKS = {
    "sockets": ({"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"}, None),
    "tcp": (UCR | {"UCX_TLS": "tcp"}, "tcp/"),
    "shm": (UCR, "(shm|cma)/"),
    "tcp-staged": (UCR | GPU_POINTERS | {"UCX_TLS": "tcp,cuda_copy"}, "tcp/staged"),
    "cuda-ipc": (UCR | GPU_POINTERS, "cuda_ipc/"),
    "cuda-ipc-malloc": (UCR | GPU_POINTERS | {"NCCL_CUMEM_ENABLE": "0"}, "cuda_ipc/"),
}
CASES = ["collectives", "late-peer", "freeing", "again", "training", "killed-peer"]
CHECKS = [f"{network}/{case}" for network in list(NETWORKS)[1:] for case in CASES]

TWO_CHANNELS = {"NCCL_MIN_NCHANNELS": "2", "NCCL_MAX_NCHANNELS": "2"}
TUNINGS = {
    "defaults": {},
    "2 channels": TWO_CHANNELS,
    "2 channels of 64 MiB": TWO_CHANNELS | {"NCCL_BUFFSIZE": str(64 << 20)},
}


class Job(ExitStack):
    """Two ranks, which are killed if they outlive it."""

    def __init__(self, network, case, settings):
        super().__init__()
        self.network, self.ranks = network, []
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        paths = [str(options.prefix.resolve() / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        shared = os.environ | NETWORKS[network][0] | settings
        shared |= {"LD_LIBRARY_PATH": ":".join(filter(None, paths)), "NCCL_DEBUG": "INFO"}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "OMP_NUM_THREADS": "1"}
        for rank in "01":
            log = self.enter_context(open(self.folder / f"log-{rank}", "a"))
            process = subprocess.Popen(
                [sys.executable, RANK, case, rank, self.folder],
                env=shared | {"NCCL_HOSTID": rank, "NCCL_DEBUG_FILE": f"{self.folder}/nccl-{rank}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            self.ranks.append(self.enter_context(process))
            self.callback(process.kill)

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("nccl-*")))

    def ending(self):
        files = sorted([*self.folder.glob("nccl-*"), *self.folder.glob("log-*")])
        return "\n".join(line for path in files for line in path.read_text().splitlines()[-15:])

    def finish(self, statuses=(0, 0)):
        """What each rank printed."""
        for rank in self.ranks:
            rank.stdin.close()
        deadline = time.monotonic() + options.limit
        try:
            ended = tuple(rank.wait(deadline - time.monotonic()) for rank in self.ranks)
        except subprocess.TimeoutExpired:
            ended = f"nothing within {options.limit} s"
        assert ended == statuses, f"the ranks ended with {ended}\n{self.ending()}"
        return [rank.stdout.read().strip() for rank in self.ranks]

    def check_path(self):
        """The plugin logs its counters when a communicator is destroyed."""
        counts = re.findall(r"NET/UCR : bytes/(\S+): (\d+)", self.log())
        path = NETWORKS[self.network][1]
        on_path = sum(int(count) for name, count in counts if re.match(path, name))
        assert on_path > 0.8 * sum(int(count) for _, count in counts), f"not on {path}: {counts}"
        complaints = re.findall(".*(?:NCCL WARN|NET/UCR : fallbacks).*", self.log())
        assert not complaints, complaints


@cache
def losses_on_sockets():
    with Job("sockets", "training", {}) as job:
        return job.finish()


def check(name):
    network, case = name.split("/")
    start = time.monotonic()
    try:
        if case == "killed-peer":
            with Job(network, case, {"TORCH_NCCL_BLOCKING_WAIT": "1"}) as job:
                print(f"{name}: {job.finish((0, -9))[0]}")
        else:
            with Job(network, case, {}) as job:
                expected = losses_on_sockets() if case == "training" else ["", ""]
                printed = job.finish()
                assert printed == expected, f"{printed} instead of {expected}"
                job.check_path()
    except AssertionError as failure:
        print(f"{failure}\nFAIL {name} {time.monotonic() - start:.1f}", flush=True)
        return False
    print(f"ok {name} {time.monotonic() - start:.1f}", flush=True)
    return True


def time_all_reduce(jobs, size):
    """Starts it in all of these jobs, and returns the slower rank's time in each."""
    for job in jobs:
        for rank in job.ranks:
            print(size, file=rank.stdin, flush=True)
    times = [[rank.stdout.readline() for rank in job.ranks] for job in jobs]
    for job, lines in zip(jobs, times, strict=True):
        assert all(lines), job.ending()
    return [max(map(float, lines)) for lines in times]


def compare(networks):
    """Every job is started first. They then take turns, so that only one has work on the GPU."""
    with ExitStack() as stack:
        jobs = {
            (tuning, network): stack.enter_context(Job(network, "timing", settings))
            for tuning, settings in TUNINGS.items()
            for network in ["sockets", *networks]
        }
        time_all_reduce(jobs.values(), 8)
        times = {key: [] for key in jobs}
        for _ in range(5):
            for key, job in jobs.items():
                times[key] += time_all_reduce([job], 64 << 20)
        print("| NCCL's tuning | Network | Channels | 8 B | 64 MiB (range) | Against sockets |")
        print("|---|---|---|---|---|---|")
        for (tuning, network), job in jobs.items():
            own, (short,) = times[tuning, network], time_all_reduce([job], 8)
            median = statistics.median(own)
            channels = re.findall(r"(\d+) coll channels", job.log())[0]
            print(
                f"| {tuning} | {network} | {channels} | {short:.1f} ms | {median:.1f} ms "
                f"({min(own):.1f} to {max(own):.1f}) | "
                f"{statistics.median(times[tuning, 'sockets']) / median:.2f} |",
                flush=True,
            )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prefix", type=Path, help="as given to contrib/install")
parser.add_argument("pattern", nargs="?", default="", help="only the checks that match this")
parser.add_argument("--list", action="store_true", help="print their names")
parser.add_argument("--compare", action="store_true", help="time all_reduce on their networks")
parser.add_argument("--jobs", type=int, default=4, help="how many checks run side by side")
parser.add_argument("--limit", type=int, default=180, help="the seconds that each may take")
options = parser.parse_args()
names = [name for name in CHECKS if re.search(options.pattern, name)]
if not names:
    parser.error(f"no check matches {options.pattern}")
if options.list:
    print(*names, sep="\n")
elif options.compare:
    compare(list(dict.fromkeys(name.split("/")[0] for name in names)))
else:
    with ThreadPoolExecutor(options.jobs) as pool:
        sys.exit(0 if all(list(pool.map(check, names))) else 1)
