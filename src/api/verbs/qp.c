/* Queue pairs and their multicast groups. Posting is in post.c and wr.c. */
#include <rdma/ib_user_ioctl_verbs.h>
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "api/verbs/qp.h"
#include "api/verbs/wr.h"
#include "carrier/multicast.h"
#include "carrier/xrc_sharing.h"
#include "device/dct.h"

/* What mlx5 tells a parent domain's allocator that a QP's buffer is for. */
#define RESOURCE_QP ((uint64_t)RDMA_DRIVER_MLX5 << 32 | 1)

/* With no lock held, since the program's allocator may call verbs. */
static int borrow_ring(struct qp *qp)
{
	const struct ibv_parent_domain_init_attr *parent = &to_pd(qp->ibv.pd)->parent;

	if (!parent->alloc || qp->attachment.dca || qp->transport == QPT_DCT)
		return 0;

	char *ring =
		outside_call(parent->alloc(qp->ibv.pd, parent->pd_context, sq_ring_bytes(&qp->sq),
					   CACHE_LINE_BYTES, RESOURCE_QP));

	qp->sq.has_lent_ring =
		ring && ring != IBV_ALLOCATOR_USE_DEFAULT; // NOLINT(performance-no-int-to-ptr)
	if (qp->sq.has_lent_ring)
		qp->sq.ring = ring;
	return ring ? 0
		    : refuse(-ENOMEM, "the parent domain's allocator returned NULL for %zu bytes",
			     sq_ring_bytes(&qp->sq));
}

static void return_ring(struct qp *qp)
{
	struct ibv_pd *pd = qp->ibv.pd;

	if (qp->sq.has_lent_ring)
		outside_call((to_pd(pd)->parent.free(pd, to_pd(pd)->parent.pd_context, qp->sq.ring,
						     RESOURCE_QP),
			      0));
}

struct ibv_qp *as_qp(struct qp *qp, int error)
{
	return as_object(qp, error) ? &qp->ibv : NULL;
}

struct ibv_qp *qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
			 const struct qp_extras *extras)
{
	if (attr->qp_type == IBV_QPT_XRC_RECV && !extras->transport)
		return xrc_qp_create(context, attr);
	if (require(attr->comp_mask & IBV_QP_INIT_ATTR_PD, "comp_mask lacks IBV_QP_INIT_ATTR_PD") ||
	    require_in_context("pd", attr->pd, context))
		return as_null(-EINVAL);

	bool has_send_ops =
		(attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) || extras->configures_keys;
	struct qp *qp = calloc(1, has_send_ops ? dv_qp_bytes : sizeof(*qp));
	int error = qp ? with_nic(context, qp_init(qp, attr, extras)) : -ENOMEM;

	if (error)
		return as_object(qp, error);
	qp->has_send_ops = has_send_ops;
	if (has_send_ops) {
		wr_install(wr_ex(qp));
		checked_qp_install(wr_ex(qp));
		dv_qp_install(qp);
		watched_qp_install(wr_ex(qp));
	}
	error = borrow_ring(qp);
	if (error)
		with_nic(context, (qp_destroy(qp), 0));
	return as_qp(qp, error);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	ENTER(CALL_ibv_create_qp_ex, as_null);

	return qp_create(context, attr, &(struct qp_extras){ 0 });
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	ENTER(CALL_ibv_create_qp, as_null);

	struct ibv_qp_init_attr_ex extended = {
		.qp_context = attr->qp_context,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.cap = attr->cap,
		.qp_type = attr->qp_type,
		.sq_sig_all = attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_qp *qp = create_qp_ex(pd->context, &extended);

	attr->cap = extended.cap;
	return qp;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	if (likely(to_qp(qp)->has_send_ops))
		return wr_ex(to_qp(qp));
	call_unsupported(__func__, "the QP was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS");
	return NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	ENTER(CALL_ibv_modify_qp, as_errno);

	return as_errno(with_nic(qp->context, qp_modify(to_qp(qp), attr, mask)));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
		 struct ibv_qp_init_attr *init)
{
	ENTER(CALL_ibv_query_qp, as_errno);

	return as_errno(with_nic(qp->context, qp_query(to_qp(qp), attr, mask, init)));
}

/* Only the last bytes of a message are stored in order. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	return 0;
}

/* -EAGAIN while it is a DC target that has yet to drain. */
static int destroy(struct qp *qp)
{
	if (!list_is_empty(&qp->groups))
		return refuse(-EBUSY, "QP %#x is still attached to a multicast group",
			      qp->ibv.qp_num);
	if (qp->transport == QPT_DCT && !dct_drain(qp, false) && !dct_advance_drain(qp))
		return -EAGAIN;
	if (!event_try_close(to_context(qp->ibv.context), &qp->events))
		return -EAGAIN;
	if (qp->transport == IBV_QPT_XRC_RECV)
		xrc_close_qp(qp);
	else
		qp_destroy(qp);
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	ENTER(CALL_ibv_destroy_qp, as_errno);

	struct qp *qp = to_qp(ibv);
	int error;

	/* The engine needs the lock to go on with the messages that are waited for. */
	for (unsigned int round = BACKOFF_SPIN_ROUNDS;
	     (error = with_nic(ibv->context, destroy(qp))) == -EAGAIN; round++) {
		event_await_acknowledgements(to_context(ibv->context), &qp->events);
		backoff_wait(round);
	}
	if (error)
		return as_errno(error);
	return_ring(qp);
	free(qp);
	return 0;
}

static int change_group(struct ibv_qp *qp, const union ibv_gid *gid,
			int (*change)(struct qp *qp, const struct in6_addr *group))
{
	struct in6_addr group;

	memcpy(&group, gid, sizeof(group));
	return as_errno(with_nic(qp->context, change(to_qp(qp), &group)));
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	ENTER(CALL_ibv_attach_mcast, as_errno);

	return change_group(qp, gid, multicast_attach);
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	ENTER(CALL_ibv_detach_mcast, as_errno);

	return change_group(qp, gid, multicast_detach);
}

void qp_ops_install(struct verbs_context *context)
{
	context->create_qp_ex = create_qp_ex;
}
