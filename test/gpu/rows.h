/* Two MPI ranks going through the rows of a test in step. Rank 0 sends unless a row says otherwise.
 */
#pragma once
#include "../harness/cases.h"
#include "driver_calls.h"
#include <mpi.h>

#define LARGEST (17 * MIB)
#define POISON 0xa5
#define ROW_SECONDS 60

extern int rank, device_count;

void start_rows(int *count, char ***arguments);
/* Finalises MPI and returns the exit status. */
int finish_rows(void);

/* Names what follows in reports, and returns a number that no other row has. A row that hangs or
 * crashes ends the program, with its name. */
__attribute__((format(printf, 1, 2))) unsigned begin_row(const char *format, ...);

/* LARGEST bytes, the same on both ranks, that differ from seed to seed. */
const unsigned char *pattern(unsigned seed);
void verify_bytes(const char *what, const unsigned char *seen, const unsigned char *wanted,
                  size_t size);

/* Sends or receives, and verifies that the thread's context is left as it was. */
void transfer(int sender, Address address, size_t size, int tag);
/* The same as rank 0 to rank 1, from a new thread, which has no context. */
void transfer_on_new_thread(Address address, size_t size);
/* Both ranks send and receive at once. */
void exchange(Address out, Address in, size_t size);

uint32_t next_random(uint64_t *state);
