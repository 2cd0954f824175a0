/* Queue pairs and their multicast groups. Posting is in post.c and wr.c. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "carrier/multicast.h"

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd || attr->pd->context != context)
		return as_object(NULL, attr->qp_type == IBV_QPT_XRC_RECV ? -EOPNOTSUPP : -EINVAL);

	struct qp *qp = calloc(1, sizeof(*qp));
	int error = qp ? with_nic(context, qp_init(qp, attr)) : -ENOMEM;

	if (!error && qp->has_send_ops)
		wr_install(&qp->ex);
	return as_object(qp, error);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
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
	return to_qp(qp)->has_send_ops ? &to_qp(qp)->ex : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	return as_errno(with_nic(qp->context, qp_modify(to_qp(qp), attr, mask)));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
		 struct ibv_qp_init_attr *init)
{
	return as_errno(with_nic(qp->context, (qp_query(to_qp(qp), attr, init), 0)));
}

/* Only the last bytes of a message are stored in order. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	struct qp *qp = to_qp(ibv);
	int error =
		with_nic(ibv->context, list_is_empty(&qp->groups) ? (qp_destroy(qp), 0) : -EBUSY);

	if (error)
		return as_errno(error);
	event_await_acknowledgements(to_context(ibv->context), &qp->events);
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
	return change_group(qp, gid, multicast_attach);
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return change_group(qp, gid, multicast_detach);
}

void qp_ops_install(struct verbs_context *context)
{
	context->create_qp_ex = create_qp_ex;
}
