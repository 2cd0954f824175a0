/*
 * Visits: how a thread works on a process's segment and memory with no lock, and how the owner
 * takes something away all the same.
 *
 * A visitor shows the epoch in which it came, and a summary of the keys and QPs that it relies on.
 * Before it touches memory it confirms that all of those still hold. The owner marks one dead and
 * calls visit_revoke(), which waits for the visitors that may have confirmed it. One that is
 * stopped is not waited for: the iovec that it is about to give the kernel lies in the owner's
 * segment, and the owner spoils it.
 *
 * A thread in a visit never revokes, and takes no lock that a revoker holds.
 */
#pragma once

#include <sys/uio.h>

#include "device/peer.h"

struct nic;

/* Just under IOV_MAX, so that a visitor fills a 16 KiB block. */
#define VISITOR_PIECES 1020

/* A direct copy has no iovec to spoil, so the owner leaves the pages instead. See slabs.h. */
enum directness {
	DIRECT_IDLE,
	DIRECT_COPYING,
	DIRECT_PASSED, /* The owner has gone on without waiting for it. */
};

/* Shared. Used by one thread at a time, and taken over when its process dies. */
struct visitor {
	_Atomic uint64_t epoch; /* Zero between visits. */
	_Atomic uint64_t uses;
	_Atomic uint32_t process; /* Zero while vacant. */
	segment_ref self;
	segment_ref next;
	segment_ref rq; /* Where this visit may hold claims on receives. */
	_Atomic uint32_t awaits_receive;
	_Atomic uint32_t direct; /* An enum directness. */
	uint64_t word; /* For the visitor's own use. */
	_Atomic uint64_t spoilt_epoch; /* The owner's: whose iovec it last spoilt, and when. */
	_Atomic uint64_t spoilt_ns;
	cache_aligned struct iovec pieces[VISITOR_PIECES];
};

/* A word that must keep its value for the visit's work to be allowed. */
struct guard {
	const _Atomic uint32_t *word;
	uint32_t value;
};

struct visit {
	struct peer *peer;
	struct visitor *visitor;
	uint64_t uses;
	unsigned int guard_count;
	uint32_t key_traits; /* Of any key that it has resolved. See key.h. */
	struct guard guards[VISITOR_PIECES + 3];
};

/* Bits of the summary. Two objects that share one only make a revoker wait needlessly. */
static inline uint64_t uses_key(uint32_t index)
{
	return UINT64_C(1) << (index % 32);
}

#define USES_ANY_KEY UINT32_MAX
#define USES_ANY_QP (~(uint64_t)USES_ANY_KEY)
#define USES_ANYTHING UINT64_MAX

static inline uint64_t uses_qp(uint32_t qpn)
{
	return UINT64_C(1) << (32 + qpn % 32);
}

/* Gives this process a visitor in @peer's segment for good, or NULL for lack of memory. */
rarely_called struct visitor *visitor_acquire(struct peer *peer);
void visitor_vacate(struct visitor *visitor);

/*
 * Begins a visit that will rely on no more than @uses. What it checks from now on needs no guards
 * and no confirming.
 */
static inline void visitor_enter(struct visitor *visitor, const struct peer *peer, uint64_t uses)
{
	visitor->rq = 0;
	store_relaxed(&visitor->uses, uses);
	/*
	 * Sequentially consistent: either the owner sees this visit, or it sees
	 * the owner's marks.
	 */
	visitor->epoch = load_acquire(&peer->root->epoch);
	full_fence_after_store();
}

static inline void visitor_leave(struct visitor *visitor)
{
	store_release(&visitor->epoch, 0);
}

/*
 * For a visitor that the owner's threads share. Beginning its visit also takes it, so that one
 * atomic step serves for both. The visit may rely on anything, until it is narrowed.
 */
static inline bool visitor_try_take(struct visitor *visitor, const struct peer *self)
{
	bool is_taken = swap_if(&visitor->epoch, 0, load_acquire(&self->root->epoch));

	full_fence_after_store();
	return is_taken;
}

/* From now on the visit relies on no more than @uses, which it has declared before. */
static inline void visitor_narrow(struct visitor *visitor, uint64_t uses)
{
	store_release(&visitor->uses, uses);
}

static inline void visitor_hand_back(struct visitor *visitor)
{
	store_relaxed(&visitor->uses, USES_ANYTHING);
	visitor_leave(visitor);
}

/* Begins one that relies on @uses from its start, and may come to rely on more. */
static inline void visit_begin(struct visit *visit, struct peer *peer, struct visitor *visitor,
			       uint64_t uses)
{
	visit->peer = peer;
	visit->visitor = visitor;
	visit->uses = uses;
	visit->guard_count = 0;
	visit->key_traits = 0;
	visitor_enter(visitor, peer, uses);
}

static inline void visit_end(struct visit *visit)
{
	visitor_leave(visit->visitor);
}

static inline bool visit_has_room(const struct visit *visit)
{
	return visit->guard_count < VISITOR_PIECES;
}

/* There is room for a guard for each piece of a copy, and three more. */
static always_inline void visit_rely(struct visit *visit, const _Atomic uint32_t *word,
				     uint32_t value, uint64_t uses)
{
	struct guard *next = &visit->guards[visit->guard_count];

	visit->uses |= uses;
	if (visit->guard_count && next[-1].word == word && next[-1].value == value)
		return;
	*next = (struct guard){ word, value };
	visit->guard_count++;
}

/* To confirm one or more visits: declare each, then full_fence(), then see that each holds. */
static inline void visit_declare(struct visit *visit)
{
	store_relaxed(&visit->visitor->uses, visit->uses);
}

static inline bool visit_holds(const struct visit *visit)
{
	for (unsigned int i = 0; i < visit->guard_count; i++) {
		if (load_relaxed(visit->guards[i].word) != visit->guards[i].value)
			return false;
	}
	return true;
}

/* Before the visit is confirmed. */
static inline void visitor_begin_direct(struct visitor *visitor)
{
	store_relaxed(&visitor->direct, DIRECT_COPYING);
}

/* Says whether the copy, which began at @moves, reached the pages that the owner has now. */
static inline bool visitor_end_direct(struct visitor *visitor, const struct peer *peer,
				      uint32_t moves)
{
	atomic_signal_fence(memory_order_seq_cst);
	if (unlikely(load_relaxed(&peer->root->moves) != moves))
		return atomic_exchange(&visitor->direct, DIRECT_IDLE) != DIRECT_PASSED;
	store_release(&visitor->direct, DIRECT_IDLE);
	return true;
}

/* The owner has changed something that visitors may remember for as long as an epoch lasts. */
static inline void visit_outdate(struct peer *self)
{
	self->root->epoch++;
}

/* visit_revoke(), less its care for direct copies. Says whether it has passed over one. */
bool visit_outwait(struct nic *nic, uint64_t uses);

/* The owner has changed the guard of something in @uses. On return no visit touches its memory. */
rarely_called void visit_revoke(struct nic *nic, uint64_t uses);

/*
 * The owner has made something unreachable. Calls @release, now or later and in any thread, once
 * the visits that could have found it have ended. A visitor that is stopped holds that up.
 */
void visit_defer(struct nic *nic, void (*release)(struct nic *nic, uint64_t what), uint64_t what);
void visit_reclaim(struct nic *nic);

/* The same for what lies outside the segment, which only this process's visits can reach. */
void visit_defer_private(struct nic *nic, void (*release)(struct nic *nic, uint64_t what),
			 uint64_t what);

/* Before the segment is closed. Other processes may still be in it, so it is left as it is. */
void visit_abandon_deferred(struct nic *nic);
