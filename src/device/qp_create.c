/* Creating, querying and destroying QPs. */
#include <stdlib.h>

#include "device/cq.h"
#include "device/dct.h"
#include "device/diagnosis.h"
#include "device/notice.h"
#include "device/refusals.h"
#include "device/streams.h"
#include "device/strict.h"
#include "device/tally.h"
#include "device/xrc.h"

#define INIT_ATTR_KNOWN                                                                            \
	(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)

#define DCT_QUERY_KNOWN                                                                            \
	(IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV |     \
	 IBV_QP_PATH_MTU | IBV_QP_PKEY_INDEX)

static uint32_t create_flags(const struct ibv_qp_init_attr_ex *attr)
{
	return attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? attr->create_flags : 0;
}

/* Programs pass what a QP's missing half would need. Its one CQ stands in for the other. */
static void drop_missing_half(struct ibv_qp_init_attr_ex *attr, unsigned int transport)
{
	if (transport_is_target(transport)) {
		attr->send_cq = attr->recv_cq;
		attr->cap = (struct ibv_qp_cap){ 0 };
	} else if (transport_is_initiator(transport)) {
		attr->recv_cq = attr->send_cq;
		attr->srq = NULL;
		attr->cap.max_recv_wr = 0;
		attr->cap.max_recv_sge = 0;
	}
}

static int check_attributes(const struct ibv_qp_init_attr_ex *attr, unsigned int transport)
{
	struct ibv_context *context = attr->pd->context;
	bool has_send_ops = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	uint32_t known =
		INIT_ATTR_KNOWN | (transport == IBV_QPT_XRC_SEND ? IBV_QP_INIT_ATTR_XRCD : 0);
	bool is_target = transport_is_target(transport);

	if ((!is_target && require_in_context("send_cq", attr->send_cq, context)) ||
	    require_in_context("recv_cq", attr->recv_cq, context))
		return -EINVAL;
	if (attr->srq &&
	    (require_in_context("srq", attr->srq, context) ||
	     require(!to_srq(attr->srq)->target, "srq is an XRC SRQ, which no QP can have")))
		return -EINVAL;
	return FIRST_ERROR(require(!is_target || attr->srq, "a DCT needs an SRQ"),
			   is_target ? require_known(-EINVAL, "a DCT's comp_mask", attr->comp_mask,
						     IBV_QP_INIT_ATTR_PD)
				     : 0,
			   require_known(-EOPNOTSUPP, "comp_mask", attr->comp_mask, known),
			   require_known(-EOPNOTSUPP, "create_flags", create_flags(attr),
					 IBV_QP_CREATE_BLOCK_SELF_MCAST_LB),
			   require_known(-EOPNOTSUPP, "for this type of QP, send_ops_flags",
					 has_send_ops ? attr->send_ops_flags : 0,
					 opcode_send_ops(transport)),
			   require(!create_flags(attr) || transport == IBV_QPT_UD,
				   "IBV_QP_CREATE_BLOCK_SELF_MCAST_LB is only for UD"));
}

static int find_transport(enum ibv_qp_type type, const struct qp_extras *extras)
{
	if (extras->transport)
		return type == IBV_QPT_DRIVER
			       ? extras->transport
			       : refuse(-EINVAL, "qp_type is %u; for DC it must be IBV_QPT_DRIVER",
					type);
	if (type == IBV_QPT_RC || type == IBV_QPT_UC || type == IBV_QPT_UD ||
	    type == IBV_QPT_XRC_SEND)
		return type;
	return refuse(type == IBV_QPT_RAW_PACKET || type == IBV_QPT_DRIVER ? -EOPNOTSUPP : -EINVAL,
		      "qp_type is %u; it must be RC, UC, UD, XRC_SEND or XRC_RECV", type);
}

static struct ibv_qp_cap granted(const struct qp *qp)
{
	if (transport_is_target(qp->transport))
		return (struct ibv_qp_cap){ 0 };
	return (struct ibv_qp_cap){
		.max_send_wr = sq_depth(&qp->sq),
		.max_recv_wr = qp->rq.max_wr,
		.max_send_sge = qp->sq.max_sge,
		.max_recv_sge = qp->rq.max_sge,
		.max_inline_data = qp->sq.max_inline,
	};
}

