/* Completion queues and channels. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "carrier/adapter.h"
#include "carrier/wire.h"
#include "device/cq.h"
#include "device/strict.h"

/* Senders in other processes signal the channel themselves, so the agent must have it. */
static int channel_publish(struct channel *channel, struct ibv_context *context)
{
	int error = channel_init(channel, context);

	if (error)
		return error;

	struct mail mail = { .body.type = MAIL_CHANNEL_ADD,
			     .fd_count = 1,
			     .fds = { channel->ibv.fd } };

	error = membership_ask(&to_adapter(nic_of(context))->membership, &mail);
	if (error)
		channel_destroy(channel);
	channel->handle = mail.body.handle;
	return error;
}

void channel_withdraw(struct channel *channel)
{
	struct mail mail = { .body = { .type = MAIL_CHANNEL_REMOVE, .handle = channel->handle } };

	membership_ask(&to_adapter(nic_of(channel->ibv.context))->membership, &mail);
	channel_destroy(channel);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	ENTER(CALL_ibv_create_comp_channel, as_null);

	struct channel *channel = calloc(1, sizeof(*channel));

	return as_object(channel,
			 channel ? with_nic(context, channel_publish(channel, context)) : -ENOMEM);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	ENTER(CALL_ibv_destroy_comp_channel, as_errno);

	return as_destroyed(to_channel(channel),
			    with_nic(channel->context,
				     channel->refcnt ? refuse_busy(channel->context, channel)
						     : (channel_withdraw(to_channel(channel)), 0)));
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	ENTER(CALL_ibv_create_cq_ex, as_null);

	struct cq *cq = calloc(1, sizeof(*cq));
	int error = cq ? with_nic(context, cq_init(cq, context, attr)) : -ENOMEM;

	if (!error) {
		cq_ex_install(&cq->ex);
		checked_cq_install(&cq->ex);
		watched_cq_install(&cq->ex);
	}
	return as_object(cq, error);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	ENTER(CALL_ibv_create_cq, as_null);

	struct ibv_cq_init_attr_ex attr = {
		.cqe = entries,
		.cq_context = cq_context,
		.channel = channel,
		.comp_vector = vector,
	};

	return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
	ENTER(CALL_ibv_resize_cq, as_errno);

	return as_errno(with_nic(cq->context, cq_resize(to_cq(cq), entries)));
}

static int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr)
{
	ENTER(CALL_ibv_modify_cq, as_errno);

	if (require_known(-EINVAL, "attr_mask", attr->attr_mask, IBV_CQ_ATTR_MODERATE))
		return as_errno(-EINVAL);
	if (!attr->attr_mask)
		return 0;
	return as_errno(with_nic(cq->context, channel_moderate(to_cq(cq), attr->moderate.cq_count,
							       attr->moderate.cq_period)));
}

static int destroy(struct cq *cq)
{
	return cq->users || channel_try_close_events(cq) ? cq_destroy(cq) : -EAGAIN;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
	ENTER(CALL_ibv_destroy_cq, as_errno);

	struct cq *cq = to_cq(ibv);
	int error;

	while ((error = with_nic(ibv->context, destroy(cq))) == -EAGAIN) {
		event_await_acknowledgements(to_context(ibv->context), &cq->subscription.events);
		event_await_acknowledgements(to_context(ibv->context), &cq->events);
	}
	return as_destroyed(cq, error);
}

static fast_path int poll_cq(struct ibv_cq *ibv, int max, struct ibv_wc *wc)
{
	struct cq *cq = to_cq(ibv);
	uint64_t timestamp_ns;

	if (unlikely(cq->nic->inherited))
		return as_negative(refuse_inherited());
	return cq_poll_or_help(cq, max, wc, &timestamp_ns);
}

static int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	struct cq *cq = to_cq(ibv);

	if (cq->nic->inherited)
		return as_errno(refuse_inherited());
	cq->nic->ops->rest(cq->nic);
	if (!ibv->channel)
		return 0;
	arming_arm(&cq->shared->arming, solicited_only ? ARMED_FOR_SOLICITED : ARMED_FOR_NEXT);
	if (unlikely(cq->nic->strict) && !solicited_only)
		strict_see_arming(cq);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **ibv, void **cq_context)
{
	ENTER(CALL_ibv_get_cq_event, as_minus_one);

	struct cq *cq;
	int error = nic_of(channel->context)->inherited
			    ? refuse_inherited()
			    : outside_call(channel_get_event(to_channel(channel), &cq));

	if (error)
		return as_minus_one(error);
	wire_await_sessions(cq->nic);
	checked_see_completion();
	*ibv = &cq->ibv;
	*cq_context = cq->ibv.cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int count)
{
	if (!to_cq(cq)->nic->inherited)
		event_acknowledge(to_context(cq->context), &to_cq(cq)->subscription.events, count);
}

void cq_ops_install(struct verbs_context *context)
{
	context->create_cq_ex = create_cq_ex;
	context->modify_cq = modify_cq;
	context->context.ops.poll_cq = poll_cq;
	context->context.ops.req_notify_cq = req_notify_cq;
}
