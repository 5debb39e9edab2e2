/* Two ranks made by fork, pinned to two cores, with a socket between them for set-up. */
#include "bench.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int rank;

static int channel;
static pid_t child;

/* contrib/compare leaves this process one logical CPU on each of two cores. */
static void pin(void)
{
    cpu_set_t allowed, chosen;
    sched_getaffinity(0, sizeof allowed, &allowed);
    REQUIRE(CPU_COUNT(&allowed) >= 2, "the benchmark needs two cores");
    CPU_ZERO(&chosen);
    for (int cpu = 0, seen = 0; seen <= rank; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank)
            CPU_SET(cpu, &chosen);
    REQUIRE(!sched_setaffinity(0, sizeof chosen, &chosen), "cannot pin: %s", strerror(errno));
}

/* Rank 0 may be spinning on a peer that has failed its data check. */
static void child_ended(int signal, siginfo_t *end, void *context)
{
    (void)signal, (void)context;
    if (end->si_pid == child && end->si_status != 0)
        _exit(1);
}

void pair_start(void)
{
    int ends[2];
    struct sigaction action = {.sa_sigaction = child_ended,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), "socketpair: %s", strerror(errno));
    sigaction(SIGCHLD, &action, NULL);
    child = fork();
    REQUIRE(child >= 0, "fork: %s", strerror(errno));
    rank = child == 0;
    if (rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    channel = ends[rank];
    close(ends[!rank]);
    pin();
}

void pair_write(const void *bytes, size_t size)
{
    REQUIRE(send(channel, bytes, size, 0) == (ssize_t)size, "send: %s", strerror(errno));
}

void pair_read(void *bytes, size_t size, void (*while_waiting)(void))
{
    ssize_t got;
    while ((got = recv(channel, bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
        if (while_waiting)
            while_waiting();
    REQUIRE(got > 0, "the other rank has gone");
}

/* Also a barrier. */
long pair_share(long value, void (*while_waiting)(void))
{
    long theirs;
    pair_write(&value, sizeof value);
    pair_read(&theirs, sizeof theirs, while_waiting);
    return rank == 0 ? value : theirs;
}

void pair_finish(void)
{
    int status;
    if (rank == 0)
        REQUIRE(waitpid(child, &status, 0) == child && status == 0, "rank 1 failed");
}
