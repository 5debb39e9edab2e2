/* The kernels of cases.c. They are built by nvcc, by NVRTC, or for threads with emulation.h. */
#include "../../ucg/examples/all_reduce.cuh"
#include "arguments.h"

using ucr::u64;

#define KERNEL(name) \
    __device__ __forceinline__ void name##_body(const Arguments &, ucr::Communicator, ucr::Window, \
                                                int, int); \
    extern "C" __global__ __launch_bounds__(512) void name(Arguments arguments) { \
        ucr::Communicator communicator = arguments.communicator; \
        name##_body(arguments, communicator, arguments.window, communicator.rank(), \
                    communicator.size()); \
    } \
    __device__ __forceinline__ void name##_body(const Arguments &arguments, \
                                                ucr::Communicator communicator, \
                                                ucr::Window window, int rank, int ranks)

/* It goes on after a failure, as the other threads would wait for one that left. */
#define CHECK(condition) \
    do { \
        if (!(condition) && !arguments.results->failed_line) \
            arguments.results->failed_line = __LINE__; \
    } while (0)
#define SUCCEEDS(call) CHECK((call) == UCR_OK)
#define EACH(i, count) for (unsigned i = threadIdx.x; i < (count); i += blockDim.x)
#define block ucr::Block()
#define thread ucr::Thread()

__device__ inline unsigned pattern(unsigned turn, unsigned index) {
    return (turn + 1) * 0x9e3779b1u + index;
}

/* Each block has 1024 words, and a barrier of its own. */
KERNEL(read_peers) {
    const u64 offset = blockIdx.x * 4096;
    CHECK(!window.pointer(-1) && !window.pointer(ranks) &&
          !window.pointer(rank, window.size() + 1));
    for (unsigned round = arguments.choice; round < arguments.choice + arguments.rounds[0];
         round++) {
        EACH (i, 1024)
            window.local<unsigned>(offset)[i] = pattern(round * ranks + rank, offset + i);
        SUCCEEDS(communicator.barrier(block, blockIdx.x));
        for (int peer = 0; peer < ranks; peer++) {
            const unsigned *theirs = window.pointer<unsigned>(peer, offset);
            CHECK(!!theirs == (arguments.mapped >> peer & 1) &&
                  !!theirs == communicator.is_mapped(peer));
            if (theirs)
                EACH (i, 1024)
                    CHECK(theirs[1023 - i] == pattern(round * ranks + peer, offset + 1023 - i));
        }
        SUCCEEDS(communicator.barrier(block, blockIdx.x));
    }
}

/* With `choice` set, the signal goes before its data. */
KERNEL(ping_pong) {
    const u64 size = SIZE_OF_BLOCK(blockIdx.x), offset = blockIdx.x * (u64)LARGEST;
    const ucr::Channel channel = communicator.channel(1 - rank, blockIdx.x);
    const bool by_block = blockIdx.x >= SIZES, is_first = threadIdx.x == 0;
    unsigned *buffer = window.local<unsigned>(offset), stale = 0;
    for (unsigned turn = 0; turn < 2 * arguments.rounds[blockIdx.x]; turn++) {
        if (turn % 2 != (unsigned)rank) {
            if (by_block) SUCCEEDS(channel.wait(block));
            else if (is_first) SUCCEEDS(channel.wait(thread));
            if (!by_block) __syncthreads();
            // From the end, which is where a copy that is overtaken has yet to arrive.
            EACH (i, size / 4) stale |= buffer[size / 4 - 1 - i] ^ pattern(turn, size / 4 - 1 - i);
            __syncthreads();
            continue;
        }
        EACH (i, size / 4) buffer[i] = pattern(turn, i);
        __syncthreads();
        if (arguments.choice) {
            SUCCEEDS(channel.signal(block));
            // Longer than the turn that a process gets on a shared GPU.
            for (u64 start = ucr::detail::nanoseconds();
                 ucr::detail::nanoseconds() - start < 10000000;)
                ucr::detail::acquire(window.local<u64>(offset));
            SUCCEEDS(channel.put(block, window, offset, window, offset, size));
        } else if (by_block) {
            SUCCEEDS(channel.put_with_signal(block, window, offset, window, offset, size));
        } else if (is_first) {
            SUCCEEDS(channel.put_with_signal(thread, window, offset, window, offset, size));
        }
        if (turn / 2 % 100 == 99 && is_first) SUCCEEDS(channel.flush(thread));
    }
    if (stale) arguments.results->stale[blockIdx.x] = 1;
    SUCCEEDS(channel.flush(block));
}

/* One thread. Eight bytes go to and fro, from each word to the next, so only an unbroken chain ends
 * right. */
