/* Two workers in one process, for cases that use UCX's C interface as its consumers do. Each case has a process
 * of its own. */
#pragma once
#define _GNU_SOURCE
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../../../test/harness/cases.h"
#include "../../../test/harness/pattern.h"

#define IS(status, call) expect_status(__FILE__, __LINE__, #call, status, call)
#define OK(call) IS(UCS_OK, call)
/* Progresses every worker until the condition holds. The case's time limit ends a hang. */
#define UNTIL(condition) \
    while (!(condition)) \
    progress()

#define ALL_BITS UINT64_MAX
#define LARGE (4 << 20)

/* The user area of every request. */
struct area {
    int initialised;
    int mark;
};

/* A context, its worker and perhaps an endpoint. */
struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
};

/* What a callback or an error handler saw. */
struct seen {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

/* Memory of `b`'s, with `a`'s key to it. */
struct window {
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    unsigned char *bytes;
    uint64_t remote;
};

extern struct side a, b;
extern const ucp_request_param_t plain;
extern int request_inits, request_cleanups;

void expect_status(const char *file, int line, const char *call, ucs_status_t wanted,
                   ucs_status_t status);
/* How many logged lines hold `text`. A case that never asks fails if anything is logged. */
int logged(const char *text);

void open_side(struct side *side);
void close_side(struct side *side);
/* The worker's address, padded with zeros to ADDRESS_ROOM bytes. */
#define ADDRESS_ROOM 4096
void *address_of(struct side *side);
/* With `failure`, the endpoint has an error handler that fills it in. */
ucp_ep_h connect_to(struct side *side, const void *address, struct seen *failure);
/* The same, with the further fields that `params` has. */
ucp_ep_h connect_with(struct side *side, const void *address, struct seen *failure,
                      ucp_ep_params_t params);
/* Opens `a` and `b`, each with an endpoint to the other. */
void open_pair(void);
/* Registers memory of `b`'s, which must be reported as of `type`, and packs its key. `flags` are those of
 * `ucp_mem_map`. */
#define KEY_ROOM 1024
struct window register_memory(ucs_memory_type_t type, void *address, size_t length, unsigned flags,
                              char key[KEY_ROOM]);
/* The same, with the key unpacked for `a`. */
struct window expose_as(ucs_memory_type_t type, void *address, size_t length, unsigned flags);
#define expose(...) expose_as(UCS_MEMORY_TYPE_HOST, __VA_ARGS__)
void withdraw(struct window window);
/* Has `handler` take the active messages with id 1. */
void handle_active(struct side *side, ucp_am_recv_callback_t handler, void *arg, unsigned flags);

void progress(void);
/* The final status of whatever a call returned. It frees the request. */
ucs_status_t finish(ucs_status_ptr_t request);
/* Returns once all that `a` has sent to `b` has reached `b`'s matcher. */
void settle(void);

/* For atomics on 8 bytes. With `reply` they fetch. */
ucp_request_param_t on_word(ucp_request_param_t param, void *reply);
ucp_request_param_t on_send(struct seen *seen);
ucp_request_param_t on_receive(struct seen *seen);
void note_failure(void *seen, ucp_ep_h ep, ucs_status_t status);
