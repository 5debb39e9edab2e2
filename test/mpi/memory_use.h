/* How much memory the kernel says that this process has. */
#pragma once
#include <string.h>

#include "../harness/check.h"

/* The bytes that a line of a file in /proc/self states. */
static inline double stated(const char *path, const char *key)
{
    char line[256];
    double kib = -1;
    FILE *file = fopen(path, "r");
    CHECK(file);
    while (kib < 0 && fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0)
            kib = atof(line + strlen(key));
    fclose(file);
    CHECK(kib >= 0);
    return kib * KIB;
}
