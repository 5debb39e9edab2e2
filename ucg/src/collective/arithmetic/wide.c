/* Arithmetic on long double, at any alignment. A result may take an operand's place. */
#include <float.h>
#include <string.h>

#define SIZE sizeof(long double)
_Static_assert(SIZE == 16, "a long double takes 16 bytes");

static long double load(const char *from)
{
    long double value;
    memcpy(&value, from, SIZE);
    return value;
}

/* x87's format has ten bytes. The rest is cleared, so that all ranks get the same bits. */
static void store(char *to, long double value)
{
    memset(to, 0, SIZE);
    memcpy(to, &value, LDBL_MANT_DIG == 64 ? 10 : SIZE);
}

#define KERNEL(name, result)                                                      \
    void ucg_wide_##name(char *to, const char *left, const char *right, size_t len) \
    {                                                                             \
        for (size_t at = 0; at < len; at += SIZE) {                               \
            long double a = load(left + at), b = load(right + at);                \
            store(to + at, result);                                               \
        }                                                                         \
    }

KERNEL(sum, a + b)
KERNEL(product, a * b)
KERNEL(max, b > a ? b : a)
KERNEL(min, b < a ? b : a)

void ucg_wide_complex_product(char *to, const char *left, const char *right, size_t len)
{
    for (size_t at = 0; at < len; at += 2 * SIZE) {
        long double a = load(left + at), ai = load(left + at + SIZE);
        long double b = load(right + at), bi = load(right + at + SIZE);
        store(to + at, a * b - ai * bi);
        store(to + at + SIZE, a * bi + ai * b);
    }
}

void ucg_wide_divide(char *sums, size_t len, size_t by)
{
    for (size_t at = 0; at < len; at += SIZE)
        store(sums + at, load(sums + at) / by);
}
