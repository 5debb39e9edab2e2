"""mpi4py with CuPy and PyTorch buffers, on two ranks and a real GPU.

With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, PyTorch's tensors are virtual memory that
spans several chunks.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
import torch
from mpi4py import MPI

world = MPI.COMM_WORLD
POISON = 0xA5
OFFSET = 3

# How to move an array to each kind of memory, and back.
KINDS = {
    "cupy": (cupy.asarray, cupy.asnumpy),
    "torch": (lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()),
    "numpy": (numpy.copy, numpy.asarray),
}


def send_or_receive(buffer):
    if world.rank == 0:
        world.Send([buffer, MPI.BYTE], 1)
    else:
        world.Recv([buffer, MPI.BYTE], 0)


def slices_arrive_from_any_thread():
    random = numpy.random.default_rng(1)
    sizes = (8, 4 << 20, 24 << 20)
    for source, destination, size, threaded in itertools.product(KINDS, KINDS, sizes, (0, 1)):
        upload, download = KINDS[destination if world.rank else source]
        poisoned = numpy.full(size + 2 * OFFSET, POISON, numpy.uint8)
        wanted = poisoned.copy()
        wanted[OFFSET:-OFFSET] = numpy.frombuffer(random.bytes(size), numpy.uint8)
        buffer = upload(poisoned if world.rank else wanted)
        torch.cuda.synchronize()
        # The frameworks bind a context as they describe a buffer, so that is done on this thread.
        message = MPI.buffer(buffer[OFFSET:-OFFSET])
        if threaded:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(send_or_receive, message).result()
        else:
            send_or_receive(message)
        assert numpy.array_equal(download(buffer), wanted), (source, destination, size, threaded)


def exchanges_survive_emptied_caches():
    peer = 1 - world.rank
    for step in range(4):
        mine = torch.full((8 << 20,), 10 * step + world.rank, dtype=torch.int32, device="cuda")
        theirs = cupy.full(8 << 20, -1, cupy.int32)
        torch.cuda.synchronize()
        world.Sendrecv(mine, peer, recvbuf=theirs, source=peer)
        assert (theirs.get() == 10 * step + peer).all(), step
        del mine, theirs
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


def segments_are_as_configured():
    tensor = torch.empty(1 << 20, device="cuda")
    wanted = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    assert {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()} == {wanted}
    del tensor


segments_are_as_configured()
slices_arrive_from_any_thread()
exchanges_survive_emptied_caches()
print(f"rank {world.rank}: passed")
