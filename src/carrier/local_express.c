/*
 * The shortest way for a request that needs no system call: a SEND that rides, or a WRITE or READ
 * within fast memory (shortcut.h). Each visit declares what it will rely on as it begins, so what
 * is checked afterwards needs no confirming. Anything unusual is left, untouched, to local.c.
 */
#include "carrier/adapter.h"
#include "carrier/local.h"
#include "carrier/worker.h"

/* Narrows the visit to this process, and finds the request's memory. */
static bool set_out(struct visitor *visitor, struct qp *qp, struct wqe *wqe, struct iovec *payload)
{
	if (wqe->flags & IBV_SEND_INLINE) {
		visitor_narrow(visitor, 0);
		*payload = (struct iovec){ wqe->sges, wqe->length };
		return true;
	}
	visitor_narrow(visitor, uses_key(key_index(wqe->sges[0].lkey)));

	struct key_use use = requester_key_use(qp, wqe, 0);

	return key_resolve_plain(qp->nic->self, &use, payload);
}

/* Within the visit to the peer. */
static bool hand_over(struct peer *peer, struct visitor *visitor, struct qp *qp,
		      const struct wqe *wqe, uint32_t qpn, const struct iovec *payload)
{
	struct qp_shared *target = responder_lookup(peer, qpn);
	struct admission admission;

	if (unlikely(!target) || unlikely(!local_lets_in(target, qp, wqe)))
		return false;
	requester_describe(qp, wqe, qp->attr.sq_psn, &admission.request);
	if (unlikely(!responder_take_ride(peer, visitor, target, &admission, payload)))
		return false;
	qp->attr.sq_psn = admission.request.next_psn;
	if (admission.request.length > RIDE_UNORDERED_BYTES)
		local_note_ride(qp, peer, target, admission.place);
	return true;
}

static fast_path out_of_line bool ride(struct qp *qp, struct wqe *wqe, uint32_t qpn)
{
	struct adapter *adapter = to_adapter(qp->nic);
	struct worker *worker = worker_try(adapter, qp->local.worker);
	struct iovec payload;
	bool is_done = false;

	if (unlikely(!worker))
		return false;

	struct link *link = likely(set_out(worker->visitor, qp, wqe, &payload))
				    ? link_find(adapter, qpn)
				    : NULL;
	struct visitor *visitor = likely(link) ? worker_visitor(worker, link) : NULL;

	if (likely(visitor)) {
		/* Which key the receive has is not known yet. */
		visitor_enter(visitor, &link->peer, uses_qp(qpn) | USES_ANY_KEY);
		is_done = hand_over(&link->peer, visitor, qp, wqe, qpn, &payload);
		visitor_leave(visitor);
	}
	worker_release(worker);
	return is_done;
}

static bool is_one_piece(const struct wqe *wqe)
{
	return wqe->length && !(wqe->flags & WQE_SIGNED) &&
	       ((wqe->flags & IBV_SEND_INLINE) || wqe->sge_count == 1);
}

static bool go_to(struct qp *qp, struct wqe *wqe, uint32_t qpn)
{
	const struct opcode_info *op = wqe->op;

	if (unlikely(!is_one_piece(wqe)))
		return false;
	if (!op->remote_access)
		return wqe->length <= RIDE_MAX_BYTES && !op->invalidates && ride(qp, wqe, qpn);
	return qp->nic->settings.fast_memory && !op->takes_receive && !op->is_atomic &&
	       wqe->length <= MAX_MESSAGE_BYTES && !qp->local.rides_at &&
	       shortcut_carry(qp, wqe, qpn);
}

/* An initiator must first place the large rides that it has left at another target. */
static fast_path out_of_line bool go_to_dct(struct qp *qp, struct wqe *wqe)
{
	const struct destination *destination = &sq_tail(&qp->sq, wqe)->destination;
	uint32_t qpn = destination->qpn;

	return !destination->path.is_remote && !wire_is_needed(to_adapter(qp->nic), qpn) &&
	       (!qp->local.rides_at || qp->local.rides_qpn == qpn) && go_to(qp, wqe, qpn);
}

fast_path bool local_express(struct qp *qp, struct wqe *wqe)
{
	if (likely(qp->transport == IBV_QPT_RC || qp->transport == IBV_QPT_UC))
		return go_to(qp, wqe, qp->attr.dest_qp_num);
	return qp->transport == QPT_DCI && go_to_dct(qp, wqe);
}
