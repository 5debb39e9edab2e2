/* What a scenario is, and what it can call. Every rank of a scenario runs the same function. */
#pragma once
#include "../harness/cases.h"
#include "plugin.h"
#include <string.h>

enum { MAX_RANKS = 4 };

typedef struct {
    const char *name;
    int ranks;
    void (*run)(void);
    enum { ANYTHING, VERBS, GPU } needs;
    /* NAME=VALUE words for the environment, set before the plugin's init. */
    const char *settings;
} Scenario;

/* For a census of open RDMA connections, whose queue pairs would otherwise come and go with their traffic. */
#define STEADY "UCR_IB_BUSY=0 UCR_IB_IDLE=inf"

/* Each list ends with an empty entry. */
extern const Scenario message_scenarios[], resource_scenarios[], verbs_scenarios[],
    traffic_scenarios[], contract_scenarios[], failure_scenarios[], measurements[];

/* runner.c */

extern int rank, ranks;

#define OK(call) CHECK((call) == SUCCESS)

/* A long scenario's count: `full`, or with --quick a twentieth. */
int scaled(int full);
void nap(double seconds);
void barrier(void);
/* Whether it is true at every rank. */
bool everywhere(bool condition);
/* Gives `size` bytes to rank `to`, which calls it too. The other ranks need not. */
void pass(int from, int to, void *bytes, int size);

/* plugin.c */

extern const Plugin *net;
extern void *context;
/* The latest warning that the plugin gave to NCCL's logger, and how many lines of each level. A
 * scenario fails if there is any warning but those of calls that were to be refused. */
extern char warning[512];
extern _Atomic int logged[8];
#define REFUSED(call, status, cause) \
    CHECK((call) == (status) && strstr(warning, cause) && logged[LOG_WARN]-- == 1)

void load_plugin(const char *name);
void unload_plugin(void);
void *start_plugin(void);
/* The sum of the counters whose names match the shell pattern, and how many are not zero. */
uint64_t counter(const char *pattern);
int counters_used(const char *pattern);
bool has_verbs(void);

/* link.c */

/* A one-way connection. `end` is NULL at a rank that is neither `from` nor `to`. */
typedef struct {
    int from, to;
    void *end;
    /* How many messages have been started. It seeds their patterns, with `salt`. */
    uint64_t count, salt;
} Link;

typedef struct {
    unsigned char *bytes;
    size_t size;
    int type;
    void *memory;
    bool is_mapped;
} Buffer;

/* A send or a receive of a patterned message. */
typedef struct {
    Link *link;
    Buffer buffer;
    size_t size;
    uint64_t seed;
    int tag;
    void *request;
    bool done;
} Transfer;

/* Opens links whose `from` and `to` are set, all at once, and closes them. Every rank calls these. */
void open_links(Link *links, int count);
void close_links(Link *links, int count);
/* A link from rank 0 to rank 1. */
Link open_link(void);
/* Sets up a link for each ordered pair of ranks, and returns how many. */
int all_pairs(Link *links);

Buffer new_buffer(Link *link, size_t size, int type);
/* GPU memory from cuMemMap, as NCCL has by default. `new_buffer` has it from cudaMalloc. */
Buffer new_mapped_buffer(Link *link, size_t size);
void free_buffer(Link *link, Buffer buffer);
Buffer part(Buffer buffer, size_t offset, size_t size);
void fill(Buffer buffer, size_t size, uint64_t seed);
/* Marks a buffer as not written. `check_received` expects the mark beyond `size`. */
void blank(Buffer buffer);
void check_received(Buffer buffer, size_t size, uint64_t seed);

/* Readies the link's next message: `size` bytes, in a buffer that may be longer. */
Transfer prepare(Link *link, Buffer buffer, size_t size, int tag);
/* Calls isend or irecv once, unless it has begun, and says whether it has. */
bool try_start(Transfer *transfer);
/* Tests a transfer that has begun once. When it is done, its size and its bytes are checked. */
bool try_finish(Transfer *transfer);
/* Starts transfers, each link's in order, and finishes them. */
void complete(Transfer *transfers, int count);
/* One message, from start to end. */
void transfer(Link *link, Buffer buffer, size_t size, int tag);
/* `depth` messages of `size` bytes on each link at once, `rounds` times. */
void exchange(Link *links, int count, int depth, size_t size, int rounds);
/* Each of the sizes `times` times on a new link. */
void transfer_sizes(const size_t *sizes, int count, int times);

/* For calls made by hand: isend until it takes, and test until it is done or fails. */
void *send_when_posted(void *sender, Buffer buffer, size_t size, int tag);
void *post(void *receiver, Buffer buffer, int tag);
int wait_for(void *request, int *sizes);

/* census.c */

enum { DESCRIPTORS, MAPPINGS, THREADS, CONNECTIONS, REGISTRATIONS, PDS, CQS, QPS, MRS, KINDS };
typedef struct { long of[KINDS]; } Census;

/* The counts, once they stand still. */
Census take_census(void);
/* Waits up to `patience` seconds for the counts to come down to `before`, and returns a bit for each
 * kind that has not. */
unsigned leaks_since(Census *before, double patience);
void check_no_leaks(Census *before);

/* failures.c */

/* The whole life of the process that a scenario kills. */
_Noreturn void be_victim(void);
