#include "device/srq.h"

#include <stdlib.h>

#include "device/refusals.h"
#include "device/xrc.h"

static uint32_t handle_index(uint32_t handle)
{
	return handle % MAX_SRQ;
}

static int srq_open(struct srq *srq, struct nic *nic)
{
	int index = table_insert(&nic->srqs, srq);

	if (index < 0)
		return -ENOMEM;
	srq->ibv.handle = (1 + nic_next_serial(nic) % UINT16_MAX) * MAX_SRQ + index;

	int error = rq_open(&srq->rq, nic, srq->ibv.pd->handle, srq->ibv.handle, 0);

	if (error)
		table_remove(&nic->srqs, index);
	else
		table_cell(&nic->srqs, index)->tag = srq->ibv.handle;
	return error;
}

int srq_init(struct srq *srq, struct ibv_pd *pd, const struct ibv_srq_attr *attr)
{
	if (require_range("max_wr", attr->max_wr, 1, MAX_WR) ||
	    require_range("max_sge", attr->max_sge, 0, MAX_SGE) ||
	    rq_init(&srq->rq, attr->max_wr, attr->max_sge, getenv("MLX5_SRQ_SIGNATURE")))
		return -EINVAL;
	if (nic_of(pd->context)->strict)
		srq->rq.max_wr = attr->max_wr;
	srq->ibv.context = pd->context;
	srq->ibv.pd = pd;

	int error = object_add(pd->context, OBJECT_SRQ, &srq->node);

	if (error)
		return error;
	error = srq_open(srq, nic_of(pd->context));
	if (error) {
		object_remove(pd->context, OBJECT_SRQ, &srq->node);
		return error;
	}
	to_pd(pd)->users++;
	srq->listing = listing_add(nic_of(pd->context),
				   &(struct listing){
					   .kind = LISTED_SRQ,
					   .number = srq->ibv.handle,
					   .srq = { pd->handle, srq->rq.max_wr, 0, 0 },
				   });
	return 0;
}

static void raise_limit_event(struct srq *srq)
{
	struct ibv_async_event event = {
		.element.srq = &srq->ibv,
		.event_type = IBV_EVENT_SRQ_LIMIT_REACHED,
	};

	event_raise(to_context(srq->ibv.context), &event, &srq->events);
}

int srq_modify(struct srq *srq, const struct ibv_srq_attr *attr, int mask)
{
	if (mask & ~IBV_SRQ_LIMIT)
		return refuse(-EINVAL,
			      "the mask is %#x; only IBV_SRQ_LIMIT can change, as the device lacks "
			      "IBV_DEVICE_SRQ_RESIZE",
			      mask);
	if (mask & IBV_SRQ_LIMIT) {
		if (require_range("srq_limit", attr->srq_limit, 0, srq->rq.max_wr))
			return -EINVAL;
		if (atomic_exchange(&srq->rq.shared->limit, attr->srq_limit) == RQ_LIMIT_CROSSED)
			raise_limit_event(srq);
	}
	return 0;
}

int srq_destroy(struct srq *srq)
{
	struct nic *nic = nic_of(srq->ibv.context);

	if (srq_is_busy(srq))
		return refuse_busy(srq->ibv.context, srq);
	if (srq->target)
		xrc_srq_close(srq);
	listing_remove(nic, srq->listing);
	spin_lock(&nic->srqs_lock);
	table_remove(&nic->srqs, handle_index(srq->ibv.handle));
	spin_unlock(&nic->srqs_lock);
	rq_close(&srq->rq, nic);
	event_discard(to_context(srq->ibv.context), &srq->events);
	to_pd(srq->ibv.pd)->users--;
	object_remove(srq->ibv.context, OBJECT_SRQ, &srq->node);
	return 0;
}

void srq_report_limit(struct srq *srq)
{
	if (swap_if(&srq->rq.shared->limit, RQ_LIMIT_CROSSED, 0))
		raise_limit_event(srq);
}

void srq_query(const struct srq *srq, struct ibv_srq_attr *attr)
{
	uint32_t limit = srq->rq.shared->limit;

	*attr = (struct ibv_srq_attr){
		.max_wr = srq->rq.max_wr,
		.max_sge = srq->rq.max_sge,
		.srq_limit = limit == RQ_LIMIT_CROSSED ? 0 : limit,
	};
}

int srq_post(struct srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	spin_lock(&srq->rq.lock);

	int error = rq_post(&srq->rq, nic_of(srq->ibv.context), wr, bad);
	bool has_waiters = rq_take_waiters(&srq->rq);

	spin_unlock(&srq->rq.lock);
	if (has_waiters)
		rq_wake_waiters(nic_of(srq->ibv.context));
	return error;
}

void srq_return_orphan(struct nic *nic, uint32_t handle, uint32_t slot)
{
	spin_lock(&nic->srqs_lock);

	struct srq *srq = table_find(&nic->srqs, handle_index(handle), handle);

	if (srq)
		rq_return(&(struct claim){ srq->rq.shared, slot, srq->rq.shared->claims[slot],
					   false });
	spin_unlock(&nic->srqs_lock);
}
