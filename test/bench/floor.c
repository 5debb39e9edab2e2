/* What the floors' links share: they block, so posting an operation performs it. */
#include "bench.h"

void link_open(void) {}

void link_close(void) { pair_finish(); }

void link_post_send(const void *buffer, size_t size, int tag) { link_send(buffer, size, tag); }

void link_post_receive(void *buffer, size_t size, int tag) { link_receive(buffer, size, tag); }

void link_wait_all(void) {}

long link_share(long value) { return pair_share(value, NULL); }
