#include "device/xrc.h"

#include <stdlib.h>

#include "base/checker.h"
#include "device/diagnosis.h"
#include "device/notice.h"
#include "device/qp.h"

static enum ibv_qp_state state_of(const struct xrc_record *record)
{
	return record->gate.notices & NOTICE_FAILED ? IBV_QPS_ERR : record->attr.qp_state;
}

static uint32_t count_events(const struct xrc_record *record, unsigned int bit)
{
	uint32_t past = record->past_events[bit];

	return past + (record->gate.notices >> bit & 1);
}

static void show(struct qp *qp)
{
	const struct xrc_record *record = qp->xrc->record;

	qp_listing(qp)->qp.state = state_of(record);
	qp_listing(qp)->qp.peer_qpn = record->attr.dest_qp_num;
}

int xrc_qp_init(struct qp *qp, struct xrcd *xrcd, uint32_t qpn, void *qp_context)
{
	struct ibv_context *context = xrcd->ibv.context;
	struct xrc_record *record = xrc_record(nic_of(context)->xrc_table, qpn);

	qp->xrc = malloc(sizeof(*qp->xrc));

	int error = qp->xrc ? object_add(context, OBJECT_XRC_QP, &qp->node) : -ENOMEM;

	if (error) {
		free(qp->xrc);
		return error;
	}
	*qp->xrc = (struct xrc_handle){ .record = record, .xrcd = xrcd };
	for (unsigned int bit = 0; bit < XRC_EVENTS; bit++)
		qp->xrc->reported[bit] = count_events(record, bit);
	qp->ibv = (struct ibv_qp){
		.context = context,
		.qp_context = qp_context,
		.handle = qpn,
		.qp_num = qpn,
		.state = state_of(record),
		.qp_type = IBV_QPT_XRC_RECV,
	};
	qp->nic = nic_of(context);
	qp->transport = IBV_QPT_XRC_RECV;
	qp->listing =
		listing_add(qp->nic, &(struct listing){
					     .kind = LISTED_QP,
					     .number = qpn,
					     .qp = { .transport = qp->transport, .pd = xrcd->id },
				     });
	list_init(&qp->groups);
	show(qp);
	xrcd->users++;
	return 0;
}

void xrc_qp_destroy(struct qp *qp)
{
	qp->xrc->xrcd->users--;
	free(qp->xrc);
	diagnosis_forget(qp);
	listing_remove(qp->nic, qp->listing);
	event_discard(to_context(qp->ibv.context), &qp->events);
	object_remove(qp->ibv.context, OBJECT_XRC_QP, &qp->node);
}

static void report(struct qp *qp)
{
	struct xrc_handle *handle = qp->xrc;

	for (unsigned int bit = 0; bit < XRC_EVENTS; bit++) {
		uint32_t count = count_events(handle->record, bit);

		for (; (int32_t)(count - handle->reported[bit]) > 0; handle->reported[bit]++)
			qp_raise_notices(qp, 1U << bit);
	}
	show(qp);
}

void xrc_attend(struct nic *nic)
{
	if (!nic->xrc_table || nic->xrc_news_seen == nic->xrc_table->news)
		return;
	nic->xrc_news_seen = nic->xrc_table->news;
	nic_for_each(struct qp, qp, nic, OBJECT_XRC_QP)
		report(qp);
}

void xrc_await_senders(struct nic *nic)
{
	visit_revoke(nic, USES_ANY_QP);
	nic->ops->await_receiver(nic);
}

/* Handles that are slow must still learn of its events. */
static void reset(struct nic *nic, struct xrc_record *record)
{
	uint32_t notices = atomic_exchange(&record->gate.notices, 0);

	for (unsigned int bit = 0; bit < XRC_EVENTS; bit++)
		record->past_events[bit] += notices >> bit & 1;
	record->gate.is_established = false;
	record->gate.incarnation++;
	record->msn = 0;
	if (notices) {
		nic->xrc_table->news++;
		nic->ops->ring_xrc(nic);
	}
}

/* No lock spans the processes. As on a card, they must not modify one QP at the same moment. */
int xrc_qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	struct xrc_record *record = qp->xrc->record;
	struct qp_shared *gate = &record->gate;
	struct ibv_qp_attr next = record->attr;
	struct path path;

	report(qp);
	next.qp_state = state_of(record);

	enum ibv_qp_state from = next.qp_state;
	int error = qp_plan_modify(qp, attr, mask, &next, &path);

	if (error)
		return error;
	if (next.qp_state == IBV_QPS_RESET || next.qp_state == IBV_QPS_ERR) {
		gate->is_serving = false;
		xrc_await_senders(qp->nic);
	}
	if (next.qp_state == IBV_QPS_RESET) {
		next = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET };
		reset(qp->nic, record);
	}
	if (mask & IBV_QP_AV)
		record->path = path;
	checker_allow_races(
		&record->attr, sizeof(record->attr),
		"any process may be receiving, and can use each field's old value or its new");
	record->attr = next;
	responder_configure(gate, &next, mask & IBV_QP_AV ? &path : NULL, mask & IBV_QP_RQ_PSN);
	if (next.qp_state == IBV_QPS_RTR)
		gate->is_serving = true;
	if (next.qp_state == IBV_QPS_RTS)
		gate->is_established = true;
	/* It has no send queue to wait for. */
	if (from == IBV_QPS_RTS && (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && attr->en_sqd_async_notify)
		qp_raise(qp, IBV_EVENT_SQ_DRAINED);
	qp->ibv.state = next.qp_state;
	show(qp);
	return 0;
}

void xrc_qp_query(struct qp *qp, struct ibv_qp_attr *attr)
{
	const struct xrc_record *record = qp->xrc->record;

	report(qp);
	*attr = record->attr;
	attr->qp_state = qp->nic->failed ? IBV_QPS_ERR : state_of(record);
	attr->rq_psn = record->gate.expected_psn;
}

int xrc_srq_open(struct srq *srq, struct xrcd *xrcd, struct ibv_cq *cq)
{
	struct qp *target = calloc(1, sizeof(*target));
	struct ibv_qp_init_attr_ex attr = {
		.recv_cq = cq,
		.srq = &srq->ibv,
		.qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = srq->ibv.pd,
	};
	struct qp_extras extras = { .transport = QPT_XRC_SRQ,
				    .is_hidden = true,
				    .access_key = xrcd->id };
	int error = target ? qp_init(target, &attr, &extras) : -ENOMEM;

	if (error) {
		free(target);
		return error;
	}
	srq->target = target;
	srq->xrcd = xrcd;
	xrcd->users++;

	struct listing *listing = listing_of(target->nic, srq->listing);

	listing->number = target->ibv.qp_num;
	listing->srq.cq = cq->handle;
	listing->srq.xrc_domain = xrcd->id;
	return qp_modify(target, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE)
		       ?: qp_modify(target, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR },
				    IBV_QP_STATE);
}

void xrc_srq_close(struct srq *srq)
{
	qp_destroy(srq->target);
	free(srq->target);
	srq->xrcd->users--;
}
