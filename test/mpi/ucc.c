/* What UCC's interface has and Open MPI does not use. MPI only gives it the out-of-band all-gather. */
#include <mpi.h>

#include "ranks.h"
#include <ucc/api/ucc.h>

static ucc_context_h context;

static ucc_status_t gather(void *own, void *all, size_t size, void *comm, void **request)
{
    *request = NULL;
    return MPI_Allgather(own, size, MPI_BYTE, all, size, MPI_BYTE, comm) ? UCC_ERR_IO_ERROR : UCC_OK;
}

static ucc_status_t succeed(void *request) { return request ? UCC_ERR_INVALID_PARAM : UCC_OK; }

static ucc_team_h make_team(ucc_team_params_t params)
{
    ucc_team_h team;
    ucc_status_t status = ucc_team_create_post(&context, 1, &params, &team);
    CHECK(status == UCC_OK);
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS)
        ucc_context_progress(context);
    CHECK(status == UCC_OK);
    return team;
}

static ucc_status_t run(ucc_coll_req_h request)
{
    ucc_status_t status = ucc_collective_post(request);
    while (status >= 0 && (status = ucc_collective_test(request)) == UCC_INPROGRESS)
        ucc_context_progress(context);
    return status;
}

static void count_call(void *calls, ucc_status_t status) { *(int *)calls += status == UCC_OK; }

/* This rank is `me` in the team. */
static void exercise(ucc_team_h team, int me)
{
    float value, values[2 * ranks];
    int calls = 0;
    ucc_coll_req_h request;
    ucc_coll_args_t args = {
        .mask = UCC_COLL_ARGS_FIELD_FLAGS | UCC_COLL_ARGS_FIELD_CB,
        .flags = UCC_COLL_ARGS_FLAG_IN_PLACE | UCC_COLL_ARGS_FLAG_PERSISTENT,
        .coll_type = UCC_COLL_TYPE_ALLREDUCE,
        .dst.info = {&value, 1, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST},
        .op = UCC_OP_AVG,
        .cb = {count_call, &calls},
    };
    CHECK(ucc_collective_init(&args, &request, team) == UCC_OK);
    for (int round = 1; round <= 3; round++) {
        value = ranks * (round + 2 * me);
        CHECK(run(request) == UCC_OK && calls == round);
        CHECK((int)(value + 0.5) == ranks * (round + ranks - 1));
    }
    CHECK(ucc_collective_finalize(request) == UCC_OK);

    /* In place, a rank's result stays where its block is. */
    for (int i = 0; i < 2 * ranks; i++)
        values[i] = i;
    args.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER;
    args.op = UCC_OP_SUM;
    args.dst.info = (ucc_coll_buffer_info_t){values, 2 * ranks, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST};
    CHECK(ucc_collective_init(&args, &request, team) == UCC_OK && run(request) == UCC_OK);
    CHECK(values[2 * me + 1] == ranks * (2 * me + 1) && ucc_collective_finalize(request) == UCC_OK);

    /* UCC itself has no scatter. */
    for (int i = 0; i < ranks; i++)
        values[i] = 10 * me + i;
    ucc_coll_args_t scatter = {
        .coll_type = UCC_COLL_TYPE_SCATTER,
        .src.info = {values, ranks, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST},
        .dst.info = {&value, 1, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST},
        .root = 1,
    };
    if (ucc_collective_init(&scatter, &request, team) == UCC_OK)
        CHECK(run(request) == UCC_OK && value == 10 + me && ucc_collective_finalize(request) == UCC_OK);

    uint64_t counts[ranks], places[ranks];
    for (int peer = 0; peer < ranks; peer++)
        counts[peer] = 1, places[peer] = 2 * (ranks - 1 - peer);
    values[places[me]] = 100 + me;
    args.coll_type = UCC_COLL_TYPE_ALLGATHERV;
    args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    args.dst.info_v =
        (ucc_coll_buffer_info_v_t){values, counts, places, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST};
    CHECK(ucc_collective_init(&args, &request, team) == UCC_OK && run(request) == UCC_OK);
    for (int peer = 0; peer < ranks; peer++)
        CHECK(values[places[peer]] == 100 + peer);
    CHECK(ucc_collective_finalize(request) == UCC_OK);
    while (ucc_team_destroy(team) == UCC_INPROGRESS)
        ucc_context_progress(context);
}

int main(void)
{
    ucc_lib_config_h lib_config;
    ucc_context_config_h config;
    ucc_lib_h lib;
    start_mpi(MPI_THREAD_SINGLE);
    ucc_oob_coll_t oob = {gather, succeed, succeed, WORLD, ranks, rank};
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE};
    ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    CHECK(ucc_lib_config_read(NULL, NULL, &lib_config) == UCC_OK);
    CHECK(ucc_init(&lib_params, lib_config, &lib) == UCC_OK);
    CHECK(ucc_context_config_read(lib, NULL, &config) == UCC_OK);
    CHECK(ucc_context_create(lib, &params, config, &context) == UCC_OK);

    int me = ranks - 1 - rank;
    uint32_t backwards[ranks];
    for (int i = 0; i < ranks; i++)
        backwards[i] = ranks - 1 - i;
    uint64_t ranked = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE;
    ucc_team_params_t team = {.mask = ranked | UCC_TEAM_PARAM_FIELD_OOB, .oob = oob, .ep = rank};
    exercise(make_team(team), rank);
    team.mask = ranked | UCC_TEAM_PARAM_FIELD_EP_MAP, team.ep = me;
    team.ep_map = (ucc_ep_map_t){UCC_EP_MAP_STRIDED, ranks, .strided = {ranks - 1, -1}};
    exercise(make_team(team), me);
    team.ep_map = (ucc_ep_map_t){UCC_EP_MAP_ARRAY, ranks, .array = {backwards, sizeof *backwards}};
    exercise(make_team(team), me);

    CHECK(ucc_context_destroy(context) == UCC_OK && ucc_finalize(lib) == UCC_OK);
    MPI_Finalize();
}
