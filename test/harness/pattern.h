/* Data that depends on a seed. No byte is zero, so one that was never written shows. There is no short period,
 * so a chunk that lands at the wrong offset shows. */
#pragma once
#include "check.h"

/* Unoptimised and under a sanitizer, a call for each byte would be most of a test's time. */
__attribute__((always_inline)) static inline unsigned char pattern_byte(size_t at, unsigned seed)
{
    return (((unsigned)at + seed * 7919u + 1) * 2654435761u >> 24) % 255 + 1;
}

static inline unsigned char *zeroed(size_t size)
{
    unsigned char *bytes = calloc(size + 1, 1);
    CHECK(bytes);
    return bytes;
}

static inline unsigned char *pattern(size_t size, unsigned seed)
{
    unsigned char *bytes = zeroed(size);
    for (size_t at = 0; at < size; at++)
        bytes[at] = pattern_byte(at, seed);
    return bytes;
}

static inline bool has_pattern(const void *bytes, size_t size, unsigned seed)
{
    for (size_t at = 0; at < size; at++)
        if (((const unsigned char *)bytes)[at] != pattern_byte(at, seed))
            return false;
    return true;
}
