#include "carrier/local.h"

#include "carrier/adapter.h"
#include "carrier/datagram.h"
#include "carrier/worker.h"
#include "device/dct.h"
#include "device/xrc_table.h"

/* Beyond this a longer list gains nothing, and only delays its first completion. */
#define BATCH_MAX_BYTES (16 << 20)

#define SRQ_SHARES 32

/* Requests of one QP that travel together. Slow paths take a copy, so that it can stay in
 * registers. */
struct batch {
	struct qp *qp;
	struct attempt *attempt;
	struct worker *worker;
	struct copy *copy;
	struct qp_shared *target; /* NULL if nothing answers at that number. */
	struct qp_shared *gate; /* See struct admission. */
	uint32_t qpn;
	uint32_t ride_max_bytes;
	unsigned int count;
	unsigned int claims_left;
};

static struct wqe *wqe_at(const struct batch *batch, unsigned int index)
{
	return sq_wqe(&batch->qp->sq, batch->qp->sq.next + index);
}

static struct admission *admission_at(const struct batch *batch, unsigned int index)
{
	return &batch->worker->transfers[index].admission;
}

static void count_done(struct batch *batch, const struct admission *admission)
{
	batch->attempt->done++;
	batch->qp->attr.sq_psn = admission->request.next_psn;
}

/* Reports that the first request got no answer, or a negative one. */
static rarely_called void refuse_first(struct batch batch, enum verdict verdict)
{
	struct admission *admission = admission_at(&batch, 0);
	struct attempt *attempt = batch.attempt;
	struct visit *away = &batch.copy->away;
	enum ibv_wc_status status = IBV_WC_SUCCESS;

	/* A key that this process cannot map looks like a bad one. */
	if (batch.target && !segment_map_all(&away->peer->segment)) {
		responder_withdraw(away, batch.target, admission);
		attempt->obstacle = OBSTACLE_BUSY;
		return;
	}
	if (!transport_is_reliable(batch.qp->transport))
		loss_of_request(batch.qp, batch.qpn,
				batch.copy->link ? &batch.copy->link->peer : NULL, batch.target,
				admission, verdict);
	if (batch.target)
		status = responder_refuse(away, batch.target, admission, verdict);
	if (!transport_is_reliable(batch.qp->transport)) {
		count_done(&batch, admission);
	} else if (status) {
		attempt->failure = status;
	} else if (verdict != VERDICT_NO_RECEIVE || !batch.target) {
		attempt->obstacle = OBSTACLE_SILENCE;
	} else if (!attempt->wants_waking || !responder_await_receive(away, batch.target)) {
		/* After asking it looks once more, for a receive that was posted in between. */
		attempt->obstacle = OBSTACLE_NO_RECEIVE;
		attempt->rnr_timer = batch.gate->rnr_timer;
	}
}

/* A sender that is stopped keeps its claims, so it may take only a small share of an SRQ. */
static void count_claim(struct batch *batch, const struct rq_shared *rq)
{
	if (rq->srq)
		batch->claims_left = min_u64(batch->claims_left - 1, rq->slot_count / SRQ_SHARES);
}

