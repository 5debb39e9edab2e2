"""Moves data between two processes through an unmodified wheel, and checks whose UCX they mapped.

usage: wheels.py nixl|ucxx UCR_PREFIX
"""

import asyncio
import importlib
import re
import sys
from pathlib import Path

import numpy as np
from two_processes import run_sides, run_transfer

SIZES = [8, 4096, 3 << 20]


def pattern(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, dtype="u1")


def check_maps():
    mapped = re.findall(r"/\S*/libuc[pstm][-_.]\S*", Path("/proc/self/maps").read_text())
    folders = {Path(file).parent for file in mapped}
    assert folders == {Path(sys.argv[2], "lib/ucr").resolve()}, folders


def nixl_side(pipe, me):
    """Each side reads the other's first buffer, and writes to its second."""
    nixl = importlib.import_module("nixl")
    agent = nixl.nixl_agent(str(me), nixl.nixl_agent_config(backends=["UCX"]))
    size = SIZES[-1]
    buffers = [pattern(size, me), np.zeros(size, "u1"), np.zeros(size, "u1")]
    mine = [(buffer.ctypes.data, size, 0) for buffer in buffers]
    agent.register_memory([(*place, "") for place in mine], "DRAM")
    spare = np.zeros(size, "u1")
    gone = (spare.ctypes.data, size, 0)
    registration = agent.register_memory([(*gone, "")], "DRAM")
    metadata = agent.get_agent_metadata()
    agent.deregister_memory(registration)
    pipe.send((metadata, mine, gone))
    metadata, theirs, gone = pipe.recv()
    peer = agent.add_remote_agent(metadata)

    def run(operation, *places):
        lists = (agent.get_xfer_descs(each, "DRAM") for each in places)
        transfer = agent.initialize_xfer(operation, *lists, peer, operation.encode())
        try:
            return run_transfer(agent, transfer)
        except nixl.nixlBackendError:
            return "ERR"
        finally:
            agent.release_xfer_handle(transfer)

    # NIXL frees every get but the last, so only its flush can tell of the first.
    assert run("READ", [mine[2], mine[2]], [gone, theirs[0]]) == "ERR"
    assert run("READ", [mine[2]], [theirs[0]]) == "DONE"
    assert run("WRITE", [mine[0]], [theirs[1]]) == "DONE"
    notices = []
    while len(notices) < 2:
        notices += agent.get_new_notifs().get(str(1 - me), [])
    assert notices == [b"READ", b"WRITE"], notices
    assert all(np.array_equal(buffer, pattern(size, 1 - me)) for buffer in buffers[1:])
    pipe.send(None)
    pipe.recv()


async def ucxx_side(pipe, me):
    """One side listens and the other connects. Then each sends the other a message of each size."""
    ucxx = importlib.import_module("ucxx")
    assert "libucx" in sys.modules, "ucxx has not tried to open its own UCX"
    ucxx.init()
    done = asyncio.get_running_loop().create_future()

    async def exchange(endpoint):
        for size in SIZES:
            received = np.zeros(size, "u1")
            await asyncio.gather(endpoint.send(pattern(size, me)), endpoint.recv(received))
            assert np.array_equal(received, pattern(size, 1 - me))
        pipe.send(None)
        await asyncio.to_thread(pipe.recv)
        await endpoint.close()
        done.set_result(None)

    if me == 0:
        listener = ucxx.create_listener(exchange)
        pipe.send(listener.port)
    else:
        await exchange(await ucxx.create_endpoint("127.0.0.1", pipe.recv()))
    await asyncio.wait_for(done, 60)


def side(pipe, me):
    if sys.argv[1] == "nixl":
        nixl_side(pipe, me)
    else:
        asyncio.run(ucxx_side(pipe, me))
    check_maps()


if __name__ == "__main__":
    run_sides(side)
