#include "device/responder.h"

#include "device/notice.h"
#include "device/strict.h"
#include "device/translate.h"
#include "device/verdicts.h"

/* The responder reports through the receive that is in use, or by an event if there is none. */
static const struct consequence {
	enum ibv_wc_status requester;
	enum ibv_wc_status receive;
	enum notice event;
	bool harms_reliable;
	bool harms_unreliable; /* Otherwise UC and UD drop the message and keep the receive. */
} consequences[] = {
	[VERDICT_BAD_RESPONSE] = { .requester = IBV_WC_LOC_LEN_ERR },
	[VERDICT_NOT_PERMITTED] = { .requester = IBV_WC_REM_INV_REQ_ERR,
				    .receive = IBV_WC_REM_INV_REQ_ERR,
				    .event = NOTICE_INVALID_REQUEST,
				    .harms_reliable = true },
	[VERDICT_BAD_OPCODE] = { .requester = IBV_WC_REM_INV_REQ_ERR,
				 .receive = IBV_WC_REM_INV_REQ_ERR,
				 .event = NOTICE_INVALID_REQUEST,
				 .harms_reliable = true },
	[VERDICT_BAD_FETCH] = { .requester = IBV_WC_REM_INV_REQ_ERR,
				.event = NOTICE_ACCESS_VIOLATION,
				.harms_reliable = true },
	[VERDICT_BAD_LENGTH] = { .requester = IBV_WC_REM_INV_REQ_ERR,
				 .receive = IBV_WC_REM_INV_REQ_ERR,
				 .event = NOTICE_ACCESS_VIOLATION,
				 .harms_reliable = true },
	[VERDICT_BAD_KEY] = { .requester = IBV_WC_REM_ACCESS_ERR,
			      .receive = IBV_WC_LOC_ACCESS_ERR,
			      .event = NOTICE_ACCESS_VIOLATION,
			      .harms_reliable = true },
	[VERDICT_RECEIVE_TOO_SMALL] = { .requester = IBV_WC_REM_INV_REQ_ERR,
					.receive = IBV_WC_LOC_LEN_ERR,
					.harms_reliable = true,
					.harms_unreliable = true },
	[VERDICT_BAD_RECEIVE] = { .requester = IBV_WC_REM_OP_ERR,
				  .receive = IBV_WC_LOC_PROT_ERR,
				  .harms_reliable = true,
				  .harms_unreliable = true },
	[VERDICT_CORRUPT_RECEIVE] = { .requester = IBV_WC_REM_OP_ERR,
				      .receive = IBV_WC_LOC_QP_OP_ERR,
				      .harms_reliable = true,
				      .harms_unreliable = true },
};

void responder_configure(struct qp_shared *qp, const struct ibv_qp_attr *attr,
			 const struct path *path, bool sets_psn)
{
	store_relaxed(&qp->access, attr->qp_access_flags);
	store_relaxed(&qp->qkey, attr->qkey);
	store_relaxed(&qp->peer_qpn, attr->dest_qp_num);
	store_relaxed(&qp->mtu_bytes, mtu_bytes_of(attr->path_mtu));
	store_relaxed(&qp->rnr_timer, attr->min_rnr_timer);
	store_relaxed(&qp->max_fetches, attr->max_dest_rd_atomic);
	if (sets_psn)
		store_relaxed(&qp->expected_psn, attr->rq_psn);
	if (path)
		store_relaxed(&qp->path_hash, path_hash(path, true));
}

void responder_fail_gate(struct qp_shared *gate, uint32_t notice)
{
	gate->notices |= NOTICE_FAILED | notice | NOTICE_UNTOLD;
	gate->is_serving = false;
}

static rarely_called void fail(struct visit *visit, struct qp_shared *gate, uint32_t notice)
{
	if (gate->type == IBV_QPT_XRC_RECV)
		responder_fail_gate(gate, notice);
	else if (!transport_is_target(gate->type))
		notice_qp(visit->peer, gate, NOTICE_FAILED | notice);
}

static rarely_called void establish(struct visit *visit, struct qp_shared *gate)
{
	if (atomic_exchange(&gate->is_established, true))
		return;
	if (gate->type == IBV_QPT_XRC_RECV)
		gate->notices |= NOTICE_ESTABLISHED | NOTICE_UNTOLD;
	else
		notice_qp(visit->peer, gate, NOTICE_ESTABLISHED);
}

static rarely_called void announce_access(struct peer *peer, struct qp_shared *qp)
{
	if (!atomic_exchange(&qp->awaits_access, false))
		return;
	peer->root->tallies.newly_served++;
	notice_qp(peer, qp, NOTICE_SERVED);
}

