/*
 * cases KERNELS mapped|proxy|mixed RANKS CASE...
 * cases --list
 *
 * KERNELS is a cubin, or a library built with emulation.h. RANKS is a number of threads, or the
 * address at which the processes of a launcher meet. With "mixed", all ranks but rank 1 map each
 * other.
 */
#include "ranks.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "../gpu/driver_calls.h"

enum { CASE_SECONDS = 600 };

_Thread_local Rank *self;
bool is_mapped;

/* The ranks of this process. */
static Rank ranks[MOST_RANKS];
static int rank_count;
static const Case *current;
static bool are_threads, is_mixed;
static Context context;
static void *module, *emulation;
static int (*cuModuleLoad)(void **, const char *);
static int (*cuModuleGetFunction)(void **, void *, const char *);
static int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, Stream, void **, void **);

void explain_failure(char *text, size_t size) {
    snprintf(text, size, "rank %d, UCR's last error: %s", self ? self->rank : -1, ucr_last_error());
}

typedef struct {
    pthread_t thread;
    void (*kernel)(Arguments);
    const Arguments *arguments;
    unsigned block, blocks;
} Player;

static void *play_block(void *pointer) {
    Player *player = pointer;
    void (*become_block)(unsigned, unsigned) = dlsym(emulation, "become_block");
    become_block(player->block, player->blocks);
    player->kernel(*player->arguments);
    return NULL;
}

void launch(const char *kernel, unsigned blocks, unsigned threads) {
    Results *results = memset(self->arguments.results, 0, sizeof *results);
    if (emulation) {
        Player players[blocks];
        for (unsigned block = 0; block < blocks; block++) {
            players[block] = (Player){0, dlsym(emulation, kernel), &self->arguments, block, blocks};
            CHECK(pthread_create(&players[block].thread, NULL, play_block, &players[block]) == 0);
        }
        for (unsigned block = 0; block < blocks; block++) pthread_join(players[block].thread, NULL);
    } else {
        void *function, *arguments[] = {&self->arguments};
        MUST(cuModuleGetFunction(&function, module, kernel));
        MUST(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self->stream, arguments,
                            NULL));
        MUST(cuStreamSynchronize(self->stream));
    }
    if (results->failed_line) FAIL("kernels.cu:%d: in %s", results->failed_line, kernel);
}

void reset_gpu(void) {
    SUCCEEDS(ucr_group_barrier(self->group));
    if (self->rank == 0 || !are_threads) MUST(cuDevicePrimaryCtxReset(0));
    SUCCEEDS(ucr_group_barrier(self->group));
}

static void *run_case(void *rank) {
    self = rank;
    MUST(cuCtxSetCurrent(context));
    self->arguments = (Arguments){.results = self->arguments.results};
    self->arguments.mapped = is_mapped ? ~0ull : 1ull << self->rank;
    if (is_mixed && self->rank != 1) self->arguments.mapped = ~2ull;
    SUCCEEDS(ucr_group_barrier(self->group));
    current->run();
    SUCCEEDS(ucr_group_barrier(self->group));
    return NULL;
}

static void *leave(void *rank) {
    ucr_group_destroy(((Rank *)rank)->group);
    return NULL;
}

static void on_each_rank(void *(*work)(void *rank)) {
    pthread_t threads[MOST_RANKS];
    for (int i = 0; i < rank_count; i++) MUST(pthread_create(&threads[i], NULL, work, &ranks[i]));
    for (int i = 0; i < rank_count; i++) MUST(pthread_join(threads[i], NULL));
}

static void play(const Case *it) {
    current = it;
    on_each_rank(run_case);
}

/* `where` is the argument RANKS. */
static void make_ranks(const char *where) {
    ucr_group_h groups[MOST_RANKS];
    are_threads = !strchr(where, ':');
    rank_count = are_threads ? atoi(where) : 1;
    CHECK(rank_count <= MOST_RANKS);
    if (are_threads) SUCCEEDS(ucr_group_create_threads(NULL, rank_count, groups));
    else SUCCEEDS(ucr_group_create_from_launcher(NULL, where, getenv("JOB_SECRET"), groups));
    for (int i = 0; i < rank_count; i++) {
        Address results;
        MUST(cuMemAllocHost(&results, sizeof(Results)));
        ranks[i] = (Rank){groups[i], ucr_group_rank(groups[i]), ucr_group_size(groups[i]),
                          {.results = (Results *)results}, new_stream(NON_BLOCKING)};
    }
}

static void load_kernels(const char *path) {
    if (strstr(path, ".so")) {
        CHECK((emulation = dlopen(path, RTLD_NOW)));
        return;
    }
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    cuModuleLoad = dlsym(driver, "cuModuleLoad");
    cuModuleGetFunction = dlsym(driver, "cuModuleGetFunction");
    cuLaunchKernel = dlsym(driver, "cuLaunchKernel");
    MUST(cuModuleLoad(&module, path));
}

int main(int argc, char **argv) {
    const Case **chosen = choose_cases(argv + (argc > 4 ? 4 : 1));
    CHECK(argc > 4);
    is_mapped = !strcmp(argv[2], "mapped"), is_mixed = !strcmp(argv[2], "mixed");
    // Loading a kernel on its first launch could wait for another rank's, which waits for it.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    begin_step("before the first case", CASE_SECONDS);
    context = enter_primary(0);
    load_kernels(argv[1]);
    make_ranks(argv[3]);
    int status = run_cases(chosen, (Suite){CASE_SECONDS, play, .is_quiet = ranks[0].rank > 0});
    on_each_rank(leave);
    return status;
}
