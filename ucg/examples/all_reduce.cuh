/* An all-reduce on windows. The same kernel runs over NVLink, CUDA IPC, TCP and InfiniBand. */
#include <ucr_device.h>

/*
 * Replaces the first `count` floats of `data` with their sums over all ranks, which every rank gets
 * bit for bit. `scratch` has room for `count + gridDim.x * ranks` floats, and there is a channel
 * for each block. All blocks must fit on the GPU at once. A failure is read on the host, with
 * ucr_communicator_check.
 */
__device__ inline ucr_result_t all_reduce(ucr::Communicator communicator, ucr::Window data,
                                          ucr::Window scratch, ucr::u64 count) {
    const ucr::Block block;
    const int rank = communicator.rank(), ranks = communicator.size();
    // Each block has a shard for each rank, and each rank sums one of them.
    const ucr::u64 shards = gridDim.x * ranks, shard = (count + shards - 1) / shards;
    auto start = [&](int owner) { return (blockIdx.x * ranks + owner) * shard; };
    auto length = [&](int owner) {
        return start(owner) >= count          ? 0
               : count - start(owner) < shard ? count - start(owner)
                                              : shard;
    };
    // Puts a shard into each peer's window, and waits for theirs.
    auto exchange = [&](ucr::Window to, bool is_result) {
        ucr_result_t result = UCR_OK;
        for (int step = 1; step < ranks && !result; step++) {
            int peer = (rank + step) % ranks, owner = is_result ? rank : peer;
            ucr::Channel channel = communicator.channel(peer, blockIdx.x);
            result = length(owner) == 0
                         ? channel.signal(block)
                         : channel.put_with_signal(block, to, start(rank) * sizeof(float), data,
                                                   start(owner) * sizeof(float),
                                                   length(owner) * sizeof(float));
        }
        for (int step = 1; step < ranks && !result; step++)
            result = communicator.channel((rank + step) % ranks, blockIdx.x).wait(block);
        return result;
    };

    if (ucr_result_t failure = exchange(scratch, false)) return failure;
    for (ucr::u64 i = block.rank(); i < length(rank); i += block.size())
        for (int peer = 0; peer < ranks; peer++)
            if (peer != rank)
                data.local<float>()[start(rank) + i] += scratch.local<float>()[start(peer) + i];
    if (ucr_result_t failure = exchange(data, true)) return failure;
    // The proxy may still be reading our shard, which the next kernel is free to change.
    return communicator.flush(block);
}
