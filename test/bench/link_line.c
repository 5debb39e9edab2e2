/* The floor of shared-memory latency: a word passed back and forth in one cache line. The ranks
 * must take turns, as they do in a ping-pong. */
#include "bench.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

static struct {
    atomic_ulong turn;
    char word[8];
} *line;
static unsigned long turn;

void link_start(void)
{
    line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(line != MAP_FAILED, "cannot map shared memory");
    pair_start();
}

void link_send(const void *buffer, size_t size, int tag)
{
    (void)tag;
    REQUIRE(size == sizeof line->word, "this link carries 8 bytes");
    memcpy(line->word, buffer, sizeof line->word);
    atomic_store_explicit(&line->turn, ++turn, memory_order_release);
}

void link_receive(void *buffer, size_t size, int tag)
{
    (void)size, (void)tag;
    turn++;
    while (atomic_load_explicit(&line->turn, memory_order_acquire) != turn)
        continue;
    memcpy(buffer, line->word, sizeof line->word);
}
