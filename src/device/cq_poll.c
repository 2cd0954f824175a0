/* Taking entries out of a completion queue: merging its lanes, and placing what rides in them. */
#include "base/fd.h"
#include "base/iovec.h"
#include "base/lid.h"
#include "device/cq.h"
#include "device/diagnosis.h"
#include "device/notice.h"
#include "device/qp.h"
#include "device/srq.h"
#include "device/strict.h"
#include "device/tally.h"

/*
 * A lane that stays empty is put to sleep, so that idle peers cost nothing. The last stays awake,
 * and the last but one gets longer, since two often take turns: this process's and its peer's.
 */
#define EMPTY_POLLS_BEFORE_SLEEP 256
#define EMPTY_POLLS_OF_A_PAIR 50000

/* On RoCE, mlx5 reports the kind of network header in the place of the SL, and UCX reads it. */
#define SL_FOR_IPV6 1
#define SL_FOR_IPV4 2

static void advance_head(struct lane *lane)
{
	lane_step(&lane->head);
	store_relaxed(&lane->head_sequence, lane->head.sequence);
}

/* The lane's oldest entry that is still wanted. The producer may reuse the blocks before it. */
static struct cq_entry *head_entry(struct peer *self, struct lane *lane)
{
	struct cq_entry *entry;

	while ((entry = lane_peek(self, &lane->head)) && unlikely(entry->kind == ENTRY_CLEANED))
		advance_head(lane);
	if (unlikely(load_relaxed(&lane->head_block) != lane->head.block))
		store_release(&lane->head_block, lane->head.block);
	return entry;
}

static rarely_called void wake_lanes(struct cq *cq)
{
	struct peer *self = cq->nic->self;

	cq->shared->news = false;
	full_fence();
	segment_for_each(struct lane, lane, &self->segment, cq->shared->lanes) {
		if (load_relaxed(&lane->asleep) && head_entry(self, lane)) {
			store_relaxed(&lane->asleep, false);
			lane->empty_polls = 0;
			lane->next_awake = cq->awake_lanes;
			cq->awake_lanes = lane->self;
			cq->awake_count++;
		}
	}
}

/* @link is what refers to @lane in the list of those that are awake. */
static rarely_called void put_to_sleep(struct cq *cq, struct lane *lane, segment_ref *link)
{
	*link = lane->next_awake;
	cq->awake_count--;
	lane->asleep = true;
	full_fence();
	if (head_entry(cq->nic->self, lane))
		cq->shared->news = true;
}

/* Lowers *@oldest to the oldest entry that any lane shows, and says whether to scan again. */
static bool scan(struct cq *cq, struct lane **oldest_lane, struct cq_entry **oldest)
{
	struct peer *self = cq->nic->self;
	segment_ref *link = &cq->awake_lanes;
	bool changed = false;

	if (unlikely(load_acquire(&cq->shared->news)))
		wake_lanes(cq);
	for (struct lane *lane; (lane = peer_at(self, *link));) {
		struct cq_entry *entry = lane == *oldest_lane ? *oldest : head_entry(self, lane);

		if (entry) {
			lane->empty_polls = 0;
			if (!*oldest || (int32_t)(entry->ticket - (*oldest)->ticket) < 0) {
				*oldest = entry;
				*oldest_lane = lane;
				changed = true;
			}
		} else if (cq->awake_count > 1 &&
			   ++lane->empty_polls > (cq->awake_count == 2
							  ? EMPTY_POLLS_OF_A_PAIR
							  : EMPTY_POLLS_BEFORE_SLEEP)) {
			put_to_sleep(cq, lane, link);
			continue;
		}
		link = &lane->next_awake;
	}
	return (changed && cq->awake_count > 1) || load_relaxed(&cq->shared->news);
}

/*
 * An entry that must come before the one just found was visible before that one was, so a further
 * scan finds it. A ticket that was drawn but not yet used is never waited for.
 */
static fast_path out_of_line struct cq_entry *merge_lanes(struct cq *cq, struct lane **lane)
{
	struct peer *self = cq->nic->self;
	struct cq_entry *oldest = NULL;

	*lane = NULL;
	while (scan(cq, lane, &oldest))
		continue;

	struct lane *only = cq->awake_count == 1 ? peer_at(self, cq->awake_lanes) : NULL;

	cq->lookout = (struct lookout){ only, only ? peer_at(self, only->head.block) : NULL };
	return oldest;
}

/* With one lane awake and no news, a scan comes down to a look at one word. */
static struct cq_entry *find_oldest(struct cq *cq, struct lane **lane)
{
	if (likely(cq->lookout.block)) {
		const struct lane_cursor *head = &cq->lookout.lane->head;
		struct cq_entry *entry = lane_entry(cq->lookout.block, head->slot);
		bool is_there = load_acquire(&entry->sequence) == head->sequence;

		*lane = cq->lookout.lane;
		if (likely(!load_acquire(&cq->shared->news))) {
			if (!is_there)
				return NULL;
			if (likely(entry->kind == ENTRY_SEND || entry->kind == ENTRY_RECEIVE))
				return entry;
		}
	}
	return merge_lanes(cq, lane);
}

