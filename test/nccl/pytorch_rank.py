"""One of two ranks of a PyTorch job. It knows nothing of UCR: pytorch.py sets its environment.

Its arguments are a case, its rank and a folder to meet in. What it prints is the case's result.
"""

import itertools
import os
import signal
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

case, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
peer = 1 - rank
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
groups = itertools.count()


def join():
    store = dist.FileStore(f"{folder}/store-{next(groups)}", 2)
    dist.init_process_group(
        "nccl", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )


def values(owner, count, seed):
    """What that rank contributes. No two elements are alike, and each call has its own."""
    return torch.arange(count, dtype=torch.int32, device=device) * (3 + owner) + 1009 * seed + owner


def every_operation(count, seed, overlap):
    """With `overlap` NCCL's kernels run on a stream of their own, else on the default stream."""

    def run(operation, *arguments):
        work = operation(*arguments, async_op=overlap)
        if overlap:
            work.wait()

    def check(what, result, expected):
        assert torch.equal(result, expected), f"{what} of {4 * count} bytes is wrong"

    both = [values(owner, count, seed) for owner in range(2)]
    run(dist.all_reduce, result := both[rank].clone())
    check("all_reduce", result, both[0] + both[1])

    run(dist.all_gather_into_tensor, result := both[rank].new_zeros(2 * count), both[rank])
    check("all_gather", result, torch.cat(both))

    run(dist.broadcast, result := both[rank].clone(), seed % 2)
    check("broadcast", result, both[seed % 2])

    parts = torch.cat([both[rank], -both[rank]])
    run(dist.all_to_all_single, result := torch.zeros_like(parts), parts)
    check("all_to_all", result, torch.cat(both) * (-1) ** rank)

    result = torch.zeros_like(both[rank])
    for sender in range(2):
        if sender == rank:
            dist.send(both[rank], peer)
        else:
            dist.recv(result, peer)
    check("send and recv", result, both[peer])


def collectives():
    join()
    counts = [1, 1, 2, 33, 1000, 8193, 65536, 300001, 1 << 21, 1 << 22, 1 << 26]
    for seed, count in enumerate(counts):
        every_operation(count, seed, overlap=seed % 2 == 1)
    dist.destroy_process_group()


def late_peer():
    """One rank's kernel spins for longer than UCR keeps idle mappings and staging buffers."""
    join()
    every_operation(1 << 22, 0, overlap=True)
    for late in range(2):
        torch.cuda.synchronize()
        time.sleep(2.0 if rank == late else 0.0)
        every_operation(1 << 22, 1 + late, overlap=True)
    dist.destroy_process_group()


def freeing():
    """cudaFree waits for NCCL's kernel, which waits for the plugin."""
    join()
    every_operation(1 << 22, 0, overlap=True)
    for seed in range(3):
        values(rank, 1 << 24, seed)
        dist.all_reduce(result := values(rank, 1 << 24, seed))
        torch.cuda.empty_cache()
        assert torch.equal(result, values(0, 1 << 24, seed) + values(1, 1 << 24, seed))
    dist.destroy_process_group()


def again():
    """Destroying the last communicator makes NCCL unload the plugin."""
    held = []
    for seed in range(3):
        join()
        every_operation(1 << 22, seed, overlap=False)
        dist.destroy_process_group()
        held.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
    assert held[-1] == held[1], f"descriptors and threads after each: {held}"


def training():
    join()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 2048)]
    layers += [torch.nn.GELU(), torch.nn.Linear(2048, 8)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers).to(device), bucket_cap_mb=4
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    teacher = torch.randn(512, 8, device=device) / 512**0.5
    torch.manual_seed(1 + rank)
    losses = []
    for _ in range(30):
        inputs = torch.randn(256, 512, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2, losses
    print(*losses)
    dist.destroy_process_group()


def killed_peer():
    join()
    every_operation(1 << 20, 0, overlap=False)
    tensor = values(rank, 1 << 24, 0)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    if rank == 1:
        time.sleep(0.5)
        with open(f"{folder}/killed", "w") as file:
            print(time.monotonic(), file=file)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(tensor, async_op=True).wait()
    except dist.DistBackendError as error:
        with open(f"{folder}/killed") as file:
            delay = time.monotonic() - float(file.read())
        assert "ncclRemoteError" in str(error) and delay < 5, (delay, error)
        print(f"ncclRemoteError {delay:.2f} s after the kill", flush=True)
        os._exit(0)
    raise AssertionError("all_reduce succeeded without its peer")


def timing():
    """For each line on stdin, a number of bytes, prints the median time of an all_reduce in ms."""
    join()
    for line in sys.stdin:
        count, times = int(line) // 4, []
        for seed in range(4):
            tensor = values(rank, count, seed)
            torch.cuda.synchronize()
            start = time.perf_counter()
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            assert torch.equal(tensor, values(0, count, seed) + values(1, count, seed))
        print(1000 * statistics.median(times[1:]), flush=True)
    dist.destroy_process_group()


globals()[case.replace("-", "_")]()
