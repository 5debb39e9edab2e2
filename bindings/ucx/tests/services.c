/* What ucxx and NIXL call and no MPI does: listeners, streams, sleeping, queries and settings. */
#include "sides.h"

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <ucp/api/device/ucp_host.h>
#include <ucr.h>

static ucp_listener_h listener;
static ucp_conn_request_h caller;
static struct seen client_failure;

static void note_caller(ucp_conn_request_h request, void *arg)
{
    caller = request;
}

static struct sockaddr_in server;
static const ucs_sock_addr_t where = {(struct sockaddr *)&server, sizeof server};

/* Opens `a`, and `b`, which listens. */
static void start_listener(void)
{
    server = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t listening = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = where,
        .conn_handler = {note_caller, NULL},
    };
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    open_side(&a);
    open_side(&b);
    OK(ucp_listener_create(b.worker, &listening, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&server, &attr.sockaddr, sizeof server);
}

/* `a` calls the listener, from `local` if that is given. */
static ucs_status_t call_from(const struct sockaddr_in *local)
{
    ucp_ep_params_t calling = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = where,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {note_failure, &client_failure},
        .local_sockaddr = {(struct sockaddr *)local, sizeof *local},
    };
    if (local)
        calling.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    return ucp_ep_create(a.worker, &calling, &a.ep);
}

static void call_listener(void)
{
    start_listener();
    OK(call_from(NULL));
    UNTIL(caller);
}

static void accept_caller(struct seen *failure)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .conn_request = caller,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {note_failure, failure},
    };
    OK(ucp_ep_create(b.worker, &params, &b.ep));
}

CASE(a_listener_accepts_a_client_and_hears_it_close)
{
    struct seen server_failure = {0};
    char text[3];
    size_t length;
    call_listener();
    void *early = ucp_stream_send_nbx(a.ep, "hi", 3, &plain);
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                                  UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    OK(ucp_conn_request_query(caller, &attr));
    CHECK(attr.client_id == (uintptr_t)&a && attr.client_address.ss_family == AF_INET);
    accept_caller(&server_failure);
    ucp_listener_destroy(listener);
    OK(finish(early));
    OK(finish(ucp_stream_recv_nbx(b.ep, text, 3, &length, &plain)));
    CHECK(strcmp(text, "hi") == 0);
    ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(b.ep, &ends));
    CHECK(memcmp(&ends.remote_sockaddr, &attr.client_address, sizeof(struct sockaddr_in)) == 0);

    OK(finish(ucp_ep_close_nbx(a.ep, &plain)));
    UNTIL(server_failure.calls);
    IS(UCS_ERR_CONNECTION_RESET, server_failure.status);
    OK(finish(ucp_ep_close_nb(b.ep, UCP_EP_CLOSE_MODE_FORCE)));
    CHECK(server_failure.calls == 1 && client_failure.calls == 0);
}

static bool is_same(const void *first, const void *second)
{
    const struct sockaddr_in *one = first, *other = second;
    return one->sin_port == other->sin_port && one->sin_addr.s_addr == other->sin_addr.s_addr;
}

/* Returns the client's address, once both endpoints agree on it and on the server's. */
static struct sockaddr_in agreed_client(void)
{
    static struct seen server_failure;
    ucp_ep_attr_t near = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR |
                                        UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR}, far = near;
    struct sockaddr_in client;
    UNTIL(caller);
    accept_caller(&server_failure);
    settle();
    OK(ucp_ep_query(a.ep, &near));
    OK(ucp_ep_query(b.ep, &far));
    CHECK(is_same(&near.remote_sockaddr, &server) && is_same(&far.local_sockaddr, &server));
    CHECK(is_same(&near.local_sockaddr, &far.remote_sockaddr));
    ucp_listener_destroy(listener);
    return *(struct sockaddr_in *)memcpy(&client, &near.local_sockaddr, sizeof client);
}

CASE(both_ends_know_both_socket_addresses)
{
    call_listener();
    CHECK(agreed_client().sin_port != 0);
}

