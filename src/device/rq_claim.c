/* The senders' side of a receive queue. It runs in any process, and takes no lock. */
#include "device/rq.h"

#define CLAIM_STATE_BITS 2
#define CLAIM_STATE_MASK ((1U << CLAIM_STATE_BITS) - 1)

/* Long enough for a claimer that was merely preempted to run again. */
#define TURN_PATIENCE_NS (50 * NS_PER_MS)

/* How far ahead a sender fetches receives, so that a stream does not wait for the owner's cache. */
#define PREFETCH_DISTANCE 8

_Static_assert(PROCESS_ID_BITS + CLAIM_STATE_BITS == 32, "a claim word is full");

static uint64_t claim_word(uint32_t position, uint32_t process, enum claim_state state)
{
	return (uint64_t)position << 32 | process << CLAIM_STATE_BITS | state;
}

static uint64_t with_state(uint64_t word, enum claim_state state)
{
	return (word & ~(uint64_t)CLAIM_STATE_MASK) | state;
}

static uint32_t position_of(uint64_t word)
{
	return word >> 32;
}

static enum claim_state state_of(uint64_t word)
{
	return word & CLAIM_STATE_MASK;
}

static bool take(struct rq_shared *rq, uint32_t slot, uint64_t seen, uint64_t word,
		 struct claim *claim)
{
	if (!swap_if(&rq->claims[slot], seen, word))
		return false;
	*claim = (struct claim){ .rq = rq, .slot = slot, .word = word };
	return true;
}

static rarely_called bool claim_returned(struct rq_shared *rq, uint32_t process,
					 struct claim *claim)
{
	for (;;) {
		uint32_t returns = rq->returns;
		uint64_t oldest = 0;
		uint32_t oldest_slot = 0;

		for (uint32_t slot = 0; slot < rq->slot_count; slot++) {
			uint64_t word = rq->claims[slot];

			if (state_of(word) == CLAIM_RETURNED &&
			    (!oldest || (int32_t)(position_of(word) - position_of(oldest)) < 0)) {
				oldest = word;
				oldest_slot = slot;
			}
		}
		if (!oldest) {
			rq->returns_seen = returns;
			return false;
		}
		if (take(rq, oldest_slot, oldest,
			 claim_word(position_of(oldest), process, CLAIM_HELD), claim))
			return true;
	}
}

static void advance(_Atomic uint32_t *counter, uint32_t to)
{
	uint32_t seen = *counter;

	while ((int32_t)(to - seen) > 0 && !atomic_compare_exchange_weak(counter, &seen, to))
		continue;
}

static void await_turn(struct rq_shared *rq, uint32_t position)
{
	uint64_t deadline_ns = 0;

	for (unsigned int round = 0; (int32_t)(position - rq->settled) > 0; round++) {
		if (!deadline_ns)
			deadline_ns = clock_now_ns() + TURN_PATIENCE_NS;
		else if (clock_now_ns() > deadline_ns)
			advance(&rq->settled, position);
		backoff_wait(round);
	}
}

static bool may_have_returns(const struct rq_shared *rq)
{
	return load_relaxed(&rq->returns) != load_relaxed(&rq->returns_seen);
}

/*
 * Whether a slot still has the receive of @position, for anyone to take. Its claim word was loaded
 * first: so if the slot has not been posted again, @seen is not from later.
 */
static bool is_unclaimed(const struct rq_entry *entry, uint64_t seen, uint32_t position)
{
	return likely(load_relaxed(&entry->position) == position) &&
	       (likely(position_of(seen) != position) || state_of(seen) == CLAIM_NONE);
}

/* Whoever finds the head claimed moves it on, as its claimer may have stopped. */
static void pass_head(struct rq_shared *rq, uint32_t position)
{
	swap_if(&rq->head, position, position + 1);
}

bool rq_claim(struct rq_shared *rq, uint32_t process, bool in_turn, struct claim *claim)
{
	if (unlikely(may_have_returns(rq)) && claim_returned(rq, process, claim))
		return true;

	for (;;) {
		uint32_t position = load_acquire(&rq->head);
		uint64_t cell = load_acquire(rq_cell(rq, position));

		if (position_of(cell) != position) {
			if (position == load_acquire(&rq->head))
				return false;
			continue;
		}
		if (in_turn)
			await_turn(rq, position);

		uint32_t slot = (uint32_t)cell;
		uint64_t seen = load_acquire(&rq->claims[slot]);
		bool unclaimed = is_unclaimed(rq_entry(rq, slot), seen, position);

		if (unclaimed &&
		    !take(rq, slot, seen, claim_word(position, process, CLAIM_HELD), claim))
			continue;
		pass_head(rq, position);
		if (unclaimed) {
			claim->in_turn = in_turn;
			return true;
		}
	}
}

static void note_receiving(struct key_record *record)
{
	if (unlikely(!load_relaxed(&record->has_received)))
		record->has_received = true;
}

