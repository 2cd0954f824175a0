/* Completion queues, as their owner sees them. lane.h has what their producers share. */
#pragma once

#include "base/progress.h"
#include "base/site.h"
#include "device/channel.h"
#include "device/lane.h"
#include "device/pacer.h"

/* The one lane that is awake, and the block of its head. All zero if there is none such. */
struct lookout {
	struct lane *lane;
	struct lane_block *block;
};

/* For --strict: an arming that found an entry in the CQ. */
struct vigil {
	call_site site;
	uint32_t consumed; /* The CQ's entries and events that had gone by then. */
	uint64_t taken;
	struct progress armed;
};

struct cq {
	union {
		struct ibv_cq ibv;
		struct ibv_cq_ex ex;
	};
	struct nic *nic;
	struct cq_shared *shared;

	struct spinlock lock; /* Guards the next four, and the poller's part of each lane. */
	segment_ref awake_lanes;
	uint32_t awake_count;
	struct lookout lookout;
	struct pacer pacer;

	/* Held from ibv_start_poll() to ibv_end_poll(), and guards the completion that is shown. */
	struct spinlock session_lock;
	struct ibv_wc current;
	uint64_t current_ns;
	uint64_t current_wallclock_ns;
	bool has_wallclock;

	struct list node;
	struct pd *parent_domain;
	segment_ref ref;
	uint32_t listing;
	uint32_t users;
	bool overflow_reported;
	bool is_known_small; /* These three are for --strict. */
	struct spinlock late_lock; /* Keeps polls out while another thread runs late work. */
	uint64_t demand; /* The requests that its queues can hold. */
	struct event_count events;
	struct subscription subscription;

	/* For --strict. The first is under @lock. */
	struct vigil vigil;
	struct timer vigil_timer;
};

static inline struct cq *to_cq(struct ibv_cq *cq)
{
	return container_of(cq, struct cq, ibv);
}

/* cq->lock keeps the QP as it is. NULL if it was reset or destroyed under a stopped sender. */
static inline struct qp *cq_entry_qp(struct cq *cq, const struct cq_entry *entry)
{
	return table_find(&cq->nic->qps, entry->qpn, entry->incarnation);
}

/* In cq_poll.c. These take cq->lock. */

/* Returns how many completions it wrote. @last_ns gets the last one's timestamp, if it has one. */
int cq_poll(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns);

/*
 * The same for a verb: if there is nothing, it first helps with the work that
 * could add something.
 */
int cq_poll_or_help(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns);

/* Places every payload that rides in the CQ. Memory that is no longer mapped is passed over. */
void cq_place_payloads(struct cq *cq);

/* Removes the entries of @qp, after placing their payloads, and frees their receives. */
void cq_clean(struct cq *cq, struct qp *qp);

/* Where the owner's next entry will go, and the least ticket that any later entry can have. */
struct cq_mark {
	struct lane *lane; /* NULL for lack of memory. */
	struct lane_cursor tail;
	uint32_t ticket;
};

struct cq_mark cq_set_mark(struct cq *cq);

/* Puts the unpolled send completions since @mark ahead of what other processes added meanwhile. */
void cq_backdate_sends(struct cq *cq, struct cq_mark mark);

/* Waits for a poll that is in progress. */
void cq_await_poller(struct cq *cq);

/* In cq.c. These need nic->lock. */

/* The CQ arrives all zero, and the caller frees it. */
int cq_init(struct cq *cq, struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr);
int cq_resize(struct cq *cq, int entries);
int cq_destroy(struct cq *cq);

/* Raises IBV_EVENT_CQ_ERR, once, and fails its QPs. */
void cq_fail(struct cq *cq, const char *cause);

/* Does what producers have asked of the owner. */
void cq_attend(struct cq *cq);

void cq_forget_producer(struct cq *cq, uint32_t process, bool was_at_work);
