/*
 * Receive queues, a QP's own or shared. The owner posts; senders in any process claim.
 *
 * A receive lives in a slot, and a ring says which slot has each position. Slots are freed in any
 * order, so a sender that is stopped with a claim holds up no other. A claim names its holder, so
 * that those of the dead can be returned.
 */
#pragma once

#include "base/site.h"
#include "device/key.h"

#define RQ_LIMIT_CROSSED UINT32_MAX

enum claim_state {
	CLAIM_NONE,
	CLAIM_HELD,
	CLAIM_RETURNED, /* Unused after all. It goes before any unclaimed receive. */
	CLAIM_SPENT, /* It has a completion, or is about to. */
};

/* Shared, and written by the owner only. Entry i is both cell i of the ring, and slot i. */
struct rq_entry {
	_Atomic uint64_t cell; /* A position in the high half, its slot in the low. */
	_Atomic uint32_t position;
	uint16_t sge_count;
	uint8_t signature;
	uint8_t reserved;
	struct ibv_sge sges[];
};

/* Shared. The claim words follow it, then the entries. */
struct rq_shared {
	segment_ref self;
	uint32_t slot_count; /* A power of two. */
	uint32_t entry_bytes;
	uint32_t entries_offset;
	uint32_t pd;
	uint32_t srq; /* The handle, or zero for a QP's own. */
	_Atomic uint32_t
		limit; /* RQ_LIMIT_CROSSED from when a sender crosses it until that is reported. */
	_Atomic uint32_t returns; /* While these two differ, a returned claim may be waiting. */
	_Atomic uint32_t returns_seen;
	_Atomic uint32_t has_waiters;
	uint32_t signer; /* If its entries have WQE signatures, the queue's number. */

	cache_aligned _Atomic uint32_t head; /* The first unclaimed position, or the one before. */
	_Atomic uint32_t settled; /* See rq_claim(). */

	/* For each slot: a position in the high half, then the holder, then a claim_state. */
	cache_aligned _Atomic uint64_t claims[];
};

struct claim {
	struct rq_shared *rq; /* NULL where there is no claim. */
	uint32_t slot;
	uint64_t word;
	bool in_turn;
};

static inline struct rq_entry *rq_entry(struct rq_shared *rq, uint32_t slot)
{
	return (struct rq_entry *)((char *)rq + rq->entries_offset +
				   (size_t)slot * rq->entry_bytes);
}

static inline _Atomic uint64_t *rq_cell(struct rq_shared *rq, uint32_t position)
{
	return &rq_entry(rq, position & (rq->slot_count - 1))->cell;
}

/* For up to @bytes of a message, in one of a receive's pieces. */
static always_inline struct key_use rq_key_use(const struct rq_shared *rq,
					       const struct ibv_sge *sge, uint32_t bytes)
{
	return (struct key_use){
		.key = sge->lkey,
		.pd = rq->pd,
		.access = ACCESS_AS_LKEY | IBV_ACCESS_LOCAL_WRITE,
		.length = min_u64(bytes, sge->length),
		.iova = sge->addr,
	};
}

/* Of an entry that is intact, it is all ones. */
rarely_called uint8_t rq_entry_xor(struct rq_shared *rq, uint32_t slot);

/* The senders' side, in rq_claim.c. */

/*
 * Takes the oldest receive, if there is one. With @in_turn it first gives the previous claimer a
 * short while to settle, so that a queue with many senders completes in the order of posting.
 */
bool rq_claim(struct rq_shared *rq, uint32_t process, bool in_turn, struct claim *claim);

/*
 * One try at the same. False, with nothing done, unless rq_resolve_plain() accepts the receive.
 * The caller ends with rq_pass(), once nobody waits for it.
 */
bool rq_claim_plain(struct peer *peer, struct rq_shared *rq, uint32_t length, struct claim *claim);

/* Moves the head past @claim, unless another claimer has. */
void rq_pass(const struct claim *claim);

