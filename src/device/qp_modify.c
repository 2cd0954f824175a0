/* The QP state machine: which transitions exist, what each takes, and what it does. */
#include "device/notice.h"
#include "device/qp.h"

#define TIMER_CODE_MAX 31
#define RETRY_COUNT_MAX 7

#define ACCESS IBV_QP_ACCESS_FLAGS
#define CURRENT IBV_QP_CUR_STATE
#define PKEY IBV_QP_PKEY_INDEX
#define PKEY_PORT (IBV_QP_PKEY_INDEX | IBV_QP_PORT)
#define MIGRATION (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define DESTINATION (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define RC_RESPONDER (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RC_REQUESTER                                                                               \
	(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)

/* What each transport may change whenever it enters RTS. */
#define UD_TO_RTS (CURRENT | IBV_QP_QKEY)
#define UC_TO_RTS (CURRENT | ACCESS | MIGRATION)
#define RC_TO_RTS (UC_TO_RTS | IBV_QP_MIN_RNR_TIMER)

struct masks {
	int required;
	int optional;
};

/* Besides these, any state may go to RESET, and any but RESET to ERR. RC is never in SQE. */
static const struct transition {
	enum ibv_qp_state from;
	enum ibv_qp_state to;
	struct masks ud;
	struct masks uc;
	struct masks rc;
} transitions[] = {
	// clang-format off
	{ IBV_QPS_RESET, IBV_QPS_INIT,
	  .ud = { PKEY_PORT | IBV_QP_QKEY, 0 },
	  .uc = { PKEY_PORT | ACCESS, 0 },
	  .rc = { PKEY_PORT | ACCESS, 0 } },
	{ IBV_QPS_INIT, IBV_QPS_INIT,
	  .ud = { 0, PKEY_PORT | IBV_QP_QKEY },
	  .uc = { 0, PKEY_PORT | ACCESS },
	  .rc = { 0, PKEY_PORT | ACCESS } },
	{ IBV_QPS_INIT, IBV_QPS_RTR,
	  .ud = { 0, PKEY | IBV_QP_QKEY },
	  .uc = { DESTINATION, IBV_QP_ALT_PATH | ACCESS | PKEY },
	  .rc = { DESTINATION | RC_RESPONDER, IBV_QP_ALT_PATH | ACCESS | PKEY } },
	{ IBV_QPS_RTR, IBV_QPS_RTS,
	  .ud = { IBV_QP_SQ_PSN, UD_TO_RTS },
	  .uc = { IBV_QP_SQ_PSN, UC_TO_RTS },
	  .rc = { IBV_QP_SQ_PSN | RC_REQUESTER, RC_TO_RTS } },
	{ IBV_QPS_RTS, IBV_QPS_RTS,
	  .ud = { 0, UD_TO_RTS },
	  .uc = { 0, UC_TO_RTS },
	  .rc = { 0, RC_TO_RTS } },
	{ IBV_QPS_RTS, IBV_QPS_SQD,
	  .ud = { 0, IBV_QP_EN_SQD_ASYNC_NOTIFY },
	  .uc = { 0, IBV_QP_EN_SQD_ASYNC_NOTIFY },
	  .rc = { 0, IBV_QP_EN_SQD_ASYNC_NOTIFY } },
	{ IBV_QPS_SQD, IBV_QPS_SQD,
	  .ud = { 0, PKEY | IBV_QP_QKEY },
	  .uc = { 0, IBV_QP_AV | ACCESS | MIGRATION | PKEY },
	  .rc = { 0, IBV_QP_AV | ACCESS | MIGRATION | PKEY_PORT | RC_REQUESTER | RC_RESPONDER } },
	{ IBV_QPS_SQD, IBV_QPS_RTS,
	  .ud = { 0, UD_TO_RTS },
	  .uc = { 0, UC_TO_RTS },
	  .rc = { 0, RC_TO_RTS } },
	{ IBV_QPS_SQE, IBV_QPS_RTS,
	  .ud = { 0, UD_TO_RTS },
	  .uc = { 0, CURRENT | ACCESS } },
	// clang-format on
};

static bool is_allowed(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to,
		       int mask)
{
	mask &= ~IBV_QP_STATE;
	if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return !mask;

	for (size_t i = 0; i < ARRAY_SIZE(transitions); i++) {
		const struct transition *row = &transitions[i];
		const struct masks *masks = type == IBV_QPT_UD	 ? &row->ud
					    : type == IBV_QPT_UC ? &row->uc
								 : &row->rc;

		if (row->from == from && row->to == to)
			return (mask & ~masks->optional) == masks->required;
	}
	return false;
}

/* Each attribute's bit, and the members of struct ibv_qp_attr that it sets. */
#define ATTRIBUTES(X)                                                                              \
	X(IBV_QP_ACCESS_FLAGS, qp_access_flags)                                                    \
	X(IBV_QP_PKEY_INDEX, pkey_index)                                                           \
	X(IBV_QP_PORT, port_num)                                                                   \
	X(IBV_QP_QKEY, qkey)                                                                       \
	X(IBV_QP_AV, ah_attr)                                                                      \
	X(IBV_QP_PATH_MTU, path_mtu)                                                               \
	X(IBV_QP_TIMEOUT, timeout)                                                                 \
	X(IBV_QP_RETRY_CNT, retry_cnt)                                                             \
	X(IBV_QP_RNR_RETRY, rnr_retry)                                                             \
	X(IBV_QP_RQ_PSN, rq_psn)                                                                   \
	X(IBV_QP_SQ_PSN, sq_psn)                                                                   \
	X(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic)                                                  \
	X(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic)                                           \
	X(IBV_QP_MIN_RNR_TIMER, min_rnr_timer)                                                     \
	X(IBV_QP_DEST_QPN, dest_qp_num)                                                            \
	X(IBV_QP_PATH_MIG_STATE, path_mig_state)                                                   \
	X(IBV_QP_ALT_PATH, alt_ah_attr)                                                            \
	X(IBV_QP_ALT_PATH, alt_pkey_index)                                                         \
	X(IBV_QP_ALT_PATH, alt_port_num)                                                           \
	X(IBV_QP_ALT_PATH, alt_timeout)

