#include "device/cq.h"

#include "base/explain.h"
#include "device/qp.h"
#include "device/refusals.h"
#include "device/strict.h"

#define WC_FLAGS_TIMESTAMPS                                                                        \
	(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
#define CREATE_FLAGS_KNOWN (IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)

static uint32_t create_flags(const struct ibv_cq_init_attr_ex *attr)
{
	return attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
}

static bool is_parent_in(struct ibv_pd *pd, const struct ibv_context *context)
{
	return pd && pd->context == context && to_pd(pd)->parent.pd;
}

static int check_attributes(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr)
{
	return FIRST_ERROR(require_range("cqe", (int)attr->cqe, 1, MAX_CQE),
			   require_range("comp_vector", (int)attr->comp_vector, 0,
					 context->num_comp_vectors - 1),
			   attr->channel ? require_in_context("channel", attr->channel, context)
					 : 0,
			   require_known(-EINVAL, "comp_mask", attr->comp_mask,
					 IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD),
			   require(!(attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) ||
					   is_parent_in(attr->parent_domain, context),
				   "parent_domain is not a parent domain of this context"),
			   require_known(-EINVAL, "flags", create_flags(attr), CREATE_FLAGS_KNOWN),
			   require_known(-EOPNOTSUPP, "wc_flags", attr->wc_flags,
					 IBV_WC_STANDARD_FLAGS | WC_FLAGS_TIMESTAMPS));
}

/* The sizes of common cards, although any would do here. No card owes more than was asked. */
static void grant(struct cq *cq, uint32_t entries)
{
	cq->ibv.cqe = cq->nic->strict ? entries : max_u64(MIN_CQ_SLOTS, pow2_ceil(entries + 1)) - 1;
	cq->shared->capacity = cq->ibv.cqe;
}

int cq_init(struct cq *cq, struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr)
{
	struct nic *nic = nic_of(context);
	int error = check_attributes(context, attr);

	if (!error)
		error = object_add(context, OBJECT_CQ, &cq->node);
	if (error)
		return error;
	cq->shared = segment_alloc(&nic->self->segment, sizeof(*cq->shared), &cq->ref);
	if (!cq->shared) {
		object_remove(context, OBJECT_CQ, &cq->node);
		return -ENOMEM;
	}

	cq->nic = nic;
	cq->ibv.context = context;
	cq->ibv.channel = attr->channel;
	cq->ibv.cq_context = attr->cq_context;
	cq->ibv.handle = nic_next_serial(nic);
	cq->has_wallclock = attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
	cq->shared->serial = cq->ibv.handle;
	cq->shared->ignores_overrun = !!(create_flags(attr) & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
	cq->shared->has_timestamps = !!(attr->wc_flags & WC_FLAGS_TIMESTAMPS);
	if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) {
		cq->parent_domain = to_pd(attr->parent_domain);
		cq->parent_domain->users++;
	}
	grant(cq, attr->cqe);
	cq->listing = listing_add(nic, &(struct listing){ .kind = LISTED_CQ,
							  .number = cq->ibv.handle,
							  .cq.shared = cq->ref });
	channel_subscribe(cq);
	if (nic->strict)
		strict_add_cq(cq);
	return 0;
}

int cq_resize(struct cq *cq, int entries)
{
	uint32_t tickets = cq->shared->tickets;
	int32_t unpolled = tickets - cq->shared->consumed;

	if (require_range("cqe", entries, 1, MAX_CQE) ||
	    require(entries >= unpolled, "cqe is %d, and the CQ holds %d unpolled completions",
		    entries, unpolled))
		return -EINVAL;
	grant(cq, entries);
	return 0;
}

static void release_shared(struct nic *nic, uint64_t ref)
{
	struct cq_shared *shared = peer_at(nic->self, ref);
	struct lane *lane;

	while ((lane = peer_at(nic->self, shared->lanes))) {
		shared->lanes = lane->next;
		lane_free(nic->self, lane);
	}
	segment_free(&nic->self->segment, ref, sizeof(*shared));
}

int cq_destroy(struct cq *cq)
{
	if (cq->users)
		return refuse_busy(cq->ibv.context, cq);
	if (cq->parent_domain)
		cq->parent_domain->users--;
	listing_remove(cq->nic, cq->listing);
	if (cq->nic->strict)
		strict_remove_cq(cq);
	channel_unsubscribe(cq);
	event_discard(to_context(cq->ibv.context), &cq->events);
	visit_defer(cq->nic, release_shared, cq->ref);
	object_remove(cq->ibv.context, OBJECT_CQ, &cq->node);
	return 0;
}

void cq_fail(struct cq *cq, const char *cause)
{
	struct context *context = to_context(cq->ibv.context);
	struct ibv_async_event event = { .element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR };

	if (cq->overflow_reported)
		return;
	cq->shared->overflowed = true;
	cq->overflow_reported = true;
	explain_at(0, "CQ %u of %d entries got the event CQ_ERR: %s", cq->ibv.handle, cq->ibv.cqe,
		   cause);
	event_raise(context, &event, &cq->events);
	list_for_each(struct qp, qp, &context->objects[OBJECT_QP], node) {
		if (qp->shared && (qp->ibv.send_cq == &cq->ibv || qp->ibv.recv_cq == &cq->ibv))
			qp_fail_fatally(qp, "a CQ of it has failed");
	}
}

void cq_attend(struct cq *cq)
{
	if (cq->shared->overflowed)
		cq_fail(cq,
			"a completion came while it was full; poll it sooner, or make it larger");
	channel_attend(cq);
}

void cq_forget_producer(struct cq *cq, uint32_t process, bool was_at_work)
{
	struct peer *self = cq->nic->self;

	segment_for_each(struct lane, lane, &self->segment, cq->shared->lanes) {
		if (lane->process != process)
			continue;
		spin_lock(&cq->lock);

		struct lane_cursor cursor = lane->head;
		/* What kind was polled while the CQ was armed is no longer known. */
		bool urgent = max_u64(lane->polled_unarmed, 1) < cursor.sequence;

		lane_for_each(entry, self, &cursor)
			urgent |= entry_is_urgent(entry);
		lane_recover(self, cq->shared, lane);
		spin_unlock(&cq->lock);
		/* Each of its threads may have added an entry and not looked at the arming. */
		if (was_at_work && lane->polled_unarmed < cursor.sequence)
			arming_trigger(self, &cq->shared->arming, urgent);
	}
}