struct qp_shared *responder_find(struct visit *visit, uint32_t qpn)
{
	struct qp_shared *qp = responder_lookup(visit->peer, qpn);

	if (!qp || !qp->is_serving)
		return NULL;
	visit_rely(visit, &qp->is_serving, true, uses_qp(qpn));
	return qp;
}

static bool is_in_sequence(const struct qp_shared *qp, uint32_t type, uint32_t psn)
{
	return type == IBV_QPT_UC || likely(psn == load_relaxed(&qp->expected_psn));
}

bool responder_expects(const struct qp_shared *qp, const struct request *request)
{
	if (unlikely(request->type != qp->type))
		return false;
	if (request->type == IBV_QPT_UD)
		return request->key == qp->qkey;
	if (request->type == QPT_DCT)
		return true;

	uint32_t path_hash = qp->path_hash;

	return likely(request->source_qpn == qp->peer_qpn) &&
	       (likely(request->path_hash == path_hash) || !request->path_hash || !path_hash) &&
	       is_in_sequence(qp, request->type, request->psn);
}

static enum verdict check_operation(const struct qp_shared *qp, const struct request *request)
{
	const struct opcode_info *op = request->op;

	if (unlikely(op->remote_access & ~qp->access))
		return VERDICT_NOT_PERMITTED;
	if ((op->fetches || op->is_atomic) && !qp->max_fetches)
		return VERDICT_BAD_FETCH;
	return op->is_atomic && request->address % ATOMIC_BYTES ? VERDICT_BAD_FETCH
								: VERDICT_ADMITTED;
}

static enum verdict take_receive(struct visit *visit, struct qp_shared *qp, struct claim *claim)
{
	segment_ref ref = load_acquire(&qp->rq);
	struct rq_shared *rq = peer_at(visit->peer, ref);

	visit->visitor->rq = ref;
	if (!rq || !rq_claim(rq, visit->peer->viewer, qp->type == IBV_QPT_UD && !rq->srq, claim))
		return VERDICT_NO_RECEIVE;
	return unlikely(rq->signer) && rq_entry_xor(rq, claim->slot) != UINT8_MAX
		       ? VERDICT_CORRUPT_RECEIVE
		       : VERDICT_ADMITTED;
}

enum verdict responder_begin(struct visit *visit, struct qp_shared *qp, struct admission *admission)
{
	enum verdict verdict = check_operation(admission->gate, &admission->request);

	if (unlikely(!admission->gate->is_established))
		establish(visit, admission->gate);
	return !verdict && admission->request.op->takes_receive
		       ? take_receive(visit, qp, &admission->claim)
		       : verdict;
}

/* Packets cut for one MTU have the wrong length for another, unless one packet holds it all. */
static enum verdict check_packet_lengths(const struct qp_shared *qp, const struct request *request)
{
	uint32_t mtu_bytes = qp->mtu_bytes;

	if (likely(mtu_bytes == request->mtu_bytes) ||
	    request->length <= min_u64(mtu_bytes, request->mtu_bytes))
		return VERDICT_ADMITTED;
	return request->op->fetches ? VERDICT_BAD_RESPONSE : VERDICT_BAD_LENGTH;
}

/* All that can be told of a whole message from its headers. It has no effect. */
static enum verdict check_headers(const struct qp_shared *qp, const struct request *request)
{
	if (unlikely(!responder_expects(qp, request)))
		return VERDICT_SILENCE;
	return check_operation(qp, request) ?: check_packet_lengths(qp, request);
}

static bool counts_psns(const struct request *request)
{
	return request->type != IBV_QPT_UD && request->type != QPT_DCT;
}

/* An atomic's word must be one piece of memory, whatever key leads to it. */
static rarely_called enum verdict find_word(struct visit *visit, struct iovec *word)
{
	struct iovec translated = *word;

	return translate_to_memory(visit, &translated, 1, true, &(struct piece_list){ word, 0, 1 })
		       ? VERDICT_ADMITTED
		       : VERDICT_BAD_KEY;
}

