#include "device/rq.h"

#include <stdlib.h>

#include "base/checksum.h"
#include "base/explain.h"
#include "device/refusals.h"
#include "device/strict.h"

/* How far ahead a post takes entries back from the cache of the sender that last read them. */
#define RECLAIM_DISTANCE 4

int rq_init(struct rq *rq, uint32_t max_wr, uint32_t max_sge, bool signs)
{
	if (require_range("max_recv_wr", max_wr, 0, MAX_WR) ||
	    require_range("max_recv_sge", max_sge, 0, MAX_SGE))
		return -EINVAL;
	rq->max_wr = max_wr ? pow2_ceil(max_wr) : 0;
	rq->max_sge = max_u64(max_sge, 1);
	rq->signs = signs;
	rq->keeps_sites = explain_is_on();
	return 0;
}

static size_t shared_bytes(const struct rq_shared *shared)
{
	return shared->entries_offset + (size_t)shared->slot_count * shared->entry_bytes;
}

static struct rq_shared layout_for(const struct rq *rq)
{
	/* With no slack, a receive is posted again in the line that its sender is to read next. */
	uint32_t count = 2 * pow2_ceil(rq->max_wr);

	return (struct rq_shared){
		.slot_count = count,
		.entry_bytes = sizeof(struct rq_entry) + rq->max_sge * sizeof(struct ibv_sge),
		.entries_offset = sizeof(struct rq_shared) +
				  align_up(count * sizeof(uint64_t), CACHE_LINE_BYTES),
		/* Positions start a lap on, so that a cell of zeroes is one that is out of date. */
		.head = count,
		.settled = count,
	};
}

size_t rq_bytes(const struct rq *rq)
{
	struct rq_shared layout = layout_for(rq);

	return rq->max_wr ? shared_bytes(&layout) + layout.slot_count * sizeof(struct rq_slot) : 0;
}

int rq_open(struct rq *rq, struct nic *nic, uint32_t pd, uint32_t srq, uint32_t qpn)
{
	struct rq_shared layout = layout_for(rq);
	uint32_t count = layout.slot_count;
	struct rq_slot *slots = calloc(count, sizeof(*slots));
	struct rq_shared *shared =
		slots ? segment_alloc(&nic->self->segment, shared_bytes(&layout), &rq->ref) : NULL;

	if (!shared) {
		free(slots);
		return -ENOMEM;
	}
	memcpy(shared, &layout, sizeof(layout));
	shared->self = rq->ref;
	shared->pd = pd;
	shared->srq = srq;
	shared->signer = rq->signs ? srq | qpn : 0;

	spin_lock(&rq->lock);
	rq->is_strict = nic->strict;
	store_relaxed(&rq->tail, count);
	store_relaxed(&rq->released, count);
	rq->free_first = 0;
	rq->free_last = count - 1;
	rq->slots = slots;
	/* With DCA, a post looks at it before it takes the lock. */
	__atomic_store_n(&rq->shared, shared, __ATOMIC_RELAXED);
	spin_unlock(&rq->lock);
	return 0;
}

static void release_shared(struct nic *nic, uint64_t ref)
{
	segment_free(&nic->self->segment, ref, shared_bytes(peer_at(nic->self, ref)));
}

static uint32_t count_outstanding(const struct rq *rq)
{
	return load_relaxed(&rq->tail) - load_acquire(&rq->released);
}

/* The list of free slots is used up. No slot can skip to itself, so that marks the free ones. */
static rarely_called void end_strictly(struct rq *rq, struct nic *nic)
{
	for (uint32_t slot = rq->free_first, next;; slot = next) {
		next = slot + 1 + rq->slots[slot].skips;
		rq->slots[slot].skips = UINT32_MAX;
		if (slot == rq->free_last)
			break;
	}
	for (uint32_t slot = 0; slot < rq->shared->slot_count; slot++) {
		if (rq->slots[slot].skips != UINT32_MAX)
			strict_end_receive(nic, rq, slot, NULL);
	}
}

void rq_close(struct rq *rq, struct nic *nic)
{
	if (!rq->shared)
		return;
	spin_lock(&rq->lock);
	if (rq->is_strict && count_outstanding(rq))
		end_strictly(rq, nic);
	__atomic_store_n(&rq->shared, NULL, __ATOMIC_RELAXED);
	spin_unlock(&rq->lock);
	free(rq->slots);
	visit_defer(nic, release_shared, rq->ref);
}

