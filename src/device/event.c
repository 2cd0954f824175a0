#include "device/event.h"

#include <stdlib.h>

#include "base/fd.h"
#include "base/log.h"
#include "device/strict.h"
#include "device/tally.h"

struct event {
	struct list node;
	struct ibv_async_event ibv;
	struct event_count *count;
};

void event_raise(struct context *context, const struct ibv_async_event *event,
		 struct event_count *count)
{
	struct event *queued = malloc(sizeof(*queued));

	tally_event(context->nic, event->event_type);
	if (!queued) {
		log_error("out of memory: asynchronous event %d is lost", event->event_type);
		return;
	}
	queued->ibv = *event;
	queued->count = count;
	pthread_mutex_lock(&context->event_lock);
	if (count && count->is_closed) {
		free(queued);
	} else {
		list_append(&context->events, &queued->node);
		eventfd_signal(context->verbs.context.async_fd, 1);
	}
	pthread_mutex_unlock(&context->event_lock);
}

static bool take_oldest(struct context *context, struct ibv_async_event *event)
{
	pthread_mutex_lock(&context->event_lock);

	bool any = !list_is_empty(&context->events);

	if (any) {
		struct event *oldest = container_of(context->events.next, struct event, node);

		*event = oldest->ibv;
		if (oldest->count)
			oldest->count->balance++;
		list_remove(&oldest->node);
		free(oldest);
	}
	pthread_mutex_unlock(&context->event_lock);
	return any;
}

int event_get(struct context *context, struct ibv_async_event *event)
{
	int error;

	/* The event may have been discarded between the two steps. */
	do
		error = eventfd_wait(context->verbs.context.async_fd);
	while (!error && !take_oldest(context, event));
	return error;
}

void event_acknowledge(struct context *context, struct event_count *count, unsigned int events)
{
	pthread_mutex_lock(&context->event_lock);
	count->balance -= events;
	pthread_cond_broadcast(&context->event_acknowledged);
	pthread_mutex_unlock(&context->event_lock);
}

/* Needs the event_lock. */
static void discard(struct context *context, const struct event_count *count)
{
	if (count && count->is_closed)
		return;
	list_for_each(struct event, event, &context->events, node) {
		if (count && event->count != count)
			continue;
		eventfd_take(context->verbs.context.async_fd);
		list_remove(&event->node);
		free(event);
	}
}

void event_discard(struct context *context, const struct event_count *count)
{
	pthread_mutex_lock(&context->event_lock);
	discard(context, count);
	pthread_mutex_unlock(&context->event_lock);
}

bool event_try_close_locked(struct context *context, struct event_count *count)
{
	if (event_unacknowledged(count) > 0)
		return false;
	discard(context, count);
	count->is_closed = true;
	return true;
}

bool event_try_close(struct context *context, struct event_count *count)
{
	pthread_mutex_lock(&context->event_lock);

	bool is_closed = event_try_close_locked(context, count);

	pthread_mutex_unlock(&context->event_lock);
	return is_closed;
}

static void unlock_events(void *context)
{
	pthread_mutex_unlock(&((struct context *)context)->event_lock);
}

void event_await_acknowledgements(struct context *context, const struct event_count *count)
{
	pthread_mutex_lock(&context->event_lock);
	pthread_cleanup_push(unlock_events, context);
	if (context->nic->strict)
		strict_await_acknowledgements(context, count);
	while (event_unacknowledged(count) > 0)
		pthread_cond_wait(&context->event_acknowledged, &context->event_lock);
	pthread_cleanup_pop(1);
}
