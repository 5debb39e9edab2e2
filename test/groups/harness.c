/*
 * cases KERNELS mapped|proxy|mixed RANKS CASE...
 *
 * KERNELS is a cubin, or a library built with emulation.h. RANKS is a number of threads, or the
 * address at which the processes of a launcher meet. With "mixed", all ranks but rank 1 map each
 * other.
 */
#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../gpu/driver_calls.h"

bool is_mapped, is_full;

static char **names;
static bool are_threads, is_mixed;
static Context context;
static void *module, *emulation;
static int (*cuModuleLoad)(void **, const char *);
static int (*cuModuleGetFunction)(void **, void *, const char *);
static int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, Stream, void **, void **);

void check(bool condition, const char *text, const char *file, int line) {
    if (condition) return;
    fprintf(stderr, "%s:%d: not true: %s\nUCR's last error: %s\n", file, line, text,
            ucr_last_error());
    _exit(1);
}

typedef struct {
    pthread_t thread;
    void (*kernel)(Arguments);
    const Arguments *arguments;
    unsigned block, blocks;
} Player;

static void *play(void *pointer) {
    Player *player = pointer;
    void (*become_block)(unsigned, unsigned) = dlsym(emulation, "become_block");
    become_block(player->block, player->blocks);
    player->kernel(*player->arguments);
    return NULL;
}

void launch(Rank *self, const char *kernel, unsigned blocks, unsigned threads) {
    Results *results = memset(self->arguments.results, 0, sizeof *results);
    if (emulation) {
        Player players[blocks];
        for (unsigned block = 0; block < blocks; block++) {
            players[block] = (Player){0, dlsym(emulation, kernel), &self->arguments, block, blocks};
            CHECK(pthread_create(&players[block].thread, NULL, play, &players[block]) == 0);
        }
        for (unsigned block = 0; block < blocks; block++) pthread_join(players[block].thread, NULL);
    } else {
        void *function, *arguments[] = {&self->arguments};
        MUST(cuModuleGetFunction(&function, module, kernel));
        MUST(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self->stream, arguments,
                            NULL));
        MUST(cuStreamSynchronize(self->stream));
    }
    check(!results->failed_line, kernel, "kernels.cu", results->failed_line);
}

void reset_gpu(Rank *self) {
    SUCCEEDS(ucr_group_barrier(self->group));
    if (self->rank == 0 || !are_threads) MUST(cuDevicePrimaryCtxReset(0));
    SUCCEEDS(ucr_group_barrier(self->group));
}

static void *run(void *group) {
    Rank self = {.group = group, .rank = ucr_group_rank(group), .size = ucr_group_size(group)};
    Address results;
    MUST(cuCtxSetCurrent(context));
    MUST(cuStreamCreate(&self.stream, NON_BLOCKING));
    MUST(cuMemAllocHost(&results, sizeof(Results)));
    for (char **name = names; *name; name++) {
        const Case *found = CASES;
        while (found->name && strcmp(found->name, *name)) found++;
        check(found->name, *name, "no such case", 0);
        self.arguments = (Arguments){.results = (Results *)results};
        self.arguments.mapped = is_mapped ? ~0ull : 1ull << self.rank;
        if (is_mixed && self.rank != 1) self.arguments.mapped = ~2ull;
        struct timespec start, end;
        SUCCEEDS(ucr_group_barrier(group));
        clock_gettime(CLOCK_MONOTONIC, &start);
        found->run(&self);
        SUCCEEDS(ucr_group_barrier(group));
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
        if (self.rank == 0) printf("%s passed in %.1f s\n", *name, seconds);
    }
    ucr_group_destroy(group);
    return NULL;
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
    CHECK(argc > 4);
    setlinebuf(stdout);
    is_mapped = !strcmp(argv[2], "mapped"), is_mixed = !strcmp(argv[2], "mixed");
    is_full = getenv("UCR_TEST_FULL"), names = argv + 4;
    // Loading a kernel on its first launch could wait for another rank's, which waits for it.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    CHECK(load_driver());
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    load_kernels(argv[1]);

    ucr_group_h groups[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    are_threads = !strchr(argv[3], ':');
    int count = are_threads ? atoi(argv[3]) : 1;
    CHECK(count <= MOST_RANKS);
    if (are_threads) SUCCEEDS(ucr_group_create_threads(NULL, count, groups));
    else SUCCEEDS(ucr_group_create_from_launcher(NULL, argv[3], getenv("JOB_SECRET"), groups));
    for (int i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, run, groups[i]) == 0);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