static void count_as_user(const struct ibv_qp *qp, int change)
{
	to_pd(qp->pd)->users += change;
	to_cq(qp->send_cq)->users += change;
	to_cq(qp->recv_cq)->users += change;
	if (qp->srq)
		to_srq(qp->srq)->users += change;
}

/* mlx5's switch for the same feature. */
static bool scatter_to_cqe_is_on(void)
{
	const char *value = getenv("MLX5_SCATTER_TO_CQE");

	return !value || strcmp(value, "0") != 0;
}

static int init_queues(struct qp *qp, const struct ibv_qp_init_attr_ex *attr,
		       const struct qp_extras *extras)
{
	struct dca *dca = to_context(attr->pd->context)->dca;
	bool may_have_dca = qp->transport == IBV_QPT_RC || qp->transport == IBV_QPT_XRC_SEND;
	struct sq_features features = {
		.configures_keys = extras->configures_keys,
		.pipelines = extras->pipelines,
		.has_tails = transport_is_initiator(qp->transport),
		.signs = getenv("MLX5_QP_SIGNATURE"),
	};

	if (dca && may_have_dca && (dca->is_for_all || extras->wants_dca))
		qp->attachment.dca = dca;
	list_init(&qp->attachment.node);
	qp->receives = attr->srq ? &to_srq(attr->srq)->rq : &qp->rq;
	if (attr->srq || transport_is_initiator(qp->transport))
		return sq_init(&qp->sq, &attr->cap, &features);
	return sq_init(&qp->sq, &attr->cap, &features)
		       ?: rq_init(&qp->rq, attr->cap.max_recv_wr, attr->cap.max_recv_sge,
				  features.signs);
}

static void list(struct qp *qp)
{
	const struct ibv_qp *ibv = &qp->ibv;
	bool sends = !transport_is_target(qp->transport);
	uint32_t sq_bytes = sends ? qp->sq.max_wr * sizeof(struct wqe) : 0;

	qp->listing = listing_add(qp->nic, &(struct listing){
		.kind = LISTED_QP,
		.number = ibv->handle,
		.qp = {
			.transport = qp->transport,
			.dca_state = qp->attachment.dca ? DCA_DETACHED : DCA_UNUSED,
			.pd = ibv->pd->handle,
			.send_cq = sends ? ibv->send_cq->handle : 0,
			.recv_cq = transport_is_initiator(qp->transport) ? 0 : ibv->recv_cq->handle,
			.srq = ibv->srq ? ibv->srq->handle : 0,
			.sq_bytes = sq_bytes,
			.sge_bytes = sends ? sq_ring_bytes(&qp->sq) - sq_bytes : 0,
			.rq_bytes = rq_bytes(&qp->rq),
		},
	});
}

static enum object_kind kind_of(const struct qp *qp)
{
	return qp->is_hidden ? OBJECT_HIDDEN_QP : OBJECT_QP;
}

/* Nothing can fail once it has its number. */
static void establish(struct qp *qp, const struct ibv_qp_init_attr_ex *attr,
		      const struct qp_extras *extras, uint32_t qpn)
{
	qp->ibv = (struct ibv_qp){
		.context = attr->pd->context,
		.qp_context = attr->qp_context,
		.pd = attr->pd,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.handle = qpn,
		.qp_num = qp->transport == QPT_DCT ? 0 : qpn, /* As on mlx5, until RTR. */
		.qp_type = attr->qp_type,
	};
	qp->peer_transport = transport_of_peer(qp->transport);
	qp->signals_all = attr->sq_sig_all;
	qp->takes_rides = extras->wants_rides || (!extras->refuses_rides && scatter_to_cqe_is_on());
	qp->blocks_own_multicast = create_flags(attr) & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
	qp->access_key = extras->access_key;
	list_init(&qp->groups);
	requester_init(qp);
	count_as_user(&qp->ibv, 1);
	if (!qp->is_hidden)
		list(qp);
}