bool rq_resolve_plain(struct peer *peer, const struct rq_shared *rq, const struct rq_entry *entry,
		      uint32_t length, struct iovec *piece)
{
	if (unlikely(!entry->sge_count))
		return false;

	struct ibv_sge first = entry->sges[0];

	if (unlikely(first.length < length))
		return false;
	first.length = length;

	struct key_use use = rq_key_use(rq, &first, length);
	struct key_record *record = key_resolve_plain(peer, &use, piece);

	if (likely(record))
		note_receiving(record);
	return record;
}

/* The receive is read before it is claimed. If it changed meanwhile, so did its claim word. */
bool rq_claim_plain(struct peer *peer, struct rq_shared *rq, uint32_t length, struct claim *claim)
{
	if (unlikely(may_have_returns(rq) || rq->signer))
		return false;

	uint32_t position = load_acquire(&rq->head);
	uint64_t cell = load_acquire(rq_cell(rq, position));

	if (unlikely(position_of(cell) != position))
		return false;

	uint32_t slot = (uint32_t)cell;
	const struct rq_entry *entry = rq_entry(rq, slot);
	uint64_t seen = load_acquire(&rq->claims[slot]);
	struct iovec piece;

	return is_unclaimed(entry, seen, position) &&
	       rq_resolve_plain(peer, rq, entry, length, &piece) &&
	       likely(take(rq, slot, seen, claim_word(position, peer->viewer, CLAIM_HELD), claim));
}

void rq_pass(const struct claim *claim)
{
	pass_head(claim->rq, position_of(claim->word));
}

bool rq_crossed_limit(const struct claim *claim)
{
	struct rq_shared *rq = claim->rq;
	uint32_t limit = load_relaxed(&rq->limit);

	if (likely(!limit) || limit == RQ_LIMIT_CROSSED)
		return false;

	uint32_t last_needed = position_of(claim->word) + limit;

	return (int32_t)(position_of(*rq_cell(rq, last_needed)) - last_needed) < 0 &&
	       swap_if(&rq->limit, limit, RQ_LIMIT_CROSSED);
}

bool rq_is_claimed(struct rq_shared *rq, uint32_t slot)
{
	uint64_t word = rq->claims[slot];

	return position_of(word) == rq_entry(rq, slot)->position &&
	       (state_of(word) == CLAIM_HELD || state_of(word) == CLAIM_SPENT);
}

static bool change_state(struct claim *claim, enum claim_state state)
{
	uint64_t changed = with_state(claim->word, state);

	if (!swap_if(&claim->rq->claims[claim->slot], claim->word, changed))
		return false;
	claim->word = changed;
	return true;
}

bool rq_spend(struct claim *claim)
{
	return change_state(claim, CLAIM_SPENT);
}

void rq_unspend(struct claim *claim)
{
	change_state(claim, CLAIM_HELD);
}

void rq_return(const struct claim *claim)
{
	struct rq_shared *rq = claim->rq;

	if (swap_if(&rq->claims[claim->slot], claim->word, with_state(claim->word, CLAIM_RETURNED)))
		rq->returns++;
}

void rq_return_if_spent(struct claim claim)
{
	claim.word = with_state(claim.word, CLAIM_SPENT);
	rq_return(&claim);
}

void rq_settle(const struct claim *claim)
{
	if (claim->in_turn)
		advance(&claim->rq->settled, position_of(claim->word) + 1);
}

void rq_prefetch(const struct claim *claim)
{
	__builtin_prefetch(rq_cell(claim->rq, position_of(claim->word) + PREFETCH_DISTANCE));
}

void rq_return_claims(struct rq_shared *rq, uint32_t process)
{
	for (uint32_t slot = 0; slot < rq->slot_count; slot++) {
		struct claim claim = { .rq = rq, .slot = slot, .word = rq->claims[slot] };

		if (state_of(claim.word) == CLAIM_HELD &&
		    (!process || (uint32_t)claim.word >> CLAIM_STATE_BITS == process))
			rq_return(&claim);
	}
	/* It may have died between returning one and saying so. */
	rq->returns++;
}

int rq_resolve(struct peer *peer, struct visit *visit, struct rq_shared *rq, uint32_t slot,
	       uint32_t length, struct iovec *pieces)
{
	const struct rq_entry *entry = rq_entry(rq, slot);
	uint32_t sge_count = entry->sge_count;
	bool denied = false;
	int count = 0;

	for (uint32_t i = 0; i < sge_count && length; i++) {
		struct key_use use = rq_key_use(rq, &entry->sges[i], length);

		if (!use.length)
			continue;

		struct key_record *record = key_resolve(peer, visit, &use, &pieces[count++]);

		if (record)
			note_receiving(record);
		else
			denied = true;
		length -= use.length;
	}
	if (length)
		return -EMSGSIZE;
	return denied ? -EACCES : count;
}