/* Only the first request of a batch fails here. A later one waits until it is the first. */
static bool admit(struct batch *batch, struct wqe *wqe)
{
	struct copy *copy = batch->copy;
	struct admission *admission = admission_at(batch, batch->count);
	struct iovec *local = copy_next(&copy->local);
	unsigned int headers = batch->qp->transport == IBV_QPT_UD;
	unsigned int local_count;
	unsigned int remote_count;
	enum ibv_wc_status status =
		requester_resolve(&copy->home, batch->qp, wqe, local + headers, &local_count);

	if (unlikely(status)) {
		if (!batch->count)
			batch->attempt->failure = status;
		return false;
	}

	uint32_t psn = batch->count ? admission_at(batch, batch->count - 1)->request.next_psn
				    : batch->qp->attr.sq_psn;
	enum verdict verdict = VERDICT_SILENCE;

	requester_describe(batch->qp, wqe, psn, &admission->request);
	admission->gate = batch->gate;
	if (likely(batch->target))
		verdict = responder_admit(&copy->away, batch->target, admission,
					  copy_next(&copy->remote), &remote_count);
	/* One that has a key with traits travels alone. */
	if (unlikely(verdict != VERDICT_ADMITTED || (batch->count && copy_key_traits(copy)))) {
		if (batch->count)
			responder_withdraw(&copy->away, batch->target, admission);
		else
			refuse_first(*batch, verdict);
		return false;
	}

	if (admission->claim.rq)
		count_claim(batch, admission->claim.rq);
	if (headers) {
		uint32_t immediate_bytes = wqe->op->has_immediate ? sizeof(wqe->immediate) : 0;

		path_write_grh(&wqe->path, immediate_bytes + wqe->length, batch->worker->grh);
		local[0] = (struct iovec){ batch->worker->grh, GRH_BYTES };
	}
	copy->local_is_ours = !copy->home.uses;
	copy->local_has_ours |= headers || (wqe->flags & IBV_SEND_INLINE);
	copy_add(copy, headers + local_count, remote_count, admission->request.length);
	batch->worker->transfers[batch->count++].end = copy->bytes;
	return true;
}

static bool can_ride(const struct batch *batch, const struct wqe *wqe)
{
	return !wqe->op->remote_access && wqe->length <= batch->ride_max_bytes &&
	       batch->target->takes_rides;
}

static bool next_can_join(const struct batch *batch)
{
	const struct copy *copy = batch->copy;
	uint32_t limit = min_u64(batch->attempt->limit, BATCH_MAX);

	if (batch->count == limit || copy->bytes >= BATCH_MAX_BYTES || !copy_has_room(copy))
		return false;

	const struct wqe *wqe = wqe_at(batch, batch->count);

	if ((wqe->op->takes_receive && batch->claims_left == 0) ||
	    sq_holds_at_home(&batch->qp->sq, wqe) ||
	    wqe_at(batch, batch->count - 1)->op->invalidates)
		return false;
	/* A small SEND rides if it is the last. Earlier, it would cut the list into two calls. */
	return wqe->op->fetches == copy->fetches && !wqe->op->is_atomic &&
	       !(batch->count + 1 == limit && can_ride(batch, wqe));
}

/* Reports why the copy did not finish the first request, whose admission it ends. */
static rarely_called void fail_first(struct batch batch, enum copy_result result)
{
	struct admission *admission = admission_at(&batch, 0);

	switch (result) {
	case COPY_REMOTE_FAULT:
		refuse_first(batch, responder_fault(&admission->request));
		return;
	case COPY_GONE:
		refuse_first(batch, VERDICT_SILENCE);
		return;
	case COPY_LOCAL_FAULT:
		batch.attempt->failure = IBV_WC_LOC_PROT_ERR;
		break;
	case COPY_BUSY:
		batch.attempt->obstacle = OBSTACLE_BUSY;
		break;
	case COPY_AGAIN:
	case COPY_DONE:
		break;
	}
	responder_withdraw(&batch.copy->away, batch.target, admission);
}

static void ride(struct batch *batch)
{
	struct copy *copy = batch->copy;
	struct admission *admission = admission_at(batch, 0);

	bool is_confirmed = copy_confirm(copy);

	if (unlikely(!is_confirmed || !responder_deliver(&copy->away, batch->target, admission,
							 &copy->local.pieces[1]))) {
		fail_first(*batch, is_confirmed ? COPY_BUSY : COPY_AGAIN);
		return;
	}
	count_done(batch, admission);
	if (admission->request.length > RIDE_UNORDERED_BYTES && batch->target->type != IBV_QPT_UD)
		local_note_ride(batch->qp, copy->away.peer, batch->target, admission->place);
}

/* Delivers the requests whose bytes have all moved, and takes the others back. */
static void settle(struct batch *batch, enum copy_result result)
{
	struct copy *copy = batch->copy;
	bool was_confirmed = copy->done_bytes || (result != COPY_AGAIN && result != COPY_GONE);
	unsigned int done = 0;

	while (was_confirmed && done < batch->count &&
	       batch->worker->transfers[done].end <= copy->done_bytes) {
		if (!responder_deliver(&copy->away, batch->target, admission_at(batch, done),
				       NULL)) {
			result = COPY_BUSY;
			break;
		}
		count_done(batch, admission_at(batch, done++));
	}
	for (unsigned int index = batch->count - 1; index > 0 && index >= done; index--)
		responder_withdraw(&copy->away, batch->target, admission_at(batch, index));
	if (unlikely(!done))
		fail_first(*batch, result);
}

