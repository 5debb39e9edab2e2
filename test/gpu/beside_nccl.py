"""NCCL collectives on PyTorch's streams, mixed with mpi4py transfers of new GPU tensors.

    mpirun -n 2 python beside_nccl.py UCR_PREFIX sockets|plugin|plugin-gpu

In each round one rank's collective is already running, and waits for the other, which joins only
after an MPI exchange. The other also frees its cached memory, which the first has mapped. A driver
call that waits for the running collective therefore stops both ranks.
"""

import faulthandler
import os
import sys
import tempfile
import time

from mpi4py import MPI

ROUNDS = 200
PAUSES = {10: 3.0, 75: 2.0, 140: 3.0}
world = MPI.COMM_WORLD
prefix, network = sys.argv[1:]

# The ranks pass for two hosts, so that NCCL lets them share a GPU.
os.environ |= {"NCCL_HOSTID": str(world.rank), "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
plugin = {"NCCL_NET_PLUGIN": f"{prefix}/lib/libnccl-net-ucr.so", "NCCL_NET": "UCR"}
os.environ |= {
    "sockets": {"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"},
    "plugin": plugin,
    "plugin-gpu": plugin | {"NCCL_NET_GDR_LEVEL": "SYS"},
}[network]

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def new_tensor(value, length):
    tensor = torch.full((length,), value, dtype=torch.int32, device="cuda")
    torch.cuda.current_stream().synchronize()
    return tensor


def run_round(step):
    peer, leads = 1 - world.rank, step // 5 % 2 == world.rank
    total = new_tensor(step + world.rank, 1 << 16)
    if leads:
        collective = dist.all_reduce(total, async_op=True)
    else:
        torch.cuda.empty_cache()
    time.sleep(PAUSES.get(step, 0))
    length = (1 << 18) * (1 + step % 7)
    mine, theirs = new_tensor(2 * step + world.rank, length), new_tensor(-1, length)
    world.Sendrecv(mine, peer, recvbuf=theirs, source=peer)
    if not leads:
        collective = dist.all_reduce(total, async_op=True)
    collective.wait()
    assert (theirs.cpu() == 2 * step + peer).all() and (total.cpu() == 2 * step + 1).all(), step


with tempfile.TemporaryDirectory() as folder:
    store = f"file://{world.bcast(folder)}/store"
    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=store, rank=world.rank, world_size=2)
    # NCCL connects, and PyTorch loads its kernels, with both ranks present.
    dist.all_reduce(new_tensor(0, 1 << 16))
    torch.cuda.synchronize()
    slowest = 0.0
    for step in range(ROUNDS):
        faulthandler.dump_traceback_later(15, exit=True)
        start = time.monotonic()
        run_round(step)
        slowest = max(slowest, time.monotonic() - start - PAUSES.get(step, 0))
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()
    world.Barrier()
print(f"rank {world.rank}: {ROUNDS} rounds, the slowest in {slowest:.3f} s without its pause")