KERNEL(latency) {
    const ucr::Channel channel = communicator.channel(1 - rank);
    const unsigned warm_up = 200, turns = warm_up + 2 * arguments.rounds[0];
    if (rank == 0) *window.local<u64>() = 0xfeed;
    u64 start = 0;
    for (unsigned turn = 0; turn < turns; turn++) {
        if (turn == warm_up) start = ucr::detail::nanoseconds();
        if (turn % 2 != (unsigned)rank) SUCCEEDS(channel.wait(thread));
        else SUCCEEDS(channel.put_with_signal(thread, window, 8 * turn + 8, window, 8 * turn, 8));
    }
    arguments.results->nanoseconds = ucr::detail::nanoseconds() - start;
    if (rank == 0) CHECK(window.local<u64>()[turns] == 0xfeed);
    SUCCEEDS(channel.flush(thread));
}

/* Rank `choice` sends 4 KiB, and ends without a flush. */
KERNEL(last_word) {
    const ucr::Channel channel = communicator.channel(1 - rank);
    if (rank == (int)arguments.choice) {
        EACH (i, 1024) window.local<unsigned>()[i] = pattern(0, i);
        SUCCEEDS(channel.put_with_signal(block, window, 0, window, 0, 4096));
    } else {
        SUCCEEDS(channel.wait(block));
        EACH (i, 1024) CHECK(window.local<unsigned>()[i] == pattern(0, i));
    }
}

/* Rank 0 fills the proxy's ring with puts and a signal, and then fails. They must still arrive. */
KERNEL(last_word_and_mistake) {
    const unsigned count = arguments.rounds[0];
    const ucr::Channel channel = communicator.channel(1 - rank);
    if (rank == 0) {
        EACH (i, count) {
            window.local<unsigned>()[i] = pattern(0, i);
            SUCCEEDS(channel.put(thread, window, 4 * i, window, 4 * i, 4));
        }
        SUCCEEDS(channel.signal(block));
        CHECK(communicator.channel(ranks).signal(block) == UCR_INVALID_ARGUMENT);
    } else {
        SUCCEEDS(channel.wait(block));
        EACH (i, count) CHECK(window.local<unsigned>()[i] == pattern(0, i));
    }
}

/* All threads put single bytes at once, more of them than the proxy's ring holds. */
KERNEL(flood) {
    const unsigned count = arguments.rounds[0], start = blockIdx.x * count,
                   half = window.size() / 2;
    const ucr::Channel channel = communicator.channel(1 - rank, blockIdx.x);
    EACH (i, count) {
        window.local<unsigned char>()[start + i] = i % 251 + 1 + rank;
        SUCCEEDS(channel.put(thread, window, half + start + i, window, start + i, 1));
    }
    SUCCEEDS(channel.signal(block));
    SUCCEEDS(channel.wait(block));
    EACH (i, count) CHECK(window.local<unsigned char>(half)[start + i] == i % 251 + 2 - rank);
    SUCCEEDS(channel.flush(block));
}

/* Each alignment and ragged end, into a cell of its own, whose other bytes must stay zero. */
KERNEL(ragged) {
    const unsigned CELL = 1 << 17, shifts[] = {0, 8, 4, 1},
                   sizes[] = {0, 63, 65, 16 * 512 * 9 + 15};
    const ucr::Window other = arguments.other;
    const ucr::Channel channel = communicator.channel(1 - rank);
    EACH (i, CELL) other.local<unsigned char>()[i] = i % 251 + 1;
    for (unsigned cell = 0; cell < 16; cell++) {
        SUCCEEDS(channel.put_with_signal(block, window, cell * CELL + 16, other, shifts[cell / 4],
                                         sizes[cell % 4]));
        SUCCEEDS(channel.wait(block));
    }
    for (unsigned cell = 0; cell < 16; cell++)
        EACH (i, CELL) {
            unsigned expected =
                i - 16 < sizes[cell % 4] ? (i - 16 + shifts[cell / 4]) % 251 + 1 : 0;
            CHECK(window.local<unsigned char>(cell * CELL)[i] == expected);
        }
    SUCCEEDS(channel.flush(block));
}

/* A barrier of all ranks, mapped or not. */
__device__ inline void meet(const Arguments &arguments, ucr::Communicator communicator) {
    SUCCEEDS(communicator.flush(block));
    for (int peer = 0; peer < communicator.size(); peer++)
        SUCCEEDS(communicator.channel(peer).signal(block));
    for (int peer = 0; peer < communicator.size(); peer++)
        SUCCEEDS(communicator.channel(peer).wait(block));
}

