/* Every collective, blocking and not, in place and not, against results worked out locally.
 *
 *   collectives MEMORY
 *
 * MEMORY has a letter for each kind of buffer, which ranks and calls take in turns: h for the host's, and for a GPU's,
 * d (cuMemAlloc), m (managed) or p (a pool's). A capital D gives each rank a GPU of its own. */
#include <mpi.h>

#include "../gpu/driver_calls.h"
#include "ranks.h"
#include <complex.h>
#include <string.h>

enum { GUARD = 16, POISON = 0xa5 };

static const char *memory;
static int turn;

typedef struct {
    char kind, *base, *data;
    size_t size;
} Buffer;

static void copy(const Buffer *buffer, void *to, const void *from, size_t size)
{
    if (buffer->kind == 'h')
        memcpy(to, from, size);
    else
        MUST(cuMemcpy((Address)to, (Address)from, size));
}

/* Poisoned, apart from the `given` bytes at `offset`. */
static Buffer make(size_t size, const void *bytes, size_t offset, size_t given)
{
    /* Every rank has the same kind in one turn of three. */
    size_t kinds = strlen(memory), whole = size + 2 * GUARD;
    Buffer buffer = {memory[(turn / 3 + turn % 3 * (rank + !bytes)) % kinds], .size = size};
    Address *address = (Address *)&buffer.base;
    switch (buffer.kind) {
    case 'h': buffer.base = malloc(whole); break;
    case 'm': MUST(cuMemAllocManaged(address, whole, ATTACH_GLOBAL)); break;
    case 'p': MUST(cuMemAllocAsync(address, whole, NULL)); break;
    default: MUST(cuMemAlloc(address, whole));
    }
    char *image = memset(malloc(whole), POISON, whole);
    if (bytes)
        memcpy(image + GUARD + offset, bytes, given);
    copy(&buffer, buffer.base, image, whole);
    free(image);
    buffer.data = buffer.base + GUARD;
    return buffer;
}

/* Frees it, and gives a copy of its data. */
static char *take(Buffer buffer)
{
    char *image = malloc(buffer.size + 2 * GUARD);
    copy(&buffer, image, buffer.base, buffer.size + 2 * GUARD);
    for (int at = 0; at < GUARD; at++)
        CHECK(image[at] == (char)POISON && image[GUARD + buffer.size + at] == (char)POISON);
    if (buffer.kind == 'h')
        free(buffer.base);
    else
        MUST(cuMemFree((Address)buffer.base));
    return memmove(image, image + GUARD, buffer.size);
}

#define CALL(blocking, started, ...)                                                               \
    do {                                                                                           \
        MPI_Request request;                                                                       \
        if (turn % 2 == 0)                                                                         \
            blocking(__VA_ARGS__);                                                                 \
        else if (started(__VA_ARGS__, &request) == MPI_SUCCESS)                                    \
            MPI_Wait(&request, MPI_STATUS_IGNORE);                                                 \
    } while (0)

enum kind { BCAST, REDUCE, ALLREDUCE, REDUCE_SCATTER, GATHER, SCATTER, ALLGATHER, ALLTOALL, KINDS };

static int element(int from, int to, int index) { return turn + 3 * from + 101 * to + 7 * index; }

