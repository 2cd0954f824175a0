/* Completion channels, and the owner's side of a CQ's events. */
#pragma once

#include "device/event.h"

struct cq;

/* Its descriptor is an eventfd with one count for each event. */
struct channel {
	struct ibv_comp_channel ibv;
	struct list node;
	struct list subscriptions; /* Under the context's event_lock. */
	uint64_t handle; /* By which other processes get the descriptor from the agent. */
};

/* A CQ's place on its channel. */
struct subscription {
	struct list node;
	struct event_count events;
	uint64_t taken; /* Of the events that have fired. */
	uint32_t spare; /* Events that may be rung twice, because the owner stepped in. */
	uint32_t period_us;
	uint64_t watched; /* The events that had fired when the rescue timer was set. */
	struct timer rescue_timer;
	struct timer period_timer;
};

static inline struct channel *to_channel(struct ibv_comp_channel *channel)
{
	return container_of(channel, struct channel, ibv);
}

/* Blocks if the descriptor does. Returns 0 or a negative errno. */
int channel_get_event(struct channel *channel, struct cq **cq);

/* The rest need nic->lock. */

/* The channel arrives all zero, and the caller frees it. */
int channel_init(struct channel *channel, struct ibv_context *context);
void channel_destroy(struct channel *channel);

/* These do nothing for a CQ with no channel. Leaving drops the undelivered events. */
void channel_subscribe(struct cq *cq);
void channel_unsubscribe(struct cq *cq);

/* As event_try_close(), for both kinds of event of any CQ. */
bool channel_try_close_events(struct cq *cq);

/* Starts the timers that producers have asked for. */
void channel_attend(struct cq *cq);

int channel_moderate(struct cq *cq, uint32_t count, uint32_t period_us);
