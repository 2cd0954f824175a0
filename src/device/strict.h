/*
 * --strict, as the rest of the device calls it. docs/strict.md says what it does and why that is
 * fair. Unless it is said otherwise, a function may be called only if nic->strict is not NULL.
 */
#pragma once

#include "device/nic.h"

struct cq;
struct event_count;
struct mr;
struct request;
struct rq;
struct sq;

/* For any nic, once it has its settings. They do nothing without --strict. */
int strict_create(struct nic *nic);
void strict_destroy(struct nic *nic);

/* In strict_setup.c: how objects are set up. These need nic->lock. */

/* Gives the QP, which has its CQs, its qp->watch. */
int strict_add_qp(struct qp *qp, const struct ibv_qp_cap *asked);
void strict_remove_qp(struct qp *qp);
void strict_lacks_grh(struct nic *nic);

/* In strict_late.c: work that runs late. */

enum lateness {
	LATE_WAITS,
	LATE_RUNS,
	LATE_FAILS, /* Its memory is gone. */
};

/* Checks and holds back what is staged. Needs the posting lock. */
rarely_called void strict_post(struct qp *qp);

/* For a QP whose oldest request is WQE_LATE: lets go of those that are due. Needs qp->lock. */
rarely_called enum lateness strict_release(struct qp *qp);

/* Lets go of all that the QP holds, and says whether it has work. Needs qp->lock. */
bool strict_hurry(struct qp *qp);

void strict_count_empty_poll(struct nic *nic);
void strict_make_all_due(struct nic *nic);

/* Spoils what the verbs leave undefined in a completion with an error. */
rarely_called void strict_spoil(struct nic *nic, struct ibv_wc *wc);

/* In strict_poison.c: receive buffers. */

/* The slot has been filled in, and no sender can see it yet. Needs rq->lock. */
rarely_called void strict_post_receive(struct nic *nic, struct rq *rq, uint32_t slot);

/* Before the slot is freed. @wc is its completion, or NULL if that is dropped. */
rarely_called void strict_end_receive(struct nic *nic, struct rq *rq, uint32_t slot,
				      const struct ibv_wc *wc);

/* For any nic: a request is about to copy these bytes, which may be posted for receiving too. */
rarely_called void strict_see_inline(const struct sq *sq, const void *data, size_t bytes);

/* In strict_covers.c. For the responder of a strict QP: a message has been given @pieces. */
rarely_called void strict_see_message(struct peer *peer, const struct iovec *pieces,
				      unsigned int count);

/* In strict_pages.c: the pages of regions. These two need nic->lock, and that the key is free. */

void strict_add_region(struct mr *mr);
void strict_remove_region(struct mr *mr);

/* For the responder of a strict QP, in any process: a request has been given @memory. */
rarely_called void strict_see_reach(struct peer *peer, const struct request *request,
				    const struct iovec *memory);

/* In strict_arming.c: entries that an arming passes over. These two need nic->lock. */

void strict_add_cq(struct cq *cq);
void strict_remove_cq(struct cq *cq);

/* The CQ has just been armed for its next entry. */
rarely_called void strict_see_arming(struct cq *cq);

/* In strict_leftovers.c: what a program leaves undone. These three need nic->lock. */

void strict_add_object(struct nic *nic, const struct list *node);
void strict_remove_object(struct nic *nic, const struct list *node);

/* @moment ends the sentence "... was still there". */
void strict_review(struct context *context, const char *moment);

/* Waits a while for acknowledgements, and says if they do not come. Needs the event_lock. */
void strict_await_acknowledgements(struct context *context, const struct event_count *count);