static void merge(struct ibv_qp_attr *merged, const struct ibv_qp_attr *attr, int mask)
{
#define TAKE(bit, member)                                                                          \
	if (mask & (bit))                                                                          \
		merged->member = attr->member;
	ATTRIBUTES(TAKE)
#undef TAKE
	/* Programs pass random numbers, and Linux cuts them too. */
	merged->rq_psn &= PSN_MASK;
	merged->sq_psn &= PSN_MASK;
}

/* Members that are not set yet are zero, which is in range for all but the ports and the MTU. */
static bool is_in_range(const struct ibv_qp_attr *attr, int mask)
{
	if (((mask & IBV_QP_PORT) && attr->port_num != PORT_NUMBER) ||
	    ((mask & IBV_QP_ALT_PATH) && attr->alt_port_num != PORT_NUMBER) ||
	    ((mask & IBV_QP_PATH_MTU) && attr->path_mtu < IBV_MTU_256))
		return false;
	return attr->path_mtu <= IBV_MTU_4096 && !attr->pkey_index && !attr->alt_pkey_index &&
	       attr->timeout <= TIMER_CODE_MAX && attr->alt_timeout <= TIMER_CODE_MAX &&
	       attr->min_rnr_timer <= TIMER_CODE_MAX && attr->retry_cnt <= RETRY_COUNT_MAX &&
	       attr->rnr_retry <= RETRY_COUNT_MAX && attr->max_rd_atomic <= MAX_INITIATOR_DEPTH &&
	       attr->max_dest_rd_atomic <= MAX_RD_ATOMIC && attr->dest_qp_num <= QPN_MASK &&
	       attr->path_mig_state <= IBV_MIG_ARMED;
}

static void update_responder(struct qp *qp, const struct path *path, int mask)
{
	struct qp_shared *shared = qp->shared;

	store_relaxed(&shared->access, qp->attr.qp_access_flags);
	store_relaxed(&shared->qkey, qp->attr.qkey);
	store_relaxed(&shared->peer_qpn, qp->attr.dest_qp_num);
	store_relaxed(&shared->mtu_bytes, qp_mtu_bytes(qp));
	store_relaxed(&shared->rnr_timer, qp->attr.min_rnr_timer);
	store_relaxed(&shared->max_fetches, qp->attr.max_dest_rd_atomic);
	if (mask & IBV_QP_RQ_PSN)
		store_relaxed(&shared->expected_psn, qp->attr.rq_psn);
	if (mask & IBV_QP_AV) {
		qp->path_hash = path_hash(path, false);
		store_relaxed(&shared->path_hash, path_hash(path, true));
	}
}

/* Any transition but those to RESET and ERR, which cannot fail and take no attributes. */
static int advance(struct qp *qp, enum ibv_qp_state to, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state from = qp->attr.qp_state;
	struct ibv_qp_attr merged = qp->attr;
	struct path path;
	int error = qp->nic->failed ? -EIO : 0;

	merge(&merged, attr, mask);
	if (!is_in_range(&merged, mask) ||
	    ((mask & IBV_QP_CUR_STATE) && attr->cur_qp_state != from))
		return -EINVAL;
	if (!error && (mask & IBV_QP_AV)) {
		error = path_resolve(qp->nic, &attr->ah_attr, &path);
		if (!error && ip_is_multicast(&path.destination))
			error = -EINVAL;
	}
	if (!error && ((mask & IBV_QP_AV) || to == IBV_QPS_RTR))
		error = qp->nic->ops->connect(qp, &merged, mask & IBV_QP_AV ? &path : NULL);
	if (!error && from == IBV_QPS_RESET)
		error = qp_open(qp);
	if (error)
		return error;

	qp->attr = merged;
	qp->attr.qp_state = to;
	update_responder(qp, &path, mask);
	if (to == IBV_QPS_RTR) {
		qp->shared->is_serving = true;
	} else if (to == IBV_QPS_RTS) {
		qp->shared->is_established = true;
		qp->attr.sq_draining = false;
		requester_run(qp);
	} else if (to == IBV_QPS_SQD && from == IBV_QPS_RTS) {
		requester_drain(qp,
				(mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && attr->en_sqd_async_notify);
	}
	return 0;
}

int qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	int error = 0;

	notice_run(qp->nic);
	spin_lock(&qp->lock);
	requester_end_burst(qp);
	qp_attend(qp);

	enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->attr.qp_state;

	if (!is_allowed(qp->ibv.qp_type, qp->attr.qp_state, to, mask))
		error = -EINVAL;
	else if (to == IBV_QPS_RESET)
		qp_close(qp);
	else if (to == IBV_QPS_ERR)
		qp_enter_error(qp);
	else
		error = advance(qp, to, attr, mask);
	spin_unlock(&qp->lock);
	if (!error)
		qp->ibv.state = to;
	return error;
}