/* `endpoint` is the host's answer for offset 64 at the next rank. */
KERNEL(endpoints) {
    ucr_endpoint_t all, next, found;
    SUCCEEDS(communicator.multicast(window, 0, &all));
    SUCCEEDS(communicator.endpoint(window, 64, (rank + 1) % ranks, &next));
    CHECK(next.id == arguments.endpoint.id && next.offset == arguments.endpoint.offset);
    for (int peer = -1; peer <= ranks; peer++) {
        bool exists = peer >= 0 && peer < ranks;
        CHECK(communicator.endpoint(window, 0, peer, &found) ==
              (exists ? UCR_OK : UCR_INVALID_ARGUMENT));
        if (exists) CHECK(found.offset == all.offset && found.id != all.id);
        CHECK((found.id == next.id) == (peer == (rank + 1) % ranks));
    }
    auto at = [&](u64 offset) { return ucr_endpoint_t{all.offset + offset, all.id}; };
    unsigned *words = window.local<unsigned>();
    if (threadIdx.x == 0) words[32 + rank] = 100 + rank;
    SUCCEEDS(communicator.put(block, at(128 + 4 * rank), window, 128 + 4 * rank, 4));
    SUCCEEDS(communicator.put(block, next, window, 128 + 4 * rank, 4));
    EACH (i, 4) {
        SUCCEEDS(communicator.add(at(0), rank + 1u));
        SUCCEEDS(communicator.add(at(4), 0.5f));
        SUCCEEDS(communicator.add(at(8), 1ull << 40));
        SUCCEEDS(communicator.add(at(16), -0.25));
    }
    meet(arguments, communicator);
    CHECK(words[0] == 2u * ranks * (ranks + 1) && *window.local<float>(4) == 2.0f * ranks);
    CHECK(*window.local<u64>(8) == 4ull * ranks << 40 && *window.local<double>(16) == -ranks);
    for (int peer = 0; peer < ranks; peer++) CHECK(words[32 + peer] == 100u + peer);
    SUCCEEDS(communicator.get(block, window, 68, next, 4));
    CHECK(words[16] == 100u + (rank + ranks - 1) % ranks && words[17] == 100u + rank);
    meet(arguments, communicator);
    // A channel's flush covers the adds to its peer, whichever way they go.
    const ucr::Channel ahead = communicator.channel((rank + 1) % ranks);
    const ucr::Channel behind = communicator.channel((rank + ranks - 1) % ranks);
    for (unsigned round = 1; round <= 8; round++) {
        if (threadIdx.x == 0) SUCCEEDS(communicator.add({next.offset + 8, next.id}, 1u));
        SUCCEEDS(ahead.flush(block));
        SUCCEEDS(ahead.signal(block));
        SUCCEEDS(behind.wait(block));
        CHECK(*(volatile unsigned *)&words[18] >= round);
    }
    meet(arguments, communicator);
}

KERNEL(no_endpoints) {
    ucr_endpoint_t found;
    CHECK(communicator.multicast(window, 0, &found) == UCR_UNAVAILABLE);
    CHECK(communicator.endpoint(window, 0, rank, &found) == UCR_UNAVAILABLE);
}

/* Makes mistake `choice`, most of them as rank 0. `other` has been freed at rank 1, and `endpoint`
 * is in a freed window. */
KERNEL(mistake) {
    const ucr::Channel channel = communicator.channel(1 - rank);
    const ucr_result_t expected = arguments.choice < 2 ? UCR_TIMED_OUT : UCR_INVALID_ARGUMENT;
    ucr_result_t result = UCR_OK;
    ucr_endpoint_t own, all;
    SUCCEEDS(communicator.endpoint(window, 0, rank, &own));
    SUCCEEDS(communicator.multicast(window, 0, &all));
    // Ranges that only touch, or are the same, are no mistake.
    SUCCEEDS(communicator.put(block, own, window, 8, 8));
    SUCCEEDS(communicator.put(block, own, window, 0, 8));
    switch (arguments.choice) {
    case 0: result = channel.wait(block); break;
    case 1: result = communicator.barrier(block, 1); break;
    case 2: result = channel.put(block, window, 1, window, 0, window.size()); break;
    case 3: result = communicator.channel(ranks).signal(block); break;
    case 4: result = communicator.channel(1, 1).wait(block); break;
    case 5: result = communicator.barrier(block, 2); break;
    case 6: result = communicator.put(block, arguments.endpoint, window, 0, 4); break;
    case 7:
        channel.put_with_signal(block, arguments.other, 0, window, 0, 4);
        result = channel.flush(block);
        break;
    case 8: result = communicator.channel(rank).put(block, window, 7, window, 0, 8); break;
    case 9: result = communicator.get(block, window, 1, own, 8); break;
    case 10: result = communicator.put(block, all, window, 7, 8);
    }
    CHECK(result == expected);
    CHECK(channel.signal(block) == expected && channel.wait(block) == expected);
    CHECK(communicator.barrier(block, 1) == expected);
    CHECK(channel.flush(block) == expected && communicator.flush(block) == expected);
}

KERNEL(fill_and_sum) {
    // Each block fills and checks the part that it reduces.
    const unsigned count = arguments.choice, shards = gridDim.x * ranks;
    const unsigned part = (count + shards - 1) / shards * ranks, start = blockIdx.x * part;
    float *numbers = window.local<float>() + start;
    for (unsigned round = 0; round < arguments.rounds[0]; round++) {
        EACH (i, part)
            if (start + i < count) numbers[i] = (start + i) % 1000 + round + rank;
        SUCCEEDS(all_reduce(communicator, window, arguments.other, count));
        EACH (i, part)
            if (start + i < count)
                CHECK(numbers[i] == ((start + i) % 1000 + round) * ranks + ranks * (ranks - 1) / 2);
    }
}
