/*
 * The requester's half of a connection: which packets to send, and what the answers mean.
 *
 * When a response shows a gap, it patches that: it sends the missing packet alone, and goes on from
 * where the answer says. A peer with a siding then has all the rest. Where that has lately failed,
 * and when the QP's timeout expires, it goes back to the oldest packet that has not been
 * acknowledged. Long before that timeout it also probes with that one packet, so that a loss at the
 * end of a burst costs milliseconds. Only the timeout spends a retry, because the window causes
 * losses of its own, on a network where a card would have none.
 *
 * A READ is asked for in parts. That is how the window paces its responses.
 */
#pragma once

#include "transport/connection.h"

#define READ_PART_PACKETS 64

/* Whether the QP's state and the protocol let it send now. */
bool sender_has_work(struct qp *qp);

/* Whether it sends one packet, and then waits. */
static inline bool sender_sends_one(const struct sender *sender)
{
	return sender->mode == SENDER_PATCHING || sender->mode == SENDER_PROBING;
}

struct turn {
	uint32_t packets; /* At most, but for a part of a READ that is worth more. */
	/* While more is sure to follow, an ACK for so many is enough. As a power of two it can
	 * change without putting off the next. */
	uint32_t ack_packets;
};

void sender_send(struct workspace *workspace, struct qp *qp, struct turn turn);

/* For UC: sends a turn's worth of the oldest request, and reports if that ends it. */
void sender_send_unreliable(struct workspace *workspace, struct qp *qp, struct attempt *attempt);

enum drop_reason sender_on_response(struct workspace *workspace, struct qp *qp,
				    const struct packet *packet);

/* As port_receive_stretch(), for READ responses. */
uint32_t sender_on_stretch(struct workspace *workspace, struct qp *qp, struct stretch stretch);

/* Places the READ responses that are staged. False if that has failed the QP. */
bool sender_commit(struct workspace *workspace, struct qp *qp);

/* Starts and stops its timers, once it has sent what it can. Returns when the first is due. */
uint64_t sender_plan(struct qp *qp, uint64_t now_ns);

/* Does nothing unless a timer is due. */
void sender_on_deadline(struct qp *qp, uint64_t now_ns);
