/* A worker is the client of one link to each seat, its own too, and the server of one from each. */
#pragma once

#include <infiniband/mlx5dv.h>

#include "base/clock.h"
#include "base/util.h"
#include "plan.h"

struct worker {
	int seat;
	uint32_t life;
	uint32_t era; /* In which it opened the device. */
	bool is_closing;
	union ibv_gid gid;
	enum ibv_mtu mtu;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_ah *ah;
	struct ibv_mr *null_mr;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq; /* Of every link. */
	struct ibv_qp *key_qp; /* Binds windows and configures keys. */
	struct ibv_cq *key_cq;
	timer_t stopper; /* Sends it SIGSTOP. */
};

extern struct worker worker;

/* What both sides of a link have. */
struct end {
	uint32_t link; /* 0 between links. */
	int peer;
	bool is_server;
	bool is_draining; /* The link is over, and only completions are awaited. */
	uint32_t peer_life;
	uint64_t progress_ns;
	struct plan plan;
	struct ibv_qp *qp;
	struct ibv_srq *srq;
	struct ibv_xrcd *xrcd;
	struct ibv_mr *mr; /* Of its slots. */
};

/* A wr_id. */
union ticket {
	uint64_t wr_id;
	struct {
		uint32_t link;
		uint16_t n;
		uint8_t peer;
		bool is_server;
	};
};

static inline uint64_t ticket_of(const struct end *end, uint32_t n)
{
	return (union ticket){
		.link = end->link, .n = n, .peer = end->peer, .is_server = end->is_server
	}
		.wr_id;
}

static inline bool agent_was_killed(void)
{
	return board->era != worker.era;
}

/* Fails the soak. @end may be NULL. */
_Noreturn void fault(const struct end *end, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* Whether a call succeeded. Its failure is a fault, unless the agent was killed. */
#define DONE(call) is_done((call), #call)
#define MADE(call) is_done((call) ? 0 : errno ?: EINVAL, #call)
bool is_done(int error, const char *call);

/* Destroys @object, if there is one. Nothing excuses a failure. */
#define RELEASE(destroy, object)                                                                   \
	do {                                                                                       \
		if ((object) && destroy(object))                                                   \
			fault(NULL, "%s failed", #destroy);                                        \
		(object) = NULL;                                                                   \
	} while (0)

void expect_bytes(const struct end *end, uint32_t n, const void *found, const void *expected,
		  size_t length);

/* end.c */
void end_begin(struct end *end, uint32_t link, int peer, uint32_t peer_life, bool is_server);
bool end_create_qp(struct end *end);
bool end_connect(struct end *end, uint32_t peer_qpn);
void end_flush(struct end *end);
void end_destroy(struct end *end);
bool end_is_stuck(const struct end *end);
bool key_qp_create(void);

static inline uint32_t qkey_of(const struct end *end)
{
	return end->link & INT32_MAX;
}

/* client.c and server.c. A turn returns whether the end has a link. */
bool client_turn(int peer);
void client_complete(union ticket ticket, const struct ibv_wc *wc);
void clients_forget(void);

bool server_turn(int peer);
void server_complete(union ticket ticket, const struct ibv_wc *wc);
void servers_forget(void);
bool server_expects_errors(const struct end *end);
