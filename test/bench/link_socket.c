/* The floor for TCP: a bare loopback socket, polled, with a system call for each message. */
#include "bench.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

static int connection;

void link_start(void)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *address = (struct sockaddr *)&loopback;
    socklen_t length = sizeof loopback;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!bind(listener, address, length) && !listen(listener, 1) &&
                !getsockname(listener, address, &length) && !connect(client, address, length),
            "cannot connect on loopback: %s", strerror(errno));
    int server = accept(listener, NULL, NULL), on = 1;
    pair_start();
    connection = rank == 0 ? client : server;
    REQUIRE(!setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY: %s",
            strerror(errno));
}

static size_t moved(ssize_t result)
{
    REQUIRE(result > 0 || (result < 0 && errno == EAGAIN), "the socket failed or closed");
    return result > 0 ? (size_t)result : 0;
}

void link_send(const void *buffer, size_t size, int tag)
{
    (void)tag;
    for (size_t at = 0; at < size;)
        at += moved(send(connection, (const char *)buffer + at, size - at, MSG_DONTWAIT));
}

void link_receive(void *buffer, size_t size, int tag)
{
    (void)tag;
    for (size_t at = 0; at < size;)
        at += moved(recv(connection, (char *)buffer + at, size - at, MSG_DONTWAIT));
}
