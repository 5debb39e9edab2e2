/*
 * What UCR adds to UCX's C interface. It builds on UCX's own headers, and its calls take the same
 * handles, parameters and requests. Link with `pkg-config --libs ucr`.
 *
 * A call that returns ucs_status_ptr_t returns what ucp_tag_send_nbx does: NULL if it is over, an
 * error, or a request to free. Each call may be made from any thread.
 */
#ifndef UCR_H
#define UCR_H

#include <ucp/api/ucp.h>
#include <ucr_group.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Stream-ordered messages. `stream` is a CUstream or a cudaStream_t; one that is being captured is
 * refused. The transfer starts after the work already queued on the stream, and work queued later
 * waits for it. The caller need not synchronise, nor progress the worker, except to see the request
 * complete. Messages match in the order of the calls, and the other side may use ordinary calls.
 * Failure, cancellation and closing all let the stream go on.
 */
ucs_status_ptr_t ucr_tag_send_on_stream(ucp_ep_h ep, const void *buffer, size_t count,
                                        ucp_tag_t tag, void *stream,
                                        const ucp_request_param_t *param);

ucs_status_ptr_t ucr_tag_recv_on_stream(ucp_worker_h worker, void *buffer, size_t count,
                                        ucp_tag_t tag, ucp_tag_t tag_mask, void *stream,
                                        const ucp_request_param_t *param);

/* One send or receive of an exchange. */
typedef struct {
    ucp_ep_h ep; /* where to send, or NULL to receive */
    void *buffer;
    size_t count;
    ucp_tag_t tag;
    ucp_tag_t tag_mask; /* for a receive */
    const ucp_request_param_t *param;
    ucs_status_ptr_t request; /* set by the call, as ucr_tag_send_on_stream would return it */
} ucr_transfer_t;

/*
 * Starts all the transfers at one place in the stream. Two ranks that each send and then receive
 * with separate calls wait for each other for ever; an exchange does not. On an error nothing was
 * started. Otherwise each transfer has its own result in `request`.
 */
ucs_status_t ucr_tag_exchange_on_stream(ucp_worker_h worker, ucr_transfer_t *transfers,
                                        size_t count, void *stream);

/* An atomic on an aligned 64-bit word of the target. */
typedef struct {
    ucp_atomic_op_t op; /* any but UCP_ATOMIC_OP_CSWAP; UCP_ATOMIC_OP_SWAP sets the word */
    uint64_t value;
    uint64_t remote_addr;
    ucp_rkey_h rkey;
} ucr_signal_t;

/* As ucp_put_nbx, followed by the signal. A target that sees the signal sees all the data. */
ucs_status_ptr_t ucr_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                    uint64_t remote_addr, ucp_rkey_h rkey,
                                    const ucr_signal_t *signal, const ucp_request_param_t *param);

/*
 * Ends a send or a receive with UCS_ERR_TIMED_OUT `seconds` from now, whatever its peer does. One
 * that has been matched gets 100 ms more. A later call replaces the time. It does nothing to a
 * request that is over, or to NULL or an error.
 */
ucs_status_t ucr_request_set_timeout(void *request, double seconds);

/* The way that a message takes. */
typedef struct {
    char protocol[UCP_ENTITY_NAME_MAX];  /* as `ucr info` names it */
    char transport[UCP_ENTITY_NAME_MAX]; /* the one that carries the data */
    double estimated_time;               /* in seconds, one way */
    int connected;                       /* 0 until there is a connection: the rest is a forecast */
} ucr_path_t;

/* The path of `size` bytes from memory of one type here to memory of another at the peer. */
ucs_status_t ucr_ep_query_path(ucp_ep_h ep, size_t size, ucs_memory_type_t from,
                               ucs_memory_type_t to, ucr_path_t *path);

#ifdef __cplusplus
}
#endif

#endif