/* Mercury's server knows a client by the address that it calls from. */
CASE(a_client_calls_from_its_local_address)
{
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK + 1)}};
    start_listener();
    OK(call_from(&local));
    CHECK(agreed_client().sin_addr.s_addr == local.sin_addr.s_addr);
}

CASE(a_local_address_that_is_taken_is_refused)
{
    start_listener();
    IS(UCS_ERR_BUSY, call_from(&server));
    CHECK(logged("is in use") == 1);
    ucp_listener_destroy(listener);
}

CASE(a_rejected_client_is_told_so)
{
    call_listener();
    OK(ucp_listener_reject(listener, caller));
    UNTIL(client_failure.calls);
    IS(UCS_ERR_REJECTED, client_failure.status);
    ucp_listener_destroy(listener);
}

static void ignore(void *request, ucs_status_t status, size_t length) {}

CASE(a_stream_is_read_in_elements_in_whole_or_in_place)
{
    unsigned char *data = pattern(LARGE, 7), *room = calloc(1, LARGE), *piece;
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                               .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    ucp_stream_poll_ep_t ready[2];
    size_t length;
    open_pair();
    CHECK(ucp_stream_recv_data_nb(b.ep, &length) == NULL);
    CHECK(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 0);
    void *receive = ucp_stream_recv_nb(b.ep, room, 9, ucp_dt_make_contig(4), ignore, &length, 0);
    OK(finish(ucp_stream_send_nbx(a.ep, data, 8, &plain)));
    UNTIL(ucp_stream_recv_request_test(receive, &length) != UCS_INPROGRESS);
    OK(finish(receive));
    CHECK(length == 8);

    OK(finish(ucp_stream_send_nbx(a.ep, data + 8, 2, &plain)));
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep && UCS_PTR_IS_PTR(piece = ucp_stream_recv_data_nb(b.ep, &length)));
    CHECK(length == 2);
    memcpy(room + 8, piece, 2);
    ucp_stream_data_release(b.ep, piece);

    receive = ucp_stream_recv_nbx(b.ep, room + 10, LARGE - 10, &length, &all);
    OK(finish(ucp_stream_send_nbx(a.ep, data + 10, 10, &plain)));
    OK(finish(ucp_stream_send_nbx(a.ep, data + 20, LARGE - 20, &plain)));
    OK(finish(receive));
    CHECK(has_pattern(room, LARGE, 7));
}

static void *signal_worker(void *worker)
{
    OK(ucp_worker_signal(worker));
    return NULL;
}

static void arm(ucp_worker_h worker)
{
    ucs_status_t status;
    while (ucp_worker_progress(worker) || (status = ucp_worker_arm(worker)) == UCS_ERR_BUSY) {}
    OK(status);
}

CASE(a_sleeping_worker_wakes_for_a_message_and_for_a_signal)
{
    struct pollfd wake = {.events = POLLIN};
    pthread_t thread;
    char byte = 0;
    open_pair();
    settle();
    OK(ucp_worker_get_efd(b.worker, &wake.fd));
    void *receive = ucp_tag_recv_nbx(b.worker, &byte, 1, 1, ALL_BITS, &plain);
    do
        arm(b.worker);
    while (poll(&wake, 1, 20) == 1);
    CHECK(ucp_tag_send_nbx(a.ep, "w", 1, 1, &plain) == NULL);
    CHECK(poll(&wake, 1, -1) == 1);
    while (ucp_request_check_status(receive) == UCS_INPROGRESS)
        if (!ucp_worker_progress(b.worker))
            OK(ucp_worker_wait(b.worker));
    CHECK(byte == 'w');

    arm(b.worker);
    CHECK(pthread_create(&thread, NULL, signal_worker, b.worker) == 0);
    OK(ucp_worker_wait(b.worker));
    CHECK(pthread_join(thread, NULL) == 0);
    arm(b.worker);
    OK(ucp_worker_signal(b.worker));
    CHECK(poll(&wake, 1, -1) == 1);
}

