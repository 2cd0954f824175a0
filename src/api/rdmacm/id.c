#include "api/rdmacm/id.h"

#include <stdlib.h>

#include "api/rdmacm/address.h"
#include "api/rdmacm/channel.h"
#include "api/rdmacm/device.h"
#include "api/rdmacm/event.h"
#include "api/rdmacm/multicast.h"
#include "api/rdmacm/reasons.h"

static int check_service(enum rdma_port_space space, enum ibv_qp_type type)
{
	if (space != RDMA_PS_TCP && space != RDMA_PS_UDP && space != RDMA_PS_IPOIB &&
	    space != RDMA_PS_IB)
		return refuse(-EINVAL,
			      "the port space %#x is none of RDMA_PS_TCP, _UDP, _IPOIB and _IB",
			      space);
	return require(type == IBV_QPT_RC || type == IBV_QPT_UC || type == IBV_QPT_UD ||
			       cma_is_xrc(type),
		       "the QP type %u is none of RC, UC, UD and XRC", type);
}

static int assign_channel(struct cma_id *id, struct rdma_event_channel *shared)
{
	struct cma_channel *channel = shared ? to_cma_channel(shared) : NULL;
	int error = !channel			? cma_channel_create(&channel)
		    : cma_is_inherited(channel) ? refuse_inherited()
						: 0;

	if (error)
		return error;
	cma_channel_assign(id, channel);
	id->is_synchronous = !shared;
	if (!shared)
		cma_channel_leave(channel);
	return 0;
}

int cma_id_create(struct rdma_event_channel *channel, enum rdma_port_space space,
		  enum ibv_qp_type type, struct cma_id **created)
{
	if (!type)
		type = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB ? IBV_QPT_UD : IBV_QPT_RC;
	if (check_service(space, type))
		return -EINVAL;

	struct cma_id *id = malloc(sizeof(*id));

	if (!id)
		return -ENOMEM;
	*id = (struct cma_id){
		.rdma = { .ps = space, .qp_type = type },
		.generation = cma_generation(),
		.one_family = -1,
		.ack_timeout = -1,
	};
	list_init(&id->channel_node);
	list_init(&id->seats);
	list_init(&id->groups);

	int error = assign_channel(id, channel);

	*created = as_object(id, error);
	return error;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **created, void *context,
		   enum rdma_port_space space)
{
	ENTER(CALL_rdma_create_id, as_minus_one);

	struct cma_id *id;
	int error = with_cma(cma_id_create(channel, space, 0, &id));

	if (error)
		return as_minus_one(error);
	id->rdma.context = context;
	*created = &id->rdma;
	return 0;
}

int cma_id_destroy(struct cma_id *id)
{
	cma_seats_release(id, NULL);
	cma_channel_purge(id, NULL);
	cma_await_acknowledgements(id);

	/* The thread that held an event may have made further calls. */
	cma_seats_release(id, NULL);
	cma_channel_purge(id, NULL);
	cma_forget_groups(id);
	cma_channel_assign(id, NULL);
	free(id);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *rdma)
{
	ENTER(CALL_rdma_destroy_id, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	cma_drop_kept_event(id);
	with_cma_object(id, cma_id_destroy(id));
	return 0;
}

static int migrate(struct cma_id *id, struct rdma_event_channel *channel)
{
	int error = assign_channel(id, channel);

	if (!error)
		cma_await_acknowledgements(id);
	return error;
}

int rdma_migrate_id(struct rdma_cm_id *rdma, struct rdma_event_channel *channel)
{
	ENTER(CALL_rdma_migrate_id, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	if (id->is_synchronous && !channel)
		return as_minus_one(
			refuse(-EINVAL, "channel is NULL, and the id is synchronous already"));
	cma_drop_kept_event(id);
	return as_minus_one(with_cma_object(id, migrate(id, channel)));
}

static int set_switch(struct cma_id *id, int name, bool value)
{
	if (name == RDMA_OPTION_ID_REUSEADDR) {
		if (!value && id->state != CMA_IDLE)
			return cma_refuse_state(id, "have no address yet to turn REUSEADDR off");
		if (id->state == CMA_LISTENING)
			return cma_refuse_state(id, "set REUSEADDR before that");
		id->reuses_address = value;
	} else {
		if (id->state != CMA_IDLE && id->state != CMA_BOUND)
			return cma_refuse_state(id, "be new, or only bound, to set AFONLY");
		id->one_family = value;
	}
	if (id->state == CMA_IDLE || id->state >= CMA_CONNECTING)
		return 0;
	return cma_set_place_flags(id);
}

static int set_number(struct cma_id *id, int name, uint8_t value)
{
	if (name == RDMA_OPTION_ID_TOS) {
		id->type_of_service = value;
		return 0;
	}
	if (require(cma_retries(id), "only RC and XRC_SEND have an ACK timeout") ||
	    require_range("the ACK timeout", value, 0, MAX_TIMER_CODE))
		return -EINVAL;
	id->ack_timeout = (int8_t)value;
	return 0;
}

static int set_option(struct cma_id *id, int name, const void *value, size_t bytes)
{
	int flag;

	switch (name) {
	case RDMA_OPTION_ID_TOS:
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		return require_equal("optlen", bytes, sizeof(uint8_t))
			       ?: set_number(id, name, *(const uint8_t *)value);
	case RDMA_OPTION_ID_REUSEADDR:
	case RDMA_OPTION_ID_AFONLY:
		if (require_equal("optlen", bytes, sizeof(flag)))
			return -EINVAL;
		memcpy(&flag, value, sizeof(flag));
		return set_switch(id, name, flag);
	default:
		return refuse(-ENOSYS, "RDMA_OPTION_ID has no option %d", name);
	}
}

int rdma_set_option(struct rdma_cm_id *rdma, int level, int name, void *value, size_t bytes)
{
	ENTER(CALL_rdma_set_option, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH)
		return as_minus_one(
			refuse(-EOPNOTSUPP,
			       "a path record comes from a subnet manager, and there is none"));
	if (level != RDMA_OPTION_ID)
		return as_minus_one(refuse(-ENOSYS, "level %d has no option %d", level, name));
	return as_minus_one(require_given("optval", value)
				    ?: with_cma_object(id, set_option(id, name, value, bytes)));
}

static int check_ece_call(const struct rdma_cm_id *id, const struct ibv_ece *ece)
{
	return FIRST_ERROR(
		require_given("id", id), require_given("ece", ece),
		require(!id->qp, "the id has a QP; ECE is for a program that keeps its own"));
}

/* The device has no ECE options of its own. Those of a program with its own QP are carried. */
int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	ENTER(CALL_rdma_set_local_ece, as_minus_one);

	if (check_ece_call(id, ece) || require(ece->vendor_id, "vendor_id is 0") ||
	    require_equal("comp_mask", ece->comp_mask, 0))
		return as_minus_one(-EINVAL);
	to_cma_id(id)->local_ece = *ece;
	return 0;
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	ENTER(CALL_rdma_get_remote_ece, as_minus_one);

	if (check_ece_call(id, ece))
		return as_minus_one(-EINVAL);
	*ece = to_cma_id(id)->remote_ece;
	return 0;
}
