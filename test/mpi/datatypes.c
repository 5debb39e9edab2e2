/* Derived datatypes: every layout is sent to every layout, and the gaps must stay untouched. */
#include <mpi.h>

#include "ranks.h"

enum layout { CONTIGUOUS, VECTOR, REVERSED, STRUCTURE, SUBARRAY, LAYOUTS };

/* Every layout holds blocks of three ints, within twice that space. */
enum { BLOCK = 3, GAP = -1 };

static int position(enum layout layout, int blocks, int index)
{
    int block = index / BLOCK, within = index % BLOCK;
    switch (layout) {
    case VECTOR:
        return block * 5 + within;
    case REVERSED:
        return (blocks - 1 - block) * 4 + within;
    case STRUCTURE:
        return block * 6 + (within ? within + 2 : 0);
    case SUBARRAY:
        return block * 6 + 2 + within;
    default:
        return index;
    }
}

static MPI_Datatype describe(enum layout layout, int blocks)
{
    MPI_Datatype type, fields, padded;
    int *starts;
    switch (layout) {
    case VECTOR:
        MPI_Type_vector(blocks, BLOCK, 5, MPI_INT, &type);
        break;
    case REVERSED:
        starts = (int *)zeroed(blocks * sizeof(int));
        for (int block = 0; block < blocks; block++)
            starts[block] = (blocks - 1 - block) * 4;
        MPI_Type_create_indexed_block(blocks, BLOCK, starts, MPI_INT, &type);
        free(starts);
        break;
    case STRUCTURE:
        MPI_Type_create_struct(2, (int[]){1, 2}, (MPI_Aint[]){0, 3 * sizeof(int)},
                               (MPI_Datatype[]){MPI_INT, MPI_INT}, &fields);
        MPI_Type_create_resized(fields, 0, 6 * sizeof(int), &padded);
        MPI_Type_contiguous(blocks, padded, &type);
        MPI_Type_free(&fields);
        MPI_Type_free(&padded);
        break;
    case SUBARRAY:
        MPI_Type_create_subarray(2, (int[]){blocks, 6}, (int[]){blocks, BLOCK}, (int[]){0, 2},
                                 MPI_ORDER_C, MPI_INT, &type);
        break;
    default:
        MPI_Type_contiguous(blocks * BLOCK, MPI_INT, &type);
    }
    MPI_Type_commit(&type);
    return type;
}

/* Room for `blocks`, holding the first `filled` ints that `sender` sends. */
static int *laid_out(enum layout layout, int blocks, int filled, int sender)
{
    int *values = (int *)zeroed(2 * BLOCK * blocks * sizeof(int));
    for (int i = 0; i < 2 * BLOCK * blocks; i++)
        values[i] = GAP;
    for (int i = 0; i < filled; i++)
        values[position(layout, blocks, i)] = i * ranks + sender;
    return values;
}

/* The receive has room for one block more than is sent. */
static void transfer(enum layout from, enum layout to, int blocks, int unexpected)
{
    MPI_Datatype sent = describe(from, blocks), received = describe(to, blocks + 1);
    int *out = laid_out(from, blocks, blocks * BLOCK, rank), *in = laid_out(to, blocks + 1, 0, 0);
    int *expected = laid_out(to, blocks + 1, blocks * BLOCK, previous_rank());
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (unexpected) {
        MPI_Isend(out, 1, sent, next_rank(), 0, WORLD, &requests[1]);
        MPI_Probe(previous_rank(), 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Irecv(in, 1, received, previous_rank(), 0, WORLD, &requests[0]);
    if (!unexpected) {
        MPI_Barrier(WORLD);
        MPI_Isend(out, 1, sent, next_rank(), 0, WORLD, &requests[1]);
    }
    MPI_Waitall(2, requests, statuses);

    CHECK(count_of(&statuses[0], MPI_INT) == blocks * BLOCK);
    for (int i = 0; i < 2 * BLOCK * (blocks + 1); i++)
        CHECK(in[i] == expected[i]);
    MPI_Type_free(&sent);
    MPI_Type_free(&received);
    free(out);
    free(in);
    free(expected);
}

int main(void)
{
    static const int BLOCKS[] = {1, 100, 1000, 50001};
    start_mpi(MPI_THREAD_SINGLE);
    for (int i = 0; i < LENGTH(BLOCKS); i++)
        for (enum layout from = 0; from < LAYOUTS; from++)
            for (enum layout to = 0; to < LAYOUTS; to++)
                for (int unexpected = 0; unexpected < 2; unexpected++)
                    transfer(from, to, BLOCKS[i], unexpected);
    return MPI_Finalize();
}