enum verdict responder_reach(struct visit *visit, struct qp_shared *qp,
			     const struct admission *admission, struct iovec *pieces,
			     unsigned int *count)
{
	const struct request *request = &admission->request;

	if (request->op->remote_access) {
		struct key_use use = responder_key_use(qp, request);

		*count = !!request->length;
		if (request->length && !key_resolve(visit->peer, visit, &use, pieces))
			return VERDICT_BAD_KEY;
		if (unlikely(load_relaxed(&qp->awaits_access)) && request->length)
			announce_access(visit->peer, qp);
		if (unlikely(qp->is_strict) && request->length)
			strict_see_reach(visit->peer, request, pieces);
		return unlikely(visit->key_traits) && request->op->is_atomic
			       ? find_word(visit, pieces)
			       : VERDICT_ADMITTED;
	}
	if (unlikely(request->entry_flags & ENTRY_INVALIDATED) &&
	    !key_may_invalidate(visit->peer, request->immediate, qp->pd, qp->qpn))
		return VERDICT_BAD_KEY;

	int found = rq_resolve(visit->peer, visit, admission->claim.rq, admission->claim.slot,
			       request->length, pieces);

	if (unlikely(found < 0))
		return found == -EMSGSIZE ? VERDICT_RECEIVE_TOO_SMALL : VERDICT_BAD_RECEIVE;
	if (unlikely(qp->is_strict))
		strict_see_message(visit->peer, pieces, found);
	*count = found;
	return VERDICT_ADMITTED;
}

enum verdict responder_admit(struct visit *visit, struct qp_shared *qp, struct admission *admission,
			     struct iovec *pieces, unsigned int *count)
{
	const struct request *request = &admission->request;
	struct qp_shared *gate = admission->gate;
	const struct opcode_info *op = request->op;
	enum verdict verdict = check_headers(gate, request);

	admission->claim.rq = NULL;
	admission->took_psns = false;
	if (unlikely(verdict == VERDICT_SILENCE))
		return verdict;
	if (unlikely(!gate->is_established))
		establish(visit, gate);

	/* Only its last packet shows that a WRITE needs a receive, and its first has the key. */
	bool takes_late =
		op->takes_receive && op->remote_access && request->length > request->mtu_bytes;

	/* A card takes the receive before it looks at a packet's length. */
	if (op->takes_receive && !takes_late && (!verdict || verdict == VERDICT_BAD_LENGTH))
		verdict = take_receive(visit, qp, &admission->claim) ?: verdict;
	if (!verdict)
		verdict = responder_reach(visit, qp, admission, pieces, count);
	if (unlikely(takes_late) && !verdict)
		verdict = take_receive(visit, qp, &admission->claim);
	if (!verdict && counts_psns(request)) {
		store_relaxed(&gate->expected_psn, request->next_psn);
		admission->took_psns = true;
	}
	return verdict;
}

/* The headers pass, and the QP's owner need hear nothing of the request. */
static bool is_plain(const struct qp_shared *qp, const struct request *request)
{
	return likely(qp->is_established) && likely(!qp->is_strict) &&
	       likely(!check_headers(qp, request));
}

static void expect_psn(struct qp_shared *qp, const struct request *request, uint32_t psn)
{
	if (counts_psns(request))
		store_relaxed(&qp->expected_psn, psn);
}

const struct key_record *responder_grant(struct visit *visit, const struct qp_shared *qp,
					 const struct request *request, struct iovec *piece)
{
	struct key_use use = responder_key_use(qp, request);

	/* Between unequal MTUs, the verdict depends on the length. */
	return is_plain(qp, request) && !qp->awaits_access && qp->mtu_bytes == request->mtu_bytes
		       ? key_resolve(visit->peer, visit, &use, piece)
		       : NULL;
}

bool responder_take_psns(struct qp_shared *qp, uint32_t psn, uint32_t next_psn)
{
	if (qp->type == QPT_DCT)
		return true;
	if (unlikely(!is_in_sequence(qp, qp->type, psn)))
		return false;
	store_relaxed(&qp->expected_psn, next_psn);
	return true;
}

static rarely_called void return_receive(struct peer *peer, struct qp_shared *qp,
					 struct claim claim)
{
	rq_return(&claim);
	rq_settle(&claim);
	/* The owner's flush may have passed this receive by. */
	if (!qp->is_serving)
		notice_qp(peer, qp, NOTICE_FAILED);
}

void responder_withdraw(struct visit *visit, struct qp_shared *qp, struct admission *admission)
{
	if (admission->took_psns)
		store_relaxed(&admission->gate->expected_psn, admission->request.psn);
	if (admission->claim.rq)
		return_receive(visit->peer, qp, admission->claim);
}

