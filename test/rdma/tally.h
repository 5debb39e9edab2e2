/* What a process has asked of libibverbs, in a file that audit.c writes and cost.c reads. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct tally {
    _Atomic long work_requests, registrations;
};

static struct tally *open_tally(void)
{
    int file = open(getenv("TALLY"), O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(struct tally)) != 0)
        abort();
    return mmap(NULL, sizeof(struct tally), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}
