/*
 * UCR inside CUDA kernels: pointers to peers' windows, barriers, channels and logical endpoints.
 *
 * This one file is all that a kernel includes, under nvcc or NVRTC, for compute capability 7.0 or
 * later. To other compilers it gives only the handles that the host passes to kernels.
 * docs/device-api.md is the manual.
 */
#ifndef UCR_DEVICE_H
#define UCR_DEVICE_H

/* What a call of the group interface comes to, on the host or in a kernel. */
typedef enum {
    UCR_OK = 0,
    UCR_INVALID_ARGUMENT, /* such as a rank, a channel or a range that does not exist */
    UCR_INVALID_USAGE,    /* it is switched off, or the ranks ask for different things */
    UCR_UNAVAILABLE,      /* there is no GPU, or logical endpoints are off or cannot be had */
    UCR_TIMED_OUT,
    UCR_PEER_LOST, /* a rank died, left or cannot be reached */
    UCR_OUT_OF_MEMORY,
    UCR_SYSTEM_ERROR
} ucr_result_t;

/* A place in a window of one rank, or of all. It is resolved in software: no GPU decodes it. */
typedef struct {
    unsigned long long offset; /* the same on every rank; add to it to move within the window */
    unsigned id;               /* another for each rank, and one more for multicast; never 0 */
} ucr_endpoint_t;

/* A kernel takes these two by value, as ucr::Window and ucr::Communicator. The fields are UCR's. */
typedef struct {
    const unsigned long long *row; /* origin, size, and each rank's address or 0 */
    char *base;
    unsigned long long origin, bytes;
    int ranks, unused;
} ucr_device_window_t;

typedef struct {
    ucr_device_window_t counters;
    const unsigned long long *directory; /* the rows of all windows */
    char *mailbox;                       /* host memory, shared with the proxy */
    unsigned long long timeout_ns;
    int own_rank;
    unsigned channels, barriers, flags;
} ucr_device_communicator_t;

#if defined(__CUDACC__) || defined(UCR_DEVICE_EMULATION)

#define UCR_INLINE __device__ __forceinline__

