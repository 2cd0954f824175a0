/*
 * Where RC packets wait that came after a gap. Once that is filled they are received as if the
 * network had delayed them, so their sender need not repeat them.
 *
 * A port has one, which serves one direction of one connection at a time. Only the driver uses it.
 */
#pragma once

#include "transport/connection.h"

#define SIDING_PACKETS 1024
#define SIDING_BYTES WINDOW_MAX_BYTES

struct siding_place {
	uint64_t tenancy;
	uint32_t psn;
	struct packet packet;
};

/* All zero is an empty one. */
struct siding {
	uint64_t tenancy; /* Counts them. A connection remembers its last. */
	uint64_t expires_ns;
	bool has_responses;
	uint32_t end_psn;
	struct siding_place places[SIDING_PACKETS];
	uint8_t payloads[SIDING_BYTES];
};

/* Keeps a copy of @packet, which is out of order, if there is room. */
rarely_called void siding_keep(struct siding *siding, struct qp *qp, const struct packet *packet,
			       uint64_t now_ns);

/* After an RNR NAK its sender may give up at once, and use the same PSNs for something else. */
rarely_called void siding_forget_requests(struct siding *siding, struct qp *qp, uint64_t now_ns);

/* The waiting packet that is now in order, or NULL. It lasts until the next siding_keep(). */
const struct packet *siding_take(struct siding *siding, struct qp *qp, uint64_t now_ns);

/* The first that waits beyond a further gap, or NULL. */
const struct packet *siding_peek(struct siding *siding, const struct qp *qp);
