/* The checks of every C test. One that fails ends its process, upon which a launcher ends the other ranks. */
#pragma once
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define FAIL(...) (print_failure(__VA_ARGS__), _Exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s:%d: %s", __FILE__, __LINE__, #condition))
/* For a call that returns 0 when it succeeds. */
#define MUST(call) check_status(call, #call, __FILE__, __LINE__)

/* A program may define this, to add its rank or its library's last error to each failure. */
__attribute__((weak)) void explain_failure(char *text, size_t size);

__attribute__((format(printf, 1, 2))) static inline void print_failure(const char *format, ...)
{
    char what[1024], why[1024] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    if (explain_failure)
        explain_failure(why, sizeof why);
    dprintf(2, *why ? "failed: %s (%s)\n" : "failed: %s%s\n", what, why);
}

static inline void check_status(int status, const char *call, const char *file, int line)
{
    if (status != 0)
        FAIL("%s:%d: %s returned %d", file, line, call, status);
}
