/*
 * Groups of ranks, symmetric windows and communicators. ucr.h includes this file, which can also be
 * used alone, without UCX's headers. Kernels include ucr_device.h. docs/device-api.md is the
 * manual.
 *
 * Every rank makes the calls marked "collective", in the same order and with the same arguments,
 * and all get the same result. Destroying is not collective, takes NULL, and may be done in any
 * order.
 */
#ifndef UCR_GROUP_H
#define UCR_GROUP_H

#include <stddef.h>
#include <stdint.h>
#include <ucr_device.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ucp_context;
typedef struct ucr_group *ucr_group_h;
typedef struct ucr_window *ucr_window_h;
typedef struct ucr_communicator *ucr_communicator_h;

/* Why this thread's last failed call of this file failed. It is valid until the next one does. */
const char *ucr_last_error(void);

/*
 * Groups. `context` is a ucp_context_h, or NULL for a new one with the environment's settings. A
 * rank that is lost, or does not come within UCR_GROUP_TIMEOUT, fails that call and all later ones.
 */

/* All `size` ranks of a group in this process, to hand to one thread each. */
ucr_result_t ucr_group_create_threads(struct ucp_context *context, int size, ucr_group_h *ranks);

/* Collective. Rank 0 listens at `address`, "HOST:PORT", for those who know the job's `secret`, a
   string of at least 16 bytes. */
ucr_result_t ucr_group_create_at(struct ucp_context *context, int rank, int size,
                                 const char *address, const char *secret, ucr_group_h *group);

/* The same, with the rank and size that torchrun, mpirun or srun put in the environment. */
ucr_result_t ucr_group_create_from_launcher(struct ucp_context *context, const char *address,
                                            const char *secret, ucr_group_h *group);

/* Gathers `size` bytes from each rank into `all`, in order, and returns 0 if it could. */
typedef int (*ucr_all_gather_t)(const void *own, void *all, size_t size, void *argument);

/* Collective. It calls `all_gather` once. */
ucr_result_t ucr_group_create_from_all_gather(struct ucp_context *context, int rank, int size,
                                              ucr_all_gather_t all_gather, void *argument,
                                              ucr_group_h *group);

void ucr_group_destroy(ucr_group_h group);

/* These give -1 for NULL. */
int ucr_group_rank(ucr_group_h group);
int ucr_group_size(ucr_group_h group);

/* Collective. */
ucr_result_t ucr_group_barrier(ucr_group_h group);

/* Collective. `size` is at most 4096, and `all` has room for that from each rank. Both are host
 * memory. */
ucr_result_t ucr_group_all_gather(ucr_group_h group, const void *own, size_t size, void *all);

/* Windows. */

typedef enum { UCR_MEMORY_HOST, UCR_MEMORY_GPU } ucr_memory_t;

/* Collective. `size` zeroed bytes on each rank. GPU memory is on the calling thread's current GPU.
 */
ucr_result_t ucr_window_create(ucr_group_h group, size_t size, ucr_memory_t memory,
                               ucr_window_h *window);

void ucr_window_destroy(ucr_window_h window);

/* The start of the window at `peer`, which may be this rank. It is NULL, and no error, if that
   cannot be reached by load and store. */
ucr_result_t ucr_window_pointer(ucr_window_h window, int peer, void **pointer);

/* What a kernel takes as ucr::Window. */
ucr_result_t ucr_window_on_device(ucr_window_h window, ucr_device_window_t *handle);

/* Communicators. */

typedef enum {
    UCR_ENDPOINTS_OFF,       /* asking for one gives UCR_UNAVAILABLE */
    UCR_ENDPOINTS_FALL_BACK, /* by load and store, or else through the transports */
    UCR_ENDPOINTS_REQUIRED   /* by load and store, or else no communicator is made */
} ucr_endpoint_mode_t;

/* Start from UCR_REQUIREMENTS_INIT. A zeroed one is refused. */
typedef struct {
    size_t size;
    uint32_t version;
    uint32_t channels; /* to each peer, at most 1024 */
    uint32_t barriers; /* at most 1024 */
    ucr_endpoint_mode_t endpoints;
    uint64_t timeout_ms; /* for each wait; 0 stands for UCR_GROUP_TIMEOUT */
} ucr_requirements_t;

#define UCR_REQUIREMENTS_INIT {sizeof(ucr_requirements_t), 1, 1, 1, UCR_ENDPOINTS_OFF, 0}

/* Collective. One for the host's calls below. */
ucr_result_t ucr_communicator_create(ucr_group_h group, const ucr_requirements_t *requirements,
                                     ucr_communicator_h *communicator);

/* Collective. One for kernels on the calling thread's current GPU. */
ucr_result_t ucr_device_communicator_create(ucr_group_h group,
                                            const ucr_requirements_t *requirements,
                                            ucr_communicator_h *communicator);

void ucr_communicator_destroy(ucr_communicator_h communicator);

/* What a kernel takes as ucr::Communicator. */
ucr_result_t ucr_communicator_on_device(ucr_communicator_h communicator,
                                        ucr_device_communicator_t *handle);

/* Its first failure, in a kernel or on the host, which is for good. This does not wait. */
ucr_result_t ucr_communicator_check(ucr_communicator_h communicator);

/* Logical endpoints, which are resolved in software. These two take either kind of communicator. */
ucr_result_t ucr_endpoint_unicast(ucr_communicator_h communicator, ucr_window_h window,
                                  size_t offset, int peer, ucr_endpoint_t *endpoint);
ucr_result_t ucr_endpoint_multicast(ucr_communicator_h communicator, ucr_window_h window,
                                    size_t offset, ucr_endpoint_t *endpoint);

/* The host's forms of a kernel's operations. ucr_device.h describes them. */

ucr_result_t ucr_communicator_barrier(ucr_communicator_h communicator, unsigned index);
ucr_result_t ucr_communicator_flush(ucr_communicator_h communicator);

/* The channel `index` between this rank and `peer`. Fill it in yourself. */
typedef struct {
    ucr_communicator_h communicator;
    int peer;
    unsigned index;
} ucr_channel_t;

ucr_result_t ucr_channel_put(ucr_channel_t channel, ucr_window_h to, size_t to_offset,
                             ucr_window_h from, size_t from_offset, size_t size);
ucr_result_t ucr_channel_signal(ucr_channel_t channel);
ucr_result_t ucr_channel_put_with_signal(ucr_channel_t channel, ucr_window_h to, size_t to_offset,
                                         ucr_window_h from, size_t from_offset, size_t size);
ucr_result_t ucr_channel_wait(ucr_channel_t channel);
ucr_result_t ucr_channel_flush(ucr_channel_t channel);

typedef enum { UCR_UINT32, UCR_UINT64, UCR_FLOAT, UCR_DOUBLE } ucr_number_t;

ucr_result_t ucr_endpoint_put(ucr_communicator_h communicator, ucr_endpoint_t to, ucr_window_h from,
                              size_t offset, size_t size);
ucr_result_t ucr_endpoint_get(ucr_communicator_h communicator, ucr_window_h to, size_t offset,
                              ucr_endpoint_t from, size_t size);
ucr_result_t ucr_endpoint_add(ucr_communicator_h communicator, ucr_endpoint_t to, ucr_number_t type,
                              const void *value);

#ifdef __cplusplus
}
#endif

#endif