static ucs_status_t note_alignment(void *data_at, const void *header, size_t header_length,
                                   void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(length == 100 && has_pattern(data, length, 8));
    *(void **)data_at = data;
    return UCS_OK;
}

CASE(a_worker_joins_an_epoll_set_and_aligns_active_data)
{
    void *data = NULL;
    struct epoll_event event;
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA |
                      UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
        .event_fd = epoll_create1(0),
        .user_data = &b,
        .am_alignment = 4096,
    };
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .cb = note_alignment,
        .arg = &data,
    };
    open_side(&a);
    open_side(&b);
    ucp_worker_destroy(b.worker);
    OK(ucp_worker_create(b.context, &params, &b.worker));
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    a.ep = connect_to(&a, address_of(&b), NULL);
    settle();
    arm(b.worker);
    CHECK(ucp_am_send_nbx(a.ep, 0, NULL, 0, pattern(100, 8), 100, &plain) == NULL);
    CHECK(epoll_wait(params.event_fd, &event, 1, -1) == 1 && event.data.ptr == &b);
    UNTIL(data);
    CHECK((uintptr_t)data % 4096 == 0);
}

static double estimate(size_t size)
{
    ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t attr = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0};
    OK(ucp_ep_evaluate_perf(a.ep, &param, &attr));
    return attr.estimated_time;
}

CASE(queries_describe_the_path)
{
    const char *transport = getenv("UCX_TLS") && strstr(getenv("UCX_TLS"), "tcp") ? "tcp" : "shm";
    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t ep = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                        .transports = {entries, 8, sizeof entries[0]}};
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_lib_attr_t library = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    open_pair();
    CHECK(0 < estimate(8) && estimate(8) < estimate(LARGE) && estimate(LARGE) < 1);
    OK(ucp_ep_query(a.ep, &ep));
    CHECK(ep.transports.num_entries > 0 && strcmp(entries[0].transport_name, transport) == 0);
    ep.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR;
    IS(UCS_ERR_NOT_CONNECTED, ucp_ep_query(a.ep, &ep));
    ucr_path_t path;
    settle();
    OK(ucr_ep_query_path(a.ep, 8, UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_HOST, &path));
    CHECK(path.connected && !strcmp(path.protocol, "inline") && !strcmp(path.transport, transport));
    OK(ucp_context_query(a.context, &context));
    CHECK(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));
    OK(ucp_lib_query(&library));
    CHECK(library.max_thread_level == UCS_THREAD_MODE_MULTI);
    CHECK(strcmp(ucs_thread_mode_names[library.max_thread_level], "multi") == 0);

    /* Open MPI reads the transports from these lines. */
    char *text, name[64], device[64];
    size_t length, found = 0;
    FILE *stream = open_memstream(&text, &length);
    ucp_context_print_info(a.context, stream);
    ucp_worker_print_info(a.worker, stream);
    ucp_ep_print_info(a.ep, stream);
    fclose(stream);
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/]/%63s", name, device) == 2)
            found += strcmp(name, transport) == 0;
    CHECK(found > 0);
}

CASE(settings_are_read_changed_and_printed)
{
    ucp_config_t *config;
    char *text;
    size_t length;
    setenv("MPI_UCX_RNDV_THRESH", "64 kb", 1);
    OK(ucp_config_read("MPI", NULL, &config));
    OK(ucp_config_modify(config, "NET_DEVICES", "lo"));
    OK(ucp_config_modify(config, "MAX_RMA_RAILS", "2"));
    FILE *stream = open_memstream(&text, &length);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    CHECK(strstr(text, "UCX_NET_DEVICES=lo\n") && strstr(text, "UCX_RNDV_THRESH=64 kb\n"));
    ucp_config_release(config);
}

CASE(a_load_only_function_says_so_once)
{
    for (int i = 0; i < 2; i++)
        IS(UCS_ERR_UNSUPPORTED, ucp_device_local_mem_list_create(NULL, NULL));
    CHECK(logged("ucp_device_local_mem_list_create is not implemented") == 1);
}