static enum feed_result complete_receive(struct peer *peer, struct qp_shared *qp,
					 struct admission *admission, enum ibv_wc_status status,
					 const struct iovec *ride)
{
	const struct request *request = &admission->request;
	struct claim *claim = &admission->claim;
	struct cq_entry entry = {
		.kind = ENTRY_RECEIVE,
		.qpn = qp->qpn,
		.incarnation = qp->incarnation,
		.slot = claim->slot,
		.srq = claim->rq->srq,
		.status = status,
		.opcode = request->op->remote_access ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
		.byte_len = status ? 0 : request->length,
		.flags = status ? 0 : request->entry_flags,
		.immediate = request->immediate,
		.source_lid = request->source_lid,
		.source_qpn =
			likely(admission->gate == qp) ? request->source_qpn : admission->gate->qpn,
	};
	/*
	 * The owner does not wait for a sender that is stopped, and may be done with the
	 * QP by now.
	 */
	struct feed feed = { &entry, claim, ride, status ? NULL : &qp->is_serving,
			     &admission->place };

	if (rq_crossed_limit(claim))
		notice_qp(peer, qp, NOTICE_SRQ_LIMIT);

	struct cq_shared *cq = peer_at(peer, qp->cq);
	enum feed_result result = likely(cq) ? lane_feed(peer, cq, &feed) : FEED_NO_MEMORY;

	rq_settle(claim);
	rq_prefetch(claim);
	return result;
}

static bool deliver(struct peer *peer, struct qp_shared *qp, struct admission *admission,
		    const struct iovec *ride)
{
	enum feed_result result = complete_receive(peer, qp, admission, IBV_WC_SUCCESS, ride);

	/* The owner fails all of the CQ's QPs. Until it does, this one must lose no more. */
	if (unlikely(result == FEED_OVERFLOW)) {
		qp->is_serving = false;
		admission->place = (struct lane_cursor){ 0 };
	}
	return result == FEED_DONE || result == FEED_OVERFLOW;
}

bool responder_deliver(struct visit *visit, struct qp_shared *qp, struct admission *admission,
		       const struct iovec *ride)
{
	if (!admission->claim.rq)
		return true;
	if (unlikely(admission->request.entry_flags & ENTRY_INVALIDATED))
		key_invalidate(visit->peer, admission->request.immediate, qp->pd, qp->qpn);
	return deliver(visit->peer, qp, admission, ride);
}

bool responder_take_ride(struct peer *peer, struct visitor *visitor, struct qp_shared *qp,
			 struct admission *admission, const struct iovec *ride)
{
	const struct request *request = &admission->request;
	segment_ref ref = load_acquire(&qp->rq);
	struct rq_shared *rq = peer_at(peer, ref);

	visitor->rq = ref;
	if (unlikely(!rq || !qp->takes_rides || !is_plain(qp, request)))
		return false;
	lane_prefetch(peer, peer_at(peer, qp->cq));
	if (unlikely(!rq_claim_plain(peer, rq, request->length, &admission->claim)))
		return false;
	admission->gate = qp;
	expect_psn(qp, request, request->next_psn);

	bool is_delivered = deliver(peer, qp, admission, ride);

	rq_pass(&admission->claim);
	if (likely(is_delivered))
		return true;
	expect_psn(qp, request, request->psn);
	return_receive(peer, qp, admission->claim);
	return false;
}

enum ibv_wc_status responder_refuse(struct visit *visit, struct qp_shared *qp,
				    struct admission *admission, enum verdict verdict)
{
	const struct consequence *consequence = &consequences[verdict];
	bool is_reliable = transport_is_reliable(qp->type);
	bool harms = is_reliable ? consequence->harms_reliable : consequence->harms_unreliable;

	if (consequence->requester && (is_reliable || harms || explain_is_on()))
		verdict_post(visit->peer, qp, admission, verdict,
			     harms && (admission->claim.rq ||
				       !transport_is_target(admission->gate->type)),
			     harms && admission->claim.rq ? consequence->receive : IBV_WC_SUCCESS);
	if (!harms) {
		responder_withdraw(visit, qp, admission);
	} else if (admission->claim.rq) {
		/* The QP fails first, so that a program that polls this entry finds it in ERR. */
		fail(visit, admission->gate, 0);
		if (complete_receive(visit->peer, qp, admission, consequence->receive, NULL) ==
		    FEED_NO_MEMORY)
			responder_withdraw(visit, qp, admission);
	} else {
		fail(visit, admission->gate, consequence->event);
	}
	return consequence->requester;
}

enum verdict responder_fault(const struct request *request)
{
	return request->op->remote_access ? VERDICT_BAD_KEY : VERDICT_BAD_RECEIVE;
}

bool responder_await_receive(struct visit *visit, struct qp_shared *qp)
{
	struct rq_shared *rq = peer_at(visit->peer, qp->rq);

	if (!rq || (visit->visitor->awaits_receive && rq->has_waiters))
		return false;
	visit->visitor->awaits_receive = true;
	rq->has_waiters = true;
	return true;
}