/* Says whether @first may run now. */
static bool follow_rides(struct batch *batch, const struct wqe *first)
{
	enum copy_result result = local_place_rides(batch->qp, batch->copy, batch->target, first);

	if (result == COPY_BUSY)
		batch->attempt->obstacle = OBSTACLE_BUSY;
	if (batch->qp->local.rides_at)
		batch->attempt->limit = 1;
	return result == COPY_DONE;
}

/* The first request has been admitted, and has a key with traits. It cannot ride. */
static out_of_line void carry_alone(struct batch batch, struct wqe *first, bool was_to_ride)
{
	struct copy *copy = batch.copy;

	if (was_to_ride && batch.qp->local.rides_at) {
		responder_withdraw(&copy->away, batch.target, admission_at(&batch, 0));
		batch.count = 0;
		if (!follow_rides(&batch, first))
			return;
		copy_clear(copy, false);
		if (!admit(&batch, first))
			return;
	}
	settle(&batch, local_translate(batch.worker, batch.qp, first));
}

static void carry(struct batch *batch)
{
	struct wqe *first = wqe_at(batch, 0);
	bool rides = batch->target && can_ride(batch, first);

	if (!rides && batch->qp->local.rides_at && batch->target && !follow_rides(batch, first))
		return;
	copy_clear(batch->copy, first->op->fetches);
	if (!admit(batch, first))
		return;
	if (unlikely(copy_key_traits(batch->copy))) {
		carry_alone(*batch, first, rides);
	} else if (rides) {
		ride(batch);
	} else if (first->op->is_atomic) {
		settle(batch, local_atomic(batch->copy, first));
	} else {
		while (next_can_join(batch) && admit(batch, wqe_at(batch, batch->count)))
			continue;
		batch->copy->away.key_traits = 0; /* Those of a request that could not join. */
		settle(batch, copy_run(batch->copy));
	}
}

/* Begins the visits for a batch, and finds the QP of number @qpn. False if only home is visited. */
static bool begin_visits(struct batch *batch, uint32_t qpn)
{
	struct copy *copy = batch->copy;

	visit_begin(&copy->home, batch->qp->nic->self, batch->worker->visitor, 0);
	batch->qpn = qpn;
	copy->link = link_find(to_adapter(batch->qp->nic), qpn);

	struct visitor *visitor = copy->link ? worker_visitor(batch->worker, copy->link) : NULL;

	if (likely(visitor)) {
		visit_begin(&copy->away, &copy->link->peer, visitor, uses_qp(qpn));
		batch->target = responder_find(&copy->away, qpn);
		batch->gate = batch->target;
	}
	return visitor;
}

static void end_visits(struct copy *copy, bool is_away)
{
	if (likely(is_away))
		visit_end(&copy->away);
	visitor_narrow(copy->home.visitor, 0);
}

static struct batch batch_for(struct worker *worker, struct qp *qp, struct attempt *attempt)
{
	return (struct batch){
		.qp = qp,
		.attempt = attempt,
		.worker = worker,
		.copy = &worker->copy,
		.ride_max_bytes = RIDE_MAX_BYTES,
		.claims_left = BATCH_MAX,
	};
}

fast_path void local_send_to(struct worker *worker, struct qp *qp, uint32_t qpn,
			     struct attempt *attempt)
{
	struct batch batch = batch_for(worker, qp, attempt);
	bool is_away = begin_visits(&batch, qpn);

	carry(&batch);
	end_visits(batch.copy, is_away);
}

/* An initiator remembers its large rides at one target, so it tries to place them as it leaves. */
static rarely_called void leave_rides(struct batch batch)
{
	struct qp *qp = batch.qp;
	bool is_away = begin_visits(&batch, qp->local.rides_qpn);

	if (batch.target)
		local_place_rides(qp, batch.copy, batch.target, NULL);
	else
		qp->local.rides_at = 0;
	end_visits(batch.copy, is_away);
}

