/* Event channels: their ids, and the queue of events. All of this needs the lock. */
#pragma once

#include "api/rdmacm/cma.h"

/* The caller becomes its one user. */
int cma_channel_create(struct cma_channel **channel);

/* The last user's leaving closes the descriptor. */
void cma_channel_leave(struct cma_channel *channel);

/* Puts the id on @channel, with its queued events. With NULL it leaves its channel. */
void cma_channel_assign(struct cma_id *id, struct cma_channel *channel);

/* Queues the event on its owner's channel. */
void cma_channel_push(struct cma_event *event);

/* For a caller that has taken a count from the descriptor. NULL if the event was withdrawn. */
struct cma_event *cma_channel_pop(struct cma_channel *channel);

/* Withdraws the id's queued events, or only those about @group. Requests are refused. */
void cma_channel_purge(struct cma_id *id, const struct cma_group *group);
