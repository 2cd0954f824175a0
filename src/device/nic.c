#include "device/nic.h"

#include <sys/eventfd.h>

#include "base/checker.h"
#include "base/explain.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/mappings.h"
#include "device/cq.h"
#include "device/event.h"
#include "device/notice.h"
#include "device/qp.h"
#include "device/refusals.h"
#include "device/strict.h"
#include "device/tally.h"
#include "device/visit.h"

/* Zero for the kinds that only memory limits. */
static const uint32_t object_limits[OBJECT_KINDS] = {
	[OBJECT_QP] = MAX_QP,	  [OBJECT_SRQ] = MAX_SRQ, [OBJECT_AH] = MAX_AH,
	[OBJECT_MKEY] = MAX_MKEY, [OBJECT_MW] = MAX_MW,	  [OBJECT_MR] = MAX_MR,
	[OBJECT_CQ] = MAX_CQ,	  [OBJECT_PD] = MAX_PD,
};

static void reclaim_deferred(struct timer *timer)
{
	visit_reclaim(container_of(timer, struct nic, deferred_timer));
}

int nic_init(struct nic *nic, const struct nic_ops *ops, struct peer *self)
{
	nic->ops = ops;
	nic->self = self;
	nic->ledger = ledger_get();
	nic->active_mtu = IBV_MTU_4096;
	nic->deferred_timer.expire = reclaim_deferred;
	pthread_mutex_init(&nic->lock, NULL);
	pthread_mutex_init(&nic->diagnosis_lock, NULL);
	list_init(&nic->deferred);
	list_init(&nic->deferred_private);
	list_init(&nic->contexts);
	list_init(&nic->stalled);
	table_supply(&nic->srqs, 0, MAX_SRQ);
	table_supply(&nic->keys, 1, KEY_PAGES * KEY_PAGE_RECORDS - 1);

	nic->mappings_fd = mappings_open();
	if (nic->mappings_fd == -ENOENT)
		log_error("cannot find /proc/self: mount a /proc of this pid namespace");
	if (nic->mappings_fd < 0)
		return nic->mappings_fd;

	int error = timers_init(&nic->timers);

	if (error)
		goto close_mappings;
	error = segment_create(&self->segment, sizeof(struct peer_root));
	if (error)
		goto destroy_timers;
	self->root = segment_root(&self->segment);
	self->root->epoch = 1;
	return 0;

destroy_timers:
	timers_destroy(&nic->timers);
close_mappings:
	fd_close(nic->mappings_fd);
	return error;
}

void nic_destroy(struct nic *nic)
{
	strict_destroy(nic);
	visit_abandon_deferred(nic);
	table_destroy(&nic->qps);
	table_destroy(&nic->srqs);
	table_destroy(&nic->keys);
	segment_close(&nic->self->segment);
	timers_destroy(&nic->timers);
	fd_close(nic->mappings_fd);
	pthread_mutex_destroy(&nic->diagnosis_lock);
	pthread_mutex_destroy(&nic->lock);
}

void nic_lock(struct nic *nic)
{
	pthread_mutex_lock(&nic->lock);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &nic->cancel_state);
	checker_look_away();
}

void nic_unlock(struct nic *nic)
{
	int cancel_state = nic->cancel_state;

	checker_look_back();
	pthread_mutex_unlock(&nic->lock);
	pthread_setcancelstate(cancel_state, NULL);
}

int nic_enter(struct nic *nic)
{
	if (nic->inherited)
		return refuse_inherited();
	nic_lock(nic);
	return 0;
}

uint32_t nic_next_serial(struct nic *nic)
{
	if (!++nic->last_serial)
		nic->last_serial = 1;
	return nic->last_serial;
}

void nic_announce(struct nic *nic, enum ibv_event_type type)
{
	struct ibv_async_event event = { .element.port_num = PORT_NUMBER, .event_type = type };

	list_for_each(struct context, context, &nic->contexts, node)
		event_raise(context, &event, NULL);
}

void nic_fail(struct nic *nic, const char *cause)
{
	explain_at(0, "device %s got the event DEVICE_FATAL: %s", nic->self->root->device_name,
		   cause);
	nic->failed = true;
	nic_announce(nic, IBV_EVENT_DEVICE_FATAL);
	nic_for_each(struct qp, qp, nic, OBJECT_QP)
		qp_fail(qp, "the device has failed");
	nic_for_each(struct qp, qp, nic, OBJECT_HIDDEN_QP)
		qp_fail(qp, "the device has failed");
}

static void forget_process(struct nic *nic, uint32_t process)
{
	bool was_at_work = false;

	segment_for_each(struct visitor, visitor, &nic->self->segment, nic->self->root->visitors)
		was_at_work |= visitor->process == process && visitor->epoch;
	/* Its visitors go last: until then they keep alive whatever it was working on. */
	nic_for_each(struct cq, cq, nic, OBJECT_CQ)
		cq_forget_producer(cq, process, was_at_work);
	segment_for_each(struct visitor, visitor, &nic->self->segment, nic->self->root->visitors) {
		if (visitor->process != process)
			continue;

		struct rq_shared *rq = visitor->epoch ? peer_at(nic->self, visitor->rq) : NULL;

		if (rq)
			rq_return_claims(rq, process);
		visitor_vacate(visitor);
	}
}

void nic_forget_dead(struct nic *nic, bool (*is_dead)(struct nic *nic, uint32_t process))
{
	bool any = false;

	segment_for_each(struct visitor, visitor, &nic->self->segment, nic->self->root->visitors) {
		uint32_t process = visitor->process;

		if (process && is_dead(nic, process)) {
			forget_process(nic, process);
			any = true;
		}
	}
	if (any)
		notice_recover(nic);
}

int context_init(struct context *context, struct nic *nic)
{
	if (nic->failed)
		return refuse_lost_device();

	int fd = fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE));

	if (fd < 0)
		return fd;
	context->verbs.context.async_fd = fd;
	context->nic = nic;
	context->serial = nic_next_serial(nic);
	pthread_mutex_init(&context->event_lock, NULL);
	pthread_cond_init(&context->event_acknowledged, NULL);
	list_init(&context->events);
	for (int kind = 0; kind < OBJECT_KINDS; kind++)
		list_init(&context->objects[kind]);
	list_append(&nic->contexts, &context->node);
	return 0;
}

void context_destroy(struct context *context)
{
	dca_destroy(context);
	qp_release_numbers(context);
	list_remove(&context->node);
	event_discard(context, NULL);
	fd_close(context->verbs.context.async_fd);
	pthread_cond_destroy(&context->event_acknowledged);
	pthread_mutex_destroy(&context->event_lock);
}

int object_add(struct ibv_context *context, enum object_kind kind, struct list *node)
{
	struct nic *nic = nic_of(context);

	if (nic->failed)
		return refuse_lost_device();
	if (object_limits[kind] && nic->counts[kind] == object_limits[kind])
		return refuse(-ENOMEM, "the process has %u of these already, which is the limit",
			      object_limits[kind]);
	nic->counts[kind]++;
	tally_object(nic, kind, 1);
	list_append(&to_context(context)->objects[kind], node);
	if (nic->strict)
		strict_add_object(nic, node);
	return 0;
}

void object_remove(struct ibv_context *context, enum object_kind kind, struct list *node)
{
	nic_of(context)->counts[kind]--;
	tally_object(nic_of(context), kind, -1);
	list_remove(node);
	if (nic_of(context)->strict)
		strict_remove_object(nic_of(context), node);
}
