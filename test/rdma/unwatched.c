/* Two MPI ranks to which userfaultfd is denied, as in Docker. A buffer that is sent again is not registered again,
 * and one that has been given other pages delivers their bytes. tally.c does the counting.
 * With the argument moved-onto it prints what arrives after the one change of which Open MPI makes no report. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mpi.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../harness/check.h"

enum { SIZE = 256 << 10, WAYS = 4, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

extern _Atomic long registrations;
static int rank;

static void deny_userfaultfd(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}) == 0);
    CHECK(syscall(SYS_userfaultfd, 1) < 0 && errno == EPERM);
}

static char *map(void *at, int flags) { return mmap(at, SIZE, PROT_READ | PROT_WRITE, PRIVATE | flags, -1, 0); }

static void replace(char *buffer, int way)
{
    if (way == 0) CHECK(munmap(buffer, SIZE) == 0 && map(buffer, MAP_FIXED_NOREPLACE) == buffer);
    if (way == 1) CHECK(map(buffer, MAP_FIXED) == buffer);
    if (way == 2) CHECK(madvise(buffer + 8192, 4096, MADV_DONTNEED) == 0);
    /* Open MPI reports the place that mremap leaves, and not the one that it is told to take. */
    if (way == 3)
        CHECK(mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, 0)) != MAP_FAILED &&
              map(buffer, MAP_FIXED_NOREPLACE) == buffer);
}

/* Sends new bytes from rank 0 to rank 1, and returns how many registrations that took here. */
static long pass(char *buffer)
{
    static char value;
    long before = registrations;
    value++;
    if (rank == 0) MPI_Send(memset(buffer, value, SIZE), SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    if (rank == 1) MPI_Recv(buffer, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(buffer[0] == value && memcmp(buffer, buffer + 1, SIZE - 1) == 0);
    return registrations - before;
}

static void move_onto(char *buffer)
{
    char *other = memset(map(NULL, 0), ~*buffer, SIZE), value = *other;
    if (rank == 0) {
        CHECK(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == buffer);
        MPI_Send(buffer, SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(buffer, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        puts(buffer[0] == value && memcmp(buffer, buffer + 1, SIZE - 1) == 0 ? "new bytes" : "old bytes");
    }
}

int main(int count, char **arguments)
{
    deny_userfaultfd();
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *buffer = map(NULL, 0);
    CHECK(pass(buffer) > 0);
    if (count > 1 && strcmp(arguments[1], "moved-onto") == 0)
        return pass(buffer), move_onto(buffer), MPI_Finalize();
    for (int round = 0; round < 2 * WAYS; round++) {
        CHECK(pass(buffer) == 0);
        if (round % 2 == rank) replace(buffer, round / 2);
        CHECK(pass(buffer) == (round % 2 == rank));
    }
    return MPI_Finalize();
}
