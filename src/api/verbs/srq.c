/* Shared receive queues. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "device/qp.h"
#include "device/xrc.h"

#define INIT_ATTR_FOR_XRC                                                                          \
	(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |                  \
	 IBV_SRQ_INIT_ATTR_CQ)

static int init(struct srq *srq, struct ibv_pd *pd, const struct ibv_srq_attr *attr,
		struct ibv_xrcd *xrcd, struct ibv_cq *cq)
{
	int error = srq_init(srq, pd, attr);

	if (!error && xrcd && (error = xrc_srq_open(srq, to_xrcd(xrcd), cq)))
		srq_destroy(srq);
	return error;
}

/* @xrcd is NULL for a basic one. */
static struct ibv_srq *create(struct ibv_pd *pd, struct ibv_srq_attr *attr, void *srq_context,
			      struct ibv_xrcd *xrcd, struct ibv_cq *cq)
{
	struct srq *srq = calloc(1, sizeof(*srq));
	int error = srq ? with_nic(pd->context, init(srq, pd, attr, xrcd, cq)) : -ENOMEM;

	if (!error) {
		srq->ibv.srq_context = srq_context;
		attr->max_wr = srq->rq.max_wr;
		attr->max_sge = srq->rq.max_sge;
	}
	return as_object(srq, error);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	ENTER(CALL_ibv_create_srq, as_null);

	return create(pd, &attr->attr, attr->srq_context, NULL, NULL);
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
	ENTER(CALL_ibv_create_srq_ex, as_null);

	uint32_t mask = attr->comp_mask;
	enum ibv_srq_type type = mask & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC;

	if (type > IBV_SRQT_XRC)
		return as_null(refuse(-EOPNOTSUPP, "srq_type %u is not supported", type));
	if (require_known(-EOPNOTSUPP, "comp_mask", mask, INIT_ATTR_FOR_XRC))
		return as_null(-EOPNOTSUPP);
	if (require(mask & IBV_SRQ_INIT_ATTR_PD, "comp_mask lacks IBV_SRQ_INIT_ATTR_PD") ||
	    require_in_context("pd", attr->pd, context))
		return as_null(-EINVAL);
	if (type == IBV_SRQT_BASIC)
		return create(attr->pd, &attr->attr, attr->srq_context, NULL, NULL);
	if (require(mask & IBV_SRQ_INIT_ATTR_XRCD, "comp_mask lacks IBV_SRQ_INIT_ATTR_XRCD") ||
	    require(mask & IBV_SRQ_INIT_ATTR_CQ, "comp_mask lacks IBV_SRQ_INIT_ATTR_CQ") ||
	    require_in_context("xrcd", attr->xrcd, context) ||
	    require_in_context("cq", attr->cq, context))
		return as_null(-EINVAL);
	return create(attr->pd, &attr->attr, attr->srq_context, attr->xrcd, attr->cq);
}

/* As on mlx5 every SRQ has one, and perftest asks for it with DC. Only XRC can send to it. */
static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
	ENTER(CALL_ibv_get_srq_num, as_errno);

	const struct qp *target = to_srq(srq)->target;

	*number = target ? target->ibv.qp_num : srq->handle & QPN_MASK;
	return 0;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	ENTER(CALL_ibv_modify_srq, as_errno);

	return as_errno(with_nic(srq->context, srq_modify(to_srq(srq), attr, mask)));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	ENTER(CALL_ibv_query_srq, as_errno);

	return as_errno(with_nic(srq->context, (srq_query(to_srq(srq), attr), 0)));
}

static int destroy(struct srq *srq)
{
	return srq_is_busy(srq) || event_try_close(to_context(srq->ibv.context), &srq->events)
		       ? srq_destroy(srq)
		       : -EAGAIN;
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
	ENTER(CALL_ibv_destroy_srq, as_errno);

	struct srq *srq = to_srq(ibv);
	int error;

	while ((error = with_nic(ibv->context, destroy(srq))) == -EAGAIN)
		event_await_acknowledgements(to_context(ibv->context), &srq->events);
	return as_destroyed(srq, error);
}

void srq_ops_install(struct verbs_context *context)
{
	context->create_srq_ex = create_srq_ex;
	context->get_srq_num = get_srq_num;
}
