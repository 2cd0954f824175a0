/*
 * Workers: the visitors and scratch space that a thread borrows while it sends.
 *
 * A thread holds a worker by visiting this process with its visitor. It may begin that visit afresh
 * or narrow it, but only worker_release() ends it.
 */
#pragma once

#include "carrier/copy.h"
#include "carrier/shortcut.h"

/* The most requests that share one system call. */
#define BATCH_MAX 256

#define SHORTCUTS 64

struct worker {
	cache_aligned uint32_t index;
	struct visitor *visitor; /* In this process's segment. */
	struct bench *bench; /* Made when it first sends on the wire. */
	segment_ref relay_room; /* Made when it first needs it. See local_translate.c. */
	uint8_t grh[GRH_BYTES];
	struct shortcut shortcuts[SHORTCUTS];
	struct copy copy;
	struct transfer {
		struct admission admission;
		uint64_t end; /* Within the copy, in bytes. */
	} transfers[BATCH_MAX];
};

/*
 * Prefers the worker of index *@last, and updates that. NULL for lack of memory. The visit relies
 * on nothing yet.
 */
struct worker *worker_acquire(struct adapter *adapter, uint32_t *last);

/* That very one, or NULL if it is busy or has yet to be made. The visit may rely on anything. */
struct worker *worker_try(struct adapter *adapter, uint32_t index);

static inline void worker_release(struct worker *worker)
{
	visitor_hand_back(worker->visitor);
}

/* Its visitor in the peer's segment. NULL for lack of memory. */
struct visitor *worker_visitor(const struct worker *worker, struct link *link);

void workers_destroy(struct adapter *adapter);
