/*
 * The line between a process's librdmacm and the agent's connection manager: two SOCK_SEQPACKET
 * sockets, handed over with MAIL_CM_LINE. On one the process calls and the agent answers at once.
 * On the other the agent sends notices. A handle names a binding or a request, and is never reused.
 *
 * The structures may only grow, and a longer one is accepted if what is not known of it is zero.
 */
#pragma once

#include "transport/cm.h"

#define CM_BACKLOG_MAX 1024

enum cm_line_fd {
	CM_LINE_CALLS,
	CM_LINE_NOTICES,
	CM_LINE_FDS,
};

/* Each is given with its arguments. All but the first take a handle too. */
enum cm_call_type {
	CM_CALL_BIND = 1, /* place. Gives a handle, and the port. */
	CM_CALL_SET_FLAGS, /* place.flags. It undoes a CM_CALL_LISTEN. */
	CM_CALL_LISTEN, /* backlog, message.transport. */
	CM_CALL_TAKE, /* The program has seen the request, which leaves the backlog. */
	CM_CALL_CONNECT, /* path, message. */
	CM_CALL_ACCEPT, /* message. */
	CM_CALL_REJECT, /* message. */
	CM_CALL_ESTABLISH,
	CM_CALL_NOTIFY,
	CM_CALL_DISCONNECT,
	CM_CALL_RELEASE,
};

enum cm_place_flag {
	CM_PLACE_REUSES = 1 << 0,
	CM_PLACE_ONE_FAMILY = 1 << 1,
};

/* A place in a port space. The IPv4 wildcard is ::ffff:0.0.0.0. */
struct cm_place {
	struct in6_addr address;
	uint16_t space;
	uint16_t port; /* In host order. Zero asks for any. */
	uint32_t flags;
};

struct cm_call {
	uint32_t type;
	uint32_t backlog;
	uint64_t handle;
	struct cm_place place;
	struct cm_path path;
	struct cm_message message;
};

struct cm_answer {
	int32_t error;
	uint32_t port;
	uint64_t handle;
};

struct cm_notice {
	uint64_t handle;
	uint64_t listener; /* For a request, whose handle is new. */
	uint32_t event;
	uint32_t reserved;
	struct cm_path path;
	struct cm_message message; /* All zero if the event has none. */
};

/* For tsearch(), over structures that begin with a handle. */
int cm_compare_handles(const void *a, const void *b);

/* @flags are those of send(). These return 0 or a negative errno: -EPIPE if the other end left. */
int cm_line_send(int fd, const void *body, size_t bytes, int flags);

/* A body that cannot be used gives -EINVAL or -EOPNOTSUPP. */
int cm_line_receive(int fd, void *body, size_t bytes, int flags);
