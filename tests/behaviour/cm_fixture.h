/* Ids and connections of rdma_cm, owned by the running test. Each id has a channel to itself. */
#pragma once

#include <rdma/rdma_cma.h>

#include "harness.h"

#define CM_QUEUE_DEPTH 16
#define REJECTED_BY_CONSUMER 28

/* The call returns -1 and sets errno to @error. */
#define expect_errno(call, error)                                                                  \
	(errno = 0, require((call) == -1 && errno == (error), "%s left errno %d", #call, errno))

struct cm_pair {
	struct rdma_cm_id *listener;
	struct rdma_cm_id *client;
	struct rdma_cm_id *server;
};

/* The result lasts until the test ends. NULL stands for the host's main address. */
struct sockaddr *ip_address(const char *text, uint16_t port);
void require_address(const struct sockaddr *address, const char *text, uint16_t port);
uint16_t port_of(struct rdma_cm_id *id);

/* Skips the test on a host that lacks ::1. */
void need_ipv6(void);

struct rdma_event_channel *new_cm_channel(void);
struct rdma_cm_id *new_id(enum rdma_port_space space);
void set_switch(struct rdma_cm_id *id, int name, int value);

/* The next event is of this type. Returns a copy of it, and has acknowledged it. */
#define expect_cm_event(id, type) expect_cm_event_at(HERE, (id)->channel, RDMA_CM_EVENT_##type)
struct rdma_cm_event *expect_cm_event_at(struct place place, struct rdma_event_channel *channel,
					 enum rdma_cm_event_type type);
#define expect_no_cm_event(id) expect_silent_at(HERE, (id)->channel->fd, "rdma_cm event")

/* On a port of the device's choice. */
struct rdma_cm_id *new_listener(enum rdma_port_space space, const char *address, int backlog);

/* Resolves the address and the route. */
struct rdma_cm_id *resolve(struct rdma_cm_id *id, const char *address, uint16_t port);

/* With CQs that the library makes. */
struct rdma_cm_id *add_qp(struct rdma_cm_id *id);

/* Resolved, with a QP. */
struct rdma_cm_id *new_client(struct rdma_cm_id *listener, const char *address);

/* The next request, whose id is moved to a channel of its own. */
struct rdma_cm_event *take_request(struct rdma_cm_id *listener);

/* Connects the client, which has a QP, and returns the server's id. */
struct rdma_cm_id *connect_to(struct rdma_cm_id *listener, struct rdma_cm_id *client);
struct cm_pair cm_pair_open(const char *address);

/* Registered with every right. */
struct ibv_mr *new_buffer(struct rdma_cm_id *id);

/* Sends one message, and checks what arrives. */
void pass_message(struct rdma_cm_id *from, struct rdma_cm_id *to);
