#include "api/rdmacm/event.h"

#include <stdlib.h>

#include "api/rdmacm/channel.h"
#include "api/rdmacm/connect.h"
#include "api/rdmacm/multicast.h"
#include "base/fd.h"

static int post(const struct cma_event *draft)
{
	struct cma_event *event = malloc(sizeof(*event));

	if (!event)
		return -ENOMEM;
	*event = *draft;
	event->generation = cma_generation();
	event->rdma.id = &event->owner->rdma;
	cma_channel_push(event);
	return 0;
}

int cma_post(struct cma_id *id, enum rdma_cm_event_type type, int status, struct cma_group *group)
{
	return post(&(struct cma_event){
		.rdma = { .event = type, .status = status }, .owner = id, .group = group });
}

/* A request that has ended before it was accepted says so by the failure of rdma_accept(). */
int cma_post_notice(struct cma_id *id, struct cma_device *device, const struct cm_notice *notice)
{
	if (id->state == CMA_REQUESTED)
		return 0;
	return post(&(struct cma_event){ .owner = id, .device = device, .notice = *notice });
}

/* Leaves @taken alone if the event has been withdrawn, or turns out to be none for the program. */
static int take(struct cma_channel *channel, struct rdma_cm_event **taken)
{
	struct cma_event *event = cma_channel_pop(channel);

	if (!event)
		return 0;
	if (event->device && !cma_interpret_notice(event)) {
		free(event);
		return 0;
	}
	if (event->group)
		cma_complete_join(event);
	event->owner->events_out++;
	*taken = &event->rdma;
	return 0;
}

static int await_event(struct cma_channel *channel, struct rdma_cm_event **event)
{
	struct rdma_cm_event *taken = NULL;
	uint32_t closings = 0;
	int fd = with_cma((closings = channel->closings, channel->rdma.fd));

	while (!taken) {
		int error =
			eventfd_wait(fd)
				?: with_cma(closings == channel->closings ? take(channel, &taken)
									  : -EBADF);

		if (error)
			return error;
	}
	*event = taken;
	return 0;
}

int rdma_get_cm_event(struct rdma_event_channel *rdma, struct rdma_cm_event **event)
{
	struct cma_channel *channel = to_cma_channel(rdma);

	if (!event)
		return as_minus_one(-EINVAL);
	return as_minus_one(cma_is_inherited(channel) ? -EIO : await_event(channel, event));
}

int rdma_ack_cm_event(struct rdma_cm_event *rdma)
{
	if (!rdma)
		return as_minus_one(-EINVAL);

	struct cma_event *event = container_of(rdma, struct cma_event, rdma);

	with_cma_object(event, (cma_acknowledge(event->owner), 0));
	free(event);
	return 0;
}

void cma_drop_kept_event(struct cma_id *id)
{
	if (id->rdma.event)
		rdma_ack_cm_event(id->rdma.event);
	id->rdma.event = NULL;
}

int cma_complete(struct cma_id *id, int error)
{
	if (error || !id->is_synchronous)
		return as_minus_one(error);
	cma_drop_kept_event(id);
	rdma_get_cm_event(id->rdma.channel, &id->rdma.event);

	const struct rdma_cm_event *event = id->rdma.event;

	if (!event)
		return -1;
	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		return as_minus_one(-ENODEV);
	return as_minus_one(event->event == RDMA_CM_EVENT_REJECTED ? -ECONNREFUSED
								   : -abs(event->status));
}
