"""Reads and writes scattered pages of another process's cache through NIXL, and checks every byte.

It prints the median time of one transfer. Without `ucr run` it measures NIXL's own UCX.
"""

import argparse
import ctypes
import statistics
import time

import nixl
import numpy as np
from two_processes import run_sides, run_transfer

INITIATOR, TARGET = 0, 1


class HostPool:
    kind = "DRAM"

    def __init__(self, size):
        self.bytes = np.empty(size, "u1")
        self.address = self.bytes.ctypes.data

    def store(self, contents):
        self.bytes[:] = contents

    def load(self):
        return self.bytes


class GpuPool:
    """Memory of the first GPU. It needs only the driver."""

    kind = "VRAM"

    def __init__(self, size):
        self.driver, self.size = ctypes.CDLL("libcuda.so.1"), size
        context, address = ctypes.c_uint64(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), 0)
        self.call("cuCtxSetCurrent", context.value)
        self.call("cuMemAlloc_v2", ctypes.addressof(address), size)
        self.address = address.value

    def call(self, name, *words):
        status = getattr(self.driver, name)(*map(ctypes.c_uint64, words))
        assert status == 0, f"{name} failed with CUDA error {status}"

    def store(self, contents):
        self.call("cuMemcpyHtoD_v2", self.address, contents.ctypes.data, self.size)
        self.call("cuCtxSynchronize")

    def load(self):
        contents = np.empty(self.size, "u1")
        self.call("cuMemcpyDtoH_v2", contents.ctypes.data, self.address, self.size)
        return contents


class Cache:
    """What either side knows of one side's cache: a random half of its pages take part."""

    def __init__(self, options, owner):
        self.owner, self.page, self.size = owner, options.page, 2 * options.count * options.page
        self.chosen = np.random.default_rng(owner).permutation(2 * options.count)[: options.count]

    def contents(self, step):
        words = np.random.SFC64([self.owner, step]).random_raw(self.size // 8 + 1)
        return words.view("u1")[: self.size].reshape(-1, self.page)

    def places(self, address):
        return [(address + int(index) * self.page, self.page, 0) for index in self.chosen]


def time_transfer(agent, transfer):
    start = time.perf_counter()
    state = run_transfer(agent, transfer)
    assert state == "DONE", state
    return time.perf_counter() - start


def await_notices(agent, count):
    while count := count - len(agent.get_new_notifs().get(str(INITIATOR), [])):
        time.sleep(0.001)


def side(pipe, me, options):
    def exchange(message=None):
        pipe.send(message)
        return pipe.recv()

    mine, theirs = Cache(options, me), Cache(options, 1 - me)
    pool = (GpuPool if options.gpu else HostPool)(mine.size)
    agent = nixl.nixl_agent(str(me), nixl.nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(pool.address, mine.size, 0, "")], pool.kind)
    metadata, their_address = exchange((agent.get_agent_metadata(), pool.address))
    step = 0
    for operation, receiver in ("READ", INITIATOR), ("WRITE", TARGET):
        if me == INITIATOR:
            peer = agent.add_remote_agent(metadata)
            places = mine.places(pool.address), theirs.places(their_address)
            lists = (agent.get_xfer_descs(each, pool.kind) for each in places)
            transfer = agent.initialize_xfer(operation, *lists, peer, b"done")
        # One transfer goes alone, because a second would make up for what it had left out.
        for rounds in 1, options.rounds:
            step += 1
            expected = mine.contents(step)
            pool.store(expected.ravel())
            if me == receiver:
                expected[mine.chosen] = theirs.contents(step)[theirs.chosen]
            exchange()
            if me == INITIATOR:
                seconds = statistics.median(time_transfer(agent, transfer) for _ in range(rounds))
            else:
                await_notices(agent, rounds)
            wrong = np.flatnonzero((pool.load().reshape(expected.shape) != expected).any(axis=1))
            assert wrong.size == 0, f"after a {operation}, side {me} has wrong pages: {wrong}"
        if me == INITIATOR:
            agent.release_xfer_handle(transfer)
            speed = options.count * options.page / seconds / 1e9
            print(f"{operation:5} {seconds * 1e3:.2f} ms {speed:.2f} GB/s", flush=True)
    exchange()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=positive, default=4096, help="pages in a transfer (4096)")
    parser.add_argument("--page", type=positive, default=16384, help="bytes in a page (16384)")
    parser.add_argument("--rounds", type=positive, default=5, help="timed transfers each way (5)")
    parser.add_argument("--gpu", action="store_true", help="keep both caches in GPU memory")
    run_sides(side, parser.parse_args())