namespace ucr {

typedef unsigned long long u64;

/* What follows in `detail` mirrors ucg/src/layout.rs. */
namespace detail {

enum : u64 {
    WINDOW_BITS = 40,
    WINDOWS = 1024,
    RING = 1024,
    INLINE = 64,
    MULTICAST = 0xffffffff,
    NO_LANE = ~0ull
};
enum : unsigned { ENDPOINTS = 1, DIRECT_ADDS = 2, ONE_GPU = 4 };
enum Kind { PUT = 1, GET, ADD_INTEGER, ADD_FLOAT, FLUSH, WAIT, BARRIER, PUT_INLINE };

struct Command {
    u64 sequence, kind, peer, remote, local, size, lane, unused;
    char payload[INLINE];
};

/* One peer's signals on one lane. The lanes are the channels, and then the barriers. */
struct Counter {
    u64 arrived, awaited, sent, unused[5];
};

/* The start of the counters' window, before the counters. */
struct State {
    u64 issued, done, failure, unused[5];
};

/* It is followed by the counters of the signals that come through the proxy. */
struct Mailbox {
    u64 done, abort, unused[6];
    u64 failure, kind, peer, lane, unused_too[4];
    Command ring[RING];
};

struct alignas(16) Wide {
    u64 low, high;
};

#ifndef UCR_DEVICE_EMULATION
/* `near` narrows the scope to this GPU, so that a release need not wait for the others. */
UCR_INLINE u64 acquire(const u64 *word, bool near = false) {
    u64 value;
    if (near) asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    else asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

UCR_INLINE void release(u64 *word, u64 value, bool near = false) {
    if (near) asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
    else asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

UCR_INLINE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif

/* Copies whole `T`s, several loads at a time to hide their latency, and returns their bytes. */
template <class T, int BATCH>
UCR_INLINE u64 copy_as(char *to, const char *from, u64 size, u64 me, u64 all) {
    u64 count = size / sizeof(T), at = me;
#pragma unroll 1
    for (; at + (BATCH - 1) * all < count; at += BATCH * all) {
        T held[BATCH];
        for (int i = 0; i < BATCH; i++) held[i] = ((const T *)from)[at + i * all];
        for (int i = 0; i < BATCH; i++) ((T *)to)[at + i * all] = held[i];
    }
#pragma unroll 1
    for (; at < count; at += all) ((T *)to)[at] = ((const T *)from)[at];
    return count * sizeof(T);
}

/* The part of thread `me`, of `all`, in a copy. */
template <int BATCH> UCR_INLINE void copy(char *to, const char *from, u64 size, u64 me, u64 all) {
    u64 bits = (u64)to | (u64)from, at = 0;
    if (bits % 16 == 0) at = copy_as<Wide, BATCH>(to, from, size, me, all);
    if (bits % 8 == 0) at += copy_as<u64, BATCH>(to + at, from + at, size - at, me, all);
    if (bits % 4 == 0) at += copy_as<unsigned, BATCH>(to + at, from + at, size - at, me, all);
#pragma unroll 1
    for (at += me; at < size; at += all) to[at] = from[at];
}

UCR_INLINE bool fits(u64 offset, u64 size, u64 room) {
    return offset <= room && size <= room - offset;
}

} // namespace detail

/*
 * Teams: who makes a call. Every member calls, with the same arguments, and gets the same result.
 * What any of them wrote before the call counts as written before it.
 */
struct Thread {
    static const int BATCH = 8;
    UCR_INLINE unsigned rank() const { return 0; }
    UCR_INLINE unsigned size() const { return 1; }
    UCR_INLINE bool any(bool value) const { return value; }
};

struct Block {
    static const int BATCH = 4;
    UCR_INLINE unsigned rank() const {
        return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    }
    UCR_INLINE unsigned size() const { return blockDim.x * blockDim.y * blockDim.z; }
    UCR_INLINE bool any(bool value) const { return __syncthreads_or(value); }
};

struct Window : ucr_device_window_t {
    Window() = default;
    __host__ __device__ Window(const ucr_device_window_t &handle) : ucr_device_window_t(handle) {}

    UCR_INLINE u64 size() const { return bytes; }

    /* This rank's memory, `offset` bytes in. */
    template <class T = char> UCR_INLINE T *local(u64 offset = 0) const {
        return (T *)(base + offset);
    }

    /* The same place at `peer`. Null if that cannot be reached by load and store, or does not
     * exist. */
    template <class T = char> UCR_INLINE T *pointer(int peer, u64 offset = 0) const {
        u64 address = peer >= 0 && peer < ranks && offset <= bytes ? row[2 + peer] : 0;
        return address ? (T *)(address + offset) : nullptr;
    }
};

struct Channel;

/*
 * The first failure of any operation but a query is kept: it ends the communicator's waits, fails
 * its later signals, barriers and flushes, and the host reads its cause with
 * ucr_communicator_check. A failure of the proxy stops the proxy's own signals at once, but is kept
 * only once a wait or a flush has seen it. Until then signals return UCR_OK, and those to mapped
 * peers arrive.
 */
struct Communicator : ucr_device_communicator_t {
    Communicator() = default;
    __host__ __device__ Communicator(const ucr_device_communicator_t &handle)
        : ucr_device_communicator_t(handle) {}

    UCR_INLINE int rank() const { return own_rank; }
    UCR_INLINE int size() const { return counters.ranks; }

    /* Whether `peer` can be reached by load and store. */
    UCR_INLINE bool is_mapped(int peer) const { return Window(counters).pointer(peer); }

    /* One end of the channel `index` between this rank and `peer`. Make it once, outside loops. */
    UCR_INLINE Channel channel(int peer, unsigned index = 0) const;

    /*
     * Waits until a team of each mapped peer has come to the barrier `index`. Then it sees what
     * they stored before. Teams that run at the same time need an index each.
     */
    template <class Team> UCR_INLINE ucr_result_t barrier(Team team, unsigned index = 0) const;

    /* Waits until this rank's earlier operations are complete, here and at every peer. */
    template <class Team> UCR_INLINE ucr_result_t flush(Team team) const {
        return flush(team, -1, true);
    }

    /* The logical endpoint of `offset` in `window` at `peer`. */
    UCR_INLINE ucr_result_t endpoint(Window window, u64 offset, int peer,
                                     ucr_endpoint_t *found) const {
        ucr_result_t result = multicast(window, offset, found);
        if (result) return result;
        found->id = is_rank(peer) ? peer + 1 : 0;
        return found->id ? UCR_OK : UCR_INVALID_ARGUMENT;
    }

    /* The logical endpoint of `offset` in `window` at every rank, this one included. */
    UCR_INLINE ucr_result_t multicast(Window window, u64 offset, ucr_endpoint_t *found) const {
        *found = ucr_endpoint_t{};
        if (!(flags & detail::ENDPOINTS)) return UCR_UNAVAILABLE;
        if (!holds(window, offset, 0)) return UCR_INVALID_ARGUMENT;
        found->offset = window.origin + offset;
        found->id = detail::MULTICAST;
        return UCR_OK;
    }

    /* Copies `size` bytes of this rank's window to an endpoint. They have arrived after a flush. */
    template <class Team>
    UCR_INLINE ucr_result_t put(Team team, ucr_endpoint_t to, Window from, u64 offset,
                                u64 size) const {
        Window window;
        ucr_result_t result = resolve(detail::PUT, to, size, &window);
        for (int peer = first(to); !result && peer <= last(to); peer++)
            result = transfer(team, detail::PUT, peer, window, to.offset - window.origin, from,
                              offset, size);
        return result;
    }

    /* Copies `size` bytes from one rank's endpoint into this rank's window, and waits for them. */
    template <class Team>
    UCR_INLINE ucr_result_t get(Team team, Window to, u64 offset, ucr_endpoint_t from,
                                u64 size) const {
        Window window;
        ucr_result_t result = resolve(detail::GET, from, size, &window);
        if (result) return result;
        return transfer(team, detail::GET, first(from), window, from.offset - window.origin, to,
                        offset, size);
    }

    /* Adds to the aligned number at an endpoint, atomically. It is done after a flush. */
    UCR_INLINE ucr_result_t add(ucr_endpoint_t to, unsigned value) const {
        return add(to, value, detail::ADD_INTEGER);
    }
    UCR_INLINE ucr_result_t add(ucr_endpoint_t to, u64 value) const {
        return add(to, value, detail::ADD_INTEGER);
    }
    UCR_INLINE ucr_result_t add(ucr_endpoint_t to, float value) const {
        return add(to, value, detail::ADD_FLOAT);
    }
    UCR_INLINE ucr_result_t add(ucr_endpoint_t to, double value) const {
        return add(to, value, detail::ADD_FLOAT);
    }

  private:
    friend struct Channel;

    UCR_INLINE detail::State *state() const { return (detail::State *)counters.base; }
    UCR_INLINE detail::Mailbox *box() const { return (detail::Mailbox *)mailbox; }
    UCR_INLINE bool is_rank(int peer) const { return peer >= 0 && peer < size(); }
    UCR_INLINE int peer_of(ucr_endpoint_t at) const {
        return at.id == detail::MULTICAST ? -1 : (int)at.id - 1;
    }
    UCR_INLINE int first(ucr_endpoint_t at) const {
        return at.id == detail::MULTICAST ? 0 : at.id - 1;
    }
    UCR_INLINE int last(ucr_endpoint_t at) const {
        return at.id == detail::MULTICAST ? size() - 1 : at.id - 1;
    }

    UCR_INLINE const u64 *row_of(u64 offset) const {
        return directory + (offset >> detail::WINDOW_BITS) % detail::WINDOWS * (2 + size());
    }

    /* Whether the window is this group's, and has the range. */
    UCR_INLINE bool holds(const Window &window, u64 offset, u64 size) const {
        return window.row == row_of(window.origin) && detail::fits(offset, size, window.bytes);
    }

    /* Tells the host, if this is the first failure. */
    UCR_INLINE ucr_result_t fail(ucr_result_t result, detail::Kind kind, int peer, u64 lane) const {
        if (atomicCAS(&state()->failure, 0ull, (u64)result) == 0) {
            box()->kind = kind, box()->peer = (long long)peer, box()->lane = lane;
            detail::release(&box()->failure, result);
        }
        return result;
    }

    /* The failure that is kept, if any. The members of a team may see it at different times. */
    UCR_INLINE ucr_result_t failure() const {
        return (ucr_result_t)(*(volatile u64 *)&state()->failure);
    }

    /* Brings the team together, with one result. */
    template <class Team> UCR_INLINE ucr_result_t join(Team team, ucr_result_t own) const {
        return team.any(own) ? (ucr_result_t)detail::acquire(&state()->failure) : UCR_OK;
    }

    /* Spins until `*word` is at least `value`. */
    UCR_INLINE ucr_result_t reach(const u64 *word, u64 value, bool near, detail::Kind kind,
                                  int peer, u64 lane) const {
        u64 start = 0;
        for (unsigned polls = 1; detail::acquire(word, near) < value; polls++) {
            if (polls % 256) continue;
            u64 failure = detail::acquire(&state()->failure), now = detail::nanoseconds();
            if (!failure) failure = detail::acquire(&box()->abort);
            if (!start) start = now;
            if (!failure && now > start && now - start >= timeout_ns) failure = UCR_TIMED_OUT;
            if (failure) return fail((ucr_result_t)failure, kind, peer, lane);
        }
        return UCR_OK;
    }

    /* Hands a command to the proxy, with its `payload` if it has one. A get and a flush are waited
     * for. */
    UCR_INLINE ucr_result_t post(detail::Kind kind, int peer, u64 remote, u64 local, u64 size,
                                 u64 lane, const char *payload = nullptr) const {
        u64 ticket = atomicAdd(&state()->issued, 1ull);
        // `done` here is some earlier value of the proxy's, and spares most calls a read of host
        // memory.
        if (ticket >= detail::acquire(&state()->done, true) + detail::RING) {
            ucr_result_t result =
                reach(&box()->done, ticket + 1 - detail::RING, false, kind, peer, lane);
            if (result) return result;
            detail::release(&state()->done, detail::acquire(&box()->done), true);
        }
        detail::Command *slot = &box()->ring[ticket % detail::RING];
        if (payload) detail::copy<1>(slot->payload, payload, size, 0, 1);
        slot->kind = payload ? detail::PUT_INLINE : kind, slot->peer = (long long)peer,
        slot->remote = remote;
        slot->local = local, slot->size = size, slot->lane = lane;
        detail::release(&slot->sequence, ticket + 1);
        if (kind != detail::GET && kind != detail::FLUSH) return UCR_OK;
        return reach(&box()->done, ticket + 1, false, kind, peer, lane);
    }

    template <class Team> UCR_INLINE ucr_result_t flush(Team team, int peer, bool by_proxy) const {
        ucr_result_t result = UCR_OK;
        team.any(false);
        if (team.rank() == 0) {
            __threadfence_system();
            result = failure();
            if (!result && by_proxy && detail::acquire(&state()->issued, true))
                result = post(detail::FLUSH, peer, 0, 0, 0, detail::NO_LANE);
        }
        return join(team, result);
    }

    /* A put or a get. Through the proxy, a put can take a signal on `lane` along. */
    template <class Team>
    UCR_INLINE ucr_result_t transfer(Team team, detail::Kind kind, int peer, const Window &remote,
                                     u64 there, const Window &own, u64 here, u64 size,
                                     u64 lane = detail::NO_LANE) const {
        if (!holds(remote, there, size) || !holds(own, here, size))
            return fail(UCR_INVALID_ARGUMENT, kind, peer, lane);
        char *mapped = remote.pointer(peer, there), *local = own.local(here);
        u64 distance = mapped > local ? (u64)mapped - (u64)local : (u64)local - (u64)mapped;
        if (peer == rank() && distance && distance < size)
            return fail(UCR_INVALID_ARGUMENT, kind, peer, lane);
        ucr_result_t result = UCR_OK;
        team.any(false);
        // No signal follows a failure, which may have been that of an earlier put.
        if (team.rank() == 0 && lane != detail::NO_LANE) result = failure();
        if (!mapped) {
            // Short data that a peer waits for goes in the command, which saves a copy and a round
            // trip.
            const char *payload =
                lane != detail::NO_LANE && size <= detail::INLINE ? local : nullptr;
            if (team.rank() == 0 && !result)
                result =
                    post(kind, peer, remote.origin + there, own.origin + here, size, lane, payload);
        } else if (mapped != local) {
            char *to = kind == detail::GET ? local : mapped,
                 *from = kind == detail::GET ? mapped : local;
            detail::copy<Team::BATCH>(to, from, size, team.rank(), team.size());
        }
        return join(team, result);
    }

    /* Finds the window that has `size` bytes at an endpoint. */
    UCR_INLINE ucr_result_t resolve(detail::Kind kind, ucr_endpoint_t at, u64 size,
                                    Window *window) const {
        const u64 *row = row_of(at.offset);
        window->row = row, window->origin = row[0], window->bytes = row[1],
        window->ranks = counters.ranks;
        bool exists = at.id == detail::MULTICAST ? kind != detail::GET : is_rank(first(at));
        if (!(flags & detail::ENDPOINTS))
            return fail(UCR_UNAVAILABLE, kind, peer_of(at), detail::NO_LANE);
        if (exists && window->origin &&
            detail::fits(at.offset - window->origin, size, window->bytes))
            return UCR_OK;
        return fail(UCR_INVALID_ARGUMENT, kind, peer_of(at), detail::NO_LANE);
    }

    template <class T>
    UCR_INLINE ucr_result_t add(ucr_endpoint_t to, T value, detail::Kind kind) const {
        if (to.offset % sizeof(T))
            return fail(UCR_INVALID_ARGUMENT, kind, peer_of(to), detail::NO_LANE);
        u64 bits = 0;
        memcpy(&bits, &value, sizeof value);
        Window window;
        ucr_result_t result = resolve(kind, to, sizeof(T), &window);
        // The proxy's adds are not atomic with a kernel's, so all of a group's adds go one way.
        for (int peer = first(to); !result && peer <= last(to); peer++) {
            if (flags & detail::DIRECT_ADDS)
                atomicAdd_system(window.pointer<T>(peer, to.offset - window.origin), value);
            else result = post(kind, peer, to.offset, bits, sizeof(T), detail::NO_LANE);
        }
        return result;
    }
};

/*
 * One end of an ordered path to a peer: by load and store if the peer is mapped, else through the
 * proxy. Its counts last from one kernel to the next. One team at a time may signal on it, and one
 * wait.
 */
struct Channel {
    /* Copies `size` bytes of this rank's `from` to the peer's `to`. The source is in use until a
       flush, or until the peer has answered a later signal. */
    template <class Team>
    UCR_INLINE ucr_result_t put(Team team, Window to, u64 to_offset, Window from, u64 from_offset,
                                u64 size) const {
        if (!own) return refuse(detail::PUT);
        return communicator.transfer(team, detail::PUT, peer, to, to_offset, from, from_offset,
                                     size);
    }

    /* Ends one wait of the peer's, which then sees all that was put or stored before. */
    template <class Team> UCR_INLINE ucr_result_t signal(Team team) const {
        return put_with_signal(team, communicator.counters, 0, communicator.counters, 0, 0);
    }

    template <class Team>
    UCR_INLINE ucr_result_t put_with_signal(Team team, Window to, u64 to_offset, Window from,
                                            u64 from_offset, u64 size) const {
        if (!own) return refuse(detail::PUT);
        // Another member may have just signalled by itself.
        team.any(false);
        bool stores = theirs && team.rank() == 0;
        // Loaded first, so that its latency overlaps the copy's.
        u64 sent = stores ? own->sent : 0;
        ucr_result_t result = communicator.transfer(team, detail::PUT, peer, to, to_offset, from,
                                                    from_offset, size, lane);
        if (stores && !result) send(sent);
        return result;
    }

    /* Waits for the peer's next signal. */
    template <class Team> UCR_INLINE ucr_result_t wait(Team team) const {
        if (!own) return refuse(detail::WAIT);
        team.any(false);
        return communicator.join(team, team.rank() == 0 ? receive(detail::WAIT) : UCR_OK);
    }

    /* Waits until the earlier operations to the peer have arrived, and their sources are free. */
    template <class Team> UCR_INLINE ucr_result_t flush(Team team) const {
        bool adds_by_proxy =
            (communicator.flags & (detail::ENDPOINTS | detail::DIRECT_ADDS)) == detail::ENDPOINTS;
        return own ? communicator.flush(team, peer, !theirs || adds_by_proxy)
                   : refuse(detail::FLUSH);
    }

  private:
    friend struct Communicator;

    UCR_INLINE Channel(const Communicator &of, int peer, u64 lane, bool exists)
        : communicator(of), peer(peer), lane(lane), own(nullptr), theirs(nullptr) {
        if (!exists || !of.is_rank(peer)) return;
        Window window(of.counters);
        detail::Counter *mapped = window.pointer<detail::Counter>(peer, sizeof(detail::State));
        own = window.local<detail::Counter>(sizeof(detail::State)) + index(peer);
        theirs = mapped ? mapped + index(of.rank()) : nullptr;
    }

    UCR_INLINE u64 index(int rank) const { return lane * communicator.size() + rank; }
    UCR_INLINE bool is_near() const { return theirs && communicator.flags & detail::ONE_GPU; }

    UCR_INLINE ucr_result_t refuse(detail::Kind kind) const {
        return communicator.fail(UCR_INVALID_ARGUMENT, kind, peer, lane);
    }

    /* A store and no atomic, as GPUs that are joined by PCIe have none on each other's memory. */
    UCR_INLINE void send(u64 sent) const {
        own->sent = sent + 1;
        detail::release(&theirs->arrived, sent + 1, is_near());
    }

    UCR_INLINE ucr_result_t receive(detail::Kind kind) const {
        const detail::Counter *counter =
            theirs ? own : (detail::Counter *)(communicator.box() + 1) + index(peer);
        return communicator.reach(&counter->arrived, ++own->awaited, is_near(), kind, peer, lane);
    }

    Communicator communicator;
    int peer;
    u64 lane;
    /* Null if the channel does not exist, and if the peer is not mapped. */
    detail::Counter *own, *theirs;
};

UCR_INLINE Channel Communicator::channel(int peer, unsigned index) const {
    return Channel(*this, peer, index, index < channels);
}

template <class Team>
UCR_INLINE ucr_result_t Communicator::barrier(Team team, unsigned index) const {
    u64 lane = (u64)channels + index;
    if (index >= barriers) return fail(UCR_INVALID_ARGUMENT, detail::BARRIER, rank(), lane);
    team.any(false);
    ucr_result_t result = failure();
    for (int peer = team.rank(); !result && peer < size(); peer += team.size()) {
        Channel to(*this, peer, lane, peer != rank());
        if (to.theirs) to.send(to.own->sent);
    }
    for (int peer = team.rank(); !result && peer < size(); peer += team.size()) {
        Channel from(*this, peer, lane, peer != rank());
        if (from.theirs) result = from.receive(detail::BARRIER);
    }
    return join(team, result);
}

} // namespace ucr

#undef UCR_INLINE
#endif
#endif