int qp_init(struct qp *qp, struct ibv_qp_init_attr_ex *asked, const struct qp_extras *extras)
{
	struct ibv_qp_init_attr_ex attr;
	struct ibv_context *context = asked->pd->context;
	int transport = find_transport(asked->qp_type, extras);

	if (transport < 0)
		return transport;
	/* Older programs have a shorter structure, and say so by their mask. */
	memcpy(&attr, asked, offsetof(struct ibv_qp_init_attr_ex, xrcd));
	attr.create_flags = create_flags(asked);
	attr.send_ops_flags =
		asked->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? asked->send_ops_flags : 0;
	drop_missing_half(&attr, transport);
	qp->nic = nic_of(context);
	qp->transport = transport;
	qp->is_hidden = extras->is_hidden;

	int error = FIRST_ERROR(check_attributes(&attr, transport), init_queues(qp, &attr, extras),
				object_add(context, kind_of(qp), &qp->node));
	int qpn = error ? error : qp_take_number(qp->nic, qp);

	if (qpn < 0) {
		if (!error)
			object_remove(context, kind_of(qp), &qp->node);
		return qpn;
	}
	establish(qp, &attr, extras, qpn);
	if (transport == IBV_QPT_XRC_SEND && !(qp->path = calloc(1, sizeof(*qp->path))))
		error = -ENOMEM;
	if (extras->has_streams)
		error = streams_create(qp, &attr, extras);
	if (!error && qp->nic->strict)
		error = strict_add_qp(qp, &attr.cap);
	if (error)
		qp_destroy(qp);
	else
		asked->cap = granted(qp);
	return error;
}

void qp_destroy(struct qp *qp)
{
	if (qp->streams)
		streams_destroy(qp);
	if (transport_is_target(qp->transport))
		qp->nic->ops->end_sessions(qp);
	spin_lock(&qp->lock);
	if (qp->watch)
		requester_end_burst(qp);
	qp_close(qp);
	spin_unlock(&qp->lock);
	table_remove(&qp->nic->qps, qp->ibv.handle);
	qp->nic->ops->await_receiver(qp->nic);
	dca_forget(qp);
	if (qp->watch)
		strict_remove_qp(qp);
	sq_destroy(&qp->sq);
	if (qp->transport == QPT_DCT)
		dct_end(qp);
	else
		free(qp->path);
	tally_close(qp);
	diagnosis_forget(qp);
	listing_remove(qp->nic, qp->listing);
	event_discard(to_context(qp->ibv.context), &qp->events);
	count_as_user(&qp->ibv, -1);
	object_remove(qp->ibv.context, kind_of(qp), &qp->node);
}

static void read_attributes(struct qp *qp, struct ibv_qp_attr *attr)
{
	spin_lock(&qp->lock);
	qp_attend(qp);
	*attr = qp->attr;
	if (qp->shared)
		attr->rq_psn = qp->shared->expected_psn;
	spin_unlock(&qp->lock);
	if (qp->transport == IBV_QPT_UD)
		attr->path_mtu = qp->nic->active_mtu;
	if (qp->transport == QPT_DCI)
		attr->dest_qp_num = 0;
}

int qp_query(struct qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	notice_run(qp->nic);
	if (qp->transport == QPT_DCT &&
	    (require(qp->ibv.qp_num, "a DCT cannot be queried before RTR") ||
	     require_known(-EINVAL, "for a DCT, attr_mask", (unsigned int)mask, DCT_QUERY_KNOWN)))
		return -EINVAL;
	if (qp->transport == IBV_QPT_XRC_RECV)
		xrc_qp_query(qp, attr);
	else
		read_attributes(qp, attr);
	attr->cur_qp_state = attr->qp_state;
	attr->cap = granted(qp);
	qp->ibv.state = attr->qp_state;
	*init = (struct ibv_qp_init_attr){
		.qp_context = qp->ibv.qp_context,
		.send_cq = qp->ibv.send_cq,
		.recv_cq = qp->ibv.recv_cq,
		.srq = qp->ibv.srq,
		.cap = attr->cap,
		.qp_type = qp->ibv.qp_type,
		.sq_sig_all = qp->signals_all,
	};
	return 0;
}
