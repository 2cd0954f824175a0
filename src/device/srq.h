/* Shared receive queues. */
#pragma once

#include "device/event.h"
#include "device/rq.h"

struct srq {
	/* Its handle is a count of lives in the high half, an index in the low. */
	struct ibv_srq ibv;
	struct list node;
	uint32_t users;
	uint32_t listing;
	struct qp *target; /* These two only for XRC. */
	struct xrcd *xrcd;
	struct event_count events;
	struct rq rq;
};

static inline struct srq *to_srq(struct ibv_srq *srq)
{
	return container_of(srq, struct srq, ibv);
}

/* An XRC SRQ's only user is its own target, which goes with it. */
static inline bool srq_is_busy(const struct srq *srq)
{
	return srq->users && !srq->target;
}

/* These need nic->lock. The SRQ arrives all zero, and the caller frees it. */
int srq_init(struct srq *srq, struct ibv_pd *pd, const struct ibv_srq_attr *attr);
int srq_modify(struct srq *srq, const struct ibv_srq_attr *attr, int mask);
int srq_destroy(struct srq *srq);

/* Raises the event if a sender has crossed the limit. */
void srq_report_limit(struct srq *srq);

void srq_query(const struct srq *srq, struct ibv_srq_attr *attr);
int srq_post(struct srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* Makes the receive of a completion that nobody can poll available again, if its SRQ exists. */
rarely_called void srq_return_orphan(struct nic *nic, uint32_t handle, uint32_t slot);