/* Not of its cell, which is another entry's business. */
uint8_t rq_entry_xor(struct rq_shared *rq, uint32_t slot)
{
	const size_t start = offsetof(struct rq_entry, position);

	return xor_bytes((char *)rq_entry(rq, slot) + start, rq->entry_bytes - start) ^
	       xor_bytes(&rq->signer, sizeof(rq->signer));
}

static rarely_called void sign(struct rq *rq, uint32_t slot)
{
	struct rq_entry *entry = rq_entry(rq->shared, slot);

	entry->signature = 0;
	entry->signature = ~rq_entry_xor(rq->shared, slot);
	entry->sges[0].lkey ^= atomic_exchange(&rq->corrupts_next, false);
}

static void post_one(struct rq *rq, struct nic *nic, const struct ibv_recv_wr *wr, call_site site)
{
	struct rq_shared *shared = rq->shared;
	uint32_t slot = rq->free_first;
	uint32_t position = load_relaxed(&rq->tail);
	struct rq_entry *entry = rq_entry(shared, slot);
	_Atomic uint64_t *cell = rq_cell(shared, position);

	prefetch_for_writing(rq_cell(shared, position + RECLAIM_DISTANCE));
	rq->free_first = slot + 1 + rq->slots[slot].skips;
	rq->slots[slot].wr_id = wr->wr_id;
	rq->slots[slot].site = site;
	store_release(&rq->tail, position + 1);

	store_relaxed(&entry->position, position);
	entry->sge_count = wr->num_sge;
	for (int i = 0; i < wr->num_sge; i++)
		entry->sges[i] = wr->sg_list[i];
	if (unlikely(rq->is_strict))
		strict_post_receive(nic, rq, slot);
	if (unlikely(rq->signs))
		sign(rq, slot);
	store_release(cell, (uint64_t)position << 32 | slot);
}

static rarely_called int refuse_post(const struct rq *rq, const struct ibv_recv_wr *wr)
{
	if (!rq->shared)
		return -EINVAL; /* Its QP knows why. */
	if ((uint32_t)wr->num_sge > rq->max_sge)
		return refuse(-EINVAL, "it has %d SGEs; the queue was made for %u", wr->num_sge,
			      rq->max_sge);
	return refuse(-ENOMEM,
		      "the receive queue is full with %u requests; only polling a completion frees "
		      "a slot",
		      rq->max_wr);
}

int rq_post(struct rq *rq, struct nic *nic, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	call_site site = unlikely(rq->keeps_sites) ? site_of_caller() : 0;

	for (; wr; wr = wr->next) {
		bool malformed = !rq->shared || (uint32_t)wr->num_sge > rq->max_sge;

		if (unlikely(malformed || count_outstanding(rq) == rq->max_wr)) {
			*bad = wr;
			return refuse_post(rq, wr);
		}
		post_one(rq, nic, wr, site);
	}
	return 0;
}

uint32_t rq_count_unclaimed(struct rq *rq)
{
	spin_lock(&rq->lock);

	uint32_t count = rq->tail - rq->shared->head;

	spin_unlock(&rq->lock);
	return count;
}

/* With no fence, a sender that asks at this very moment is missed. Its timer covers that. */
bool rq_take_waiters(struct rq *rq)
{
	return rq->shared && unlikely(load_relaxed(&rq->shared->has_waiters)) &&
	       atomic_exchange(&rq->shared->has_waiters, false);
}

void rq_wake_waiters(struct nic *nic)
{
	segment_for_each(struct visitor, visitor, &nic->self->segment, nic->self->root->visitors) {
		if (visitor->awaits_receive && atomic_exchange(&visitor->awaits_receive, false))
			nic->ops->wake(nic, visitor->process);
	}
}

/* Slots are reused oldest first, which keeps each in the entry that holds its cell. */
uint64_t rq_release(struct rq *rq, uint32_t slot)
{
	bool is_shared = rq->shared->srq;

	if (is_shared)
		spin_lock(&rq->lock);
	/* The post is seen, whichever process has passed the receive on. */
	(void)load_acquire(&rq->tail);

	uint64_t wr_id = rq->slots[slot].wr_id;

	rq->slots[rq->free_last].skips = slot - rq->free_last - 1;
	rq->free_last = slot;
	store_release(&rq->released, load_relaxed(&rq->released) + 1);
	if (is_shared)
		spin_unlock(&rq->lock);
	return wr_id;
}
