#include "device/channel.h"

#include <sys/eventfd.h>

#include "base/fd.h"
#include "base/require.h"
#include "device/cq.h"
#include "device/requester.h"

/* Long enough that a producer which was merely preempted seldom causes a second event. */
#define RESCUE_DELAY_NS (50 * NS_PER_MS)

int channel_init(struct channel *channel, struct ibv_context *context)
{
	int fd = fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE));

	if (fd < 0)
		return fd;
	channel->ibv = (struct ibv_comp_channel){ .context = context, .fd = fd };
	list_init(&channel->subscriptions);

	int error = object_add(context, OBJECT_CHANNEL, &channel->node);

	if (error)
		fd_close(fd);
	return error;
}

void channel_destroy(struct channel *channel)
{
	fd_close(channel->ibv.fd);
	object_remove(channel->ibv.context, OBJECT_CHANNEL, &channel->node);
}

/* The CQ that fired first, or else one that is owed a spare event. */
static struct cq *take_event(struct channel *channel)
{
	struct cq *fired = NULL;
	struct cq *spare = NULL;

	list_for_each(struct cq, cq, &channel->subscriptions, subscription.node) {
		const struct arming *arming = &cq->shared->arming;

		if (cq->subscription.spare)
			spare = cq;
		if (arming_fired(arming) != cq->subscription.taken &&
		    (!fired || arming->fired_ns < fired->shared->arming.fired_ns))
			fired = cq;
	}
	if (fired)
		fired->subscription.taken++;
	else if (spare)
		spare->subscription.spare--;
	return fired ? fired : spare;
}

int channel_get_event(struct channel *channel, struct cq **cq)
{
	struct context *context = to_context(channel->ibv.context);
	struct cq *found = NULL;

	if (context->nic->strict)
		requester_hurry(context->nic);
	context->nic->ops->rest(context->nic);
	/* A count outlives its event if the CQ is destroyed between the two steps. */
	while (!found) {
		int error = eventfd_wait(channel->ibv.fd);

		if (error)
			return error;
		pthread_mutex_lock(&context->event_lock);
		found = take_event(channel);
		if (found)
			found->subscription.events.balance++;
		pthread_mutex_unlock(&context->event_lock);
	}
	*cq = found;
	return 0;
}

static void rescue(struct timer *timer)
{
	struct cq *cq = container_of(timer, struct cq, subscription.rescue_timer);
	struct context *context = to_context(cq->ibv.context);
	struct arming *arming = &cq->shared->arming;

	while (arming->rung < cq->subscription.watched) {
		pthread_mutex_lock(&context->event_lock);
		cq->subscription.spare++;
		pthread_mutex_unlock(&context->event_lock);
		arming_rescue(arming, cq->subscription.watched);
	}
	arming->is_watched = false;
	channel_attend(cq);
}

static void end_period(struct timer *timer)
{
	struct cq *cq = container_of(timer, struct cq, subscription.period_timer);

	cq->shared->arming.is_timed = false;
	channel_attend(cq);
}

void channel_attend(struct cq *cq)
{
	struct subscription *subscription = &cq->subscription;
	struct arming *arming = &cq->shared->arming;
	struct timers *timers = &cq->nic->timers;

	if (arming->held && !arming->is_timed) {
		uint64_t due_ns = arming->held_since_ns + subscription->period_us * NS_PER_US;

		if (clock_now_ns() >= due_ns) {
			arming->held = 0;
			arming_fire(cq->nic->self, arming);
		} else {
			arming->is_timed = true;
			timer_expire_by(timers, &subscription->period_timer, due_ns);
		}
	}
	if (arming->rung < arming_fired(arming) && !arming->is_watched) {
		subscription->watched = arming_fired(arming);
		arming->is_watched = true;
		timer_expire_by(timers, &subscription->rescue_timer,
				clock_now_ns() + RESCUE_DELAY_NS);
	}
}

int channel_moderate(struct cq *cq, uint32_t count, uint32_t period_us)
{
	if (require_range("cq_count", count, 0, MAX_CQ_MODERATION_COUNT) ||
	    require_range("cq_period", period_us, 0, MAX_CQ_MODERATION_PERIOD_US))
		return -EINVAL;
	cq->subscription.period_us = count ? period_us : 0;
	cq->shared->arming.hold_count = period_us ? count : 0;
	cq->shared->arming.is_timed = false;
	channel_attend(cq);
	return 0;
}

void channel_subscribe(struct cq *cq)
{
	struct context *context = to_context(cq->ibv.context);

	if (!cq->ibv.channel)
		return;

	struct channel *channel = to_channel(cq->ibv.channel);

	cq->shared->arming.channel = channel->handle;
	cq->shared->arming.channel_fd = channel->ibv.fd;
	cq->subscription.rescue_timer.expire = rescue;
	cq->subscription.period_timer.expire = end_period;
	channel->ibv.refcnt++;
	pthread_mutex_lock(&context->event_lock);
	list_append(&channel->subscriptions, &cq->subscription.node);
	pthread_mutex_unlock(&context->event_lock);
}

/* Needs the event_lock. */
static void drop_events(struct cq *cq)
{
	struct subscription *subscription = &cq->subscription;

	list_remove(&subscription->node);
	for (; subscription->taken < cq->shared->arming.rung; subscription->taken++)
		eventfd_take(cq->ibv.channel->fd);
}

bool channel_try_close_events(struct cq *cq)
{
	struct context *context = to_context(cq->ibv.context);

	pthread_mutex_lock(&context->event_lock);

	bool is_closed = event_unacknowledged(&cq->subscription.events) <= 0 &&
			 event_try_close_locked(context, &cq->events);

	if (is_closed && cq->ibv.channel)
		drop_events(cq);
	pthread_mutex_unlock(&context->event_lock);
	return is_closed;
}

void channel_unsubscribe(struct cq *cq)
{
	struct context *context = to_context(cq->ibv.context);
	struct subscription *subscription = &cq->subscription;

	if (!cq->ibv.channel)
		return;
	timer_cancel(&cq->nic->timers, &subscription->rescue_timer);
	timer_cancel(&cq->nic->timers, &subscription->period_timer);
	cq->ibv.channel->refcnt--;
	pthread_mutex_lock(&context->event_lock);
	drop_events(cq);
	pthread_mutex_unlock(&context->event_lock);
}
