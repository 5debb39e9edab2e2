/* Each failure gives a status, and its cause is told once: by an error handler or by the log. */
#include "sides.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <ucs/debug/log_def.h>

CASE(a_garbled_or_foreign_address_is_refused)
{
    ucp_ep_h ep;
    open_side(&a);
    unsigned char *address = address_of(&a);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (void *)address};
    address[20] ^= 1;
    IS(UCS_ERR_INVALID_ADDR, ucp_ep_create(a.worker, &params, &ep));
    CHECK(logged("address is garbled") == 1);
    params.address = (void *)pattern(ADDRESS_ROOM, 0);
    IS(UCS_ERR_INVALID_ADDR, ucp_ep_create(a.worker, &params, &ep));
    CHECK(logged("not a UCR worker address") == 1);
    params.field_mask = 0;
    IS(UCS_ERR_INVALID_PARAM, ucp_ep_create(a.worker, &params, &ep));
}

static char handled[256];
static ucs_log_func_rc_t handlers_answer;

static ucs_log_func_rc_t handle_line(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    CHECK(file && function && level == UCS_LOG_LEVEL_ERROR && strcmp(component->name, "UCR") == 0);
    vsnprintf(handled, sizeof handled, format, arguments);
    return handlers_answer;
}

static void log_a_line_with(const char *name)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    IS(UCS_ERR_INVALID_PARAM, ucp_config_modify(config, name, "1"));
    ucp_config_release(config);
}

/* Mercury sets a handler as it is loaded. */
CASE(a_log_handler_takes_lines_or_passes_them_on)
{
    ucs_log_push_handler(handle_line);
    handlers_answer = UCS_LOG_FUNC_RC_STOP;
    log_a_line_with("UCR_TAKEN%S");
    CHECK(strstr(handled, "UCR_TAKEN%S") && logged("") == 0);
    handlers_answer = UCS_LOG_FUNC_RC_CONTINUE;
    log_a_line_with("UCR_PASSED");
    ucs_log_pop_handler();
    log_a_line_with("UCR_LATER");
    CHECK(strstr(handled, "UCR_PASSED") && logged("UCR_PASSED") == 1 && logged("UCR_LATER") == 1);
}

CASE(a_bad_setting_is_named)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_config_t *config;
    ucp_context_h context;
    OK(ucp_config_read(NULL, NULL, &config));
    IS(UCS_ERR_INVALID_PARAM, ucp_config_modify(config, "UCR_CLOSE_TIMEOUTS", "1s"));
    CHECK(logged("did you mean UCR_CLOSE_TIMEOUT?") == 1);
    OK(ucp_config_modify(config, "TLS", "pigeon"));
    CHECK(UCS_STATUS_IS_ERR(ucp_init(&params, config, &context)));
    CHECK(logged("pigeon") >= 1);
    setenv("UCX_RNDV_THRESH", "lots", 1);
    IS(UCS_ERR_INVALID_PARAM, ucp_init(&params, NULL, &context));
    CHECK(logged("UCX_RNDV_THRESH=\"lots\"") == 1);
}

CASE(a_low_soft_limit_on_descriptors_is_raised)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = 100;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    open_side(&a);
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(limit.rlim_cur == (limit.rlim_max < 65536 ? limit.rlim_max : 65536));
}

CASE(an_unreachable_peer_fails_every_send_and_is_logged_once)
{
    open_side(&a);
    open_side(&b);
    void *address = address_of(&b);
    close_side(&b);
    a.ep = connect_to(&a, address, NULL);
    for (int i = 0; i < 3; i++)
        IS(UCS_ERR_UNREACHABLE, finish(ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &plain)));
    CHECK(logged("ERROR") == 1);
}

/* Connects `a` to a new process that receives one message, and then exits if `orderly`. */
static pid_t start_peer(struct seen *failure, bool orderly)
{
    static char address[ADDRESS_ROOM];
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t peer = start_child();
    if (peer == 0) {
        open_side(&b);
        CHECK(write(ends[1], address_of(&b), ADDRESS_ROOM) == ADDRESS_ROOM);
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &plain)));
        UNTIL(orderly);
        close_side(&b);
        _exit(0);
    }
    CHECK(read(ends[0], address, ADDRESS_ROOM) == ADDRESS_ROOM);
    open_side(&a);
    a.ep = connect_to(&a, address, failure);
    OK(finish(ucp_tag_send_sync_nbx(a.ep, NULL, 0, 1, &plain)));
    return peer;
}

static void kill_during_a_send(pid_t peer)
{
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 2, &plain);
    CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);
    IS(UCS_ERR_CONNECTION_RESET, finish(send));
    IS(UCS_ERR_CONNECTION_RESET, finish(ucp_tag_send_nbx(a.ep, "x", 1, 2, &plain)));
}

CASE(a_killed_peer_is_logged_once)
{
    kill_during_a_send(start_peer(NULL, false));
    finish(ucp_ep_close_nbx(a.ep, &plain));
    CHECK(logged("ERROR") == 1);
}

/* Nothing fails here: a receive names no sender. Only the log can say why the job hangs. */
CASE(a_killed_peer_is_logged_while_nothing_is_sent_to_it)
{
    pid_t peer = start_peer(NULL, false);
    CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);
    UNTIL(logged("ERROR") == 1);
}

CASE(a_killed_peer_goes_to_the_error_handler_and_not_the_log)
{
    struct seen failure = {0};
    kill_during_a_send(start_peer(&failure, false));
    UNTIL(failure.calls);
    OK(finish(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE)));
    CHECK(failure.calls == 1 && failure.status == UCS_ERR_CONNECTION_RESET);
}

CASE(closing_after_the_peer_has_left_is_quiet_and_succeeds)
{
    int status;
    pid_t peer = start_peer(NULL, true);
    UNTIL(waitpid(peer, &status, WNOHANG) == peer);
    CHECK(status == 0);
    OK(finish(ucp_disconnect_nb(a.ep)));
}

CASE(a_forced_close_cancels_what_is_open)
{
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_EP_CLOSE_FLAG_FORCE};
    struct seen failure = {0};
    open_pair();
    connect_to(&b, address_of(&a), &failure);
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 2, &plain);
    settle();
    OK(finish(ucp_ep_close_nbx(a.ep, &force)));
    IS(UCS_ERR_CANCELED, finish(send));
    UNTIL(failure.calls);
}

CASE(user_data_overrides_the_error_handlers_argument)
{
    struct seen argument = {0}, user_data = {0};
    open_side(&a);
    open_side(&b);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                      UCP_EP_PARAM_FIELD_USER_DATA,
        .address = address_of(&b),
        .err_handler = {note_failure, &argument},
        .user_data = &user_data,
    };
    close_side(&b);
    OK(ucp_ep_create(a.worker, &params, &a.ep));
    UNTIL(argument.calls + user_data.calls);
    CHECK(user_data.calls == 1);
}
