/* One-sided operations on GPU memory. */
#include "driver.h"

#include <signal.h>
#include <sys/wait.h>

/* NIXL refuses GPU memory that is reported as the host's. */
CASE(gpu_memory_is_reported_as_such_and_takes_a_put)
{
    open_gpu();
    void *from = new_buffer(), *to = new_buffer();
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(b.context, &context));
    CHECK(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    ucp_rkey_h rkey = expose_as(UCS_MEMORY_TYPE_CUDA, to, LARGE, 0).rkey;
    MUST(cuMemsetD8((Address)from, 5, LARGE));
    OK(finish(ucp_put_nbx(a.ep, from, LARGE, (uintptr_t)to, rkey, &plain)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    CHECK(is_filled_with(to, 5));

    ucp_request_param_t word = on_word(plain, NULL);
    void *add = ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, from, 1, (uintptr_t)to, rkey, &word);
    IS(UCS_ERR_UNSUPPORTED, finish(add));
    CHECK(logged("must not be in GPU memory") == 1);
}

/* What the owner of a buffer tells its peer. */
struct offer {
    char address[ADDRESS_ROOM], key[KEY_ROOM];
    uintptr_t buffer;
};

/* Another process exposes a buffer of threes, from its 64th byte on, until it gets a message. */
static pid_t start_owner(struct offer *offer, ucp_rkey_h *rkey)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t owner = start_child();
    enter_primary(0);
    if (owner == 0) {
        open_side(&b);
        char *buffer = new_buffer();
        MUST(cuMemsetD8((Address)buffer + 64, 3, LARGE - 64));
        struct window window = register_memory(UCS_MEMORY_TYPE_CUDA, buffer + 64, LARGE - 64, 0, offer->key);
        memcpy(offer->address, address_of(&b), ADDRESS_ROOM);
        offer->buffer = window.remote;
        CHECK(write(ends[1], offer, sizeof *offer) == sizeof *offer);
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &plain)));
        OK(ucp_mem_unmap(b.context, window.memh));
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 2, ALL_BITS, &plain)));
        UNTIL(false);
    }
    CHECK(read(ends[0], offer, sizeof *offer) == sizeof *offer);
    open_side(&a);
    static struct seen failure;
    a.ep = connect_to(&a, offer->address, &failure);
    OK(ucp_ep_rkey_unpack(a.ep, offer->key, rkey));
    return owner;
}

static int byte_at(void *address)
{
    unsigned char byte;
    MUST(cuMemcpy((Address)&byte, (Address)address, 1));
    return byte;
}

static bool is_mapped(void *address)
{
    enum { MEMORY_TYPE = 2 };
    return cuPointerGetAttribute(&(int){0}, MEMORY_TYPE, (Address)address) == 0;
}

CASE(a_peer_s_gpu_memory_is_mapped_for_as_long_as_its_key_lives)
{
    static struct offer offer;
    ucp_rkey_h rkey;
    char *pointer;
    pid_t owner = start_owner(&offer, &rkey);
    OK(ucp_rkey_ptr(rkey, offer.buffer + 5, (void **)&pointer));
    CHECK(byte_at(pointer - 5) == 3 && byte_at(pointer - 6) == 0);
    MUST(cuMemsetD8((Address)pointer, 9, 1));
    MUST(cuCtxSynchronize());
    char seen[2];
    OK(finish(ucp_get_nbx(a.ep, seen, 2, offer.buffer + 4, rkey, &plain)));
    CHECK(seen[0] == 3 && seen[1] == 9);
    ucp_rkey_destroy(rkey);
    UNTIL(!is_mapped(pointer));
    kill(owner, SIGKILL);
}

static void puts_and_gets_pass_a_stopped_owner(void)
{
    static struct offer offer;
    ucp_rkey_h rkey;
    pid_t owner = start_owner(&offer, &rkey);
    char *mine = new_buffer();
    /* The first waits for its own buffer, and the second asks the owner for the handle. */
    for (int round = 0; round < 2; round++)
        OK(finish(ucp_get_nbx(a.ep, mine, 8, offer.buffer, rkey, &plain)));
    CHECK(kill(owner, SIGSTOP) == 0 && waitpid(owner, NULL, WUNTRACED) == owner);
    OK(finish(ucp_put_nbx(a.ep, mine + 8, 8, offer.buffer + 8, rkey, &plain)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    OK(finish(ucp_get_nbx(a.ep, mine + 100, 24, offer.buffer, rkey, &plain)));
    CHECK(byte_at(mine + 107) == 3 && byte_at(mine + 108) == 0 && byte_at(mine + 116) == 3);

    /* The mapping outlives the registration, and must not be used. */
    CHECK(kill(owner, SIGCONT) == 0);
    OK(finish(ucp_tag_send_sync_nbx(a.ep, NULL, 0, 1, &plain)));
    while (finish(ucp_get_nbx(a.ep, mine, 8, offer.buffer, rkey, &plain)) == UCS_OK)
        continue;
    CHECK(logged("stale") == 1);
    kill(owner, SIGKILL);
}

CASE(the_initiator_alone_puts_and_gets)
{
    puts_and_gets_pass_a_stopped_owner();
}

CASE(the_initiator_alone_puts_and_gets_without_shared_memory)
{
    setenv("UCX_TLS", "tcp,cuda_copy,cuda_ipc", 1);
    puts_and_gets_pass_a_stopped_owner();
}

/* With one hardware queue, UCR's copies stand behind the held stream. */
static void host_message_passes(void *(*start)(char *buffer, ucp_rkey_h rkey), int value)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    open_gpu();
    char *buffer = new_buffer();
    ucp_rkey_h rkey = expose_as(UCS_MEMORY_TYPE_CUDA, buffer, LARGE, 0).rkey;
    volatile uint32_t *word = hold(new_stream(NON_BLOCKING));
    void *request = start(buffer, rkey);
    for (int round = 0; round < 2000; round++)
        settle();
    *word = 1;
    OK(finish(request));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    CHECK(byte_at(buffer) == value);
}

static void *start_put(char *buffer, ucp_rkey_h rkey)
{
    return ucp_put_nbx(a.ep, "\7", 1, (uintptr_t)buffer, rkey, &plain);
}

static void *start_add(char *buffer, ucp_rkey_h rkey)
{
    ucp_request_param_t word = on_word(plain, NULL);
    return ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &(uint64_t){8}, 1, (uintptr_t)buffer, rkey, &word);
}

static void *start_long_message(char *buffer, ucp_rkey_h rkey)
{
    static char nines[LARGE];
    ucp_request_free(ucp_tag_send_nbx(a.ep, memset(nines, 9, LARGE), LARGE, 77, &plain));
    return ucp_tag_recv_nbx(b.worker, buffer, LARGE, 77, ALL_BITS, &plain);
}

CASE(host_messages_pass_a_put_that_waits_for_the_gpu)
{
    host_message_passes(start_put, 7);
}

CASE(host_messages_pass_an_atomic_that_waits_for_the_gpu)
{
    host_message_passes(start_add, 8);
}

CASE(host_messages_pass_a_long_message_that_waits_for_the_gpu)
{
    host_message_passes(start_long_message, 9);
}
