/* Runs scenarios in one MPI job, which only passes handles and keeps the ranks in step.
 *
 *   suite --list                  each scenario's name, group and ranks, and "verbs" if it needs that transport
 *   suite [--quick] SCENARIO...   prints "start NAME" before each
 *
 * The first failure ends the job. Each scenario has the plugin to itself, from init to finalize, and
 * must leave the process as it found it. */
#include "suite.h"
#include "../gpu/driver_calls.h"
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

/* The seconds that one scenario may take. It allows for an emulated guest on a busy host. */
#define TIME_LIMIT (quick ? 180 : 900)
#define PLUGIN "libnccl-net-ucr.so"

static const struct {
    const char *name;
    const Scenario *scenarios;
} GROUPS[] = {
    {"stress", message_scenarios},    {"stress", resource_scenarios},
    {"stress", verbs_scenarios},      {"stress", traffic_scenarios},
    {"contract", contract_scenarios}, {"contract", failure_scenarios},
    {"speed", measurements},
};

int rank, ranks;
static bool quick;
/* The ranks of the current scenario. */
static MPI_Comm players;

void explain_failure(char *text, size_t size)
{
    snprintf(text, size, logged[LOG_WARN] ? "rank %d, which was warned: %s" : "rank %d", rank, warning);
}

int scaled(int full) { return quick ? (full + 19) / 20 : full; }

void nap(double seconds) { usleep(seconds * 1e6); }

/* There are more ranks than cores, so one that waits for long sleeps. */
static void await(MPI_Request *request)
{
    double start = now();
    for (int done; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done;)
        if (now() < start + 0.002) sched_yield();
        else nap(now() < start + 0.2 ? 0.001 : 0.02);
}

static bool all_of(MPI_Comm group, bool condition)
{
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &condition, 1, MPI_C_BOOL, MPI_LAND, group, &request);
    await(&request);
    return condition;
}

bool everywhere(bool condition) { return all_of(players, condition); }

void barrier(void) { everywhere(true); }

void pass(int from, int to, void *bytes, int size)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == from) MPI_Isend(bytes, size, MPI_BYTE, to, 0, players, &request);
    if (rank == to) MPI_Irecv(bytes, size, MPI_BYTE, from, 0, players, &request);
    await(&request);
}

/* Sets a scenario's variables, or unsets them. */
static void configure(const char *settings, bool set)
{
    char name[64], value[64];
    for (int used; settings && sscanf(settings, " %63[^=]=%63s%n", name, value, &used) == 2;
         settings += used)
        CHECK((set ? setenv(name, value, 1) : unsetenv(name)) == 0);
}

static bool start_gpu(void)
{
    Properties properties;
    OK(net->getProperties(0, &properties));
    if (!(properties.ptrSupport & CUDA_POINTER) || !load_driver() || cuInit(0) != 0) return false;
    enter_primary(0);
    char model[64];
    MUST(cuDeviceGetName(model, sizeof model, 0));
    if (rank == 0) printf("the GPU is: %s\n", model);
    return true;
}

/* One connection between each pair, with a short message and a long one. */
static void warm_up(void)
{
    Link links[MAX_RANKS * MAX_RANKS];
    int count = all_pairs(links);
    open_links(links, count);
    exchange(links, count, 1, 64, 1);
    exchange(links, count, 1, 128 * KIB, 1);
    close_links(links, count);
}

static void run_on_plugin(const Scenario *scenario)
{
    /* The first use loads libraries, and has MPI connect its ranks. */
    static int warm_ranks;
    static bool verbs;
    static Census idle;
    if (!everywhere(warm_ranks >= ranks)) {
        context = start_plugin();
        warm_up();
        verbs = has_verbs(), warm_ranks = ranks > warm_ranks ? ranks : warm_ranks;
        OK(net->finalize(context));
        context = NULL;
        idle = take_census();
    }
    if (scenario->needs == VERBS && !verbs) return skip("the transport is not verbs");
    configure(scenario->settings, true);
    context = start_plugin();
    bool can_run = scenario->needs != GPU || everywhere(start_gpu());
    if (can_run) scenario->run();
    else if (getenv("UCR_TEST_NEEDS_GPU")) FAIL("there is no GPU, and no stand-in for one");
    barrier();
    CHECK(counter("connections") == 0 && counter("registrations") == 0);
    CHECK(counter("rc_verbs/failed_paths") == 0 && counter("fallbacks/*") == 0);
    OK(net->finalize(context));
    context = NULL;
    CHECK(logged[LOG_WARN] == 0);
    configure(scenario->settings, false);
    /* The CUDA driver stays for good once it is started, as do UCR's few pages in its context. */
    if (scenario->needs == GPU) idle = take_census();
    else check_no_leaks(&idle);
    if (!can_run) skip("there is no GPU, or UCX_TLS leaves it out");
}

static void play(const Case *it)
{
    const Scenario *scenario = it->details;
    int world;
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    if (world < scenario->ranks) FAIL("%s needs %d ranks", scenario->name, scenario->ranks);
    if (rank == 0) printf("start %s\n", scenario->name);
    ranks = scenario->ranks;
    MPI_Comm_split(MPI_COMM_WORLD, rank < ranks, rank, &players);
    if (rank < ranks) run_on_plugin(scenario);
    all_of(MPI_COMM_WORLD, true);
    MPI_Comm_free(&players);
}

static void add_scenarios(void)
{
    for (int group = 0; group < LENGTH(GROUPS); group++)
        for (const Scenario *it = GROUPS[group].scenarios; it->name; it++) {
            char note[32];
            snprintf(note, sizeof note, "%s %d%s", GROUPS[group].name, it->ranks,
                     it->needs == VERBS ? " verbs" : "");
            add_case((Case){it->name, it->run, strdup(note), it});
        }
}

int main(int count, char **arguments)
{
    const char *first = count > 1 ? arguments[1] : "";
    if (strcmp(first, "--victim") == 0) load_plugin(PLUGIN), be_victim();
    quick = strcmp(first, "--quick") == 0;
    add_scenarios();
    const Case **chosen = choose_cases(arguments + 1 + quick);
    load_plugin(PLUGIN);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int status = run_cases(chosen, (Suite){TIME_LIMIT, play, .is_quiet = rank > 0});
    return MPI_Finalize() || status;
}
