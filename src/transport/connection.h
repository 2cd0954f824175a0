/*
 * What a QP keeps when it is on the wire. It is all under the QP's lock, but for its
 * places on the port's lists.
 *
 * PSNs here have 32 bits and run freely. The wire shows their low 24.
 */
#pragma once

#include "device/qp.h"
#include "transport/testament.h"
#include "transport/trail.h"
#include "transport/workspace.h"

/* The requester's half. In order: head_psn, unacknowledged_psn, next_psn, furthest_psn. */
struct sender {
	bool is_ready;
	uint32_t head_psn; /* The first of the oldest request that has not completed. */
	uint32_t unacknowledged_psn;
	uint32_t next_psn; /* It goes back after a loss. */
	uint32_t furthest_psn; /* The first that has never been sent. */
	uint32_t position; /* In the send queue, of the request that next_psn belongs to. */
	uint32_t position_psn; /* That request's first. */

	/* Where each READ or atomic between unacknowledged_psn and next_psn ends, oldest first. */
	uint32_t fetch_ends[MAX_RD_ATOMIC];
	uint32_t fetch_count;
	uint8_t early_parts; /* Those among them that are not the last of their READ. */
	bool awaits_refill;

	enum sender_mode {
		SENDER_FLOWING,
		SENDER_RECOVERING, /* It has gone back, and ignores further signs of that loss. */
		SENDER_PATCHING, /* The same, but it sends only the first packet that is missing. */
		SENDER_PROBING, /* It sends one packet, and waits to hear of it. */
		SENDER_AWAITING_RECEIVE, /* Until deadline_ns, after an RNR NAK. */
	} mode;
	bool is_blocked; /* The request at position will fail once it is the oldest. */
	uint8_t retries_used;
	uint8_t rnr_retries_used;
	uint8_t probes_sent;
	bool is_fetch_done; /* While patching: the responder has run the oldest request. */
	bool has_patched; /* And it has repeated nothing since. */
	uint8_t unpatched_gaps; /* After a failed patch, so many are met by going back. */
	uint32_t patch_end_psn;
	uint64_t deadline_ns; /* Zero while not running, as is the next. */
	uint64_t probe_ns;

	uint32_t timed_psn;
	uint64_t timed_ns; /* When that was sent, or zero. */
	struct feedback feedback;
	struct trail trail;
	struct unfinished_block unfinished; /* Of the READ that is being answered. */
};

/* A READ or atomic that the responder remembers, to answer it again. */
struct fetch {
	enum packet_operation operation;
	uint32_t first_psn;
	uint32_t end_psn;
	uint32_t msn;
	uint32_t furthest_psn; /* The first that has never been sent. */
	uint64_t found; /* By an atomic. */

	/* The answer that is being given. It is complete when next_psn is stop_psn. */
	bool is_repeat;
	uint32_t start_psn;
	uint32_t next_psn;
	uint32_t stop_psn;
	uint32_t key;
	uint32_t length;
	uint64_t address;
};

/* The responder's half. */
struct receiver {
	uint32_t expected_psn;
	uint32_t msn;
	bool is_silent; /* It has sent a NAK, and ignores gaps until expected_psn comes. */
	bool has_failed; /* Only a session outlives that. */
	bool has_seen_loss;
	bool has_large_rides;

	uint32_t message; /* IS_SEND or IS_WRITE between a first and a last packet, else zero. */
	uint32_t offset;
	struct admission admission;
	struct unfinished_block unfinished;

	bool owes_answer;
	uint8_t syndrome;
	uint32_t answer_psn;

	struct fetch fetches[MAX_RD_ATOMIC];
	uint32_t fetch_total;
	uint32_t after_fetches_psn; /* Requests from here on have no READ or atomic after them. */
	uint64_t pace_ns; /* Between the parts of a long READ response. */
	uint64_t resume_ns; /* When the next is due. Zero if none is waiting. */
	struct trail trail;
};

/* See initiator.h. */
struct run {
	struct destination destination;
	bool is_open;
	bool is_challenged;
	uint64_t began_ns;
	uint64_t ticket; /* These two are the challenge's. */
	uint64_t quiet_ns;
};

struct connection {
	struct qp *qp;
	struct qp_shared *gate; /* See struct admission. */
	enum packet_transport transport;
	bool is_initiator;
	struct packet_tags tags;
	struct run run;
	struct route route;
	struct testament *testament; /* Other connections may share it. */
	struct sender sender;
	struct receiver receiver;
	bool has_replied; /* It has sent a request since the last one came. */
	bool is_dialogue; /* So it was the time before, and an ACK is likely to find company. */

	uint64_t tenancy; /* Of the siding, or zero. */
	struct window *window;
	uint64_t charged_bytes;
	uint64_t patience_ns;
	struct list waiting_node;
	struct list holding_node;
	struct timer timer;
};

static inline bool psn_before(uint32_t a, uint32_t b)
{
	return (int32_t)(a - b) < 0;
}

static inline enum packet_transport packet_transport_of(const struct qp *qp)
{
	static const enum packet_transport transports[] = {
		[IBV_QPT_RC] = PACKET_RC,   [IBV_QPT_UC] = PACKET_UC,
		[IBV_QPT_UD] = PACKET_UD,   [IBV_QPT_XRC_SEND] = PACKET_XRC,
		[QPT_XRC_SRQ] = PACKET_XRC, [QPT_DCI] = PACKET_DC,
		[QPT_DCT] = PACKET_DC,
	};

	return transports[qp->transport];
}

static inline bool connection_is_serving(const struct qp *qp)
{
	return qp->shared->is_serving && !qp->connection->receiver.has_failed;
}

/* Addresses @packet to the peer, and adds it to the outbox. */
static inline void connection_send(struct workspace *workspace, const struct qp *qp,
				   struct packet *packet)
{
	packet->opcode |= qp->connection->transport;
	if (qp->connection->transport > PACKET_UD)
		packet->tags = qp->connection->tags;
	packet->qpn = qp->attr.dest_qp_num;
	workspace_send(workspace, &qp->connection->route, packet);
	workspace->connection = qp->connection;
}

/*
 * The same for the first of @count packets with consecutive PSNs and payloads. It may add more of
 * them, but never the last, which may differ. Returns how many it has added.
 */
static inline uint32_t connection_send_some(struct workspace *workspace, const struct qp *qp,
					    struct packet *packet, uint32_t count)
{
	connection_send(workspace, qp, packet);
	return 1 + (count > 2 ? workspace_send_stretch(workspace, packet, count - 2) : 0);
}