static void one_call(MPI_Comm comm, enum kind kind, int count, int uneven, int in_place)
{
    int me, size;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    int root = ++turn % size, sums = kind == REDUCE || kind == ALLREDUCE || kind == REDUCE_SCATTER;
    int gives_all = kind == REDUCE_SCATTER || kind == ALLTOALL || (kind == SCATTER && me == root);
    int gets_all = kind == ALLGATHER || kind == ALLTOALL || (kind == GATHER && me == root);
    int gets = gets_all || (kind != GATHER && (kind != REDUCE || me == root));
    in_place &= kind != BCAST && kind != REDUCE_SCATTER && gets && (kind != SCATTER || me == root);

    /* Some blocks are empty. An all-to-all's are the same both ways, as they must be in place. */
    int counts[size], starts[size], total = 0;
    for (int peer = 0; peer < size; total += counts[peer++]) {
        counts[peer] = uneven ? count * ((peer + turn + (kind == ALLTOALL) * me) % 3) / 2 : count;
        starts[peer] = total;
    }
    int own = counts[me], given = gives_all ? total : own, room = gets_all ? total : own;
    int *values = malloc(given * sizeof(int) + 1);
    for (int to = 0; to < (gives_all ? size : 1); to++)
        for (int i = 0; i < (gives_all ? counts[to] : own); i++)
            values[starts[to] + i] = element(me, to, i);

    int holds_input = (in_place && kind != SCATTER) || (kind == BCAST && me == root);
    size_t place = gets_all && !gives_all ? starts[me] * sizeof(int) : 0;
    Buffer input = make(given * sizeof(int), values, 0, given * sizeof(int));
    Buffer output = make(room * sizeof(int), holds_input ? values : NULL, place, given * sizeof(int));
    void *in = in_place && kind != SCATTER ? MPI_IN_PLACE : input.data;
    void *out = in_place && kind == SCATTER ? MPI_IN_PLACE : output.data;
    MPI_Datatype t = MPI_INT;
    switch (kind + KINDS * uneven) {
    case BCAST: CALL(MPI_Bcast, MPI_Ibcast, out, own, t, root, comm); break;
    case REDUCE: CALL(MPI_Reduce, MPI_Ireduce, in, out, own, t, MPI_SUM, root, comm); break;
    case ALLREDUCE: CALL(MPI_Allreduce, MPI_Iallreduce, in, out, own, t, MPI_SUM, comm); break;
    case REDUCE_SCATTER:
        CALL(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, in, out, own, t, MPI_SUM, comm);
        break;
    case GATHER: CALL(MPI_Gather, MPI_Igather, in, own, t, out, own, t, root, comm); break;
    case SCATTER: CALL(MPI_Scatter, MPI_Iscatter, in, own, t, out, own, t, root, comm); break;
    case ALLGATHER: CALL(MPI_Allgather, MPI_Iallgather, in, own, t, out, own, t, comm); break;
    case ALLTOALL: CALL(MPI_Alltoall, MPI_Ialltoall, in, own, t, out, own, t, comm); break;
    case KINDS + REDUCE_SCATTER:
        CALL(MPI_Reduce_scatter, MPI_Ireduce_scatter, in, out, counts, t, MPI_SUM, comm);
        break;
    case KINDS + GATHER:
        CALL(MPI_Gatherv, MPI_Igatherv, in, own, t, out, counts, starts, t, root, comm);
        break;
    case KINDS + SCATTER:
        CALL(MPI_Scatterv, MPI_Iscatterv, in, counts, starts, t, out, own, t, root, comm);
        break;
    case KINDS + ALLGATHER:
        CALL(MPI_Allgatherv, MPI_Iallgatherv, in, own, t, out, counts, starts, t, comm);
        break;
    default:
        CALL(MPI_Alltoallv, MPI_Ialltoallv, in, counts, starts, t, out, counts, starts, t, comm);
    }

    int *after = (int *)take(input), *got = (int *)take(output);
    CHECK(!memcmp(after, values, given * sizeof(int)));
    int to = kind == REDUCE_SCATTER || kind == SCATTER || kind == ALLTOALL ? me : 0;
    for (int from = 0; gets && out != MPI_IN_PLACE && from < (gets_all ? size : 1); from++)
        for (int i = 0; i < (gets_all ? counts[from] : own); i++) {
            int sum = size * element(0, to, i) + 3 * size * (size - 1) / 2;
            CHECK(got[starts[from] + i] == (sums ? sum : element(gets_all ? from : root, to, i)));
        }
    free(values), free(after), free(got);
}

/* The same operands are combined by the MPI's own code, on the host. */
#define ARITHMETIC(c_type, type, operations, value)                                                \
    for (int which = 0; which < operations; which++, turn++) {                                     \
        c_type mine[COUNT], wanted[COUNT], next[COUNT];                                            \
        MPI_Op op = (MPI_Op[]){MPI_SUM,  MPI_PROD, MPI_MAX,  MPI_MIN, MPI_LAND,                    \
                               MPI_LOR,  MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR}[which];            \
        for (int from = 0; from < ranks; from++) {                                                 \
            for (int i = 0, x; i < COUNT; i++)                                                     \
                x = pattern_byte(i, from) % 5, (from ? next : wanted)[i] = value;                  \
            if (from == rank)                                                                      \
                memcpy(mine, from ? next : wanted, sizeof mine);                                   \
            for (int i = 0; from && i < COUNT; i++)                                                \
                MPI_Reduce_local(next + i, wanted + i, 1, type, op);                               \
        }                                                                                          \
        Buffer buffer = make(sizeof mine, mine, 0, sizeof mine);                                   \
        CALL(MPI_Allreduce, MPI_Iallreduce, MPI_IN_PLACE, buffer.data, COUNT, type, op, WORLD);    \
        c_type *got = (c_type *)take(buffer);                                                      \
        for (int i = 0; i < COUNT; i++)                                                            \
            CHECK(got[i] == wanted[i]);                                                            \
        free(got);                                                                                 \
    }

