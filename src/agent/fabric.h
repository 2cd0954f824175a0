/* What the agent knows: the processes of its fabric, and what each of them holds. */
#pragma once

#include "base/list.h"
#include "base/timer.h"
#include "carrier/directory.h"
#include "carrier/mailbox.h"

struct fabric;
struct line;
struct manager;

/* A descriptor that the agent waits to read. One is served at a time, so ready() may free any. */
struct source {
	int fd;
	void (*ready)(struct fabric *fabric, struct source *source);
};

struct member_channel {
	uint64_t handle; /* Zero in an empty place. Otherwise its low half is the place's index. */
	int fd;
};

struct member {
	struct list node;
	struct source socket;
	struct source bypass;
	struct source pidfd; /* Negative if its pid cannot be seen from here. */
	uint32_t process; /* Zero until it has joined. */
	uint32_t flags;
	int fds[MEMBER_FDS];
	struct member_channel *channels;
	uint32_t channel_places;
	uint32_t channels_added;
	struct line *line; /* To its librdmacm, or NULL. */
	struct capture *capture; /* NULL without --pcap. */
	struct xrc_holdings *xrc; /* NULL until it opens a domain. */
	bool is_paired[PROCESS_SLOTS]; /* With the processes that it has mapped, or that map it. */
};

struct fabric {
	struct settings settings;
	int epoll;
	struct timers timers;
	int directory_fd;
	struct directory *directory;
	struct list connections; /* All members, joined or not. */
	struct member *members[PROCESS_SLOTS];
	uint32_t last_process;
	uint32_t last_block;

	struct list endpoints; /* See wire.h. */
	uint16_t private_port;
	struct timer network_timer;

	struct manager *manager; /* See manager.h. */
	struct xrc *xrc; /* NULL until it is used. */
	struct list victims; /* See injections.c. */
};

/* The member that has joined as @process, or NULL. */
static inline struct member *fabric_member(const struct fabric *fabric, uint32_t process)
{
	struct member *member = fabric->members[process % PROCESS_SLOTS];

	return member && member->process == process ? member : NULL;
}

int fabric_init(struct fabric *fabric, const struct settings *settings);

/* Tells the peers of all connections, as far as one message can, and closes the UDP ports. */
void fabric_leave_network(struct fabric *fabric);
void fabric_destroy(struct fabric *fabric);

int fabric_watch(struct fabric *fabric, struct source *source);
int fabric_watch_for_room(struct fabric *fabric, struct source *source);
void fabric_unwatch(struct fabric *fabric, struct source *source);

/* close() alone would leave the watch while another holds the file, as a reader of /proc may. */
void fabric_close(struct fabric *fabric, struct source *source);

/*
 * A lasting watch keeps a socket's place in epoll's queue after it was served, so a request could
 * overtake a death that its sender has seen. These last for one request: renew once it is read.
 */
int fabric_watch_first_request(struct fabric *fabric, struct source *source);
void fabric_watch_next_request(struct fabric *fabric, struct source *source);

/*
 * Serves one request, and may take its descriptors. Those of the answer stay the agent's, but for
 * a new member's end of its bypass. Returns the answer's error.
 */
int fabric_serve(struct fabric *fabric, struct member *member, struct mail *request,
		 struct mail *answer);

/* Counts a drop, if it is one, and has a process explain the first of each reason. */
void fabric_count_drop(struct fabric *fabric, enum drop_reason reason,
		       const struct in6_addr *source, uint32_t qpn);

/* Frees what a process held, and tells those that it was paired with. */
void fabric_remove(struct fabric *fabric, struct member *member);
