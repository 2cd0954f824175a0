/* Conversions between the kernel's structures and the verbs', which other libraries import. */

#include <infiniband/sa.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <string.h>

/* Exported, but in no installed header. */
void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, const struct ib_uverbs_ah_attr *from);
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, const struct ib_uverbs_qp_attr *from);
void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, const struct ib_user_path_rec *from);
void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, const struct ibv_sa_path_rec *from);

/* The two sides name their fields alike, but order and size them differently. */
#define COPY(field) (to->field = from->field)
#define COPY_GID(field) memcpy(&to->field, &from->field, sizeof(union ibv_gid))

#define COPY_PATH_RECORD()                                                                         \
	do {                                                                                       \
		COPY_GID(dgid);                                                                    \
		COPY_GID(sgid);                                                                    \
		COPY(dlid);                                                                        \
		COPY(slid);                                                                        \
		COPY(raw_traffic);                                                                 \
		COPY(flow_label);                                                                  \
		COPY(reversible);                                                                  \
		COPY(mtu);                                                                         \
		COPY(pkey);                                                                        \
		COPY(hop_limit);                                                                   \
		COPY(traffic_class);                                                               \
		COPY(numb_path);                                                                   \
		COPY(sl);                                                                          \
		COPY(mtu_selector);                                                                \
		COPY(rate_selector);                                                               \
		COPY(rate);                                                                        \
		COPY(packet_life_time_selector);                                                   \
		COPY(packet_life_time);                                                            \
		COPY(preference);                                                                  \
	} while (0)

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, const struct ib_uverbs_ah_attr *from)
{
	COPY_GID(grh.dgid);
	COPY(grh.flow_label);
	COPY(grh.sgid_index);
	COPY(grh.hop_limit);
	COPY(grh.traffic_class);
	COPY(dlid);
	COPY(sl);
	COPY(src_path_bits);
	COPY(static_rate);
	COPY(is_global);
	COPY(port_num);
}

/* Leaves qp_state alone, as rdma-core does: callers set it themselves. */
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, const struct ib_uverbs_qp_attr *from)
{
	ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
	ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
	to->cap.max_send_wr = from->max_send_wr;
	to->cap.max_recv_wr = from->max_recv_wr;
	to->cap.max_send_sge = from->max_send_sge;
	to->cap.max_recv_sge = from->max_recv_sge;
	to->cap.max_inline_data = from->max_inline_data;
	COPY(cur_qp_state);
	COPY(path_mtu);
	COPY(path_mig_state);
	COPY(qkey);
	COPY(rq_psn);
	COPY(sq_psn);
	COPY(dest_qp_num);
	COPY(qp_access_flags);
	COPY(pkey_index);
	COPY(alt_pkey_index);
	COPY(en_sqd_async_notify);
	COPY(sq_draining);
	COPY(max_rd_atomic);
	COPY(max_dest_rd_atomic);
	COPY(min_rnr_timer);
	COPY(port_num);
	COPY(timeout);
	COPY(retry_cnt);
	COPY(rnr_retry);
	COPY(alt_port_num);
	COPY(alt_timeout);
}

void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, const struct ib_user_path_rec *from)
{
	COPY_PATH_RECORD();
}

void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, const struct ibv_sa_path_rec *from)
{
	COPY_PATH_RECORD();
}