/* Makes the placing of a ride the owner's task. False if there is nothing to place. */
static bool take_ride(struct cq *cq, struct cq_entry *entry)
{
	uint32_t state = load_acquire(&entry->ride);

	if (entry->byte_len <= RIDE_UNORDERED_BYTES)
		return state != RIDE_NONE;
	do {
		if (state == RIDE_NONE)
			return false;
	} while (!atomic_compare_exchange_weak(&entry->ride, &state, RIDE_AT_OWNER));
	if (unlikely(state == RIDE_AT_SENDER))
		visit_revoke(cq->nic, uses_qp(entry->qpn));
	return true;
}

static out_of_line bool scatter(struct peer *self, struct rq_shared *rq, struct cq_entry *entry)
{
	struct iovec pieces[MAX_SGE];
	const uint8_t *from = entry_payload(entry);
	int count = rq_resolve(self, NULL, rq, entry->slot, entry->byte_len, pieces);

	for (int i = 0; i < count; from += pieces[i++].iov_len)
		memcpy(pieces[i].iov_base, from, pieces[i].iov_len);
	return count >= 0;
}

/* False if a key is gone, which takes a sender that was stopped while it was revoked. */
static bool place_ride(struct cq *cq, struct qp *qp, struct cq_entry *entry)
{
	struct rq_shared *rq = qp->receives->shared;
	struct iovec piece;
	bool is_placed = true;

	if (likely(rq_resolve_plain(cq->nic->self, rq, rq_entry(rq, entry->slot), entry->byte_len,
				    &piece)))
		copy_bytes(piece.iov_base, entry_payload(entry), entry->byte_len);
	else
		is_placed = scatter(cq->nic->self, rq, entry);
	store_relaxed(&qp->scattered_receives, load_relaxed(&qp->scattered_receives) + 1);
	/* Only a sender that may wait for it is told: the store would cost a miss. */
	if (entry->byte_len > RIDE_UNORDERED_BYTES)
		store_release(&entry->ride, RIDE_NONE);
	return is_placed;
}

static void complete_receive(struct cq *cq, struct qp *qp, struct cq_entry *entry,
			     struct ibv_wc *wc)
{
	if (take_ride(cq, entry) && unlikely(!place_ride(cq, qp, entry))) {
		wc->status = IBV_WC_LOC_PROT_ERR;
		diagnose_lost_ride(qp, entry->slot);
		if (!transport_is_target(qp->transport))
			notice_qp(cq->nic->self, qp->shared, NOTICE_FAILED);
	}
	if (unlikely(entry->status) && entry->status != IBV_WC_WR_FLUSH_ERR)
		diagnose_refusals(qp, 0);
	/* The sender has made the key free, but cannot wait for others that were using it. */
	if (unlikely(entry->flags & ENTRY_INVALIDATED))
		key_revoke(cq->nic, entry->immediate);
	wc->imm_data = entry->immediate;
	*(unlikely(qp->transport == QPT_XRC_SRQ) ? &wc->qp_num : &wc->src_qp) = entry->source_qpn;
	if (entry->flags & ENTRY_GRH) {
		wc->slid = cq->nic->settings.infiniband ? entry->source_lid : ETHERNET_LID;
		wc->sl = entry->flags & ENTRY_IPV4 ? SL_FOR_IPV4 : SL_FOR_IPV6;
	}
	if (unlikely(qp->receives->is_strict))
		strict_end_receive(cq->nic, qp->receives, entry->slot, wc);
	wc->wr_id = rq_release(qp->receives, entry->slot);
	tally_receive(qp, wc);
}

static void complete_send(struct qp *qp, const struct cq_entry *entry, struct ibv_wc *wc)
{
	wc->wr_id = entry->wr_id;
	sq_retire(&qp->sq, entry->position);
}

/* Before the entry's queue slot is freed, or the request that takes it could overflow the CQ. */
static void count_consumed(struct cq *cq)
{
	store_release(&cq->shared->consumed, load_relaxed(&cq->shared->consumed) + 1);
}

static bool consume(struct cq *cq, struct cq_entry *entry, struct ibv_wc *wc)
{
	struct qp *qp = cq_entry_qp(cq, entry);

	count_consumed(cq);
	if (unlikely(!qp)) {
		if (entry->srq)
			srq_return_orphan(cq->nic, entry->srq, entry->slot);
		return false;
	}
	*wc = (struct ibv_wc){
		.status = entry->status,
		.opcode = entry->opcode,
		.byte_len = entry->byte_len,
		.qp_num = entry->qpn,
		.wc_flags = entry->flags & (ENTRY_GRH | ENTRY_IMMEDIATE | ENTRY_INVALIDATED),
	};
	if (entry->kind == ENTRY_RECEIVE)
		complete_receive(cq, qp, entry, wc);
	else
		complete_send(qp, entry, wc);
	if (unlikely(wc->status) && cq->nic->strict)
		strict_spoil(cq->nic, wc);
	return true;
}