/* Whether the receive in @slot, which is posted, has been taken for a message or a flush. */
bool rq_is_claimed(struct rq_shared *rq, uint32_t slot);

/* Whether @claim left fewer receives than the limit. That disarms it, so one caller is told. */
bool rq_crossed_limit(const struct claim *claim);

/* Commits to a completion. False if the owner has taken the receive back to flush it. */
bool rq_spend(struct claim *claim);

/* Makes a claim held again if it was spent, for a completion that will not come after all. */
void rq_unspend(struct claim *claim);

/* Gives back a claim, held or spent, that will have no completion. */
void rq_return(const struct claim *claim);

/* The same for the held claim of a dead process, if it went on to spend it. */
void rq_return_if_spent(struct claim claim);

/* Ends the turn of a claim that has been completed or returned. */
void rq_settle(const struct claim *claim);

/* Asks for the receives that a stream will claim soon after @claim. */
void rq_prefetch(const struct claim *claim);

/* Returns what @process holds, or with zero what anyone holds. */
void rq_return_claims(struct rq_shared *rq, uint32_t process);

/*
 * Finds the memory for the first @length bytes of a receive, in up to MAX_SGE pieces. @visit is as
 * for key_resolve(). Returns their count, -EMSGSIZE if the receive is too small, or -EACCES.
 */
int rq_resolve(struct peer *peer, struct visit *visit, struct rq_shared *rq, uint32_t slot,
	       uint32_t length, struct iovec *pieces);

/* The same if they lie in its first piece, and key_resolve_plain() accepts that. */
bool rq_resolve_plain(struct peer *peer, const struct rq_shared *rq, const struct rq_entry *entry,
		      uint32_t length, struct iovec *piece);

/* The owner's side, in rq.c. */

struct rq_slot {
	uint64_t wr_id;
	uint32_t skips; /* To the next free slot. Zero at first, so that a new queue touches no
			   page. */
	call_site site; /* Zero unless the queue keeps them. */
};

struct rq {
	struct spinlock lock; /* Guards all that follows, but see rq_release(). */
	uint32_t max_wr;
	uint32_t max_sge;
	_Atomic uint32_t tail;
	_Atomic uint32_t released; /* Behind the tail by the receives that are outstanding. */
	uint32_t free_first; /* There are more slots than max_wr, so some are always free. */
	uint32_t free_last;
	segment_ref ref;
	bool signs;
	bool keeps_sites;
	bool is_strict;
	_Atomic bool corrupts_next;
	struct rq_shared *shared; /* NULL while closed. */
	struct rq_slot *slots;
};

/* Rounds the sizes to what is granted, or gives -EINVAL. The queue stays closed. */
int rq_init(struct rq *rq, uint32_t max_wr, uint32_t max_sge, bool signs);

/* What it takes while it is open. Zero if it has no room for receives. */
size_t rq_bytes(const struct rq *rq);

/* It is that of @srq or of @qpn, and the other is zero. */
int rq_open(struct rq *rq, struct nic *nic, uint32_t pd, uint32_t srq, uint32_t qpn);

/* Discards what is posted. No completion may refer to the queue any longer. */
void rq_close(struct rq *rq, struct nic *nic);

/* Needs rq->lock. On failure *@bad is the first request that was not posted. */
int rq_post(struct rq *rq, struct nic *nic, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* A hint: it leaves out claims that were returned. It takes rq->lock. */
uint32_t rq_count_unclaimed(struct rq *rq);

/* Whether a sender has asked to hear of new receives. Needs rq->lock, and asks only once. */
bool rq_take_waiters(struct rq *rq);

/* Wakes the processes that wait for a receive in any queue of @nic. */
void rq_wake_waiters(struct nic *nic);

/*
 * Frees a slot whose completion is being polled or dropped, and returns its wr_id. It needs the
 * lock of that CQ, which is enough unless the queue is an SRQ: a post works at the other end of the
 * list of free slots.
 */
uint64_t rq_release(struct rq *rq, uint32_t slot);