static void types(void)
{
    enum { COUNT = 301 };
    ARITHMETIC(int8_t, MPI_INT8_T, 10, x - 2)
    ARITHMETIC(uint8_t, MPI_UINT8_T, 10, x - 2)
    ARITHMETIC(short, MPI_SHORT, 10, x - 2)
    ARITHMETIC(uint16_t, MPI_UINT16_T, 10, x - 2)
    ARITHMETIC(int, MPI_INT, 10, x - 2)
    ARITHMETIC(unsigned, MPI_UNSIGNED, 10, x - 2)
    ARITHMETIC(long, MPI_LONG, 10, x - 2)
    ARITHMETIC(uint64_t, MPI_UINT64_T, 10, x - 2)
    ARITHMETIC(float, MPI_FLOAT, 4, x - 2.5)
    ARITHMETIC(double, MPI_DOUBLE, 4, x - 2.5)
    ARITHMETIC(float complex, MPI_C_FLOAT_COMPLEX, 2, x - 2 + (i % 3) * I)
    ARITHMETIC(double complex, MPI_C_DOUBLE_COMPLEX, 2, x - 2 + (i % 3) * I)
    ARITHMETIC(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, 2, x - 2 + (i % 3) * I)
    /* These are left to Open MPI, which does not know the stand-in's memory. */
    if (strcmp(memory, "h"))
        return;
    ARITHMETIC(long double, MPI_LONG_DOUBLE, 4, x - 2.5)
#if defined(MPI_REAL16) && defined(__x86_64__)
    ARITHMETIC(__float128, MPI_REAL16, 4, x - 2.5)
#endif
}

/* A peer's mapping of the buffer would keep its memory from the next allocation. */
static void replace_most_of_the_gpu(void)
{
    size_t available = 0, total;
    MUST(cuMemGetInfo(&available, &total));
    for (int round = 0; round < 20; round++) {
        int count = round % 2 ? 1 : 1 << 16, sum;
        Address buffer;
        MUST(cuMemAlloc(&buffer, rank == 1 ? available / 5 * 3 : count * sizeof(int)));
        MUST(cuMemcpy(buffer, (Address)&round, sizeof round));
        MPI_Allreduce(MPI_IN_PLACE, (void *)buffer, count, MPI_INT, MPI_SUM, WORLD);
        MUST(cuMemcpy((Address)&sum, buffer, sizeof sum));
        CHECK(sum == ranks * round);
        MUST(cuMemFree(buffer));
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    memory = argv[1];
    start_mpi(MPI_THREAD_SINGLE);
    if (strcmp(memory, "h")) {
        int devices;
        CHECK(load_driver());
        MUST(cuInit(0));
        MUST(cuDeviceGetCount(&devices));
        enter_primary(*memory == 'D' ? rank % devices : 0);
    }
    /* Open MPI's own code is not under test, and has no non-blocking calls for a GPU. */
    int all = strstr(getenv("OMPI_MCA_coll_ucc_cts") ?: "", "bcast") || !strcmp(memory, "h");
    /* The longest takes several windows. */
    int counts[] = {0, 1, 13, 3001, 1200001};
    MPI_Comm part;
    MPI_Comm_split(WORLD, rank == 0 && ranks > 2, -rank, &part);
    if (!strcasecmp(memory, "d"))
        replace_most_of_the_gpu();
    types();
    for (int i = 0; i < LENGTH(counts); i++)
        for (enum kind kind = all ? BCAST : REDUCE; kind < (all ? KINDS : GATHER); kind++)
            for (int form = 0; form < (counts[i] < 1e6 ? 9 : 3); form++) {
                int uneven = kind >= REDUCE_SCATTER && form % 3 == 1;
                /* Open MPI keeps MPI_Scatter. */
                uneven |= kind == SCATTER && strcmp(memory, "h");
                int count = counts[i] / (kind >= REDUCE_SCATTER && counts[i] > 1e6 ? ranks : 1);
                if (form < 7 || rank > 0 || ranks == 2)
                    one_call(form < 7 ? WORLD : part, kind, count, uneven, form / 2 % 2);
                else
                    turn++;
            }
    CALL(MPI_Barrier, MPI_Ibarrier, WORLD);
    MPI_Finalize();
}
