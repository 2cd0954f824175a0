/*
 * A CQ that is armed while it holds an entry, and then not polled. That entry raises no event, so a
 * program that waits for one may wait for ever.
 */
#include "device/cq.h"
#include "device/strict_state.h"

/* The program may have other things to do before its poll. */
#define POLL_PATIENCE_NS (500 * NS_PER_MS)

/* One that a poll would return. Needs cq->lock. */
static bool holds_entry(struct cq *cq)
{
	struct peer *self = cq->nic->self;

	segment_for_each(struct lane, lane, &self->segment, cq->shared->lanes) {
		struct lane_cursor cursor = lane->head;

		lane_for_each(entry, self, &cursor) {
			if (entry->kind != ENTRY_CLEANED && cq_entry_qp(cq, entry))
				return true;
		}
	}
	return false;
}

/* An event that was in the channel at the arming counts as one that has come since. */
static bool is_unchanged(const struct cq *cq, const struct vigil *vigil)
{
	return cq->shared->consumed == vigil->consumed && !cq->shared->overflowed &&
	       cq->shared->arming.state == vigil->taken * ARMING_MODES + ARMED_FOR_NEXT;
}

/* A thread that was only preempted, or stopped with its process, may still be about to poll. */
static void review(struct timer *timer)
{
	struct cq *cq = container_of(timer, struct cq, vigil_timer);
	uint64_t now_ns = clock_now_ns();

	spin_lock(&cq->lock);

	struct vigil vigil = cq->vigil;
	uint64_t due_ns = vigil.armed.wall_ns + POLL_PATIENCE_NS;

	spin_unlock(&cq->lock);
	if (!is_unchanged(cq, &vigil))
		return;
	if (now_ns < due_ns)
		timer_expire_by(&cq->nic->timers, timer, due_ns);
	else if (!progress_has_moved_on(&vigil.armed, POLL_PATIENCE_NS))
		timer_expire_by(&cq->nic->timers, timer, now_ns + POLL_PATIENCE_NS);
	else if (is_unchanged(cq, &vigil)) /* It may have polled just before it fell asleep. */
		strict_report(SEVERITY_WARNING, "missing-poll", vigil.site,
			      "CQ %u held a completion when it was armed here, and has not been "
			      "polled since. Only a later one raises an event: poll again after "
			      "arming, until the CQ is empty",
			      cq->ibv.handle);
}

void strict_add_cq(struct cq *cq)
{
	cq->vigil_timer.expire = review;
}

void strict_remove_cq(struct cq *cq)
{
	timer_cancel(&cq->nic->timers, &cq->vigil_timer);
}

/* Arming again with nothing changed does not put the review off. */
void strict_see_arming(struct cq *cq)
{
	struct context *context = to_context(cq->ibv.context);
	struct vigil vigil = { 0 };

	pthread_mutex_lock(&context->event_lock);
	vigil.taken = cq->subscription.taken;
	pthread_mutex_unlock(&context->event_lock);

	spin_lock(&cq->lock);

	bool is_needed =
		holds_entry(cq) && !(cq->vigil_timer.deadline_ns && is_unchanged(cq, &cq->vigil));

	if (is_needed)
		vigil.consumed = cq->shared->consumed;
	spin_unlock(&cq->lock);
	if (!is_needed)
		return;

	/* Unwinding may take the loader's locks. */
	vigil.site = site_of_caller();
	vigil.armed = progress_now();
	spin_lock(&cq->lock);
	cq->vigil = vigil;
	timer_expire_by(&cq->nic->timers, &cq->vigil_timer, vigil.armed.wall_ns + POLL_PATIENCE_NS);
	spin_unlock(&cq->lock);
}
