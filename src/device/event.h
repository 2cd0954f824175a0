/* Asynchronous events: a queue for each context, and one count in its eventfd for each event. */
#pragma once

#include "device/nic.h"

/* Of an object's events. It is under the context's event_lock. */
struct event_count {
	uint32_t balance; /* Those delivered, less those acknowledged. It wraps. */
	bool is_closed;
};

/* It can be negative: fio acknowledges more than it got. */
static inline int32_t event_unacknowledged(const struct event_count *count)
{
	return (int32_t)count->balance;
}

/* @count belongs to the object that the event names. It is NULL for the port and the device. */
void event_raise(struct context *context, const struct ibv_async_event *event,
		 struct event_count *count);

/* Blocks if the descriptor does. Returns 0 or a negative errno. */
int event_get(struct context *context, struct ibv_async_event *event);

void event_acknowledge(struct context *context, struct event_count *count, unsigned int events);

/* Drops the undelivered events of one object, or with NULL all of them. */
void event_discard(struct context *context, const struct event_count *count);

/*
 * Drops the object's undelivered events and all later ones, so that it can be destroyed. False,
 * with nothing done, while one is unacknowledged: its handler may still use the object.
 */
bool event_try_close(struct context *context, struct event_count *count);

/* The same under the event_lock. */
bool event_try_close_locked(struct context *context, struct event_count *count);

/* Waits until all that was delivered is acknowledged. The caller holds no lock. */
void event_await_acknowledgements(struct context *context, const struct event_count *count);