fast_path int cq_poll(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns)
{
	struct cq_entry *entry;
	struct lane *lane;
	int count = 0;

	spin_lock(&cq->lock);
	pacer_begin_poll(&cq->pacer);
	while (count < max && (entry = find_oldest(cq, &lane))) {
		if (load_relaxed(&lane->process) != cq->nic->self->owner)
			pacer_count(&cq->pacer);
		count += consume(cq, entry, &wc[count]);
		*last_ns = cq->shared->has_timestamps ? entry->timestamp_ns : 0;
		advance_head(lane);
		if (!arming_is_armed(&cq->shared->arming))
			store_relaxed(&lane->polled_unarmed, lane->head.sequence);
	}
	if (count < max)
		pacer_caught_up(&cq->pacer);
	spin_unlock(&cq->lock);
	return count;
}

static rarely_called int poll_after_late_work(struct cq *cq, int max, struct ibv_wc *wc,
					      uint64_t *last_ns)
{
	spin_lock(&cq->late_lock);

	int count = cq_poll(cq, max, wc, last_ns);

	spin_unlock(&cq->late_lock);
	return count;
}

static int poll_for_verb(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns)
{
	return unlikely(cq->nic->strict) ? poll_after_late_work(cq, max, wc, last_ns)
					 : cq_poll(cq, max, wc, last_ns);
}

static out_of_line int poll_again(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns)
{
	return poll_for_verb(cq, max, wc, last_ns);
}

fast_path int cq_poll_or_help(struct cq *cq, int max, struct ibv_wc *wc, uint64_t *last_ns)
{
	int count = poll_for_verb(cq, max, wc, last_ns);

	if (count)
		return count;
	requester_help(cq->nic);
	return cq->nic->ops->poll(cq->nic) ? poll_again(cq, max, wc, last_ns) : 0;
}

struct cq_mark cq_set_mark(struct cq *cq)
{
	struct cq_mark mark = { .lane = lane_find(cq->nic->self, cq->shared) };

	if (mark.lane) {
		spin_lock(&mark.lane->lock);
		mark.tail = mark.lane->tail;
		mark.ticket = cq->shared->tickets;
		spin_unlock(&mark.lane->lock);
	}
	return mark;
}

void cq_backdate_sends(struct cq *cq, struct cq_mark mark)
{
	if (!mark.lane)
		return;
	spin_lock(&cq->lock);
	/* Blocks before the head may have been used again. */
	if (mark.tail.sequence <= mark.lane->head.sequence)
		mark.tail = mark.lane->head;
	lane_for_each(entry, cq->nic->self, &mark.tail) {
		if (entry->kind == ENTRY_SEND)
			entry->ticket = mark.ticket - 1;
	}
	spin_unlock(&cq->lock);
}

/* Through the kernel: a program that never polls an entry may well have unmapped its buffer. */
static void place_unpolled(struct cq *cq, struct cq_entry *entry, segment_ref block)
{
	struct peer *self = cq->nic->self;
	struct qp *qp = cq_entry_qp(cq, entry);
	struct iovec pieces[MAX_SGE];

	if (entry->kind != ENTRY_RECEIVE || !qp || !take_ride(cq, entry))
		return;

	int count =
		rq_resolve(self, NULL, qp->receives->shared, entry->slot, entry->byte_len, pieces);
	uint64_t offset = entry_payload(entry) - (uint8_t *)peer_at(self, block);

	if (count > 0)
		fd_read_at(self->segment.fd, pieces, count, segment_offset(block) + offset);
	entry->ride = count < 0 ? RIDE_WAITING : RIDE_NONE;
}

void cq_place_payloads(struct cq *cq)
{
	struct peer *self = cq->nic->self;

	spin_lock(&cq->lock);
	segment_for_each(struct lane, lane, &self->segment, cq->shared->lanes) {
		struct lane_cursor cursor = lane->head;

		lane_for_each(entry, self, &cursor)
			place_unpolled(cq, entry, cursor.block);
	}
	spin_unlock(&cq->lock);
}

void cq_clean(struct cq *cq, struct qp *qp)
{
	struct peer *self = cq->nic->self;

	spin_lock(&cq->lock);
	segment_for_each(struct lane, lane, &self->segment, cq->shared->lanes) {
		struct lane_cursor cursor = lane->head;

		lane_for_each(entry, self, &cursor) {
			if (entry->kind == ENTRY_CLEANED || entry->qpn != qp->shared->qpn ||
			    entry->incarnation != qp->shared->incarnation)
				continue;
			place_unpolled(cq, entry, cursor.block);
			count_consumed(cq);
			if (entry->kind == ENTRY_RECEIVE && qp->receives->is_strict)
				strict_end_receive(cq->nic, qp->receives, entry->slot, NULL);
			if (entry->kind == ENTRY_RECEIVE)
				rq_release(qp->receives, entry->slot);
			entry->kind = ENTRY_CLEANED;
		}
		head_entry(self, lane);
	}
	cq->lookout = (struct lookout){ 0 };
	spin_unlock(&cq->lock);
}

void cq_await_poller(struct cq *cq)
{
	spin_lock(&cq->lock);
	spin_unlock(&cq->lock);
}
