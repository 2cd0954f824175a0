/* Shared receive queues. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "device/srq.h"

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	struct srq *srq = calloc(1, sizeof(*srq));
	int error = srq ? with_nic(pd->context, srq_init(srq, pd, &init->attr)) : -ENOMEM;

	if (!error) {
		srq->ibv.srq_context = init->srq_context;
		init->attr.max_wr = srq->rq.max_wr;
		init->attr.max_sge = srq->rq.max_sge;
	}
	return as_object(srq, error);
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	return as_errno(with_nic(srq->context, srq_modify(to_srq(srq), attr, mask)));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return as_errno(with_nic(srq->context, (srq_query(to_srq(srq), attr), 0)));
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
	struct srq *srq = to_srq(ibv);
	int error = with_nic(ibv->context, srq_destroy(srq));

	if (error)
		return as_errno(error);
	event_await_acknowledgements(to_context(ibv->context), &srq->events);
	free(srq);
	return 0;
}