/* Says whether the batch may be carried, if only to find that nothing answers. */
static bool enter_dct(struct batch *batch, const struct destination *destination)
{
	struct qp_shared *target = batch->target;

	if (target && (target->type != QPT_DCT || target->drain_state != DCT_ACTIVE))
		batch->target = NULL;
	if (!batch->target)
		return true;
	visit_rely(&batch->copy->away, &target->is_shut, false, 0);
	if (likely(target->access_key == destination->access_key))
		return true;
	dct_count_violation(batch->copy->away.peer, target);
	batch->attempt->failure = IBV_WC_REM_ACCESS_ERR;
	return false;
}

/* The same. @is_sought is false if the SRQ's process may live, but could not be visited. */
static bool enter_xrc(struct batch *batch, struct xrc_record *record, bool is_sought)
{
	struct request request;

	if (!record || !record->gate.is_serving || !is_sought) {
		batch->target = NULL;
		return true;
	}
	if (likely(xrc_reaches(record, batch->target))) {
		batch->gate = &record->gate;
		visit_rely(&batch->copy->away, &record->gate.incarnation, record->gate.incarnation,
			   0);
		visit_rely(&batch->copy->away, &record->gate.is_serving, true, 0);
		return true;
	}
	batch->target = NULL;
	requester_describe(batch->qp, wqe_at(batch, 0), batch->qp->attr.sq_psn, &request);
	if (!responder_expects(&record->gate, &request))
		return true;
	responder_fail_gate(&record->gate, NOTICE_INVALID_REQUEST);
	batch->attempt->failure = IBV_WC_REM_INV_REQ_ERR;
	return false;
}

static void send_run(struct batch *batch, const struct destination *destination)
{
	struct qp *qp = batch->qp;
	const struct directory *directory = to_adapter(qp->nic)->membership.directory;
	struct xrc_record *record = qp->transport == QPT_DCI
					    ? NULL
					    : xrc_record(qp->nic->xrc_table, qp->attr.dest_qp_num);
	bool is_away = begin_visits(batch, destination->qpn);

	if (qp->transport == QPT_DCI
		    ? enter_dct(batch, destination)
		    : enter_xrc(
			      batch, record,
			      is_away ||
				      !directory->block_owners[destination->qpn / QPN_BLOCK_SIZE]))
		carry(batch);
	end_visits(batch->copy, is_away);
	if (record)
		xrc_announce(qp->nic, &record->gate);
}

fast_path void local_transmit_run(struct qp *qp, struct attempt *attempt)
{
	const struct destination *destination = sq_destination(&qp->sq, qp->sq.next);
	struct worker *worker = worker_acquire(to_adapter(qp->nic), &qp->local.worker);
	uint64_t rides_elsewhere = 0;

	if (unlikely(!worker)) {
		attempt->obstacle = OBSTACLE_BUSY;
		return;
	}

	struct batch batch = batch_for(worker, qp, attempt);

	/* Those that cannot be placed now are set aside, and no more are added meanwhile. */
	if (unlikely(qp->local.rides_at) && qp->local.rides_qpn != destination->qpn) {
		leave_rides(batch);
		rides_elsewhere = qp->local.rides_at;
		qp->local.rides_at = 0;
	}
	if (unlikely(rides_elsewhere))
		batch.ride_max_bytes = RIDE_UNORDERED_BYTES;
	send_run(&batch, destination);
	if (unlikely(rides_elsewhere))
		qp->local.rides_at = rides_elsewhere;
	worker_release(worker);
}

fast_path void local_transmit(struct qp *qp, struct attempt *attempt)
{
	struct worker *worker = worker_acquire(to_adapter(qp->nic), &qp->local.worker);

	if (unlikely(!worker)) {
		attempt->obstacle = OBSTACLE_BUSY;
		return;
	}
	if (qp->transport == IBV_QPT_UD)
		datagram_send(worker, qp, attempt);
	else
		local_send_to(worker, qp, qp->attr.dest_qp_num, attempt);
	worker_release(worker);
}
